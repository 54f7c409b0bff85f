"""`jaxce plan`: ranks the ways to split an output head, and prints the code for the best."""

import argparse
import dataclasses
import json
import math

from jaxce._core.arrays import MAX_COUNT
from jaxce._spmd.estimates import CHIPS
from jaxce._spmd.meshes import as_count
from jaxce._spmd.planner import BATCH_AXIS, CLASS_AXIS, DTYPES, Candidate, plan

_COUNTS = (
    ("tokens", "N", "tokens in one step, on all devices together"),
    ("hidden", "D", "the hidden size"),
    ("classes", "V", "the number of classes"),
    ("devices", "P", "JAX devices in one TPU slice or GPU node; a TPU7x chip is two"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, letter, meaning in _COUNTS:
        parser.add_argument(f"--{name}", type=int, required=True, metavar=letter, help=meaning)
    parser.add_argument("--hardware", required=True, metavar="NAME", help=", ".join(CHIPS))
    parser.add_argument(
        "--dtype", default="bfloat16", metavar="T", help=f"{', '.join(DTYPES)} (default: bfloat16)"
    )
    parser.add_argument(
        "--fsdp", action="store_true", help="split the kernel's rows over the batch axis too"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")


def run(args: argparse.Namespace) -> int:
    devices = as_count("--devices", args.devices)
    counts = {
        "tokens": as_count("--tokens", args.tokens, MAX_COUNT * devices),
        "hidden": as_count("--hidden", args.hidden),
        "classes": as_count("--classes", args.classes),
        "devices": devices,
    }
    result = plan(
        tokens=args.tokens,
        hidden=args.hidden,
        classes=args.classes,
        num_devices=args.devices,
        hardware=args.hardware,
        dtype=args.dtype,
        fsdp=args.fsdp,
    )
    if args.json:
        answer = {
            "hardware": {"name": args.hardware, **dataclasses.asdict(result.hardware)},
            "dtype": args.dtype,
            "fsdp": args.fsdp,
            "best": result.best and _as_json(result.best),
            "candidates": [_as_json(candidate) for candidate in result.candidates],
        }
        print(json.dumps(counts | answer, indent=1))
        return 0
    print(result)
    if result.best:
        print(f"\n{_code(result.best, args.classes)}")
    return 0


def _as_json(candidate: Candidate) -> dict[str, object]:
    return dataclasses.asdict(candidate) | {"specs": [list(spec) for spec in candidate.specs]}


def _code(best: Candidate, classes: int) -> str:
    """Lines that run `best`, given `hidden`, `kernel` and `labels`."""
    specs = ", ".join(f"jax.P({', '.join(map(repr, spec))})" for spec in best.specs)
    shape = best.batch_shards, best.class_shards
    lines = [
        "# The best candidate, for hidden [N, D], kernel [D, V] and labels [N]:",
        "from jax.experimental.mesh_utils import create_device_mesh",
        f"devices = jax.devices()[:{math.prod(shape)}]",
        f"grid = create_device_mesh({shape}, devices, allow_split_physical_axes=True)",
        f"mesh = jax.sharding.Mesh(grid, {BATCH_AXIS, CLASS_AXIS}, "
        "(jax.sharding.AxisType.Explicit,) * 2)",
        "jax.set_mesh(mesh)",
        f"specs = {specs}",
    ]
    options = "reduction='mean'"
    if padding := best.padded_classes - classes:
        lines.append(f"kernel = jnp.pad(kernel, ((0, 0), (0, {padding})))")
        options += f", num_classes={classes}"
    lines.append("hidden, kernel, labels = jax.device_put((hidden, kernel, labels), specs)")
    if best.fused:
        lines.append(f"loss = jaxce.linear_cross_entropy(hidden, kernel, labels, {options})")
    else:
        if best.fsdp:
            lines.append(f"kernel = jax.sharding.reshard(kernel, jax.P(None, {CLASS_AXIS!r}))")
        lines.append("logits = jnp.dot(hidden, kernel, preferred_element_type=jnp.float32)")
        lines.append(f"loss = jaxce.softmax_cross_entropy(logits, labels, {options})")
    return "\n".join(lines).replace("'", '"')
