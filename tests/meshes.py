"""Calls an op in each of the places where its arrays can live."""

import math

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

MODES = ("no mesh", "explicit", "auto", "manual", "nested")


def make_mesh(shape=(2, 4), kind=AxisType.Explicit, names=("data", "model")):
    devices = np.array(jax.devices("cpu")[: math.prod(shape)]).reshape(shape)
    return Mesh(devices, names, axis_types=(kind,) * len(shape))


def put(mesh, tree, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def only(axis, specs):
    """`specs` without any mesh axis but `axis`."""
    return jax.tree.map(lambda spec: jax.P(*(e if e == axis else None for e in spec)), specs)


def run(mode, op, args, in_specs, out_specs, names, *, transform=jax.jit, shape=(2, 4)):
    """Returns `transform(op)(*args)` on a ("data", "model") mesh, as NumPy arrays.

    `op` gets the axis `names` as keywords in the modes that need them. "manual" calls it inside a
    `shard_map` over both axes, and "nested" inside one over "data" alone, with "model" Auto.
    """
    if mode == "no mesh":
        return jax.device_get(transform(op)(*args))
    mesh = make_mesh(shape, AxisType.Explicit if mode == "explicit" else AxisType.Auto)

    def placed(*args):
        return op(*args) if mode == "explicit" else op(*args, **names)

    if mode == "manual":
        placed = jax.shard_map(placed, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    elif mode == "nested":
        placed = jax.shard_map(
            placed,
            mesh=mesh,
            in_specs=only("data", in_specs),
            out_specs=only("data", out_specs),
            axis_names={"data"},
        )
    with jax.set_mesh(mesh):
        return jax.device_get(transform(placed)(*put(mesh, args, in_specs)))
