"""Which edges hold each node's minimum or maximum.

Derivatives only read marks, one bit for each entry of each message, that the forward pass sets.

Two compilations of one formula need not round alike, so in general a recomputed message cannot be
compared with an extreme. `find_leaders` therefore marks the winners in the pass that finds the
extremes. `fixed/peaks.py` is faster, for messages that have only one way to round.
"""

import math
from collections.abc import Sequence
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._core.checks import is_floating
from jaxce._graph.edges import At, Chunk, Edges
from jaxce._graph.sweep import Apply, empty_total, fold, result_types, sum_at_receivers, sweep
from jaxce._sharding.merge import Axes
from jaxce._sharding.varying import pmax, pmin, vary, varying

MinOrMax: TypeAlias = Literal["min", "max"]
Leaf = TypeVar("Leaf")


class Leaders(NamedTuple):
    """What one device knows after a pass over its edges, from the last to the first.

    Attributes:
      peak: `[nodes, ...]`, the extreme of its messages.
      marks: `[E, bytes]`, set where a message equalled the extreme so far.
      overtaken: `[nodes, ...]`, the end of the chunk in which the extreme last improved. Edges from
        that position on were visited before then, so their marks no longer count.
    """

    peak: jax.Array
    marks: jax.Array
    overtaken: jax.Array


class Winners(NamedTuple, Generic[Leaf]):
    """The outcome over all devices.

    Attributes:
      peak: `[nodes, ...]`, the extreme of all messages.
      marks: `[E, bytes]`, set where a message equals it.
      ties: `[nodes, ...]`, how many edges share a cotangent, or None if each gets all of it.
    """

    peak: Leaf
    marks: Leaf
    ties: Leaf | None


def find_leaders(
    apply: Apply, op: MinOrMax, size: int, edges: Edges, arrays: Sequence[jax.Array]
) -> list[Leaders]:
    """Evaluates each message once, and returns the leaders for each result of `apply`."""

    def start(result: jax.core.ShapedArray) -> Leaders:
        peak = empty_total(edges, At.RECEIVER, op, result)
        marks = jnp.zeros((edges.count, -(-math.prod(result.shape[1:]) // 8)), jnp.uint8)
        overtaken = jnp.full(peak.shape, edges.count, jnp.int32)
        return vary(Leaders(peak, marks, overtaken), varying(peak))

    def update(chunk: Chunk, leaders: Leaders, messages: jax.Array) -> Leaders:
        # The peak and the marks must come from the very same messages. And the old peak must be
        # read before it is written, or XLA would copy every node's peak for each chunk.
        messages, before = stored(messages, chunk.read(At.RECEIVER, leaders.peak))
        peak = chunk.write(At.RECEIVER, op, leaders.peak, messages)
        after = chunk.read(At.RECEIVER, peak)
        overtaken = jnp.where(same(before, after), edges.count, chunk.start + chunk.size)
        return Leaders(
            peak,
            chunk.write(At.EDGE, "add", leaders.marks, pack(same(messages, after))),
            chunk.write(At.RECEIVER, "min", leaders.overtaken, overtaken),
        )

    def step(chunk: Chunk, state: list[Leaders]) -> list[Leaders]:
        return [update(chunk, *pair) for pair in zip(state, apply(chunk, arrays), strict=True)]

    return fold(edges, size, step, [start(r) for r in result_types(apply, size, edges, arrays)])


def settle(edges: Edges, op: MinOrMax, split_ties: bool, leaders: Leaders) -> Winners[jax.Array]:
    """Clears the marks that a later chunk or another device has beaten, and counts the rest."""
    peak = peak_of_devices(edges.axes, op, leaders.peak)
    overtaken = jnp.where(same(leaders.peak, peak), leaders.overtaken, 0)

    def still_leading(marks: jax.Array, position: jax.Array, overtaken: jax.Array) -> jax.Array:
        return marks & pack(lax.expand_dims(position, range(1, overtaken.ndim)) < overtaken)

    positions = jnp.arange(edges.count, dtype=jnp.int32)
    inputs = [(At.EDGE, leaders.marks), (At.EDGE, positions), (At.RECEIVER, overtaken)]
    return with_ties(edges, split_ties, peak, sweep(edges, still_leading, inputs, At.EDGE))


def peak_of_devices(axes: Axes, op: MinOrMax, local: jax.Array) -> jax.Array:
    """The extreme of every device's `local` extremes."""
    peak = (pmax if op == "max" else pmin)(local, axes)
    if axes and is_floating(local):  # The collective may have dropped a NaN.
        peak = jnp.where(pmax(jnp.isnan(local).astype(jnp.int8), axes) > 0, jnp.nan, peak)
    return peak


def only_winners(marks: jax.Array, rows: jax.Array) -> jax.Array:
    """A chunk's `rows`, with 0 for each entry whose mark is not set."""
    return jnp.where(_unpack(marks, rows.shape[1:]), rows, 0)


def with_ties(
    edges: Edges, split_ties: bool, peak: jax.Array, marks: jax.Array
) -> Winners[jax.Array]:
    """The winners that `marks` sets, counted at each node if they are to share a cotangent."""
    if not split_ties:
        return Winners(peak, marks, None)
    shape = peak.shape[1:]
    ties = sum_at_receivers(
        edges, lambda m: _unpack(m, shape).astype(jnp.int32), [(At.EDGE, marks)]
    )
    return Winners(peak, marks, ties)


def stored(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Makes XLA write all `arrays` to memory here, and not compute them anew in each later kernel.

    The CPU back end of JAX 0.10 fuses through a barrier but not through a loop, so on a CPU a loop
    negates them twice.
    """

    def negate(_: jax.Array, arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return tuple(-array for array in arrays)

    return lax.platform_dependent(
        arrays, cpu=lambda a: lax.fori_loop(0, 2, negate, a), default=lax.optimization_barrier
    )


def same(a: jax.Array, b: jax.Array) -> jax.Array:
    """Equality, under which NaN equals NaN."""
    return (a == b) | (jnp.isnan(a) & jnp.isnan(b))


def pack(flags: jax.Array) -> jax.Array:
    """Packs each row's flags into bytes. Bit `b` of the bytes holds the `b`-th eighth of a row."""
    flags = flags.reshape(len(flags), math.prod(flags.shape[1:])).astype(jnp.uint8)
    flags = jnp.pad(flags, [(0, 0), (0, -flags.shape[1] % 8)])
    eighths = flags.reshape(len(flags), 8, flags.shape[1] // 8)
    return jnp.sum(eighths << _bits(), 1, dtype=jnp.uint8)


def _unpack(marks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    bits = marks[:, None, :] >> _bits() & 1
    flags = bits.reshape(len(marks), 8 * marks.shape[1])[:, : math.prod(shape)]
    return flags.reshape(len(marks), *shape).astype(bool)


def _bits() -> jax.Array:
    return jnp.arange(8, dtype=jnp.uint8)[None, :, None]
