"""Runs the caller's function on each shard of the edges, outside any `shard_map` of ours.

A function traced on Explicit axes cannot be evaluated on manual ones. So `[E, ...]` becomes
`[shards, E / shards, ...]`, with one shard on each device, and `vmap` maps the loop over them.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.sharding import PartitionSpec as P

from jaxce._graph.edges import At, Edges
from jaxce._sharding.graph_rules import EDGES
from jaxce._sharding.launch import gather, launch
from jaxce._sharding.placement import Placement

Stacked = TypeVar("Stacked")
Merged = TypeVar("Merged")


def dims_of(places: Sequence[At]) -> list[P]:
    """The dimensions of an array at each of `places`. Only edges are split."""
    return [P(EDGES) if at is At.EDGE else P() for at in places]


def map_shards(
    placement: Placement,
    function: Callable[[Edges, Sequence[jax.Array]], Stacked],
    edges: Edges,
    places: Sequence[At],
    arrays: Sequence[jax.Array],
) -> Stacked:
    """Calls `function` with each shard of the edges and of the arrays, and stacks its results."""
    if placement.shards(EDGES) == 1:
        return _with_shard_axis(function(*gather(placement, (edges, arrays))))

    def stack(edges: Edges, arrays: Sequence[jax.Array]) -> tuple[Edges, list[jax.Array]]:
        pairs = zip(places, arrays, strict=True)
        return _with_shard_axis(edges), [a[None] if at is At.EDGE else a for at, a in pairs]

    dims = (P(EDGES), dims_of(places))
    stacked = launch(placement, stack, dims, dims)(edges, list(arrays))
    return jax.vmap(function, (0, [0 if at is At.EDGE else None for at in places]))(*stacked)


def merge_shards(
    placement: Placement, function: Callable[[Stacked], Merged], stacked: Stacked, dims: object
) -> Merged:
    """Launches per-shard code on what `map_shards` stacked. Its results have the given `dims`."""

    def unstacked(shard: Stacked) -> Merged:
        return function(jax.tree.map(lambda array: array[0], shard))

    return launch(placement, unstacked, (P(EDGES),), dims)(stacked)


def _with_shard_axis(tree: Stacked) -> Stacked:
    return jax.tree.map(lambda array: array[None], tree)
