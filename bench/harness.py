"""Checks that contenders agree, then times them in turn so that they share the machine's moods."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to do a case's work.

    Attributes:
      name: Its row's label.
      run: Does the work once, waits for it, and returns a pytree of arrays.
      temp_bytes: Its compiled temporary memory, where that is known.
      compared: Whether its result must agree with the baseline's. A limit's need not.
      to_numpy: Converts one array of its result.
    """

    name: str
    run: Callable[[], Any]
    temp_bytes: int | None = None
    compared: bool = True
    to_numpy: Callable[[Any], np.ndarray] = np.asarray


@dataclasses.dataclass(frozen=True)
class Case:
    """Contenders for the same work. The first is the baseline."""

    name: str
    contenders: list[Contender]
    tolerance: float = 1e-4


@dataclasses.dataclass(frozen=True)
class Row:
    """One contender's figures. `time_ratio` is the median over rounds of its time / baseline's."""

    case: str
    contender: str
    seconds: float
    time_ratio: float
    temp_bytes: int | None
    temp_ratio: float | None


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def jitted(name: str, function: Callable[..., Any], *args: Any, compared: bool = True) -> Contender:
    """Compiles `function` for `args`."""
    compiled = jax.jit(function).lower(*args).compile()
    memory = compiled.memory_analysis()
    temp_bytes = None if memory is None else memory.temp_size_in_bytes
    return Contender(name, lambda: jax.block_until_ready(compiled(*args)), temp_bytes, compared)


def from_torch(name: str, function: Callable[[], Any]) -> Contender:
    """Wraps a function that returns PyTorch tensors."""
    import torch

    def run() -> Any:
        result = function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return result

    return Contender(name, run, to_numpy=lambda tensor: tensor.detach().float().cpu().numpy())


def measure(case: Case, rounds: int) -> list[Row]:
    """Times each contender `rounds` times, after a first run whose results are compared."""
    _check_agreement(case)
    times = [[_seconds(contender) for contender in case.contenders] for _ in range(rounds)]
    baseline_bytes = case.contenders[0].temp_bytes
    return [
        Row(
            case.name,
            c.name,
            seconds=statistics.median(each[i] for each in times),
            time_ratio=statistics.median(each[i] / each[0] for each in times),
            temp_bytes=c.temp_bytes,
            temp_ratio=(
                c.temp_bytes / baseline_bytes
                if c.temp_bytes is not None and baseline_bytes
                else None
            ),
        )
        for i, c in enumerate(case.contenders)
    ]


def _seconds(contender: Contender) -> float:
    """The time of one run. Short runs are repeated, so that the clock's grain does not show."""
    _wait_until_idle()
    start, runs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.02 or not runs:
        contender.run()
        runs += 1
    return elapsed / runs


def _wait_until_idle() -> None:
    """XLA frees memory after a result is ready, which would be billed to the next contender."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return


def _check_agreement(case: Case) -> None:
    def results(contender: Contender) -> list[np.ndarray]:
        return [contender.to_numpy(x).astype(np.float32) for x in jax.tree.leaves(contender.run())]

    baseline, *others = case.contenders
    expected = results(baseline)
    for contender in others:
        if not contender.compared:
            contender.run()
            continue
        for got, want in zip(results(contender), expected, strict=True):
            error = np.linalg.norm(got - want) / np.linalg.norm(want)
            if not error <= case.tolerance:
                raise AssertionError(
                    f"{case.name}: {contender.name} differs from {baseline.name} by {error:.2g} "
                    f"in an array of shape {want.shape}"
                )
