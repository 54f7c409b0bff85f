"""Traces the caller's function for a chunk, and hands it to a reducer or to the reference."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._core.checks import (
    ArrayLike,
    in_range,
    is_floating,
    is_integer,
)
from jaxce._core.draws import Draw
from jaxce._core.keys import holds_keys, keys_as_integers, restore_keys
from jaxce._core.platforms import on_platform
from jaxce._core.rows import keep_rows
from jaxce._graph import reference
from jaxce._graph.checks import (
    result_dtype,
)
from jaxce._graph.chunk_sizes import LEARNED_CHUNKS, default_sizes
from jaxce._graph.dispatch import GraphCall, Named
from jaxce._graph.edges import At, Chunk, Edges
from jaxce._graph.learned import reducers
from jaxce._graph.learned.batch import Batch
from jaxce._graph.learned.edge_pass import Pass, widen
from jaxce._graph.learned.linen_state import may_use_linen, repeatable
from jaxce._graph.learned.message_function import CheckedFunction, MessageFunction, PyTree
from jaxce._graph.learned.randomness import checked_sizes
from jaxce._graph.learned.shards import Site, dims_of
from jaxce._graph.learned.tracing import Traced, trace
from jaxce._sharding.graph_rules import BATCH, EDGES, NODES, over_rows, sharing_nodes
from jaxce._sharding.launch import distribute, gather, on_mesh
from jaxce._sharding.merge import Rule, as_axes
from jaxce._sharding.placement import Placement
from jaxce._sharding.varying import vary, varying

_PLACES = {"edges": At.EDGE, "sender_nodes": At.SENDER, "receiver_nodes": At.RECEIVER}
_PROBE = 1024
"""The edges for which the function is first traced, to find how wide its rows get."""


@dataclasses.dataclass(frozen=True, eq=False)
class LearnedEngine:
    """An op on the messages that the caller's function returns.

    Attributes:
      message_fn: The function.
      structure: The pytree structure of its three arguments.
      reduction: A reduce op, or "attention".
      ties: The tie rule of min and max.
      with_edges: Whether the function returns new edges after the messages.
    """

    message_fn: MessageFunction
    structure: jax.tree_util.PyTreeDef
    reduction: str
    ties: str = "split"
    with_edges: bool = False
    node_arguments: ClassVar[tuple[str, str]] = ("sender_nodes", "receiver_nodes")
    reduces: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not callable(self.message_fn):
            raise TypeError(
                "message_fn must be a function of (edges, sender_nodes, receiver_nodes), "
                f"got {type(self.message_fn).__name__}. It is the first argument."
            )

    def rule(self, nodes: Named, edges: Named, indices: Named, batched: bool) -> Rule:
        # The edges come first among the leaves. The integers of keys have one more axis than they.
        leaves = zip({**edges, **nodes}.items(), holds_keys(self.structure), strict=True)
        names = [name for (name, x), key in leaves if x.ndim >= 3 and (key or is_floating(x))]
        return over_rows(nodes, edges, indices, names if batched else None)

    def default_out_size(self, num_senders: int | None) -> int:
        raise TypeError(
            "out_size, the number of receiving nodes, is required without receiver_nodes."
        )

    def run(self, call: GraphCall) -> PyTree:
        placement, places, batch = call.placement, call.places, Batch.of(call)
        function = CheckedFunction(
            repeatable(self.message_fn), self.structure, self.reduction, self.with_edges
        )
        sizes = (call.num_senders, call.num_receivers, call.chunk_size)
        run = _run_reference if call.reference else _run
        operands = [call.senders, call.receivers], list(call.arrays.values())
        count = call.receivers.shape[0]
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
            return Edges(senders, receivers, *sizes, sharing_nodes(placement)), arrays

        if may_use_linen(self.message_fn):
            # Linen keeps the parameters and whatever `setup` computes in a layer's first call. That
            # call must therefore be in the caller's own trace. Under jit it is dead code.
            size = count if call.reference else _first_size(placement, count, call.chunk_size)
            size = 1 if empty else size
            blocks = 1 if call.reference else placement.shards(NODES)
            first_rows = functools.partial(_real_rows, placement, places, size, blocks)
            rows = jax.jit(lambda *x: first_rows(*read(*x)))(*operands)
            function(size, *rows)

        # What the function closes over may have changed since the last call, so it is traced anew.
        @jax.jit
        def op(index: list[jax.Array], arrays: list[jax.Array]) -> PyTree:
            edges, arrays = read(index, arrays)
            result = run(function, self.ties, placement, batch, edges, places, arrays)
            if empty and self.with_edges:
                whole = distribute(placement, result[1], Site(At.RECEIVER, batch.named).dims)
                result = result[0], jax.tree.map(lambda x: x[:0], whole)
            return restore_keys(result)

        return op(*operands)


def flatten_rows(
    edges: PyTree, sender_nodes: PyTree, receiver_nodes: PyTree
) -> tuple[dict[str, tuple[At, ArrayLike]], jax.tree_util.PyTreeDef]:
    """The arrays of the three pytrees as `dispatch` takes them, and their structure."""
    trees = keys_as_integers((edges, sender_nodes, receiver_nodes))
    operands = {
        argument + jax.tree_util.keystr(path): (at, leaf)
        for (argument, at), tree in zip(_PLACES.items(), trees, strict=True)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    return operands, jax.tree.structure(trees)


def _first_size(placement: Placement, count: int, chunk_size: int | None) -> int:
    """The edges that the function is first given, of `count` in all."""
    return min(count // placement.shards(EDGES), chunk_size or _PROBE)


def _real_rows(
    placement: Placement,
    places: Sequence[At],
    size: int,
    blocks: int,
    edges: Edges,
    arrays: list[jax.Array],
) -> list[jax.Array]:
    """The first real edge's rows, `size` times over, or zeros if there is none."""
    edges, arrays = gather(placement, (edges, lax.stop_gradient(arrays)))
    with on_mesh(placement):
        edges = edges.joined(blocks)
        first = Chunk(edges, jnp.argmax(in_range(edges.receivers, edges.num_receivers)), 1)
        rows = [keep_rows(first.real, x) for x in map(first.read, places, arrays)]
        return [jnp.broadcast_to(x, (size, *x.shape[1:])) for x in rows]


def _run(
    function: CheckedFunction,
    ties: str,
    placement: Placement,
    batch: Batch,
    edges: Edges,
    places: Sequence[At],
    arrays: list[jax.Array],
) -> PyTree:
    count, axes = edges.count // placement.shards(EDGES), varying(edges, arrays)
    first_size = _first_size(placement, edges.count, edges.chunk_size)
    with on_mesh(placement):
        batch.check(function, first_size, arrays)
    sources = list(map(Site, places, batch.flags))
    # As in `run_chunked`, the operands must be typed as varying before the loop.
    edges, arrays = vary((edges, distribute(placement, arrays, dims_of(sources))), axes)
    ids = [at is At.EDGE and is_integer(x) for at, x in zip(places, arrays, strict=True)]

    def on_chunk(size: int, *rows: jax.Array) -> tuple[PyTree, PyTree]:
        first, second = vary(function(size, *rows), axes)
        return batch.spread(first) if function.reduction == "attention" else first, second

    def trace_for(size: int) -> tuple[Traced, list[jax.Array]]:
        rows = vary(batch.rows(arrays, size, batch.share), axes)
        return trace(functools.partial(on_chunk, size), rows, size, ids)

    with on_mesh(placement):
        first = trace_for(first_size)
    placement = _with_mesh_of(placement, first[1])

    def traced_for(size: int) -> tuple[Traced, list[jax.Array]]:
        return first if size == first_size else trace_for(size)

    def run(size: int) -> PyTree:
        traced, parameters = traced_for(size)
        if size < count or placement.axes(EDGES, BATCH):
            traced = traced.with_keys_apart(len(arrays))
        # JAX keeps the pass beyond this call, so it must not close over the caller's function.
        reduction, targets = function.reduction, function.targets(traced.results)
        spec = Pass(
            lambda real, *rows: _to_wide(reduction, targets, _evaluate(placement, traced, rows)),
            [*sources, *[Site(At.SHARED)] * len(parameters)],
            [Site(at, batch.named) for at in targets],
            size,
            placement,
            own_stand_ins=size < count and any(draw.from_ids for draw in traced.draws),
        )
        operands = arrays + gather(placement, [jnp.asarray(p) for p in parameters])
        if reduction == "attention":
            reduced = reducers.attend(spec, edges, operands)
        else:
            reduced = reducers.reduce(spec, edges, operands, reduction, ties)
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
    batch: Batch,
    edges: Edges,
    places: Sequence[At],
    arrays: list[jax.Array],
) -> PyTree:
    with on_mesh(placement):
        batch.check(function, edges.count, arrays)
    edges, arrays = gather(placement, (edges, arrays))
    types = reference.call(functools.partial(function, edges.count), edges, places, arrays)
    placement, targets = _with_mesh_of(placement, types), function.targets(types)
    results = _to_wide(function.reduction, targets, gather(placement, jax.tree.leaves(types)))
    if function.reduction == "attention":
        reduced, targets = reference.attend(edges, results[0], results[1:]), targets[1:]
    else:
        reduced = [
            x if at is At.EDGE else reference.reduce(function.reduction, ties, edges, x)
            for at, x in zip(targets, results, strict=True)
        ]
    reduced = distribute(placement, reduced, [Site(at, batch.named).dims for at in targets])
    return function.to_result(types, reduced)


def _with_mesh_of(placement: Placement, tree: PyTree) -> Placement:
    """If no operand gave a mesh, a parameter that the function closes over may still have one."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    return Placement(mesh) if placement.mesh.empty and mesh is not None else placement


def _evaluate(placement: Placement, traced: Traced, rows: Sequence[jax.Array]) -> list[jax.Array]:
    """Calls the traced function on whole arrays, and returns whole arrays.

    On Explicit axes its steps expect each parameter to be split as it was during tracing, so that
    split is restored first, unless it uses a mesh axis that the edges or the batch have taken.
    """

    def as_traced(array: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
        axes = {axis for entry in sharding.spec for axis in as_axes(entry)}
        free = axes and axes.isdisjoint(placement.split_axes(EDGES, BATCH))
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
