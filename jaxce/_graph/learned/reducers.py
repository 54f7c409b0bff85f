"""Reducers of the messages that the caller's function returns."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.checks import is_floating
from jaxce._core.rows import keep_rows
from jaxce._graph.degrees import divide_among, in_degree
from jaxce._graph.edges import At, Edges
from jaxce._graph.learned.edge_pass import Pass, add_up, without_derivative
from jaxce._graph.learned.shards import Site, merge_shards
from jaxce._graph.sweep import Apply, collect
from jaxce._graph.winners import (
    Leaders,
    MinOrMax,
    Winners,
    find_leaders,
    only_winners,
    peak_of_devices,
    settle,
)
from jaxce._sharding.graph_rules import EDGES, NODES
from jaxce._sharding.launch import DEVICES, launch
from jaxce._sharding.varying import psum, vary, varying


def reduce(
    spec: Pass, edges: Edges, arrays: list[jax.Array], reduce_op: str, ties: str
) -> list[jax.Array]:
    """Reduces the results of `spec` that go to receivers, and returns the others for each edge."""
    if reduce_op == "min" or reduce_op == "max":
        return _extremes(
            spec, edges, arrays, "min" if reduce_op == "min" else "max", ties == "split"
        )
    degree = _in_degree(spec, edges) if reduce_op == "mean" else None
    totals = zip(spec.targets, _totals(spec, edges, arrays), strict=True)
    return [total if at is At.EDGE else divide_among(total, degree) for (at, _), total in totals]


def attend(spec: Pass, edges: Edges, arrays: list[jax.Array]) -> list[jax.Array]:
    """Weighs the results of `spec` after the first by the softmax of the first, and sums them."""

    def greatest(apply: Apply, size: int, edges: Edges, arrays: Sequence[jax.Array]) -> jax.Array:
        return collect(lambda *x: apply(*x)[:1], [At.RECEIVER], "max", size, edges, arrays)[0]

    # The shift cancels in the result, so it needs no derivative.
    peaks = without_derivative(spec, greatest, edges, arrays)
    merge = functools.partial(peak_of_devices, edges.axes, "max")
    at_nodes = spec.targets[0]
    peak = merge_shards(spec.placement, merge, peaks, at_nodes.dims)
    peak = vary(jnp.where(jnp.isneginf(peak), 0, peak), varying(edges))

    def weighted(real: jax.Array, peak: jax.Array, *rows: jax.Array) -> list[jax.Array]:
        scores, *values = spec.function(real, *rows)
        masked = jnp.isneginf(scores)
        # The select also keeps the function's last product and this subtraction from becoming one
        # multiply-add, whose result for a score of 1e9 would be far from 0 at the peak itself.
        weights = jnp.where(masked, 0, jnp.exp(jnp.where(masked, peak, scores) - peak))
        kept = [jnp.where(_align(masked, v), 0, v) for v in values]
        return [weights, *(_align(weights, v).astype(v.dtype) * v for v in kept)]

    shifted = dataclasses.replace(spec, function=weighted, sources=[at_nodes, *spec.sources])
    total, *sums = _totals(shifted, edges, [peak, *arrays])
    total = jnp.where(total == 0, 1, total)
    return [part / _align(total, part).astype(part.dtype) for part in sums]


def _extremes(
    spec: Pass, edges: Edges, arrays: list[jax.Array], op: MinOrMax, split_ties: bool
) -> list[jax.Array]:
    reduced = [site for site in spec.targets if site.at is At.RECEIVER]
    # Each device packs the marks of its own examples, and only it reads them.
    count, marks = len(reduced), [Site(At.EDGE, site.batched) for site in reduced]

    def lead(apply: Apply, size: int, edges: Edges, arrays: Sequence[jax.Array]) -> list[Leaders]:
        return find_leaders(lambda *x: apply(*x)[:count], op, size, edges, arrays)

    def settle_all(edges: Edges, leaders: list[Leaders]) -> list[Winners[jax.Array]]:
        shard = jax.tree.map(lambda array: array[0], leaders)
        return [settle(edges, op, split_ties, each) for each in shard]

    dims = [Winners(n.dims, e.dims, n.dims) for n, e in zip(reduced, marks, strict=True)]
    winners: list[Winners[jax.Array]] = launch(
        spec.placement, settle_all, (P(EDGES), P(DEVICES)), dims
    )(edges, without_derivative(spec, lead, edges, arrays))

    def winning(real: jax.Array, *rows: jax.Array) -> list[jax.Array]:
        results = spec.function(real, *rows[count:])
        return [*map(only_winners, rows[:count], results), *results[count:]]

    marked = dataclasses.replace(spec, function=winning, sources=[*marks, *spec.sources])
    totals = _totals(marked, edges, [w.marks for w in winners] + arrays)
    reached = _in_degree(spec, edges) > 0
    peaks = [
        with_derivative_of(w.peak, divide_among(total, w.ties)) if is_floating(total) else w.peak
        for w, total in zip(winners, totals, strict=False)
    ]
    return [keep_rows(reached, peak) for peak in peaks] + totals[count:]


def _totals(spec: Pass, edges: Edges, arrays: list[jax.Array]) -> list[jax.Array]:
    """Runs `add_up`, and also sums over the devices of the caller's `shard_map`."""
    axes = spec.placement.manual_axes(EDGES)
    totals = zip(spec.targets, add_up(spec, edges, arrays), strict=True)
    return [total if at is At.EDGE else psum(total, axes) for (at, _), total in totals]


def _in_degree(spec: Pass, edges: Edges) -> jax.Array:
    return launch(spec.placement, in_degree, (P(EDGES),), P(NODES))(edges)


def _align(scores: jax.Array, values: jax.Array) -> jax.Array:
    """Reshapes `scores` to broadcast against `values`, as `[E, batch]` to `[E, batch, 1]`."""
    if scores.ndim == values.ndim:
        return scores
    return scores.reshape((*scores.shape[:2], *[1] * values.ndim)[: values.ndim])
