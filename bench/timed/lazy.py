"""The ops on `LazyLogits`, beside the best dense code and a `scan` over tiles of tokens."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from bench import jobs, rivals
from bench.timed.harness import Case, Contender, jitted, on_accelerator
from bench.timed.linear import Shape, compare, operands, step, weighted_step

TOP = 64


def cases() -> dict[str, Callable[[], Case]]:
    if on_accelerator():
        shape = Shape(16_384, 4096, 128_256, "bfloat16")
    else:
        shape = Shape(2048, 256, 32_768, "float32")
    return {
        "distillation, kl": functools.partial(_distillation, shape, "kl"),
        "distillation, jsd": functools.partial(_distillation, shape, "jsd"),
        "log_probs": functools.partial(_log_probs, shape),
        "log_probs of one id": functools.partial(_one_id, shape),
        "top_k": functools.partial(_top_k, shape),
        "map_tokens": functools.partial(_ppo, shape._replace(tokens=max(shape.tokens, 4096))),
    }


def _distillation(teacher: Shape, divergence: str) -> Case:
    """The student has half the teacher's features, and only the student gets gradients."""
    student = teacher._replace(features=teacher.features // 2)
    arrays = *operands(student)[:2], *operands(teacher, seed=1)[:2]
    name = f"{student}, {divergence} from a frozen teacher of {teacher.features}"
    return compare(name, jobs.distillation(divergence), step, arrays, student)


def _log_probs(shape: Shape) -> Case:
    hidden, kernel, _ = operands(shape)
    ids = jax.random.randint(jax.random.key(1), (shape.tokens, TOP), 0, shape.classes)
    name = f"{shape}, log_probs of {TOP} ids"
    return compare(name, jobs.log_probs(), weighted_step, (hidden, kernel, ids), shape)


def _one_id(shape: Shape) -> Case:
    def by_log_probs(hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
        return -jobs.log_probs().fused(None, hidden, kernel, labels[:, None])[:, 0]

    arrays = operands(shape)
    loss = functools.partial(jobs.cross_entropy("none").fused, None)
    contenders = [
        weighted_step("jaxce", loss, *arrays),
        weighted_step("log_probs", by_log_probs, *arrays),
    ]
    name = f"{shape}, log_probs of one id, against the unreduced loss"
    return Case(name, contenders, shape.tolerance)


def _ppo(shape: Shape) -> Case:
    """The old log-probabilities are near the new, so that some tokens are clipped and some not."""
    noise = jax.random.normal(jax.random.key(1), (2, shape.tokens))
    arrays = *operands(shape), noise[0] - math.log(shape.classes), noise[1]
    return compare(f"{shape}, PPO by map_tokens", jobs.mapped(rivals.ppo), step, arrays, shape)


def _top_k(shape: Shape) -> Case:
    def forward(name: str, top_k: Callable[..., Any], *arrays: jax.Array) -> Contender:
        def comparable(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
            # Near ties may be ranked either way, so the ids are computed but not compared.
            log_probs, ids = top_k(*arrays)
            return log_probs, ids >= 0

        return jitted(name, comparable, *arrays)

    name = f"{shape}, top_k of {TOP}, no gradient"
    return compare(name, jobs.top_k(TOP), forward, operands(shape)[:2], shape)
