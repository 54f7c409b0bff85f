"""Gives every test eight simulated CPU devices, and forbids implicit rank promotion."""

import os

import jax
import pytest

# JAX_PLATFORMS=cuda,cpu runs the tests that need no mesh on a GPU; meshes stay on the CPU.
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
