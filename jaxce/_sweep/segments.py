"""Sums at nodes: `jax.ops.segment_sum`, a chunk of edges or of bundles at a time."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.arrays import in_range, is_floating, keep_rows
from jaxce._sweep.sweep import OWN, SHARED, Chunk, Place, Rows, Sweep, for_each_example

_EDGES_A_ROW = 4096
_FEWEST_SAMPLES = 8  # A sum of fewer edges than these stand for is accurate as it is.
_GOLDEN = 2654435769  # 2**32 over the golden ratio. Its multiples follow no pattern of a graph's.


class SegmentSum:
    """A sum at the `nodes` that one device's `ids` name. Arrays start with `vmaps` more axes.

    One running sum drifts: in float32, four million times 0.1 comes out 4% short. So one edge in
    `_EDGES_A_ROW` is sampled, and each sample gives its node a spare row. A node that has spare
    rows spreads its edges over them, about that many to each, and they are added up at the end.

    The spare rows may lie `apart`, in an array of their own. The nodes' rows can then be the result
    itself, and need no copy. That takes a second scatter, which only a CPU skips through cheaply.
    """

    def __init__(self, ids: jax.Array, nodes: int, vmaps: int, apart: bool) -> None:
        self._nodes, self._vmaps, self._apart, self._spares = nodes, vmaps, apart, 0
        count = ids.shape[-1]
        if isinstance(count, int) and count >= _FEWEST_SAMPLES * _EDGES_A_ROW and nodes:
            self._spares = count // _EDGES_A_ROW
            self._owners, self._rows = for_each_example(self._sample, vmaps)(ids)

    def start(self, zeros: Callable[[int], jax.Array]) -> Rows:
        """The running sums, from `zeros` of a given length. Integers need no spare rows."""
        total = zeros(self._nodes)
        if not (self._spares and is_floating(total)):
            return [total]
        return [total, zeros(self._spares)] if self._apart else [zeros(self._nodes + self._spares)]

    def add(self, totals: Rows, ids: jax.Array, positions: jax.Array, rows: jax.Array) -> Rows:
        """Adds a chunk's `rows` at `ids`, which are -1 on padding."""
        places, add = [ids], for_each_example(_add, self._vmaps)
        if self._spares and is_floating(totals[0]):
            spare = for_each_example(self._spread, self._vmaps)(self._rows, ids, positions)
            places = [jnp.where(spare < 0, ids, -1 if self._apart else self._nodes + spare), spare]
        return [add(x, at, rows.astype(x.dtype)) for x, at in zip(totals, places, strict=False)]

    def finish(self, totals: Rows) -> jax.Array:
        if not (self._spares and is_floating(totals[0])):
            return totals[0]
        nodes, spares = totals if self._apart else jnp.split(totals[0], [self._nodes], self._vmaps)
        return for_each_example(_add, self._vmaps)(nodes, self._owners, spares)

    def _sample(self, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The owner of each spare row, and for each node its first row and how many it has."""
        blocks = np.arange(self._spares)
        sample = ids[blocks * _EDGES_A_ROW + blocks * _GOLDEN % 2**32 * _EDGES_A_ROW // 2**32]
        owners = jnp.where(in_range(sample, self._nodes), sample.astype(jnp.int32), self._nodes)
        owners, spare = jnp.sort(owners), jnp.arange(self._spares, dtype=jnp.int32)
        counts = jax.ops.segment_sum(jnp.ones_like(owners), owners, self._nodes)
        first = jax.ops.segment_min(spare, owners, self._nodes)
        return owners, jnp.stack([first, counts], 1)

    @staticmethod
    def _spread(table: jax.Array, ids: jax.Array, positions: jax.Array) -> jax.Array:
        """Each edge's spare row, or -1 if its node has none."""
        first, counts = table.at[ids].get(mode="clip", wrap_negative_indices=False).T
        fraction = (positions.astype(jnp.uint32) * np.uint32(_GOLDEN) >> 10).astype(jnp.float32)
        turn = (fraction * 2.0**-22 * counts.astype(jnp.float32)).astype(jnp.int32)
        return jnp.where((ids < 0) | (counts == 0), -1, first + turn)


def _add(total: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    # XLA makes this one scatter into `total`, whose cost does not grow with the number of nodes.
    return total + jax.ops.segment_sum(rows, ids, total.shape[0]) if total.shape[0] != 0 else total


_SLOTS = (1, 2, 4, 8, 16)
_SCATTER_COST = 3
"""About how many slots can be gathered in the time that one bundle is scattered."""


class Bundles(NamedTuple):
    """Edges sorted by one of their ends. Ids in the slots count from 1, so 0 marks an empty one.

    Most of a sum's time goes to scattering each message to its node. A bundle's messages are added
    up as they are gathered, so that one scatter, in the order of the nodes, serves them all.

    Attributes:
      nodes: `[bundles]`, the node that the bundle's edges share.
      others: `[bundles, slots]`, the node at each edge's other end.
      edges: `[bundles, slots]`, each edge's position in the caller's order.
    """

    nodes: Any
    others: Any
    edges: Any


def make_bundles(own: np.ndarray, other: np.ndarray, real: np.ndarray) -> Bundles:
    """Sorts the `real` edges by their `own` end, on the host."""
    # One sort of keys that carry the edge in their low half is much faster than an argsort.
    keys = own.astype(np.int64)
    keys <<= 32
    keys |= np.arange(len(own), dtype=np.int32)
    keys = keys if real.all() else keys[real]
    keys.sort()
    edges, ends = keys.astype(np.int32), np.right_shift(keys, 32, out=keys)
    starts = np.flatnonzero(np.append(True, ends[1:] != ends[:-1])[: len(ends)])
    degrees = np.diff(starts, append=len(ends))

    slots = min(_SLOTS, key=lambda n: (-(-degrees // n)).sum() * (n + _SCATTER_COST))
    counts = -(-degrees // slots)
    used = np.full(counts.sum(), slots, np.int8)
    used[counts.cumsum() - 1] = degrees - slots * (counts - 1)
    filled = np.arange(slots, dtype=np.int8)[None] < used[:, None]

    def in_slots(ids: np.ndarray) -> np.ndarray:
        table = np.zeros(filled.shape, np.int32)
        table[filled] = ids + 1
        return table

    nodes = np.repeat(ends[starts].astype(np.int32), counts)
    return Bundles(nodes, in_slots(other[edges]), in_slots(edges))


def over_bundles(sweep: Sweep, platform: str | None, arrays: Rows) -> tuple[Sweep, Rows]:
    """A sweep with one sum at the nodes, as a sweep whose items are bundles, and its operands."""
    (target,), axis = sweep.targets, sweep.vmaps
    assert sweep.bundles is not None and isinstance(target.at, int)
    positions, most_edges = sweep.bundles
    tables = Bundles(*arrays[positions[target.at]])
    slots = tables.edges.shape[-1]
    if not tables.nodes.size:
        return sweep, arrays

    def in_slot(chunk: Chunk, others: jax.Array, edges: jax.Array, arrays: Rows) -> jax.Array:
        def read(place: Place, x: jax.Array) -> jax.Array:
            if place.at in (target.at, SHARED):
                return x
            ids = (edges if place.at == OWN else others).ravel() - 1
            return jnp.take(x, ids, axis, mode="clip")

        filled = dataclasses.replace(chunk, real=edges > 0)
        (rows,) = sweep.function(filled, list(map(read, sweep.origins, arrays)))
        return keep_rows(filled.real, rows)

    def function(chunk: Chunk, rows: Rows) -> Rows:
        # Written out slot by slot, the gathers and the sum become one kernel.
        _, others, edges, *arrays = rows
        sums = (in_slot(chunk, others[..., k], edges[..., k], arrays) for k in range(slots))
        return [functools.reduce(operator.add, sums)]

    # A bundle reads its own node's rows, and hands over the other arrays whole.
    at_node, table = Place(0), dataclasses.replace(sweep.origins[0], at=OWN)
    places = (at_node if place.at == target.at else Place(SHARED) for place in sweep.origins)
    bundled = sweep.derived(
        function=function,
        origins=(table, table, table, *places),
        targets=(dataclasses.replace(target, at=0),),
        nodes=(sweep.nodes[target.at],),
        chunk_size=(lambda *_: max(1, most_edges // slots)) if most_edges else sweep.chunk_size,
    )
    return bundled, [*tables, *arrays]
