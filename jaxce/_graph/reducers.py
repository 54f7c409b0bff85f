"""What becomes of the messages at their receivers, whether they are fixed or learned.

Each reducer is a few sweeps, with ordinary JAX on the nodes' arrays in between.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.arrays import accumulator_dtype, is_floating, keep_rows
from jaxce._core.autodiff import with_derivative_of, with_transpose_of
from jaxce._graph.edges import RECEIVER, Edges, Operand, Row
from jaxce._sweep.extremes import pack, packed_width, same, unpack
from jaxce._sweep.sweep import OWN, Chunk, Rows

REDUCE_OPS = ("sum", "mean", "min", "max")
TIES = ("split", "all")


@dataclasses.dataclass(frozen=True)
class Messages:
    """What each edge of a graph sends.

    Attributes:
      edges: The graph.
      function: Maps a chunk's rows of the operands to its messages. It closes over no traced value.
      operands: The arrays that it reads.
      rows: The type of each of its results.
      how: Fields of the `Sweep` that runs it.
    """

    edges: Edges
    function: Callable[[Chunk, Rows], Rows]
    operands: Sequence[Operand]
    rows: Sequence[Row]
    how: Mapping[str, Any]

    def sweep(
        self,
        then: Callable[..., Iterable[jax.Array]],
        results: Sequence[tuple[str | int, Row]],
        *others: Operand,
        **fields: Any,
    ) -> Rows:
        """Sweeps `then(messages, *rows of the others)`."""
        function, count = self.function, len(self.operands)
        return self.edges.sweep(
            lambda chunk, rows: list(then(function(chunk, rows[:count]), *rows[count:])),
            [*self.operands, *others],
            results,
            **{**self.how, **fields},
        )


def result_dtype(dtypes: Sequence[Any], divides: bool) -> np.dtype:
    """The promoted dtype, in which booleans count as integers and their quotients as floats."""
    dtype = jnp.result_type(*dtypes)
    if dtype == np.bool_:  # As in jnp.sum.
        dtype = jnp.result_type(int)
    if divides and jnp.issubdtype(dtype, jnp.integer):
        return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    return dtype


def wide(row: Row, divides: bool = False) -> Row:
    """`row` in the dtype in which messages are computed, compared and added up."""
    row = row._replace(dtype=result_dtype([row.dtype], divides))
    return row._replace(dtype=accumulator_dtype(row.dtype)) if is_floating(row) else row


def reduce(
    messages: Messages, count: int, reduce_op: str, ties: str, repeatable: bool = False
) -> Rows:
    """Reduces the first `count` results at the receivers, and returns the others for each edge.

    A message is `repeatable` if every compilation rounds it alike.
    """
    edges, is_mean = messages.edges, reduce_op == "mean"
    reduced = [wide(row, is_mean) for row in messages.rows[:count]]
    results: list[tuple[str | int, Row]] = [(RECEIVER, row) for row in reduced]
    results += [(OWN, row) for row in messages.rows[count:]]

    def widened(every: Rows) -> Rows:
        return [x.astype(row.dtype) for x, row in zip(every, reduced, strict=False)]

    if reduce_op in ("sum", "mean") or not count:
        totals = messages.sweep(lambda every: widened(every) + every[count:], results)
        degree = _in_degree(edges) if is_mean else None
        nodes = [_divide_among(total, degree) for total in totals[:count]]
    else:
        peaks, marks = _winners(messages, widened, reduced, reduce_op, repeatable)

        def winning(every: Rows, *marks: jax.Array) -> Rows:
            pairs = zip(marks, widened(every), strict=True)
            return [jnp.where(unpack(bits, x.shape[1:]), x, 0) for bits, x in pairs] + every[count:]

        # An extreme has the derivative of the winners' sum, whose value the compiler drops.
        totals, reached = messages.sweep(winning, results, *marks), _in_degree(edges) > 0
        for i, row in enumerate(reduced):
            if is_floating(row):
                sharing = _count_winners(edges, marks[i], row) if ties == "split" else None
                peaks[i] = with_derivative_of(peaks[i], _divide_among(totals[i], sharing))
        nodes = [keep_rows(reached, peak) for peak in peaks]
    dtypes = (result_dtype([row.dtype], is_mean) for row in messages.rows)
    return [x.astype(dtype) for x, dtype in zip(nodes, dtypes, strict=False)] + totals[count:]


def attend(messages: Messages) -> Rows:
    """Weighs the results after the first by the softmax of the first, and sums them."""
    rows = [wide(row, divides=True) for row in messages.rows]

    def weighted(every: Rows, peak: jax.Array) -> Rows:
        scores, *values = (x.astype(row.dtype) for x, row in zip(every, rows, strict=True))
        weights = _exp(scores, peak)
        kept = [jnp.where(_align(jnp.isneginf(scores), x), 0, x) for x in values]
        return [weights, *(_align(weights, x).astype(x.dtype) * x for x in kept)]

    total, *sums = messages.sweep(weighted, [(RECEIVER, row) for row in rows], _peak(messages))
    total = jnp.where(total == 0, 1, total)
    dtypes = [result_dtype([messages.rows[0].dtype, x.dtype], True) for x in messages.rows[1:]]
    pairs = zip(sums, dtypes, strict=True)
    return [(x / _align(total, x).astype(x.dtype)).astype(dtype) for x, dtype in pairs]


def softmax(messages: Messages) -> jax.Array:
    """The softmax of each node's incoming messages, which are one array for each edge as it is."""
    (row,), function, how = messages.rows, messages.function, messages.how
    at_nodes, at_edges = (RECEIVER, wide(row)), (OWN, row)

    def on(edges: Edges, scores: jax.Array) -> Messages:
        return Messages(edges, function, [Operand(OWN, scores, row.dims)], [row], how)

    def statistics(given: Messages) -> list[Operand]:
        peak = _peak(given)
        (total,) = given.sweep(lambda every, peak: [_exp(every[0], peak)], [at_nodes], peak)
        return [peak, Operand(RECEIVER, jnp.where(total == 0, 1, total), row.dims)]

    def times(every: Rows, peak: jax.Array, total: jax.Array, *terms: jax.Array) -> Rows:
        """The softmax, times the sum of any `terms`. A masked edge gives 0, even beside NaN."""
        masked = jnp.isneginf(every[0])
        factor = jnp.where(masked, 0, sum(x.astype(total.dtype) for x in terms)) if terms else 1
        return [factor * _exp(every[0], peak) / jnp.where(masked, 1, total)]

    @jax.custom_jvp
    def weights(edges: Edges, x: jax.Array) -> jax.Array:
        return on(edges, x).sweep(times, [at_edges], *statistics(on(edges, x)))[0]

    @weights.defjvp
    def tangent(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        """The softmax times the difference between each edge's tangent and its node's mean one.

        The two may nearly cancel, so one sweep must subtract them before it rounds. `centred` does
        that, and so does the transpose of `own + rest`, which also holds no other such array.
        """
        given, move = on(*primals), Operand(OWN, tangents[1], row.dims)
        known = statistics(given)
        own, mean = given.sweep(lambda *x: 2 * times(*x), [at_edges, at_nodes], *known, move)
        shift = Operand(RECEIVER, -mean, row.dims)
        (rest,) = given.sweep(times, [at_edges], *known, shift)
        (centred,) = given.sweep(times, [at_edges], *known, move, shift)
        return given.sweep(times, [at_edges], *known)[0], with_transpose_of(centred, own + rest)

    return weights(messages.edges, messages.operands[0].array)


def _peak(messages: Messages) -> Operand:
    """Each node's greatest first result, as a shift that cancels, and so needs no derivative."""
    row = wide(messages.rows[0], divides=True)
    (peak,) = messages.sweep(lambda x: [x[0].astype(row.dtype)], [(RECEIVER, row)], extreme="max")
    return Operand(RECEIVER, jnp.where(jnp.isneginf(peak), 0, peak), row.dims)


def _exp(scores: jax.Array, peak: jax.Array) -> jax.Array:
    # The select also keeps a message's last product and this subtraction from becoming one
    # multiply-add, whose result for a score of 1e9 would be far from 0 at the peak itself.
    masked = jnp.isneginf(scores)
    return jnp.where(masked, 0, jnp.exp(jnp.where(masked, peak, scores) - peak))


def _winners(
    messages: Messages,
    widened: Callable[[Rows], Rows],
    rows: Sequence[Row],
    op: str,
    repeatable: bool,
) -> tuple[Rows, list[Operand]]:
    """The extreme of each result at each node, and marks for the entries that hold it."""
    edges, at_nodes = messages.edges, [(RECEIVER, row) for row in rows]

    def marks_of(row: Row) -> Row:
        # Each device packs the marks of its own features, and only it reads them.
        dims = tuple(dim for dim in row.dims if dim and not edges.reference)
        width = packed_width(edges.width(row)) * edges.placement.shards(*dims)
        return Row((width,), np.dtype(np.uint8), (dims or None,))

    at_edges = [(OWN, marks_of(row)) for row in rows]
    constant = [x._replace(array=lax.stop_gradient(x.array)) for x in messages.operands]
    if repeatable:  # Then it is faster to find the extremes first, and to compare afterwards.
        # The barrier makes both sweeps read the very same arrays, and not compute their own.
        constant = [x._replace(array=lax.optimization_barrier(x.array)) for x in constant]
        messages = dataclasses.replace(messages, operands=constant)
        peaks = messages.sweep(widened, at_nodes, extreme=op)
        marks = messages.sweep(
            lambda every, *peaks: map(pack, map(same, widened(every), peaks)),
            at_edges,
            *(Operand(RECEIVER, x, row.dims) for x, row in zip(peaks, rows, strict=True)),
        )
    else:
        messages = dataclasses.replace(messages, operands=constant)
        both = messages.sweep(widened, at_nodes + at_edges, extreme=op)
        peaks, marks = both[: len(rows)], both[len(rows) :]
    return peaks, [Operand(OWN, x, row.dims) for x, (_, row) in zip(marks, at_edges, strict=True)]


def _count_winners(edges: Edges, marks: Operand, row: Row) -> jax.Array:
    shards = [1 if edges.reference else edges.placement.shards(dim) for dim in row.dims]
    shape = tuple(n // m for n, m in zip(row.shape, shards + [1] * len(row.shape), strict=False))
    return edges.sweep(
        lambda _, rows: [unpack(rows[0], shape).astype(jnp.int32)],
        [marks],
        [(RECEIVER, row._replace(dtype=np.dtype(np.int32)))],
    )[0]


def _in_degree(edges: Edges) -> jax.Array:
    counts = RECEIVER, Row((), np.dtype(np.int32))
    return edges.sweep(lambda chunk, _: [chunk.real.astype(jnp.int32)], [], [counts])[0]


def _divide_among(total: jax.Array, count: jax.Array | None) -> jax.Array:
    """Divides `total` by a `count` for each node or for each entry. None and 0 count as 1."""
    if count is None:
        return total
    count = lax.expand_dims(count, range(count.ndim, total.ndim))
    return total / jnp.maximum(count, 1).astype(total.dtype)


def _align(scores: jax.Array, values: jax.Array) -> jax.Array:
    """Reshapes `scores` to broadcast against `values`, as `[E, batch]` to `[E, batch, 1]`."""
    if scores.ndim == values.ndim:
        return scores
    return scores.reshape((*scores.shape[:2], *[1] * values.ndim)[: values.ndim])
