"""Sums over edges that were sorted into bundles, each with a few edges of one node.

Most of a sum's time goes to scattering each message to its node. A bundle's messages are added up
as they are gathered, so that one scatter, in the order of the nodes, serves them all.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.rows import keep_rows
from jaxce._graph.edges import At, Bundles, Edges, Input, take_rows
from jaxce._graph.sweep import sweep

_SLOTS = (1, 2, 4, 8, 16)
_SCATTER_COST = 3
"""About how many slots can be gathered in the time that one bundle is scattered."""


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


def sum_by(
    edges: Edges, function: Callable[..., jax.Array], inputs: Sequence[Input], to: At
) -> jax.Array:
    """A `sweep` that adds its results. A sum at the nodes goes by bundles, if there are any."""
    if edges.sorted is None or to is At.EDGE:
        return sweep(edges, function, inputs, to)
    nodes, others, ids = edges.sorted.by_sender if to is At.SENDER else edges.sorted.by_receiver
    places, slots = [at for at, _ in inputs], ids.shape[1]

    def in_slot(others: jax.Array, ids: jax.Array, arrays: Sequence[jax.Array]) -> jax.Array:
        filled = ids > 0
        rows = [
            x if at is to else take_rows(x, (ids if at is At.EDGE else others) - 1, mode="clip")
            for at, x in zip(places, arrays, strict=True)
        ]
        return keep_rows(filled, function(*(_constant_unless(filled, x) for x in rows)))

    def of_bundle(others: jax.Array, ids: jax.Array, *arrays: jax.Array) -> jax.Array:
        # Written out slot by slot, the gathers and the sum become one kernel.
        results = [in_slot(others[:, k], ids[:, k], arrays) for k in range(slots)]
        return functools.reduce(operator.add, results)

    # To the sweep, each bundle is an edge that arrives at the bundle's node. It reads that node's
    # rows, and hands over the other arrays whole, for each slot to index.
    chunk_size = edges.chunk_size and max(1, edges.chunk_size // slots)
    as_edges = Edges(None, jnp.asarray(nodes), 0, edges.rows(to), chunk_size, edges.axes)
    tables = [(At.EDGE, jnp.asarray(table)) for table in (others, ids)]
    operands = [(At.RECEIVER if at is to else At.SHARED, x) for at, x in inputs]
    return sweep(as_edges, of_bundle, tables + operands, At.RECEIVER)


def _constant_unless(filled: jax.Array, rows: jax.Array) -> jax.Array:
    """`rows`, with no derivative in empty slots, which may hold NaN or divide by 0.

    Masking the values too would slow the sum down. XLA removes a choice between equal arrays.
    """
    return keep_rows(filled, rows, lax.stop_gradient(rows))
