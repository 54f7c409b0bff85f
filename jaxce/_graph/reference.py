"""The graph ops in plain `jax.numpy` on whole arrays, with an array of all the messages."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.checks import AnyArray, in_range, is_floating
from jaxce._graph.edges import At, Edges
from jaxce._graph.fixed.messages import Message

Results = TypeVar("Results")

_OPS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


def messages(message: Message, edges: Edges, features: Sequence[jax.Array]) -> jax.Array:
    """Every edge's message in the wide dtype, and 0 on padding."""
    real = _within(edges.receivers, edges.num_receivers)
    rank = max(array.ndim for array in features)
    operands = []
    for at, array in zip(message.places, features, strict=True):
        rows = array.astype(message.wide)
        if at is not At.EDGE:
            rows = _take(rows, edges.receivers if at is At.RECEIVER else edges.senders)
        rows = jnp.expand_dims(rows, range(1, 1 + rank - rows.ndim))
        operands.append(jnp.where(_column(real, rank), rows, 1))
    if message.op == "dot":
        result = (operands[0] * operands[1]).sum(-1, keepdims=True, dtype=message.wide)
    else:
        result = operands[0] if message.op == "copy" else _OPS[message.op](*operands)
    return jnp.where(_column(real, rank), result, 0)


def call(
    function: Callable[..., Results],
    edges: Edges,
    places: Sequence[At],
    arrays: Sequence[jax.Array],
) -> Results:
    """`function` of every edge's rows of `arrays`, and 0 on padding."""
    real = _within(edges.receivers, edges.num_receivers)
    # Padding repeats a real edge: at zeros, a norm would give the parameters a gradient of NaN.
    source = jnp.where(real, jnp.arange(edges.count, dtype=int), jnp.argmax(real))
    ends = {At.SENDER: edges.senders, At.RECEIVER: edges.receivers}
    rows = [
        (array if at is At.EDGE else _take(array, ends[at]))[source]
        for at, array in zip(places, arrays, strict=True)
    ]

    def checked(result: jax.Array) -> jax.Array:
        if At.SENDER in places and is_floating(result):
            assert edges.senders is not None
            known = _column(_within(edges.senders, edges.num_senders), result.ndim)
            result = jnp.where(known, result, jnp.nan)
        return _zero_unless(real, result)

    def run(rows: Sequence[jax.Array]) -> Results:
        return jax.tree.map(checked, function(*rows))

    def skip(rows: Sequence[jax.Array]) -> Results:
        return jax.tree.map(jnp.zeros_like, run(rows))

    return jax.lax.cond(real.any(), run, skip, [_zero_unless(real[source], x) for x in rows])


def attend(edges: Edges, scores: jax.Array, values: Sequence[jax.Array]) -> list[jax.Array]:
    """The sum of each array of `values` at the receivers, weighted by the softmax of `scores`."""
    weights, results = softmax(edges, scores), []
    for value in values:
        shape = scores.shape if scores.ndim == value.ndim else (-1, *[1] * (value.ndim - 1))
        kept = jnp.where(scores.reshape(shape) == -jnp.inf, 0, value)
        results.append(reduce("sum", "", edges, weights.reshape(shape).astype(kept.dtype) * kept))
    return results


def reduce(reduce_op: str, ties: str, edges: Edges, values: jax.Array) -> jax.Array:
    """Reduces per-edge `values` at their receivers."""
    size, segments = edges.num_receivers, _segments(edges.receivers, edges.num_receivers)
    count = jax.ops.segment_sum(jnp.ones_like(segments), segments, size + 1)
    count = _column(count, values.ndim)
    if reduce_op in ("min", "max"):
        return jnp.where(count > 0, _extreme(reduce_op, ties, size + 1, values, segments), 0)[:-1]
    total = jax.ops.segment_sum(values, segments, size + 1)
    if reduce_op == "mean":
        total /= jnp.maximum(count, 1).astype(total.dtype)
    return total[:-1]


def softmax(edges: Edges, scores: jax.Array) -> jax.Array:
    """The softmax of per-edge `scores` at their receivers."""
    size, segments = edges.num_receivers, _segments(edges.receivers, edges.num_receivers)
    kept = _column(segments < size, scores.ndim) & (scores != -jnp.inf)
    peak = jax.ops.segment_max(jax.lax.stop_gradient(scores), segments, size + 1)
    weights = jnp.where(kept, jnp.exp(jnp.where(kept, scores - peak[segments], 0)), 0)
    total = jax.ops.segment_sum(weights, segments, size + 1)
    return weights / jnp.where(kept, total[segments], 1)


def _extreme(op: str, ties: str, size: int, values: jax.Array, segments: jax.Array) -> jax.Array:
    extreme = jax.ops.segment_max if op == "max" else jax.ops.segment_min
    result = extreme(jax.lax.stop_gradient(values), segments, size)
    if not is_floating(values):
        return result
    # JAX's own derivative knows only one way to treat ties, and counts its initial infinity as one.
    tied = (values == result[segments]) | jnp.isnan(values)
    winners = jax.ops.segment_sum(jnp.where(tied, values, 0), segments, size)
    if ties == "split":
        count = jax.ops.segment_sum(tied.astype(jnp.int32), segments, size)
        winners /= jnp.maximum(count, 1).astype(winners.dtype)
    return with_derivative_of(result, winners)


def _segments(index: jax.Array, size: int) -> jax.Array:
    """`index`, with whatever is out of range sent to a spare row at the end."""
    return jnp.where(_within(index, size), index.astype(jnp.int32), size)


def _within(index: jax.Array, size: int) -> AnyArray:
    if jax.export.is_symbolic_dim(size):
        return in_range(index, 2**31) & (index.astype(jnp.int32) < jnp.asarray(size, jnp.int32))
    return in_range(index, size)


def _take(array: jax.Array, index: jax.Array | None) -> jax.Array:
    assert index is not None
    spare = jnp.full((1, *array.shape[1:]), jnp.nan if is_floating(array) else 0, array.dtype)
    return jnp.concatenate([array, spare])[_segments(index, array.shape[0])]


def _zero_unless(kept: AnyArray, rows: jax.Array) -> jax.Array:
    return jnp.where(_column(kept, rows.ndim), rows, jnp.zeros_like(rows))


def _column(vector: jax.typing.ArrayLike, rank: int) -> jax.Array:
    return jnp.expand_dims(vector, range(1, rank))
