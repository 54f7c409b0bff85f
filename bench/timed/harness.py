"""Checks that contenders agree, then times them in turn, so that all meet the same machine load."""

import dataclasses
import functools
import importlib.util
import math
import operator
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PEERS = ("tokamax", "torch")
"""Other libraries, which get rows where they are installed."""


@dataclasses.dataclass(frozen=True, eq=False)
class Contender:
    """One way to do a case's work.

    Attributes:
      name: Its row's label.
      run: Does the work once, waits for it, and returns a pytree of arrays.
      temp_bytes: Its compiled temporary memory, where that is known.
      compared: Whether its result must agree with the baseline's. A limit's need not.
      to_numpy: Converts one array of its result, if those are not JAX's.
    """

    name: str
    run: Callable[[], Any]
    temp_bytes: int | None = None
    compared: bool = True
    to_numpy: Callable[[Any], np.ndarray] | None = None


@dataclasses.dataclass(frozen=True)
class Case:
    """Contenders for the same work.

    Attributes:
      name: Its label.
      contenders: The baseline, and then the others.
      tolerance: How far each result may be from the baseline's, relative to its norm.
      with_chunk_size: Builds jaxce's contender for a given `chunk_size`, if the op takes one.
    """

    name: str
    contenders: list[Contender]
    tolerance: float = 1e-4
    with_chunk_size: Callable[[int], Contender] | None = None


@dataclasses.dataclass(frozen=True)
class Row:
    """One contender's figures.

    `time_ratio` is the median over rounds of its time / the baseline's. If the baseline failed,
    both ratios are None.
    """

    case: str
    contender: str
    seconds: float
    time_ratio: float | None
    temp_bytes: int | None
    temp_ratio: float | None


@dataclasses.dataclass(frozen=True)
class Gap:
    """Why a contender has no row, or a whole case if `contender` is None."""

    case: str
    contender: str | None
    reason: str
    failed: bool = True

    @classmethod
    def from_error(cls, case: str, contender: str | None, error: Exception) -> "Gap":
        first_line = str(error).partition("\n")[0]
        if isinstance(error, Unavailable):
            return cls(case, contender, first_line, failed=False)
        return cls(case, contender, f"{type(error).__name__}: {first_line}")


class Unavailable(Exception):
    """A peer is installed but cannot do this work here. That is reported, and is no failure."""


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def jitted(name: str, function: Callable[..., Any], *args: Any, compared: bool = True) -> Contender:
    """Compiles `function` for `args`. If memory runs out, the case loses only this row."""
    try:
        compiled = jax.jit(function).lower(*args).compile()
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        return _failing(name, error)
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


def attempt(name: str, build: Callable[[], Contender]) -> Contender:
    """Builds a contender called `name`. If that fails, the case loses only this row."""
    try:
        return dataclasses.replace(build(), name=name)
    except Exception as error:
        return _failing(name, error)


def fastest(name: str, spellings: Mapping[str, Contender]) -> Contender:
    """The spelling that wins one timed round, named in brackets. One that fails loses."""

    def seconds(spelling: str) -> float:
        try:
            return _seconds(spellings[spelling])
        except (jax.errors.JaxRuntimeError, MemoryError):
            return math.inf

    best = min(spellings, key=seconds)
    return dataclasses.replace(spellings[best], name=f"{name} ({best})")


def _failing(name: str, error: Exception) -> Contender:
    def run() -> None:
        raise error

    return Contender(name, run)


def with_sweep(case: Case, chunk_sizes: Sequence[int]) -> Case:
    """Adds a contender for each chunk size, if the case's op takes one."""
    if case.with_chunk_size is None:
        return case
    swept = [
        attempt(f"jaxce, chunk_size={size}", functools.partial(case.with_chunk_size, size))
        for size in chunk_sizes
    ]
    return dataclasses.replace(case, contenders=[*case.contenders, *swept])


def measure(case: Case, rounds: int) -> tuple[list[Row], list[Gap]]:
    """Times, `rounds` times each, the contenders that run and that agree with the baseline."""
    contenders, gaps = _sound_contenders(case)
    times: dict[Contender, list[float]] = {contender: [] for contender in contenders}
    for _ in range(rounds):
        for contender in list(times):
            try:
                times[contender].append(_seconds(contender))
            except Exception as error:  # Memory can run out on a later run than the first.
                gaps.append(Gap.from_error(case.name, contender.name, error))
                del times[contender]

    baseline = case.contenders[0]

    def row(contender: Contender) -> Row:
        seconds, temp_bytes = times[contender], contender.temp_bytes
        time_ratio = temp_ratio = None
        if baseline in times:
            time_ratio = statistics.median(map(operator.truediv, seconds, times[baseline]))
            if temp_bytes is not None and baseline.temp_bytes:
                temp_ratio = temp_bytes / baseline.temp_bytes
        median = statistics.median(seconds)
        return Row(case.name, contender.name, median, time_ratio, temp_bytes, temp_ratio)

    return [row(contender) for contender in times], gaps


def _seconds(contender: Contender) -> float:
    """The time of one run, once the previous contender no longer affects it."""
    if not on_accelerator():
        _wait_until_idle()
        return _repeat(contender, 0.02)
    # An accelerator changes its clock rate with its load, so the first runs are not counted.
    _repeat(contender, 0.25)
    return _repeat(contender, 0.25)


def _repeat(contender: Contender, seconds: float) -> float:
    """Runs `contender` for at least `seconds`, and returns the mean time of a run."""
    start, runs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or not runs:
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


def _sound_contenders(case: Case) -> tuple[list[Contender], list[Gap]]:
    """Runs each contender once, and sets aside those that raise or differ from the baseline.

    If the baseline raises, the first comparable contender that runs checks the rest in its place.
    """
    sound, gaps, expected = [], [], None
    for contender in case.contenders:
        try:
            if not contender.compared:
                contender.run()
            elif expected is None:
                reference, expected = contender.name, _results(contender)
            else:
                _check_agreement(_results(contender), expected, reference, case.tolerance)
        except Exception as error:
            gaps.append(Gap.from_error(case.name, contender.name, error))
        else:
            sound.append(contender)
    return sound, gaps


def _results(contender: Contender) -> list[jax.Array | np.ndarray]:
    arrays = jax.tree.leaves(contender.run())
    return arrays if contender.to_numpy is None else [contender.to_numpy(x) for x in arrays]


def _check_agreement(
    results: Sequence[jax.Array | np.ndarray],
    expected: Sequence[jax.Array | np.ndarray],
    reference: str,
    tolerance: float,
) -> None:
    shapes = [[x.shape for x in arrays] for arrays in (results, expected)]
    if shapes[0] != shapes[1]:
        raise AssertionError(f"its results have shapes {shapes[0]}, {reference}'s {shapes[1]}")
    for got, want in zip(results, expected, strict=True):
        if not (error := float(_relative_error(got, want))) <= tolerance:
            raise AssertionError(
                f"it differs from {reference} by {error:.2g} in an array of shape {want.shape}"
            )


@jax.jit  # On the device, since copying gigabytes to the host would take longer than the timing.
def _relative_error(got: jax.Array, want: jax.Array) -> jax.Array:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    distance = jnp.linalg.norm(got - want)
    return jnp.where(distance == 0, 0, distance / jnp.linalg.norm(want))
