"""What an edge sends, and how a cotangent on that flows back to the features."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._arguments import accumulator_dtype
from jaxce._graph.sweep import At, Edges, Input, sweep
from jaxce._sharding.varying import varying

Features = Sequence[jax.Array]
Gradients = tuple[jax.Array | None, ...]

MESSAGE_OPS: dict[str, Callable[..., jax.Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
}

_OPS: dict[str, Callable[..., jax.Array]] = MESSAGE_OPS | {
    "dot": lambda x, y: _sum_last(x * y),
    "copy": lambda x: x,
}


@dataclasses.dataclass(frozen=True)
class Message:
    """A function of one row of each feature array.

    Attributes:
      op: One of `MESSAGE_OPS`, "dot", or "copy" for a single array.
      places: Which row of each array an edge reads.
      dtype: The dtype of the op's result.
    """

    op: str
    places: tuple[At, ...]
    dtype: np.dtype

    @property
    def wide(self) -> np.dtype:
        """The dtype in which messages are computed, compared and added up."""
        floating = jnp.issubdtype(self.dtype, jnp.floating)
        return accumulator_dtype(self.dtype) if floating else self.dtype

    def inputs(self, features: Sequence[jax.Array]) -> list[Input]:
        return list(zip(self.places, features, strict=True))

    def __call__(self, *rows: jax.Array) -> jax.Array:
        return _OPS[self.op](*self.operands(rows))

    def operands(self, rows: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """The rows in the wide dtype, broadcast to one shape."""
        rank = max(row.ndim for row in rows)
        return jnp.broadcast_arrays(*(_align(row.astype(self.wide), rank) for row in rows))

    def along(self, rows: Sequence[jax.Array], i: int) -> tuple[Callable, jax.Array]:
        """The messages as a function of operand `i` alone, and that operand."""
        operands = self.operands(rows)
        return lambda x: _OPS[self.op](*operands[:i], x, *operands[i + 1 :]), operands[i]


def pull_back(
    edges: Edges,
    message: Message,
    features: Features,
    wanted: Sequence[bool],
    inputs: Sequence[Input],
    cotangent: Callable[..., jax.Array] = lambda messages, rows: rows,
) -> Gradients:
    """This device's share of the features' gradients.

    Each has a sweep of its own, which XLA prunes to the rows that it needs and fuses better than
    one with two results. On CPU the sweeps also run side by side.

    Args:
      edges: The edges to visit.
      message: What they sent.
      features: The arrays that `message` reads.
      wanted: For each of them, whether to compute its gradient.
      inputs: The arrays that `cotangent` reads.
      cotangent: Maps a chunk's messages and rows of `inputs` to the messages' cotangent.
    """
    inputs = [*message.inputs(features), *inputs]
    axes = varying(edges, [array for _, array in inputs])

    def gradient(i: int, *rows: jax.Array) -> jax.Array:
        own, others = rows[: len(features)], rows[len(features) :]
        messages, transpose = jax.vjp(*message.along(own, i))
        (share,) = transpose(cotangent(messages, *others).astype(message.wide))
        share = _sum_to(share, own[i])
        complete = message.places[i] is At.EDGE and varying(features[i]) == axes
        return share.astype(features[i].dtype) if complete else share

    return tuple(
        sweep(edges, functools.partial(gradient, i), inputs, at) if wanted[i] else None
        for i, at in enumerate(message.places)
    )


def _align(rows: jax.Array, rank: int) -> jax.Array:
    return lax.expand_dims(rows, range(1, 1 + rank - rows.ndim))


def _sum_to(array: jax.Array, rows: jax.Array) -> jax.Array:
    """Sums `array` over the axes along which `rows` was broadcast to it."""
    shape = _align(rows, array.ndim).shape
    if shape[-1] != array.shape[-1]:
        array = _sum_last(array)
    axes = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
    return jnp.sum(array, axes).reshape(rows.shape)


def _sum_last(array: jax.Array) -> jax.Array:
    """Sums the last axis and keeps it. XLA's CPU back end is far quicker at it as a product."""
    return lax.platform_dependent(
        array,
        cpu=lambda a: jnp.dot(a, jnp.ones(a.shape[-1], a.dtype), precision="highest"),
        default=lambda a: jnp.sum(a, -1, dtype=a.dtype),
    )[..., None]
