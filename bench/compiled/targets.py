"""Compiles a case for chips that are not there, and reads the result."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding

from bench.compiled.cases import CASES, RIVALS, Case, family
from bench.compiled.costs import GpuClock, TpuClock, totals
from bench.compiled.traffic import bytes_sent, collective_counts
from jaxce import spmd
from jaxce._spmd.hlo import Program

H100 = Path(__file__).with_name("h100.txtpb")

CLOCKS: dict[str, TpuClock | GpuClock] = {
    "v5e": TpuClock(1.5e9),
    "v6e": TpuClock(1.75e9),
    # Four fifths of the peak FLOP/s and nine tenths of the peak bandwidth.
    "h100": GpuClock(800e12, 3e12),
}


@dataclasses.dataclass(frozen=True)
class Row:
    """One program's figures on one device, over all loop trips.

    Attributes:
      seconds: An estimate of its time, by the chip's entry in `CLOCKS`.
      flops: Of the matrix products only.
      memory_bytes: Arguments, results and temporaries.
      planned_bytes: What `spmd.plan` gives for `memory_bytes`, where it can be asked.
      collectives: Their kind, the bytes of one result, and how many times they run.
      bytes_sent: To other devices, by those collectives.
    """

    seconds: float
    flops: int
    bytes_accessed: int
    temp_bytes: int
    memory_bytes: int
    planned_bytes: int | None
    collectives: list[tuple[str, int, int]]
    bytes_sent: int


def fastest(rows: Iterable[Row | None]) -> Row | None:
    """The quickest of the programs that fit, and of equals the smallest."""
    return min(filter(None, rows), key=lambda row: (row.seconds, row.temp_bytes), default=None)


@dataclasses.dataclass(frozen=True)
class Target:
    """A chip, by the planner's name for it."""

    name: str

    @property
    def is_gpu(self) -> bool:
        return isinstance(CLOCKS[self.name], GpuClock)

    def measure(self, case_name: str, contender: str, hlo_folder: Path | None) -> Row | None:
        """Returns None if the compiler finds that the program does not fit the chip."""
        case = CASES[case_name]
        # optax's losses and plain gathers raise on Explicit axes.
        is_rival = family(contender) in RIVALS
        mesh = self._mesh(case.mesh, AxisType.Auto if is_rival else AxisType.Explicit)
        # Autotuning would run kernels.
        options = {"xla_gpu_autotune_level": 0} if self.is_gpu else None
        try:
            compiled = lower(case, case.contenders[contender], mesh).compile(options)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                return None
            raise
        text, memory = compiled.as_text(), compiled.memory_analysis()
        if hlo_folder:
            hlo_folder.mkdir(parents=True, exist_ok=True)
            (hlo_folder / f"{self.name} {case_name} {contender}.txt").write_text(text)
        program = Program(text)
        total, temp = totals(program, CLOCKS[self.name]), memory.temp_size_in_bytes
        return Row(
            seconds=total.seconds,
            flops=total.flops,
            bytes_accessed=total.bytes,
            temp_bytes=temp,
            memory_bytes=memory.argument_size_in_bytes + memory.output_size_in_bytes + temp,
            planned_bytes=self._planned_bytes(case, contender),
            collectives=[(*key, runs) for key, runs in collective_counts(program).items()],
            bytes_sent=bytes_sent(program, mesh.size),
        )

    def _mesh(self, shape: tuple[int, int], kind: AxisType) -> Mesh:
        size = math.prod(shape)
        if self.is_gpu:
            topology = topologies.get_topology_desc(
                self.name,
                "cuda",
                target_config=H100.read_text("utf-8"),
                topology=f"1x{math.ceil(size / 8)}x{min(size, 8)}",  # Eight to a node.
            )
        else:
            side = max(math.isqrt(size), 2)
            topology = topologies.get_topology_desc(f"{self.name}:{side}x{side}", "tpu")
        devices = np.reshape(topology.devices[:size], shape)
        return Mesh(devices, ("data", "model"), axis_types=(kind, kind))

    def _planned_bytes(self, case: Case, contender: str) -> int | None:
        if case.head is None or contender not in ("fused", "unfused"):
            return None
        plan = spmd.plan(
            **case.head._asdict(), num_devices=math.prod(case.mesh), hardware=self.name
        )
        wanted = (case.mesh[0], contender == "fused")
        return next(c.memory_bytes for c in plan.candidates if (c.batch_shards, c.fused) == wanted)


def lower(case: Case, function: Callable[..., Any], mesh: Mesh) -> jax.stages.Lowered:
    """Lowers the value and the gradients, which come out split as their operands are."""
    operands = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))
        for shape, spec, dtype, _ in case.operands
    ]
    count = sum(x.dtype != "int32" and not x.frozen for x in case.operands)
    if not count:
        return jax.jit(function).lower(*operands)
    floats, fixed = operands[:count], operands[count:]

    def value_and_gradients(floats: Any, fixed: Any, cotangent: Any) -> Any:
        value, pullback = jax.vjp(lambda *floats: function(*floats, *fixed), *floats)
        return value, pullback(cotangent if value.ndim else jax.numpy.ones_like(value))

    value = jax.eval_shape(function, *operands)
    # A result with an entry for each token or edge is split as they are.
    alike = [x.sharding for x in operands if x.shape[:1] == value.shape[:1]]
    spec = alike[0].spec[: value.ndim] if alike else ()
    sharding = NamedSharding(mesh, jax.P(*spec))
    cotangent = jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)
    jitted = jax.jit(
        value_and_gradients, out_shardings=(sharding, tuple(x.sharding for x in floats))
    )
    return jitted.lower(floats, fixed, cotangent)
