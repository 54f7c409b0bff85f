"""What the losses promise on an accelerator, as bounds on compiled figures."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from bench.compiled.cases import BASELINE, CASES, LLAMA, ONE_CHUNK, STORED
from bench.compiled.targets import Row

_BFLOAT16_BYTES, _FLOAT32_BYTES = 2, 4
_REDUCTIONS = ("all-reduce", "reduce-scatter")

_TIME_RATIOS = {
    "v5e": {
        ("llama 1x1", "fused"): 1.05,
        ("llama 1x1 options", "fused"): 1.0,
        ("llama 1x1 unreduced", "fused"): 1.4,
        ("llama 1x1 unreduced", "fused, one chunk"): 1.05,
        ("kl 1x1", "fused"): 1.15,
    },
    "v6e": {("llama 1x1", "fused"): 1.25},
}
"""For each TPU, the most that a contender's estimated time may be, over the best plain code's."""

_H100 = {
    "llama 1x1": {"fused": (1.02, 2.7), STORED: (0.98, 1.2)},
    "llama 1x1 4096 tokens": {"fused": (1.05, 1.3)},
    "small 1x1": {"fused": (1.0, 2.5), STORED: (0.92, 1.4)},
    "gemma 8x1 fsdp": {"fused": (1.03, 2.4, 0.3), STORED: (1.0, 1.7, 0.3)},
    "llama 8x1 fsdp": {"fused": (1.04, 2.2, 0.55), STORED: (1.01, 1.9, 0.55)},
    "gemma 256x1 fsdp": {"fused": (1.02, 2.8, 0.4), STORED: (1.0, 2.4, 0.3)},
    "qwen 64x1 fsdp": {"fused": (1.06, 1.2, 0.5)},
    "llama 64x1 fsdp": {"fused": (1.03, 2.0, 0.75)},
    "llama 1x1 unreduced frozen": {"fused": (1.03, 2.0), STORED: (0.99, 1.3)},
    "llama 1x1 unreduced": {"fused": (1.40, 2.7), ONE_CHUNK: (1.05, 4.5)},
    "llama 1x1 unreduced 4096 tokens": {"fused": (1.05, 1.5)},
    "llama 1x1 unreduced 8192 tokens": {"fused": (1.05, 2.5)},
    "llama 1x1 unreduced 65536 tokens": {"fused": (1.38, 3.0)},
    "jsd 1x1": {"fused": (1.05, 4.0), STORED: (0.92, 2.0)},
    "ppo 1x1": {"fused": (1.12, 3.0), STORED: (1.03, 1.5)},
    "ppo 1x1 log_softmax": {"fused": (1.12, 3.7), STORED: (1.03, 1.7)},
    "ppo 1x1 one-hot": {"fused": (1.12, 3.0), STORED: (1.03, 1.5)},
    "ppo 8x1 fsdp": {"fused": (1.12, 3.5, 0.4)},
    "ppo 256x1 fsdp": {"fused": (1.12, 4.0, 0.5)},
}
"""The same for an H100, then the most temporaries in GiB, and on a mesh the share of bytes sent."""

_GIB_BEFORE_JAX_0_12 = {
    ("llama 1x1 4096 tokens", "fused"): 1.6,
    ("llama 1x1 unreduced", ONE_CHUNK): 8.0,
    ("llama 1x1 unreduced 4096 tokens", "fused"): 1.6,
    ("llama 1x1 unreduced 8192 tokens", "fused"): 3.1,
}
"""That compiler copies the first half of the kept rows, for a batch that ignores the rest."""

_TEMPORARY_GIB = {"llama 1x1": 3.6, "kl 1x1": 4.0}


class Bound(NamedTuple):
    claim: str
    value: float
    low: float
    high: float

    @property
    def limit(self) -> float:
        """The lower limit if the value is below it, and otherwise the upper one."""
        return self.low if self.value < self.low else self.high

    @property
    def holds(self) -> bool:
        return self.low <= self.value <= self.high


def bounds(chip: str, row: Callable[[str, str], Row]) -> Iterator[Bound]:
    """Evaluates each bound. `row(case, contender)` gives the fastest spelling on `chip`."""
    if chip == "h100":
        yield from _h100_bounds(row)
    else:
        for (name, contender), most in _TIME_RATIOS[chip].items():
            yield _time(name, contender, row, most)
    for name, most in _TEMPORARY_GIB.items():
        yield Bound(f"{name}: temporaries in GiB", row(name, "fused").temp_bytes / 2**30, 0, most)

    plain, fused = row("llama 1x1", BASELINE), row("llama 1x1", "fused")
    growth = row("llama 1x1 4x tokens", "fused").temp_bytes - fused.temp_bytes
    arrays = growth / (LLAMA.tokens * LLAMA.hidden * _FLOAT32_BYTES)
    yield Bound("llama 1x1: growth at 4x tokens, in float32 [tokens, D]", arrays, -math.inf, 4)

    logits_bytes = LLAMA.tokens * LLAMA.classes * _BFLOAT16_BYTES
    for name in ("logits 1x1", "logits 1x1 smoothing"):
        share = row(name, "jaxce").temp_bytes / logits_bytes
        yield Bound(f"{name}: temporaries / logits", share, 0, 0.02)

    for name in ("logits 2x2 smoothing", "probabilities 2x2", "label_smooth 2x2"):
        yield Bound(f"{name}: bytes gathered", _gathered(row(name, "jaxce")), 0, 0)
    for name in ("kl 2x2", "log_probs 2x2"):
        yield Bound(f"{name}: bytes gathered", _gathered(row(name, "fused")), 0, 0)

    for name in ("llama 1x1", "llama 1x4", "llama 2x2", "llama 2x2 fsdp"):
        yield from _head_bounds(name, row, plain.flops)


def _h100_bounds(row: Callable[[str, str], Row]) -> Iterator[Bound]:
    for name, limits in _H100.items():
        for contender, (most_time, most_gib, *most_sent) in limits.items():
            yield _time(name, contender, row, most_time)
            if jax.__version_info__ < (0, 12):
                most_gib = _GIB_BEFORE_JAX_0_12.get((name, contender), most_gib)
            gib = row(name, contender).temp_bytes / 2**30
            yield Bound(f"{name}: temporaries in GiB, {contender}", gib, 0, most_gib)
            yield from (_traffic(name, contender, row, most) for most in most_sent)


def _time(name: str, contender: str, row: Callable[[str, str], Row], most: float) -> Bound:
    ratio = row(name, contender).seconds / row(name, BASELINE).seconds
    # The products alone take most of the baseline's time. Below half, some were not counted.
    return Bound(f"{name}: estimated time / plain's, {contender}", ratio, 0.5, most)


def _traffic(name: str, contender: str, row: Callable[[str, str], Row], most: float = 1) -> Bound:
    ratio = row(name, contender).bytes_sent / row(name, BASELINE).bytes_sent
    # A kernel that is split by rows costs some traffic. Near 0, collectives were missed.
    return Bound(f"{name}: bytes sent / plain's, {contender}", ratio, 0.05, most)


def _head_bounds(name: str, row: Callable[[str, str], Row], plain_flops: int) -> Iterator[Bound]:
    case, fused = CASES[name], row(name, "fused")
    batch_shards, class_shards = case.mesh
    # Below 1, products or loop trips were missed in the reading.
    flops = fused.flops * batch_shards * class_shards / plain_flops
    yield Bound(f"{name}: product FLOPs / plain's", flops, 1, 1.05)

    if case.head is None:  # Under FSDP, either the kernel or the tokens may travel.
        yield _traffic(name, "fused", row)
        return

    yield Bound(f"{name}: bytes gathered", _gathered(fused), 0, 0)
    kernel_bytes = LLAMA.hidden * LLAMA.classes // class_shards * _BFLOAT16_BYTES
    if batch_shards > 1:
        sums = sum(
            runs
            for kind, size, runs in fused.collectives
            if kind in _REDUCTIONS and size >= kernel_bytes // batch_shards
        )
        yield Bound(f"{name}: reductions of the kernel gradient", sums, 1, 1)

    for contender in ("fused", "unfused"):
        figures = row(name, contender)
        ratio = figures.planned_bytes / figures.memory_bytes
        yield Bound(f"{name}: planned / compiled memory, {contender}", ratio, 0.75, 1.25)


def _gathered(row: Row) -> int:
    return sum(size * runs for kind, size, runs in row.collectives if kind not in _REDUCTIONS)
