"""The planner against the compiler and against sums done by hand, and the `plan` command."""

import argparse
import dataclasses
import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxce
from jaxce import spmd
from jaxce._cli import plan as command
from jaxce._spmd import estimates, hlo
from tests.tables import diagonal

pytestmark = pytest.mark.usefixtures("cpu_devices")

LLAMA = {"tokens": 16384, "hidden": 4096, "classes": 128256}
CHIP = spmd.Hardware(flops=1e14, memory_bytes=1e12, memory_bandwidth=1e30, link_bandwidth=1e10)


def find(plan, batch_shards, fused):
    (candidate,) = (
        c for c in plan.candidates if (c.batch_shards, c.fused) == (batch_shards, fused)
    )
    return candidate


def compile_candidate(candidate, tokens, hidden, classes):
    options = {"num_classes": classes, "reduction": "mean"}
    whole_rows = jax.NamedSharding(candidate.mesh(), jax.P(None, "model"))

    def loss(hidden, kernel, labels):
        if not candidate.fused:
            kernel = jax.sharding.reshard(kernel, whole_rows)
            return jaxce.softmax_cross_entropy(hidden @ kernel, labels, **options)
        chunk_size = candidate.chunk_size
        return jaxce.linear_cross_entropy(hidden, kernel, labels, chunk_size=chunk_size, **options)

    shapes = (tokens, hidden), (hidden, candidate.padded_classes), (tokens,)
    dtypes = "float32", "float32", "int32"
    operands = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(candidate.mesh(), spec))
        for shape, dtype, spec in zip(shapes, dtypes, candidate.specs, strict=True)
    ]
    return jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*operands).compile()


def usual_collectives(compiled):
    """All but those that run only if a guessed shift overflows. A reduce-scatter counts in full."""

    def in_full(site):
        found, (step, computation, _) = hlo.as_collective(site), site
        if found and found.kind == "reduce-scatter":
            return dataclasses.replace(
                found, bytes=sum(computation[x].bytes for x in step.operands)
            )
        return found

    lines = [line for line in compiled.as_text().splitlines() if "/fallback/" not in line]
    return list(filter(None, map(in_full, hlo.Program("\n".join(lines)).walk())))


def assert_agrees_with_the_compiler(
    tokens, hidden, classes, batch_shards, fused, fsdp=False, group=1
):
    """Returns the kinds of collective that the compiler made."""
    sizes = {"tokens": tokens, "hidden": hidden, "classes": classes}
    plan = spmd.plan(**sizes, num_devices=8, hardware="v5e", dtype="float32", fsdp=fsdp)
    candidate = find(plan, batch_shards, fused)
    compiled = compile_candidate(candidate, **sizes)

    collectives = usual_collectives(compiled)
    kinds = {c.kind for c in collectives}
    trips = -(-tokens // batch_shards * group // candidate.chunk_size) if fused else 1
    moved = sum(c.bytes * (trips if c.in_loop else 1) for c in collectives)
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    # The compiler may add, merge or drop all-reduces of a few numbers.
    assert candidate.collective_bytes == pytest.approx(moved, rel=0.05)
    # Which buffers the compiler reuses is up to it, and changes between its releases.
    assert candidate.memory_bytes == pytest.approx(held, rel=0.25)
    return kinds


SIZES = {
    "padded logits dominate": (16384, 64, 8001),
    "the kernel dominates": (512, 1024, 8192),
    "several chunks": (65536, 1024, 128256),
}


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize(("sizes", "batch_shards"), diagonal(SIZES, [1, 2, 4, 8]))
def test_bytes_agree_with_the_compiler(sizes, batch_shards, fused):
    assert_agrees_with_the_compiler(*SIZES[sizes], batch_shards, fused)


@pytest.mark.parametrize(
    ("sizes", "batch_shards", "fused", "group"),
    [
        pytest.param((512, 1024, 8192), 4, True, 4, id="one group"),
        pytest.param((4096, 256, 32001), 8, True, 8, id="padding lets tokens travel"),
        pytest.param((65536, 1024, 128256), 8, True, 4, id="two groups, several chunks"),
        pytest.param((65536, 1024, 128256), 2, True, 1, id="kernel travels, several chunks"),
        pytest.param((4096, 2048, 4096), 8, True, 2, id="four groups, rows are kept"),
        pytest.param((512, 1024, 8192), 4, False, 1, id="unfused, the kernel dominates"),
        pytest.param((16384, 64, 8001), 8, False, 1, id="unfused, the logits dominate"),
    ],
)
def test_bytes_agree_with_the_compiler_under_fsdp(sizes, batch_shards, fused, group):
    kinds = assert_agrees_with_the_compiler(*sizes, batch_shards, fused, True, group)
    assert "all-gather" in kinds and ("all-to-all" in kinds) == (group > 1)


@pytest.mark.parametrize(("tokens", "chunk_size"), [(4096, 4096), (6144, 2048)])
def test_few_tokens_get_a_chunk_size_that_keeps_their_rows(tokens, chunk_size):
    plan = spmd.plan(**LLAMA | {"tokens": tokens}, num_devices=1, hardware="h100")
    assert find(plan, 1, fused=True).chunk_size == chunk_size


def test_fsdp_leaves_out_batch_shards_that_do_not_divide_the_hidden_size():
    plan = spmd.plan(tokens=64, hidden=6, classes=8, num_devices=8, hardware=CHIP, fsdp=True)
    assert {c.batch_shards for c in plan.candidates} == {1, 2}
    assert {c.specs[1] for c in plan.candidates} == {jax.P("data", "model")}
    assert "FSDP" in str(plan)


def test_fsdp_costs_nothing_on_one_batch_shard():
    plain, split = (spmd.plan(**LLAMA, num_devices=4, hardware=CHIP, fsdp=f) for f in (False, True))
    for fused in (True, False):
        assert find(split, 1, fused) == dataclasses.replace(find(plain, 1, fused), fsdp=True)


def test_candidates_are_the_splits_whose_batch_shards_divide_the_tokens():
    plan = spmd.plan(tokens=20, hidden=8, classes=7, num_devices=12, hardware="h100")
    found = sorted((c.batch_shards, c.class_shards, c.padded_classes) for c in plan.candidates)
    assert found == sorted(2 * [(1, 12, 12), (2, 6, 12), (4, 3, 9)])
    assert all((c.chunk_size is not None) == c.fused for c in plan.candidates)


@pytest.mark.parametrize(("ring", "exchange"), [(True, 1), (False, 2 * 3 / 4)])
def test_time_is_the_products_and_the_kernel_gradients_all_reduce(ring, exchange):
    plan = spmd.plan(**LLAMA, num_devices=4, hardware=dataclasses.replace(CHIP, ring=ring))
    kernel = 4096 * 128256
    expected = 6 * 16384 * kernel / 4 / 1e14 + exchange * 2 * kernel / 1e10
    expected += 4e-6 if ring else 0  # The mean's divisor goes round first, at 1 µs a hop.
    assert find(plan, 4, fused=True).estimated_seconds == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("tokens", "ring", "vectors"),
    [
        # Tokens there and back, and an eighth of the classes there and back.
        (2**14, False, 2 * 7 / 8 * (2**14 + 128256 / 8)),
        (2**14, True, 2 * (2**14 / 2 + 128256 / 8)),
        # The kernel there, and its gradient back.
        (2**20, False, 2 * 7 / 8 * 128256),
        (2**20, True, 2 * 128256 / 2),
        # In pairs: their tokens, an eighth of the classes, and half the kernel among four pairs.
        (2**17, False, 2 * (2**15 / 2 + 128256 / 8 / 2 + 3 / 4 * 128256 / 2)),
    ],
)
def test_time_under_fsdp_is_the_products_and_what_travels(tokens, ring, vectors):
    chip = dataclasses.replace(CHIP, ring=ring)
    plan = spmd.plan(**LLAMA | {"tokens": tokens}, num_devices=8, hardware=chip, fsdp=True)
    expected = 6 * tokens * 4096 * 128256 / 8 / 1e14 + vectors * 4096 * 2 / 1e10
    # The sum by hand leaves out the few numbers a token that cross beside the vectors.
    assert find(plan, 8, fused=True).estimated_seconds == pytest.approx(expected, rel=2e-3)


def test_those_that_fit_come_first():
    plan = spmd.plan(**LLAMA | {"tokens": 2**17}, num_devices=4, hardware="v5e")
    fitting = [c for c in plan.candidates if c.memory_bytes <= 16e9]
    assert 0 < len(fitting) < len(plan.candidates)
    assert (
        fitting == [c for c in plan.candidates if c.fits] == list(plan.candidates[: len(fitting)])
    )
    assert plan.best is plan.candidates[0]


@pytest.mark.parametrize(
    ("fused_seconds", "order"),
    [
        (1.029, [(2, True), (1, False), (2, False), (1, True)]),
        (1.031, [(1, False), (2, False), (2, True), (1, True)]),
    ],
)
def test_the_best_is_the_smallest_within_3_percent_of_the_fastest(fused_seconds, order):
    costs = {  # Seconds and bytes, by batch shards and whether it is fused.
        (1, False): (1.0, 300),
        (2, False): (1.01, 400),
        (2, True): (fused_seconds, 200),
        (1, True): (1.05, 100),
    }
    with (
        mock.patch.object(estimates, "seconds", lambda s, _: costs[s.batch_shards, s.fused][0]),
        mock.patch.object(
            estimates, "memory_bytes", lambda s, _: costs[s.batch_shards, s.fused][1]
        ),
    ):
        plan = spmd.plan(**LLAMA, num_devices=2, hardware=CHIP)
    assert [(c.batch_shards, c.fused) for c in plan.candidates] == order
    assert plan.best is plan.candidates[0]


@pytest.mark.parametrize(
    ("hardware", "gigabytes"),
    [
        ("a100", 60),
        ("h100", 60),
        ("h200", 105.75),
        ("b200", 135),
        ("tpu7x", 103),
        (dataclasses.replace(CHIP, ring=False), 1000),
    ],
)
def test_only_a_named_gpu_is_given_three_quarters_of_its_memory(hardware, gigabytes):
    plan = spmd.plan(**LLAMA | {"tokens": 2**17}, num_devices=1, hardware=hardware)
    assert plan.hardware.memory_bytes == gigabytes * 1e9
    assert all(c.fits == (c.memory_bytes <= gigabytes * 1e9) for c in plan.candidates)


@pytest.mark.parametrize(
    ("hardware", "devices", "noted"), [("h100", 8, False), ("b200", 9, True), ("tpu7x", 16, False)]
)
def test_more_gpus_than_a_node_has_get_a_note(hardware, devices, noted):
    plan = spmd.plan(**LLAMA, num_devices=devices, hardware=hardware)
    assert ("one node" in str(plan)) == ("one node" in plan._repr_html_()) == noted


def test_splits_that_the_ops_would_refuse_are_left_out():
    plan = spmd.plan(**LLAMA | {"tokens": 2**32}, num_devices=8, hardware=CHIP)
    assert {c.batch_shards for c in plan.candidates} == {4, 8}


def test_if_nothing_fits_it_says_by_how_much():
    least = min(c.memory_bytes for c in spmd.plan(**LLAMA, num_devices=2, hardware=CHIP).candidates)
    small = dataclasses.replace(CHIP, memory_bytes=least - 1.5e9)
    plan = spmd.plan(**LLAMA, num_devices=2, hardware=small)
    assert plan.best is None
    assert "1.50 GB more than" in str(plan)
    assert "1.50 GB more than" in plan._repr_html_()


def test_a_pod_is_planned_without_its_devices():
    plan = spmd.plan(**LLAMA | {"tokens": 2**22}, num_devices=np.int64(8192), hardware="V5P")
    assert len(plan.candidates) == 2 * 14
    assert plan._repr_html_().count("<tr>") == 1 + 2 * 14
    with pytest.raises(ValueError, match="needs 8192 devices"):
        plan.best.mesh()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hardware": "v9"}, ValueError, "'v4', 'v5e', .*'h200', 'b200', got 'v9'"),
        ({"num_devices": 10**20}, ValueError, "num_devices must be at most 2,147,483,647"),
        ({"tokens": 10**400}, ValueError, r"tokens must be at most 17,179,869,176, got 1.0e\+400"),
        ({"tokens": 2**31 + 1}, ValueError, "Every split .* tokens on a device"),
        ({"hidden": 10**5000}, ValueError, "hidden must be at most"),
        ({"classes": 2**31}, ValueError, "classes must be at most"),
        ({"dtype": ","}, ValueError, "dtype must be one of 'bfloat16'"),
        ({"dtype": "(-1,)f4"}, ValueError, "dtype must be one of 'bfloat16'"),
        ({"tokens": 0}, ValueError, "tokens must be at least 1, got 0"),
        ({"num_devices": -8}, ValueError, "num_devices must be at least 1"),
        ({"hidden": 4096.0}, TypeError, "hidden must be an integer"),
        ({"dtype": "int8"}, ValueError, "dtype must be one of 'bfloat16'"),
        ({"dtype": "half-ish"}, ValueError, "dtype must be one of 'bfloat16'"),
        ({"fsdp": "data"}, TypeError, "fsdp must be"),
        ({"dtype": None}, ValueError, "dtype must be one of 'bfloat16'"),
    ],
)
def test_bad_arguments_get_one_line(change, error, message):
    with pytest.raises(error, match=message) as caught:
        spmd.plan(**LLAMA | {"num_devices": 8, "hardware": "v5e"} | change)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("value", "error"), [(0, ValueError), (float("nan"), ValueError), ("fast", TypeError)]
)
def test_hardware_figures_must_be_positive_numbers(value, error):
    with pytest.raises(error, match="flops must be"):
        dataclasses.replace(CHIP, flops=value)


def run_command(line):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(line.split()))


def test_the_command_prints_the_plan_as_json(capsys):
    line = (
        "--tokens 16384 --hidden 4096 --classes 128256 --devices 8 --hardware v5e --dtype float32"
    )
    assert run_command(f"{line} --json") == 0
    answer = json.loads(capsys.readouterr().out)
    plan = spmd.plan(**LLAMA, num_devices=8, hardware="v5e", dtype=jnp.float32)
    assert answer["best"].pop("specs") == [["data", None], [None, "model"], ["data"]]
    assert answer["best"] == dataclasses.asdict(plan.best)
    assert len(answer["candidates"]) == len(plan.candidates)


@pytest.mark.parametrize("flag", ["", "--fsdp"])
@pytest.mark.parametrize("fused", [True, False])
def test_the_code_that_the_command_prints_runs(fused, flag, capsys, monkeypatch):
    def plan_with_one_candidate(**arguments):
        plan = spmd.plan(**arguments)
        return dataclasses.replace(plan, candidates=(find(plan, 2, fused),))

    monkeypatch.setattr(command, "plan", plan_with_one_candidate)
    assert run_command(f"--tokens 4 --hidden 6 --classes 51 --devices 8 --hardware v4 {flag}") == 0
    table, code = re.split(r"(?=# The best)", capsys.readouterr().out)
    assert "estimated ms" in table
    assert ('jax.P("data", "model")' in code) == bool(flag)
    names = {"jax": jax, "jnp": jnp, "jaxce": jaxce}
    names |= {"hidden": jnp.ones((4, 6)), "kernel": jnp.ones((6, 51)), "labels": jnp.arange(4)}
    with jax.set_mesh(None):  # Leaving this restores the mesh that the code sets.
        exec(code, names)
    assert float(names["loss"]) == pytest.approx(np.log(51))


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A stand-in for a device of a job with eight GPUs on each node."""

    id: int
    slice_index: int
    process_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100"


def test_meshes_may_span_gpu_nodes(capsys):
    gpus = [Gpu(i, i // 8, i // 8) for i in range(16)]
    run_command("--tokens 16384 --hidden 4096 --classes 128256 --devices 16 --hardware h100")
    code = re.search(r"# The best.*(?=jax.set_mesh)", capsys.readouterr().out, re.DOTALL)[0]
    plan, names = spmd.plan(**LLAMA, num_devices=16, hardware="h100"), {"jax": jax}
    with mock.patch.multiple(jax, devices=lambda: gpus, device_count=lambda: 16):
        exec(code, names)
        assert names["mesh"] == plan.best.mesh()
        meshes = find(plan, 2, fused=True).mesh(), spmd.loss_strategy((8, 3), None, 8).mesh()
        assert spmd.loss_strategy((16, 3), None, 16).mesh().devices[:, 0].tolist() == gpus
    assert meshes[0].devices.tolist() == [gpus[:8], gpus[8:]]  # The classes stay within a node.
    assert meshes[1].devices[:, 0].tolist() == gpus[:8]


def test_the_command_names_its_own_option_in_an_error():
    with pytest.raises(ValueError, match="--devices must be at least 1, got 0"):
        run_command("--tokens 4 --hidden 3 --classes 5 --devices 0 --hardware v4")
