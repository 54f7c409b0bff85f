"""A sweep that keeps the minimum or maximum at each node, and may mark the edges that hold it.

Such a sweep has no derivative. Its results are the extreme of each of the function's, and then
perhaps their marks: `[edges, bytes]`, with a bit for each entry of each message.

Two compilations of one formula need not round alike, so in general a recomputed message cannot be
compared with an extreme. The loop therefore marks each message that equals the extreme so far, and
notes when that last improved. A second loop clears the marks that were overtaken.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._core.arrays import is_floating
from jaxce._mesh.collectives import pmax, pmin, vary, varying
from jaxce._mesh.rules import Axes
from jaxce._sweep.loop import Items, Loop
from jaxce._sweep.sweep import OWN, Chunk, Place, Rows, Sweep, for_each_example


class _Leaders(NamedTuple):
    """What one device knows of one result, as it passes from its last edge to its first.

    Attributes:
      peak: `[nodes, ...]`, the extreme of its messages.
      marks: `[edges, bytes]`, set where a message equalled the extreme so far.
      overtaken: `[nodes, ...]`, the end of the chunk in which the extreme last improved. Edges from
        that position on were visited before then, so their marks no longer count.
    """

    peak: jax.Array
    marks: Any = None
    overtaken: Any = None


def on_one_device(loop: Loop) -> Rows:
    """The peaks of one device's messages, and then if they are marked, the rest of `_Leaders`."""
    sweep, marked = loop.sweep, loop.sweep.targets[-1].at == OWN
    at_nodes, nodes = sweep.targets[0], sweep.nodes[0]
    pack_rows = for_each_example(pack, loop.axis)

    def start(rows: Any) -> _Leaders:
        peak = loop.full(at_nodes, rows, _worst(sweep.extreme, rows.dtype), rows.dtype, nodes)
        if not marked:
            return _Leaders(peak)
        bits = jax.make_jaxpr(pack_rows)(rows).out_avals[0]
        marks = loop.full(Place(OWN), bits, 0, bits.dtype, loop.count)
        return _Leaders(peak, marks, loop.full(at_nodes, rows, loop.count, jnp.int32, nodes))

    def keep(extreme: Any, total: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        def scatter(total: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
            return getattr(total.at[ids], extreme)(rows, mode="drop", wrap_negative_indices=False)

        return for_each_example(scatter, loop.axis)(total, ids, rows) if nodes != 0 else total

    def update(items: Items, leaders: _Leaders, messages: jax.Array) -> _Leaders:
        ids = items.ids(0)
        if not marked:
            return _Leaders(keep(sweep.extreme, leaders.peak, ids, messages))
        # The peak and the marks must come from the very same messages. And the old peak must be
        # read before it is written, or XLA would copy every node's peak for each chunk.
        messages, before = _stored(messages, loop.take(leaders.peak, ids))
        peak = keep(sweep.extreme, leaders.peak, ids, messages)
        after = loop.take(peak, ids)
        overtaken = jnp.where(same(before, after), loop.count, items.start + loop.size)
        return _Leaders(
            peak,
            items.write(leaders.marks, pack_rows(same(messages, after))),
            keep("min", leaders.overtaken, ids, overtaken.astype(jnp.int32)),
        )

    def step(items: Items, state: list[_Leaders]) -> list[_Leaders]:
        return [update(items, *pair) for pair in zip(state, loop.results(items), strict=True)]

    fields = zip(*loop.fold(step, list(map(start, loop.types))), strict=True)
    return [x for field in fields for x in field if x is not None]


def places_of_totals(sweep: Sweep) -> tuple[Place, ...]:
    """Where the arrays lie that `on_one_device` returns."""
    marked = sweep.targets[-1].at == OWN
    return (*sweep.targets, *sweep.targets[: len(sweep.targets) // 2 * marked])


def over_devices(
    sweep: Sweep, platform: str | None, receivers: jax.Array, totals: Rows, axes: Sequence[Axes]
) -> Rows:
    """The extremes of every device's `totals`, and the marks that no chunk or device has beaten."""
    count = sum(place.at != OWN for place in sweep.targets)
    peaks = [_merged(sweep.extreme, *pair) for pair in zip(totals[:count], axes, strict=False)]
    marks, overtaken = totals[count : 2 * count], totals[2 * count :]
    if not marks:
        return peaks

    def still_leading(_: Chunk, rows: Rows) -> Rows:
        positions, marks, overtaken = rows[1], rows[2 : 2 + count], rows[2 + count :]
        counting = (lax.expand_dims(positions, range(1, x.ndim)) < x for x in overtaken)
        return [bits & pack(flags) for bits, flags in zip(marks, counting, strict=True)]

    overtaken = list(map(jnp.where, map(same, totals, peaks), overtaken, [0] * count))
    positions = lax.broadcasted_iota(jnp.int32, receivers.shape, sweep.vmaps)
    clearing = sweep.derived(
        function=for_each_example(still_leading, sweep.vmaps),
        origins=(sweep.origins[0], *[Place(OWN)] * (1 + count), *[Place(0)] * count),
        targets=(Place(OWN),) * count,
        types=sweep.types[count:],
        foreign=None,
    )
    operands = [receivers, vary(positions, varying(receivers)), *marks, *overtaken]
    return peaks + Loop(clearing, platform, operands).totals()


def same(a: jax.Array, b: jax.Array) -> jax.Array:
    """Equality, under which NaN equals NaN."""
    return (a == b) | (jnp.isnan(a) & jnp.isnan(b))


def pack(flags: jax.Array) -> jax.Array:
    """Packs each row's flags into bytes. Bit `b` of the bytes holds the `b`-th eighth of a row."""
    rows, width = flags.shape[0], math.prod(flags.shape[1:])
    flags = flags.reshape(rows, width).astype(jnp.uint8)
    flags = jnp.pad(flags, [(0, 0), (0, 8 * packed_width(width) - width)])
    return jnp.sum(flags.reshape(rows, 8, packed_width(width)) << _bits(), 1, dtype=jnp.uint8)


def unpack(marks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The flags that `pack` took, whose rows had this `shape`."""
    flags = (marks[:, None, :] >> _bits() & 1).reshape(marks.shape[0], 8 * marks.shape[1])
    return lax.slice_in_dim(flags, 0, math.prod(shape), axis=1).reshape(marks.shape[0], *shape) > 0


def packed_width(entries: int) -> int:
    """The bytes of marks for a row of that many entries. A symbolic number gets a byte for each."""
    return -(-entries // 8) if isinstance(entries, int) else entries


def _bits() -> jax.Array:
    return jnp.arange(8, dtype=jnp.uint8)[None, :, None]


def _merged(extreme: str | None, local: jax.Array, axes: Axes) -> jax.Array:
    peak = (pmax if extreme == "max" else pmin)(local, axes)
    if axes and is_floating(local):  # The collective may have dropped a NaN.
        peak = jnp.where(pmax(jnp.isnan(local).astype(jnp.int8), axes) > 0, jnp.nan, peak)
    return peak


def _stored(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Makes XLA write all `arrays` to memory here, and not compute them anew in each later kernel.

    The CPU back end of JAX 0.10 fuses through a barrier but not through a loop, so on a CPU a loop
    negates them twice.
    """

    def negate(_: jax.Array, arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return tuple(-array for array in arrays)

    return lax.platform_dependent(
        arrays, cpu=lambda a: lax.fori_loop(0, 2, negate, a), default=lax.optimization_barrier
    )


def _worst(extreme: str | None, dtype: jnp.dtype) -> float:
    if jnp.issubdtype(dtype, jnp.floating):
        return math.inf if extreme == "min" else -math.inf
    return jnp.iinfo(dtype).max if extreme == "min" else jnp.iinfo(dtype).min
