"""Works out where one call's arrays live: no mesh, Explicit axes, Auto axes or manual ones.

This module and `launch` hide most differences between the modes from the ops. An op sees a
`Placement`, which answers in terms of the dimensions that the op's rule names.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxce._sharding.merge import Axes, Dims, Rule, as_axes, describe, first_claims, merge
from jaxce._sharding.varying import vary, varying

AxisName: TypeAlias = str | tuple[str, ...] | None
BatchAxisName: TypeAlias = AxisName | PartitionSpec
AnyMesh: TypeAlias = Mesh | AbstractMesh


@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh axes of each named dimension in one call. Hashable, to be static under `jit`.

    Attributes:
      mesh: The mesh, which is empty if there is none.
      split: The axes over which the launcher splits each dimension.
      manual: The axes over which the caller's `shard_map` has split it already.
      hinted: The Auto axes over which the compiler is asked to split it in per-shard code.
    """

    mesh: AnyMesh
    split: tuple[tuple[str, Axes], ...] = ()
    manual: tuple[tuple[str, Axes], ...] = ()
    hinted: tuple[tuple[str, Axes], ...] = ()

    def split_axes(self, *dims: str) -> Axes:
        """The axes over which the launcher splits `dims`."""
        return tuple(axis for dim in dims for axis in dict(self.split).get(dim, ()))

    def manual_axes(self, *dims: str) -> Axes:
        """The axes over which `dims` arrived as local shards."""
        return tuple(axis for dim in dims for axis in dict(self.manual).get(dim, ()))

    def hinted_axes(self, *dims: str) -> Axes:
        """The axes over which the compiler splits `dims` in per-shard code."""
        return tuple(axis for dim in dims for axis in dict(self.hinted).get(dim, ()))

    def axes(self, *dims: str) -> Axes:
        """The axes that a collective over `dims` covers in per-shard code."""
        return self.manual_axes(*dims) + self.nontrivial(self.split_axes(*dims))

    def nontrivial(self, axes: Axes) -> Axes:
        """Those of `axes` with more than one device."""
        return tuple(axis for axis in axes if self.mesh.shape[axis] > 1)

    def size(self, axes: Axes) -> int:
        """The number of devices along `axes`."""
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def shards(self, dim: str) -> int:
        """Into how many pieces the launcher cuts `dim`."""
        return self.size(self.split_axes(dim))

    def global_length(self, dim: str, length: int) -> int:
        """The length of `dim` over all devices, given its length as the caller passed it."""
        return length * self.size(self.manual_axes(dim))

    @property
    def left_to_compiler(self) -> Axes:
        """The Auto axes of several devices that no dimension uses."""
        used = self.split_axes(*dict(self.split)) + self.hinted_axes(*dict(self.hinted))
        return self.nontrivial(tuple(a for a in self.mesh.auto_axes if a not in used))

    def moved(self, axes: Axes, dim: str) -> "Placement":
        """The placement in which `axes` split `dim`, after its own axes, and nothing else."""

        def entries(
            old: tuple[tuple[str, Axes], ...], manual: bool
        ) -> tuple[tuple[str, Axes], ...]:
            new = {name: tuple(a for a in own if a not in axes) for name, own in old}
            added = tuple(a for a in axes if (a in self.mesh.manual_axes) == manual)
            new[dim] = new.get(dim, ()) + added
            return tuple((name, own) for name, own in new.items() if own)

        return Placement(self.mesh, entries(self.split, False), entries(self.manual, True))

    def offset(self, dim: str, length: int) -> jax.Array | int:
        """The global index at which the caller's piece of `dim` starts."""
        axes = self.manual_axes(dim)
        return lax.axis_index(axes) * length if axes else 0

    def shard_offsets(self, dim: str, length: int) -> jax.Array:
        """An operand along `dim` that gives each shard the global index at which it starts.

        Per-shard code cannot ask `lax.axis_index`, which fails to lower in a nested `shard_map`.
        """
        shards = self.shards(dim)
        return self.offset(dim, length) + jnp.arange(shards, dtype=jnp.int32) * (length // shards)

    def left_to(self, dim: str, *others: str) -> "Placement":
        """The placement in which the compiler splits `dim` as before, and `others` as it likes."""
        split = tuple(entry for entry in self.split if entry[0] not in (dim, *others))
        axes = self.nontrivial(self.split_axes(dim))
        return dataclasses.replace(self, split=split, hinted=((dim, axes),) if axes else ())

    def pad(self, array: jax.Array, dims: Dims, nonempty: bool = False) -> jax.Array:
        """Appends zeros to each dimension that its mesh axes do not divide.

        With `nonempty`, an empty one gets an entry for each device, since JAX 0.10 forgets over
        which axes an empty array varies.
        """
        sizes = zip(array.shape, map(self.shards, dims), strict=False)
        widths = [(0, m if nonempty and n == 0 else -n % m) for n, m in sizes]
        if not any(after for _, after in widths):
            return array
        padded = jnp.pad(array, widths + [(0, 0)] * (array.ndim - len(widths)))
        return vary(padded, varying(array).union(self.manual_axes(*dims) if nonempty else ()))

    def check_divides(self, name: str, dim: str, length: int, fix: str) -> None:
        """Raises if the mesh axes of `dim` do not divide `length`. `fix` may use `{padded}`."""
        shards = self.shards(dim)
        if length % shards:
            raise ValueError(
                f"{name} has {length} {dim}, which mesh axis {describe(self.split_axes(dim))} "
                f"(size {shards}) does not divide. {fix.format(padded=length + -length % shards)}"
            )

    def check_replicated(self, dim: str, **operands: Any) -> None:
        """Raises if an operand differs between the caller's shards of `dim`."""
        for name, operand in operands.items():
            if axes := tuple(a for a in self.manual_axes(dim) if a in varying(operand)):
                raise ValueError(
                    f"{name} varies over mesh axis {describe(axes)}, which splits the {dim}, but "
                    f"every shard of the {dim} needs the same {name}. Leave that axis out of its "
                    "in_specs, or use lax.psum or lax.all_gather(..., to='invarying')."
                )

    def check_sharded(self, dim: str, name: str, operand: Any) -> None:
        """Raises if an operand is not a shard of `dim` along each of its manual axes."""
        typed = varying(lax.axis_index(self.manual_axes(dim))) if self.manual_axes(dim) else ()
        if axes := tuple(a for a in sorted(typed) if a not in varying(operand)):
            raise ValueError(
                f"{name} does not vary over mesh axis {describe(axes)}, which splits the {dim}, so "
                "it is no shard of them. Split it over that axis in in_specs."
            )

    def check_whole(self, dim: str) -> None:
        """Raises if the caller holds only a shard of `dim`, which a reference cannot work on."""
        if axes := self.manual_axes(dim):
            raise ValueError(
                f"implementation='reference' works on whole arrays, but the {dim} are split over "
                f"manual mesh axis {describe(axes)}. Call it outside shard_map, or use 'xla'."
            )


def place(
    rule: Rule,
    names: Mapping[str, tuple[Any, Sequence[str]]],
    mesh: AnyMesh | None,
    *,
    communicates: Collection[str],
    pads: Collection[str] = (),
    others: Any = (),
) -> Placement:
    """Settles the mesh axes of each of a rule's dimensions.

    Args:
      rule: The op's rule, bound to its operands.
      names: For each `*_axis_name` argument, its value and the dimensions that it may split: a
        name or a tuple splits the first of them, and a `PartitionSpec` several.
      mesh: The op's `mesh` argument.
      communicates: The dimensions over which the op makes a collective.
      pads: The dimensions that the op pads if their mesh axes do not divide them.
      others: The operands outside the rule, which follow it but may bring the mesh.
    """
    types = {name: jax.typeof(x) for name, (x, _) in rule.inputs.items()}
    mesh = _find_mesh(mesh, _meshes([x for x, _ in rule.inputs.values()], others))
    found = merge(rule, {name: t.sharding.spec for name, t in types.items()})
    named: dict[str, Axes] = {}
    manual: dict[str, Axes] = {}
    for argument, dim, axes in named_axes(names, mesh):
        operands = {name: x for name, (x, dims) in rule.inputs.items() if dim in dims}
        manual[dim] = tuple(axis for axis in axes if axis in mesh.manual_axes)
        for axis in manual[dim]:
            _check_manual(argument, axis, operands, dim in communicates)
        axes = tuple(axis for axis in axes if axis not in manual[dim])
        if dim in pads and _length(rule, dim) % math.prod(mesh.shape[axis] for axis in axes):
            # A length that an Explicit axis does not divide has no valid type, so the result could
            # not be cut back to it. Split over Auto axes only.
            axes = () if found.get(dim) else tuple(a for a in axes if a in mesh.auto_axes)
        if axes:
            named[dim] = _reconcile(argument, dim, axes, found.get(dim, ()))
    split = first_claims(named | {dim: axes for dim, axes in found.items() if dim not in named})
    return Placement(
        mesh,
        split=tuple((dim, axes) for dim, axes in split.items() if axes),
        manual=tuple((dim, axes) for dim, axes in manual.items() if axes),
    )


def find_mesh(given: AnyMesh | None, *operands: Any) -> AnyMesh:
    """The mesh of a call, from its `mesh` argument, its context or its `operands`."""
    return _find_mesh(given, _meshes(operands))


def has_mesh(*operands: Any) -> bool:
    """Whether `jax.set_mesh`, a `shard_map` or one of `operands` gives a mesh."""
    return not find_mesh(None, *operands).empty


def _meshes(*trees: Any) -> list[AbstractMesh]:
    placed = (x for x in jax.tree.leaves(trees) if isinstance(x, jax.Array | jax.ShapeDtypeStruct))
    return [jax.typeof(x).sharding.mesh for x in placed]


def _find_mesh(given: AnyMesh | None, of_operands: Sequence[AbstractMesh]) -> AnyMesh:
    context = jax.sharding.get_abstract_mesh()
    ambient = next((mesh for mesh in (context, *of_operands) if not mesh.empty), context)
    if given is None:
        return ambient
    if not isinstance(given, AnyMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {given!r}.")
    if not ambient.empty and given.shape_tuple != ambient.shape_tuple:
        raise ValueError(
            f"mesh has axes {dict(given.shape)}, but the operands or jax.set_mesh use "
            f"{dict(ambient.shape)}. Pass the same mesh, or none."
        )
    return given if context.empty else context


def named_axes(
    names: Mapping[str, tuple[Any, Sequence[str]]], mesh: AnyMesh
) -> list[tuple[str, str, Axes]]:
    """Checks the `*_axis_name` arguments, and lists them as (argument, dimension, axes)."""
    result = []
    owners: dict[str, str] = {}
    for argument, (value, dims) in names.items():
        entries = [as_axes(e) for e in (value if isinstance(value, PartitionSpec) else [value])]
        if any(entries[len(dims) :]):
            raise ValueError(
                f"{argument}={value!r} splits {len(entries)} axes, but the operands have "
                f"{len(dims)} that it could split. Name fewer."
            )
        for axis in (axis for axes in entries for axis in axes):
            if not isinstance(axis, str):
                raise TypeError(
                    f"{argument} must be a mesh axis name or a tuple of them, got {value!r}."
                )
            if mesh.empty:
                raise ValueError(
                    f"{argument} names mesh axis {axis!r}, but there is no mesh. "
                    "Pass mesh=..., or call under jax.set_mesh or inside jax.shard_map."
                )
            if axis not in mesh.axis_names:
                raise ValueError(
                    f"{argument} names mesh axis {axis!r}, but the mesh has only "
                    f"{mesh.axis_names}. Name one of those."
                )
            if axis in owners:
                raise ValueError(
                    f"{owners[axis]} and {argument} both name mesh axis {axis!r}, which can "
                    "split only one dimension. Name it once."
                )
            owners[axis] = argument
        result += [(argument, dim, axes) for dim, axes in zip(dims, entries, strict=False)]
    return result


def _check_manual(
    argument: str, axis: str, operands: Mapping[str, Any], communicates: bool
) -> None:
    if axis in varying(lax.axis_index(axis)):
        if axis not in varying(operands):
            raise ValueError(
                f"{argument} names manual mesh axis {axis!r}, but none of {', '.join(operands)} "
                f"varies over it, so they are not shards. Split them over {axis!r} in in_specs, "
                f"or leave it out of {argument}."
            )
    elif communicates:
        # Without `check_vma`, a gradient that is right for `grad` inside the `shard_map` is off by
        # the axis size for `grad` outside it.
        raise ValueError(
            f"{argument} needs a collective over mesh axis {axis!r}, whose gradient cannot be "
            "right under check_vma=False or pmap. Use jax.shard_map with check_vma=True."
        )


def _length(rule: Rule, dim: str) -> int:
    return max(x.shape[tuple(dims).index(dim)] for x, dims in rule.inputs.values() if dim in dims)


def _reconcile(argument: str, dim: str, named: Axes, found: Axes) -> Axes:
    """Names add to what the operands' types say, and may not contradict it."""
    if set(named) <= set(found):
        return found
    if set(found) <= set(named):
        return named
    raise ValueError(
        f"{argument} names mesh axis {describe(named)}, but the operands' {dim} are split over "
        f"{describe(found)}. Explicit axes need no name: leave {argument} out, or reshard."
    )
