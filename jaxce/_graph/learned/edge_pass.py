"""A pass of the caller's function over the edges, whose derivative is another such pass.

Every reverse derivative, of any order, therefore saves only its operands and recomputes the rest a
chunk at a time.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jaxce._core.autodiff import flags_as_residuals, flags_from_residuals
from jaxce._core.checks import accumulator_dtype, in_range, is_floating
from jaxce._core.rows import keep_rows, with_stand_in
from jaxce._graph.edges import At, Chunk, Edges
from jaxce._graph.learned.shards import Site, dims_of, map_shards, merge_shards
from jaxce._graph.sweep import Apply, collect
from jaxce._sharding.graph_rules import BATCH, EDGES
from jaxce._sharding.placement import Placement
from jaxce._sharding.varying import psum, varying

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """A function of each edge's rows, and where they come from and go to.

    Attributes:
      function: Maps `real`, which is False on padding, and a chunk's rows of each source, to a
        result for each target. It must leave padding out of a result that goes to `At.SHARED`.
      sources: Which row of each operand an edge reads.
      targets: Where each result is added.
      size: The edges in a chunk.
      placement: Where the edges and the batch lie.
      own_stand_ins: Whether a chunk's padding takes the rows of an edge of that very chunk. Then
        no two chunks with real edges share a key, whichever row the function takes it from.
    """

    function: Callable[..., Sequence[jax.Array]]
    sources: Sequence[Site]
    targets: Sequence[Site]
    size: int
    placement: Placement
    own_stand_ins: bool = False


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def add_up(spec: Pass, edges: Edges, arrays: list[jax.Array]) -> list[jax.Array]:
    """Adds each result at its target.

    The sum covers every device's edges, and at a target without the batch every device's examples,
    except along the axes of the caller's own `shard_map`.
    """
    placement, places = spec.placement, [site.at for site in spec.targets]

    def on_shard(edges: Edges, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        apply, saw_an_edge = _with_stand_in(spec, edges, arrays)
        totals = collect(apply, places, "add", spec.size, edges, arrays)
        return [
            jnp.where(saw_an_edge, total, jnp.zeros_like(total)) if at is At.SHARED else total
            for at, total in zip(places, totals, strict=True)
        ]

    def over_devices(site: Site, total: jax.Array) -> jax.Array:
        split = placement.nontrivial(placement.split_axes(EDGES, BATCH))
        axes = tuple(axis for axis in split if axis not in site.split_axes(placement))
        # An edge array's gradient is narrow, and a narrow psum can abort XLA's CPU back end.
        return psum(widen(total), axes).astype(total.dtype) if axes else total

    def merge(totals: list[jax.Array]) -> list[jax.Array]:
        return list(map(over_devices, spec.targets, totals))

    stacked = map_shards(placement, on_shard, edges, spec.sources, arrays)
    return merge_shards(placement, merge, stacked, dims_of(spec.targets))


def without_derivative(
    spec: Pass,
    loop: Callable[[Apply, int, Edges, Sequence[jax.Array]], Result],
    edges: Edges,
    arrays: list[jax.Array],
) -> Result:
    """Runs another `loop` over the pass's function on each shard, and stacks its results."""

    def on_shard(edges: Edges, arrays: Sequence[jax.Array]) -> Result:
        return loop(_with_stand_in(spec, edges, arrays)[0], spec.size, edges, arrays)

    # The gradient is stopped, so this rule computes nothing. A caller's checkpoint policy cannot
    # see inside a custom_jvp, and would otherwise save values of every chunk.
    @jax.custom_jvp
    def run(edges: Edges, arrays: list[jax.Array]) -> Result:
        return map_shards(spec.placement, on_shard, edges, spec.sources, arrays)

    run.defjvp(lambda primals, tangents: jax.jvp(lambda: run(*primals), (), ()))
    return run(edges, lax.stop_gradient(arrays))


def widen(array: jax.Array) -> jax.Array:
    """`array` in the dtype in which it is added up."""
    return array.astype(accumulator_dtype(array.dtype)) if is_floating(array) else array


def _forward(spec: Pass, edges: Edges, arrays: list[CustomVJPPrimal]) -> tuple[list, tuple]:
    flags = flags_as_residuals(a.perturbed and _has_tangent(a.value) for a in arrays)
    operands = jax.tree.map(lambda primal: primal.value, (edges, arrays))
    return add_up(spec, *operands), (*operands, flags)


def _backward(spec: Pass, saved: tuple, cotangents: list) -> tuple[None, list[jax.Array | None]]:
    edges, arrays, flags = saved
    wanted = [i for i, flag in enumerate(flags_from_residuals(flags)) if flag]
    given = [
        j for j, g in enumerate(cotangents) if not isinstance(g, SymbolicZero) and _has_tangent(g)
    ]
    transposed = _transpose(spec, wanted, given)
    totals = add_up(transposed, edges, arrays + [cotangents[j] for j in given]) if given else []
    gradients = dict(zip(wanted, totals, strict=False))
    return None, [
        gradients[i].astype(a.dtype) if i in gradients else None for i, a in enumerate(arrays)
    ]


add_up.defvjp(_forward, _backward, symbolic_zeros=True)


def _transpose(spec: Pass, wanted: Sequence[int], given: Sequence[int]) -> Pass:
    """The pass from the operands and the `given` results' cotangents to the `wanted` gradients."""
    sources, targets = [spec.targets[j] for j in given], [spec.sources[i] for i in wanted]

    def function(real: jax.Array, *rows: jax.Array) -> list[jax.Array]:
        operands, cotangents = rows[: len(spec.sources)], rows[len(spec.sources) :]

        def results(moved: dict[int, jax.Array]) -> list[jax.Array]:
            every = spec.function(real, *(moved.get(i, x) for i, x in enumerate(operands)))
            return [every[j] for j in given]

        _, vjp = jax.vjp(results, {i: operands[i] for i in wanted})
        pairs = zip(sources, cotangents, strict=True)
        (gradients,) = vjp([g if at is At.SHARED else keep_rows(real, g) for (at, _), g in pairs])
        return [
            gradients[i] if at is At.EDGE else widen(gradients[i])
            for i, (at, _) in zip(wanted, targets, strict=True)
        ]

    return dataclasses.replace(
        spec, function=function, sources=[*spec.sources, *sources], targets=targets
    )


def _with_stand_in(
    spec: Pass, edges: Edges, arrays: Sequence[jax.Array]
) -> tuple[Apply, jax.Array]:
    """Returns the function that processes a chunk, and whether the device has any real edge.

    Each padded edge is given the rows of the first real edge, for the reason in `with_stand_in`. If
    there is no real edge the rows are zeros, and results at `At.SHARED` must be discarded.
    """
    real = jnp.asarray(in_range(edges.receivers, edges.num_receivers))
    found, first = real.any(), Chunk(edges, jnp.argmax(real), 1)
    places = [site.at for site in spec.sources]
    stand_in = {
        i: keep_rows(first.real, first.read(at, arrays[i]))
        for i, at in enumerate(places)
        if at is not At.SHARED
    }
    # If the function uses a weight inside its own scan or checkpoint, the weight's gradient is
    # summed over devices inside the function. NaN from a device with no real edge would then reach
    # all the others, so such a device borrows another's real edge.
    weights = [
        arrays[i] for i, at in enumerate(places) if at is At.SHARED and _has_tangent(arrays[i])
    ]
    if axes := tuple(sorted({axis for w in weights for axis in varying(edges) - varying(w)})):
        device = jnp.argmax(lax.all_gather(found, axes))
        stand_in = {i: lax.all_gather(row, axes)[device] for i, row in stand_in.items()}
        found = psum(found.astype(jnp.int32), axes) > 0

    def apply(chunk: Chunk, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        fill = with_stand_in if spec.own_stand_ins else keep_rows
        rows = [
            fill(chunk.real, x, stand_in[i]) if i in stand_in else x
            for i, x in enumerate(map(chunk.read, places, arrays))
        ]
        results = spec.function(chunk.real, *rows)
        if At.SENDER not in places:
            return results
        # A bad sender reads NaN, but not from integers, and the function could drop a NaN.
        pairs = zip(spec.targets, results, strict=True)
        return [x if at is At.SHARED else chunk.spoil_bad_senders(x) for (at, _), x in pairs]

    return apply, found


def _has_tangent(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)
