"""Sharding rules, and the one merge that they all use.

A rule names the dimensions of an op's operands and results, as an einsum does. The merge reads how
the operands are split and settles on the mesh axes of each named dimension.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxce._core.checks import as_array

Axes: TypeAlias = tuple[str, ...]
"""Names of mesh axes, major to minor."""

Dims: TypeAlias = PartitionSpec
"""A name for each dimension of an array, or None for one that stays whole."""

Splits: TypeAlias = Mapping[str, Axes]
"""The mesh axes of each named dimension."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """How an op wants its operands split, and how its results come out.

    Attributes:
      inputs: A full-rank `PartitionSpec` for each operand that was given.
      outputs: A full-rank `PartitionSpec` for each result.
    """

    inputs: tuple[PartitionSpec, ...]
    outputs: tuple[PartitionSpec, ...]


@dataclasses.dataclass(frozen=True)
class Rule:
    """An op's dimensions, bound to the operands of one call.

    Attributes:
      inputs: Each operand and its dimensions, by the argument's name.
      outputs: The dimensions of each result.
      first: Dimensions that keep a contested mesh axis, ahead of the left-to-right order.
      exclusive: Dimensions that own their mesh axes outright. If a later operand uses one of those
        axes, that use is dropped rather than reported as a conflict.
    """

    inputs: Mapping[str, tuple[Any, Dims]]
    outputs: tuple[Dims, ...]
    first: tuple[str, ...] = ()
    exclusive: tuple[str, ...] = ()

    def layout(self) -> Layout:
        """Applies the rule to the shardings that its operands carry."""
        splits = merge(self, declared_specs({name: x for name, (x, _) in self.inputs.items()}))
        return Layout(
            inputs=tuple(to_spec(dims, splits) for _, dims in self.inputs.values()),
            outputs=tuple(to_spec(dims, splits) for dims in self.outputs),
        )


def merge(rule: Rule, specs: Mapping[str, PartitionSpec]) -> dict[str, Axes]:
    """Settles the mesh axes of each dimension, given a spec for each of the rule's operands."""
    claims: dict[str, tuple[Axes, str]] = {}
    for name, (operand, dims) in rule.inputs.items():
        taken = {axis for dim in rule.exclusive if dim in claims for axis in claims[dim][0]}
        for size, dim, entry in zip(operand.shape, dims, specs[name], strict=False):
            wanted = tuple(axis for axis in as_axes(entry) if axis not in taken)
            if dim is None or not wanted or size == 1:
                continue
            axes, owner = claims.setdefault(dim, (wanted, name))
            if axes != wanted:
                raise ValueError(
                    f"{owner} is split over mesh axis {describe(axes)} and {name} over "
                    f"{describe(wanted)} along the same dimension ({dim}). "
                    "Split both alike, with jax.sharding.reshard or jax.device_put."
                )
    order = sorted(claims, key=lambda dim: dim not in rule.first)
    return first_claims({dim: claims[dim][0] for dim in order})


def first_claims(claims: Splits) -> dict[str, Axes]:
    """Leaves each mesh axis with the first dimension that claims it."""
    splits: dict[str, Axes] = {}
    for dim, axes in claims.items():
        taken = {axis for earlier in splits.values() for axis in earlier}
        splits[dim] = tuple(axis for axis in axes if axis not in taken)
    return splits


def to_spec(dims: Dims, splits: Splits) -> PartitionSpec:
    """Replaces each dimension's name by its mesh axes."""
    return PartitionSpec(*(splits.get(dim) or None for dim in dims))


def as_axes(entry: Any) -> Axes:
    """One entry of a `PartitionSpec`, as a tuple."""
    if entry is None:
        return ()
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def describe(axes: Axes) -> str:
    """Mesh axes as a caller would write them."""
    return repr(axes[0] if len(axes) == 1 else axes)


def as_operand(name: str, value: Any) -> Any:
    """Checks an argument of a public rule: a `ShapeDtypeStruct`, or whatever makes an array."""
    return value if isinstance(value, jax.ShapeDtypeStruct) else as_array(name, value)


def declared_specs(operands: Mapping[str, Any]) -> dict[str, PartitionSpec]:
    """The spec that each operand carries. Axis names mean nothing across different meshes."""
    specs = dict.fromkeys(operands, PartitionSpec())
    meshes = {}
    for name, operand in operands.items():
        holder = jax.typeof(operand) if isinstance(operand, jax.core.Tracer) else operand
        sharding = getattr(holder, "sharding", None)
        if isinstance(sharding, NamedSharding) and not sharding.mesh.empty:
            specs[name], meshes[name] = sharding.spec, sharding.mesh.shape_tuple
    if len(set(meshes.values())) > 1:
        found = ", ".join(f"{name} on {dict(axes)}" for name, axes in meshes.items())
        raise ValueError(f"The operands must share one mesh, got {found}. Move them to one.")
    return specs


def elementwise_rule(*operands: Any) -> Layout:
    """Says how an element-wise op on `operands`, such as their sum, is split.

    A split dimension beats a whole one, and a dimension that is broadcast stays whole. A mesh axis
    that two dimensions claim stays with the first, reading each operand in turn from the left.

    Args:
      *operands: Arrays or `ShapeDtypeStruct`s that broadcast together, each with a
        `NamedSharding` or none.

    Returns:
      The spec of each operand, and of the one result.

    Raises:
      ValueError: If two operands split one dimension over different mesh axes.

    Examples:
      >>> mesh = jax.sharding.AbstractMesh((2, 4), ("data", "model"))
      >>> def operand(shape, *spec):
      ...     sharding = jax.NamedSharding(mesh, jax.P(*spec))
      ...     return jax.ShapeDtypeStruct(shape, "float32", sharding=sharding)
      >>> jaxce.spmd.elementwise_rule(operand((8, 1), "data"), operand((16,), "model")).outputs
      (P('data', 'model'),)
    """
    if not operands:
        raise TypeError("elementwise_rule needs at least one operand, got none.")
    named = {f"operand {i}": as_operand(f"operand {i}", x) for i, x in enumerate(operands)}
    shapes = [tuple(operand.shape) for operand in named.values()]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"operands must broadcast together, got shapes {', '.join(map(str, shapes))}. "
            "Counting from the right, their lengths must be equal or 1."
        ) from None
    names = [f"axis {i} of the result" for i in range(len(shape))]
    inputs = {name: (x, broadcast_dims(x, shape, names)) for name, x in named.items()}
    return Rule(inputs, (PartitionSpec(*names),)).layout()


def broadcast_dims(operand: Any, shape: Sequence[int], names: Sequence[str]) -> Dims:
    """The last of `names`, with None where `operand` is stretched to `shape`."""
    extra = len(shape) - len(operand.shape)
    aligned = zip(operand.shape, shape[extra:], names[extra:], strict=True)
    return PartitionSpec(*(name if length == full else None for length, full, name in aligned))
