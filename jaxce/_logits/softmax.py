"""The softmax of rows whose classes are split: one shard's columns, the cap and the temperature.

Callers mask a class with `-inf` or with the lowest float. `-inf` times a cotangent of 0 is NaN, and
the lowest float overflows when a second derivative squares it. So selects replace both before any
arithmetic.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.arrays import Tree, explicit_sharding, is_floating, nan_unless
from jaxce._logits.fsdp import Groups
from jaxce._mesh.collectives import pmax, pmin, psum
from jaxce._mesh.rules import Axes
from jaxce._sweep.sweep import STATIC

NO_CLASS = int(jnp.iinfo(jnp.int32).min)
"""The id that stands where there is no class to name. It equals no label."""

IGNORED, OUT_OF_RANGE = -1, -2
"""What a label or an id of the caller's becomes if it is no class."""

_FLOOR = -1e4  # Its exponential is 0, even in float64.
_SATURATED = 30.0  # Its tanh is 1, even in float64.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Columns:
    """One shard of the class axis, which is the last axis of every array that a method takes.

    Attributes:
      first: The global id of this shard's first column.
      width: The number of columns in each shard.
      num_classes: How many columns are real, over all shards. The later ones are padding.
      shards: The number of shards.
      axes: The mesh axes that split the classes.
      groups: Under FSDP, the groups of devices that split each of those shards again.
    """

    first: jax.Array | int
    width: int = dataclasses.field(metadata=STATIC)
    num_classes: int = dataclasses.field(metadata=STATIC)
    shards: int = dataclasses.field(default=1, metadata=STATIC)
    axes: Axes = dataclasses.field(default=(), metadata=STATIC)
    groups: Groups | None = dataclasses.field(default=None, metadata=STATIC)

    @property
    def is_whole(self) -> bool:
        """Whether no collective is needed. A manual axis of one device needs one for the types."""
        return not (self.axes or self.groups)

    def psum(self, tree: Tree) -> Tree:
        """The sum over all shards of arrays of one shape, in a single exchange."""
        leaves, structure = jax.tree.flatten(tree)
        if self.is_whole:
            return tree
        total = self._in_group(psum(jnp.stack(leaves), self.axes), jnp.sum)
        return jax.tree.unflatten(structure, jnp.unstack(total))

    def pmax(self, x: jax.Array) -> jax.Array:
        """The maximum over all shards. It has no derivative, and on a CPU it may drop NaN."""
        return self._in_group(pmax(lax.stop_gradient(x), self.axes), jnp.max)

    def _in_group(self, x: jax.Array, reduce: Callable[..., jax.Array]) -> jax.Array:
        return reduce(self.groups.of_members(x), 0).astype(x.dtype) if self.groups else x

    def share(self, x: jax.Array) -> jax.Array:
        """What this device adds to its group's sum, of an `x` that every shard has found alike."""
        assert self.groups is not None
        return x / self.groups.size if is_floating(x) else psum(x * (self.first == 0), self.axes)

    def ids(self, rank: int = 1) -> jax.Array:
        """The global id of each column, as an array of this rank."""
        return lax.broadcast_to_rank(self.first + jnp.arange(self.width, dtype=jnp.int32), rank)

    def mask(self, x: jax.Array, fill: float) -> jax.Array:
        """Overwrites the padding, whatever it holds."""
        if self.num_classes == self.width * self.shards:
            return x
        return jnp.where(self.ids(x.ndim) < self.num_classes, x, fill)

    def holds(self, ids: jax.Array) -> jax.Array:
        """Whether each class is one of this shard's."""
        return (ids >= self.first) & (ids - self.first < self.width)

    def take(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        """The entries at `ids` of shape `[..., K]`, with 0 for those that this shard lacks.

        `x` is `[..., width]`, or `[width]` if all tokens read the same row.
        """
        here = self.holds(ids)
        column = jnp.where(here, ids - self.first, 0)
        if x.ndim == 1:
            return jnp.where(here, x.at[column].get(out_sharding=explicit_sharding(column)), 0)
        return jnp.where(here, jnp.take_along_axis(x, column, -1, mode="promise_in_bounds"), 0)

    def select(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        """`take` for one id a token, as a masked sum. XLA fuses it, and its transpose too."""
        return jnp.where(self.ids(x.ndim) == ids, x, 0).sum(-1, keepdims=True)

    def best(self, x: jax.Array, peak: jax.Array) -> jax.Array:
        """The lowest class at which each whole row has its `peak`."""
        x = lax.stop_gradient(x)
        best = self.first + lax.argmax(x, x.ndim - 1, jnp.int32)
        if self.is_whole:
            return best
        candidate = jnp.where(x.max(-1) == peak, best, jnp.iinfo(jnp.int32).max)
        return self._in_group(pmin(candidate, self.axes), jnp.min)

    def of_each_shard(self, x: jax.Array) -> jax.Array:
        """Every shard's `x`, `[tokens, n]`, side by side in the order of their classes.

        It is an all-gather, written as a sum so that it is typed as the same on every shard.
        """
        own = (jnp.arange(self.shards) == self.first // self.width)[None, :, None]
        return lax.collapse(self.psum(jnp.where(own, x[:, None], 0)), 1)


class Normalizer(NamedTuple):
    """The few numbers for each token that sum up its whole row of shifted logits, `s`.

    Attributes:
      peak: What the capped logits were shifted by. It cancels in every result.
      total: The sum of `exp(s)`.
      weighted: The sum of `exp(s) * s`, if the entropy is asked for.
      best: The likeliest class, if the prediction is asked for.
    """

    peak: jax.Array
    total: jax.Array
    weighted: jax.Array | None = None
    best: jax.Array | None = None

    def logsumexp(self, temperature: jax.Array | None) -> jax.Array:
        return apply_temperature(self.peak, temperature) + jnp.log(self.total)

    def or_no_class(self, ids: jax.Array) -> jax.Array:
        """`ids` of shape `[..., K]`, with `NO_CLASS` in rows that hold NaN or only `-inf`."""
        return jnp.where(self.total[..., None] > 0, ids, NO_CLASS)

    def extras(self, names: Collection[str], temperature: jax.Array | None) -> dict[str, jax.Array]:
        """Those of `"logsumexp"`, `"entropy"` and `"prediction"` that are among `names`."""
        extras = {"logsumexp": self.logsumexp(temperature)} if "logsumexp" in names else {}
        if self.weighted is not None:
            extras["entropy"] = jnp.log(self.total) - self.weighted / self.total
        if self.best is not None:
            extras["prediction"] = self.or_no_class(self.best[..., None])[..., 0]
        return extras


class Shifted:
    """One shard's `(logits - peak) / temperature`. No method needs a collective.

    Attributes:
      logits: The logits by which classes rank: after the cap, with the padding at `-inf`.
      values: The shifted logits.
      exp: Their exponentials.
    """

    def __init__(
        self, columns: Columns, logits: jax.Array, peak: jax.Array, temperature: jax.Array | None
    ) -> None:
        self.columns, self.logits, self.peak, self.temperature = columns, logits, peak, temperature
        self.values = self.shift(logits)
        self.exp = jnp.exp(floored(self.values))

    def shift(self, x: jax.Array) -> jax.Array:
        """`(x - peak) / temperature`, for some entries `[..., K]` of each row."""
        # Subtracting before dividing keeps the peak at exactly 0, even in a fused multiply-add.
        peak = jnp.where(self.peak == -jnp.inf, 0, self.peak)[..., None]
        temperature = None if self.temperature is None else self.temperature[..., None]
        return apply_temperature(x - peak, temperature)

    def moments(self, extras: Collection[str]) -> tuple[jax.Array, jax.Array | None]:
        """This shard's share of a `Normalizer`'s `total` and `weighted`."""
        weighted = (self.exp * floored(self.values)).sum(-1) if "entropy" in extras else None
        return self.exp.sum(-1), weighted

    def normalizer(self, moments: tuple[jax.Array, Any], extras: Collection[str]) -> Normalizer:
        """The `Normalizer` with these `moments` of the whole rows."""
        best = self.columns.best(self.logits, self.peak) if "prediction" in extras else None
        return Normalizer(self.peak, *moments, best)

    def at(self, ids: jax.Array, gathers: bool = True) -> jax.Array:
        """This shard's share of the values at `ids` of shape `[..., K]`."""
        if not gathers:
            return self.columns.select(self.values, ids)
        take = _take_one if ids.shape[-1] == 1 else Columns.take
        return jnp.where(
            self.columns.holds(ids), self.shift(take(self.columns, self.logits, ids)), 0
        )


@dataclasses.dataclass(frozen=True)
class Softmax:
    """The softmax of a chunk's rows, over the classes of all shards."""

    shifted: Shifted
    normalizer: Normalizer

    @classmethod
    def of(
        cls,
        columns: Columns,
        logits: jax.Array,
        soft_cap: jax.Array | None,
        temperature: jax.Array | None,
        extras: Collection[str] = (),
    ) -> "Softmax":
        """Takes one maximum and one sum over the shards. `extras` names what else is wanted."""
        logits = apply_cap(columns.mask(logits, -np.inf), soft_cap, store=True)
        shifted = Shifted(columns, logits, columns.pmax(logits.max(-1)), temperature)
        return cls(shifted, shifted.normalizer(columns.psum(shifted.moments(extras)), extras))

    def log_probs_at(self, ids: jax.Array) -> jax.Array:
        """The log-probabilities of `ids` of shape `[..., K]`, whichever shards hold them."""
        picked = self.shifted.columns.psum(self.shifted.at(ids))
        return nan_unless(ids != OUT_OF_RANGE, picked - jnp.log(self.normalizer.total)[..., None])

    def extras(self, names: Collection[str]) -> dict[str, jax.Array]:
        return self.normalizer.extras(names, self.shifted.temperature)


# For one id, the derivative is a masked sum's. A gather's would scatter into an array of zeros.
_take_one = jax.custom_jvp(Columns.take)
_take_one.defjvp(lambda given, moves: (_take_one(*given), given[0].select(moves[1], given[2])))


def largest_cap(dtype: np.dtype) -> float:
    """A cap of this size or more is treated as no cap.

    It would change no realistic logit, and its square would overflow.
    """
    return float(jnp.finfo(dtype).max) ** 0.5


def apply_cap(x: jax.Array, cap: jax.Array | None, store: bool = False) -> jax.Array:
    """`cap * tanh(x / cap)`, but `-inf` stays.

    With `store`, the result is written to memory, and the derivative reads it and not `x`.
    """
    return x if cap is None else _capped(x, cap, store)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _capped(x: jax.Array, cap: jax.Array, store: bool) -> jax.Array:
    applies, cap = _usable(cap)
    # The clip changes no value. It keeps the derivative finite where JAX drops the rule below and
    # differentiates this body, as it does in a `scan` before JAX 0.12.
    bound = lax.stop_gradient(_SATURATED * jnp.abs(cap))
    y = jnp.where(applies & (x != -jnp.inf), cap * jnp.tanh(jnp.clip(x, -bound, bound) / cap), x)
    return lax.optimization_barrier(y) if store else y


@_capped.defjvp
def _capped_jvp(
    store: bool, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, cap), (d_x, d_cap) = primals, tangents
    y = _capped(x, cap, store)
    applies, cap = _usable(cap)
    changed = applies & (y != -jnp.inf)
    tanh = jnp.where(changed, y, 0) / cap
    slope = (1 - tanh) * (1 + tanh)
    ratio = jnp.where(changed & (jnp.abs(x) < _SATURATED * jnp.abs(cap)), x, 0) / cap
    return y, slope * d_x + (tanh - ratio * slope) * d_cap


def _usable(cap: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether the cap applies, and the cap itself, or 1 if it does not apply."""
    # Written with `~` so that a NaN cap is applied, and makes the result NaN.
    applies = ~(cap >= largest_cap(cap.dtype))
    return applies, jnp.where(applies, cap, 1)


def apply_temperature(x: jax.Array, temperature: jax.Array | None) -> jax.Array:
    """`x / temperature`."""
    if temperature is None:
        return x
    masked = x == -jnp.inf
    # The derivative of a division forms x / temperature ** 2, which the lowest float overflows.
    factor = 1 / temperature
    return jnp.where(masked, x * lax.stop_gradient(factor), jnp.where(masked, 0, x) * factor)


def floored(log_probs: jax.Array) -> jax.Array:
    """Raises the logarithms of 0 to a finite constant whose exponential is still 0."""
    return jnp.where(log_probs < _FLOOR, _FLOOR, log_probs)


def times(weight: jax.Array, log_probs: jax.Array) -> jax.Array:
    """`weight * log_probs`, in which 0 times `-inf` is 0."""
    return weight * jnp.where((weight == 0) & (log_probs == -jnp.inf), 0, log_probs)
