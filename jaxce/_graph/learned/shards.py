"""Runs the caller's function on each device's shard, outside any `shard_map` of ours.

A function traced on Explicit axes cannot be evaluated on manual ones. So an array that is split
along the edges or the batch becomes a stack of its shards, with one on each device, and `vmap` maps
the loop over them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
from jax.sharding import PartitionSpec as P

from jaxce._graph.edges import At, Edges
from jaxce._sharding.graph_rules import BATCH, EDGES, NODES
from jaxce._sharding.launch import DEVICES, gather, launch
from jaxce._sharding.merge import Axes, Dims
from jaxce._sharding.placement import Placement

Stacked = TypeVar("Stacked")
Merged = TypeVar("Merged")


class Site(NamedTuple):
    """Which row of an array belongs to an edge, and whether its second axis is the batch."""

    at: At
    batched: bool = False

    @property
    def dims(self) -> Dims:
        """Its dimensions."""
        if self.at is At.SHARED:
            return P()
        rows = EDGES if self.at is At.EDGE else NODES
        return P(rows, BATCH) if self.batched else P(rows)

    def split_axes(self, placement: Placement) -> Axes:
        """The mesh axes along which each device has a piece of its own."""
        return placement.split_axes(*self.dims)


def dims_of(sites: Sequence[Site]) -> list[Dims]:
    return [site.dims for site in sites]


def map_shards(
    placement: Placement,
    function: Callable[[Edges, Sequence[jax.Array]], Stacked],
    edges: Edges,
    sites: Sequence[Site],
    arrays: Sequence[jax.Array],
) -> Stacked:
    """Calls `function` with each shard of the edges and of the arrays, and stacks its results."""
    if placement.shards(EDGES) == placement.shards(BATCH) == 1:
        return _with_shard_axis(function(*gather(placement, (edges, arrays))))
    split = [site.at is At.EDGE or bool(site.split_axes(placement)) for site in sites]

    def stack(edges: Edges, arrays: Sequence[jax.Array]) -> tuple[Edges, list[jax.Array]]:
        pairs = zip(split, arrays, strict=True)
        return _with_shard_axis(edges), [a[None] if is_split else a for is_split, a in pairs]

    out_dims = (P(DEVICES), [P(DEVICES) if is_split else P() for is_split in split])
    stacked = launch(placement, stack, (P(EDGES), dims_of(sites)), out_dims)(edges, list(arrays))
    return jax.vmap(function, (0, [0 if is_split else None for is_split in split]))(*stacked)


def merge_shards(
    placement: Placement, function: Callable[[Stacked], Merged], stacked: Stacked, dims: object
) -> Merged:
    """Launches per-shard code on what `map_shards` stacked. Its results have the given `dims`."""

    def unstacked(shard: Stacked) -> Merged:
        return function(jax.tree.map(lambda array: array[0], shard))

    return launch(placement, unstacked, (P(DEVICES),), dims)(stacked)


def _with_shard_axis(tree: Stacked) -> Stacked:
    return jax.tree.map(lambda array: array[None], tree)
