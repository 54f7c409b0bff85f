"""Launches the two passes of an op on fixed messages, or its reference."""

import dataclasses
import functools
from typing import ClassVar, Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxce._graph import reference
from jaxce._graph.checks import (
    as_node_count,
    result_dtype,
)
from jaxce._graph.dispatch import GraphCall, Named
from jaxce._graph.edges import Edges, SortedEdges
from jaxce._graph.fixed.messages import Leaf, Message, Residuals
from jaxce._graph.fixed.per_edge import EdgeSoftmax, Unreduced
from jaxce._graph.fixed.reducers import Extreme, Total
from jaxce._sharding.graph_rules import EDGES, NODES, over_edges, sharing_nodes
from jaxce._sharding.launch import DEVICES, distribute, gather, launch_with_vjp, on_mesh
from jaxce._sharding.merge import Dims, Rule
from jaxce._sharding.placement import Placement


class _Arrays(NamedTuple, Generic[Leaf]):
    """The arrays of one call, or something about each of them."""

    features: tuple[Leaf, ...]
    senders: Leaf | None
    receivers: Leaf
    sorted: SortedEdges | Leaf | None = None


@dataclasses.dataclass(frozen=True)
class _Static:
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

    def edges(self, operands: _Arrays[jax.Array]) -> Edges:
        sizes = (self.num_senders, self.num_receivers, self.chunk_size)
        _, senders, receivers, bundles = operands
        assert bundles is None or isinstance(bundles, SortedEdges)
        return Edges(senders, receivers, *sizes, sharing_nodes(self.placement), bundles)


@dataclasses.dataclass(frozen=True)
class FixedEngine:
    """An op on one of the fixed kinds of message.

    Attributes:
      reduction: What becomes of the messages: a reduce op, "softmax", or None to return them.
      message_op: How an edge combines its rows.
      ties: The tie rule of min and max.
    """

    reduction: str | None
    message_op: str = "copy"
    ties: str = "split"
    node_arguments: ClassVar[tuple[str, str]] = ("x", "y")

    @property
    def reduces(self) -> bool:
        return self.reduction is not None

    def rule(self, nodes: Named, edges: Named, indices: Named, batched: bool) -> Rule:
        per_edge, contract = self.reduction in (None, "softmax"), self.message_op == "dot"
        return over_edges(nodes, edges, indices, per_edge=per_edge, contract=contract)

    def default_out_size(self, num_senders: int | None) -> int:
        return as_node_count("out_size", num_senders)

    def run(self, call: GraphCall) -> jax.Array:
        divides = self.message_op == "div" or self.reduction in ("mean", "softmax")
        static = _Static(
            Message(self.message_op, call.places, result_dtype(call.arrays.values(), divides)),
            self.reduction,
            self.ties,
            num_senders=call.num_senders,
            num_receivers=call.num_receivers,
            chunk_size=call.chunk_size,
            placement=call.placement,
            in_dims=tuple(call.rule.inputs[name][1] for name in call.arrays),
            out_dims=call.rule.outputs[0],
        )
        sums = call.senders is not None and self.reduction in ("sum", "mean")
        bundles = call.sorted if sums and not call.placement.axes(EDGES) else None
        run = _run_reference if call.reference else _run
        return run(static, (tuple(call.arrays.values()), call.senders, call.receivers, bundles))


@functools.partial(jax.jit, static_argnums=0)
def _run(static: _Static, arrays: tuple) -> jax.Array:
    if static.placement.split and not len(_Arrays(*arrays).receivers):
        # XLA fails on a shard_map whose operands are all empty, and there is no work to split.
        whole = dataclasses.replace(
            static, placement=dataclasses.replace(static.placement, split=())
        )
        return distribute(static.placement, _run(whole, arrays), static.out_dims)
    kernel = _kernel(static)

    def forward(
        operands: _Arrays[jax.Array], wanted: _Arrays[bool]
    ) -> tuple[jax.Array, Residuals[jax.Array]]:
        return kernel.forward(static.edges(operands), operands.features, wanted.features)

    def backward(
        operands: _Arrays[jax.Array],
        wanted: _Arrays[bool],
        saved: Residuals[jax.Array],
        g: jax.Array | None,
    ) -> tuple:
        absent = jax.tree.map(lambda _: None, wanted)
        if g is None:
            return absent
        edges = static.edges(operands)
        gradients = kernel.backward(edges, operands.features, wanted.features, saved, g)
        return absent._replace(features=gradients)

    per_node = P(NODES, *static.out_dims[1:])
    with on_mesh(static.placement):
        return launch_with_vjp(
            static.placement,
            forward,
            backward,
            _on_device(arrays),
            in_dims=_Arrays(static.in_dims, P(EDGES), P(EDGES), P()),
            out_dims=static.out_dims,
            # Each device packs the marks of its own edges and features, and only it reads them.
            saved_dims=Residuals(
                P(NODES), ties=per_node, marks=P(DEVICES), peak=per_node, total=per_node
            ),
        )


@functools.partial(jax.jit, static_argnums=0)
def _run_reference(static: _Static, arrays: tuple) -> jax.Array:
    operands = gather(static.placement, _on_device(arrays))
    edges, features = static.edges(operands), operands.features
    result = reference.messages(static.message, edges, features)
    if static.reduction == "softmax":
        result = reference.softmax(edges, result)
    elif static.reduction is not None:
        result = reference.reduce(static.reduction, static.ties, edges, result)
    return distribute(static.placement, result.astype(static.message.dtype), static.out_dims)


def _kernel(static: _Static) -> Total | Extreme | EdgeSoftmax | Unreduced:
    match static.reduction:
        case "sum" | "mean":
            return Total(static.message, mean=static.reduction == "mean")
        case "min" | "max":
            return Extreme(static.message, static.reduction, split_ties=static.ties == "split")
        case "softmax":
            return EdgeSoftmax(static.message)
    contracted = {dim for dims in static.in_dims for dim in dims[1:] if dim not in static.out_dims}
    return Unreduced(static.message, static.placement.axes(*contracted))


def _on_device(arrays: tuple) -> _Arrays[jax.Array]:
    """Under `jax.disable_jit`, NumPy operands would otherwise reach the loop as they are."""
    return _Arrays(*jax.tree.map(jnp.asarray, arrays))
