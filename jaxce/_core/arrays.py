"""Small functions of arrays that every layer uses."""

import dataclasses
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

AnyArray: TypeAlias = jax.Array | np.ndarray
Tree = TypeVar("Tree")

MAX_COUNT = 2**31 - 1
"""Classes, nodes, and a device's tokens and edges are counted in int32."""


def is_floating(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def is_integer(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_symbolic(*sizes: Any) -> bool:
    """Whether `jax.export` has left one of the sizes open."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def accumulator_dtype(*dtypes: jax.typing.DTypeLike) -> np.dtype:
    """Float32, or float64 if one of `dtypes` is and JAX has it enabled."""
    wide = any(dtype == np.float64 for dtype in dtypes)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32))


def widen(x: jax.Array) -> jax.Array:
    """`x` in the dtype in which it is added up."""
    return x.astype(jnp.float32) if is_floating(x) and x.dtype.itemsize < 4 else x


def in_range(index: AnyArray, size: int) -> AnyArray:
    """Whether `0 <= index < size`, also where the index's dtype cannot hold `size`."""
    if is_symbolic(size):
        return in_range(index, MAX_COUNT) & (index.astype(np.int32) < jnp.asarray(size, np.int32))
    return (index >= 0) & (index < size) if size <= jnp.iinfo(index.dtype).max else index >= 0


def is_beyond(index: AnyArray, size: int) -> AnyArray:
    """Whether `index >= size`, also where the index's dtype cannot hold `size`."""
    return (index >= 0) & ~in_range(index, size)


def explicit_sharding(x: AnyArray) -> Any:
    """How `x` is split over Explicit axes, or None if its mesh has none."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def keep_rows(kept: jax.Array, rows: jax.Array, others: jax.Array | int = 0) -> jax.Array:
    """`rows` where `kept`, which has their first axes, is true, and elsewhere `others`."""
    others = jnp.asarray(others, rows.dtype) if isinstance(others, int) else others
    return jnp.where(lax.expand_dims(kept, range(kept.ndim, rows.ndim)), rows, others)


def nan_unless(good: AnyArray, x: AnyArray) -> jax.Array:
    """`x`, or NaN in the rows that are not `good`. Unlike a select, this reaches gradients too."""
    dtype = x.dtype if is_floating(x) else accumulator_dtype()
    x, nan = jnp.asarray(x, dtype), jnp.full((), jnp.nan, dtype)
    factor = lax.expand_dims(jnp.where(good, 1, nan), range(np.ndim(good), x.ndim))
    # The select is for an `x` that was cast from booleans, whose product XLA turns into a select.
    return jnp.where(factor == 1, x * factor, nan)


def dot(
    a: jax.Array, b: jax.Array, precision: lax.PrecisionLike, dtype: np.dtype, axis: int = 0
) -> jax.Array:
    """Contracts the last axis of `a` with this `axis` of `b`, to a result of this `dtype`."""
    # While qwix traces a model, it replaces `jnp.dot` and `lax.dot_general`, but not `lax.dot`.
    dimensions = ((a.ndim - 1,), (axis,)), ((), ())
    return lax.dot(
        a, b, dimension_numbers=dimensions, precision=precision, preferred_element_type=dtype
    )


def dot_code() -> object:
    """The present code of `lax.dot_general`, to be a static argument of a `jit` with products.

    JAX's own rules for `vmap` and `grad` call that function, and `jit` keeps what they give. With
    this argument, what was traced while the code was replaced is not used afterwards.
    """
    return getattr(lax.dot_general, "__code__", None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Keys:
    key_data: jax.Array
    # JAX exports no type for what `key_impl` returns.
    generator: Any = dataclasses.field(metadata={"static": True})


def keys_as_integers(tree: Tree) -> Tree:
    """Replaces each array of keys by a pytree of integers, for `restore_keys` to turn back."""

    def convert(leaf: Any) -> object:
        if is_key(leaf):
            return _Keys(jax.random.key_data(leaf), jax.random.key_impl(leaf))
        return leaf

    return jax.tree.map(convert, tree)


def holds_keys(structure: jax.tree_util.PyTreeDef) -> list[bool]:
    """For each leaf of what `keys_as_integers` returned, whether it stands for keys."""
    node = structure.node_data()
    if node is None or node[0] is _Keys:
        return [node is not None] * structure.num_leaves
    return [key for child in structure.children() for key in holds_keys(child)]


def restore_keys(tree: Tree) -> Tree:
    """The inverse of `keys_as_integers`."""

    def convert(node: object) -> object:
        if isinstance(node, _Keys):
            return jax.random.wrap_key_data(node.key_data, impl=node.generator)
        return node

    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, _Keys))
