"""What every graph op does first: it checks its graph and its arrays, and places them."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from jaxce._core.arrays import MAX_COUNT, AnyArray, is_symbolic
from jaxce._core.checks import ArrayLike, as_array, as_choice, as_implementation, as_int
from jaxce._graph.edges import RECEIVER, SENDER, Edges
from jaxce._graph.indices import (
    Adjacency,
    PreparedGraph,
    as_node_count,
    check_receivers,
    check_senders,
    count_nodes,
    fit_int32,
    read_graph,
)
from jaxce._graph.partition import Partition
from jaxce._mesh.graph_rules import BATCH, EDGES, NODES
from jaxce._mesh.placement import AnyMesh, AxisName, Placement, place
from jaxce._mesh.rules import Rule
from jaxce._sweep.sweep import OWN

Named = Mapping[str, AnyArray]


class Execution(NamedTuple):
    """How and where the caller wants an op computed, as `message_passing` describes it."""

    chunk_size: int | None
    implementation: str | None
    edge_axis_name: AxisName
    mesh: AnyMesh | None
    batch_axis_name: AxisName = None


class Call(NamedTuple):
    """A call's edges, its node and edge arrays by name, and the rule for their dimensions."""

    edges: Edges
    arrays: Named
    rule: Rule


def as_op(name: str, value: object, choices: Collection[str]) -> str:
    """Checks that `value` is one of `choices`, in any letter case."""
    return as_choice(name, value.lower() if isinstance(value, str) else value, choices)


def check_call(
    operands: Mapping[str, tuple[str | int, ArrayLike]],
    indices: Mapping[str, ArrayLike | PreparedGraph | None],
    rule_of: Callable[[Named, Named, Named], Rule],
    node_arguments: tuple[str, str],
    out_size: int | None,
    how: Execution,
    reduces: bool = True,
) -> Call:
    """Checks a call of a graph op.

    Args:
      operands: By name, each node or edge array and which of its rows an edge reads.
      indices: The `receivers`, after the `senders` if the op has any, or a prepared graph.
      rule_of: Gives the op's rule for the node arrays, the edge arrays and the indices.
      node_arguments: What errors call the arguments with the senders' and the receivers' rows.
      out_size: The op's argument.
      how: How the caller wants it computed.
      reduces: Whether the op combines the edges of a node, which may lie on several devices.
    """
    chunk_size, implementation, edge_axis_name, mesh, batch_axis_name = how
    reference = as_implementation(implementation) == "reference"
    arrays = {name: as_array(name, value) for name, (_, value) in operands.items()}
    sending, receiving, per_edge = (
        {name: x for name, x in arrays.items() if operands[name][0] == at}
        for at in (SENDER, RECEIVER, OWN)
    )
    index, graph = read_graph(indices)
    if isinstance(graph, Partition):
        graph._check_call(per_edge, sending | receiving, edge_axis_name, batch_axis_name, mesh)
        devices = graph._edges.devices
        edge_axis_name, mesh = devices.axes, devices.mesh if mesh is None else mesh
    rule = rule_of(sending | receiving, per_edge, index)

    num_senders, rows = count_nodes(sending), count_nodes(receiving)
    of_senders, of_receivers = (f"the rows of {name}" for name in node_arguments)
    if graph is not None:
        stated = {of_receivers: rows, "out_size": out_size}
        out_size = graph._check_sizes({of_senders: num_senders}, stated)
    num_receivers = _num_receivers(out_size, num_senders, rows, node_arguments[1])
    assumed = out_size is None and rows is None
    unchecked = assumed and not check_receivers(index["receivers"], num_receivers, "out_size")
    if num_senders is not None and graph is None:
        check_senders(index["senders"], index["receivers"], num_senders, num_receivers, of_senders)

    names = {
        "edge_axis_name": (edge_axis_name, [EDGES]),
        "batch_axis_name": (batch_axis_name, [BATCH]),
    }
    placement = place(rule, names, mesh, communicates=[EDGES] if reduces else [])
    _check_placed(rule, placement, num_receivers, reference)
    placement.check_replicated(EDGES, **sending, **receiving)
    in_bundles = isinstance(graph, Adjacency) and "senders" in index and not placement.axes(EDGES)
    edges = Edges(
        fit_int32(index["receivers"]),
        fit_int32(index["senders"]) if sending else None,
        graph._bundles if isinstance(graph, Adjacency) and in_bundles else None,
        sends=None,
        placement=placement,
        num_receivers=num_receivers,
        nodes=(num_receivers, 0 if num_senders is None else num_senders),
        rounds=(),
        chunk_size=None if chunk_size is None else as_int("chunk_size", chunk_size, minimum=1),
        reference=reference,
        unchecked=unchecked,
    )
    return Call(_on_blocks(edges, graph) if isinstance(graph, Partition) else edges, arrays, rule)


def _on_blocks(edges: Edges, partition: Partition) -> Edges:
    """The edges of which each device has those into its own block of the nodes."""
    axes, rounds, tables = partition._edges.devices.axes, partition._rounds, partition._tables
    placement = edges.placement.with_split(EDGES, axes).with_split(NODES, axes)
    if edges.reference:
        return dataclasses.replace(edges, placement=placement)
    devices, halo = placement.shards(NODES), sum(rows for rows, _ in rounds)
    return dataclasses.replace(
        edges,
        receivers=tables.receivers,
        senders=None if edges.senders is None else tables.senders,
        sends=tables.sends,
        placement=placement,
        nodes=(edges.nodes[RECEIVER] // devices, edges.nodes[SENDER] // devices + halo),
        rounds=rounds,
    )


def _num_receivers(out_size: int | None, senders: int | None, rows: int | None, name: str) -> int:
    """The number of receiving nodes, of which the argument `name` has `rows` if it was passed."""
    if out_size is None and rows is None and name == "receiver_nodes":
        raise TypeError(f"out_size, the number of receiving nodes, is required without {name}.")
    if out_size is None:
        return as_node_count("out_size", senders) if rows is None else rows
    size = as_node_count("out_size", out_size)
    if rows is not None and size != rows:
        raise ValueError(f"out_size is {size}, but {name} has {rows} rows. Leave it out.")
    return size


def _check_placed(rule: Rule, placement: Placement, out_size: int, reference: bool) -> None:
    """Raises unless the implementation can run on the edges where they lie."""
    shapes = {name: x.shape for name, (x, _) in rule.inputs.items()} | {"out_size": (out_size,)}
    for name, shape in shapes.items():
        if is_symbolic(*shape) and not reference:
            raise ValueError(
                f"{name} has a symbolic size in {shape}, but chunks need sizes that are known. "
                'Pass implementation="reference", or pad the graph to a fixed size.'
            )
    (count,) = shapes["receivers"]
    fix = "Pad every per-edge array to {padded} rows, with receiver -1 in the new ones."
    placement.check_divides("receivers", EDGES, count, fix)
    if reference:
        placement.check_whole(EDGES)
    else:
        count //= placement.shards(EDGES)
    if not is_symbolic(count) and count > MAX_COUNT:
        raise ValueError(
            f"receivers puts {count} edges on a device, but the most is 2**31 - 1. "
            "Split the edges over more devices, or over several calls."
        )
