"""Derives the gradients that are not tuned by hand, and only those that are wanted."""

from collections.abc import Callable
from typing import Any

import jax

from jaxce._sharding.varying import vary, varying


def pullback(function: Callable[..., Any], args: tuple, wanted: tuple, cotangents: Any) -> Any:
    """The gradients of `function(*args)`, with None for each array that is not `wanted`.

    `wanted` is a pytree prefix of `args`, of bools. A cotangent of None is zero. Each gradient is
    summed over the devices that hold the same argument.
    """
    chosen = select(args, wanted)
    if not jax.tree.leaves(chosen):
        return chosen

    def of_chosen(chosen: Any) -> Any:
        results = function(*jax.tree.map(lambda x, c: x if c is None else c, args, chosen))
        return jax.tree.map(lambda x, c: None if c is None else x, results, cotangents)

    results, transpose = jax.vjp(of_chosen, chosen)
    is_none = lambda x: x is None  # noqa: E731
    matched = jax.tree.map(
        lambda x, c: None if x is None else vary(c, varying(x)),
        results,
        cotangents,
        is_leaf=is_none,
    )
    return transpose(matched)[0]


def select(tree: Any, wanted: Any) -> Any:
    """`tree` with None for each array that is not `wanted`."""
    return jax.tree.map(
        lambda flag, part: part if flag else jax.tree.map(lambda _: None, part), wanted, tree
    )


def add(*gradients: Any) -> Any:
    """Adds pytrees of gradients, in which None is zero."""

    def total(*parts: jax.Array | None) -> jax.Array | None:
        present = [part for part in parts if part is not None]
        return sum(present[1:], present[0]) if present else None

    return jax.tree.map(total, *gradients, is_leaf=lambda x: x is None)
