"""What every graph op does between its signature and its engine: check the call, and place it."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Protocol, TypeVar

from jaxce._core.checks import AnyArray, ArrayLike, as_array, as_implementation
from jaxce._graph.checks import (
    as_chunk_size,
    as_node_count,
    check_senders,
    count_nodes,
    fit_int32,
    place_edges,
)
from jaxce._graph.edges import At, SortedEdges
from jaxce._graph.prepared.adjacency import Adjacency
from jaxce._graph.prepared.graph import PreparedGraph, read_graph
from jaxce._graph.prepared.halo import with_halo
from jaxce._graph.prepared.partition import Partition
from jaxce._sharding.graph_rules import NODES, with_split_nodes
from jaxce._sharding.merge import Rule
from jaxce._sharding.placement import AnyMesh, AxisName, Placement

Result = TypeVar("Result", covariant=True)
Named = Mapping[str, AnyArray]


@dataclasses.dataclass(frozen=True, eq=False)
class GraphCall:
    """One call, checked and placed.

    Where the placement splits the nodes, each device has a graph of its own. The indices and the
    numbers of nodes then refer to one device's rows of the node arrays.

    Attributes:
      arrays: The node and edge arrays, by name.
      places: Which row of each of them an edge reads.
      senders: `[E]`, or None for an op without any.
      receivers: `[E]`.
      sorted: The same edges in bundles, if they came as an `Adjacency`.
      num_senders: The rows of the arrays at `At.SENDER`, or 0 if there are none.
      num_receivers: The number of receiving nodes.
      chunk_size: The most edges at a time, or None for the platform's default.
      reference: Whether the caller asked for the reference implementation.
      rule: The dimensions of the arrays.
      placement: The mesh axes of those dimensions.
    """

    arrays: Named
    places: tuple[At, ...]
    senders: AnyArray | None
    receivers: AnyArray
    sorted: SortedEdges | None
    num_senders: int
    num_receivers: int
    chunk_size: int | None
    reference: bool
    rule: Rule
    placement: Placement


class Engine(Protocol[Result]):
    """What an op computes, whatever its graph and its arrays."""

    node_arguments: ClassVar[tuple[str, str]]
    """What errors call the arguments with the senders' and the receivers' rows."""

    @property
    def reduces(self) -> bool:
        """Whether it combines the edges of a node, which may lie on several devices."""

    def rule(self, nodes: Named, edges: Named, indices: Named, batched: bool) -> Rule:
        """Checks the arrays' shapes, and names their dimensions."""

    def default_out_size(self, num_senders: int | None) -> int:
        """The number of receivers if no argument gives it. It raises if there is no default."""

    def run(self, call: GraphCall) -> Result:
        """Computes the op."""


def dispatch(
    engine: Engine[Result],
    operands: Mapping[str, tuple[At, ArrayLike]],
    indices: Mapping[str, ArrayLike | PreparedGraph | None],
    *,
    out_size: int | None,
    edge_axis_name: AxisName,
    batch_axis_name: AxisName = None,
    mesh: AnyMesh | None,
    chunk_size: int | None,
    implementation: str | None,
) -> Result:
    """Runs a graph op.

    Args:
      engine: What the op computes.
      operands: By name, each node or edge array and which of its rows an edge reads.
      indices: The `receivers`, after the `senders` if the op has any, or a prepared graph.
      out_size: As in the public ops.
      edge_axis_name: As in the public ops.
      batch_axis_name: As in `message_passing`.
      mesh: As in the public ops.
      chunk_size: As in the public ops.
      implementation: As in the public ops.
    """
    implementation = as_implementation(implementation)
    arrays = {name: as_array(name, value) for name, (_, value) in operands.items()}
    at = {place: {n: x for n, x in arrays.items() if operands[n][0] is place} for place in At}
    nodes = at[At.SENDER] | at[At.RECEIVER]
    index, graph = read_graph(indices)
    if isinstance(graph, Partition):
        graph._check_call(at[At.EDGE], nodes, edge_axis_name, batch_axis_name, mesh)
        edge_axis_name, mesh = graph._layout.axes, graph._layout.mesh if mesh is None else mesh
    rule = engine.rule(nodes, at[At.EDGE], index, batched=batch_axis_name is not None)

    num_senders, receiver_rows = count_nodes(at[At.SENDER]), count_nodes(at[At.RECEIVER])
    of_senders, of_receivers = (f"the rows of {name}" for name in engine.node_arguments)
    if graph is not None:
        out_size = graph._check_sizes(
            {of_senders: num_senders}, {of_receivers: receiver_rows, "out_size": out_size}
        )
    num_receivers = _num_receivers(engine, out_size, num_senders, receiver_rows)
    if num_senders is not None and graph is None:
        check_senders(index["senders"], index["receivers"], num_senders, num_receivers, of_senders)

    placement = place_edges(
        rule,
        nodes,
        num_receivers,
        edge_axis_name=edge_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
        implementation=implementation,
        reduces=engine.reduces,
    )
    call = GraphCall(
        arrays,
        places=tuple(place for place, _ in operands.values()),
        senders=fit_int32(index["senders"]) if "senders" in index else None,
        receivers=fit_int32(index["receivers"]),
        sorted=graph._sorted if isinstance(graph, Adjacency) else None,
        num_senders=0 if num_senders is None else num_senders,
        num_receivers=num_receivers,
        chunk_size=as_chunk_size(chunk_size),
        reference=implementation == "reference",
        rule=rule,
        placement=placement,
    )
    return engine.run(_on_blocks(call, graph) if isinstance(graph, Partition) else call)


def _on_blocks(call: GraphCall, partition: Partition) -> GraphCall:
    """The call in which each device works on its own block of the nodes, and on its halo."""
    layout, tables = partition._layout, partition._tables
    rule, placement = with_split_nodes(call.rule, call.placement, layout.axes)
    call = dataclasses.replace(call, rule=rule, placement=placement)
    if call.reference:
        return call
    arrays = {
        name: with_halo(placement, layout.rounds, rule.inputs[name][1], tables.sends, x)
        if at is At.SENDER and layout.rounds
        else x
        for at, (name, x) in zip(call.places, call.arrays.items(), strict=True)
    }
    devices, halo = placement.shards(NODES), sum(rows for rows, _ in layout.rounds)
    return dataclasses.replace(
        call,
        arrays=arrays,
        senders=None if call.senders is None else tables.senders,
        receivers=tables.receivers,
        num_senders=call.num_senders and call.num_senders // devices + halo,
        num_receivers=call.num_receivers // devices,
    )


def _num_receivers(
    engine: Engine[object], out_size: int | None, num_senders: int | None, rows: int | None
) -> int:
    """The number of receiving nodes, whose arrays have `rows` if there are any."""
    if out_size is None:
        return engine.default_out_size(num_senders) if rows is None else rows
    size = as_node_count("out_size", out_size)
    if rows is not None and size != rows:
        name = engine.node_arguments[1]
        raise ValueError(f"out_size is {size}, but {name} has {rows} rows. Leave it out.")
    return size
