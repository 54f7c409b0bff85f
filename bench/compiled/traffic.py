"""Counts a compiled program's collectives, and the bytes that they make each device send."""

import collections
import math
import re
from collections.abc import Iterator

from bench.compiled.costs import trips
from jaxce._spmd.hlo import Collective, Program, Site, as_collective

_SCALAR_BYTES = 4


def collective_counts(program: Program) -> collections.Counter[tuple[str, int]]:
    """How many times a collective of each kind and size runs."""
    counts: collections.Counter[tuple[str, int]] = collections.Counter()
    for collective, _, runs in _collectives(program):
        counts[collective.kind, collective.bytes] += runs
    return counts


def bytes_sent(program: Program, devices: int) -> int:
    """What one device sends, by the algorithms that send least.

    A lone scalar is left out. A mean that can ignore tokens sums their number, as its rivals would.
    """
    return sum(
        round(runs * collective.bytes * _sent_per_byte(collective.kind, _group_size(site, devices)))
        for collective, site, runs in _collectives(program)
        if collective.bytes > _SCALAR_BYTES
    )


def _collectives(program: Program) -> Iterator[tuple[Collective, Site, int]]:
    for site in program.walk():
        if found := as_collective(site):
            loops = [caller for caller in site[2] if caller.opcode == "while"]
            yield found, site, math.prod(trips(program, loop) for loop in loops)


def _sent_per_byte(kind: str, group: int) -> float:
    """The bytes that a device sends for each byte of its result."""
    others = (group - 1) / group
    return {
        "all-gather": others,
        "all-to-all": others,
        "all-reduce": 2 * others,
        "reduce-scatter": group - 1,
        "recv": 0,
    }.get(kind, 1)


def _group_size(site: Site, devices: int) -> int:
    """How many devices take part. XLA lists them, tiles a range of them, or names mesh axes."""
    instruction, computation, _ = site
    if instruction.opcode.endswith("-done"):
        instruction = computation[instruction.operands[0]]
    groups = instruction.attributes.partition("replica_groups=")[2]
    if not groups or groups.startswith("{}"):
        return devices
    if match := re.match(r"\{\{([\d,]+)\}", groups):
        return len(match[1].split(","))
    if match := re.match(r"\[\d+,(\d+)\]<=", groups):
        return int(match[1])
    if match := re.match(r"mesh\[([^\]]*)\][^{]*\{([^}]*)\}", groups):
        sizes = dict(re.findall(r"'([^']+)'=(\d+)", match[1]))
        # A part of an axis is written 'name':(stride)size.
        axes = re.findall(r"'([^']+)'(?::\(\d+\)(\d+))?", match[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    raise ValueError(f"The replica groups of {instruction.name} cannot be read.")
