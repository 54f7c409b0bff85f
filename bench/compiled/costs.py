"""Adds up what a compiled program computes and moves, and estimates how long that takes.

XLA's own `cost_analysis()` counts a loop's body once, and gives nothing for a GPU that is absent.
"""

import dataclasses
import math
import re
from typing import NamedTuple

from jaxce._spmd.hlo import Computation, Instruction, Program

_CONTROL = {"while", "call", "conditional"}
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
    "fusion-done",
}
_SLICES = {"slice", "dynamic-slice", "gather"}
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # The operand that holds the new values.


class Product(NamedTuple):
    flops: int
    operand_bits: int


class Costs(NamedTuple):
    """What a kernel or a whole program takes.

    Attributes:
      flops: Of the matrix products only.
      bytes: Read and written by kernels.
      seconds: An estimate, by one of the clocks below.
    """

    flops: int = 0
    bytes: int = 0
    seconds: float = 0.0


class TpuClock(NamedTuple):
    """Takes the compiler's own estimate. It gives none for gathers, sorts and collectives."""

    hertz: float

    def seconds(self, kernel: Instruction, products: list[Product], bytes_accessed: int) -> float:
        match = re.search(r'"estimated_cycles":"(\d+)"', kernel.attributes)
        return int(match[1]) / self.hertz if match else 0.0


class GpuClock(NamedTuple):
    """Charges a kernel for its products or for its memory traffic, whichever takes longer."""

    bfloat16_flops_per_second: float
    bytes_per_second: float

    def seconds(self, kernel: Instruction, products: list[Product], bytes_accessed: int) -> float:
        # Tensor cores multiply float32 operands, as TF32, at half the rate.
        flops = sum(p.flops * (2 if p.operand_bits > 16 else 1) for p in products)
        return max(flops / self.bfloat16_flops_per_second, bytes_accessed / self.bytes_per_second)


def totals(program: Program, clock: TpuClock | GpuClock, name: str = "") -> Costs:
    """Adds up the kernels of a computation. A conditional counts as its dearest branch.

    A fallback is no candidate: it runs only when a guessed shift overflows.
    """
    computation = program.computations[name or program.entry]

    def costs(instruction: Instruction) -> Costs:
        if instruction.opcode not in _CONTROL:
            return _kernel_costs(program, clock, instruction, computation)
        parts = [totals(program, clock, callee) for callee in _usual_callees(program, instruction)]
        if instruction.opcode == "conditional":
            return Costs(*map(max, zip(*parts, strict=True)))
        runs = trips(program, instruction) if instruction.opcode == "while" else 1
        return Costs(*(runs * sum(column) for column in zip(*parts, strict=True)))

    return Costs(*map(sum, zip(*map(costs, computation.values()), strict=True)))


def _usual_callees(program: Program, control: Instruction) -> list[str]:
    """What `control` runs, without a branch that is wholly under `named_scope("fallback")`."""

    def is_fallback(name: str) -> bool:
        # The compiler's own copies have no name, or that of the conditional.
        scopes = [
            i.op_name.split("/")
            for i in program.computations[name].values()
            if i.opcode not in _FREE and i.op_name not in ("", control.op_name)
        ]
        return bool(scopes) and all("fallback" in scope for scope in scopes)

    if control.opcode != "conditional":
        return control.callees
    return [name for name in control.callees if not is_fallback(name)] or control.callees


def _kernel_costs(
    program: Program, clock: TpuClock | GpuClock, kernel: Instruction, computation: Computation
) -> Costs:
    inside = [site[:2] for callee in kernel.callees for site in program.walk(callee)]
    products = [found for site in [(kernel, computation), *inside] if (found := _as_product(*site))]
    accessed = _bytes_accessed(program, kernel, computation)
    flops = sum(product.flops for product in products)
    return Costs(flops, accessed, clock.seconds(kernel, products, accessed))


def _as_product(instruction: Instruction, computation: Computation) -> Product | None:
    def shape(operand: int) -> tuple[int, ...]:
        return computation[instruction.operands[operand]].arrays[0][1]

    # A dot, or the call to cuBLAS that stands for one.
    if match := re.search(r'lhs_contracting_dim\w+"?[=:][{\[]([^}\]]*)', instruction.attributes):
        depth = math.prod(shape(0)[int(axis)] for axis in re.findall(r"\d+", match[1]))
    # A TPU writes a product as a convolution, with any further axes as spatial ones.
    elif match := re.search(r"dim_labels=\w+_(\w+)->(\w+)", instruction.attributes):
        result = dict(zip(match[2], instruction.arrays[0][1], strict=True))
        kernel = dict(zip(match[1], shape(1), strict=True))
        depth = math.prod(
            n for axis, n in kernel.items() if axis != "o" and result.get(axis, 1) == 1
        )
    else:
        return None
    bits = max(computation[name].arrays[0][0] for name in instruction.operands[:2])
    return Product(2 * depth * math.prod(instruction.arrays[0][1]), bits)


def trips(program: Program, loop: Instruction) -> int:
    if match := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
        return int(match[1])
    # A loop that stops after the last kept token is charged as if every token were kept.
    if match := re.search(r"up_to_(\d+)_chunks/while$", loop.op_name):
        return int(match[1])
    # A TPU does not record the count. A scan's counter runs from 0 to the condition's constant.
    condition = program.computations[re.findall(r"condition=%([^\s,]+)", loop.attributes)[0]]
    *_, root = condition.values()
    bounds = [i.arguments for i in condition.values() if i.opcode == "constant"]
    if "direction=LT" not in root.attributes or len(bounds) != 1:
        raise ValueError(f"The trip count of {loop.name} cannot be read.")
    return int(bounds[0])


def _bytes_accessed(program: Program, instruction: Instruction, computation: Computation) -> int:
    # An asynchronous fusion is counted where it starts, and any other such op where it ends.
    if instruction.opcode == "fusion-start":
        instruction = dataclasses.replace(instruction, opcode="fusion")
    if instruction.opcode in _FREE or "-start" in instruction.opcode:
        return 0
    if instruction.opcode.endswith("-done"):
        return 2 * instruction.bytes
    reads = (
        computation[name].bytes * _share_read(program, instruction, position, computation)
        for position, name in enumerate(instruction.operands)
    )
    return round(sum(reads)) + _written(program, instruction, computation)


def _share_read(
    program: Program,
    user: Instruction,
    position: int,
    computation: Computation,
    fused: bool = False,
) -> float:
    """What part of one operand `user` reads. A fusion computes only the elements that it needs."""
    elements = _elements(computation[user.operands[position]])
    if position == 0 and user.opcode in _SLICES:
        return _elements(user) / elements
    if position == 0 and user.opcode in _UPDATES:
        return 0
    if user.opcode == "fusion":
        computation = program.computations[user.callees[0]]
        parameters = {i.arguments: i for i in computation.values() if i.opcode == "parameter"}
        user = parameters[str(position)]
    elif not fused or _elements(user) != elements:
        return 1
    shares = [
        _share_read(program, i, i.operands.index(user.name), computation, fused=True)
        for i in computation.values()
        if user.name in i.operands
    ]
    return max(shares, default=1)


def _elements(instruction: Instruction) -> int:
    return sum(math.prod(shape) for _, shape in instruction.arrays)


def _written(program: Program, instruction: Instruction, computation: Computation) -> int:
    if instruction.opcode == "fusion":
        computation = program.computations[instruction.callees[0]]
        return _written(program, list(computation.values())[-1], computation)
    if instruction.opcode in ("tuple", "bitcast"):
        return sum(_written(program, computation[n], computation) for n in instruction.operands)
    if instruction.opcode in _UPDATES:
        return computation[instruction.operands[_UPDATES[instruction.opcode]]].bytes
    return instruction.bytes
