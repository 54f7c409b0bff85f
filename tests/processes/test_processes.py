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
from jaxce._logits.fsdp import group_size
from tests.graph import forecast
from tests.processes.cases import ARRAYS, CASES, plain_mean, plain_on_partition, value_and_gradients


def arrays(names):
    return [ARRAYS[name][0] for name in names.split()]


def assert_shards_match(job, name, expected):
    for results in job:
        for shards, whole in zip(results[name], expected, strict=True):
            assert shards
            for index, data in shards:
                want = np.asarray(whole)[index]
                np.testing.assert_allclose(data, want, rtol=1e-5, atol=1e-5, err_msg=name)


def test_the_cases_with_groups_have_two_of_two_devices():
    hidden, *kernels = arrays("group_hidden group_kernel crossed_kernel")
    assert [group_size(len(hidden) // 4, x.shape[1:], 4) for x in kernels] == [2, 2]


# Every process compiles every op, so four of them run only a few.
FEW = ["linear_cross_entropy", "top_k", "send_ue_recv"]


@pytest.mark.parametrize(
    ("count", "axis_type", "names"), [(2, "Explicit", CASES), (4, "Auto", FEW)]
)
def test_a_job(count, axis_type, names, tmp_path):
    """One test, since each worker that ran a part of it would have to start the job again."""
    with contextlib.chdir(Path(__file__).parents[2]):
        command = [sys.executable, "-m", "tests.processes.worker", str(tmp_path), axis_type, *names]
        processes.spawn(command, count)
    job = [pickle.loads((tmp_path / f"{i}.pickle").read_bytes()) for i in range(count)]

    for name in names:
        plain = jax.jit(functools.partial(value_and_gradients, CASES[name].plain))
        assert_shards_match(job, name, plain(*arrays(CASES[name].operands)))

    hidden, kernel, labels = arrays("hidden kernel labels")
    loss, gradient = jax.jit(jax.value_and_grad(lambda w: plain_mean(hidden @ w, labels)))(kernel)
    assert_shards_match(job, "train step", (loss, kernel - 0.5 * gradient))

    operands = arrays("edge_kernel split_nodes edges")
    plain = jax.jit(functools.partial(value_and_gradients, plain_on_partition))
    assert_shards_match(job, "Partition", (*plain(*operands), operands[-1]))
    assert_shards_match(job, "NodeLayout", forecast.plain())

    # An eager call's checks read no other process's shards, but a bad index reaches them all.
    assert_shards_match(job, "eager", [jax.jit(plain_mean)(*arrays("logits labels weights"))])
    for results in job:
        assert "labels" in results["bad label"] and "77" in results["bad label"]
        assert "senders" in results["bad sender"] and "77" in results["bad sender"]
        assert np.isnan(results["traced bad label"])
