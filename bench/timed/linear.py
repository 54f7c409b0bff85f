"""Value and gradient of the fused head, beside the best dense code, a `scan` and fused peers."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bench import jobs
from bench.timed.harness import (
    Case,
    Contender,
    Unavailable,
    attempt,
    fastest,
    from_torch,
    is_installed,
    jitted,
    on_accelerator,
)


class Shape(NamedTuple):
    tokens: int
    features: int
    classes: int
    dtype: str

    def __str__(self) -> str:
        return f"head {self.tokens} x {self.features} x {self.classes}, {self.dtype}"

    @property
    def tolerance(self) -> float:
        """bfloat16 keeps 8 bits. So does a TPU's default float32 product, and a GPU's keeps 11."""
        if self.dtype == "bfloat16" or jax.default_backend() == "tpu":
            return 2e-2
        return 2e-3 if on_accelerator() else 1e-4


def cases() -> dict[str, Callable[[], Case]]:
    if on_accelerator():
        main, gpt2 = (
            Shape(16_384, 4096, 128_256, "bfloat16"),
            Shape(16_384, 768, 50_257, "bfloat16"),
        )
        others = {"float32": gpt2._replace(dtype="float32")}
    else:
        main, gpt2 = Shape(4096, 256, 32_768, "float32"), Shape(1024, 768, 50_257, "float32")
        others = {
            "bfloat16": main._replace(dtype="bfloat16"),
            "GPT-2 in bfloat16": Shape(4096, 768, 50_304, "bfloat16"),
        }
    return {
        "mean": functools.partial(_mean, main),
        "unreduced": functools.partial(_unreduced, main),
        "scaling": functools.partial(_scaling, main),
        "GPT-2": functools.partial(_mean, gpt2),
        **{name: functools.partial(_mean, shape) for name, shape in others.items()},
    }


def operands(shape: Shape, seed: int = 0) -> tuple[jax.Array, jax.Array, jax.Array]:
    keys = jax.random.split(jax.random.key(seed), 3)
    hidden = jax.random.normal(keys[0], (shape.tokens, shape.features), shape.dtype)
    kernel = jax.random.normal(keys[1], (shape.features, shape.classes), shape.dtype)
    labels = jax.random.randint(keys[2], (shape.tokens,), 0, shape.classes)
    return hidden, kernel * shape.features**-0.5, labels


def step(name: str, loss: Callable[..., jax.Array], *args: Any, compared: bool = True) -> Contender:
    """The value of `loss`, and its gradients to the first two arguments."""
    return jitted(name, jax.value_and_grad(loss, (0, 1)), *args, compared=compared)


def weighted_step(name: str, function: Callable[..., jax.Array], *args: Any) -> Contender:
    """As `step`, for the sum of an unreduced result under random weights."""
    weights = jax.random.uniform(jax.random.key(1), jax.eval_shape(function, *args).shape)
    return step(name, lambda *args: (function(*args[:-1]) * args[-1]).sum(), *args, weights)


def compare(
    name: str,
    job: jobs.Job,
    build: Callable[..., Contender],
    args: Sequence[jax.Array],
    shape: Shape,
) -> Case:
    """The best dense code, the best `scan` and jaxce. `build`, such as `step`, compiles each."""

    def ours(chunk_size: int | None) -> Contender:
        return build("jaxce", functools.partial(job.fused, chunk_size), *args)

    def best(name: str, tile: int | None) -> Contender:
        return fastest(name, {key: build(key, f, *args) for key, f in job.rivals(tile).items()})

    tile = min(shape.tokens, 2048 if on_accelerator() else 512)
    contenders = [best("dense", None), best("scan", tile), ours(None)]
    if shape.dtype == "bfloat16":  # Only then does the dense code round its logits too.
        stored = functools.partial(job.fused, None, storage_dtype=jnp.bfloat16)
        contenders.append(build("jaxce, stored in bfloat16", stored, *args))
    return Case(name, contenders, shape.tolerance, ours)


def _mean(shape: Shape) -> Case:
    args = operands(shape)
    case = compare(f"{shape}, mean", jobs.cross_entropy(), step, args, shape)
    contenders = list(case.contenders)
    if is_installed("tokamax"):
        contenders.append(attempt("tokamax", lambda: _tokamax(*args)))
    if is_installed("torch"):
        contenders.append(attempt("PyTorch", lambda: _torch(*args)))
    return dataclasses.replace(case, contenders=[*contenders, _limit(shape)])


def _unreduced(shape: Shape) -> Case:
    args, job = operands(shape), jobs.cross_entropy("none")
    case = compare(f"{shape}, unreduced, then a weighted sum", job, weighted_step, args, shape)
    whole = weighted_step("jaxce, one chunk", functools.partial(job.fused, shape.tokens), *args)
    unfused = weighted_step("jaxce on whole logits", jobs.loss_of_whole_logits, *args)
    return dataclasses.replace(case, contenders=[*case.contenders, whole, unfused])


def _scaling(shape: Shape) -> Case:
    hidden, kernel, labels = operands(shape)
    sparse = jnp.where(jax.random.uniform(jax.random.key(1), labels.shape) < 0.75, -100, labels)
    longer = operands(shape._replace(tokens=10 * shape.tokens))
    mean = functools.partial(jobs.cross_entropy().fused, None)
    contenders = [
        step("jaxce", mean, hidden, kernel, labels),
        step("75% ignored", mean, hidden, kernel, sparse, compared=False),
        step("10 times the tokens", mean, *longer, compared=False),
    ]
    return Case(f"{shape}, mean, against itself", contenders)


def _limit(shape: Shape) -> Contender:
    """The three products' FLOPs, as square products of the size that is fastest here."""
    flops = 6 * shape.tokens * shape.features * shape.classes

    def squares(side: int, flops: float) -> Contender:
        # An orthogonal matrix keeps a chain of products away from overflow and from zeros.
        matrix = jax.random.orthogonal(jax.random.key(2), side).astype(shape.dtype)
        count = max(1, round(flops / (2 * side**3)))
        return jitted(
            f"limit: products of side {side}",
            lambda m: lax.fori_loop(0, count, lambda _, x: x @ m, m),
            matrix,
            compared=False,
        )

    def seconds_per_flop(side: int) -> float:
        count = max(1, round(flops / 16 / (2 * side**3)))
        trial, times = squares(side, count * 2 * side**3), []
        for _ in range(3):
            start = time.perf_counter()
            trial.run()
            times.append(time.perf_counter() - start)
        return min(times) / (count * side**3)

    sides = (2048, 4096) if on_accelerator() else (256, 512, 1024)
    return squares(min(sides, key=seconds_per_flop), flops)


def _tokamax(hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> Contender:
    import tokamax
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Or tokamax parses our command line.

    def loss(hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
        return tokamax.linear_softmax_cross_entropy_loss(
            hidden, labels, kernel, reduction="mean", implementation="chunked_xla"
        )

    try:
        return step("tokamax", loss, hidden, kernel, labels)
    except ValueError as error:  # Its releases for Python 3.11 have no "chunked_xla".
        raise Unavailable(f"tokamax {tokamax.__version__} says: {error}") from error


def _torch(hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> Contender:
    import torch

    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if device is None or (device == "cuda" and not torch.cuda.is_available()):
        raise Unavailable(f"PyTorch {torch.__version__} cannot use this {jax.default_backend()}")
    if not hasattr(torch.nn.functional, "linear_cross_entropy"):
        raise Unavailable(f"PyTorch {torch.__version__} has no linear_cross_entropy")
    dtype = getattr(torch, hidden.dtype.name)
    x, weight = (
        torch.tensor(np.asarray(a, np.float32, order="C")).to(device, dtype).requires_grad_()
        for a in (hidden, kernel.T)
    )
    target = torch.tensor(np.asarray(labels, np.int64), device=device)

    def step() -> Any:
        options = torch.nn.LinearCrossEntropyOptions()  # Without options it is not fused.
        loss = torch.nn.functional.linear_cross_entropy(x, weight, target, options=options)
        d_hidden, d_weight = torch.autograd.grad(loss, (x, weight))
        return loss, d_hidden, d_weight.T

    return from_torch("PyTorch", step)
