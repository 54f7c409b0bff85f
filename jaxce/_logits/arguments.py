"""The arrays that an op takes beside its logits: labels, weights and numeric options."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.checks import AnyArray, is_floating
from jaxce._core.rows import keep_rows
from jaxce._logits.call import Call
from jaxce._logits.columns import Columns
from jaxce._sharding.launch import distribute
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.placement import Placement
from jaxce._sharding.varying import varying

# What a label or an id becomes if it is no class.
IGNORED = -1
OUT_OF_RANGE = -2

Leaf = TypeVar("Leaf")
Other = TypeVar("Other")


class Kind(enum.Enum):
    """Which axes an argument has. `TOKEN`, `CLASS` and `NUMBER` get the dtype of the statistics."""

    LABEL = "a class id for each token, [...]"
    IDS = "several class ids for each token, [..., K]"
    TOKEN = "a number for each token, [...]"
    ROW = "any array for each token, [..., *rest]"
    LOGIT = "an entry for each logit, [..., V]"
    CLASS = "a number for each class, [V]"
    NUMBER = "a single number"
    SHARED = "any array, the same for all tokens"

    @property
    def by_token(self) -> bool:
        return self not in (Kind.CLASS, Kind.NUMBER, Kind.SHARED)

    def dims(self, tokens: tuple[str, ...]) -> P:
        classes = [CLASSES] if self in (Kind.LOGIT, Kind.CLASS) else []
        return P(*(tokens if self.by_token else ()), *classes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arguments(Generic[Leaf]):
    """An op's arguments. The leaves are arrays, or something about each: its dimensions, or a flag.

    Attributes:
      given: The arrays by name, without those that have no effect.
      kinds: The kind of each.
      kept: Whether each token counts, `[...]`. It is None until `prepare`.
      offsets: The global id of each shard's first column, likewise.
    """

    given: dict[str, Leaf]
    kinds: tuple[tuple[str, Kind], ...] = dataclasses.field(metadata={"static": True})
    kept: Leaf
    offsets: Leaf

    def map(self, function: Callable[[Kind, Leaf], Other]) -> "Arguments[Other]":
        given = {name: function(kind, self.given[name]) for name, kind in self.kinds}
        kept, offsets = function(Kind.TOKEN, self.kept), function(Kind.CLASS, self.offsets)
        return Arguments(given, self.kinds, kept, offsets)

    def of_kind(self, *kinds: Kind) -> dict[str, Leaf]:
        return {name: self.given[name] for name, kind in self.kinds if kind in kinds}

    def adding(self, kind: Kind, arrays: dict[str, Leaf]) -> "Arguments[Leaf]":
        kinds = self.kinds + tuple((name, kind) for name in arrays)
        return dataclasses.replace(self, given=self.given | arrays, kinds=kinds)

    def without(self, *names: str) -> "Arguments[Leaf]":
        kinds = tuple((name, kind) for name, kind in self.kinds if name not in names)
        return dataclasses.replace(self, given={n: self.given[n] for n, _ in kinds}, kinds=kinds)

    def dims(self, call: Call) -> "Arguments[P]":
        return self.map(lambda kind, _: kind.dims(call.token_dims))


def prepare(arguments: Arguments, call: Call) -> Arguments[jax.Array]:
    """Gives checked arguments the shapes, dtypes and shardings that per-shard code expects."""
    placement, rank = call.placement, len(call.token_shape)
    given = {}
    for name, kind in arguments.kinds:
        is_number = kind in (Kind.TOKEN, Kind.CLASS, Kind.NUMBER) and name != "mask"
        x = jnp.asarray(arguments.given[name], call.dtype if is_number else None)
        if kind in (Kind.LABEL, Kind.TOKEN):
            x = jnp.broadcast_to(on_token_axes(x, call), call.token_shape)
        elif kind is Kind.ROW:
            x = jnp.broadcast_to(x, (*call.token_shape, *x.shape[rank:]))
        elif kind is Kind.LOGIT:
            x = jnp.moveaxis(x, call.axis, -1)
        elif kind is Kind.CLASS:
            x = local_columns(x.reshape(-1), placement, call.width)
        given[name] = x
    kept, offsets = jnp.ones(call.token_shape, bool), placement.shard_offsets(CLASSES, call.width)
    placed = Arguments(given, arguments.kinds, kept, offsets)
    placed = distribute(placement, placed, placed.dims(call))

    kept = placed.kept
    for ids in placed.of_kind(Kind.LABEL, Kind.IDS).values():
        kept &= (ids != IGNORED).any(range(rank, ids.ndim))
    if "mask" in placed.given:
        kept &= placed.given["mask"]
    elif "weights" in placed.given:
        kept &= placed.given["weights"] != 0
    placed = dataclasses.replace(placed.without("mask"), kept=kept)
    return placed.map(lambda kind, x: call.pad_tokens(x) if kind.by_token else x)


def columns_of(arguments: Arguments[jax.Array], call: Call) -> Columns:
    """The columns that the shard with these `arguments` holds."""
    return Columns.of_shard(call.placement, arguments.offsets, call.width, call.num_classes)


def blanked(arguments: Arguments[jax.Array]) -> dict[str, jax.Array]:
    """The arrays, with harmless rows for ignored tokens: 1 for a number, and otherwise 0."""

    def blank(kind: Kind, x: jax.Array) -> jax.Array:
        fill = int(kind is Kind.TOKEN and is_floating(x))
        return keep_rows(arguments.kept, x, fill) if kind.by_token else x

    return arguments.map(blank).given


def weigh(x: jax.Array, arguments: Arguments[jax.Array]) -> jax.Array:
    """Multiplies each token's number by its weight, and by NaN if its label is out of range."""
    given = blanked(arguments)
    for name in arguments.of_kind(Kind.LABEL):
        x = nan_if_out_of_range(x, given[name])
    return x * given["weights"] if "weights" in given else x


def nan_if_out_of_range(x: jax.Array, ids: jax.Array) -> jax.Array:
    """Makes `x` NaN where its id is no class. A factor, unlike a select, reaches gradients too."""
    return x * jnp.where(ids == OUT_OF_RANGE, jnp.nan, 1).astype(x.dtype)


def on_token_axes(x: AnyArray, call: Call) -> AnyArray:
    """Drops the 1 that an argument with an entry for each token may have for the class axis."""
    return x.squeeze(call.axis) if x.ndim > len(call.token_shape) else x


def is_local(per_class: AnyArray, placement: Placement) -> bool:
    """Whether an array with a class axis is already one shard of it."""
    return bool(varying(per_class) & set(placement.manual_axes(CLASSES)))


def local_columns(per_class: jax.Array, placement: Placement, width: int) -> jax.Array:
    """Pads `per_class` to all columns. Inside the caller's `shard_map`, takes this shard's."""
    if is_local(per_class, placement):
        return per_class
    if missing := placement.global_length(CLASSES, width) - per_class.shape[-1]:
        whole = distribute(placement, per_class, P())
        per_class = jnp.pad(whole, [(0, 0)] * (per_class.ndim - 1) + [(0, missing)])
    if not placement.manual_axes(CLASSES):
        return per_class
    return lax.dynamic_slice_in_dim(per_class, placement.offset(CLASSES, width), width, -1)
