"""What an edge sends, and how a cotangent on that flows back to the features."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._arguments import accumulator_dtype
from jaxce._graph.sweep import At, Edges, Input, Output, sweep
from jaxce._sharding.varying import varying

Features = Sequence[jax.Array]
Gradients = tuple[jax.Array | None, ...]

MESSAGE_OPS: dict[str, Callable[..., jax.Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
}

_OPS = MESSAGE_OPS | {
    "dot": lambda x, y: jnp.sum(x * y, axis=-1, keepdims=True, dtype=x.dtype),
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
        rank = max(row.ndim for row in rows)
        aligned = [lax.expand_dims(row, range(1, 1 + rank - row.ndim)) for row in rows]
        return _OPS[self.op](*(row.astype(self.wide) for row in aligned))

    def varied(self, rows: Sequence[jax.Array], chosen: Sequence[int]) -> tuple[Callable, list]:
        """The message as a function of the `chosen` rows alone, and their wide values."""

        def function(*values: jax.Array) -> jax.Array:
            replaced = dict(zip(chosen, values, strict=True))
            return self(*(replaced.get(i, row) for i, row in enumerate(rows)))

        return function, [rows[i].astype(self.wide) for i in chosen]


def pull_back(
    edges: Edges,
    message: Message,
    features: Sequence[jax.Array],
    wanted: Sequence[bool],
    inputs: Sequence[Input],
    cotangent: Callable[..., jax.Array] = lambda messages, rows: rows,
) -> Gradients:
    """This device's share of the features' gradients, in one sweep that recomputes the messages.

    Args:
      edges: The edges to visit.
      message: What they sent.
      features: The arrays that `message` reads.
      wanted: For each of them, whether to compute its gradient.
      inputs: The arrays that `cotangent` reads.
      cotangent: Maps a chunk's messages and rows of `inputs` to the messages' cotangent.
    """
    chosen = [i for i, flag in enumerate(wanted) if flag]
    axes = varying(edges, features, [array for _, array in inputs])

    def narrow(i: int, gradient: jax.Array) -> jax.Array:
        complete = message.places[i] is At.EDGE and varying(features[i]) == axes
        return gradient.astype(features[i].dtype) if complete else gradient

    def gradients(*rows: jax.Array) -> list[jax.Array]:
        function, values = message.varied(rows[: len(features)], chosen)
        messages, transpose = jax.vjp(function, *values)
        weights = cotangent(messages, *rows[len(features) :]).astype(message.wide)
        return list(map(narrow, chosen, transpose(weights)))

    outputs = [Output(message.places[i]) for i in chosen]
    results = iter(sweep(edges, gradients, [*message.inputs(features), *inputs], outputs))
    return tuple(next(results) if flag else None for flag in wanted)
