"""Jobs on an output head, each written with jaxce and without it.

The benchmarks time these functions, and the compile report compiles them.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

import jaxce
from bench import rivals

OPTIONS: dict[str, Any] = {"soft_cap": 30.0, "label_smoothing": 0.1, "z_loss": 1e-4}
"""The options that large pre-training runs turn on."""


class Job(NamedTuple):
    """Functions of the same arrays, with the same results.

    Attributes:
      spellings: The names of the usual ways to write it without jaxce.
      rival: Takes a spelling first, and then the tokens in a tile of the `scan`, or None for the
        dense formula.
      fused: Takes jaxce's `chunk_size` first, and `storage_dtype` as a keyword.
    """

    spellings: Iterable[str]
    rival: Callable[..., Any]
    fused: Callable[..., Any]

    def rivals(self, tile: int | None) -> dict[str, Callable[..., Any]]:
        return {name: functools.partial(self.rival, name, tile) for name in self.spellings}


def cross_entropy(reduction: str = "mean", **options: Any) -> Job:
    def rival(spelling: str, tile: int | None, *arrays: jax.Array) -> Any:
        hidden, kernel, labels = arrays

        def loss(hidden: jax.Array, labels: jax.Array) -> jax.Array:
            return rivals.cross_entropy(spelling, hidden @ kernel, labels, **options)

        losses = rivals.over_tokens(tile, loss, hidden, labels)
        return losses.mean() if reduction == "mean" else losses

    def fused(size: int | None, *arrays: jax.Array, **storage: Any) -> Any:
        return jaxce.linear_cross_entropy(
            *arrays, reduction=reduction, chunk_size=size, **options, **storage
        )

    return Job(rivals.CROSS_ENTROPY, rival, fused)


def loss_of_whole_logits(hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    """Each token's loss by jaxce, on logits that the caller forms."""
    return jaxce.softmax_cross_entropy(hidden @ kernel, labels)


def mapped(function: Callable[..., jax.Array]) -> Job:
    """The mean of one token's `function`. Both sides run the same code, so it has one spelling."""

    def rival(_: str, tile: int | None, hidden: jax.Array, kernel: jax.Array, *rows: Any) -> Any:
        def loss(hidden: jax.Array, *rows: jax.Array) -> jax.Array:
            return jax.vmap(function)((hidden @ kernel).astype("float32"), *rows)

        return rivals.over_tokens(tile, loss, hidden, *rows).mean()

    def fused(size: int | None, *arrays: jax.Array, **storage: Any) -> Any:
        logits, rows = jaxce.LazyLogits(*arrays[:2], **storage), arrays[2:]
        return jaxce.map_tokens(
            function, logits, *rows, mask=rows[0] >= 0, reduction="mean", chunk_size=size
        )

    return Job(["vmap"], rival, fused)


def lora() -> Job:
    """The mean loss of `hidden @ kernel + (hidden @ a) @ b`."""

    def rival(spelling: str, tile: int | None, *arrays: jax.Array) -> Any:
        hidden, a, b, kernel, labels = arrays

        def loss(hidden: jax.Array, labels: jax.Array) -> jax.Array:
            return rivals.cross_entropy(spelling, hidden @ kernel + (hidden @ a) @ b, labels)

        return rivals.over_tokens(tile, loss, hidden, labels).mean()

    def fused(size: int | None, *arrays: jax.Array, **storage: Any) -> Any:
        hidden, a, b, kernel, labels = arrays
        logits = jaxce.LazyLogits(hidden, kernel, low_rank=(a, b), **storage)
        return jaxce.softmax_cross_entropy(logits, labels, reduction="mean", chunk_size=size)

    return Job(rivals.CROSS_ENTROPY, rival, fused)


def distillation(divergence: str) -> Job:
    """The mean divergence. The arrays are the student's hidden states and kernel, then the same
    two of the teacher's."""

    def rival(spelling: str, tile: int | None, *arrays: jax.Array) -> Any:
        hidden, kernel, teacher_hidden, teacher_kernel = arrays

        def loss(hidden: jax.Array, teacher_hidden: jax.Array) -> jax.Array:
            teacher = teacher_hidden @ teacher_kernel
            return rivals.divergence(spelling, hidden @ kernel, teacher, divergence)

        return rivals.over_tokens(tile, loss, hidden, teacher_hidden).mean()

    def fused(size: int | None, *arrays: jax.Array, **storage: Any) -> Any:
        student, teacher = (jaxce.LazyLogits(*x, **storage) for x in (arrays[:2], arrays[2:]))
        return jaxce.distillation_loss(
            student, teacher, divergence=divergence, reduction="mean", chunk_size=size
        )

    return Job(rivals.DIVERGENCE, rival, fused)


def log_probs() -> Job:
    def rival(spelling: str, tile: int | None, *arrays: jax.Array) -> Any:
        hidden, kernel, ids = arrays
        return rivals.over_tokens(
            tile, lambda h, ids: rivals.log_probs(spelling, h @ kernel, ids), hidden, ids
        )

    def fused(size: int | None, *arrays: jax.Array, **storage: Any) -> Any:
        hidden, kernel, ids = arrays
        return jaxce.log_probs(jaxce.LazyLogits(hidden, kernel, **storage), ids, chunk_size=size)

    return Job(rivals.SELECTION, rival, fused)


def top_k(k: int) -> Job:
    def rival(spelling: str, tile: int | None, hidden: jax.Array, kernel: jax.Array) -> Any:
        return rivals.over_tokens(tile, lambda h: rivals.top_k(spelling, h @ kernel, k), hidden)

    def fused(size: int | None, hidden: jax.Array, kernel: jax.Array, **storage: Any) -> Any:
        return jaxce.top_k(jaxce.LazyLogits(hidden, kernel, **storage), k, chunk_size=size)

    return Job(rivals.SELECTION, rival, fused)
