"""`jaxce.sample` on one decoding step's logits, beside the usual ways to draw."""

import functools
from collections.abc import Callable

import jax

from bench import jobs
from bench.timed.harness import Case, jitted

SHAPE = 64, 147_456


def cases() -> dict[str, Callable[[], Case]]:
    return {
        "top-p": functools.partial(_case, 0.9),
        "no cut": functools.partial(_case, None),
    }


def _case(top_p: float | None) -> Case:
    """The contenders use their random numbers differently, so their ids are not compared."""
    logits = 3 * jax.random.normal(jax.random.key(0), SHAPE)
    samplers = jobs.samplers(top_p).items()
    return Case(
        f"sample from {SHAPE[0]} x {SHAPE[1]}, {f'top-p of {top_p}' if top_p else 'no cut'}",
        [jitted(name, function, logits, compared=False) for name, function in samplers],
    )
