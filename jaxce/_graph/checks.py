"""Checks of the arguments that all graph ops share."""

from collections.abc import Collection, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.checks import (
    MAX_COUNT,
    AnyArray,
    ArrayLike,
    as_choice,
    as_indices,
    as_int,
    concrete,
    culprit,
    in_range,
    is_integer,
)
from jaxce._sharding.graph_rules import BATCH, EDGES
from jaxce._sharding.merge import Rule
from jaxce._sharding.placement import AnyMesh, AxisName, Placement, place

REDUCE_OPS = ("sum", "mean", "min", "max")
TIES = ("split", "all")


def as_op(name: str, value: object, choices: Collection[str]) -> str:
    """Checks that `value` is one of `choices`, in any letter case."""
    return as_choice(name, value.lower() if isinstance(value, str) else value, choices)


def as_index(name: str, value: ArrayLike) -> AnyArray:
    """Checks an array of node ids."""
    index = as_indices(name, value)
    if is_integer(index):
        return index
    raise TypeError(
        f"{name} must hold integer node ids, got dtype {index.dtype}. Cast it with .astype(int)."
    )


def as_node_count(name: str, value: int | None) -> int:
    """Checks a number of nodes, which under `jax.export` may be symbolic."""
    if value is not None and _symbolic([value]):
        return value
    count = as_int(name, value, minimum=0)
    if count > MAX_COUNT:
        raise ValueError(
            f"{name} is {count}, but a graph may have at most 2**31 - 1 nodes. "
            "Split the nodes into blocks, and call the op for each."
        )
    return count


def count_nodes(nodes: Mapping[str, AnyArray]) -> int | None:
    """The number of rows that all of `nodes` have, or None if there are no arrays."""
    rows = {name: as_node_count(f"len({name})", x.shape[0]) for name, x in nodes.items()}
    if len(set(rows.values())) > 1:
        found = ", ".join(f"{name} has {n}" for name, n in rows.items())
        raise ValueError(
            f"The arrays must each have a row for every node, but {found}. "
            "Let message_fn close over an array that is not per node."
        )
    return next(iter(rows.values()), None)


def as_chunk_size(value: int | None) -> int | None:
    return None if value is None else as_int("chunk_size", value, minimum=1)


def fit_int32(index: AnyArray) -> AnyArray:
    """Makes host indices int32. Left to `jit`, 2**32 would wrap around to node 0."""
    if not isinstance(index, np.ndarray) or index.itemsize <= 4:
        return index
    narrow = index.astype(np.int32)
    return np.where(narrow == index, narrow, -1)


def check_senders(
    senders: AnyArray, receivers: AnyArray, num_senders: int, num_receivers: int, source: str
) -> None:
    """Raises if a real edge has a concrete sender out of range. `source` says what set it."""
    known_senders, known_receivers = concrete(senders), concrete(receivers)
    if known_senders is None or known_receivers is None or _symbolic([num_senders, num_receivers]):
        return
    bad = in_range(known_receivers, num_receivers) & ~in_range(known_senders, num_senders)
    if bad.any():
        raise ValueError(
            f"senders must be in [0, {num_senders}), {source}, got "
            f"{culprit(known_senders, bad)}. "
            "To mark an edge as padding, give it receiver -1."
        )


def place_edges(
    rule: Rule,
    nodes: Mapping[str, AnyArray],
    out_size: int,
    *,
    edge_axis_name: AxisName,
    batch_axis_name: AxisName,
    mesh: AnyMesh | None,
    implementation: str,
    reduces: bool,
) -> Placement:
    """Settles where the edges lie, and checks that `implementation` can run on them there."""
    names = {
        "edge_axis_name": (edge_axis_name, [EDGES]),
        "batch_axis_name": (batch_axis_name, [BATCH]),
    }
    placement = place(rule, names, mesh, communicates=[EDGES] if reduces else [])
    count = rule.inputs["receivers"][0].shape[0]
    if implementation != "reference":
        _check_static({name: x.shape for name, (x, _) in rule.inputs.items()}, out_size)
    fix = "Pad every per-edge array to {padded} rows, with receiver -1 in the new ones."
    placement.check_divides("receivers", EDGES, count, fix)
    placement.check_replicated(EDGES, **nodes)
    if implementation == "reference":
        placement.check_whole(EDGES)
    else:
        count //= placement.shards(EDGES)
    if not _symbolic([count]) and count > MAX_COUNT:
        raise ValueError(
            f"receivers puts {count} edges on a device, but the most is 2**31 - 1. "
            "Split the edges over more devices, or over several calls."
        )
    return placement


def result_dtype(dtypes: Iterable[np.dtype | AnyArray], divides: bool) -> np.dtype:
    """The promoted dtype, in which booleans count as integers and their quotients as floats."""
    dtype = jnp.result_type(*dtypes)
    if dtype == np.bool_:  # As in jnp.sum.
        dtype = jnp.result_type(int)
    if divides and jnp.issubdtype(dtype, jnp.integer):
        return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    return dtype


def _check_static(shapes: Mapping[str, tuple[int, ...]], out_size: int) -> None:
    for name, shape in {**shapes, "out_size": (out_size,)}.items():
        if _symbolic(shape):
            raise ValueError(
                f"{name} has a symbolic size in {shape}, but chunks need sizes that are known. "
                'Pass implementation="reference", or pad the graph to a fixed size.'
            )


def _symbolic(sizes: Iterable[int]) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))
