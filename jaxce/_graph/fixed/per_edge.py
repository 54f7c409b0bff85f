"""Per-shard code of the ops with a result for each edge."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._graph.edges import At, Edges, Input
from jaxce._graph.fixed.messages import Features, Gradients, Message, Residuals, feature_gradients
from jaxce._graph.sweep import sum_at_receivers, sweep
from jaxce._sharding.merge import Axes
from jaxce._sharding.varying import pmax, psum


@dataclasses.dataclass(frozen=True)
class Unreduced:
    """Each edge's message.

    Attributes:
      message: What an edge sends.
      contracted: The mesh axes that split a feature axis which the message sums over.
    """

    message: Message
    contracted: Axes

    def forward(
        self, edges: Edges, features: Features, wanted: Sequence[bool]
    ) -> tuple[jax.Array, Residuals[jax.Array]]:
        message = self.message
        dtype = message.wide if self.contracted else message.dtype
        inputs = message.inputs(features)
        local = sweep(edges, lambda *rows: message(*rows).astype(dtype), inputs, At.EDGE)
        return psum(local, self.contracted).astype(message.dtype), Residuals()

    def backward(
        self,
        edges: Edges,
        features: Features,
        wanted: Sequence[bool],
        saved: Residuals[jax.Array],
        g: jax.Array,
    ) -> Gradients:
        return feature_gradients(edges, self.message, features, wanted, [(At.EDGE, g)])


@dataclasses.dataclass(frozen=True)
class EdgeSoftmax:
    """The softmax of the scores of each node's incoming edges."""

    message: Message

    def forward(
        self, edges: Edges, features: Features, wanted: Sequence[bool]
    ) -> tuple[jax.Array, Residuals[jax.Array]]:
        (scores,) = features
        # The shift cancels in the result, and pmax has no derivative.
        fixed = [(At.EDGE, lax.stop_gradient(scores))]
        peak = pmax(sweep(edges, self.message, fixed, At.RECEIVER, "max"), edges.axes)
        peak = jnp.where(jnp.isneginf(peak), 0, peak)
        total = sum_at_receivers(edges, self._exp, [(At.EDGE, scores), (At.RECEIVER, peak)])
        statistics = (peak, jnp.where(total == 0, 1, total))
        result = sweep(
            edges,
            lambda *rows: self._weigh(1, *rows).astype(self.message.dtype),
            self._inputs(scores, statistics),
            At.EDGE,
        )
        return result, Residuals(peak=statistics[0], total=statistics[1])

    def backward(
        self,
        edges: Edges,
        features: Features,
        wanted: Sequence[bool],
        saved: Residuals[jax.Array],
        g: jax.Array,
    ) -> Gradients:
        (scores,) = features
        assert saved.peak is not None and saved.total is not None
        inputs = [(At.EDGE, g), *self._inputs(scores, (saved.peak, saved.total))]
        mean, dtype = sum_at_receivers(edges, self._weigh, inputs), scores.dtype

        def gradient(mean: jax.Array, g: jax.Array, *rows: jax.Array) -> jax.Array:
            return self._weigh(g.astype(mean.dtype) - mean, *rows).astype(dtype)

        return (sweep(edges, gradient, [(At.RECEIVER, mean), *inputs], At.EDGE),)

    def _inputs(self, scores: jax.Array, statistics: Sequence[jax.Array]) -> list[Input]:
        return [(At.EDGE, scores), *((At.RECEIVER, array) for array in statistics)]

    def _exp(self, scores: jax.Array, peak: jax.Array) -> jax.Array:
        return jnp.exp(self.message(scores) - peak)

    def _weigh(
        self, values: jax.Array | int, scores: jax.Array, peak: jax.Array, total: jax.Array
    ) -> jax.Array:
        """`values` times the softmax. A masked edge gives 0 even for a value of inf."""
        masked = jnp.isneginf(scores)
        values = jnp.where(masked, 0, jnp.asarray(values, total.dtype))
        return jnp.where(masked, 0, values * self._exp(scores, peak) / total)
