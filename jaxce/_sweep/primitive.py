"""The primitive. Its JVP, its transpose and its `vmap` are sweeps again.

Each rule only wraps the sweep's function in that transformation, and says where the new operands
and results lie. The function is first traced when the program is lowered, inside the `shard_map`
and the loop. So JAX differentiates neither of those, and no derivative saves a chunk's values.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxce._core.arrays import accumulator_dtype, is_inexact, keep_rows, widen
from jaxce._mesh.collectives import psum, vary, varying
from jaxce._mesh.placement import Placement
from jaxce._mesh.rules import as_axes
from jaxce._sweep.launch import launch
from jaxce._sweep.sweep import (
    OWN,
    SETTINGS,
    SHARED,
    Chunk,
    Place,
    Rows,
    Sweep,
    Wanted,
)

sweep_p = core.Primitive("sweep")
sweep_p.multiple_results = True


def run_sweep(
    function: Callable[[Chunk, Rows], Rows],
    operands: Sequence[tuple[Place, jax.Array]],
    results: Sequence[tuple[Place, jax.ShapeDtypeStruct]],
    placement: Placement,
    *,
    reference: bool = False,
    **fields: Any,
) -> Rows:
    """Applies `function` to each chunk's rows of the `operands`, and adds up its `results`.

    The `fields` are those of `Sweep`. The `reference` takes all the items at once, gathered, in
    ordinary JAX.
    """
    placement, origins = placement.with_typed_axes(), tuple(place for place, _ in operands)
    arrays = [jnp.asarray(x) for _, x in operands]
    # Along the caller's manual axes that no dimension names, each device has a problem of its own.
    unnamed = varying(arrays) - set(placement.manual_axes(*dict(placement.manual)))
    own = unnamed.union(placement.manual_axes(*origins[0].dims))
    with placement.context():
        arrays = [
            x if place.as_typed else vary(x, own if place.at == OWN else unnamed)
            for place, x in zip(origins, arrays, strict=True)
        ]
        arrays[0] = placement.pin(arrays[0], origins[0].dims)
        types = result_types(placement, results, unnamed)
        targets = tuple(place for place, _ in results)
        sweep = Sweep(function, origins, targets, types, placement, **fields)
        if reference:
            return launch(sweep, None, *arrays)
        return sweep_p.bind(*arrays, sweep=sweep)


def result_types(
    placement: Placement,
    results: Sequence[tuple[Place, jax.ShapeDtypeStruct]],
    unnamed: frozenset[str],
) -> tuple[jax.core.ShapedArray, ...]:
    """The types of arrays at these places, which also vary over the `unnamed` manual axes."""

    def zeros(place: Place, t: jax.ShapeDtypeStruct) -> jax.Array:
        placed = placement.distribute(jnp.zeros(t.shape, t.dtype), place.dims)
        return vary(placed, unnamed.union(placement.manual_axes(*place.dims)))

    with placement.context():
        return tuple(jax.make_jaxpr(lambda: [zeros(*result) for result in results])().out_avals)


def _jvp(primals: Rows, tangents: list, *, sweep: Sweep) -> tuple[Rows, list]:
    moving = tuple(i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero))
    moves = [tangents[i] for i in moving]
    found: list = [ad.Zero(t.to_tangent_aval()) for t in sweep.types]
    if sweep.extreme or not moving:
        return sweep_p.bind(*primals, sweep=sweep), found
    if sweep.linear:
        moved = sweep_p.bind(*_replaced(primals, moving, moves), sweep=sweep)
        return sweep_p.bind(*primals, sweep=sweep), moved

    others = [j for j, t in enumerate(sweep.types) if is_inexact(t) and not sweep.targets[j].saved]
    sweep = sweep.for_gradient(sweep, moving) if sweep.for_gradient else sweep
    # The examples of a `vmap` can each have a gradient only if each has the operand.
    if sweep.at_once and all(all(sweep.origins[i].dims[: sweep.vmaps]) for i in moving):
        results, found[others.pop(0)] = _with_gradient(sweep, primals, moving, moves)
    elif sweep.foreign and sweep.foreign.has_custom_vjp:
        results = sweep_p.bind(*primals, sweep=_by_forward_rules(sweep, Wanted((), moving)))
    else:
        results = sweep_p.bind(*primals, sweep=sweep)
    if others:
        sweep, saved = _given_saved(sweep, results)
        tangent = _tangent(sweep, Wanted(tuple(others), moving))
        found = _replaced(found, others, sweep_p.bind(*primals, *saved, *moves, sweep=tangent))
    return results[: len(found)], found


def _by_forward_rules(sweep: Sweep, wanted: Wanted) -> Sweep:
    """The sweep with the forward rule of each `custom_vjp`, which unlike that has a JVP."""
    return sweep.derived(function=lambda chunk, rows: _linearized(sweep, wanted, chunk, rows)[2])


def _given_saved(sweep: Sweep, results: Rows) -> tuple[Sweep, Rows]:
    """The sweep that takes its saved results as further operands, and those results."""
    count, saved = len(sweep.origins), [j for j, place in enumerate(sweep.targets) if place.saved]

    def function(chunk: Chunk, rows: Rows) -> Rows:
        return sweep.function(dataclasses.replace(chunk, saved=tuple(rows[count:])), rows[:count])

    origins = (*sweep.origins, *(sweep.targets[j] for j in saved))
    given = dataclasses.replace(sweep, function=function, origins=origins) if saved else sweep
    return given, [lax.stop_gradient(results[j]) for j in saved]


def _tangent(sweep: Sweep, wanted: Wanted) -> Sweep:
    """The sweep from the operands and some tangents of them to some tangents of the results."""
    count = len(sweep.origins)

    def function(chunk: Chunk, rows: Rows) -> Rows:
        chunk = dataclasses.replace(chunk, tuned=False, wanted=wanted)
        call, moving = _of_wanted(sweep, chunk, rows[:count])
        moves = [t.astype(x.dtype) for t, x in zip(rows[count:], moving, strict=True)]
        return jax.jvp(call, (moving,), (moves,), has_aux=True)[1]

    places = (dataclasses.replace(sweep.origins[i], dtype=None) for i in wanted.operands)
    return sweep.derived(
        function=function,
        origins=(*sweep.origins, *places),
        targets=tuple(sweep.targets[j] for j in wanted.results),
        types=tuple(sweep.types[j] for j in wanted.results),
        tangent_of=(sweep, wanted),
    )


def _transpose(cotangents: list, *operands: Any, sweep: Sweep) -> list[jax.Array | None]:
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    given = [j for j, c in enumerate(cotangents) if not isinstance(c, ad.Zero)]
    if not given:
        return [None] * len(operands)
    if sweep.tangent_of and linear[0] >= (count := len(sweep.tangent_of[0].origins)):
        # The transpose of a function's JVP is its VJP, which may be a `custom_vjp`.
        sweep, moved = sweep.tangent_of
        results, moving = [moved.results[j] for j in given], [i - count for i in linear]
        wanted = Wanted(tuple(results), tuple(moved.operands[i] for i in moving))
        primals = list(operands[:count])
    else:
        wanted = Wanted(tuple(given), tuple(linear))
        primals = _replaced(
            operands, linear, [ad.zeros_like_aval(operands[i].aval) for i in linear]
        )
    pullback = _pullback(sweep, wanted, [operands[i].aval for i in linear])
    gradients = sweep_p.bind(*primals, *(cotangents[j] for j in given), sweep=pullback)
    return _replaced([None] * len(operands), linear, gradients)


def _pullback(sweep: Sweep, wanted: Wanted, types: Sequence[Any]) -> Sweep:
    """The sweep from the operands and some cotangents of the results to gradients of `types`."""
    count = len(sweep.origins)
    pulled = (sweep.targets[j] for j in wanted.results)
    places = (dataclasses.replace(place, dtype=None, stand_in=False) for place in pulled)
    return sweep.derived(
        function=lambda chunk, rows: _vjp(sweep, wanted, chunk, rows[:count], rows[count:])[1],
        origins=(*sweep.origins, *places),
        targets=tuple(map(_for_gradient, (sweep.origins[i] for i in wanted.operands), types)),
        types=tuple(t.update(weak_type=False) for t in types),
        whole=set(wanted.results) <= set(sweep.whole_pullback),
    )


def _with_gradient(
    sweep: Sweep, primals: Rows, moving: tuple[int, ...], moves: Rows
) -> tuple[Rows, jax.Array]:
    """The results, and the first one's tangent, from one pass that also forms its gradient.

    The tangent is that gradient times the operands' tangents, and so its transpose only scales it.
    """
    count, is_sum = len(sweep.targets), sweep.targets[0].at == SHARED
    places, types = [sweep.origins[i] for i in moving], [jax.typeof(t) for t in moves]

    def function(chunk: Chunk, rows: Rows) -> Rows:
        results, gradients = _vjp(sweep, Wanted((0,), moving), chunk, rows, None)
        return [*results, *gradients]

    def unscaled(place: Place, t: Any) -> Any:
        # Until it is scaled a gradient stays wide, but for the large one to the rows of a sum.
        narrow = (is_sum or place.narrow_chunks) and place.at == OWN and t.dtype == jnp.bfloat16
        return t.update(dtype=t.dtype if narrow else accumulator_dtype(t.dtype), weak_type=False)

    both = sweep.derived(
        function=function,
        targets=(*sweep.targets, *map(_for_gradient, places, types)),
        types=(*sweep.types, *map(unscaled, places, types)),
    )
    results = sweep_p.bind(*primals, sweep=both)
    value, terms = results[0], []
    rank = sweep.vmaps if is_sum else primals[0].ndim
    for place, gradient, move in zip(places, results[count:], moves, strict=True):
        # The tangent of an item that is not real may hold NaN, and so may its cotangent.
        move = keep_rows(primals[0], move) if place.at == OWN else move
        term = (widen(gradient) * widen(move)).sum(range(rank, move.ndim)).astype(value.dtype)
        term = psum(term, tuple(sorted(varying(term) - varying(value))))
        terms.append(vary(term, varying(value)))
    tangent = lax.expand_dims(sum(terms[1:], terms[0]), range(rank, value.ndim))
    return results[:count], tangent


def _vjp(
    sweep: Sweep, wanted: Wanted, chunk: Chunk, rows: Rows, cotangents: Rows | None
) -> tuple[Rows, Rows]:
    """A chunk's results, and its gradients for these `cotangents`, or else for ones."""
    chosen, pull, results = _linearized(sweep, wanted, chunk, rows)
    if cotangents is None:
        ones = jnp.ones(chosen[0].shape, chosen[0].dtype)
        cotangents = [ones if sweep.targets[0].at == SHARED else keep_rows(chunk.real, ones)]
    pairs = zip(cotangents, chosen, strict=True)
    return results, pull([vary(c.astype(x.dtype), varying(x)) for c, x in pairs])[0]


def _linearized(sweep: Sweep, wanted: Wanted, chunk: Chunk, rows: Rows) -> tuple[Rows, Any, Rows]:
    """A chunk's wanted results, their pullback, and all its results."""
    # Under `vmap`, a `custom_vjp` would form a shared matrix's gradient for each example.
    matrices = (sweep.origins[i] for i in wanted.operands if sweep.origins[i].dtype)
    is_shared = any(x.at == SHARED and None in x.dims[: sweep.vmaps] for x in matrices)
    tuned = chunk.tuned and chunk.wanted is None and not is_shared
    call, moving = _of_wanted(sweep, dataclasses.replace(chunk, tuned=tuned, wanted=wanted), rows)
    return jax.vjp(call, moving, has_aux=True)


def _of_wanted(sweep: Sweep, chunk: Chunk, rows: Rows) -> tuple[Callable[[Rows], Any], Rows]:
    """The wanted results, beside all, as a function of the wanted rows, and those rows.

    They are widened, so that their gradients are not rounded in each chunk. The compiler removes
    the round trip if the function narrows them again.
    """
    assert chunk.wanted is not None
    results, operands = chunk.wanted

    def call(moving: Rows) -> tuple[Rows, Rows]:
        every = sweep.function(chunk, _replaced(rows, operands, moving))
        return [vary(every[j], varying(chunk.real)) for j in results], every

    return call, [widen(rows[i]) for i in operands]


def _for_gradient(source: Place, operand: Any) -> Place:
    """Where an operand's gradient goes. It travels in bfloat16 only if the operand is that."""
    dtype = operand.dtype if operand.dtype == jnp.bfloat16 else None
    return dataclasses.replace(source, dtype=dtype, saved=False)


def _batch(axis: Any, operands: Rows, dims: Sequence[int | None], *, sweep: Sweep) -> tuple:
    """Gives every array a leading axis of examples, of length 1 if they all share the array."""
    # The caller's function may make a collective over the examples. JAX lists that as an effect.
    effects = sweep.foreign.effects if sweep.foreign else ()
    names_axis = any(getattr(effect, "name", None) == axis.name for effect in effects)
    if all(dim is None for dim in dims) and not names_axis:
        return sweep_p.bind(*operands, sweep=sweep), [None] * len(sweep.targets)
    mesh, axes = sweep.placement.mesh, as_axes(axis.explicit_mesh_axis or axis.spmd_name)
    axes = tuple(a for a in axes if a in mesh.axis_names and a not in mesh.manual_axes)
    # Examples with items of their own need rows of their own. And outside our `shard_map`, the
    # gradient of an operand that devices share would be summed over them in every chunk.
    own_items = any(dim is not None for dim in dims[: max(len(sweep.nodes), 1)])
    everything = sweep.foreign and (axes or all(dim is None for dim in dims))
    mapped = [
        bool(dim is not None or everything or (own_items and place.at != SHARED))
        for place, dim in zip(sweep.origins, dims, strict=True)
    ]
    arrays = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) if is_mapped else x[None]
        for x, dim, is_mapped in zip(operands, dims, mapped, strict=True)
    ]

    def of_examples(t: Any) -> Any:
        if axis.explicit_mesh_axis and t.sharding.mesh.empty:  # As a gradient to a host array is.
            t = t.update(sharding=t.sharding.update(mesh=mesh.abstract_mesh))
        return core.unmapped_aval(axis.size, 0, t, axis.explicit_mesh_axis)

    batched = sweep.over_examples(axes, mapped, axis.name)
    batched = dataclasses.replace(batched, types=tuple(map(of_examples, sweep.types)))
    return sweep_p.bind(*arrays, sweep=batched), [0] * len(sweep.targets)


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], core.JaxprEqn | None]:
    """Leaves out the results that nothing reads. The step is the last argument in every JAX."""
    step = rest[-1]
    sweep: Sweep = step.params["sweep"]
    if not any(used) and not step.effects:
        return [False] * len(step.invars), None
    # The function takes all that was saved or none of it, and a choice of ids must be kept.
    saved = [j for j, place in enumerate(sweep.targets) if place.saved]
    keeps_saved = any(used[j] or not is_inexact(sweep.types[j]) for j in saved)
    kept = [j for j, is_used in enumerate(used) if is_used or (keeps_saved and j in saved)]
    if 0 < len(kept) < len(used) and not sweep.extreme:
        smaller = sweep.only(kept)
        if sweep.tangent_of:
            primal, (results, operands) = sweep.tangent_of
            smaller = _tangent(primal, Wanted(tuple(results[j] for j in kept), operands))
        step = step.replace(params={"sweep": smaller}, outvars=[step.outvars[j] for j in kept])
    return [True] * len(step.invars), step


def _replaced(items: Sequence[Any], positions: Sequence[int], others: Sequence[Any]) -> list:
    new = dict(zip(positions, others, strict=True))
    return [new.get(i, item) for i, item in enumerate(items)]


def _lower(platform: str, context: Any, *operands: Any, sweep: Sweep) -> Any:
    rule = mlir.lower_fun(functools.partial(launch, sweep, platform), multiple_results=True)
    with contextlib.ExitStack() as stack:
        for setting, value in zip(SETTINGS, sweep.settings, strict=True):
            stack.enter_context(setting(value))
        return rule(context, *operands)


def _run_eagerly(*operands: jax.Array, sweep: Sweep) -> Rows:
    with jax.disable_jit(False), sweep.placement.context():
        return jax.jit(functools.partial(sweep_p.bind, sweep=sweep))(*operands)


sweep_p.def_impl(_run_eagerly)
sweep_p.def_effectful_abstract_eval(
    lambda *_, sweep: (list(sweep.types), sweep.foreign.effects if sweep.foreign else frozenset())
)
for _name in ("cpu", "tpu", None):
    mlir.register_lowering(sweep_p, functools.partial(_lower, _name or "gpu"), platform=_name)
ad.primitive_jvps[sweep_p] = _jvp
ad.primitive_transposes[sweep_p] = _transpose
batching.fancy_primitive_batchers[sweep_p] = _batch
pe.dce_rules[sweep_p] = _drop_unused
