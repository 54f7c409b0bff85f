"""The planner against the compiler and against sums done by hand, and the `plan` command."""

import argparse
import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxce
from jaxce import spmd
from jaxce._cli import plan as command

LLAMA = {"tokens": 16384, "hidden": 4096, "classes": 128256}
CHIP = spmd.Hardware(flops=1e14, memory_bytes=1e12, memory_bandwidth=1e30, link_bandwidth=1e10)


def find(plan, batch_shards, fused):
    (candidate,) = (
        c for c in plan.candidates if (c.batch_shards, c.fused) == (batch_shards, fused)
    )
    return candidate


def compile_candidate(candidate, tokens, hidden, classes):
    options = {"num_classes": classes, "reduction": "mean"}

    def loss(hidden, kernel, labels):
        if not candidate.fused:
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


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("batch_shards", [1, 2, 4, 8])
@pytest.mark.parametrize(
    ("tokens", "hidden", "classes"),
    [(16384, 64, 8001), (512, 1024, 8192), (65536, 1024, 128256)],
    ids=["padded logits dominate", "the kernel dominates", "several chunks"],
)
def test_bytes_agree_with_the_compiler(tokens, hidden, classes, batch_shards, fused):
    sizes = {"tokens": tokens, "hidden": hidden, "classes": classes}
    plan = spmd.plan(**sizes, num_devices=8, hardware="v5e", dtype="float32")
    candidate = find(plan, batch_shards, fused)
    compiled = compile_candidate(candidate, **sizes)

    trips = -(-tokens // batch_shards // candidate.chunk_size) if fused else 1
    moved = sum(c.bytes * (trips if c.in_loop else 1) for c in spmd.collectives(compiled))
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    assert candidate.collective_bytes == pytest.approx(moved, rel=0.05)
    assert candidate.memory_bytes == pytest.approx(held, rel=0.25)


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
    assert find(plan, 4, fused=True).estimated_seconds == pytest.approx(expected, rel=1e-6)


def test_the_best_is_the_fastest_that_fits():
    plan = spmd.plan(**LLAMA | {"tokens": 2**17}, num_devices=4, hardware="v5e")
    fitting = [c for c in plan.candidates if c.memory_bytes <= 16e9]
    assert 0 < len(fitting) < len(plan.candidates)
    assert (
        fitting == [c for c in plan.candidates if c.fits] == list(plan.candidates[: len(fitting)])
    )
    assert plan.best.estimated_seconds == min(c.estimated_seconds for c in fitting)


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
        ({"hardware": "v9"}, ValueError, "'v4', 'v5e', 'v5p', 'v6e', 'a100', 'h100', got 'v9'"),
        ({"tokens": 0}, ValueError, "tokens must be at least 1, got 0"),
        ({"num_devices": -8}, ValueError, "num_devices must be at least 1"),
        ({"hidden": 4096.0}, TypeError, "hidden must be an integer"),
        ({"dtype": "int8"}, ValueError, "dtype must be one of 'bfloat16'"),
        ({"dtype": "half-ish"}, ValueError, "dtype must be one of 'bfloat16'"),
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


@pytest.mark.parametrize("fused", [True, False])
def test_the_code_that_the_command_prints_runs(fused, capsys, monkeypatch):
    def plan_with_one_candidate(**arguments):
        plan = spmd.plan(**arguments)
        return dataclasses.replace(plan, candidates=(find(plan, 2, fused),))

    monkeypatch.setattr(command, "plan", plan_with_one_candidate)
    assert run_command("--tokens 4 --hidden 3 --classes 5 --devices 8 --hardware v4") == 0
    table, code = re.split(r"(?=# The best)", capsys.readouterr().out)
    assert "estimated ms" in table
    names = {"jax": jax, "jnp": jnp, "jaxce": jaxce}
    names |= {"hidden": jnp.ones((4, 3)), "kernel": jnp.ones((3, 5)), "labels": jnp.arange(4)}
    with jax.set_mesh(None):  # Leaving this restores the mesh that the code sets.
        exec(code, names)
    assert float(names["loss"]) == pytest.approx(np.log(5))


def test_the_command_names_its_own_option_in_an_error():
    with pytest.raises(ValueError, match="--devices must be at least 1, got 0"):
        run_command("--tokens 4 --hidden 3 --classes 5 --devices 0 --hardware v4")
