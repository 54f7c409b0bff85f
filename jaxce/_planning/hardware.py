"""What the planner knows of a chip."""

import dataclasses
import numbers
from typing import Literal, TypeAlias

from jaxce._core.checks import as_choice

Exchange: TypeAlias = Literal["all-gather", "all-reduce", "all-to-all", "reduce-scatter"]

GPUS_PER_NODE = 8

_HOP_SECONDS = 1e-6
_GPU_MEMORY_SHARE = 0.75  # JAX's default for XLA_PYTHON_CLIENT_MEM_FRACTION.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """One JAX device, and its links to the others in a slice or node.

    Attributes:
      flops: Peak FLOP/s of matrix products.
      memory_bytes: Its memory, or the part of it that the head may use.
      memory_bandwidth: Bytes/s to and from that memory.
      link_bandwidth: Bytes/s of one link, in one direction.
      ring: True for chips joined in rings, as TPUs are, and False for a switch, as in a GPU node.

    Examples:
      >>> chip = jaxce.spmd.Hardware(
      ...     flops=4e14, memory_bytes=8e9, memory_bandwidth=2e12, link_bandwidth=9e10
      ... )
      >>> jaxce.spmd.plan(tokens=4096, hidden=512, classes=32000, num_devices=4, hardware=chip
      ... ).best.fits
      True
    """

    flops: float
    memory_bytes: float
    memory_bandwidth: float
    link_bandwidth: float
    ring: bool = True

    def __post_init__(self) -> None:
        for name in ("flops", "memory_bytes", "memory_bandwidth", "link_bandwidth"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise TypeError(f"{name} must be a number, got {value!r}.")
            if value <= 0 or value != value:  # math.isnan overflows on a huge integer.
                raise ValueError(f"{name} must be above 0, got {value}.")


# From "How to Scale Your Model" (jax-ml/scaling-book), but for TPU7x, which is from Google
# Cloud's page on it, and the B200's memory, which is as shipped. FLOP/s are those of bfloat16.
CHIPS = {
    name: Hardware(
        flops=flops,
        memory_bytes=size if ring else _GPU_MEMORY_SHARE * size,
        memory_bandwidth=rate,
        link_bandwidth=link,
        ring=ring,
    )
    for name, flops, size, rate, link, ring in [
        ("v4", 2.75e14, 32e9, 1.2e12, 4.5e10, True),
        ("v5e", 1.97e14, 16e9, 8.1e11, 4.5e10, True),
        ("v5p", 4.59e14, 96e9, 2.8e12, 9e10, True),
        ("v6e", 9.2e14, 32e9, 1.6e12, 9e10, True),
        # Half a chip, whose two devices share links of about 1e11.
        ("tpu7x", 1.15e15, 103e9, 3.69e12, 5e10, True),
        ("a100", 3.12e14, 80e9, 2.0e12, 3e11, False),
        ("h100", 9.9e14, 80e9, 3.35e12, 4.5e11, False),
        ("h200", 9.9e14, 141e9, 4.8e12, 4.5e11, False),
        ("b200", 2.25e15, 180e9, 7.7e12, 9e11, False),
    ]
}


def as_hardware(value: str | Hardware) -> Hardware:
    """Looks a chip's name up, in any letter case."""
    if isinstance(value, Hardware):
        return value
    return CHIPS[as_choice("hardware", value.lower() if isinstance(value, str) else value, CHIPS)]


def exchange_seconds(hardware: Hardware, kind: Exchange, size: int, devices: int) -> float:
    """The time of a collective whose larger side, operand or result, has `size` bytes a device."""
    steps = 2 if kind == "all-reduce" else 1  # A reduce-scatter, then an all-gather.
    if not hardware.ring:
        return steps * size * (devices - 1) / (devices * hardware.link_bandwidth)
    # An all-to-all's pieces go a quarter of the way round, on average.
    carried = size * devices / 4 if kind == "all-to-all" else size
    return steps * max(devices / 2 * _HOP_SECONDS, carried / (2 * hardware.link_bandwidth))
