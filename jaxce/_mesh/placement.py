"""Works out where one call's arrays live: no mesh, Explicit axes, Auto axes or manual ones.

This module hides the differences between those modes from the ops. An op sees a `Placement`, which
answers in terms of the dimensions that the op's rule names.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxce._mesh.collectives import vary, varying
from jaxce._mesh.rules import Axes, Dims, Rule, as_axes, describe, first_claims, merge

AxisName: TypeAlias = str | tuple[str, ...] | None
BatchAxisName: TypeAlias = AxisName | PartitionSpec
AnyMesh: TypeAlias = Mesh | AbstractMesh

DEVICES = "devices"
"""A dimension with an entry for each device that has values of its own."""


@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh axes of each named dimension in one call. Hashable, to be static under `jit`.

    Attributes:
      mesh: The mesh, which is empty if there is none.
      split: The axes over which our `shard_map` splits each dimension.
      manual: The axes over which the caller's `shard_map` has split it already.
    """

    mesh: AnyMesh
    split: tuple[tuple[str, Axes], ...] = ()
    manual: tuple[tuple[str, Axes], ...] = ()

    def split_axes(self, *dims: Any) -> Axes:
        """The axes over which we split `dims`, which are names, tuples of names, or None."""
        return _axes_of(self.split, dims)

    def manual_axes(self, *dims: Any) -> Axes:
        """The axes over which `dims` arrived as local shards."""
        return _axes_of(self.manual, dims)

    def axes(self, *dims: Any) -> Axes:
        """The axes that a collective over `dims` covers inside our `shard_map`."""
        return self.manual_axes(*dims) + self.nontrivial(self.split_axes(*dims))

    @property
    def launched(self) -> Axes:
        """All the axes of several devices over which we split some dimension."""
        return self.nontrivial(self.split_axes(*dict(self.split)))

    def nontrivial(self, axes: Axes) -> Axes:
        """Those of `axes` with more than one device."""
        return tuple(axis for axis in axes if self.mesh.shape[axis] > 1)

    def size(self, axes: Axes) -> int:
        """The number of devices along `axes`."""
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def shards(self, *dims: Any) -> int:
        """Into how many pieces we cut `dims`."""
        return self.size(self.split_axes(*dims))

    def global_length(self, dim: str, length: int) -> int:
        """The length of `dim` over all devices, given its length as the caller passed it."""
        return length * self.size(self.manual_axes(dim))

    @property
    def left_to_compiler(self) -> Axes:
        """The Auto axes of several devices that no dimension uses."""
        return self.nontrivial(tuple(a for a in self.mesh.auto_axes if a not in self.launched))

    def with_split(self, dim: str, axes: Axes) -> "Placement":
        return dataclasses.replace(self, split=tuple((dict(self.split) | {dim: axes}).items()))

    def with_typed_axes(self) -> "Placement":
        """Without the manual axes of a caller's `pmap`, or `shard_map` that checks no types."""
        manual = tuple((dim, axes) for dim, axes in self.manual if is_typed(axes))
        return dataclasses.replace(self, manual=manual)

    def in_context(self) -> "Placement":
        """On the mesh of the present context, if there is one, whose axes may have other types."""
        mesh = jax.sharding.get_abstract_mesh()
        return self if mesh.empty else dataclasses.replace(self, mesh=mesh)

    def context(self, always: bool = False) -> contextlib.AbstractContextManager[object]:
        """A context in which new arrays lie on an Explicit mesh, or `always` on any mesh."""
        if self.mesh.explicit_axes or (always and not self.mesh.empty):
            return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)
        return contextlib.nullcontext()

    def shard_map(
        self, function: Callable[..., Any], in_dims: tuple, out_dims: Any, lowering: bool = True
    ) -> Any:
        """`function` of each device's shards. The dimensions are pytree prefixes of its arrays.

        When `lowering`, every Explicit axis becomes manual. Before that, a `vmap` may hold one.
        """
        in_specs, out_specs = jax.tree.map(
            lambda dims: self.spec(dims, self.launched), (in_dims, out_dims)
        )

        def launched(*operands: Any) -> Any:
            # An axis of one device stays out, since a collective over it would still be compiled.
            operands = _with_specs(self, operands, in_dims, self.launched)
            if not self.launched:
                return function(*operands)
            specs = {"in_specs": in_specs, "out_specs": out_specs}
            axes = frozenset(self.launched).union(self.mesh.explicit_axes if lowering else ())
            return jax.shard_map(function, mesh=self.mesh, **specs, axis_names=axes)(*operands)

        return launched

    def distribute(self, tree: Any, dims: Any) -> Any:
        """Gives arrays the types that their `dims` call for. Auto axes stay with the compiler."""
        return _with_specs(self, tree, dims, self.mesh.axis_names)

    def reshard(self, array: jax.Array, spec: PartitionSpec) -> jax.Array:
        """`array` with the type of this `spec` of Explicit axes."""
        current = jax.typeof(array).sharding
        # Put an array from the host on the mesh even if it stays whole: `vmap` over an Explicit
        # axis fails on an array with no mesh.
        off_mesh = self.mesh.explicit_axes and current.mesh.empty
        if not off_mesh and tuple(current.spec) == (*spec, *[None] * (array.ndim - len(spec))):
            return array
        return jax.sharding.reshard(array, NamedSharding(self.mesh, spec))

    def constrain(self, array: jax.Array, dims: Dims) -> jax.Array:
        """Tells the compiler to split `array` over the Auto axes of its `dims`."""
        mesh = self.in_context().mesh
        spec = self.spec(dims, mesh.auto_axes)
        if not any(spec):
            return array
        unnamed = PartitionSpec.UNCONSTRAINED if self.left_to_compiler else None
        entries = (axes or (dim and unnamed) for axes, dim in zip(spec, dims, strict=True))
        return lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(*entries)))

    def pin(self, array: jax.Array, dims: Dims) -> jax.Array:
        """Tells `jit` the devices of a mesh that it might see only once the program is lowered."""
        is_concrete = isinstance(self.mesh, Mesh)
        identity = self.shard_map(lambda x: x, (dims,), dims, lowering=False)
        return identity(array) if is_concrete else array

    def spec(self, dims: Dims, among: Collection[str]) -> PartitionSpec:
        """Replaces each dimension by those of its axes that are `among` these."""
        entries = ([a for a in self.split_axes(dim) if a in among] for dim in dims)
        return PartitionSpec(*(tuple(axes) or None for axes in entries))

    def offset(self, dim: str, length: int) -> jax.Array | int:
        """The global index at which the caller's piece of `dim` starts."""
        axes = self.manual_axes(dim)
        return lax.axis_index(axes) * length if axes else 0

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


def is_typed(axes: Iterable[str]) -> bool:
    """Whether JAX keeps track of which arrays vary over these manual axes."""
    return all(axis in varying(lax.axis_index(axis)) for axis in axes)


def _axes_of(splits: tuple[tuple[str, Axes], ...], dims: Iterable[Any]) -> Axes:
    names, by_name = (name for dim in dims for name in as_axes(dim)), dict(splits)
    return tuple(dict.fromkeys(axis for name in names for axis in by_name.get(name, ())))


def _with_specs(placement: Placement, tree: Any, dims: Any, among: Collection[str]) -> Any:
    typed = [axis for axis in placement.mesh.explicit_axes if axis in among]

    def reshard(dims: Dims, arrays: Any) -> Any:
        return jax.tree.map(lambda x: placement.reshard(x, placement.spec(dims, typed)), arrays)

    return jax.tree.map(reshard, dims, tree) if placement.mesh.explicit_axes else tree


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
    mesh = find_mesh(mesh, [x for x, _ in rule.inputs.values()], others)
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
    placed = (
        x for x in jax.tree.leaves(operands) if isinstance(x, jax.Array | jax.ShapeDtypeStruct)
    )
    of_operands, context = (
        [jax.typeof(x).sharding.mesh for x in placed],
        jax.sharding.get_abstract_mesh(),
    )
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
            # Logits cannot be split twice, so the classes keep such an axis and the tokens travel.
            yields = (owners.get(axis), argument) == ("class_axis_name", "batch_axis_name")
            if axis in owners and not (yields and axis in mesh.auto_axes):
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
    if is_typed([axis]):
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
