"""The sharding rules of the graph ops. Each also checks its operands' shapes."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxce._core.arrays import AnyArray
from jaxce._core.checks import ArrayLike
from jaxce._mesh.rules import Layout, Rule, as_operand

EDGES = "edges"
NODES = "nodes"
"""The rows of a node array. Only a `Partition` splits them, over the same axes as the edges."""
BATCH = "examples"
Shaped: TypeAlias = AnyArray | jax.ShapeDtypeStruct


def over_edges(
    nodes: Mapping[str, Shaped],
    edges: Mapping[str, Shaped],
    indices: Mapping[str, Shaped],
    *,
    per_edge: bool = False,
    contract: bool = False,
) -> Rule:
    """The rule of an op that visits every edge. Nodes stay whole, and features broadcast.

    Args:
      nodes: The operands with a row for each node, by name.
      edges: The operands with a row for each edge.
      indices: The `receivers`, after the `senders` if there are any.
      per_edge: Whether the result has a row for each edge, not for each node.
      contract: Whether the result is summed over its last feature axis, which stays as 1.
    """
    _check_rows(nodes, edges, indices)
    shape = _feature_shape({**nodes, **edges})
    if contract and not shape:
        raise ValueError(
            "message_op='dot' needs a feature axis, but x and y are both 1-D. Use 'mul'."
        )
    features = tuple(f"features on axis {i + 1}" for i in range(len(shape)))

    def dims(rows: str | None, operand: Shaped) -> P:
        own = zip(operand.shape[:0:-1], shape[::-1], features[::-1], strict=False)
        return P(rows, *reversed([dim if n == full else None for n, full, dim in own]))

    inputs = (
        {name: (x, dims(None, x)) for name, x in nodes.items()}
        | {name: (x, dims(EDGES, x)) for name, x in edges.items()}
        | {name: (x, P(EDGES)) for name, x in indices.items()}
    )
    result = P(EDGES if per_edge else None, *((*features[:-1], None) if contract else features))
    return Rule(inputs, (result,), first=(EDGES,))


def over_rows(
    nodes: Mapping[str, Shaped],
    edges: Mapping[str, Shaped],
    indices: Mapping[str, Shaped],
    batched: Collection[str] | None = None,
) -> Rule:
    """The rule of an op whose function reads whole rows, so that only the edges stay split.

    If there is a batch, it stays split too. It is the second axis of the operands in `batched`,
    except where that has length 1 and broadcasts, and of the result.
    """
    _check_rows(nodes, edges, indices)
    rows = {**nodes, **edges, **indices}
    inputs = {name: (x, P() if name in nodes else P(EDGES)) for name, x in rows.items()}
    if batched is None:
        return Rule(inputs, (P(),))
    size = _batch_size({name: rows[name] for name in batched})
    for name in batched:
        if rows[name].shape[1] == size:
            inputs[name] = rows[name], P(None if name in nodes else EDGES, BATCH)
    return Rule(inputs, (P(None, BATCH),))


def send_ue_recv_rule(
    x: ArrayLike | jax.ShapeDtypeStruct,
    y: ArrayLike | jax.ShapeDtypeStruct,
    senders: ArrayLike | jax.ShapeDtypeStruct,
    receivers: ArrayLike | jax.ShapeDtypeStruct,
) -> Layout:
    """Says how `graph.send_ue_recv` splits its operands.

    Edges and features stay split, and nodes are made whole. A mesh axis that splits both edges and
    features stays with the edges.

    Args:
      x: An array or `ShapeDtypeStruct` of shape `[nodes, ...]`, with a `NamedSharding` or none.
      y: Likewise, of shape `[E, ...]`.
      senders: Likewise, of shape `[E]`.
      receivers: Likewise, of shape `[E]`.

    Returns:
      The specs of `(x, y, senders, receivers)` and of `(result,)`.

    Examples:
      >>> mesh = jax.sharding.AbstractMesh((2, 4), ("data", "model"))
      >>> def split(shape, dtype, *axes):
      ...     sharding = jax.NamedSharding(mesh, jax.P(*axes))
      ...     return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
      >>> x, y = split((10, 8), "float32", "data", "model"), split((32, 1), "float32")
      >>> edges = split((32,), "int32", "data")
      >>> jaxce.spmd.send_ue_recv_rule(x, y, edges, edges).inputs
      (P(None, 'model'), P('data', None), P('data',), P('data',))
    """
    indices = {"senders": senders, "receivers": receivers}
    return over_edges(
        {"x": as_operand("x", x)},
        {"y": as_operand("y", y)},
        {name: as_operand(name, index) for name, index in indices.items()},
    ).layout()


def _check_rows(
    nodes: Mapping[str, Shaped], edges: Mapping[str, Shaped], indices: Mapping[str, Shaped]
) -> None:
    for name, index in indices.items():
        if len(index.shape) != 1:
            raise ValueError(
                f"{name} must have shape [edges], got {index.shape}. "
                "Flatten it, or use jax.vmap for a batch of graphs."
            )
    for name, operand in nodes.items():
        if not operand.shape:
            raise ValueError(f"{name} must have shape [nodes, ...], got a scalar.")
    count = indices["receivers"].shape[0]
    for name, operand in {**indices, **edges}.items():
        if tuple(operand.shape[:1]) != (count,):
            raise ValueError(
                f"{name} must have a row for each of the {count} edges in receivers, got shape "
                f"{operand.shape}. The edge axis comes first and is never broadcast."
            )


def _batch_size(operands: Mapping[str, Shaped]) -> int:
    if not operands:
        raise ValueError(
            "batch_axis_name splits the second axis of floating arrays [rows, batch, features], "
            "but none was passed. Give an array [rows, batch] a third axis, or leave the name out."
        )
    sizes = {x.shape[1] for x in operands.values()} - {1}
    if len(sizes) > 1:
        found = ", ".join(f"{name} has {x.shape[1]}" for name, x in operands.items())
        raise ValueError(
            "With batch_axis_name, the batch is the second axis of every floating array of three "
            f"or more axes, and of keys of two or more, but {found}. Give an array that all "
            "examples share a second axis of length 1."
        )
    return next(iter(sizes), 1)


def _feature_shape(operands: Mapping[str, Shaped]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*(operand.shape[1:] for operand in operands.values()))
    except ValueError:
        shapes = " and ".join(f"{name} of shape {x.shape}" for name, x in operands.items())
        raise ValueError(
            f"The feature axes (all but the first) of {shapes} do not broadcast. They align from "
            "the right: per-head weights for [nodes, heads, features] are [edges, heads, 1]."
        ) from None
