"""Per-shard code that reduces the messages arriving at each node."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax import lax

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.rows import keep_rows
from jaxce._graph.degrees import divide_among, in_degree
from jaxce._graph.edges import At, Chunk, Edges
from jaxce._graph.fixed.messages import Features, Gradients, Message, Residuals, feature_gradients
from jaxce._graph.fixed.peaks import compare_with_peak, find_peak
from jaxce._graph.prepared.bundles import sum_by
from jaxce._graph.sweep import run_chunked, sum_at_receivers
from jaxce._graph.winners import (
    MinOrMax,
    Winners,
    find_leaders,
    only_winners,
    settle,
)
from jaxce._sharding.varying import psum


@dataclasses.dataclass(frozen=True)
class Total:
    """The sum or mean of each node's messages."""

    message: Message
    mean: bool

    def forward(
        self, edges: Edges, features: Features, wanted: Sequence[bool]
    ) -> tuple[jax.Array, Residuals[jax.Array]]:
        local = sum_by(edges, self.message, self.message.inputs(features), At.RECEIVER)
        total = psum(local, edges.axes)
        degree = in_degree(edges) if self.mean else None
        return divide_among(total, degree).astype(self.message.dtype), Residuals(degree=degree)

    def backward(
        self,
        edges: Edges,
        features: Features,
        wanted: Sequence[bool],
        saved: Residuals[jax.Array],
        g: jax.Array,
    ) -> Gradients:
        share = divide_among(g.astype(self.message.wide), saved.degree)
        return feature_gradients(edges, self.message, features, wanted, [(At.RECEIVER, share)])


@dataclasses.dataclass(frozen=True)
class Extreme:
    """The least or greatest of each node's messages."""

    message: Message
    op: MinOrMax
    split_ties: bool

    def forward(
        self, edges: Edges, features: Features, wanted: Sequence[bool]
    ) -> tuple[jax.Array, Residuals[jax.Array]]:
        if any(wanted):
            peak, saved = self._with_winners(edges, features)
        else:
            peak, saved = find_peak(edges, self.message, self.op, features), Residuals()
        return keep_rows(in_degree(edges) > 0, peak).astype(self.message.dtype), saved

    def backward(
        self,
        edges: Edges,
        features: Features,
        wanted: Sequence[bool],
        saved: Residuals[jax.Array],
        g: jax.Array,
    ) -> Gradients:
        assert saved.marks is not None
        share = divide_among(g.astype(self.message.wide), saved.ties)
        inputs = [(At.EDGE, saved.marks), (At.RECEIVER, share)]
        return feature_gradients(edges, self.message, features, wanted, inputs, only_winners)

    def _with_winners(
        self, edges: Edges, features: Features
    ) -> tuple[jax.Array, Residuals[jax.Array]]:
        peak, marks, ties = self._winners(edges, lax.stop_gradient(features))
        # A second derivative differentiates this forward pass. The peak gets the derivative of the
        # winners' sum, so that it follows the tie rule too. XLA drops the sum's unused value.
        total = sum_at_receivers(
            edges,
            lambda marks, *rows: only_winners(marks, self.message(*rows)),
            [(At.EDGE, marks), *self.message.inputs(features)],
        )
        peak = with_derivative_of(peak, divide_among(total, ties))
        return peak, Residuals(ties=ties, marks=marks)

    def _winners(self, edges: Edges, features: Features) -> Winners[jax.Array]:
        if self.message.repeatable:
            return compare_with_peak(edges, self.message, self.op, self.split_ties, features)

        def apply(chunk: Chunk, arrays: Features) -> list[jax.Array]:
            return [self.message(*map(chunk.read, self.message.places, arrays))]

        loop = functools.partial(find_leaders, apply, self.op)
        (leaders,) = run_chunked(loop, apply, edges, features)
        return settle(edges, self.op, self.split_ties, leaders)
