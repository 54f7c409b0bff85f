"""The graph ops on fixed kinds of message."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.arrays import dot, widen
from jaxce._core.checks import ArrayLike
from jaxce._graph import reducers
from jaxce._graph.call import Execution, as_op, check_call
from jaxce._graph.edges import CHUNKS, RECEIVER, SENDER, Edges, Operand, Row, default_chunk
from jaxce._graph.indices import Adjacency
from jaxce._graph.partition import Partition
from jaxce._graph.reducers import REDUCE_OPS, TIES, Messages
from jaxce._mesh.graph_rules import over_edges
from jaxce._mesh.placement import AnyMesh, AxisName
from jaxce._mesh.rules import Dims
from jaxce._sweep.sweep import OWN, SHARED, Chunk, Rows

_MESSAGE_OPS: dict[str, Callable[..., jax.Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
}


class _Op(NamedTuple):
    """What becomes of the messages (a reduce op, "softmax" or None), and how they are formed."""

    reduction: str | None
    message_op: str = "copy"
    ties: str = "split"


def send_ue_recv(
    x: ArrayLike,
    y: ArrayLike,
    senders: ArrayLike | Adjacency | Partition,
    receivers: ArrayLike | None = None,
    *,
    message_op: str = "add",
    reduce_op: str = "sum",
    out_size: int | None = None,
    ties: str = "split",
    edge_axis_name: AxisName = None,
    mesh: AnyMesh | None = None,
    chunk_size: int | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Combines each edge's features with its sender's, and reduces them at its receiver.

    `out[r] = reduce over edges e = (s, r) of x[s] op y[e]`. The messages exist only a chunk at a
    time, in both passes. An edge is padding, and counts for nothing, if its receiver is negative or
    beyond an `out_size` that you pass. A node with no incoming edge gets 0.

    Args:
      x: Node features, `[nodes, ...]`.
      y: Edge features, `[E, ...]`. The feature axes of `x` and `y` broadcast from the right.
      senders: Integer rows of `x`, `[E]`. One out of range on a real edge raises `ValueError`, or
        sends NaN if the indices are traced. An `Adjacency` or `Partition` stands for both indices.
      receivers: Integer rows of the result, `[E]`, in any order.
      message_op: "add", "sub", "mul" or "div".
      reduce_op: "sum", "mean", "min" or "max".
      out_size: The rows of the result, a static integer. By default those of `x`, and a receiver
        beyond them then raises `ValueError`, or makes the whole result NaN if it is traced.
      ties: In min and max, whether tied edges "split" the cotangent or each get "all" of it.
      edge_axis_name: The Auto or manual mesh axes that split the edges. Explicit ones need no name.
      mesh: The mesh of those axes, if `jax.set_mesh` has set none.
      chunk_size: The most edges on a device at a time. The default depends on the platform and
        the number of features.
      implementation: "xla", the default, or "reference", which holds every message at once.

    Returns:
      `[out_size, ...]` in the promoted dtype. The mean and quotient of integers are floats.

    Examples:
      >>> x = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
      >>> weights = jnp.array([1.0, 10.0, 2.0])
      >>> jaxce.graph.send_ue_recv(x, weights, [0, 1, 2], [1, 1, 0], message_op="mul").tolist()
      [[10.0, 12.0], [31.0, 42.0], [0.0, 0.0]]
    """
    op = _Op(
        message_op=as_op("message_op", message_op, _MESSAGE_OPS),
        reduction=as_op("reduce_op", reduce_op, REDUCE_OPS),
        ties=as_op("ties", ties, TIES),
    )
    how = Execution(chunk_size, implementation, edge_axis_name, mesh)
    indices = {"senders": senders, "receivers": receivers}
    return _run(op, {"x": (SENDER, x), "y": (OWN, y)}, indices, out_size, how)


def send_u_recv(
    x: ArrayLike,
    senders: ArrayLike | Adjacency | Partition,
    receivers: ArrayLike | None = None,
    *,
    reduce_op: str = "sum",
    out_size: int | None = None,
    ties: str = "split",
    edge_axis_name: AxisName = None,
    mesh: AnyMesh | None = None,
    chunk_size: int | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Reduces the features of each node's senders: `send_ue_recv` without edge features.

    Args:
      x: Node features, `[nodes, ...]`.
      senders: Integer rows of `x`, `[E]`, or an `Adjacency` or `Partition`
        in place of both indices.
      receivers: Integer rows of the result, `[E]`. A negative one marks padding.
      reduce_op: "sum", "mean", "min" or "max".
      out_size: As in `send_ue_recv`.
      ties: As in `send_ue_recv`.
      edge_axis_name: As in `send_ue_recv`.
      mesh: As in `send_ue_recv`.
      chunk_size: As in `send_ue_recv`.
      implementation: As in `send_ue_recv`.

    Returns:
      `[out_size, ...]`, with 0 for a node that has no incoming edge.

    Examples:
      >>> x = jnp.array([-2.0, -5.0, 7.0])
      >>> jaxce.graph.send_u_recv(x, [0, 1, 2], [0, 0, 1], reduce_op="max").tolist()
      [-2.0, 7.0, 0.0]
    """
    op = _Op(reduction=as_op("reduce_op", reduce_op, REDUCE_OPS), ties=as_op("ties", ties, TIES))
    how = Execution(chunk_size, implementation, edge_axis_name, mesh)
    indices = {"senders": senders, "receivers": receivers}
    return _run(op, {"x": (SENDER, x)}, indices, out_size, how)


def segment_reduce(
    y: ArrayLike,
    receivers: ArrayLike | Adjacency | Partition,
    *,
    out_size: int | None = None,
    reduce_op: str = "sum",
    ties: str = "split",
    edge_axis_name: AxisName = None,
    mesh: AnyMesh | None = None,
    chunk_size: int | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Reduces ready messages at their receivers. With graph ids as receivers, it pools nodes.

    Args:
      y: The messages, `[E, ...]`.
      receivers: Integer rows of the result, `[E]`, or an `Adjacency` or `Partition`. One out of
        range marks padding.
      out_size: The rows of the result, a static integer. Required with an index array.
      reduce_op: "sum", "mean", "min" or "max".
      ties: As in `send_ue_recv`.
      edge_axis_name: As in `send_ue_recv`.
      mesh: As in `send_ue_recv`.
      chunk_size: As in `send_ue_recv`.
      implementation: As in `send_ue_recv`.

    Returns:
      `[out_size, ...]`, with 0 for a row that receives nothing.

    Examples:
      >>> y = jnp.array([1.0, 2.0, 4.0, 8.0])
      >>> jaxce.graph.segment_reduce(y, [0, 0, 2, -1], out_size=3, reduce_op="mean").tolist()
      [1.5, 0.0, 4.0]
    """
    op = _Op(reduction=as_op("reduce_op", reduce_op, REDUCE_OPS), ties=as_op("ties", ties, TIES))
    how = Execution(chunk_size, implementation, edge_axis_name, mesh)
    indices = {"receivers": receivers}
    return _run(op, {"y": (OWN, y)}, indices, out_size, how)


def send_uv(
    x: ArrayLike,
    y: ArrayLike,
    senders: ArrayLike | Adjacency | Partition,
    receivers: ArrayLike | None = None,
    *,
    message_op: str = "add",
    edge_axis_name: AxisName = None,
    mesh: AnyMesh | None = None,
    chunk_size: int | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Combines the features of each edge's two ends: `out[e] = x[sender] op y[receiver]`.

    Args:
      x: Features of the sending nodes, `[nodes, ...]`.
      y: Features of the receiving nodes, whose number may differ. The feature axes broadcast.
      senders: Integer rows of `x`, `[E]`, or an `Adjacency` or `Partition`
        in place of both indices.
      receivers: Integer rows of `y`, `[E]`. One out of range marks padding.
      message_op: "add", "sub", "mul", "div", or "dot", which sums the product over the last
        feature axis and keeps that axis as 1.
      edge_axis_name: As in `send_ue_recv`.
      mesh: As in `send_ue_recv`.
      chunk_size: As in `send_ue_recv`.
      implementation: As in `send_ue_recv`.

    Returns:
      `[E, ...]` in the promoted dtype, with 0 on padding.

    Examples:
      >>> x = jnp.array([[1.0, 2.0], [3.0, 4.0]])
      >>> jaxce.graph.send_uv(x, x, [0, 1, 0], [1, 1, -1], message_op="dot").tolist()
      [[11.0], [25.0], [0.0]]
    """
    op = _Op(message_op=as_op("message_op", message_op, (*_MESSAGE_OPS, "dot")), reduction=None)
    how = Execution(chunk_size, implementation, edge_axis_name, mesh)
    indices = {"senders": senders, "receivers": receivers}
    return _run(op, {"x": (SENDER, x), "y": (RECEIVER, y)}, indices, None, how)


def edge_softmax(
    scores: ArrayLike,
    receivers: ArrayLike | Adjacency | Partition,
    *,
    out_size: int | None = None,
    edge_axis_name: AxisName = None,
    mesh: AnyMesh | None = None,
    chunk_size: int | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Takes the softmax over each node's incoming edges, for every feature on its own.

    Args:
      scores: `[E, ...]`. A score of `-inf` masks its edge, even if all of a node's are.
      receivers: Integer node ids, `[E]`, or an `Adjacency` or `Partition`. One out of range marks
        padding.
      out_size: The number of nodes, a static integer. Required with an index array.
      edge_axis_name: As in `send_ue_recv`.
      mesh: As in `send_ue_recv`.
      chunk_size: As in `send_ue_recv`.
      implementation: As in `send_ue_recv`.

    Returns:
      `[E, ...]`, with 0 on padding and on masked edges.

    Examples:
      >>> scores = jnp.array([3.0, 3.0, 9.0, -jnp.inf])
      >>> jaxce.graph.edge_softmax(scores, [0, 0, 1, 1], out_size=2).tolist()
      [0.5, 0.5, 1.0, 0.0]
    """
    op = _Op(reduction="softmax")
    how = Execution(chunk_size, implementation, edge_axis_name, mesh)
    indices = {"receivers": receivers}
    return _run(op, {"scores": (OWN, scores)}, indices, out_size, how)


def _run(
    op: _Op,
    operands: Mapping[str, tuple[str | int, ArrayLike]],
    indices: Any,
    out_size: int | None,
    how: Execution,
) -> jax.Array:
    per_edge, contract = op.reduction in (None, "softmax"), op.message_op == "dot"
    rule_of = functools.partial(over_edges, per_edge=per_edge, contract=contract)
    reduces = op.reduction is not None
    edges, arrays, rule = check_call(operands, indices, rule_of, ("x", "y"), out_size, how, reduces)
    places = tuple((at, rule.inputs[name][1]) for name, (at, _) in operands.items())
    return _compute(op, places, rule.outputs[0], edges, list(arrays.values()))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _compute(
    op: _Op, places: tuple[tuple[str | int, Dims], ...], out_dims: Dims, edges: Edges, arrays: Rows
) -> jax.Array:
    pairs = zip(places, arrays, strict=True)
    operands = [edges.operand(at, x, dims[1:]) for (at, dims), x in pairs]
    divides = op.message_op == "div" or op.reduction in ("mean", "softmax")
    shape = jnp.broadcast_shapes(*(x.shape[1:] for x in arrays))
    shape = (*shape[:-1], 1) if op.message_op == "dot" else shape
    row = Row(shape, reducers.result_dtype(arrays, divides), out_dims[1:])
    function = functools.partial(_message, op.message_op, reducers.wide(row).dtype)
    messages = Messages(edges, function, operands, [row], {"separate": True})
    with edges.placement.context():
        if op.reduction is None:
            return messages.sweep(list, [(OWN, row)])[0]
        if op.reduction == "softmax":
            return reducers.softmax(messages)
        # A division may become a product with an approximate reciprocal. And the operands of a
        # single chunk are not in memory, so a CPU may compute them anew in each sweep.
        repeatable = op.message_op != "div" and not edges.reference
        if repeatable:
            size = default_chunk(CHUNKS, edges.width(row), "cpu", edges.on_device)
            repeatable = (edges.chunk_size or size) < edges.on_device
        if not edges.unchecked:
            return reducers.reduce(messages, 1, op.reduction, op.ties, repeatable)[0]
        # NaN reaches the gradients as a factor on each message. On the result it would cost memory.
        refusal = edges.refusal(row.dtype)
        messages = dataclasses.replace(
            messages,
            function=lambda chunk, rows: [function(chunk, rows[1:])[0] * widen(rows[0])],
            operands=[Operand(SHARED, 1 + refusal), *operands],
        )
        return reducers.reduce(messages, 1, op.reduction, op.ties, repeatable)[0] + refusal


def _message(message_op: str, dtype: np.dtype, chunk: Chunk, rows: Rows) -> Rows:
    rank, on_cpu = max(x.ndim for x in rows), chunk.tuned and chunk.platform == "cpu"
    rows = [lax.expand_dims(x.astype(dtype), range(1, 1 + rank - x.ndim)) for x in rows]
    if message_op == "copy":
        return rows
    if on_cpu and chunk.wanted and rank > 1:
        width = jnp.broadcast_shapes(*(x.shape[-1:] for x in rows))[0]
        rows = [x if x.shape[-1] == width else _repeat_last(x, width) for x in rows]
    if message_op != "dot":
        return [_MESSAGE_OPS[message_op](*rows)]
    products = rows[0] * rows[1]
    if on_cpu and not chunk.wanted:
        return [_sum_last(products)]
    return [products.sum(-1, keepdims=True, dtype=dtype)]


def _sum_last(x: jax.Array) -> jax.Array:
    """Sums the last axis and keeps it. XLA's CPU back end is far quicker at that as a product."""
    return dot(x, jnp.ones(x.shape[-1], x.dtype), "highest", x.dtype)[..., None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _repeat_last(x: jax.Array, width: int) -> jax.Array:
    return jnp.broadcast_to(x, (*x.shape[:-1], width))


_repeat_last.defvjp(
    lambda x, width: (_repeat_last(x, width), None), lambda _, __, g: (_sum_last(g),)
)
