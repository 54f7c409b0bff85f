"""The planner's model: a chip, and what it holds, moves and computes for the mean's gradient.

docs/planning.md says what the formulas include and what they leave out.
"""

import dataclasses
import numbers
from typing import Literal, NamedTuple, TypeAlias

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
# A TPU's memory is counted in GiB, which gives the sizes in JAX's own table of TPUs.
CHIPS = {
    name: Hardware(
        flops=flops,
        memory_bytes=size if ring else _GPU_MEMORY_SHARE * size,
        memory_bandwidth=rate,
        link_bandwidth=link,
        ring=ring,
    )
    for name, flops, size, rate, link, ring in [
        ("v4", 2.75e14, 32 * 2**30, 1.2e12, 4.5e10, True),
        ("v5e", 1.97e14, 16 * 2**30, 8.1e11, 4.5e10, True),
        ("v5p", 4.59e14, 96 * 2**30, 2.8e12, 9e10, True),
        ("v6e", 9.2e14, 32 * 2**30, 1.6e12, 9e10, True),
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
      keeps_rows: Whether the fused loss keeps each token's gradient to its logits.
      group: How many devices pool their tokens, if the batch axis splits the kernel's rows.
    """

    tokens: int
    features: int
    classes: int
    itemsize: int
    batch_shards: int
    class_shards: int
    fused: bool
    chunk: int
    keeps_rows: bool
    group: int | None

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
    def own_tokens(self) -> int:
        """The tokens that it holds before and after the loss."""
        return self.tokens // (self.group or 1)

    @property
    def own_kernel(self) -> int:
        """The entries of the kernel that it holds before and after the loss."""
        return self.kernel * self.group // self.batch_shards if self.group else self.kernel


def wide_itemsize(itemsize: int) -> int:
    """Bytes per element of logits, statistics and running sums."""
    return max(itemsize, 4)


def transfers(share: Share, hardware: Hardware) -> list[Transfer]:
    """The collectives of the forward and backward passes."""
    batch, group, row = share.batch_shards, share.group or 1, share.chunk * share.wide
    # A GPU sums the gradients of a plain product before it narrows or slices them. A TPU does not.
    lean = share.fused or hardware.ring
    wire = share.itemsize if lean else share.wide
    # Each token's shift, its sum of exp(x), and its label's logit.
    sums = [row] * 3
    summed: Exchange = "reduce-scatter" if share.group and lean else "all-reduce"
    found = [
        Transfer("all-reduce", share.wide, batch),  # The mean's divisor.
        *(Transfer("all-reduce", size, share.class_shards, share.trips) for size in sums),
        Transfer("all-reduce", share.own_tokens * share.features * wire, share.class_shards),
        Transfer(summed, share.kernel * wire + share.wide, batch // group),  # With the loss.
    ]
    if share.group:
        token = share.features * share.itemsize + _LABEL_BYTES + _MASK_BYTES + share.wide
        found += [
            Transfer("all-gather", share.kernel * share.itemsize, batch // group),
            Transfer("all-gather", share.tokens * token, group),
            *(Transfer("all-gather", group * size, group, share.trips) for size in sums),
            Transfer("all-to-all", share.own_kernel * share.itemsize, group),
            Transfer("all-to-all", share.own_kernel * wire, group),
            Transfer("reduce-scatter", share.hidden * wire, group),
        ]
    return [transfer for transfer in found if transfer.devices > 1]


def memory_bytes(share: Share, hardware: Hardware) -> int:
    """Arguments, their gradients, and the temporaries."""
    operands = (share.own_tokens * share.features + share.own_kernel) * share.itemsize
    temporaries = _temporaries(share, hardware, share.own_kernel * share.itemsize)
    return 2 * operands + share.own_tokens * _LABEL_BYTES + temporaries


def _temporaries(share: Share, hardware: Hardware, result_bytes: int) -> int:
    """The bytes at the fullest moment, given the size of the kernel gradient's result."""
    logits = share.chunk * share.classes * share.wide
    # The fused loss keeps a chunk's exponentials, in the products' dtype, beside its logits.
    exponentials = share.chunk * share.classes * share.itemsize if share.fused else 0
    pools = share.own_tokens < share.tokens
    copies = (share.kernel * bool(share.group) + share.hidden * pools) * share.itemsize
    # A gradient that has yet to cross devices needs a buffer beside its result, unless a GPU can
    # sum it in place: that takes one of the result's dtype and shape.
    size = share.itemsize if share.fused else share.wide
    in_place = size == share.itemsize and not hardware.ring
    hidden_waits = pools or (share.class_shards > 1 and not in_place)
    kernel_waits = share.group is not None or (share.batch_shards > 1 and not in_place)
    hidden = share.hidden * size if hidden_waits else 0
    kernel = share.kernel * size if kernel_waits else 0

    def beside_the_result(*arrays: int) -> int:
        """The result is idle until the end, so the compiler puts in it the largest that fits."""
        return sum(arrays) - max((x for x in arrays if x <= result_bytes), default=0)

    if share.keeps_rows and share.trips > 1:
        rows = share.tokens * share.classes * share.itemsize
        return copies + rows + max(beside_the_result(logits, exponentials), hidden + kernel)
    if share.trips > 1:
        if not kernel_waits and share.itemsize == share.wide:  # The result holds the running sum.
            return logits + exponentials + hidden
        running_sum = share.kernel * share.wide
        return copies + beside_the_result(logits, exponentials) + hidden + running_sum
    while_summing_rows = beside_the_result(logits, max(exponentials, min(logits, _SCRATCH_BYTES)))
    d_logits = exponentials or logits  # With its exponentials, the fused loss needs no logits.
    if share.group:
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
    if share.keeps_rows:  # It reads the kernel once, and the backward pass is one chunk.
        kernel = (share.trips + 2) * share.kernel * share.itemsize
    traffic = logits + 2 * d_logits + 3 * share.hidden * share.itemsize + kernel
    products = max(flops / hardware.flops, traffic / hardware.memory_bandwidth)
    # The fused loss shifts by the label's logit, and so needs no pass for the maximum.
    reads, writes = 1 if share.fused else 3, 1 + 2 * (share.keeps_rows and share.trips > 1)
    softmax = (reads * logits + writes * d_logits) / hardware.memory_bandwidth
    exchanges = sum(
        trips * exchange_seconds(hardware, kind, size, devices)
        for kind, size, devices, trips in transfers(share, hardware)
    )
    return products + softmax + exchanges
