"""The loop over one device's edges: read a chunk's rows, apply a function, write its results."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._core.checks import is_floating, is_integer
from jaxce._graph.chunk_sizes import with_chunk_size
from jaxce._graph.edges import At, Chunk, Combine, Edges, Input
from jaxce._sharding.varying import psum, vary, varying

Carry = TypeVar("Carry")


def sweep(
    edges: Edges,
    function: Callable[..., jax.Array],
    inputs: Sequence[Input],
    to: At,
    combine: Combine = "add",
) -> jax.Array:
    """Applies `function` to the inputs' rows for each edge, and collects its results.

    Args:
      edges: The edges to visit.
      function: Maps an array `[chunk, ...]` for each input to one result `[chunk, ...]`. JAX
        keeps it beyond this call, so a traced array that it closed over would leak.
      inputs: Arrays, and which of their rows to read. A sender out of range reads NaN.
      to: The row that an edge's result goes to. At `At.EDGE`, padding gets 0.
      combine: How the results of edges that share a node are combined.

    Returns:
      The results of this device's edges only.
    """
    places, arrays = zip(*inputs, strict=True)

    def apply(chunk: Chunk, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [function(*map(chunk.read, places, arrays))]

    return run_chunked(
        functools.partial(collect, apply, [to], combine), apply, edges, list(arrays)
    )[0]


def sum_at_receivers(
    edges: Edges, function: Callable[..., jax.Array], inputs: Sequence[Input]
) -> jax.Array:
    """Adds up `function` of the inputs' rows at each receiver, over the edges of every device."""
    return psum(sweep(edges, function, inputs, At.RECEIVER), edges.axes)


Apply = Callable[[Chunk, Sequence[jax.Array]], Sequence[jax.Array]]
"""Reads a chunk's rows of some arrays, and returns its results."""


def run_chunked(
    loop: Callable[[int, Edges, Sequence[jax.Array]], Carry],
    apply: Apply,
    edges: Edges,
    arrays: Sequence[jax.Array],
) -> Carry:
    """Runs a `loop` over `apply` with a chunk size that suits the widest row read or written."""
    # Typing an array as varying has a sum over devices as its derivative. Done here, before the
    # loop, that sum runs once, and not for each chunk.
    edges, arrays = vary((edges, arrays), varying(edges, arrays))
    results = result_types(apply, edges.count, edges, arrays)
    shapes = [array.shape for array in arrays] + [result.shape for result in results]
    width = max(math.prod(shape[1:]) for shape in shapes)
    return with_chunk_size(loop, edges, arrays, width)


def collect(
    apply: Apply,
    targets: Sequence[At],
    combine: Combine,
    size: int,
    edges: Edges,
    arrays: Sequence[jax.Array],
) -> list[jax.Array]:
    """Combines each result of `apply` at its target, over all chunks of `size` edges."""
    results = result_types(apply, size, edges, arrays)
    totals = [
        empty_total(edges, at, combine, result) for at, result in zip(targets, results, strict=True)
    ]
    if size < edges.count:
        totals = [
            _unshared(total, arrays) if at is At.EDGE else total
            for at, total in zip(targets, totals, strict=True)
        ]

    def step(chunk: Chunk, totals: list[jax.Array]) -> list[jax.Array]:
        updates = zip(targets, totals, apply(chunk, arrays), strict=True)
        return [chunk.write(at, combine, total, rows) for at, total, rows in updates]

    totals = fold(edges, size, step, totals)
    return [_add_copies(edges, at, total) for at, total in zip(targets, totals, strict=True)]


def fold(edges: Edges, size: int, step: Callable[[Chunk, Carry], Carry], carry: Carry) -> Carry:
    """Passes `carry` through `step` for each chunk, from the last chunk to the first.

    The last chunk writes zeros for the edges that it shares with the chunk before it. That chunk
    runs later, and replaces them with the right rows.
    """

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def visit(carry: Carry, first: jax.Array | int) -> tuple[Carry, None]:
        return step(Chunk(edges, first, size), carry), None

    if size == edges.count:
        return visit(carry, 0)[0]
    firsts = jnp.arange(0, edges.count, size, dtype=jnp.int32)
    return lax.scan(lambda c, first: visit(c, _on_all_cores(first)), carry, firsts, reverse=True)[0]


def _on_all_cores(counter: jax.Array) -> jax.Array:
    """Returns a loop's `counter`, in a way that keeps the loop's kernels on every CPU core.

    The CPU back end of JAX 0.12.1 compiles a loop of gathers and scatters into one function, which
    runs on a single core. It leaves a loop alone if that holds a sort.
    """
    if jax.__version_info__ != (0, 12, 1):
        return counter
    return lax.platform_dependent(
        counter, cpu=lambda i: lax.sort(jnp.stack([i, i]))[0], default=lambda i: i
    )


def result_types(
    apply: Apply, size: int, edges: Edges, arrays: Sequence[jax.Array]
) -> list[jax.core.ShapedArray]:
    """The types of what `apply` returns for a chunk of `size` edges."""
    return jax.make_jaxpr(lambda: apply(Chunk(edges, 0, size), arrays))().out_avals


def empty_total(edges: Edges, at: At, combine: Combine, result: jax.core.ShapedArray) -> jax.Array:
    """The array into which `Chunk.write` combines results of one type, before the first chunk."""
    shape, axes = result.shape, result.manual_axis_type.varying
    if at is not At.SHARED:
        rounds = combine == "add" and at is not At.EDGE and is_floating(result)
        copies = _copies(edges.count, edges.rows(at), math.prod(shape[1:])) if rounds else 1
        shape, axes = (copies * edges.rows(at), *shape[1:]), axes | varying(edges)
    return vary(jnp.full(shape, _identity(combine, result.dtype), result.dtype), axes)


def _copies(count: int, nodes: int, width: int) -> int:
    """How many running sums to keep for each node. Its edges take turns among them.

    One running sum drifts: in float32, four million times 0.1 comes out 4% short. With few nodes,
    more sums cost little, so we keep enough that each adds up at most 4,096 edges.
    """
    enough = -(-count // 4096)
    cheap_to_add_up = count // max(64 * nodes, 1)
    fit_the_cache = 2**18 // max(nodes * width, 1)
    return max(1, min(enough, cheap_to_add_up, fit_the_cache))


def _add_copies(edges: Edges, at: At, total: jax.Array) -> jax.Array:
    if at is At.SHARED or len(total) == edges.rows(at):
        return total
    return total.reshape(len(total) // edges.rows(at), edges.rows(at), *total.shape[1:]).sum(0)


def _unshared(total: jax.Array, arrays: Sequence[jax.Array]) -> jax.Array:
    """An array like `total`, filled with a value that depends on `arrays`.

    Every row will be overwritten, so the value does not matter. If it were a constant, XLA would
    keep one more array of this size alive, for all the sweeps in a program to copy.
    """
    corners = [
        lax.stop_gradient(array)[(0,) * array.ndim].astype(jnp.float32)
        for array in arrays
        if array.size
        and (is_floating(array) or is_integer(array))
        and varying(array) <= varying(total)
    ]
    return vary(
        jnp.broadcast_to(jnp.asarray(sum(corners), total.dtype), total.shape), varying(total)
    )


def _identity(combine: Combine, dtype: jnp.dtype) -> float:
    if combine == "add":
        return 0
    if jnp.issubdtype(dtype, jnp.floating):
        return math.inf if combine == "min" else -math.inf
    return jnp.iinfo(dtype).max if combine == "min" else jnp.iinfo(dtype).min
