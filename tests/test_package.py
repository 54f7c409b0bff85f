"""The public names, what importing them costs, and the direction of imports."""

import ast
import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jaxce

LAYERS = [
    {"_arguments", "_slicing"},
    {"_sharding"},
    {"_losses", "_graph"},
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


def public_api():
    for module in (jaxce, jaxce.graph, jaxce.spmd, jaxce.nnx, jaxce.linen):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                yield path + signature(value)
            elif inspect.isclass(value):
                yield path + signature(value.__init__)
                fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
                for member, attribute in sorted(vars(value).items()):
                    if member.startswith("_") and member != "__call__":
                        continue
                    if isinstance(attribute, property):
                        yield f"{path}.{member}"
                    elif inspect.isfunction(attribute) and member not in [f.name for f in fields]:
                        yield f"{path}.{member}{signature(attribute)}"


def test_public_names_and_signatures_are_pinned():
    pinned = (Path(__file__).parent / "public_api.txt").read_text("utf-8").splitlines()
    assert list(public_api()) == pinned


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
