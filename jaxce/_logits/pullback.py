"""`jax.vjp` for only the gradients that are wanted, and pytrees in which None is zero."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxce._sharding.varying import vary, varying

Tree = TypeVar("Tree")
Result = TypeVar("Result")


def value_and_gradients(
    function: Callable[[Tree], Result], operands: Tree, wanted: object, cotangents: object
) -> tuple[Result, Tree]:
    """`function(operands)`, and its gradients, with None for each array that is not `wanted`.

    `wanted` is a pytree prefix of `operands`, of bools. `cotangents` has the structure of the
    result, with None for zero. Each gradient is summed over the devices that hold the same operand.
    """

    def of_chosen(chosen: Tree) -> tuple[Result, Result]:
        results = function(overlay(operands, chosen))
        return jax.tree.map(lambda x, c: None if c is None else x, results, cotangents), results

    with_cotangents, transpose, results = jax.vjp(of_chosen, select(operands, wanted), has_aux=True)
    matched = jax.tree.map(
        lambda x, c: None if x is None else vary(c, varying(x)),
        with_cotangents,
        cotangents,
        is_leaf=_is_none,
    )
    return results, transpose(matched)[0]


def select(tree: Tree, wanted: object) -> Tree:
    """`tree` with None for each array that is not `wanted`, a pytree prefix of bools."""
    return jax.tree.map(
        lambda flag, part: part if flag else jax.tree.map(lambda _: None, part), wanted, tree
    )


def overlay(tree: Tree, top: Tree) -> Tree:
    """The arrays of `top`, and those of `tree` where `top` has None."""
    return jax.tree.map(lambda x, y: x if y is None else y, tree, top, is_leaf=_is_none)


def add(*gradients: Tree) -> Tree:
    """Adds pytrees of gradients."""

    def total(*parts: jax.Array | None) -> jax.Array | None:
        present = [part for part in parts if part is not None]
        return sum(present[1:], present[0]) if present else None

    return jax.tree.map(total, *gradients, is_leaf=_is_none)


def any_of(flags: object) -> bool:
    """Whether some flag in a pytree of them is set."""
    return any(jax.tree.leaves(flags))


def _is_none(x: Any) -> bool:
    return x is None
