"""The loop over one device's edges: read a chunk's rows, apply a function, write its results.

Padding is settled here, on the way in and on the way out, so no function has to think of it and
nothing that one computes on a padding edge reaches a value or a derivative of any order.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._arguments import AnyArray
from jaxce._sharding.merge import Axes
from jaxce._sharding.varying import psum, vary, varying

CHUNK_ELEMENTS = {"cpu": 2**18, "tpu": 2**24, "default": 2**26}
"""Edges times features in a chunk, by platform: a CPU wants its cache, the others few launches."""


class At(enum.Enum):
    """Which row of an array belongs to an edge."""

    SENDER = enum.auto()
    RECEIVER = enum.auto()
    EDGE = enum.auto()


class Output(NamedTuple):
    """Where a function's result goes, and how those of edges that share a node combine."""

    at: At
    combine: Literal["add", "min", "max"] = "add"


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


def in_range(index: AnyArray, size: int) -> AnyArray:
    """Whether `0 <= index < size`, also where the index's dtype cannot hold `size`."""
    return (index >= 0) & (index < size) if size <= jnp.iinfo(index.dtype).max else index >= 0


def sweep(
    edges: Edges,
    function: Callable[..., Sequence[jax.Array]],
    inputs: Sequence[Input],
    outputs: Sequence[Output],
) -> list[jax.Array]:
    """Applies `function` to the inputs' rows for each edge, and collects its results.

    Args:
      edges: The edges to visit.
      function: Maps an array `[chunk, ...]` for each input to one for each output.
      inputs: Arrays, and which of their rows to read. A sender out of range reads NaN.
      outputs: Where to put each result. Per-edge results are 0 on padding.

    Returns:
      An array for each output, over this device's edges only.
    """
    count = edges.rows(At.EDGE)
    places = [at for at, _ in inputs]
    axes = varying(edges, [array for _, array in inputs])
    # Cast outside the loop, or a derivative would sum over devices once a chunk.
    edges, arrays = vary((edges, [array for _, array in inputs]), axes)

    def apply(chunk: _Chunk) -> Sequence[jax.Array]:
        return function(*map(chunk.read, places, arrays))

    types = jax.eval_shape(lambda: apply(_Chunk(edges, 0, count)))

    def run(size: int) -> list[jax.Array]:
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(totals: list[jax.Array], first: jax.Array | int) -> tuple[list[jax.Array], None]:
            chunk = _Chunk(edges, first, size)
            return list(map(chunk.write, outputs, totals, apply(chunk))), None

        totals = [
            jnp.full((edges.rows(at), *t.shape[1:]), _identity(combine, t.dtype), t.dtype)
            for (at, combine), t in zip(outputs, types, strict=True)
        ]
        if size == count:
            return step(vary(totals, axes), 0)[0]
        return lax.scan(step, vary(totals, axes), jnp.arange(0, count, size, dtype=jnp.int32))[0]

    width = max(1, *(math.prod(array.shape[1:]) for array in (*arrays, *types)))
    sizes = {
        platform: min(count, edges.chunk_size or max(1, elements // width))
        for platform, elements in CHUNK_ELEMENTS.items()
    }
    if len(set(sizes.values())) == 1:
        return run(sizes["default"])
    return lax.platform_dependent(**{p: functools.partial(run, n) for p, n in sizes.items()})


def sum_at_receivers(
    edges: Edges, function: Callable[..., jax.Array], inputs: Sequence[Input]
) -> jax.Array:
    """Adds up `function` of the inputs' rows at each receiver, over the edges of every device."""
    (local,) = sweep(edges, lambda *rows: [function(*rows)], inputs, [Output(At.RECEIVER)])
    return psum(local, edges.axes)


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

    def write(self, output: Output, total: jax.Array, rows: jax.Array) -> jax.Array:
        if output.at is At.EDGE:
            rows = self._without_padding(rows)
            return rows if self.whole else _add_rows(total, self.start, rows)
        if not len(total):
            return total
        combine = getattr(total.at[self.index[output.at]], output.combine)
        return combine(rows, mode="drop", wrap_negative_indices=False)

    def _slice(self, array: jax.Array) -> jax.Array:
        return array if self.whole else _get_rows(array, self.start, self.size)

    def _without_padding(self, rows: jax.Array) -> jax.Array:
        real = lax.expand_dims(self.real, range(1, rows.ndim))
        return jnp.where(real, rows, jnp.zeros((), rows.dtype))


# The tangents of these two are a gather and a scatter, whose transposes XLA does in place.
# Transposing a slice would add up an array of all the edges once a chunk.


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _get_rows(array: jax.Array, start: jax.Array, size: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, start, size, allow_negative_indices=False)


@_get_rows.defjvp
def _get_rows_jvp(size: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    array, start = primals
    return _get_rows(array, start, size), tangents[0][start + jnp.arange(size, dtype=start.dtype)]


@jax.custom_jvp
def _add_rows(total: jax.Array, start: jax.Array, rows: jax.Array) -> jax.Array:
    rows = rows + _get_rows(total, start, len(rows))
    return lax.dynamic_update_slice_in_dim(total, rows, start, 0, allow_negative_indices=False)


@_add_rows.defjvp
def _add_rows_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    _, start, rows = primals
    index = start + jnp.arange(len(rows), dtype=start.dtype)
    return _add_rows(*primals), tangents[0].at[index].add(tangents[2])


def _identity(combine: str, dtype: jnp.dtype) -> float:
    if combine == "add":
        return 0
    if jnp.issubdtype(dtype, jnp.floating):
        return math.inf if combine == "min" else -math.inf
    return jnp.iinfo(dtype).max if combine == "min" else jnp.iinfo(dtype).min
