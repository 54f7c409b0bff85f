"""Runs per-shard code where a `Placement` says. The only caller of `shard_map`.

Operands and results are pytrees of arrays, in which None stands for one that is absent. Their
`dims` are pytree prefixes with a `Dims` at each leaf.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from jaxce._core.autodiff import flags_as_residuals, flags_from_residuals
from jaxce._sharding.merge import Dims, Splits, as_axes, to_spec
from jaxce._sharding.placement import Placement
from jaxce._sharding.varying import sum_to, varying

DEVICES = "devices"
"""A dimension with one entry for each device.

It carries each device's own values from the forward pass to the backward pass.
"""


def launch(placement: Placement, function: Callable[..., Any], in_dims: Any, out_dims: Any) -> Any:
    """Returns `function` of local shards as a function of the arrays that the caller holds."""
    axes = placement.split_axes(*dict(placement.split))
    splits = _shard_splits(placement)

    def launched(*operands: Any) -> Any:
        operands = _reshard(placement, operands, in_dims, splits)
        if not axes:
            return function(*operands)
        results = jax.shard_map(
            # Differentiating a nested shard_map fails in Shardy if it has residuals of its own.
            jax.checkpoint(function, prevent_cse=False),
            mesh=placement.mesh,
            in_specs=jax.tree.map(lambda dims: to_spec(dims, splits), in_dims),
            out_specs=jax.tree.map(lambda dims: to_spec(dims, splits), out_dims),
            axis_names=frozenset(axes),
        )(*operands)
        return distribute(placement, results, out_dims)

    return launched


def launch_with_vjp(
    placement: Placement,
    forward: Callable[[Any, Any], tuple[Any, Any]],
    backward: Callable[[Any, Any, Any, Any], Any],
    operands: Any,
    *,
    in_dims: Any,
    out_dims: Any,
    saved_dims: Any,
    cast: Callable[[Any], Any] = lambda operands: operands,
    reread: Callable[[Any], Any] = lambda operands: operands,
) -> Any:
    """Launches `forward`, with a `custom_vjp` around it that launches `backward`.

    Both are per-shard code, and must themselves be differentiable for second derivatives to work.
    `wanted` is `operands` with a bool for each array: whether its gradient is asked for. Every
    floating result must depend on every operand, or `vmap` miscounts the cotangents.

    Args:
      placement: Where to run.
      forward: `(operands, wanted) -> (results, saved)`. Whichever gradients are wanted, `saved`
        must have one pytree structure, and `vmap` must batch the same arrays in it.
      backward: `(operands, wanted, saved, cotangents) -> gradients`. A cotangent is None if it is
        known to be zero, and a gradient may be. Each gradient is this device's share, in any
        floating dtype: it is summed here over the devices that hold the same operand.
      operands: The arrays, as the caller holds them.
      in_dims: The dimensions of `operands`.
      out_dims: The dimensions of the results.
      saved_dims: The dimensions of what `forward` saves.
      cast: Changes dtypes before the operands move. Gradients keep the original dtypes.
      reread: Puts None for the operands that `backward` does not read, so that they are not saved.
    """
    leaves, structure = jax.tree.flatten(operands)
    types = [jax.typeof(leaf) for leaf in leaves]
    leaf_dims = jax.tree.leaves(jax.tree.broadcast(in_dims, operands))
    splits = _shard_splits(placement)
    leaf_axes = [
        varying(leaf).union(*(splits.get(dim, ()) for dim in dims))
        for leaf, dims in zip(leaves, leaf_dims, strict=True)
    ]

    def run_forward(leaves: list[jax.Array], flags: tuple[bool, ...]) -> tuple[Any, Any]:
        placed = distribute(placement, cast(jax.tree.unflatten(structure, leaves)), in_dims)
        wanted = jax.tree.unflatten(structure, flags)
        run = launch(placement, lambda x: forward(x, wanted), (in_dims,), (out_dims, saved_dims))
        results, saved = run(placed)
        return results, (reread(placed), saved, flags_as_residuals(flags))

    def run_backward(residuals: Any, cotangents: Any) -> tuple[list[jax.Array | None]]:
        placed, saved, stored_flags = residuals
        flags = flags_from_residuals(stored_flags)

        def shares(placed: Any, saved: Any, cotangents: Any) -> list[jax.Array | None]:
            wanted = jax.tree.unflatten(structure, flags)
            gradients = _aligned(backward(placed, wanted, saved, cotangents), wanted)
            return [
                sum_to(g, axes, t.dtype) if flag and g is not None else None
                for g, axes, t, flag in zip(gradients, leaf_axes, types, flags, strict=True)
            ]

        cotangents = jax.tree.map(lambda c: None if _is_zero(c) else c, cotangents)
        run = launch(placement, shares, (in_dims, saved_dims, out_dims), leaf_dims)
        gradients = zip(run(placed, saved, cotangents), types, strict=True)
        return (
            [g if g is None else _with_spec(placement, g, t.sharding.spec) for g, t in gradients],
        )

    @jax.custom_vjp
    def op(leaves: list[jax.Array]) -> Any:
        return run_forward(leaves, (False,) * len(leaves))[0]

    op.defvjp(
        lambda primals: run_forward(
            [p.value for p in primals], tuple(p.perturbed for p in primals)
        ),
        run_backward,
        symbolic_zeros=True,
    )
    return op(leaves)


def distribute(placement: Placement, tree: Any, dims: Any) -> Any:
    """Gives arrays the types that their `dims` call for. Auto axes stay with the compiler."""
    return _reshard(placement, tree, dims, {**_shard_splits(placement), **dict(placement.split)})


def constrain(placement: Placement, array: jax.Array, dims: Dims) -> jax.Array:
    """Tells the compiler to split `array` over the Auto axes of its `dims`."""
    context = jax.sharding.get_abstract_mesh()
    mesh = placement.mesh if context.empty else context
    named = (placement.split_axes(dim) + placement.hinted_axes(dim) for dim in dims)
    splits = [tuple(axis for axis in axes if axis in mesh.auto_axes) for axes in named]
    if not any(splits) and not placement.hinted:
        return array
    unnamed = PartitionSpec.UNCONSTRAINED if placement.left_to_compiler else None
    spec = PartitionSpec(
        *(axes or (dim and unnamed) for axes, dim in zip(splits, dims, strict=True))
    )
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))


def on_auto_axes(
    placement: Placement, function: Callable[..., Any], operands: tuple, out_dims: Any
) -> Any:
    """`function(placement, *operands)`, with the Explicit axes that it uses turned Auto."""
    specs = [jax.typeof(x).sharding.spec for x in jax.tree.leaves(operands)]
    used = {axis for spec in specs for entry in spec for axis in as_axes(entry)}
    used.update(placement.split_axes(*dict(placement.split)))
    axes = tuple(axis for axis in placement.mesh.explicit_axes if axis in used)
    if not axes:
        return function(placement, *operands)

    def inside(*operands: Any) -> Any:
        mesh = jax.sharding.get_abstract_mesh()
        return function(dataclasses.replace(placement, mesh=mesh), *operands)

    typed = {dim: tuple(a for a in own if a in axes) for dim, own in placement.split}
    out_specs = jax.tree.map(lambda dims: to_spec(dims, typed), out_dims)
    turned = jax.sharding.auto_axes(inside, axes=axes, out_sharding=out_specs)
    # The caller's `shard_map` could not save residuals that are typed for another mesh.
    with on_mesh(placement):
        return (jax.checkpoint(turned) if placement.mesh.manual_axes else turned)(*operands)


def on_mesh(placement: Placement) -> contextlib.AbstractContextManager[object]:
    """A context in which new arrays lie on the operands' mesh, even without `jax.set_mesh`."""
    mesh = placement.mesh
    if not mesh.explicit_axes:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def gather(placement: Placement, tree: Any) -> Any:
    """Makes arrays whole along the Explicit axes, so that any `jnp` code can work on them."""
    return _reshard(placement, tree, PartitionSpec(), {})


def _aligned(gradients: Any, operands: Any) -> list[jax.Array | None]:
    """The gradient, or None, of each array in `operands`."""
    aligned: list[jax.Array | None] = []
    jax.tree.map(lambda _, gradient: aligned.append(gradient), operands, gradients)
    return aligned


def _is_zero(cotangent: Any) -> bool:
    return isinstance(cotangent, SymbolicZero) or cotangent.dtype == jax.dtypes.float0


def _shard_splits(placement: Placement) -> Splits:
    """The splits without axes of one device, over which a collective would still be compiled."""
    splits = {dim: placement.nontrivial(axes) for dim, axes in placement.split}
    axes = dict.fromkeys(sum(splits.values(), ()))
    # An array's type names only the Explicit axes, and so takes them for the major ones.
    explicit = placement.mesh.explicit_axes
    return splits | {DEVICES: tuple(sorted(axes, key=lambda axis: axis not in explicit))}


def _reshard(placement: Placement, tree: Any, dims: Any, splits: Splits) -> Any:
    explicit = placement.mesh.explicit_axes
    typed = {dim: tuple(a for a in axes if a in explicit) for dim, axes in splits.items()}
    return jax.tree.map(
        lambda dims, arrays: jax.tree.map(
            lambda x: _with_spec(placement, x, to_spec(dims, typed)), arrays
        ),
        dims,
        tree,
    )


def _with_spec(placement: Placement, array: jax.Array, spec: PartitionSpec) -> jax.Array:
    current = jax.typeof(array).sharding
    # Put an array from the host on the mesh even if it stays whole: `vmap` over an Explicit axis
    # fails on an array with no mesh.
    off_mesh = placement.mesh.explicit_axes and current.mesh.empty
    if not off_mesh and tuple(current.spec) == (*spec, *[None] * (array.ndim - len(spec))):
        return array
    return jax.sharding.reshard(array, NamedSharding(placement.mesh, spec))
