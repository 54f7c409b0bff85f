"""What an edge sends, and how a cotangent on that flows back to the features."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.checks import accumulator_dtype
from jaxce._core.products import dot
from jaxce._graph.edges import At, Edges, Input
from jaxce._graph.prepared.bundles import sum_by
from jaxce._sharding.varying import varying

Leaf = TypeVar("Leaf")
Features = Sequence[jax.Array]
Gradients = tuple[jax.Array | None, ...]

MESSAGE_OPS: dict[str, Callable[..., jax.Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
}


def _dot(x: jax.Array, y: jax.Array) -> jax.Array:
    return _sum_last(x * y)


_OPS: dict[str, Callable[..., jax.Array]] = {**MESSAGE_OPS, "dot": _dot, "copy": lambda x: x}


class Residuals(NamedTuple, Generic[Leaf]):
    """What an op's forward pass keeps for its backward pass, besides the operands.

    Attributes:
      degree: `[nodes]`, the number of incoming edges.
      ties: `[nodes, ...]`, the number of winners of a minimum or maximum.
      marks: `[E, bytes]`, which edges those winners are.
      peak: `[nodes, ...]`, the greatest score of a softmax.
      total: `[nodes, ...]`, its denominator.
    """

    degree: Leaf | None = None
    ties: Leaf | None = None
    marks: Leaf | None = None
    peak: Leaf | None = None
    total: Leaf | None = None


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

    @property
    def repeatable(self) -> bool:
        """Whether every compilation rounds a message alike, as it does one sum or one product.

        A division may become a product with an approximate reciprocal, and a dot has no set order.
        """
        return self.op in ("copy", "add", "sub", "mul")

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


def feature_gradients(
    edges: Edges,
    message: Message,
    features: Features,
    wanted: Sequence[bool],
    inputs: Sequence[Input],
    cotangent: Callable[..., jax.Array] = lambda rows: rows,
) -> Gradients:
    """This device's share of the features' gradients.

    Each gradient has a sweep of its own. XLA then reads only the rows that this gradient needs, and
    fuses better than in one sweep with two results. On CPU the sweeps also run side by side.

    Args:
      edges: The edges to visit.
      message: What they sent.
      features: The arrays that `message` reads.
      wanted: For each of them, whether to compute its gradient.
      inputs: The arrays that `cotangent` reads.
      cotangent: Maps a chunk's rows of `inputs` to the messages' cotangent.
    """
    inputs = [*message.inputs(features), *inputs]
    axes, count = varying(edges, [array for _, array in inputs]), len(features)
    # A gradient that will not be summed any further is rounded to its array's dtype in the loop.
    dtypes = [
        array.dtype if at is At.EDGE and varying(array) == axes else message.wide
        for at, array in message.inputs(features)
    ]

    def gradient(i: int, *rows: jax.Array) -> jax.Array:
        own, others = rows[:count], rows[count:]
        _, transpose = jax.vjp(*message.along(own, i))
        (share,) = transpose(cotangent(*others).astype(message.wide))
        return _unbroadcast(share, own[i]).astype(dtypes[i])

    return tuple(
        sum_by(edges, functools.partial(gradient, i), inputs, at) if wanted[i] else None
        for i, at in enumerate(message.places)
    )


def _align(rows: jax.Array, rank: int) -> jax.Array:
    return lax.expand_dims(rows, range(1, 1 + rank - rows.ndim))


def _unbroadcast(array: jax.Array, rows: jax.Array) -> jax.Array:
    """Sums `array` over the axes along which `rows` was broadcast to it."""
    shape = _align(rows, array.ndim).shape
    if shape[-1] != array.shape[-1]:
        array = _sum_last(array)
    axes = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
    return jnp.sum(array, axes).reshape(rows.shape)


@jax.custom_jvp
def _sum_last(array: jax.Array) -> jax.Array:
    """Sums the last axis and keeps it. XLA's CPU back end is far quicker at it as a product.

    The `custom_jvp` hides that product from a caller's checkpoint policy, which would otherwise
    save it for every chunk.
    """

    def product(a: jax.Array) -> jax.Array:
        return dot(a, jnp.ones(a.shape[-1], a.dtype), "highest", a.dtype)

    return lax.platform_dependent(
        array, cpu=product, default=lambda a: jnp.sum(a, -1, dtype=a.dtype)
    )[..., None]


@_sum_last.defjvp
def _sum_last_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    return _sum_last(*primals), jnp.sum(tangents[0], -1, keepdims=True)
