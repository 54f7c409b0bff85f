"""What `python -m bench` reports, on cases made up here. No test depends on how long one takes."""

import functools
import itertools
import json
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bench import __main__ as bench
from bench import jobs, rivals
from bench.timed import harness, lazy, linear, sample
from bench.timed.harness import Case, Contender, Unavailable, attempt, jitted

X = np.arange(4, dtype="float32")


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command on the given cases, and returns its status, JSON object and table."""
    monkeypatch.setattr(harness, "_seconds", lambda contender: 1.0)

    def run(cases, *flags):
        monkeypatch.setitem(sys.modules, "bench.timed.logits", SimpleNamespace(cases=lambda: cases))
        status = bench.main(["--suite=logits", "--json", *flags])
        out, table = capsys.readouterr()
        return status, json.loads(out), table

    return run


def doubling(*others, **fields):
    return Case("doubling", [jitted("product", lambda x: 2 * x, X), *others], **fields)


def fail(error):
    raise error


def labels(entries):
    return [entry["contender"] for entry in entries]


def test_a_failed_case_costs_no_other(run):
    status, result, table = run({"large": lambda: fail(MemoryError("full")), "small": doubling})
    assert status == 1 and labels(result["rows"]) == ["product"]
    assert "logits: large\n  The case FAILED: MemoryError: full" in table


def test_only_contenders_that_run_and_agree_get_rows(run):
    others = [
        jitted("sum", lambda x: x + x, X),
        Contender("foreign", lambda: "0 2 4 6", to_numpy=lambda text: np.float32(text.split())),
        jitted("limit", jnp.negative, X, compared=False),
        jitted("wrong", lambda x: 2.001 * x, X),
        jitted("NaN", lambda x: x * jnp.nan, X),
        jitted("broadcasts", lambda x: 2 * x[None], X),
        attempt("unbuilt", lambda: fail(ValueError("no"))),
    ]
    status, result, _ = run({"case": lambda: doubling(*others)})
    assert labels(result["rows"]) == ["product", "sum", "foreign", "limit"]
    assert status == 1 and labels(result["gaps"]) == ["wrong", "NaN", "broadcasts", "unbuilt"]


@pytest.mark.parametrize("when", ["compiled", "first run", "timed"])
def test_a_baseline_that_runs_out_of_memory_costs_only_its_row_and_the_ratios(
    run, monkeypatch, when
):
    full = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    monkeypatch.setattr(harness, "_seconds", lambda contender: (contender.run(), 1.0)[1])

    def case():
        results = [2 * X] * 2 if when == "timed" else []
        baseline = Contender("dense", lambda: results.pop() if results else fail(full), 64)
        if when == "compiled":
            with monkeypatch.context() as patch:
                patch.setattr(jax.stages.Lowered, "compile", lambda self: fail(full))
                baseline = jitted("dense", lambda x: 2 * x, X)
        others = [
            jitted("limit", jnp.negative, X, compared=False),
            jitted("jaxce", lambda x: x + x, X),
            jitted("wrong", lambda x: 3 * x, X),
        ]
        return Case("doubling", [baseline, *others])

    status, result, table = run({"case": case})
    assert labels(result["rows"]) == ["limit", "jaxce"]
    ours = result["rows"][1]
    assert (ours["seconds"], ours["time_ratio"], ours["temp_ratio"]) == (1.0, None, None)
    assert status == 1 and sorted(labels(result["gaps"])) == ["dense", "wrong"]
    assert "dense FAILED: JaxRuntimeError: RESOURCE_EXHAUSTED" in table


@pytest.mark.parametrize(("platform", "agree"), [("tpu", ["rounded"]), ("gpu", []), ("cpu", [])])
def test_float32_products_that_keep_8_bits_agree_only_on_a_tpu(run, monkeypatch, platform, agree):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64), "float32")
    rounded_a, rounded_b = (x.astype(jnp.bfloat16).astype("float32") for x in (a, b))
    contenders = [
        Contender("exact", lambda: a @ b),
        Contender("rounded", lambda: rounded_a @ rounded_b),
        Contender("wrong", lambda: 1.05 * a @ b),
    ]
    tolerance = linear.Shape(64, 64, 64, "float32").tolerance
    _, result, _ = run({"case": lambda: Case("product", contenders, tolerance)})
    assert labels(result["rows"]) == ["exact", *agree]


def test_absent_peers_are_named_and_are_no_failure(run, monkeypatch):
    monkeypatch.setattr(harness, "PEERS", ("numpy", "a_missing_peer"))
    peer = attempt("peer", lambda: fail(Unavailable("too old")))
    status, result, table = run({"case": lambda: doubling(peer)})
    assert status == 0 and result["absent"] == ["a_missing_peer"]
    assert "not installed: a_missing_peer." in table and "peer not run: too old" in table


def test_the_baseline_is_the_fastest_spelling_that_runs(monkeypatch):
    monkeypatch.setattr(harness, "_seconds", lambda contender: contender.run())
    runs = {"too large": lambda: fail(MemoryError()), "slow": lambda: 2, "quick": lambda: 1}
    best = harness.fastest("dense", {name: Contender(name, run) for name, run in runs.items()})
    assert (best.name, best.run()) == ("dense (quick)", 1)


def test_a_bfloat16_case_has_a_row_for_bfloat16_storage():
    job = jobs.Job(["only"], lambda *_: None, lambda size, storage_dtype=None: storage_dtype)
    case = linear.compare("case", job, Contender, (), linear.Shape(8, 6, 80, "bfloat16"))
    assert {contender.name: contender.run() for contender in case.contenders} == {
        "dense (only)": None,
        "scan (only)": None,
        "jaxce": None,
        "jaxce, stored in bfloat16": jnp.bfloat16,
    }


def test_rows_are_written_before_the_next_case_starts(run, tmp_path, capsys):
    path = tmp_path / "rows.json"
    with pytest.raises(KeyboardInterrupt):
        run({"first": doubling, "second": lambda: fail(KeyboardInterrupt())}, f"--output={path}")
    assert labels(json.loads(path.read_text("utf-8"))["rows"]) == ["product"]
    assert "product" in capsys.readouterr().err


def test_a_sweep_adds_a_row_for_each_chunk_size(run):
    asked = []

    def build(size):
        asked.append(size)
        return jitted("jaxce", lambda x: x + x, X)

    _, result, _ = run({"case": lambda: doubling(with_chunk_size=build)}, "--chunk-size", "2", "8")
    assert asked == [2, 8]
    assert labels(result["rows"])[1:] == ["jaxce, chunk_size=2", "jaxce, chunk_size=8"]


def test_an_accelerator_run_starts_no_case_that_would_end_after_eight_minutes(run, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(bench, "time", clock)
    monkeypatch.setattr(harness, "on_accelerator", lambda: True)

    def three_minutes():
        clock.now += 180
        return doubling()

    status, result, _ = run(dict.fromkeys("abc", three_minutes))
    assert status == 0 and len(result["rows"]) == 2
    assert [gap["case"] for gap in result["gaps"]] == ["logits: c"]


def test_an_accelerator_is_timed_after_its_clock_settles(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(harness, "time", clock)
    monkeypatch.setattr(harness, "on_accelerator", lambda: True)
    durations = itertools.chain([0.005] * 20, itertools.repeat(0.01))  # Boosted, then throttled.

    def work():
        clock.now += next(durations)

    (row,), _ = harness.measure(Case("case", [Contender("only", work)]), rounds=1)
    assert row.seconds == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("job", "operands"),
    [
        (jobs.cross_entropy("none"), "hidden kernel labels"),
        (jobs.cross_entropy(**jobs.OPTIONS), "hidden kernel labels"),
        (jobs.lora(), "hidden a b kernel labels"),
        (jobs.distillation("kl"), "hidden kernel other b"),
        (jobs.distillation("jsd"), "hidden kernel other b"),
        (jobs.log_probs(), "hidden kernel ids"),
        (jobs.top_k(3), "hidden kernel"),
    ],
    ids=["unreduced", "options", "lora", "kl", "jsd", "log_probs", "top_k"],
)
def test_the_rivals_compute_what_jaxce_does(job, operands):
    rng = np.random.default_rng(0)
    shapes = {"hidden": (8, 5), "kernel": (5, 11), "other": (8, 2), "a": (5, 2), "b": (2, 11)}
    arrays = {name: rng.standard_normal(shape, "float32") for name, shape in shapes.items()}
    arrays |= {"labels": rng.integers(11, size=8), "ids": rng.integers(11, size=(8, 3))}

    def results(function):
        return jax.tree.leaves(jax.jit(function)(*(arrays[name] for name in operands.split())))

    fused = results(functools.partial(job.fused, None))
    # The tiles are the same code in every spelling, so one of them checks it.
    for rival in [*job.rivals(None).values(), job.rivals(4).popitem()[1]]:
        for got, want in zip(results(rival), fused, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def test_the_rival_samplers_keep_the_same_nucleus():
    logits = np.log(np.float32([[0.1, 0.4, 0.2, 0.3]]))
    for cut in rivals.top_p_by_sort, rivals.top_p_by_bisection:
        assert np.isfinite(cut(jnp.asarray(logits), 0.5)).tolist() == [[False, True, False, True]]


@pytest.mark.parametrize("name", sample.cases())
def test_the_samplers_run_at_a_small_size(run, monkeypatch, name):
    monkeypatch.setattr(sample, "SHAPE", (2, 8))
    status, result, table = run({name: sample.cases()[name]})
    assert status == 0 and "jaxce" in labels(result["rows"]), table


@pytest.mark.parametrize("name", ["distillation, kl", "log_probs", "log_probs of one id", "top_k"])
def test_the_cases_on_lazy_logits_run_and_agree_at_a_small_size(run, monkeypatch, name):
    monkeypatch.setattr(lazy, "Shape", lambda *_: linear.Shape(8, 6, 80, "float32"))
    status, result, table = run({name: lazy.cases()[name]})
    assert status == 0 and "jaxce" in labels(result["rows"]), table
