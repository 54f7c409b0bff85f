"""PRNG keys in a pytree of rows. They pass through the loop as the integers that they hold."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Keys:
    key_data: jax.Array
    # JAX exports no type for what `key_impl` returns.
    generator: Any = dataclasses.field(metadata={"static": True})


def keys_as_integers(tree: Tree) -> Tree:
    """Replaces each array of keys by a pytree of integers, for `restore_keys` to turn back."""

    def convert(leaf: object) -> object:
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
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
