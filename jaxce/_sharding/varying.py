"""Collectives for per-shard code. Each takes a tuple of mesh axes, which may be empty."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._core.checks import accumulator_dtype, is_floating
from jaxce._sharding.merge import Axes

Tree = TypeVar("Tree")


def varying(*trees: Any) -> frozenset[str]:
    """The manual mesh axes along which some array in `trees` differs between devices."""
    types = map(jax.typeof, jax.tree.leaves(trees))
    return frozenset().union(*(t.manual_axis_type.varying for t in types))


def vary(tree: Tree, axes: Iterable[str]) -> Tree:
    """Types every array as varying over `axes`, as a loop's carry or a branch's result needs."""
    wanted = frozenset(axes)

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(wanted - varying(x)))
        if not missing:
            return x
        # The transpose is a psum, and a narrow one aborts XLA's CPU back end when the mesh is
        # partly manual. The compiler removes the round trip.
        wide = x.astype(accumulator_dtype(x.dtype)) if is_floating(x) else x
        return lax.pcast(wide, missing, to="varying").astype(x.dtype)

    return jax.tree.map(cast, tree)


def psum(tree: Tree, axes: Axes) -> Tree:
    """Sums arrays of one shape and dtype over `axes`, stacked into a single all-reduce."""
    if not axes:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    if len(leaves) == 1:
        return lax.psum(vary(tree, axes), axes)
    return jax.tree.unflatten(structure, jnp.unstack(lax.psum(vary(jnp.stack(leaves), axes), axes)))


def pmax(x: jax.Array, axes: Axes) -> jax.Array:
    """The maximum over `axes`. It has no derivative, and on CPU it drops NaN."""
    return lax.pmax(x, axes) if axes else x


def pmin(x: jax.Array, axes: Axes) -> jax.Array:
    """The minimum over `axes`. It has no derivative, and on CPU it drops NaN."""
    return lax.pmin(x, axes) if axes else x


def sum_to(gradient: jax.Array, own: frozenset[str], dtype: jax.typing.DTypeLike) -> jax.Array:
    """Adds up the devices' shares of the gradient of an operand that varies over `own` alone."""
    axes = tuple(sorted(varying(gradient) - own))
    wide = accumulator_dtype(dtype)

    def total(share: jax.Array, wire: jax.typing.DTypeLike) -> jax.Array:
        return psum(share.astype(wire), axes).astype(dtype)

    # Summing in bfloat16 halves the traffic. A CPU sums in float32, since it can abort otherwise:
    # see `vary`.
    if axes and dtype == jnp.bfloat16:
        gradient = lax.platform_dependent(
            gradient, cpu=lambda g: total(g, wide), default=lambda g: total(g, dtype)
        )
    else:
        gradient = total(gradient, wide)
    return vary(gradient, own)
