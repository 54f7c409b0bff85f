"""The arrays that an op needs beside its logits: labels, weights and numeric options."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeAlias, TypeVar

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
from jaxce._sharding.varying import vary, varying

# What a label or an id becomes if it is no class.
IGNORED = -1
OUT_OF_RANGE = -2

Arguments: TypeAlias = Mapping[str, AnyArray]
"""An op's checked array arguments, by name. One that has no effect is left out."""

Leaf = TypeVar("Leaf")


class Targets(NamedTuple, Generic[Leaf]):
    """An op's arguments, grouped by the axes that they have.

    The leaves are arrays, or something about each array: its dimensions, or a flag.

    Attributes:
      kept: Whether each token counts, `[...]`.
      offsets: The global id of each shard's first column.
      per_token: Arrays of shape `[...]` or `[..., K]`.
      per_logit: Arrays of shape `[..., V]`.
      per_class: Arrays of shape `[V]`.
      scalars: Single numbers.
    """

    kept: Leaf
    offsets: Leaf
    per_token: dict[str, Leaf]
    per_logit: dict[str, Leaf]
    per_class: dict[str, Leaf]
    scalars: dict[str, Leaf]

    def by_name(self) -> dict[str, Leaf]:
        """The arguments, as an op's formula takes them."""
        return self.per_token | self.per_logit | self.per_class | self.scalars

    def describe(
        self, *, tokens: Leaf, logits: Leaf, classes: Leaf, scalar: Leaf
    ) -> "Targets[Leaf]":
        """The same structure, with the given leaf for each kind of array."""
        return Targets(
            tokens,
            classes,
            dict.fromkeys(self.per_token, tokens),
            dict.fromkeys(self.per_logit, logits),
            dict.fromkeys(self.per_class, classes),
            dict.fromkeys(self.scalars, scalar),
        )


ScoresAndTargets: TypeAlias = tuple[jax.Array, Targets[jax.Array]]
"""The operands of a loss on an array of logits or probabilities."""


def target_dims(targets: Targets, call: Call) -> Targets[P]:
    tokens = call.token_dims
    return targets.describe(
        tokens=P(*tokens), logits=P(*tokens, CLASSES), classes=P(CLASSES), scalar=P()
    )


def prepare(arguments: Arguments, call: Call) -> Targets[jax.Array]:
    """Gives checked arguments the shapes, dtypes and shardings that per-shard code expects."""
    placement = call.placement
    per_token, per_logit, per_class, scalars = {}, {}, {}, {}
    for name, given in arguments.items():
        keeps_dtype = name in ("labels", "ids", "mask", "soft_labels")
        x = jnp.asarray(given, None if keeps_dtype else call.dtype)
        if name == "ids":
            per_token[name] = x
        elif name in ("labels", "mask", "weights", "temperature"):
            per_token[name] = jnp.broadcast_to(on_token_axes(x, call), call.token_shape)
        elif name == "soft_labels":
            per_logit[name] = jnp.moveaxis(x, call.axis, -1)
        elif name in ("class_weights", "prior"):
            per_class[name] = local_columns(x.reshape(-1), placement, call.width)
        else:
            scalars[name] = x
    kept, offsets = jnp.ones(call.token_shape, bool), placement.shard_offsets(CLASSES, call.width)
    targets = Targets(kept, offsets, per_token, per_logit, per_class, scalars)
    targets = distribute(placement, targets, target_dims(targets, call))

    per_token = dict(targets.per_token)
    kept = targets.kept
    if "labels" in per_token:
        kept &= per_token["labels"] != IGNORED
    if "ids" in per_token:
        kept &= (per_token["ids"] != IGNORED).any(-1)
    if "mask" in per_token:
        kept &= per_token.pop("mask")
    elif "weights" in per_token:
        kept &= per_token["weights"] != 0
    kept, per_token, per_logit = jax.tree.map(
        lambda x: pad_tokens(x, call), (kept, per_token, targets.per_logit)
    )
    return targets._replace(kept=kept, per_token=per_token, per_logit=per_logit)


def pad_tokens(x: jax.Array, call: Call) -> jax.Array:
    """Appends tokens of zeros, until every device has the same number, and at least one.

    An empty batch needs that token because JAX 0.10 forgets over which axes an empty array varies.
    """
    shards = map(call.placement.shards, call.token_dims)
    widths = [(0, m if n == 0 else -n % m) for n, m in zip(call.token_shape, shards, strict=True)]
    widths += [(0, 0)] * (x.ndim - len(widths))
    if not any(after for _, after in widths):
        return x
    return vary(jnp.pad(x, widths), varying(x).union(call.placement.manual_axes(*call.token_dims)))


def columns_of(targets: Targets[jax.Array], call: Call) -> Columns:
    """The columns that the shard with these `targets` holds."""
    return Columns.of_shard(call.placement, targets.offsets, call.width, call.num_classes)


def blanked(targets: Targets[jax.Array]) -> Targets[jax.Array]:
    """Gives ignored tokens harmless arguments: class 0, and 1 for any number."""
    kept = targets.kept
    return targets._replace(
        per_token={
            n: keep_rows(kept, x, int(is_floating(x))) for n, x in targets.per_token.items()
        },
        per_logit={n: keep_rows(kept, x) for n, x in targets.per_logit.items()},
    )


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
