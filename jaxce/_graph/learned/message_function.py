"""The caller's message function: how it is called, and the checks of what it returns."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxce._core.checks import ArrayLike, as_array
from jaxce._core.keys import keys_as_integers, restore_keys
from jaxce._graph.checks import result_dtype
from jaxce._graph.edges import At

PyTree: TypeAlias = Any
MessageFunction: TypeAlias = Callable[[PyTree, PyTree, PyTree], PyTree]


@dataclasses.dataclass(frozen=True)
class CheckedFunction:
    """The caller's function, on a flat list of rows and with its results checked.

    Attributes:
      message_fn: The function.
      structure: The pytree structure of its three arguments.
      reduction: A reduce op, or "attention".
      with_edges: Whether it returns new edges after the messages.
    """

    message_fn: MessageFunction
    structure: jax.tree_util.PyTreeDef
    reduction: str
    with_edges: bool

    def __call__(self, size: int, *rows: jax.Array) -> tuple[PyTree, PyTree]:
        """Returns `(messages, new_edges)`, or for attention `(scores, values)`."""
        result = self.message_fn(*restore_keys(jax.tree.unflatten(self.structure, rows)))
        attention = self.reduction == "attention"
        if not (attention or self.with_edges):
            result = result, None
        if not isinstance(result, tuple | list) or len(result) != 2:
            pair = "(scores, values)" if attention else "(messages, new_edges)"
            raise TypeError(
                f"message_fn must return a pair {pair}, got {jax.tree.structure(result)}."
            )
        result = result[0], keys_as_integers(result[1]) if self.with_edges else result[1]
        first, second = jax.tree.map(functools.partial(_as_result, size), result)
        if attention:
            _check_scores(first, second)
        if not jax.tree.leaves(second if attention else (first, second)):
            raise ValueError("message_fn returned no arrays. Does it lack a return statement?")
        return first, second

    def targets(self, results: tuple[PyTree, PyTree]) -> list[At]:
        """Where each array of the results goes."""
        first, second = (len(jax.tree.leaves(tree)) for tree in results)
        return [At.RECEIVER] * first + [At.EDGE if self.with_edges else At.RECEIVER] * second

    def to_result(self, types: tuple[PyTree, PyTree], reduced: Sequence[jax.Array]) -> PyTree:
        """Gives the reduced arrays the structure and the dtypes that the op returns."""
        if self.reduction == "attention":
            scores, values = types
            dtypes = jax.tree.map(lambda v: result_dtype([scores.dtype, v.dtype], True), values)
        else:
            mean = self.reduction == "mean"
            dtypes = jax.tree.map(lambda m: result_dtype([m.dtype], mean), types[0])
            if self.with_edges:
                dtypes = dtypes, jax.tree.map(lambda e: e.dtype, types[1])
        leaves, structure = jax.tree.flatten(dtypes)
        return jax.tree.unflatten(
            structure, [x.astype(t) for x, t in zip(reduced, leaves, strict=True)]
        )


def _as_result(size: int, leaf: ArrayLike) -> jax.Array:
    array = jnp.asarray(as_array("Each result of message_fn", leaf))
    if array.shape[:1] != (size,):
        raise ValueError(
            f"message_fn was given {size} edges and must return a row for each, got shape "
            f"{array.shape}. Pass per-edge data as edges=..., and do not close over it."
        )
    return array


def _check_scores(scores: PyTree, values: PyTree) -> None:
    if not isinstance(scores, jax.Array):
        raise TypeError(f"The scores must be one array, got {jax.tree.structure(scores)}.")
    for leaf in jax.tree.leaves(values):
        sizes = zip(scores.shape, leaf.shape, strict=False)
        fits = scores.ndim == leaf.ndim and all(own in (1, full) for own, full in sizes)
        if not fits and math.prod(scores.shape[1:]) != 1:
            raise ValueError(
                f"Scores of shape {scores.shape} do not broadcast to values of shape {leaf.shape}. "
                "Return one score for each edge, or keep the values' rank: per-head scores for "
                "[edges, heads, features] are [edges, heads, 1]."
            )
