"""What every graph op does between its signature and its per-shard code: check, place, launch."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxce._core.checks import ArrayLike, as_array, as_implementation
from jaxce._graph import reference
from jaxce._graph.adjacency import Adjacency, read_graph
from jaxce._graph.arguments import (
    as_chunk_size,
    as_node_count,
    check_senders,
    fit_int32,
    place_edges,
    result_dtype,
)
from jaxce._graph.edges import At, Edges, SortedEdges
from jaxce._graph.messages import Leaf, Message, Saved
from jaxce._graph.per_edge import Softmax, Unreduced
from jaxce._graph.reducers import Extreme, Total
from jaxce._sharding.graph_rules import EDGES, over_edges
from jaxce._sharding.launch import DEVICES, distribute, gather, launch_with_vjp, on_mesh
from jaxce._sharding.merge import Dims
from jaxce._sharding.placement import AnyMesh, AxisName, Placement


class _Operands(NamedTuple, Generic[Leaf]):
    """The arrays of one call, or something about each of them."""

    features: tuple[Leaf, ...]
    senders: Leaf | None
    receivers: Leaf
    sorted: SortedEdges | Leaf | None = None


@dataclasses.dataclass(frozen=True)
class _Call:
    """All that is static in one call."""

    message: Message
    reduction: str | None
    ties: str
    num_senders: int
    num_receivers: int
    chunk_size: int | None
    placement: Placement
    in_dims: tuple[Dims, ...]
    out_dims: Dims

    def edges(self, operands: _Operands[jax.Array]) -> Edges:
        sizes = (self.num_senders, self.num_receivers, self.chunk_size)
        _, senders, receivers, bundles = operands
        assert bundles is None or isinstance(bundles, SortedEdges)
        return Edges(senders, receivers, *sizes, self.placement.axes(EDGES), bundles)


def dispatch(
    features: Mapping[str, tuple[At, ArrayLike]],
    indices: Mapping[str, ArrayLike | Adjacency | None],
    *,
    message_op: str = "copy",
    reduction: str | None,
    ties: str = "split",
    out_size: int | None,
    edge_axis_name: AxisName,
    mesh: AnyMesh | None,
    chunk_size: int | None,
    implementation: str | None,
) -> jax.Array:
    """Runs a graph op.

    Args:
      features: By argument name, each feature array and which of its rows an edge reads.
      indices: The `receivers`, after the `senders` if the op has any, or an `Adjacency`.
      message_op: How an edge combines its rows.
      reduction: What becomes of the messages: a reduce op, "softmax", or None to return them.
      ties: The tie rule of min and max.
      out_size: The number of receiving nodes, or None for the rows of the last node array.
      edge_axis_name: As in the public ops.
      mesh: As in the public ops.
      chunk_size: As in the public ops.
      implementation: As in the public ops.
    """
    implementation = as_implementation(implementation)
    arrays = {name: as_array(name, value) for name, (_, value) in features.items()}
    nodes = {name: arrays[name] for name, (at, _) in features.items() if at is not At.EDGE}
    index, adjacency = read_graph(indices)
    rule = over_edges(
        nodes,
        {name: array for name, array in arrays.items() if name not in nodes},
        index,
        per_edge=reduction in (None, "softmax"),
        contract=message_op == "dot",
    )
    rows = [as_node_count(f"len({name})", array.shape[0]) for name, array in nodes.items()]
    if adjacency is not None:
        out_size = adjacency._check_sizes(
            {"the rows of x": rows[0]} if rows else {},
            {"the rows of y": rows[1]} if len(rows) == 2 else {"out_size": out_size},
        )
    if out_size is not None or not rows:
        rows.append(as_node_count("out_size", out_size))
    if "senders" in index and adjacency is None:
        check_senders(index["senders"], index["receivers"], rows[0], rows[-1], "the rows of x")
    placement = place_edges(
        rule,
        nodes,
        rows[-1],
        edge_axis_name=edge_axis_name,
        mesh=mesh,
        implementation=implementation,
        reduces=reduction is not None,
    )
    dtype = result_dtype(arrays.values(), message_op == "div" or reduction in ("mean", "softmax"))
    call = _Call(
        Message(message_op, tuple(at for at, _ in features.values()), dtype),
        reduction,
        ties,
        num_senders=rows[0],
        num_receivers=rows[-1],
        chunk_size=as_chunk_size(chunk_size),
        placement=placement,
        in_dims=tuple(rule.inputs[name][1] for name in arrays),
        out_dims=rule.outputs[0],
    )
    run = _run_reference if implementation == "reference" else _run
    senders = fit_int32(index["senders"]) if "senders" in index else None
    sums = senders is not None and reduction in ("sum", "mean") and not placement.axes(EDGES)
    bundles = adjacency._sorted if adjacency is not None and sums else None
    return run(call, (tuple(arrays.values()), senders, fit_int32(index["receivers"]), bundles))


@functools.partial(jax.jit, static_argnums=0)
def _run(call: _Call, arrays: tuple) -> jax.Array:
    if call.placement.split and not len(_Operands(*arrays).receivers):
        # XLA fails on a shard_map whose operands are all empty, and there is no work to split.
        whole = dataclasses.replace(call, placement=dataclasses.replace(call.placement, split=()))
        return distribute(call.placement, _run(whole, arrays), call.out_dims)
    kernel = _kernel(call)

    def forward(
        operands: _Operands[jax.Array], wanted: _Operands[bool]
    ) -> tuple[jax.Array, Saved[jax.Array]]:
        return kernel.forward(call.edges(operands), operands.features, wanted.features)

    def backward(
        operands: _Operands[jax.Array],
        wanted: _Operands[bool],
        saved: Saved[jax.Array],
        g: jax.Array | None,
    ) -> tuple:
        absent = jax.tree.map(lambda _: None, wanted)
        if g is None:
            return absent
        edges = call.edges(operands)
        gradients = kernel.backward(edges, operands.features, wanted.features, saved, g)
        return absent._replace(features=gradients)

    per_node = P(None, *call.out_dims[1:])
    with on_mesh(call.placement):
        return launch_with_vjp(
            call.placement,
            forward,
            backward,
            _on_device(arrays),
            in_dims=_Operands(call.in_dims, P(EDGES), P(EDGES), P()),
            out_dims=call.out_dims,
            # Each device packs the marks of its own edges and features, and only it reads them.
            saved_dims=Saved(P(), ties=per_node, marks=P(DEVICES), peak=per_node, total=per_node),
        )


@functools.partial(jax.jit, static_argnums=0)
def _run_reference(call: _Call, arrays: tuple) -> jax.Array:
    operands = gather(call.placement, _on_device(arrays))
    edges, features = call.edges(operands), operands.features
    result = reference.messages(call.message, edges, features)
    if call.reduction == "softmax":
        result = reference.softmax(edges, result)
    elif call.reduction is not None:
        result = reference.reduce(call.reduction, call.ties, edges, result)
    return distribute(call.placement, result.astype(call.message.dtype), call.out_dims)


def _kernel(call: _Call) -> Total | Extreme | Softmax | Unreduced:
    match call.reduction:
        case "sum" | "mean":
            return Total(call.message, mean=call.reduction == "mean")
        case "min" | "max":
            return Extreme(call.message, call.reduction, split_ties=call.ties == "split")
        case "softmax":
            return Softmax(call.message)
    contracted = {dim for dims in call.in_dims for dim in dims if dim not in call.out_dims}
    return Unreduced(call.message, call.placement.axes(*contracted))


def _on_device(arrays: tuple) -> _Operands[jax.Array]:
    """Under `jax.disable_jit`, NumPy operands would otherwise reach the loop as they are."""
    return _Operands(*jax.tree.map(jnp.asarray, arrays))
