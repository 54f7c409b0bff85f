"""The planner's formulas: what one device holds, moves and computes for the mean and its gradient.

docs/planning.md says what they include and what they leave out.
"""

import dataclasses
from typing import Literal, NamedTuple

from jaxce._planning.hardware import Exchange, Hardware, exchange_seconds

ROW_SUMS = 3
"""The sums for each token that class shards exchange: of exp(x), of t * x and of the target t."""

_LABEL_BYTES = 4
_MASK_BYTES = 1
_SCRATCH_BYTES = 3 * 2**20  # Row sums work on one or two blocks of 2 MiB.


class Transfer(NamedTuple):
    """A collective. Its `bytes` are those of its operand or its result, whichever is larger."""

    kind: Exchange
    bytes: int
    devices: int
    trips: int = 1


@dataclasses.dataclass(frozen=True)
class Share:
    """The part of an output head that one device computes.

    Attributes:
      tokens: Its tokens, after any have been gathered.
      features: The whole hidden size.
      classes: Its classes, padding included, after any trade of rows for columns.
      itemsize: Bytes per element of the hidden states and the kernel.
      batch_shards: The size of the mesh's batch axis.
      class_shards: The size of its class axis.
      fused: Whether the loss is the fused one.
      chunk: How many tokens have logits at one time: all of them in the unfused loss.
      travels: What is gathered along the batch axis, if that splits the kernel's rows.
      second_pass: Whether the backward pass forms the exponentials from saved logits.
    """

    tokens: int
    features: int
    classes: int
    itemsize: int
    batch_shards: int
    class_shards: int
    fused: bool
    chunk: int
    travels: Literal["tokens", "kernel"] | None
    second_pass: bool

    @property
    def trips(self) -> int:
        return -(-self.tokens // self.chunk)

    @property
    def wide(self) -> int:
        return wide_itemsize(self.itemsize)

    @property
    def hidden(self) -> int:
        return self.tokens * self.features

    @property
    def kernel(self) -> int:
        return self.features * self.classes

    @property
    def same_tokens(self) -> int:
        """How many devices compute these tokens."""
        return self.class_shards * (self.batch_shards if self.travels == "tokens" else 1)


def wide_itemsize(itemsize: int) -> int:
    """Bytes per element of logits, statistics and running sums."""
    return max(itemsize, 4)


def transfers(share: Share, hardware: Hardware) -> list[Transfer]:
    """The collectives of the forward and backward passes."""
    batch, row = share.batch_shards, share.chunk * share.wide
    # A GPU sums the gradients of a plain product before it narrows or slices them. A TPU does not.
    lean = share.fused or hardware.ring
    wire = share.itemsize if lean else share.wide
    found = [
        Transfer("all-reduce", share.wide, batch),  # The mean's divisor.
        # Each token's shift and then its sums, of which the fused loss needs only that of exp(x).
        Transfer("all-reduce", row, share.same_tokens, share.trips),
        Transfer(
            "all-reduce", row if share.fused else ROW_SUMS * row, share.same_tokens, share.trips
        ),
    ]
    if share.travels == "tokens":
        token = share.features * share.itemsize + _LABEL_BYTES + _MASK_BYTES
        found += [
            Transfer("all-gather", share.tokens * token, batch),
            Transfer("all-to-all", share.kernel * share.itemsize, batch),
            Transfer("all-to-all", share.kernel * wire, batch),
            Transfer("reduce-scatter", share.hidden * wire, share.same_tokens),
        ]
    else:
        summed: Exchange = "reduce-scatter" if share.travels and lean else "all-reduce"
        found += [
            Transfer("all-reduce", share.hidden * wire, share.class_shards),
            Transfer(summed, share.kernel * wire + share.wide, batch),  # With the loss.
        ]
    if share.travels == "kernel":
        found.append(Transfer("all-gather", share.kernel * share.itemsize, batch))
    return [transfer for transfer in found if transfer.devices > 1]


def memory_bytes(share: Share, hardware: Hardware) -> int:
    """Arguments, their gradients, and the temporaries."""
    tokens = share.tokens // (share.batch_shards if share.travels == "tokens" else 1)
    kernel = share.kernel // (share.batch_shards if share.travels == "kernel" else 1)
    operands = (tokens * share.features + kernel) * share.itemsize
    temporaries = _temporaries(share, hardware, kernel * share.itemsize)
    return 2 * operands + tokens * _LABEL_BYTES + temporaries


def _temporaries(share: Share, hardware: Hardware, result_bytes: int) -> int:
    """The bytes at the fullest moment, given the size of the kernel gradient's result."""
    logits = share.chunk * share.classes * share.wide
    # The fused loss keeps a chunk's exponentials, in the products' dtype, beside its logits.
    exponentials = share.chunk * share.classes * share.itemsize if share.fused else 0
    arrived = {None: 0, "kernel": share.kernel, "tokens": share.kernel + share.hidden}
    copies = arrived[share.travels] * share.itemsize
    # A gradient that has yet to cross devices needs a buffer beside its result, unless a GPU can
    # sum it in place: that takes one of the result's dtype and shape.
    size = share.itemsize if share.fused else share.wide
    in_place = size == share.itemsize and not hardware.ring
    hidden_waits = share.travels == "tokens" or (share.class_shards > 1 and not in_place)
    kernel_waits = share.travels is not None or (share.batch_shards > 1 and not in_place)
    hidden = share.hidden * size if hidden_waits else 0
    kernel = share.kernel * size if kernel_waits else 0

    def beside_the_result(*arrays: int) -> int:
        """The result is idle until the end, so the compiler puts in it the largest that fits."""
        return sum(arrays) - max((x for x in arrays if x <= result_bytes), default=0)

    if share.trips > 1:
        if not kernel_waits and share.itemsize == share.wide:  # The result holds the running sum.
            return logits + exponentials + hidden
        running_sum = share.kernel * share.wide
        return copies + beside_the_result(logits, exponentials) + hidden + running_sum
    while_summing_rows = beside_the_result(logits, max(exponentials, min(logits, _SCRATCH_BYTES)))
    d_logits = exponentials or logits  # With its exponentials, the fused loss needs no logits.
    if share.travels:
        return copies + max(while_summing_rows, beside_the_result(d_logits) + hidden + kernel)
    # A kernel gradient that is no wider than its result is formed there, and summed from there.
    while_forming_gradients = d_logits + hidden + (kernel if size > share.itemsize else 0)
    return max(while_summing_rows, while_forming_gradients, hidden + kernel)


def seconds(share: Share, hardware: Hardware) -> float:
    """The products at their roofline, then the softmax's passes, then the collectives."""
    logits = share.tokens * share.classes * share.wide
    d_logits = share.tokens * share.classes * share.itemsize if share.fused else logits
    flops = 3 * 2 * share.tokens * share.kernel
    # Each chunk reads the kernel twice, and reads and writes its gradient's running sum.
    gradient = 2 * share.wide if share.trips > 1 else share.itemsize
    kernel = share.trips * share.kernel * (2 * share.itemsize + gradient)
    traffic = logits + 2 * d_logits + 3 * share.hidden * share.itemsize + kernel
    products = max(flops / hardware.flops, traffic / hardware.memory_bandwidth)
    # The fused loss shifts by the label's logit, and so needs no pass for the maximum.
    reads = 1 + share.second_pass + (not share.fused)
    softmax = (reads * logits + d_logits) / hardware.memory_bandwidth
    exchanges = sum(
        trips * exchange_seconds(hardware, kind, size, devices)
        for kind, size, devices, trips in transfers(share, hardware)
    )
    return products + softmax + exchanges
