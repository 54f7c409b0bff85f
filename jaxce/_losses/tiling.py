"""How much of the logits exists at a time on each platform, and the loop over those pieces."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Tiling(NamedTuple):
    """The fused loss takes `tokens` rows at a time, and of those `classes` columns at a time."""

    tokens: int
    classes: int


def default_tiling(
    platform: str,
    tokens: int,
    classes: int,
    chunk_size: int | None = None,
    *,
    holds_rows: bool = True,
) -> Tiling:
    """The fused loss's tiling for one device's share of the work, on "cpu", "gpu" or "tpu".

    `holds_rows` says that a chunk's logits are kept whole, rather than formed again tile by tile.
    """
    if platform == "cpu":
        limit = chunk_size or max(256 if holds_rows else 1024, 2**23 // classes)
        chunk = _even_chunk(tokens, limit, 8)
        # A tile's logits and their gradient stay in the cache between products.
        return Tiling(chunk, min(classes, max(32, 2**19 // max(chunk, 256) // 32 * 32)))
    # Each chunk reads and writes the float32 kernel gradient, which 2,048 tokens' products hide.
    limit = chunk_size or max(2048, 2**28 // classes // 256 * 256)
    return Tiling(_even_chunk(tokens, limit, 256), classes)


def _even_chunk(tokens: int, limit: int, multiple: int) -> int:
    """The smallest aligned size that needs no more chunks than `limit` does."""
    if tokens <= limit:
        return tokens
    chunks = -(-tokens // limit)
    return min(limit, -(-tokens // (chunks * multiple)) * multiple)


def sweep(
    body: Callable[[Any, Any, int, Any], tuple[Any, Any]],
    carry: Any,
    length: int,
    size: int,
    inputs: tuple[Any, Any] = (None, None),
) -> tuple[Any, tuple[Any, Any]]:
    """Scans `body(carry, start, size, input)` over `length` in steps of `size`.

    The last step, which may be shorter, runs outside the loop if it is or if it is the only one.
    Inputs and outputs are pairs: those of the loop, stacked, and that of such a last step.
    """
    steps, rest = divmod(length, size) if size < length else (0, length)
    stacked = last = None
    if steps:
        # Without the checkpoint, a second derivative would save every step's logits.
        step = jax.checkpoint(lambda carry, x: body(carry, x[0], size, x[1]), prevent_cse=False)
        starts = jnp.arange(steps, dtype=jnp.int32) * size
        carry, stacked = lax.scan(step, carry, (starts, inputs[0]))
    if rest:
        carry, last = body(carry, steps * size, rest, inputs[1])
    return carry, (stacked, last)
