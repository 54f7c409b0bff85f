"""What the ops with a message function do between their signatures and their reducers."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._core.checks import (
    AnyArray,
    ArrayLike,
    as_array,
    as_implementation,
    in_range,
    is_integer,
)
from jaxce._core.draws import Draw
from jaxce._core.keys import keys_as_integers, restore_keys
from jaxce._core.platforms import on_platform
from jaxce._core.rows import keep_rows
from jaxce._graph import learned, reference
from jaxce._graph.adjacency import Adjacency, read_graph
from jaxce._graph.arguments import (
    as_chunk_size,
    as_node_count,
    check_senders,
    fit_int32,
    place_edges,
    result_dtype,
)
from jaxce._graph.chunk_sizes import LEARNED_CHUNKS, default_sizes
from jaxce._graph.edges import At, Chunk, Edges
from jaxce._graph.linen_state import may_use_linen, repeatable
from jaxce._graph.message_function import CheckedFunction, MessageFunction, PyTree
from jaxce._graph.passes import Pass, widen
from jaxce._graph.randomness import checked_sizes
from jaxce._graph.shards import dims_of
from jaxce._graph.tracing import Traced, trace
from jaxce._sharding.graph_rules import EDGES, over_rows
from jaxce._sharding.launch import distribute, gather, on_mesh
from jaxce._sharding.merge import as_axes
from jaxce._sharding.placement import AnyMesh, AxisName, Placement
from jaxce._sharding.varying import vary, varying

_PLACES = {"edges": At.EDGE, "sender_nodes": At.SENDER, "receiver_nodes": At.RECEIVER}
_PROBE = 1024
"""The edges for which the function is first traced, to find how wide its rows get."""


def dispatch_learned(
    message_fn: MessageFunction,
    senders: ArrayLike | Adjacency,
    receivers: ArrayLike | None,
    trees: tuple[PyTree, PyTree, PyTree],
    *,
    reduction: str,
    ties: str = "split",
    with_edges: bool = False,
    out_size: int | None,
    edge_axis_name: AxisName,
    mesh: AnyMesh | None,
    chunk_size: int | None,
    implementation: str | None,
) -> PyTree:
    """Runs an op on `message_fn(*trees)`. `reduction` is a reduce op, or "attention"."""
    if not callable(message_fn):
        raise TypeError(
            "message_fn must be a function of (edges, sender_nodes, receiver_nodes), "
            f"got {type(message_fn).__name__}. It is the first argument."
        )
    implementation = as_implementation(implementation)
    index, adjacency = read_graph({"senders": senders, "receivers": receivers})
    trees = keys_as_integers(trees)
    named = [
        (at, argument + jax.tree_util.keystr(path), leaf)
        for (argument, at), tree in zip(_PLACES.items(), trees, strict=True)
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]
    places = [at for at, *_ in named]
    arrays = {name: as_array(name, x) for _, name, x in named}
    by_place = {at: {name: arrays[name] for a, name, _ in named if a is at} for at in At}
    nodes = by_place[At.SENDER] | by_place[At.RECEIVER]
    rule = over_rows(nodes, by_place[At.EDGE], index)

    num_senders, num_receivers = _rows(by_place[At.SENDER]), _rows(by_place[At.RECEIVER])
    if adjacency is not None:
        out_size = adjacency._check_sizes(
            {"the rows of sender_nodes": num_senders},
            {"the rows of receiver_nodes": num_receivers, "out_size": out_size},
        )
    out_size = _out_size(out_size, num_receivers)
    if num_senders is not None and adjacency is None:
        source = "the rows of sender_nodes"
        check_senders(index["senders"], index["receivers"], num_senders, out_size, source)
    placement = place_edges(
        rule,
        nodes,
        out_size,
        edge_axis_name=edge_axis_name,
        mesh=mesh,
        implementation=implementation,
        reduces=True,
    )
    structure = jax.tree.structure(trees)
    function = CheckedFunction(repeatable(message_fn), structure, reduction, with_edges)
    sizes = (num_senders or 0, out_size, as_chunk_size(chunk_size))
    run = _run_reference if implementation == "reference" else _run

    operands = [fit_int32(x) for x in index.values()], list(arrays.values())
    count = index["receivers"].shape[0]
    empty = isinstance(count, int) and not count

    def read(index: list[jax.Array], arrays: list[jax.Array]) -> tuple[Edges, list[jax.Array]]:
        (senders, receivers), arrays = jax.tree.map(jnp.asarray, (index, arrays))
        if empty:
            # Few functions can be traced on no rows, so each shard gets one edge of padding.
            senders = receivers = vary(jnp.full(placement.shards(EDGES), -1), varying(index))
            arrays = [
                jnp.zeros((len(senders), *x.shape[1:]), x.dtype) if at is At.EDGE else x
                for at, x in zip(places, arrays, strict=True)
            ]
        return Edges(senders, receivers, *sizes, placement.axes(EDGES)), arrays

    if may_use_linen(message_fn):
        # Linen keeps the parameters and whatever `setup` computes in a layer's first call. That
        # call must therefore be in the caller's own trace. Under jit it is dead code.
        size = count if run is _run_reference else _first_size(placement, count, sizes[-1])
        size = 1 if empty else size
        rows = jax.jit(lambda *x: _real_rows(placement, places, size, *read(*x)))(*operands)
        function(size, *rows)

    # What the function closes over may have changed since the last call, so it is traced anew.
    @jax.jit
    def op(index: list[jax.Array], arrays: list[jax.Array]) -> PyTree:
        edges, arrays = read(index, arrays)
        result = run(function, ties, placement, edges, places, arrays)
        if empty and with_edges:
            result = result[0], jax.tree.map(lambda x: x[:0], gather(placement, result[1]))
        return restore_keys(result)

    return op(*operands)


def _first_size(placement: Placement, count: int, chunk_size: int | None) -> int:
    """The edges that the function is first given, of `count` in all."""
    return min(count // placement.shards(EDGES), chunk_size or _PROBE)


def _real_rows(
    placement: Placement, places: Sequence[At], size: int, edges: Edges, arrays: list[jax.Array]
) -> list[jax.Array]:
    """The first real edge's rows, `size` times over, or zeros if there is none."""
    edges, arrays = gather(placement, (edges, lax.stop_gradient(arrays)))
    with on_mesh(placement):
        first = Chunk(edges, jnp.argmax(in_range(edges.receivers, edges.num_receivers)), 1)
        rows = [keep_rows(first.real, x) for x in map(first.read, places, arrays)]
        return [jnp.broadcast_to(x, (size, *x.shape[1:])) for x in rows]


def _run(
    function: CheckedFunction,
    ties: str,
    placement: Placement,
    edges: Edges,
    places: Sequence[At],
    arrays: list[jax.Array],
) -> PyTree:
    count, axes = edges.count // placement.shards(EDGES), varying(edges, arrays)
    # As in `run_chunked`, the operands must be typed as varying before the loop.
    edges, arrays = vary((edges, distribute(placement, arrays, dims_of(places))), axes)
    ids = [at is At.EDGE and is_integer(x) for at, x in zip(places, arrays, strict=True)]

    def trace_for(size: int) -> tuple[Traced, list[jax.Array]]:
        rows = vary([jnp.zeros((size, *x.shape[1:]), x.dtype) for x in arrays], axes)
        return trace(lambda *rows: vary(function(size, *rows), axes), rows, size, ids)

    first_size = _first_size(placement, edges.count, edges.chunk_size)
    with on_mesh(placement):
        first = trace_for(first_size)
    placement = _with_mesh_of(placement, first[1])

    def traced_for(size: int) -> tuple[Traced, list[jax.Array]]:
        return first if size == first_size else trace_for(size)

    def run(size: int) -> PyTree:
        traced, parameters = traced_for(size)
        if size < count or edges.axes:
            traced = traced.with_keys_apart(len(arrays))
        # JAX keeps the pass beyond this call, so it must not close over the caller's function.
        reduction, targets = function.reduction, function.targets(traced.results)
        spec = Pass(
            lambda real, *rows: _to_wide(reduction, targets, _evaluate(placement, traced, rows)),
            [*places, *[At.SHARED] * len(parameters)],
            targets,
            size,
            placement,
            own_stand_ins=size < count and any(draw.from_ids for draw in traced.draws),
        )
        operands = arrays + gather(placement, [jnp.asarray(p) for p in parameters])
        if reduction == "attention":
            reduced = learned.attend(spec, edges, operands)
        else:
            reduced = learned.reduce(spec, edges, operands, reduction, ties)
        return function.to_result(traced.results, reduced)

    def draws_for(size: int) -> Sequence[Draw]:
        return traced_for(size)[0].draws

    sizes = {"default": first_size}
    if not edges.chunk_size:
        sizes = default_sizes(count, first[0].width, budgets=LEARNED_CHUNKS)
    with on_mesh(placement):
        return on_platform(checked_sizes(sizes, count, placement, axes, draws_for, first_size), run)


def _run_reference(
    function: CheckedFunction,
    ties: str,
    placement: Placement,
    edges: Edges,
    places: Sequence[At],
    arrays: list[jax.Array],
) -> PyTree:
    edges, arrays = gather(placement, (edges, arrays))
    types = reference.call(functools.partial(function, edges.count), edges, places, arrays)
    placement, targets = _with_mesh_of(placement, types), function.targets(types)
    results = _to_wide(function.reduction, targets, gather(placement, jax.tree.leaves(types)))
    if function.reduction == "attention":
        reduced = reference.attend(edges, results[0], results[1:])
    else:
        reduced = [
            x if at is At.EDGE else reference.reduce(function.reduction, ties, edges, x)
            for at, x in zip(targets, results, strict=True)
        ]
        reduced = distribute(placement, reduced, dims_of(targets))
    return function.to_result(types, reduced)


def _with_mesh_of(placement: Placement, tree: PyTree) -> Placement:
    """If no operand gave a mesh, a parameter that the function closes over may still have one."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    return Placement(mesh) if placement.mesh.empty and mesh is not None else placement


def _evaluate(placement: Placement, traced: Traced, rows: Sequence[jax.Array]) -> list[jax.Array]:
    """Calls the traced function on whole arrays, and returns whole arrays.

    On Explicit axes its steps expect each parameter to be split as it was during tracing, so that
    split is restored first, unless it uses a mesh axis that the edges have taken.
    """

    def as_traced(array: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
        axes = {axis for entry in sharding.spec for axis in as_axes(entry)}
        free = axes and axes.isdisjoint(placement.split_axes(EDGES))
        return jax.sharding.reshard(array, sharding) if free else array

    return gather(placement, traced(*map(as_traced, rows, traced.shardings)))


def _to_wide(
    reduction: str, targets: Sequence[At], results: Sequence[jax.Array]
) -> list[jax.Array]:
    """Casts each result that will be reduced at the nodes to the dtype in which that is done."""
    divides = reduction in ("mean", "attention")
    return [
        x if at is At.EDGE else widen(x.astype(result_dtype([x.dtype], divides)))
        for at, x in zip(targets, results, strict=True)
    ]


def _rows(nodes: Mapping[str, AnyArray]) -> int | None:
    """The number of rows that all of `nodes` have, or None if there are no arrays."""
    rows = {name: as_node_count(f"len({name})", x.shape[0]) for name, x in nodes.items()}
    if len(set(rows.values())) > 1:
        found = ", ".join(f"{name} has {n}" for name, n in rows.items())
        raise ValueError(
            f"The arrays must each have a row for every node, but {found}. "
            "Let message_fn close over an array that is not per node."
        )
    return next(iter(rows.values()), None)


def _out_size(given: int | None, rows: int | None) -> int:
    if given is None and rows is None:
        raise TypeError(
            "out_size, the number of receiving nodes, is required without receiver_nodes."
        )
    size = as_node_count("out_size", rows if given is None else given)
    if rows is not None and size != rows:
        raise ValueError(f"out_size is {size}, but receiver_nodes has {rows} rows. Leave it out.")
    return size
