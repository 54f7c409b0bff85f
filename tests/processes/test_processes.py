"""Every op across real processes, joined by `jax.distributed` on loopback."""

import contextlib
import functools
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxce._cli import processes
from tests.processes.cases import ARRAYS, CASES, plain_mean, value_and_gradients


@pytest.fixture(scope="module", params=[(2, "Explicit"), (4, "Auto")], ids=str)
def job(request, tmp_path_factory):
    """What each process saved."""
    count, axis_type = request.param
    folder = tmp_path_factory.mktemp("job")
    with contextlib.chdir(Path(__file__).parents[2]):
        command = [sys.executable, "-m", "tests.processes.worker", str(folder), axis_type]
        processes.spawn(command, count)
    return [pickle.loads((folder / f"{i}.pickle").read_bytes()) for i in range(count)]


def arrays(names):
    return [ARRAYS[name][0] for name in names.split()]


def assert_shards_match(job, name, expected):
    for results in job:
        for shards, whole in zip(results[name], expected, strict=True):
            assert shards
            for index, data in shards:
                np.testing.assert_allclose(data, np.asarray(whole)[index], rtol=1e-5, atol=1e-5)


@functools.cache
def plain_results(name):
    case = CASES[name]
    return jax.jit(functools.partial(value_and_gradients, case.plain))(*arrays(case.operands))


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients(job, name):
    assert_shards_match(job, name, plain_results(name))


def test_a_flax_training_step(job):
    hidden, kernel, labels = arrays("hidden kernel labels")
    loss, gradient = jax.jit(jax.value_and_grad(lambda w: plain_mean(hidden @ w, labels)))(kernel)
    assert_shards_match(job, "train step", (loss, kernel - 0.5 * gradient))


def test_eager_checks_read_no_other_process(job):
    assert_shards_match(job, "eager", [jax.jit(plain_mean)(*arrays("logits labels weights"))])


def test_a_bad_index_on_one_process_reaches_all_of_them(job):
    for results in job:
        assert "labels" in results["bad label"] and "77" in results["bad label"]
        assert "senders" in results["bad sender"] and "77" in results["bad sender"]
        assert np.isnan(results["traced bad label"])
