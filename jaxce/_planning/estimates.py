"""The planner's formulas: what one device holds, moves and computes for the mean and its gradient.

docs/planning.md gives them in words, with what they leave out.
"""

import dataclasses
from typing import NamedTuple

from jaxce._planning.hardware import Hardware, all_reduce_seconds

ROW_SUMS = 3
"""The sums for each token that class shards exchange: of exp(x), of t * x and of the target t."""

_LABEL_BYTES = 4


class AllReduce(NamedTuple):
    bytes: int
    devices: int
    trips: int = 1


@dataclasses.dataclass(frozen=True)
class Share:
    """One device's share of an output head.

    Attributes:
      tokens: Its tokens.
      features: The hidden size, which is never split.
      classes: Its classes, padding included.
      itemsize: Bytes per element of the hidden states and the kernel.
      batch_shards: How many devices hold the same classes.
      class_shards: How many hold the same tokens.
      chunk: How many tokens have logits at one time: all of them in the unfused loss.
    """

    tokens: int
    features: int
    classes: int
    itemsize: int
    batch_shards: int
    class_shards: int
    chunk: int

    @property
    def trips(self) -> int:
        return -(-self.tokens // self.chunk)

    @property
    def wide(self) -> int:
        """Bytes per element of logits, statistics and accumulators."""
        return max(self.itemsize, 4)

    @property
    def hidden(self) -> int:
        return self.tokens * self.features

    @property
    def kernel(self) -> int:
        return self.features * self.classes


def all_reduces(share: Share) -> list[AllReduce]:
    """The collectives of the forward and backward passes."""
    row = share.chunk * share.wide
    exchanges = [
        AllReduce(row, share.class_shards, share.trips),  # Each token's largest logit.
        AllReduce(ROW_SUMS * row, share.class_shards, share.trips),
        AllReduce(share.hidden * share.itemsize, share.class_shards),
        AllReduce(share.kernel * share.itemsize + 2 * share.wide, share.batch_shards),
    ]
    return [exchange for exchange in exchanges if exchange.devices > 1]


def memory_bytes(share: Share) -> int:
    """Arguments, gradients and temporaries."""
    operands = (share.hidden + share.kernel) * share.itemsize
    logits = share.chunk * share.classes * share.wide
    # A gradient is wide until it has been summed over chunks and devices.
    d_hidden, d_kernel = share.hidden * share.wide, share.kernel * share.wide
    if share.trips > 1:
        temporaries = logits + d_kernel + d_hidden + share.hidden * share.itemsize
    else:
        temporaries = max(logits, d_kernel * (share.batch_shards > 1))
        temporaries += d_hidden * (share.class_shards > 1)
    return 2 * operands + share.tokens * _LABEL_BYTES + temporaries


def seconds(share: Share, hardware: Hardware) -> float:
    """The products at their roofline, then the softmax's passes, then the collectives."""
    logits = share.tokens * share.classes * share.wide
    flops = 3 * 2 * share.tokens * share.kernel
    # Each chunk reads the kernel twice, and reads and writes its gradient's accumulator.
    gradient = 2 * share.wide if share.trips > 1 else share.itemsize
    kernel = share.trips * share.kernel * (2 * share.itemsize + gradient)
    traffic = 3 * logits + 3 * share.hidden * share.itemsize + kernel
    products = max(flops / hardware.flops, traffic / hardware.memory_bandwidth)
    softmax = 3 * logits / hardware.memory_bandwidth
    exchanges = sum(
        trips * all_reduce_seconds(hardware, size, devices)
        for size, devices, trips in all_reduces(share)
    )
    return products + softmax + exchanges
