"""Gives every test eight simulated CPU devices, strict settings and a cache of compiled code.

`pytest` runs on the CPU, even if there is an accelerator. `pytest -m accelerator` runs on JAX's
default device. `JAX_PLATFORMS=cuda,cpu pytest` runs on a GPU all the tests that need no mesh.
"""

import os
from pathlib import Path

import jax
import pytest

from jaxce._sweep import primitive

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_rank_promotion", "raise")

# Workers share the cache without a lock. One that reads a half-written entry fails to decompress
# it, and compiles the program itself. JAX_ENABLE_COMPILATION_CACHE=false turns the cache off.
if not jax.config.jax_compilation_cache_dir:
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # Ours are many and small.

# Otherwise the first worker would take 75% of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _accelerator_subset(config):
    return config.option.markexpr == "accelerator"


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """No workers for the subset, nor on a TPU, which only one process at a time can open."""
    on_tpu = "tpu" in os.environ.get("JAX_PLATFORMS", "")
    return 0 if _accelerator_subset(config) or on_tpu else None


def pytest_configure(config):
    if _accelerator_subset(config):
        return
    platforms = (os.environ.get("JAX_PLATFORMS") or "cpu").split(",")
    # The variable is for the processes that tests start.
    os.environ["JAX_PLATFORMS"] = ",".join(dict.fromkeys([*platforms, "cpu"]))
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])


def pytest_terminal_summary(terminalreporter, config):
    if _accelerator_subset(config):
        device = jax.devices()[0].device_kind
        terminalreporter.write_line(f"Ran on {device}, with JAX {jax.__version__}.")


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(request):
    """Most tests spend longer in LLVM's optimiser than it saves them, and so go without it.

    XLA's own passes, which decide on memory and collectives, still run. Modules that are marked
    `optimized` keep it, and with JAXCE_OPTIMIZED=1 all do.
    """
    optimized = request.node.get_closest_marker("optimized") or os.environ.get("JAXCE_OPTIMIZED")
    jax.config.update("jax_disable_most_optimizations", not optimized)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not optimized)  # For child processes.


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def cpu_devices(monkeypatch):
    """Gives the eight CPU devices to code that asks for the default ones, as `mesh()` does."""
    devices = jax.devices("cpu")
    monkeypatch.setattr(jax, "devices", lambda backend=None: devices)
    monkeypatch.setattr(jax, "device_count", lambda backend=None: len(devices))
    with jax.default_device(devices[0]):
        yield


@pytest.fixture
def accelerator_code(monkeypatch):
    """Makes a CPU run the code that is otherwise compiled only for a GPU."""

    launch = primitive.launch

    def for_a_gpu(sweep, platform, *arrays):
        return launch(sweep, platform and "gpu", *arrays)

    monkeypatch.setattr(primitive, "launch", for_a_gpu)
    with jax.default_prng_impl("unsafe_rbg"):
        yield  # An unusual setting is part of jit's key, so no trace is shared with other tests.
