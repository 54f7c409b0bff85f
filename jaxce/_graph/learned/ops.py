"""The public graph ops that take a message function."""

from jaxce._core.checks import ArrayLike
from jaxce._graph.checks import REDUCE_OPS, TIES, as_op
from jaxce._graph.dispatch import dispatch
from jaxce._graph.learned.engine import LearnedEngine, flatten_rows
from jaxce._graph.learned.message_function import MessageFunction, PyTree
from jaxce._graph.prepared.adjacency import Adjacency
from jaxce._graph.prepared.partition import Partition
from jaxce._sharding.placement import AnyMesh, AxisName


def message_passing(
    message_fn: MessageFunction,
    senders: ArrayLike | Adjacency | Partition,
    receivers: ArrayLike | None = None,
    *,
    edges: PyTree = None,
    sender_nodes: PyTree = None,
    receiver_nodes: PyTree = None,
    out_size: int | None = None,
    reduce_op: str = "sum",
    ties: str = "split",
    with_edges: bool = False,
    edge_axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
    mesh: AnyMesh | None = None,
    chunk_size: int | None = None,
    implementation: str | None = None,
) -> PyTree:
    """Applies a function to each edge and its two ends, and reduces the results at the receivers.

    `out[r] = reduce over edges e = (s, r) of message_fn(edges[e], sender_nodes[s],
    receiver_nodes[r])`. What the function forms exists only a chunk at a time, also under `grad`
    and `grad` of `grad`. An edge whose receiver is outside `[0, out_size)` is padding: the function
    never sees its rows. A node with no incoming edge gets 0.

    Args:
      message_fn: Maps a chunk's rows of the three pytrees to a pytree of messages, `[chunk, ...]`.
        It must treat each row on its own. It may close over parameters, which get their gradients.
        To draw random numbers for each edge, it needs a key for each edge in `edges`.
      senders: Integer rows of `sender_nodes`, `[E]`, or an `Adjacency` or `Partition`
        in place of both indices.
      receivers: Integer rows of the result, `[E]`, in any order.
      edges: A pytree of arrays `[E, ...]`, or None. Integers and PRNG keys are allowed.
      sender_nodes: A pytree of arrays `[nodes, ...]`, or None.
      receiver_nodes: A pytree of arrays `[out_size, ...]`, or None.
      out_size: The rows of the result, a static integer. Required without `receiver_nodes`.
      reduce_op: "sum", "mean", "min" or "max".
      ties: As in `send_ue_recv`.
      with_edges: Whether the function, and then this op, return `(messages, new_edges)`.
      edge_axis_name: As in `send_ue_recv`.
      batch_axis_name: The mesh axes that split the batch of `[rows, batch, ...]`: the second axis
        of every floating array of three or more axes, of keys `[rows, batch]`, and of the results.
        The function then sees a device's share of the examples, and must treat each on its own.
      mesh: As in `send_ue_recv`.
      chunk_size: As in `send_ue_recv`. Under `vmap` each example has a chunk of its own.
      implementation: "xla", the default, or "reference", which calls the function once on all the
        edges, and also serves `jax.jvp` and `jax.hessian`.

    Returns:
      The pytree of messages, each reduced to `[out_size, ...]`. With `with_edges`, that and the
      pytree of new edges, `[E, ...]`, which are 0 on padding.

    Examples:
      >>> positions = jnp.array([[0.0, 0.0], [3.0, 4.0]])
      >>> def distance(edge, sender, receiver):
      ...     return jnp.linalg.norm(receiver - sender, axis=1)
      >>> jaxce.graph.message_passing(
      ...     distance, [0, 0], [1, -1], sender_nodes=positions, receiver_nodes=positions
      ... ).tolist()
      [0.0, 5.0]
    """
    if not isinstance(with_edges, bool):
        raise TypeError(f"with_edges must be True or False, got {with_edges!r}.")
    operands, structure = flatten_rows(edges, sender_nodes, receiver_nodes)
    reduce_op, ties = as_op("reduce_op", reduce_op, REDUCE_OPS), as_op("ties", ties, TIES)
    return dispatch(
        LearnedEngine(message_fn, structure, reduce_op, ties, with_edges),
        operands,
        {"senders": senders, "receivers": receivers},
        out_size=out_size,
        edge_axis_name=edge_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
        chunk_size=chunk_size,
        implementation=implementation,
    )


def edge_attention(
    message_fn: MessageFunction,
    senders: ArrayLike | Adjacency | Partition,
    receivers: ArrayLike | None = None,
    *,
    edges: PyTree = None,
    sender_nodes: PyTree = None,
    receiver_nodes: PyTree = None,
    out_size: int | None = None,
    edge_axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
    mesh: AnyMesh | None = None,
    chunk_size: int | None = None,
    implementation: str | None = None,
) -> PyTree:
    """Sums each node's incoming values, weighted by the softmax of their scores.

    With `scores, values = message_fn(edges[e], sender_nodes[s], receiver_nodes[r])`,
    `out[r] = sum over edges e = (s, r) of softmax(scores)[e] * values[e]`. Neither the scores nor
    the values exist for more than a chunk. A score of `-inf` masks its edge, and a node with no
    other edge gets 0.

    Args:
      message_fn: As in `message_passing`, but it returns an array of scores and a pytree of values.
        There is one score for each edge, or the scores have the rank of each array of values and
        broadcast to it, as `[chunk, heads, 1]` does to `[chunk, heads, features]`.
      senders: As in `message_passing`.
      receivers: As in `message_passing`.
      edges: As in `message_passing`.
      sender_nodes: As in `message_passing`.
      receiver_nodes: As in `message_passing`.
      out_size: As in `message_passing`.
      edge_axis_name: As in `send_ue_recv`.
      batch_axis_name: As in `message_passing`.
      mesh: As in `send_ue_recv`.
      chunk_size: As in `message_passing`.
      implementation: As in `message_passing`.

    Returns:
      The pytree of values, each summed to `[out_size, ...]`.

    Examples:
      >>> def attend(score, sender, receiver):
      ...     return score, sender
      >>> scores, x = jnp.array([1.0, 1.0, -jnp.inf]), jnp.array([2.0, 4.0, 9.0])
      >>> jaxce.graph.edge_attention(
      ...     attend, [0, 1, 2], [0, 0, 0], edges=scores, sender_nodes=x, out_size=2
      ... ).tolist()
      [3.0, 0.0]
    """
    operands, structure = flatten_rows(edges, sender_nodes, receiver_nodes)
    return dispatch(
        LearnedEngine(message_fn, structure, "attention"),
        operands,
        {"senders": senders, "receivers": receivers},
        out_size=out_size,
        edge_axis_name=edge_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
        chunk_size=chunk_size,
        implementation=implementation,
    )
