"""What every graph op does between its signature and its per-shard code: check, place, launch."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxce._arguments import (
    AnyArray,
    ArrayLike,
    as_array,
    as_choice,
    as_implementation,
    as_indices,
    as_int,
    concrete,
    culprit,
    in_range,
    is_integer,
)
from jaxce._graph import reference
from jaxce._graph.messages import Features, Message
from jaxce._graph.per_edge import Messages, Softmax
from jaxce._graph.reducers import Extreme, Total
from jaxce._graph.sweep import At, Edges
from jaxce._sharding.graph_rules import EDGES, over_edges
from jaxce._sharding.launch import distribute, gather, launch_with_vjp
from jaxce._sharding.merge import Dims
from jaxce._sharding.placement import AnyMesh, AxisName, Placement, place


@dataclasses.dataclass(frozen=True)
class _Call:
    """All that is static in one call."""

    message: Message
    then: str | None
    ties: str
    num_senders: int
    num_receivers: int
    chunk_size: int | None
    placement: Placement
    in_dims: tuple[Dims, ...]
    out_dims: Dims

    def edges(self, senders: jax.Array | None, receivers: jax.Array) -> Edges:
        sizes = (self.num_senders, self.num_receivers, self.chunk_size)
        return Edges(senders, receivers, *sizes, self.placement.axes(EDGES))


def as_op(name: str, value: Any, choices: Collection[str]) -> str:
    """Checks that `value` is one of `choices`, in any letter case."""
    return as_choice(name, value.lower() if isinstance(value, str) else value, choices)


def dispatch(
    features: Mapping[str, tuple[At, ArrayLike]],
    indices: Mapping[str, ArrayLike],
    *,
    message_op: str = "copy",
    then: str | None,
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
      indices: The `receivers`, after the `senders` if the op has any.
      message_op: How an edge combines its rows.
      then: What becomes of the messages: a reduce op, "softmax", or None to return them.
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
    index = {name: _as_index(name, value) for name, value in indices.items()}
    rule = over_edges(
        nodes,
        {name: array for name, array in arrays.items() if name not in nodes},
        index,
        per_edge=then in (None, "softmax"),
        contract=message_op == "dot",
    )
    rows = [array.shape[0] for array in nodes.values()]
    if out_size is not None or not rows:
        rows.append(as_int("out_size", out_size, minimum=0))
    if "senders" in index:
        _check_senders(index["senders"], index["receivers"], rows[0], rows[-1])

    names = {"edge_axis_name": (edge_axis_name, [EDGES])}
    placement = place(rule, names, mesh, communicates=[EDGES] if then else [])
    fix = "Pad every per-edge array to {padded} rows, with receiver -1 in the new ones."
    placement.check_divides("receivers", EDGES, index["receivers"].shape[0], fix)
    placement.check_replicated(EDGES, **nodes)
    if implementation == "reference":
        placement.check_whole(EDGES)

    dtype = _result_dtype(arrays.values(), message_op == "div" or then in ("mean", "softmax"))
    call = _Call(
        Message(message_op, tuple(at for at, _ in features.values()), dtype),
        then,
        ties,
        num_senders=rows[0],
        num_receivers=rows[-1],
        chunk_size=None if chunk_size is None else as_int("chunk_size", chunk_size, minimum=1),
        placement=placement,
        in_dims=tuple(rule.inputs[name][1] for name in arrays),
        out_dims=rule.outputs[0],
    )
    run = _run_reference if implementation == "reference" else _run
    senders, receivers = (_narrow(index.get(name)) for name in ("senders", "receivers"))
    return run(call, tuple(arrays.values()), senders, receivers)


@functools.partial(jax.jit, static_argnums=0)
def _run(call: _Call, features: Features, senders: Any, receivers: jax.Array) -> jax.Array:
    kernel = _kernel(call)

    def forward(operands: Any, wanted: Any) -> tuple[jax.Array, Any]:
        return kernel.forward(call.edges(*operands[1:]), operands[0])

    def backward(operands: Any, wanted: Any, saved: Any, g: jax.Array | None) -> Any:
        if g is None:
            return (None,) * len(features), None, None
        edges = call.edges(*operands[1:])
        return kernel.backward(edges, operands[0], wanted[0], saved, g), None, None

    return launch_with_vjp(
        call.placement,
        forward,
        backward,
        (features, senders, receivers),
        in_dims=(call.in_dims, P(EDGES), P(EDGES)),
        out_dims=call.out_dims,
        # A kernel saves a pair: per-node counts, and per-node arrays with the result's features.
        saved_dims=(P(), P(None, *call.out_dims[1:])),
    )


@functools.partial(jax.jit, static_argnums=0)
def _run_reference(
    call: _Call, features: Features, senders: Any, receivers: jax.Array
) -> jax.Array:
    features, senders, receivers = gather(call.placement, (features, senders, receivers))
    edges = call.edges(senders, receivers)
    result = reference.messages(call.message, edges, features)
    if call.then == "softmax":
        result = reference.softmax(edges, result)
    elif call.then is not None:
        result = reference.reduce(call.then, call.ties, edges, result)
    return distribute(call.placement, result.astype(call.message.dtype), call.out_dims)


def _kernel(call: _Call) -> Total | Extreme | Softmax | Messages:
    match call.then:
        case "sum" | "mean":
            return Total(call.message, mean=call.then == "mean")
        case "min" | "max":
            return Extreme(call.message, call.then, split_ties=call.ties == "split")
        case "softmax":
            return Softmax(call.message)
    contracted = {dim for dims in call.in_dims for dim in dims if dim not in call.out_dims}
    return Messages(call.message, call.placement.axes(*contracted))


def _as_index(name: str, value: ArrayLike) -> AnyArray:
    index = as_indices(name, value)
    if is_integer(index):
        return index
    raise TypeError(
        f"{name} must hold integer node ids, got dtype {index.dtype}. Cast it with .astype(int)."
    )


def _narrow(index: AnyArray | None) -> AnyArray | None:
    """Makes host indices int32. Left to `jit`, 2**32 would wrap around to node 0."""
    if not isinstance(index, np.ndarray) or index.itemsize <= 4:
        return index
    return np.where(in_range(index, 2**31), index.astype(np.int32), -1)


def _check_senders(senders: AnyArray, receivers: AnyArray, rows: int, out_size: int) -> None:
    known_senders, known_receivers = concrete(senders), concrete(receivers)
    if known_senders is None or known_receivers is None:
        return
    bad = in_range(known_receivers, out_size) & ~in_range(known_senders, rows)
    if bad.any():
        raise ValueError(
            f"senders must be in [0, {rows}), the rows of x, got "
            f"{culprit(known_senders, bad)}. "
            "To mark an edge as padding, give it receiver -1."
        )


def _result_dtype(arrays: Collection[AnyArray], divides: bool) -> np.dtype:
    dtype = jnp.result_type(*arrays)
    if dtype == np.bool_:  # As in jnp.sum.
        dtype = jnp.result_type(int)
    if divides and jnp.issubdtype(dtype, jnp.integer):
        return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    return dtype
