"""The graph ops that take a message function."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.arrays import (
    holds_keys,
    in_range,
    is_floating,
    is_inexact,
    is_integer,
    is_symbolic,
    keep_rows,
    keys_as_integers,
    nan_unless,
    restore_keys,
)
from jaxce._core.checks import ArrayLike
from jaxce._graph import reducers
from jaxce._graph.call import Execution, Named, as_op, check_call
from jaxce._graph.edges import CHUNKS, RECEIVER, SENDER, Edges, Operand, Row, default_chunk
from jaxce._graph.indices import Adjacency
from jaxce._graph.layers import call_without_values, initializes_linen
from jaxce._graph.message_function import CheckedFunction, MessageFunction, PyTree
from jaxce._graph.mixing import check_examples, checked_sizes
from jaxce._graph.partition import Partition
from jaxce._graph.reducers import REDUCE_OPS, TIES, Messages
from jaxce._mesh.collectives import vary, varying
from jaxce._mesh.graph_rules import BATCH, EDGES, NODES, over_rows
from jaxce._mesh.placement import AnyMesh, AxisName, Placement
from jaxce._mesh.rules import Rule, as_axes
from jaxce._sweep.sweep import OWN, SHARED, Chunk, Rows
from jaxce._sweep.tracing import Traced, call_compiled, hoist

_CHUNKS = CHUNKS | {"cpu": (2**20, 64)}  # Matrix products need more rows to run at full speed.
_FIRST_SIZE = 1024  # The edges for which a function is first traced, to find its widest row.
_PLACES: dict[str, str | int] = {"edges": OWN, "sender_nodes": SENDER, "receiver_nodes": RECEIVER}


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
    receiver_nodes[r])`. What the function forms exists only a chunk at a time, also in every
    derivative. An edge whose receiver is outside `[0, out_size)` is padding: the function
    never sees its rows. A node with no incoming edge gets 0.

    Args:
      message_fn: Maps a chunk's rows of the three pytrees to a pytree of messages, `[chunk, ...]`.
        It must treat each row on its own: a sum, product or sort along the edges raises
        `ValueError`. It may close over parameters, which get their gradients.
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
        edges.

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
    reduce_op, ties = as_op("reduce_op", reduce_op, REDUCE_OPS), as_op("ties", ties, TIES)
    how = Execution(chunk_size, implementation, edge_axis_name, mesh, batch_axis_name)
    trees, kind = (
        (edges, sender_nodes, receiver_nodes),
        ("edges" if with_edges else "messages", reduce_op, ties),
    )
    return _run(message_fn, trees, kind, (senders, receivers), out_size, how)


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
    how = Execution(chunk_size, implementation, edge_axis_name, mesh, batch_axis_name)
    trees, kind = (edges, sender_nodes, receiver_nodes), ("attention", "sum", "split")
    return _run(message_fn, trees, kind, (senders, receivers), out_size, how)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Op:
    """What is static about a call, beside its graph and its function.

    Attributes:
      returns: What the function returns, as in `CheckedFunction`.
      reduce_op: What becomes of its messages.
      ties: The tie rule of min and max.
      places: Which row of each array an edge reads.
      batched: Whether each has the batch as its second axis.
      sizes: The chunk size for each platform.
    """

    returns: str
    reduce_op: str
    ties: str
    places: tuple[str | int, ...]
    batched: tuple[bool, ...]
    sizes: tuple[tuple[str, int], ...]


def _run(
    message_fn: MessageFunction,
    trees: tuple,
    kind: tuple[str, str, str],
    ends: tuple[Any, Any],
    out_size: int | None,
    how: Execution,
) -> PyTree:
    """Checks a call, and traces its function for the chunk of each platform.

    Its `kind` is the first three fields of `_Op`.
    """
    if not callable(message_fn):
        raise TypeError(
            "message_fn must be a function of (edges, sender_nodes, receiver_nodes), "
            f"got {type(message_fn).__name__}. It is the first argument."
        )
    trees = keys_as_integers(trees)
    structure = jax.tree.structure(trees)
    operands = {
        argument + jax.tree_util.keystr(path): (at, leaf)
        for (argument, at), tree in zip(_PLACES.items(), trees, strict=True)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }

    def rule_of(nodes: Named, edges: Named, indices: Named) -> Rule:
        # The edges come first among the leaves. The integers of keys have one more axis than they.
        leaves = zip({**edges, **nodes}.items(), holds_keys(structure), strict=True)
        names = [name for (name, x), key in leaves if x.ndim >= 3 and (key or is_floating(x))]
        return over_rows(nodes, edges, indices, None if how.batch_axis_name is None else names)

    indices, nodes = {"senders": ends[0], "receivers": ends[1]}, ("sender_nodes", "receiver_nodes")
    edges, named, rule = check_call(operands, indices, rule_of, nodes, out_size, how)
    placement, arrays = edges.placement, list(named.values())
    places = tuple(at for at, _ in operands.values())
    batched = tuple(BATCH in rule.inputs[name][1] for name in named)
    for name in (name for name, has_batch in zip(named, batched, strict=True) if has_batch):
        fix = "Pad its second axis to {padded}."
        placement.check_divides(name, BATCH, named[name].shape[1], fix)
    shards, axes = 1 if edges.reference else placement.shards(BATCH), varying(edges, arrays)
    axes = axes.union(placement.with_typed_axes().manual_axes(EDGES))
    function = CheckedFunction(
        message_fn, structure, kind[0], arrays, batched, placement, shards, axes
    )

    # A layer may keep what it computes in its first call, so that is in the caller's own trace.
    count = edges.on_device
    first = count if edges.reference else min(count, edges.chunk_size or _FIRST_SIZE)
    first_call = functools.partial(function, first, function.share)
    if initializes_linen(message_fn):  # It may make a layer in a branch, and so needs values.
        rows = _first_real_rows(edges, places, arrays)
        pairs = zip(rows, function.types(first, function.share), strict=True)
        rows = [
            jnp.broadcast_to(x[:, : t.shape[1]] if x.ndim > 1 else x, t.shape) for x, t in pairs
        ]
        first_call(*rows)
    else:
        call_without_values(first_call, function.types(first, function.share))

    sizes = dict.fromkeys(_CHUNKS, first)
    if not (edges.reference or edges.chunk_size):
        width = _widest_row(function.trace(first), first)
        sizes = {platform: default_chunk(_CHUNKS, width, platform, count) for platform in sizes}
    ids = [at == OWN and is_integer(x) for at, x in zip(places, arrays, strict=True)]
    if is_symbolic(first):
        checked_sizes(function, _FIRST_SIZE, {}, None, ids)
    else:
        sizes = checked_sizes(function, first, sizes, None if edges.reference else count, ids)
    check_examples(function, first)
    traces = [function.trace(size) for size in dict.fromkeys(sizes.values())]

    # If no operand gave a mesh, a parameter that the function closes over may still have one.
    for mesh in (jax.typeof(x).sharding.mesh for x in traces[0].closed_over):
        if edges.placement.mesh.empty and mesh.explicit_axes:
            edges = dataclasses.replace(edges, placement=Placement(mesh))
    op = _Op(*kind, places, batched, tuple(sizes.items()))
    results = call_compiled(_compute, [x.steps for x in traces], op, edges, arrays, traces)
    return restore_keys(results)


@functools.partial(jax.jit, static_argnums=1)
def _first_real_rows(edges: Edges, places: Sequence[str | int], arrays: Rows) -> Rows:
    """The first real edge's row of each array, or zeros if there is none."""
    edges, arrays = edges.placement.distribute((edges, lax.stop_gradient(arrays)), P())
    with edges.placement.context():
        real = jnp.append(in_range(edges.receivers, edges.nodes[RECEIVER]), False)
        edge = jnp.argmax(real, keepdims=True)
        ids = {OWN: edge, RECEIVER: edges.receivers, SENDER: edges.senders}

        def read(at: str | int, x: jax.Array) -> jax.Array:
            if not (x.shape[0] and edges.count):
                return jnp.zeros((1, *x.shape[1:]), x.dtype)
            return keep_rows(real[edge], x[edge if at == OWN else ids[at][edge]])

        return list(map(read, places, arrays))


def _widest_row(traced: Traced, edges: int) -> int:
    """The most entries that an edge has in any array that the function reads or forms from them."""
    jaxpr = traced.steps.jaxpr
    on_rows = set(jaxpr.invars[len(traced.closed_over) :])
    for step in jaxpr.eqns:
        if any(x in on_rows for x in step.invars if not hasattr(x, "val")):
            on_rows.update(step.outvars)
    return max((math.prod(getattr(x.aval, "shape", ())) for x in on_rows), default=0) // edges


def _compute(op: _Op, edges: Edges, arrays: Rows, traces: Sequence[Traced]) -> PyTree:
    placement, sizes = edges.placement, dict(op.sizes)
    by_size = dict(zip(dict.fromkeys(sizes.values()), traces, strict=True))
    axes = varying(edges, arrays).union(placement.with_typed_axes().manual_axes(EDGES))
    operands = [
        edges.operand(at, vary(jnp.asarray(x), axes), (BATCH,) * has_batch, stand_in=True)
        for at, x, has_batch in zip(op.places, arrays, op.batched, strict=True)
    ]
    first, second = traces[0].steps.results

    def run(size: int) -> PyTree:
        messages = _messages(edges, operands, by_size[size], size, any(op.batched))
        if op.returns == "attention":
            return jax.tree.unflatten(jax.tree.structure(second), reducers.attend(messages))
        results = reducers.reduce(messages, len(jax.tree.leaves(first)), op.reduce_op, op.ties)
        both = jax.tree.unflatten(jax.tree.structure((first, second)), results)
        return both if op.returns == "edges" else both[0]

    usual = sizes["gpu"]
    others = {name: functools.partial(run, size) for name, size in op.sizes if size != usual}
    with placement.context():
        default = functools.partial(run, usual)
        return lax.platform_dependent(default=default, **others) if others else default()


def _messages(
    edges: Edges, operands: Sequence[Operand], traced: Traced, size: int, batched: bool
) -> Messages:
    """The messages of the function that was `traced` for chunks of `size`."""
    placement, traced = edges.placement, hoist(traced)
    steps, parameters = traced.steps, [jnp.asarray(x) for x in traced.closed_over]
    count, num_senders = len(parameters), edges.nodes[SENDER]
    if not edges.reference and (size < edges.on_device or placement.axes(EDGES, BATCH)):
        steps = steps.with_keys_apart([False] * count + [True] * len(operands))
    edges_have_senders = edges.senders is not None
    shardings = [jax.typeof(x).sharding for x in parameters]
    taken = set(placement.split_axes(EDGES, BATCH))

    def as_traced(x: jax.Array, sharding: Any, real: jax.Array) -> jax.Array:
        # Without a real edge the rows are zeros, at which the function may have no derivative.
        if is_inexact(x) and varying(real) <= varying(x):
            x = jnp.where(real.any(), x, lax.stop_gradient(x))
        # The steps expect a parameter to be split as it was, unless the edges have taken its axes.
        axes = {axis for entry in sharding.spec for axis in as_axes(entry)}
        return jax.sharding.reshard(x, sharding) if axes and not axes & taken else x

    def function(chunk: Chunk, arrays: Rows) -> Rows:
        given = [as_traced(x, s, chunk.real) for x, s in zip(arrays, shardings, strict=False)]
        results = placement.distribute(steps(*given, *arrays[count:last]), P())
        if edges_have_senders:  # A bad one reads NaN, but the function could drop a NaN.
            known = jnp.asarray(in_range(arrays[last], num_senders))
            results = [nan_unless(known, x) if is_floating(x) else x for x in results]
        return results

    last = count + len(operands)
    foreign = steps.foreign((EDGES, NODES, BATCH), on_auto_axes=False, reference=edges.reference)
    # Inside its own scan or checkpoint, the function sums a weight's gradient over the devices. NaN
    # from a device with no real edge would then reach all the others.
    if any(is_inexact(x) and not varying(edges) <= varying(x) for x in parameters):
        foreign = foreign._replace(needs_real_rows=True)
    shared = [Operand(SHARED, x, as_typed=True) for x in parameters]
    senders = [] if edges.senders is None else [Operand(OWN, edges.senders, stand_in=True)]

    def row(t: jax.ShapeDtypeStruct) -> Row:
        if not batched:
            return Row(t.shape[1:], t.dtype)
        shards = 1 if edges.reference else placement.shards(BATCH)
        return Row((t.shape[1] * shards, *t.shape[2:]), t.dtype, (BATCH,))

    rows = list(map(row, jax.tree.leaves(steps.results)))
    how = {"foreign": foreign, "chunk_size": lambda *_: size}
    return Messages(edges, function, [*shared, *operands, *senders], rows, how)
