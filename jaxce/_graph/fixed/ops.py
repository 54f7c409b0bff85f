"""The public graph ops on fixed kinds of message."""

import jax

from jaxce._core.checks import ArrayLike
from jaxce._graph.checks import REDUCE_OPS, TIES, as_op
from jaxce._graph.dispatch import dispatch
from jaxce._graph.edges import At
from jaxce._graph.fixed.engine import FixedEngine
from jaxce._graph.fixed.messages import MESSAGE_OPS
from jaxce._graph.prepared.adjacency import Adjacency
from jaxce._graph.prepared.partition import Partition
from jaxce._sharding.placement import AnyMesh, AxisName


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
    time, in both passes. An edge whose receiver is outside `[0, out_size)` is padding and counts
    for nothing. A node with no incoming edge gets 0.

    Args:
      x: Node features, `[nodes, ...]`.
      y: Edge features, `[E, ...]`. The feature axes of `x` and `y` broadcast from the right.
      senders: Integer rows of `x`, `[E]`. One out of range on a real edge raises `ValueError`, or
        sends NaN if the indices are traced. An `Adjacency` or `Partition` stands for both indices.
      receivers: Integer rows of the result, `[E]`, in any order.
      message_op: "add", "sub", "mul" or "div".
      reduce_op: "sum", "mean", "min" or "max".
      out_size: The rows of the result, a static integer. By default those of `x`.
      ties: In min and max, whether tied edges "split" the cotangent or each get "all" of it.
      edge_axis_name: The Auto or manual mesh axes that split the edges. Explicit ones need no name.
      mesh: The mesh of those axes, if `jax.set_mesh` has set none.
      chunk_size: The most edges on a device at a time. The default depends on the platform and
        the number of features.
      implementation: "xla", the default, or "reference", which holds every message at once and
        also serves `jax.jvp`.

    Returns:
      `[out_size, ...]` in the promoted dtype. The mean and quotient of integers are floats.

    Examples:
      >>> x = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
      >>> weights = jnp.array([1.0, 10.0, 2.0])
      >>> jaxce.graph.send_ue_recv(x, weights, [0, 1, 2], [1, 1, 0], message_op="mul").tolist()
      [[10.0, 12.0], [31.0, 42.0], [0.0, 0.0]]
    """
    engine = FixedEngine(
        message_op=as_op("message_op", message_op, MESSAGE_OPS),
        reduction=as_op("reduce_op", reduce_op, REDUCE_OPS),
        ties=as_op("ties", ties, TIES),
    )
    return dispatch(
        engine,
        {"x": (At.SENDER, x), "y": (At.EDGE, y)},
        {"senders": senders, "receivers": receivers},
        out_size=out_size,
        edge_axis_name=edge_axis_name,
        mesh=mesh,
        chunk_size=chunk_size,
        implementation=implementation,
    )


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
      receivers: Integer rows of the result, `[E]`. One out of range marks padding.
      reduce_op: "sum", "mean", "min" or "max".
      out_size: The rows of the result, a static integer. By default those of `x`.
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
    engine = FixedEngine(
        reduction=as_op("reduce_op", reduce_op, REDUCE_OPS), ties=as_op("ties", ties, TIES)
    )
    return dispatch(
        engine,
        {"x": (At.SENDER, x)},
        {"senders": senders, "receivers": receivers},
        out_size=out_size,
        edge_axis_name=edge_axis_name,
        mesh=mesh,
        chunk_size=chunk_size,
        implementation=implementation,
    )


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
    engine = FixedEngine(
        reduction=as_op("reduce_op", reduce_op, REDUCE_OPS), ties=as_op("ties", ties, TIES)
    )
    return dispatch(
        engine,
        {"y": (At.EDGE, y)},
        {"receivers": receivers},
        out_size=out_size,
        edge_axis_name=edge_axis_name,
        mesh=mesh,
        chunk_size=chunk_size,
        implementation=implementation,
    )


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
    engine = FixedEngine(
        message_op=as_op("message_op", message_op, (*MESSAGE_OPS, "dot")), reduction=None
    )
    return dispatch(
        engine,
        {"x": (At.SENDER, x), "y": (At.RECEIVER, y)},
        {"senders": senders, "receivers": receivers},
        out_size=None,
        edge_axis_name=edge_axis_name,
        mesh=mesh,
        chunk_size=chunk_size,
        implementation=implementation,
    )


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
    engine = FixedEngine(reduction="softmax")
    return dispatch(
        engine,
        {"scores": (At.EDGE, scores)},
        {"receivers": receivers},
        out_size=out_size,
        edge_axis_name=edge_axis_name,
        mesh=mesh,
        chunk_size=chunk_size,
        implementation=implementation,
    )
