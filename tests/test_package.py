"""What importing the package costs, and the direction of imports."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxce

LAYERS = [
    {"_core"},
    {"_mesh"},
    {"_sweep"},
    {"_logits"},
    {"_ops", "_graph"},
    {"_spmd", "_head", "graph"},
    {"spmd", "nnx", "linen"},
    {"__init__"},
    {"_cli"},
    {"__main__"},
]


def test_a_broken_nnx_gets_both_versions_and_the_fix():
    program = """
import sys, flax, jax, jaxce, pytest
sys.modules["flax.nnx"] = None  # Importing it now raises ImportError.
message = f"Flax {flax.__version__} .* JAX {jax.__version__}.*pip install.*jaxce.linen"
with pytest.raises(ImportError, match=message):
    jaxce.nnx
assert jaxce.linen.SoftmaxHead(3).num_classes == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parent.parent)


def test_importing_loads_no_flax_and_starts_no_back_end():
    program = """
import sys, jax, jaxce
assert not {"flax", "optax", "rich"} & sys.modules.keys()
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a back end has started.
assert jax.device_count("cpu") == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parent.parent)


@pytest.mark.parametrize("module", [jaxce, jaxce.graph, jaxce.spmd])
def test_a_public_name_belongs_to_its_public_module(module):
    public = [getattr(module, name) for name in module.__all__]
    assert {x.__module__ for x in public if callable(x)} == {module.__name__}


@pytest.mark.parametrize("module", [jaxce, jaxce.graph, jaxce.spmd])
def test_every_public_parameter_has_an_entry(module):
    public = [x for name in module.__all__ if callable(x := getattr(module, name))]
    members = (vars(x).items() for x in public if inspect.isclass(x))
    methods = [x for items in members for name, x in items if not name.startswith("_")]
    for x in (*public, *(getattr(x, "__func__", x) for x in methods)):
        if inspect.isfunction(x) or inspect.isclass(x):
            entries = re.findall(r"^  \**(\w+):", inspect.getdoc(x), re.M)
            assert set(inspect.signature(x).parameters) <= {"self", "cls", *entries}, x


def test_imports_run_one_way_and_use_public_jax():
    root = Path(jaxce.__file__).parent
    rank = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for file in root.rglob("*.py"):
        own = Path(file.relative_to(root).parts[0]).stem
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *rest in ((prefix + alias.name).split(".") for alias in node.names):
                assert "_src" not in rest, file
                if package == "jaxce":
                    used = rest[0] if rest and rest[0] in rank else "__init__"
                    assert used == own or rank[used] < rank[own], f"{file} imports {used}"
