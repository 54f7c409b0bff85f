"""How many edges a chunk holds, on each platform and under `vmap`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.checks import is_floating
from jaxce._core.platforms import on_platform
from jaxce._graph.edges import Edges

Result = TypeVar("Result")
EdgeLoop = Callable[[int, Edges, Sequence[jax.Array]], Result]

DEFAULT_CHUNKS = {"cpu": (2**18, 1), "tpu": (2**24, 128), "default": (2**26, 1)}
"""For each platform: how many entries (edges times features) a chunk holds, and a least row width.

On a CPU a chunk should fit the cache. On an accelerator it should be large, so that few kernels are
launched. A TPU pads each row to 128 lanes, so a narrower row counts as that wide.
"""

LEARNED_CHUNKS = DEFAULT_CHUNKS | {"cpu": (2**20, 64)}
"""The same for a message function, whose matrix products need more rows to run at full speed."""


def default_sizes(
    count: int,
    width: int,
    examples: int = 1,
    budgets: Mapping[str, tuple[int, int]] = DEFAULT_CHUNKS,
) -> dict[str, int]:
    """By platform, how many of `count` edges with `width` features make a chunk."""
    return {
        platform: min(count, max(1, elements // (max(width, narrowest) * max(examples, 1))))
        for platform, (elements, narrowest) in budgets.items()
    }


def chunk_sizes(edges: Edges, width: int, examples: int = 1) -> dict[str, int]:
    """By platform, the caller's chunk size or the default."""
    if edges.chunk_size:
        return dict.fromkeys(DEFAULT_CHUNKS, min(edges.count, edges.chunk_size))
    return default_sizes(edges.count, width, examples)


def with_chunk_size(
    loop: EdgeLoop[Result], edges: Edges, arrays: Sequence[jax.Array], width: int
) -> Result:
    """Returns `loop(size, edges, arrays)`, with the caller's chunk size or the default.

    Under `vmap`, the examples share one default chunk. `loop` may close over no traced value.
    """
    return _sized(loop, width, 1)(edges, list(arrays))


def _sized(loop: EdgeLoop[Result], width: int, examples: int) -> Callable[..., Result]:
    @jax.jit  # So that the loop is traced once for all its uses below.
    def plain(edges: Edges, arrays: Sequence[jax.Array]) -> Result:
        sizes = chunk_sizes(edges, width, examples)
        return on_platform(sizes, lambda size: loop(size, edges, arrays))

    # vmap calls this in place of `plain`, which tells us how many examples share the chunk.
    def batched(batch: int, mapped: list, *operands: object) -> tuple[Result, object]:
        def each(size: int, edges: Edges, arrays: Sequence[jax.Array]) -> Result:
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped)
            return jax.vmap(functools.partial(loop, size), axes)(edges, arrays)

        result = _sized(each, width, examples * batch)(*operands)
        return result, jax.tree.map(lambda _: True, result)

    sees_vmap = custom_vmap(plain)
    sees_vmap.def_vmap(batched)

    # custom_vmap cannot be transposed, so derivatives go through the plain loop. The custom_jvp
    # hides that loop from a caller's checkpoint policy, which would save values of every chunk.
    @jax.custom_jvp
    def run(edges: Edges, arrays: Sequence[jax.Array]) -> Result:
        return jax.tree.map(
            lambda value, twin: with_derivative_of(value, twin) if is_floating(value) else value,
            sees_vmap(edges, lax.stop_gradient(arrays)),
            plain(edges, arrays),
        )

    def derivative(primals: tuple, tangents: tuple) -> tuple[Result, Result]:
        edges, arrays = primals
        moving = {i: t for i, t in enumerate(tangents[1]) if not isinstance(t, SymbolicZero)}
        _, moves = jax.jvp(
            lambda moved: plain(edges, [moved.get(i, array) for i, array in enumerate(arrays)]),
            [{i: arrays[i] for i in moving}],
            [moving],
        )
        # The plain loop's value will not do: a caller's scan would split that loop, and store for
        # all chunks whatever does not change from one of its own steps to the next.
        return run(edges, arrays), moves

    run.defjvp(derivative, symbolic_zeros=True)
    return run
