"""The class columns that one shard holds, and the operations that span all shards."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.merge import Axes
from jaxce._sharding.placement import Placement
from jaxce._sharding.varying import pmax, pmin, psum

NO_CLASS = int(jnp.iinfo(jnp.int32).min)
"""The id that stands where there is no class to name. It equals no label."""


class Peak(NamedTuple):
    """Each row's largest entry, with no gradient, and if asked for, its lowest class."""

    value: jax.Array
    best: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Columns:
    """One shard of the class axis, which is the last axis of every array that a method takes.

    Attributes:
      first: The global id of this shard's first column.
      width: The number of columns in each shard.
      num_classes: How many columns are real, over all shards. The later ones are padding.
      axes: The mesh axes that split the classes.
      shards: The number of devices along those axes.
    """

    first: jax.Array | int
    width: int
    num_classes: int
    axes: Axes = ()
    shards: int = 1

    @classmethod
    def of_shard(
        cls, placement: Placement, offsets: jax.Array, width: int, num_classes: int
    ) -> "Columns":
        """The columns in per-shard code, from the caller's `width` and `shard_offsets`."""
        axes = placement.axes(CLASSES)
        own_width = width // placement.shards(CLASSES)
        return cls(offsets[0], own_width, num_classes, axes, placement.size(axes))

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

    def take_here(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        """The entries at `ids` of shape `[..., K]`, with 0 for those that this shard lacks.

        `x` is `[..., width]`, or `[width]` if all tokens read the same row.
        """
        here = self.holds(ids)
        column = jnp.where(here, ids - self.first, 0)
        if x.ndim == 1:
            return jnp.where(here, x[column], 0)
        return jnp.where(here, jnp.take_along_axis(x, column, -1, mode="promise_in_bounds"), 0)

    def put(self, x: jax.Array, ids: jax.Array, values: jax.Array) -> jax.Array:
        """`x` of shape `[tokens, width]`, with one entry of each row replaced."""

        def select(x: jax.Array, ids: jax.Array, values: jax.Array) -> jax.Array:
            return jnp.where(self.ids(2) == ids[:, None], values[:, None], x)

        @jax.vmap
        def scatter(row: jax.Array, id_: jax.Array, value: jax.Array) -> jax.Array:
            return row.at[id_ - self.first].set(value, mode="drop", wrap_negative_indices=False)

        # A TPU fuses the select into the products that read `x`. Elsewhere it is a pass over `x`.
        # A CPU would widen a narrow `x` to scatter into it, and narrow it again.
        cpu = select if x.dtype.itemsize < 4 else scatter
        operands = x, ids, values.astype(x.dtype)
        return lax.platform_dependent(*operands, cpu=cpu, tpu=select, default=scatter)

    def sum(self, x: jax.Array) -> jax.Array:
        """The sum of each whole row."""
        return psum(x.sum(-1), self.axes)

    def peak_here(self, x: jax.Array, with_best: bool) -> Peak:
        """The peak of this shard's part of each row."""
        x = lax.stop_gradient(x)
        best = self.first + lax.argmax(x, x.ndim - 1, jnp.int32) if with_best else None
        return Peak(x.max(-1), best)

    def highest(self, here: Peak) -> Peak:
        """The peak of each whole row, from those of the shards."""
        value = pmax(lax.stop_gradient(here.value), self.axes)
        if here.best is None or not self.axes:
            return Peak(value, here.best)
        candidate = jnp.where(here.value == value, here.best, jnp.iinfo(jnp.int32).max)
        return Peak(value, pmin(candidate, self.axes))

    def top_k(self, x: jax.Array, k: int) -> jax.Array:
        """The ids of each whole row's `k` largest entries, descending, the lowest id on a tie."""
        # `lax.top_k` would rank 0.0 above -0.0.
        x = lax.stop_gradient(jnp.where(x == 0, 0, x))
        values, column = lax.top_k(x, min(k, self.width))
        if not self.axes:
            return column
        # An all-gather, written as a sum so that its result is typed as the same on every shard:
        # each shard writes its candidates into its own slot. Slots are in shard order, so a tie
        # goes to the lowest id.
        own = (jnp.arange(self.shards) == self.first // self.width)[None, :, None]
        values, ids = (
            psum(jnp.where(own, part[:, None], 0), self.axes).reshape(
                len(x), own.size * part.shape[1]
            )
            for part in (values, self.first + column)
        )
        return jnp.take_along_axis(ids, lax.top_k(values, k)[1], -1, mode="promise_in_bounds")
