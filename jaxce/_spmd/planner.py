"""Ranks the ways to split an output head over devices."""

import dataclasses
import html

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from jaxce._core.arrays import MAX_COUNT
from jaxce._core.checks import as_choice
from jaxce._logits.chunks import chunk_tokens, keeps_rows
from jaxce._logits.fsdp import group_size
from jaxce._spmd import estimates
from jaxce._spmd.estimates import GPUS_PER_NODE, Hardware, as_hardware
from jaxce._spmd.meshes import as_count, divisors, explicit_mesh

DTYPES = ("bfloat16", "float16", "float32", "float64")
BATCH_AXIS, CLASS_AXIS = "data", "model"

_NEAR_TIE = 1.03  # Estimated times within this ratio count as equal, and memory decides.


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One way to run the head.

    Attributes:
      batch_shards: Into how many pieces the tokens are split.
      class_shards: Into how many pieces the classes are split.
      fused: True for `linear_cross_entropy`; False for `softmax_cross_entropy` on whole logits,
        from a product that gives them in float32.
      padded_classes: The kernel's columns: the classes, rounded up for `class_shards`, and under
        FSDP for the devices that pool their tokens and divide the classes again.
      chunk_size: The fused loss's default on this hardware, or None if not `fused`.
      memory_bytes: The arguments, gradients and temporaries on each device.
      collective_bytes: The results of all collectives on each device, over all loop trips. A
        reduce-scatter counts in full, as the all-reduce that a compiler may put in its place.
      estimated_seconds: The time of the forward and backward passes, by formula.
      fits: Whether `memory_bytes` is within the hardware's.
      fsdp: Whether the batch axis also splits the kernel's rows.
    """

    batch_shards: int
    class_shards: int
    fused: bool
    padded_classes: int
    chunk_size: int | None
    memory_bytes: int
    collective_bytes: int
    estimated_seconds: float
    fits: bool
    fsdp: bool = False

    @property
    def specs(self) -> tuple[PartitionSpec, PartitionSpec, PartitionSpec]:
        """The specs on `mesh()` of hidden `[N, D]`, kernel `[D, V]` and labels `[N]`."""
        return (
            PartitionSpec(BATCH_AXIS, None),
            PartitionSpec(BATCH_AXIS if self.fsdp else None, CLASS_AXIS),
            PartitionSpec(BATCH_AXIS),
        )

    def mesh(self) -> Mesh:
        """A mesh with Explicit axes `"data"` and `"model"`.

        Raises:
          ValueError: If JAX has too few devices.
        """
        return explicit_mesh((self.batch_shards, self.class_shards), (BATCH_AXIS, CLASS_AXIS))


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """The result of `plan`. It prints as a table.

    Attributes:
      candidates: `best`, then the others that fit, then those that do not. Each group runs from
        the fastest to the slowest.
      hardware: The device that they were judged for.
    """

    candidates: tuple[Candidate, ...]
    hardware: Hardware

    @property
    def best(self) -> Candidate | None:
        """The smallest candidate within 3% of the fastest that fits, or None if none fits."""
        return next((candidate for candidate in self.candidates if candidate.fits), None)

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n".join([*lines, "", *self._notes()])

    def _repr_html_(self) -> str:
        head, *body = self._rows()
        rows = [_tags("th", head), *(_tags("td", row) for row in body)]
        notes = _tags("p", [html.escape(note) for note in self._notes()])
        return f"<table>{_tags('tr', rows)}</table>{notes}"

    def _rows(self) -> list[list[str]]:
        rows = [
            {
                "batch x class": f"{c.batch_shards} x {c.class_shards}",
                "loss": "fused" if c.fused else "unfused",
                "classes": str(c.padded_classes),
                "chunk": str(c.chunk_size or "-"),
                "memory": _size(c.memory_bytes),
                "collectives": _size(c.collective_bytes),
                "estimated ms": f"{c.estimated_seconds * 1e3:.3f}",
                "fits": "yes" if c.fits else "no",
            }
            for c in self.candidates
        ]
        return [list(rows[0]), *(list(row.values()) for row in rows)]

    def _notes(self) -> list[str]:
        notes = ["Bytes are per device, for the head alone. Times are estimates, not measurements."]
        if self.candidates[0].fsdp:
            notes.append("The batch shards also split the kernel's rows (FSDP).")
        devices = self.candidates[0].batch_shards * self.candidates[0].class_shards
        if not self.hardware.ring and devices > GPUS_PER_NODE:
            notes.append(
                f"Only one node is modelled. If these {devices} GPUs are on several nodes, "
                "collectives between nodes will be slower than estimated."
            )
        if self.best is None:
            least = min(candidate.memory_bytes for candidate in self.candidates)
            available = self.hardware.memory_bytes
            notes.append(
                f"Nothing fits: the smallest candidate needs {_size(least)}, which is "
                f"{_size(least - available)} more than the {_size(available)} that JAX may use."
            )
        return notes


def plan(
    *,
    tokens: int,
    hidden: int,
    classes: int,
    num_devices: int,
    hardware: str | Hardware,
    dtype: jax.typing.DTypeLike = "bfloat16",
    fsdp: bool = False,
) -> Plan:
    """Ranks the batch x class splits of an output head, fused and unfused. It needs no devices.

    The work is the mean loss and its gradients to the hidden states and the kernel, on one TPU
    slice or GPU node. Estimates may improve in any release.

    Args:
      tokens: The tokens in one step, on all devices together.
      hidden: The hidden size `D`.
      classes: The number of classes `V`.
      num_devices: How many JAX devices share the work. A TPU7x chip is two.
      hardware: `"v4"`, `"v5e"`, `"v5p"`, `"v6e"`, `"tpu7x"`, `"a100"`, `"h100"`, `"h200"`,
        `"b200"` or a `Hardware`. A named GPU has the 75% of its memory that JAX takes by default.
      dtype: The dtype of the hidden states and the kernel.
      fsdp: Whether the batch axis also splits the kernel's `D` rows. Splits whose batch shards do
        not divide `hidden` are then left out.

    Examples:
      >>> best = jaxce.spmd.plan(
      ...     tokens=131072, hidden=4096, classes=128256, num_devices=4, hardware="v5e"
      ... ).best
      >>> best.fused, best.batch_shards * best.class_shards
      (True, 4)
    """
    num_devices = as_count("num_devices", num_devices)
    tokens = as_count("tokens", tokens, MAX_COUNT * num_devices)
    hidden, classes = as_count("hidden", hidden), as_count("classes", classes)
    chip, itemsize = as_hardware(hardware), _itemsize(dtype)
    if not isinstance(fsdp, bool):
        raise TypeError(f"fsdp must be True or False, got {fsdp!r}.")

    def candidate(batch_shards: int, fused: bool) -> Candidate:
        class_shards = num_devices // batch_shards
        rows, columns = tokens // batch_shards, -(-classes // class_shards)
        group = 1
        if fsdp and fused:  # Pad the classes for the group that would be best if all divided them.
            columns += -columns % group_size(
                rows, [columns + -columns % batch_shards], batch_shards
            )
            group = group_size(rows, [columns], batch_shards)
        padded_classes, rows, columns = columns * class_shards, rows * group, columns // group
        wide = estimates.wide_itemsize(itemsize)
        keeps = fused and keeps_rows(rows, itemsize, hidden, wide, reduced=True)
        chunk = chunk_tokens("tpu" if chip.ring else "gpu", rows, columns, keeps=keeps)
        share = estimates.Share(
            tokens=rows,
            features=hidden,
            classes=columns,
            itemsize=itemsize,
            batch_shards=batch_shards,
            class_shards=class_shards,
            fused=fused,
            chunk=chunk if fused else rows,
            keeps_rows=keeps,
            group=group if fsdp and batch_shards > 1 else None,
        )
        memory = estimates.memory_bytes(share, chip)
        return Candidate(
            batch_shards=batch_shards,
            class_shards=class_shards,
            fused=fused,
            padded_classes=padded_classes,
            chunk_size=(rows if keeps else chunk) if fused else None,
            memory_bytes=memory,
            collective_bytes=sum(t.bytes * t.trips for t in estimates.transfers(share, chip)),
            estimated_seconds=estimates.seconds(share, chip),
            fits=bool(memory <= chip.memory_bytes),
            fsdp=fsdp,
        )

    candidates = [
        candidate(batch_shards, fused)
        for batch_shards in divisors(num_devices)
        if tokens % batch_shards == 0 and not (fsdp and hidden % batch_shards)
        for fused in (True, False)
    ]
    allowed = [
        c for c in candidates if max(tokens // c.batch_shards, c.padded_classes) <= MAX_COUNT
    ]
    if not allowed:
        raise ValueError(
            f"Every split of {tokens:,} tokens and {classes:,} classes over {num_devices:,} "
            "devices has more than 2**31 - 1 tokens on a device, or classes after padding. "
            "Use fewer, or counts that the number of devices divides."
        )
    return Plan(_ranked(allowed), chip)


def _ranked(candidates: list[Candidate]) -> tuple[Candidate, ...]:
    ranked = sorted(candidates, key=lambda c: (not c.fits, c.estimated_seconds, c.memory_bytes))
    limit = _NEAR_TIE * ranked[0].estimated_seconds
    near_ties = [c for c in ranked if c.fits and c.estimated_seconds <= limit]
    first = min(near_ties, key=lambda c: c.memory_bytes, default=ranked[0])
    return first, *(c for c in ranked if c is not first)


def _itemsize(dtype: jax.typing.DTypeLike) -> int:
    name: object
    try:
        name = jnp.dtype(dtype).name if dtype is not None else None
    # NumPy evaluates a dtype name that has commas as Python, which can raise SyntaxError.
    except (TypeError, ValueError, SyntaxError):
        name = dtype
    return jnp.dtype(as_choice("dtype", name, DTYPES)).itemsize


def _size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.2f} {unit}"
    return f"{count:.0f} B"


def _tags(tag: str, contents: list[str]) -> str:
    return "".join(f"<{tag}>{content}</{tag}>" for content in contents)
