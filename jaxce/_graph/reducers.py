"""Per-shard code that reduces the messages arriving at each node."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxce._arguments import is_floating
from jaxce._graph.messages import Features, Gradients, Message, pull_back
from jaxce._graph.sweep import At, Edges, sum_at_receivers, sweep
from jaxce._sharding.varying import pmax, pmin

REDUCE_OPS = ("sum", "mean", "min", "max")
TIES = ("split", "all")


@dataclasses.dataclass(frozen=True)
class Total:
    """The sum or mean of each node's messages."""

    message: Message
    mean: bool

    def forward(self, edges: Edges, features: Features) -> tuple[jax.Array, Any]:
        total = sum_at_receivers(edges, self.message, self.message.inputs(features))
        count = _in_degree(edges, total.ndim) if self.mean else None
        return _share(total, count).astype(self.message.dtype), (count, None)

    def backward(
        self, edges: Edges, features: Features, wanted: Sequence[bool], saved: Any, g: jax.Array
    ) -> Gradients:
        share = _share(g.astype(self.message.wide), saved[0])
        return pull_back(edges, self.message, features, wanted, [(At.RECEIVER, share)])


@dataclasses.dataclass(frozen=True)
class Extreme:
    """The least or greatest of each node's messages."""

    message: Message
    op: Literal["min", "max"]
    split_ties: bool

    def forward(self, edges: Edges, features: Features) -> tuple[jax.Array, Any]:
        peak = _peak(self, edges, _pinned(features))
        peak = jnp.where(_in_degree(edges, peak.ndim) > 0, peak, 0)
        return peak.astype(self.message.dtype), (None, peak)

    def backward(
        self, edges: Edges, features: Features, wanted: Sequence[bool], saved: Any, g: jax.Array
    ) -> Gradients:
        features, peak = _pinned(features), lax.stop_gradient(saved[1])
        share = _share(g.astype(peak.dtype), self.count_ties(edges, features, peak))
        return pull_back(
            edges,
            self.message,
            features,
            wanted,
            [(At.RECEIVER, peak), (At.RECEIVER, share)],
            lambda messages, peak, share: jnp.where(_wins(messages, peak), share, 0),
        )

    def count_ties(self, edges: Edges, features: Features, peak: jax.Array) -> jax.Array | None:
        """Among how many edges each entry's cotangent is shared, or None if each gets it all."""
        if not self.split_ties:
            return None
        return sum_at_receivers(
            edges,
            lambda peak, *rows: _wins(self.message(*rows), peak).astype(jnp.int32),
            [(At.RECEIVER, peak), *self.message.inputs(lax.stop_gradient(features))],
        )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _peak(reducer: Extreme, edges: Edges, features: Features) -> jax.Array:
    message = reducer.message
    local = sweep(edges, message, message.inputs(features), At.RECEIVER, reducer.op)
    peak = (pmax if reducer.op == "max" else pmin)(local, edges.axes)
    if edges.axes and is_floating(local):  # The collective may have dropped a NaN.
        peak = jnp.where(pmax(jnp.isnan(local).astype(jnp.int8), edges.axes) > 0, jnp.nan, peak)
    return peak


@functools.partial(_peak.defjvp, symbolic_zeros=True)
def _peak_jvp(reducer: Extreme, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Second derivatives differentiate the forward pass, which must then follow the tie rule."""
    (edges, features), message = primals, reducer.message
    peak = _peak(reducer, edges, features)
    fixed = lax.stop_gradient(peak)

    def winners(i: int, peak: jax.Array, tangent: jax.Array, *rows: jax.Array) -> jax.Array:
        function, operand = message.along(rows, i)
        direction, _ = message.operands([tangent, operand])
        messages, moves = jax.jvp(function, [operand], [direction])
        return jnp.where(_wins(messages, peak), moves, 0)

    totals = [
        sum_at_receivers(
            edges,
            functools.partial(winners, i),
            [(At.RECEIVER, fixed), (message.places[i], tangent), *message.inputs(features)],
        )
        for i, tangent in enumerate(tangents[1])
        if not isinstance(tangent, SymbolicZero)
    ]
    return peak, _share(sum(totals[1:], totals[0]), reducer.count_ties(edges, features, fixed))


def _pinned(features: Features) -> Features:
    """Keeps XLA from fusing the features' producers into a pass, which could change their rounding.

    Winners are found by equality, so every pass must compute the very same messages.
    """
    return [lax.optimization_barrier(array) for array in features]


def _wins(messages: jax.Array, peak: jax.Array) -> jax.Array:
    return (messages == peak) | jnp.isnan(messages)


def _in_degree(edges: Edges, rank: int) -> jax.Array:
    """The number of edges that arrive at each node, with `rank` axes."""
    count = sum_at_receivers(
        dataclasses.replace(edges, senders=None),
        lambda receivers: jnp.ones_like(receivers, jnp.int32),
        [(At.EDGE, edges.receivers)],
    )
    return lax.expand_dims(count, range(1, rank))


def _share(total: jax.Array, count: jax.Array | None) -> jax.Array:
    return total if count is None else total / jnp.maximum(count, 1).astype(total.dtype)
