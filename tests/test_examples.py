"""Runs the examples in the docstrings, the README and the manual."""

import doctest
import importlib
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxce
from jaxce import _cli
from tests.flax_nnx import WHY_NO_NNX, needs_nnx, nnx

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = ["jaxce", "jaxce.graph", "jaxce.spmd", "jaxce.linen"]
NEEDS_A_CLUSTER = "# Needs a cluster."
USES_NNX = re.compile(r"\bnnx\b")


def examples_in(module):
    tests = doctest.DocTestFinder().find(importlib.import_module(module))
    return [test for test in tests if test.examples]


def run_examples(test):
    if nnx is None and any(USES_NNX.search(example.source) for example in test.examples):
        pytest.skip(WHY_NO_NNX)
    test.globs = {"jax": jax, "jnp": jnp, "np": np, "jaxce": jaxce}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(test).failed == 0


def run_as_a_job_of_one(source):
    """Runs `source` in a new process, with what a cluster would tell JAX filled in on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    program = f"""
import functools, jax
jax.distributed.initialize = functools.partial(
    jax.distributed.initialize, {address!r}, 1, 0,
    coordinator_bind_address={address!r}, cluster_detection_method="deactivate",
)
{source}
assert jax.distributed.is_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture(autouse=True)
def as_a_user_runs_them(tmp_path, monkeypatch):
    """JAX's default settings, on the simulated devices, and no mesh left behind."""
    if jax.devices() != jax.devices("cpu"):
        pytest.skip("the examples expect eight simulated CPU devices")
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"), jax.set_mesh(None):
        yield


@pytest.mark.parametrize(
    "test", [test for module in MODULES for test in examples_in(module)], ids=lambda test: test.name
)
def test_docstring(test):
    run_examples(test)


def test_no_example_is_out_of_reach():
    public = [test for module in MODULES for test in examples_in(module)]
    private = (
        path.read_text("utf-8") for path in (ROOT / "jaxce").rglob("*.py") if path.stem != "nnx"
    )
    assert sum(len(test.examples) for test in public) == sum(text.count(">>> ") for text in private)


@needs_nnx
def test_the_nnx_docstrings():
    for test in examples_in("jaxce.nnx"):
        run_examples(test)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda page: page.name
)
def test_page(page):
    """Without NNX, this leaves out the blocks that use it or what they define, and then skips."""
    text, namespace, left_out = page.read_text("utf-8"), {"__name__": "__main__"}, set()
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback give the page's own line numbers.
        code = compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec")
        if block[1].startswith(NEEDS_A_CLUSTER):
            run_as_a_job_of_one(block[1])
            continue
        if nnx is None and USES_NNX.search(block[1]):
            left_out.update(code.co_names)
            continue
        try:
            exec(code, namespace)
        except NameError as error:
            if error.name not in left_out:
                raise
            left_out.update(code.co_names)
    if left_out:
        pytest.skip(WHY_NO_NNX)


def test_the_plan_in_the_manual_is_what_the_command_prints(capsys):
    page = (ROOT / "docs" / "planning.md").read_text("utf-8")
    flags, shown = re.search(r"^\$ jaxce (plan .*?)\n(.*?)^```", page, re.M | re.DOTALL).groups()
    _cli.main(flags.split())
    assert capsys.readouterr().out == shown
