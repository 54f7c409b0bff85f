"""The public names, what importing them costs, and the direction of imports."""

import ast
import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxce
from tests.flax_nnx import needs_nnx

MODULES = ["jaxce", "jaxce.graph", "jaxce.spmd", "jaxce.nnx", "jaxce.linen"]
LAYERS = [
    {"_core"},
    {"_sharding"},
    {"_logits"},
    {"_ops", "_graph"},
    {"_planning", "_head", "graph"},
    {"spmd", "nnx", "linen"},
    {"__init__"},
    {"_cli"},
    {"__main__"},
]


def signature(function):
    """Parameters and defaults, without annotations or anything that varies between runs."""
    parameters = []
    for p in inspect.signature(function).parameters.values():
        default = p.default
        if inspect.isclass(default):
            default = default.__name__
        elif default is not p.empty and re.search(r" at 0x|^<", repr(default)):
            default = ...
        parameters.append(
            p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else default)
        )
    return str(inspect.Signature(parameters))


def public_api(modules=MODULES):
    for module in map(importlib.import_module, modules):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                yield path + signature(value)
            elif inspect.isclass(value):
                yield path + signature(value.__init__)
                fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
                bases = [base for base in value.__mro__ if base.__module__.startswith("jaxce.")]
                members = {k: v for base in reversed(bases) for k, v in vars(base).items()}
                for member, attribute in sorted(members.items()):
                    if member.startswith("_") and member != "__call__":
                        continue
                    if isinstance(attribute, property):
                        yield f"{path}.{member}"
                    elif inspect.isfunction(attribute) and member not in [f.name for f in fields]:
                        yield f"{path}.{member}{signature(attribute)}"


def module_of(line):
    return max((name for name in MODULES if line.startswith(f"{name}.")), key=len)


@pytest.mark.parametrize(
    "module", [pytest.param(m, marks=needs_nnx if m == "jaxce.nnx" else ()) for m in MODULES]
)
def test_public_names_and_signatures_are_pinned(module):
    pinned = (Path(__file__).parent / "public_api.txt").read_text("utf-8").splitlines()
    assert list(public_api([module])) == [line for line in pinned if module_of(line) == module]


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
