"""Counts the edges that arrive at each node, and divides by such counts."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._graph.edges import At, Edges
from jaxce._graph.sweep import sum_at_receivers


def in_degree(edges: Edges) -> jax.Array:
    """The number of edges that arrive at each node."""
    return sum_at_receivers(
        dataclasses.replace(edges, senders=None, sorted=None),
        lambda receivers: jnp.ones_like(receivers, jnp.int32),
        [(At.EDGE, edges.receivers)],
    )


def divide_among(total: jax.Array, count: jax.Array | None) -> jax.Array:
    """Divides `total` by a `count` for each node or for each entry. None and 0 count as 1."""
    if count is None:
        return total
    count = lax.expand_dims(count, range(count.ndim, total.ndim))
    return total / jnp.maximum(count, 1).astype(total.dtype)
