"""Reads the text of a compiled program, as XLA prints it for CPU, TPU and GPU."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import jax

_KINDS = frozenset(
    {
        "all-gather",
        "all-reduce",
        "all-to-all",
        "collective-broadcast",
        "collective-permute",
        "collective-reduce",
        "ragged-all-to-all",
        "reduce-scatter",
    }
)

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) .*\{")
# The opcode is the first word between a space and "(". Layouts such as {0:T(8)} have no space.
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*?)\)(,.*|)")
_METADATA = re.compile(r', metadata=\{(?:"(?:\\.|[^"\\])*"|[^"}])*\}')
_OP_NAME = re.compile(r'\bop_name="((?:\\.|[^"\\])*)"')
_CALLEES = re.compile(
    r", (?:calls|to_apply|body|condition|\w+_computations?)=(%[^\s,]+|\{%[^}]*\})"
)
_NAME = re.compile(r"%([^\s,)}]+)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([^\]]*)\]")


@dataclasses.dataclass(frozen=True)
class Collective:
    """One exchange between devices in a compiled program.

    Attributes:
      kind: The HLO name, such as `"all-reduce"`, `"all-gather"` or `"reduce-scatter"`.
      bytes: The size of its result on one device, for one trip of any loop. For a `"send"`, the
        size of what it sends.
      in_loop: Whether it stands in a loop, at any depth.
    """

    kind: str
    bytes: int
    in_loop: bool


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of HLO: `%name = shape opcode(arguments), attributes`.

    Of the metadata only `op_name` is kept: the scopes in which JAX traced it, joined by "/".
    """

    name: str
    shape: str
    opcode: str
    arguments: str
    attributes: str
    op_name: str = ""

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @property
    def callees(self) -> list[str]:
        """The computations that it runs. An asynchronous op's count only at its "-start"."""
        if self.opcode.endswith(("-update", "-done")):
            return []
        return _NAME.findall(" ".join(_CALLEES.findall(self.attributes)))

    @property
    def arrays(self) -> list[tuple[int, tuple[int, ...]]]:
        """The bits per element and the shape of each array in the result."""
        return [
            (int(bits or 8), tuple(map(int, re.findall(r"\d+", lengths))))
            for bits, lengths in _ARRAY.findall(self.shape)
        ]

    @property
    def bytes(self) -> int:
        return _bytes(self.arrays)


def _bytes(arrays: Iterable[tuple[int, tuple[int, ...]]]) -> int:
    return sum(math.ceil(bits * math.prod(shape) / 8) for bits, shape in arrays)


Computation: TypeAlias = dict[str, Instruction]
"""Instructions by name, in the order in which they run."""

Site: TypeAlias = tuple[Instruction, Computation, tuple[Instruction, ...]]
"""An instruction, its computation, and the loops, fusions and calls around it, outermost first."""


class Program:
    """The computations of an HLO module."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        current: Computation = {}
        for line in text.splitlines():
            if match := _COMPUTATION.fullmatch(line):
                current = self.computations[match[2]] = {}
                if match[1]:
                    self.entry = match[2]
            elif match := _INSTRUCTION.fullmatch(_METADATA.sub("", line)):
                named = _OP_NAME.search(line)
                fields = (*match.groups(), named[1] if named else "")
                current[match[1]] = Instruction(*fields)

    def walk(self, name: str = "", callers: tuple[Instruction, ...] = ()) -> Iterator[Site]:
        """Visits each instruction once for each place from which it is called."""
        computation = self.computations[name or self.entry]
        for instruction in computation.values():
            yield instruction, computation, callers
            for callee in instruction.callees:
                yield from self.walk(callee, (*callers, instruction))


def collectives(compiled: jax.stages.Compiled) -> list[Collective]:
    """Lists the collectives of a compiled program, in the order in which they finish.

    These are what the compiler made, not what was written: it merges independent all-reduces,
    unrolls a loop of one trip, and on CPU widens bfloat16 to float32. Every branch of a
    conditional is listed. A `"send"` or `"recv"` is listed where it starts, unless its other end
    is the device's own host, as for a callback.

    Args:
      compiled: The result of `jax.jit(f).lower(...).compile()`, for any back end.

    Examples:
      >>> mesh = jax.make_mesh((8,), ("data",))
      >>> x = jax.device_put(np.ones((8, 5), "float32"), jax.NamedSharding(mesh, jax.P("data")))
      >>> jaxce.spmd.collectives(jax.jit(lambda x: x.sum(0)).lower(x).compile())
      [Collective(kind='all-reduce', bytes=20, in_loop=False)]
    """
    if not isinstance(compiled, jax.stages.Compiled):
        raise TypeError(
            f"compiled must be a jax.stages.Compiled, got {type(compiled).__name__}. "
            "Pass jax.jit(f).lower(*args).compile()."
        )
    text = compiled.as_text()
    if not text:
        raise ValueError("compiled has no HLO text on this back end, so it cannot be read.")
    return [found for site in Program(text).walk() if (found := as_collective(site))]


def as_collective(site: Site) -> Collective | None:
    """The collective that finishes at `site`, if one does."""
    instruction, computation, callers = site
    in_loop = any(caller.opcode == "while" for caller in callers)
    if instruction.opcode in ("send", "recv"):
        # Traffic between TPU slices ("megascale") also goes by way of the host.
        attributes = instruction.attributes
        if "is_host_transfer=true" in attributes and "megascale" not in attributes:
            return None
        # The result is the data followed by a u32 handle.
        return Collective(instruction.opcode, _bytes(instruction.arrays[:-1]), in_loop)
    # The shape of a "-start" includes its operands and scratch space; that of its "-done" does not.
    kind = instruction.opcode.removesuffix("-done")
    if kind not in _KINDS:
        return None
    # A TPU repeats an overlapped collective in each fusion that runs meanwhile.
    if "chain_id=" in instruction.attributes and not any(
        '"AsyncCollectiveDone"' in other.attributes for other in computation.values()
    ):
        return None
    # A TPU writes a reduce-scatter as a fusion of an all-reduce and a slice.
    if callers and "calls=%all-reduce-scatter" in callers[-1].attributes:
        kind, instruction = "reduce-scatter", callers[-1]
    return Collective(kind, instruction.bytes, in_loop)
