"""Runs the examples in the docstrings, the README and the manual."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxce

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [
    m.name for m in pkgutil.walk_packages(jaxce.__path__, "jaxce.") if "__main__" not in m.name
]
DOCTESTS = [
    test
    for name in MODULES
    for test in doctest.DocTestFinder().find(importlib.import_module(name))
    if test.examples
]


@pytest.fixture(autouse=True)
def as_a_user_runs_them(tmp_path, monkeypatch):
    """JAX's default settings, on the simulated devices, and no mesh left behind."""
    if jax.default_backend() != "cpu":
        pytest.skip("the examples expect eight simulated CPU devices")
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"), jax.set_mesh(None):
        yield


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_docstring(test):
    test.globs = {"jax": jax, "jnp": jnp, "np": np, "jaxce": jaxce}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(test).failed == 0


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda page: page.name
)
def test_page(page):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback give the page's own line numbers.
        code = compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec")
        if not block[1].startswith("# Needs a cluster."):
            exec(code, namespace)
