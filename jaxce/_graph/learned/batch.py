"""The batch of `[rows, batch, ...]`, of which the caller's function sees one device's share."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxce._core.checks import is_integer
from jaxce._core.draws import Draw, find_draws
from jaxce._graph.dispatch import GraphCall
from jaxce._graph.learned.message_function import CheckedFunction, PyTree
from jaxce._graph.learned.randomness import check_batch_draws
from jaxce._sharding.graph_rules import BATCH
from jaxce._sharding.merge import Axes
from jaxce._sharding.varying import vary, varying


@dataclasses.dataclass(frozen=True)
class Batch:
    """The batch of one call.

    Attributes:
      flags: Whether each node or edge array has the batch as its second axis.
      size: Its length as the caller holds it, or None if there is no `batch_axis_name`.
      shards: Into how many pieces the engine cuts it.
      manual: The axes along which the caller's `shard_map` has cut it already.
    """

    flags: tuple[bool, ...]
    size: int | None
    shards: int
    manual: Axes

    @classmethod
    def of(cls, call: GraphCall) -> "Batch":
        placement = call.placement
        flags = tuple(BATCH in call.rule.inputs[name][1] for name in call.arrays)
        size = None
        for (name, array), flag in zip(call.arrays.items(), flags, strict=True):
            if flag:
                size = array.shape[1]
                placement.check_divides(name, BATCH, size, "Pad its second axis to {padded}.")
        shards = 1 if call.reference else placement.shards(BATCH)
        return cls(flags, size, shards, placement.nontrivial(placement.manual_axes(BATCH)))

    @property
    def named(self) -> bool:
        """Whether there is a batch. Every result then has it too."""
        return self.size is not None

    @property
    def share(self) -> int:
        """The examples that the function sees."""
        return 0 if self.size is None else self.size // self.shards

    def rows(self, arrays: Sequence[jax.Array], edges: int, examples: int) -> list[jax.Array]:
        """Zeros in the shapes that the function gets for a chunk."""
        return [
            jnp.zeros((edges, examples, *x.shape[2:]) if flag else (edges, *x.shape[1:]), x.dtype)
            for x, flag in zip(arrays, self.flags, strict=True)
        ]

    def spread(self, scores: jax.Array) -> jax.Array:
        """`scores` with a second axis for the examples, also if these share them."""
        if not self.named:
            return scores
        scores = scores[:, None] if scores.ndim == 1 else scores
        return jnp.broadcast_to(scores, (len(scores), self.share, *scores.shape[2:]))

    def check(self, function: CheckedFunction, edges: int, arrays: Sequence[jax.Array]) -> None:
        """Raises if a chunk of `edges` shows that the function cannot run on a share."""
        if self.size is None:
            return
        axes = varying(arrays)

        def trace(examples: int) -> tuple[PyTree, list[Draw]]:
            # Keys keep their own types, which tell whether they differ between the devices.
            rows = [
                vary(row, axes.difference(self.manual) | varying(x) if is_integer(x) else axes)
                for row, x in zip(self.rows(arrays, edges, examples), arrays, strict=True)
            ]
            closed, types = jax.make_jaxpr(lambda *x: function(edges, *x), return_shape=True)(*rows)
            results = types[1] if function.reduction == "attention" else types
            return results, find_draws(closed.jaxpr, self.flags)

        results, draws = trace(self.size)
        _check_results(results, self.size)
        if self.shards > 1:
            try:
                results, _ = trace(self.share)
            except (TypeError, ValueError) as error:
                error.add_note(f"message_fn was given {self.share} examples. {_ADVICE}")
                raise
            _check_results(results, self.share)
        if draws:
            manual = axes.intersection(self.manual)
            check_batch_draws(lambda n: trace(n)[1], self.size, self.shards, manual)


_ADVICE = (
    "With batch_axis_name it sees one device's share of the batch, and must treat each example on "
    "its own. Read the batch's length from its arguments, and pass per-example data as floating "
    "arrays [rows, batch, features], without closing over it."
)


def _check_results(results: PyTree, examples: int) -> None:
    for result in jax.tree.leaves(results):
        if result.shape[1:2] != (examples,):
            raise ValueError(
                f"message_fn was given {examples} examples, and each result must have them as its "
                f"second axis, got shape {result.shape}. {_ADVICE}"
            )
