"""What a sweep lowers to: a `shard_map` in which each device runs the loop over its own items."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.arrays import keep_rows, widen
from jaxce._mesh.collectives import psum, vary, varying
from jaxce._mesh.placement import DEVICES
from jaxce._mesh.rules import Axes, as_axes
from jaxce._sweep import extremes
from jaxce._sweep.loop import Loop
from jaxce._sweep.segments import over_bundles
from jaxce._sweep.sweep import OWN, SHARED, Foreign, Place, Rows, Sweep, for_each_example


def launch(sweep: Sweep, platform: str | None, *arrays: jax.Array) -> Rows:
    """Runs a sweep for a `platform`. For None it is one chunk, on every device, in ordinary JAX."""
    placement, specs = sweep.placement, [t.sharding.spec for t in sweep.types]
    if platform is None:
        sweep = dataclasses.replace(sweep, placement=dataclasses.replace(placement, split=()))
    run = functools.partial(_on_mesh, sweep, platform)
    with placement.context(always=platform is not None):
        if sweep.foreign and sweep.foreign.on_auto_axes and (axes := placement.mesh.explicit_axes):
            return jax.sharding.auto_axes(run, axes=axes, out_sharding=specs)(*arrays)
        return list(map(placement.reshard, run(*arrays), specs))


def _on_mesh(sweep: Sweep, platform: str | None, *arrays: jax.Array) -> Rows:
    def for_the_way(place: Place, x: jax.Array) -> jax.Array:
        if platform is None:  # JAX would add up the gradient of a gather in the array's own dtype.
            return widen(x) if isinstance(place.at, int) else x
        return x.astype(place.dtype) if place.dtype else x

    def on_device(arrays: Rows) -> Rows:
        return _leave(sweep, platform, arrays, _totals(sweep, platform, _enter(sweep, arrays)))

    sweep = dataclasses.replace(sweep, placement=sweep.placement.in_context())
    operands = list(map(for_the_way, sweep.origins, arrays))
    if sweep.foreign:
        return _over_stacked_shards(sweep, sweep.foreign, platform, operands)
    launched = sweep.placement.shard_map(on_device, (_dims(sweep.origins),), _dims(sweep.targets))
    return launched(operands)


def _over_stacked_shards(
    sweep: Sweep, foreign: Foreign, platform: str | None, arrays: Rows
) -> Rows:
    """Runs a function of the caller's, whose steps are typed for the mesh outside a `shard_map`.

    Each array becomes a stack of its shards, one on each device, and those are the loop's examples.
    """
    placement, origins, targets = sweep.placement, _dims(sweep.origins), _dims(sweep.targets)
    # An array's type names only the Explicit axes, and so takes them for the major ones.
    explicit = placement.mesh.explicit_axes
    axes = tuple(sorted(placement.split_axes(*foreign.shards), key=lambda a: a not in explicit))
    neighbours = placement.split_axes(foreign.group[0])
    axes = (*(axis for axis in axes if axis not in neighbours), *neighbours)
    stacks = sweep.over_examples(axes, [True] * len(arrays))
    stacked_dims = {dim for dim, over in placement.split if set(over) <= set(axes)}
    if foreign.on_auto_axes:  # The compiler splits every other dimension.
        split = tuple((dim, over) for dim, over in placement.split if dim in stacked_dims)
        placement = dataclasses.replace(placement, split=split)
    outer = dataclasses.replace(sweep, placement=placement)
    if not placement.launched:
        arrays = placement.distribute(arrays, P())
        totals = _leave(outer, platform, arrays, _totals(sweep, platform, _enter(outer, arrays)))
        return placement.distribute(totals, targets)

    def stacked(place: Place) -> P:
        dims = list(place.dims)
        if place.at == OWN and sweep.chunk_size:  # The axes of the items have become one.
            dims[sweep.vmaps : len(origins[0])] = [None]
        return P(DEVICES, *(None if stacked_dims & set(as_axes(dim)) else dim for dim in dims))

    def stack(arrays: Rows) -> Rows:
        return [x[None] for x in _enter(outer, arrays)]

    def unstack(arrays: Rows, totals: Rows) -> Rows:
        return _leave(outer, platform, arrays, [total[0] for total in totals])

    placement = placement.with_split(DEVICES, axes)
    shards = placement.shard_map(stack, (origins,), list(map(stacked, sweep.origins)))(arrays)
    places = extremes.places_of_totals(sweep) if sweep.extreme else sweep.targets
    unstacked = placement.shard_map(unstack, (origins, list(map(stacked, places))), targets)
    totals = _in_groups(stacks, foreign, platform, shards)
    return placement.distribute(unstacked(arrays, totals), targets)


def _in_groups(sweep: Sweep, foreign: Foreign, platform: str | None, shards: Rows) -> Rows:
    """The totals of each of the stacked shards, where one example of the loop is a group."""
    dim, size = foreign.group
    if size == 1:
        return _totals(sweep, platform, shards)

    def position(place: Place) -> int | None:
        has_own = dim in (*place.dims, *place.copies)
        return sweep.vmaps + (place.at != SHARED) if has_own else None

    def group(place: Place, x: jax.Array) -> jax.Array:
        x, axis = x.reshape(-1, size, *x.shape[1:]), position(place)
        return x[:, 0] if axis is None else jnp.moveaxis(x, 1, axis)

    def ungroup(place: Place, x: jax.Array) -> jax.Array:
        if (axis := position(place)) is None:  # The group's first device has all of it.
            x = keep_rows(jnp.arange(size)[None] == 0, x[:, None])
        return lax.collapse(x if axis is None else jnp.moveaxis(x, axis, 1), 0, 2)

    totals = _totals(sweep, platform, list(map(group, sweep.origins, shards)))
    return list(map(ungroup, sweep.targets, totals))


def _dims(places: Sequence[Place]) -> list[P]:
    return [place.dims for place in places]


def _enter(sweep: Sweep, arrays: Rows) -> Rows:
    """Readies a device's operands for the loop.

    Each is typed as varying here. Otherwise JAX would do so inside the function, and then sum the
    gradient over the devices in every chunk, and only on those that do not skip the chunk.
    """
    rank, items = arrays[0].ndim, math.prod(arrays[0].shape[sweep.vmaps :])

    def enter(place: Place, x: jax.Array) -> jax.Array:
        if place.at == OWN and sweep.chunk_size and rank != sweep.vmaps + 1:
            x = x.reshape(*x.shape[: sweep.vmaps], items, *x.shape[rank:])
        x = vary(x, sweep.axes(place))
        return for_each_example(place.move.there, sweep.vmaps)(x) if place.move else x

    return list(map(enter, sweep.origins, arrays))


def _totals(sweep: Sweep, platform: str | None, arrays: Rows) -> Rows:
    """One device's share of each result."""
    if sweep.extreme:
        return extremes.on_one_device(Loop(sweep, platform, arrays))
    separate = sweep.separate and platform
    parts = [sweep.only([j]) for j in range(len(sweep.targets))] if separate else [sweep]
    totals = []
    for part in parts:
        bundled = part.bundles and separate and isinstance(part.targets[0].at, int)
        part, rows = over_bundles(part, platform, arrays) if bundled else (part, arrays)
        totals += Loop(part, platform, rows).totals()
    return totals


def _leave(sweep: Sweep, platform: str | None, arrays: Rows, totals: Rows) -> Rows:
    """Adds up the devices' shares of each result, and gives it its shape and dtype."""

    def sharing(place: Place, total: jax.Array, result: jax.core.ShapedArray) -> Axes:
        own = result.manual_axis_type.varying.union(sweep.placement.split_axes(*place.dims))
        axes = {*sweep.axes(place), *sweep.placement.launched} & varying(total)
        return tuple(sorted(axes - own))

    def leave(place: Place, total: jax.Array, result: jax.core.ShapedArray) -> jax.Array:
        axes = sharing(place, total, result)
        if axes or place.move:
            # A narrow sum over devices can abort XLA's CPU back end.
            narrow = place.dtype and platform not in ("cpu", None)
            total = total.astype(place.dtype) if narrow else widen(total)
        if place.move:
            total = for_each_example(place.move.back, sweep.vmaps)(total)
        total = psum(total, axes).astype(result.dtype)
        if place.at == OWN and sweep.chunk_size:
            examples, rest = total.shape[: sweep.vmaps], total.shape[sweep.vmaps + 1 :]
            total = total.reshape((*examples, *arrays[0].shape[sweep.vmaps :], *rest))
        return vary(total, result.manual_axis_type.varying)

    if sweep.extreme:
        axes = list(map(sharing, sweep.targets, totals, sweep.types))
        return extremes.over_devices(sweep, platform, _enter(sweep, arrays[:1])[0], totals, axes)
    return list(map(leave, sweep.targets, totals, sweep.types))
