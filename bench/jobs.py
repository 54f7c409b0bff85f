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
      is_mean: Whether it is a mean, for which a `scan` can form its gradients in the forward pass.
    """

    spellings: Iterable[str]
    rival: Callable[..., Any]
    fused: Callable[..., Any]
    is_mean: bool = False

    def rivals(self, tile: int | None) -> dict[str, Callable[..., Any]]:
        found = {name: functools.partial(self.rival, name, tile) for name in self.spellings}
        if tile and self.is_mean:
            found |= {f"{x}, eager": functools.partial(f, eagerly=True) for x, f in found.items()}
        return found


def cross_entropy(reduction: str = "mean", **options: Any) -> Job:
    def rival(spelling: str, tile: int | None, *arrays: jax.Array, eagerly: bool = False) -> Any:
        hidden, kernel, labels = arrays

        def loss(kernel: jax.Array, hidden: jax.Array, labels: jax.Array) -> jax.Array:
            return rivals.cross_entropy(spelling, hidden @ kernel, labels, **options)

        if reduction == "mean":
            return rivals.mean_over_tokens(tile, eagerly, loss, kernel, hidden, labels)
        return rivals.over_tokens(tile, functools.partial(loss, kernel), hidden, labels)

    def fused(size: int | None, *arrays: jax.Array, **storage: Any) -> Any:
        return jaxce.linear_cross_entropy(
            *arrays, reduction=reduction, chunk_size=size, **options, **storage
        )

    return Job(rivals.CROSS_ENTROPY, rival, fused, reduction == "mean")


def loss_of_whole_logits(hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    """Each token's loss by jaxce, on logits that the caller forms."""
    return jaxce.softmax_cross_entropy(hidden @ kernel, labels)


def mapped(function: Callable[..., jax.Array]) -> Job:
    """The mean of one token's `function`. Both sides run the same code, so it has one spelling."""

    def rival(_: str, tile: int | None, *arrays: jax.Array, eagerly: bool = False) -> Any:
        def loss(kernel: jax.Array, hidden: jax.Array, *rows: jax.Array) -> jax.Array:
            return jax.vmap(function)((hidden @ kernel).astype("float32"), *rows)

        return rivals.mean_over_tokens(tile, eagerly, loss, arrays[1], arrays[0], *arrays[2:])

    def fused(size: int | None, *arrays: jax.Array, **storage: Any) -> Any:
        logits, rows = jaxce.LazyLogits(*arrays[:2], **storage), arrays[2:]
        return jaxce.map_tokens(
            function, logits, *rows, mask=rows[0] >= 0, reduction="mean", chunk_size=size
        )

    return Job(["vmap"], rival, fused, True)


def lora() -> Job:
    """The mean loss of `hidden @ kernel + (hidden @ a) @ b`."""

    def rival(spelling: str, tile: int | None, *arrays: jax.Array, eagerly: bool = False) -> Any:
        hidden, a, b, kernel, labels = arrays

        def loss(adapter: Any, hidden: jax.Array, labels: jax.Array) -> jax.Array:
            logits = hidden @ kernel + (hidden @ adapter[0]) @ adapter[1]
            return rivals.cross_entropy(spelling, logits, labels)

        return rivals.mean_over_tokens(tile, eagerly, loss, (a, b), hidden, labels)

    def fused(size: int | None, *arrays: jax.Array, **storage: Any) -> Any:
        hidden, a, b, kernel, labels = arrays
        logits = jaxce.LazyLogits(hidden, kernel, low_rank=(a, b), **storage)
        return jaxce.softmax_cross_entropy(logits, labels, reduction="mean", chunk_size=size)

    return Job(rivals.CROSS_ENTROPY, rival, fused, True)


def distillation(divergence: str) -> Job:
    """The mean divergence. The arrays are the student's hidden states and kernel, then the same
    two of the teacher's."""

    def rival(spelling: str, tile: int | None, *arrays: jax.Array, eagerly: bool = False) -> Any:
        hidden, kernel, teacher_hidden, teacher_kernel = arrays

        def loss(kernel: jax.Array, hidden: jax.Array, teacher_hidden: jax.Array) -> jax.Array:
            teacher = teacher_hidden @ teacher_kernel
            return rivals.divergence(spelling, hidden @ kernel, teacher, divergence)

        return rivals.mean_over_tokens(tile, eagerly, loss, kernel, hidden, teacher_hidden)

    def fused(size: int | None, *arrays: jax.Array, **storage: Any) -> Any:
        student, teacher = (jaxce.LazyLogits(*x, **storage) for x in (arrays[:2], arrays[2:]))
        return jaxce.distillation_loss(
            student, teacher, divergence=divergence, reduction="mean", chunk_size=size
        )

    return Job(rivals.DIVERGENCE, rival, fused, True)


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


def samplers(top_p: float | None) -> dict[str, Callable[[jax.Array], jax.Array]]:
    """Ways to draw an id for each row of logits. jaxce's is the last."""

    def after(cut: Callable[..., jax.Array], logits: jax.Array) -> jax.Array:
        return jax.random.categorical(jax.random.key(0), cut(logits, top_p))

    cuts: dict[str, Callable[..., jax.Array]] = {"categorical": lambda logits, _: logits}
    if top_p is not None:
        cuts = {"bisection": rivals.top_p_by_bisection, "sort": rivals.top_p_by_sort}
    plain = {name: functools.partial(after, cut) for name, cut in cuts.items()}
    return plain | {"jaxce": lambda x: jaxce.sample(jax.random.key(0), x, top_p=top_p)[1]}
