"""The caller's message function: how it is traced, and the checks of what it returns."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxce._core.arrays import AnyArray, is_integer, keys_as_integers, restore_keys
from jaxce._core.checks import ArrayLike, as_array
from jaxce._graph.layers import repeatable
from jaxce._mesh.collectives import vary, varying
from jaxce._mesh.graph_rules import BATCH
from jaxce._mesh.placement import Placement
from jaxce._sweep.tracing import Traced, trace

PyTree: TypeAlias = Any
MessageFunction: TypeAlias = Callable[[PyTree, PyTree, PyTree], PyTree]

ADVICE_ON_BATCHES = (
    "With batch_axis_name it sees one device's share of the batch, and must treat each example on "
    "its own. Read the batch's length from its arguments, and pass per-example data as floating "
    "arrays [rows, batch, features], without closing over it."
)


class CheckedFunction:
    """The caller's function of one call's arrays, which can be traced for any size of chunk.

    Args:
      message_fn: The function.
      structure: The pytree structure of its three arguments.
      returns: "messages", "edges" for those and new edges, or "attention" for scores and values.
      arrays: The leaves of its arguments, with all their rows.
      batched: Whether each has the batch as its second axis.
      placement: Where they lie.
      shards: Into how many pieces we cut the batch.
      axes: The caller's manual axes along which any array of the call varies.

    Attributes:
      batch: The length of the batch as the caller holds it, or None if there is none.
      share: The examples that the function sees.
    """

    def __init__(
        self,
        message_fn: MessageFunction,
        structure: Any,
        returns: str,
        arrays: Sequence[AnyArray],
        batched: Sequence[bool],
        placement: Placement,
        shards: int,
        axes: frozenset[str],
    ) -> None:
        self._function, self._structure, self._returns = repeatable(message_fn), structure, returns
        self._arrays, self.batched, self.placement, self.axes = arrays, batched, placement, axes
        self.batch = next((x.shape[1] for x, has in zip(arrays, batched, strict=True) if has), None)
        self.share = 0 if self.batch is None else self.batch // shards
        self._traces: dict[tuple, Traced] = {}

    def __call__(self, edges: int, examples: int, *rows: jax.Array) -> tuple[PyTree, PyTree]:
        """Returns `(messages, new_edges)`, or for attention `(scores, values)`."""
        with self._explaining(examples):
            result = self._function(*restore_keys(jax.tree.unflatten(self._structure, rows)))
        attention = self._returns == "attention"
        result = (result, None) if self._returns == "messages" else result
        if not isinstance(result, tuple | list) or len(result) != 2:
            pair = "(scores, values)" if attention else "(messages, new_edges)"
            raise TypeError(
                f"message_fn must return a pair {pair}, got {jax.tree.structure(result)}."
            )
        result = result[0], result[1] if attention else keys_as_integers(result[1])
        first, second = jax.tree.map(functools.partial(_as_result, edges), result)
        if attention:
            _check_scores(first, second)
        if not jax.tree.leaves(second if attention else (first, second)):
            raise ValueError("message_fn returned no arrays. Does it lack a return statement?")
        if self.batch is not None:
            _check_examples(second if attention else (first, second), examples)
            if attention:  # The examples may share their scores.
                first = first[:, None] if first.ndim == 1 else first
                first = jnp.broadcast_to(first, (edges, examples, *first.shape[2:]))
        return vary((first, second), self.axes)

    def trace(self, edges: int, examples: int | None = None, typed_ids: bool = False) -> Traced:
        """Traces the function for a chunk, by default of one device's share of the examples."""
        key = edges, self.share if examples is None else examples, typed_ids and bool(self.axes)
        if key not in self._traces:
            # Inside a jitted helper such as jnp.einsum, `hoist` could not reach a weight's cast.
            inline = jax.disable_jit() if self.axes else contextlib.nullcontext()
            types = self.types(*key)
            with self.placement.context(), inline:
                self._traces[key] = trace(functools.partial(self, *key[:2]), *types)
        return self._traces[key]

    def types(self, edges: int, examples: int, typed_ids: bool = False) -> list[Any]:
        """The types of a chunk's rows.

        With `typed_ids`, integers vary along the batch's manual axes only if the caller's do.
        """
        batch = set(self.placement.manual_axes(BATCH))

        def zeros(x: AnyArray, has_batch: bool) -> jax.Array:
            shape = (edges, examples, *x.shape[2:]) if has_batch else (edges, *x.shape[1:])
            axes = self.axes - batch | varying(x) if typed_ids and is_integer(x) else self.axes
            return vary(jnp.zeros(shape, jax.typeof(x).dtype), axes)

        with self.placement.context():
            return jax.make_jaxpr(lambda: list(map(zeros, self._arrays, self.batched)))().out_avals

    @contextlib.contextmanager
    def _explaining(self, examples: int) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            if self.batch not in (None, examples):
                error.add_note(f"message_fn was given {examples} examples. {ADVICE_ON_BATCHES}")
            raise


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


def _check_examples(results: PyTree, examples: int) -> None:
    for result in jax.tree.leaves(results):
        if result.shape[1:2] != (examples,):
            raise ValueError(
                f"message_fn was given {examples} examples, and each result must have them as its "
                f"second axis, got shape {result.shape}. {ADVICE_ON_BATCHES}"
            )
