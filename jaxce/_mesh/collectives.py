"""Collectives for per-shard code. Each takes a tuple of mesh axes, which may be empty."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import lax

from jaxce._core.arrays import Tree, widen
from jaxce._mesh.rules import Axes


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
        cast = lax.pcast(widen(x), missing, to="varying")
        return cast if cast.dtype == x.dtype else cast.astype(x.dtype)

    return jax.tree.map(cast, tree)


def psum(tree: Tree, axes: Axes) -> Tree:
    """The sum over `axes`, to which every device adds its value."""
    return lax.psum(vary(tree, axes), axes) if axes else tree


def pmax(x: jax.Array, axes: Axes) -> jax.Array:
    """The maximum over `axes`. It has no derivative, and on CPU it drops NaN."""
    return lax.pmax(x, axes) if axes else x


def pmin(x: jax.Array, axes: Axes) -> jax.Array:
    """The minimum over `axes`. It has no derivative, and on CPU it drops NaN."""
    return lax.pmin(x, axes) if axes else x
