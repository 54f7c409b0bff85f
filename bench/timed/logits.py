"""Value and gradient of the mean loss on logits, beside the best plain code."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

import jaxce
from bench import rivals
from bench.timed.harness import Case, Contender, fastest, jitted, on_accelerator


def cases() -> dict[str, Callable[[], Case]]:
    shape = (8192, 128_256) if on_accelerator() else (2048, 32_768)
    return {
        f"{dtype}{', smoothing 0.1' * bool(smoothing)}": functools.partial(
            _case, shape, dtype, smoothing
        )
        for dtype in ("float32", "bfloat16")
        for smoothing in (0.0, 0.1)
    }


def _case(shape: tuple[int, int], dtype: str, smoothing: float) -> Case:
    tokens, classes = shape
    logits = jax.random.normal(jax.random.key(0), shape, dtype)
    labels = jax.random.randint(jax.random.key(1), (tokens,), 0, classes)

    def theirs(spelling: str) -> Contender:
        def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
            return rivals.cross_entropy(spelling, logits, labels, label_smoothing=smoothing).mean()

        return jitted(spelling, jax.value_and_grad(loss), logits, labels)

    ours = functools.partial(
        jaxce.softmax_cross_entropy, label_smoothing=smoothing, reduction="mean"
    )
    return Case(
        f"logits {tokens} x {classes}, {dtype}{f', smoothing {smoothing}' * bool(smoothing)}",
        [
            fastest("dense", {spelling: theirs(spelling) for spelling in rivals.CROSS_ENTROPY}),
            jitted("jaxce", jax.value_and_grad(ours), logits, labels),
            jitted("limit: one pass", jnp.negative, logits, compared=False),
        ],
        # Two roundings to bfloat16's 8 bits may differ in the last.
        tolerance=1e-4 if dtype == "float32" else 2**-7,
    )
