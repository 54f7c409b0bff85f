"""The loop over one device's edges: read a chunk's rows, apply a function, write its results.

Padding is settled here, on the way in and on the way out, so no function has to think of it and
nothing that one computes on a padding edge reaches a value or a derivative of any order.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._arguments import in_range
from jaxce._graph.rows import fill_rows, get_rows
from jaxce._sharding.merge import Axes
from jaxce._sharding.varying import psum, vary, varying

DEFAULT_CHUNKS = {"cpu": (2**18, 1), "tpu": (2**24, 128), "default": (2**26, 1)}
"""By platform, the edges times features in a chunk, and the fewest features that a row counts as.

A CPU wants a chunk that fits its cache, and the others few launches. A TPU pads rows to 128 lanes.
"""


class At(enum.Enum):
    """Which row of an array belongs to an edge."""

    SENDER = enum.auto()
    RECEIVER = enum.auto()
    EDGE = enum.auto()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Edges:
    """One device's edges.

    Attributes:
      senders: `[E]`, or None for an op without any.
      receivers: `[E]`.
      num_senders: The rows of an array at `At.SENDER`.
      num_receivers: The rows of an array at `At.RECEIVER`.
      chunk_size: The most edges at a time, or None for the platform's default.
      axes: The mesh axes along which the other edges lie.
    """

    senders: jax.Array | None
    receivers: jax.Array
    num_senders: int = dataclasses.field(metadata={"static": True})
    num_receivers: int = dataclasses.field(metadata={"static": True})
    chunk_size: int | None = dataclasses.field(metadata={"static": True})
    axes: Axes = dataclasses.field(metadata={"static": True})

    def rows(self, at: At) -> int:
        nodes = self.num_senders if at is At.SENDER else self.num_receivers
        return len(self.receivers) if at is At.EDGE else nodes


Input = tuple[At, jax.Array]
Combine = Literal["add", "min", "max"]


def sweep(
    edges: Edges,
    function: Callable[..., jax.Array],
    inputs: Sequence[Input],
    to: At,
    combine: Combine = "add",
) -> jax.Array:
    """Applies `function` to the inputs' rows for each edge, and collects its results.

    Args:
      edges: The edges to visit.
      function: Maps an array `[chunk, ...]` for each input to one result `[chunk, ...]`.
      inputs: Arrays, and which of their rows to read. A sender out of range reads NaN.
      to: The row that an edge's result goes to. At `At.EDGE`, padding gets 0.
      combine: How the results of edges that share a node are combined.

    Returns:
      The results of this device's edges only.
    """
    count = edges.rows(At.EDGE)
    places, arrays = zip(*inputs, strict=True)
    axes = varying(edges, arrays)
    # Cast outside the loop, or a derivative would sum over devices once a chunk.
    edges, arrays = vary((edges, arrays), axes)

    def apply(chunk: _Chunk) -> jax.Array:
        return function(*map(chunk.read, places, arrays))

    result = jax.eval_shape(lambda: apply(_Chunk(edges, 0, count)))

    def run(size: int) -> jax.Array:
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(total: jax.Array, first: jax.Array | int) -> tuple[jax.Array, None]:
            chunk = _Chunk(edges, first, size)
            return chunk.write(to, combine, total, apply(chunk)), None

        shape = (edges.rows(to), *result.shape[1:])
        total = vary(jnp.full(shape, _identity(combine, result.dtype), result.dtype), axes)
        if size == count:
            return step(total, 0)[0]
        if to is At.EDGE:
            # Any start will do, and XLA would keep one array of zeros for several sweeps to copy.
            total = jnp.broadcast_to(lax.stop_gradient(apply(_Chunk(edges, 0, 1))), shape)
        # In reverse, so that the zeros which the last chunk writes on its overlap are overwritten.
        firsts = jnp.arange(0, count, size, dtype=jnp.int32)
        return lax.scan(step, total, firsts, reverse=True)[0]

    width = max(math.prod(array.shape[1:]) for array in (*arrays, result))
    sizes = {
        platform: min(count, edges.chunk_size or max(1, elements // max(width, narrowest)))
        for platform, (elements, narrowest) in DEFAULT_CHUNKS.items()
    }
    if len(set(sizes.values())) == 1:
        return run(sizes["default"])
    return lax.platform_dependent(**{p: functools.partial(run, n) for p, n in sizes.items()})


def sum_at_receivers(
    edges: Edges, function: Callable[..., jax.Array], inputs: Sequence[Input]
) -> jax.Array:
    """Adds up `function` of the inputs' rows at each receiver, over the edges of every device."""
    return psum(sweep(edges, function, inputs, At.RECEIVER), edges.axes)


class _Chunk:
    """The `size` edges from `first` on.

    The last chunk moves back to fit, and takes the edges that it sees again for padding. A padded
    copy of the per-edge arrays would cost the memory that chunks are there to save.
    """

    def __init__(self, edges: Edges, first: jax.Array | int, size: int) -> None:
        count = edges.rows(At.EDGE)
        self.whole = size == count
        self.size = size
        self.start = jnp.minimum(first, count - size)
        receivers = self._slice(edges.receivers)
        self.real = in_range(receivers, edges.num_receivers)
        if size and count % size:
            self.real &= jnp.arange(size, dtype=jnp.int32) >= first - self.start
        self.index = {At.RECEIVER: jnp.where(self.real, receivers.astype(jnp.int32), -1)}
        if edges.senders is not None:
            senders = self._slice(edges.senders)
            known = self.real & in_range(senders, edges.num_senders)
            self.index[At.SENDER] = jnp.where(known, senders.astype(jnp.int32), -1)

    def read(self, at: At, array: jax.Array) -> jax.Array:
        if at is At.EDGE:
            return self._without_padding(self._slice(array))
        if not len(array):  # JAX refuses to index an empty axis.
            array = jnp.pad(array, [(0, 1)] + [(0, 0)] * (array.ndim - 1))
        return array.at[self.index[at]].get(mode="fill", wrap_negative_indices=False)

    def write(self, at: At, combine: Combine, total: jax.Array, rows: jax.Array) -> jax.Array:
        if at is At.EDGE:
            rows = self._without_padding(rows)
            return rows if self.whole else fill_rows(total, self.start, rows)
        if not len(total):
            return total
        scatter = getattr(total.at[self.index[at]], combine)
        return scatter(rows, mode="drop", wrap_negative_indices=False)

    def _slice(self, array: jax.Array) -> jax.Array:
        return array if self.whole else get_rows(array, self.start, self.size)

    def _without_padding(self, rows: jax.Array) -> jax.Array:
        real = lax.expand_dims(self.real, range(1, rows.ndim))
        return jnp.where(real, rows, jnp.zeros((), rows.dtype))


def _identity(combine: Combine, dtype: jnp.dtype) -> float:
    if combine == "add":
        return 0
    if jnp.issubdtype(dtype, jnp.floating):
        return math.inf if combine == "min" else -math.inf
    return jnp.iinfo(dtype).max if combine == "min" else jnp.iinfo(dtype).min
