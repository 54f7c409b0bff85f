"""Values and gradients recorded from `paddle.geometric`.

Compiling all 300 cases in every way takes minutes, so each way gets its own spread of them.
JAXCE_EXHAUSTIVE=1 runs the lot.
"""

import contextlib
import functools

import jax
import numpy as np
import pytest

from jaxce import graph
from tests import recorded
from tests.graph.oracle import assert_close, with_gradients
from tests.meshes import make_mesh, put
from tests.tables import EXHAUSTIVE

WAYS = ("whole", "in chunks", "edges split", "reference")
CASES = [(op, c) for op in ("send_ue_recv", "send_u_recv", "send_uv") for c in recorded.load(op)]
# A stride that is prime to the 16 pairs of ops, so that it moves through them.
STRIDE = 1 if EXHAUSTIVE else 37


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("way", "name", "case"),
    [
        pytest.param(way, name, case, id=f"{way}-{name}-{case['name']}")
        for i, way in enumerate(WAYS)
        for name, case in CASES[9 * i % STRIDE :: STRIDE]
    ],
)
def test_matches_paddle(way, name, case):
    inputs, options = case["inputs"], dict(case["options"])
    if name != "send_uv":
        options |= {"ties": "all", "out_size": options["out_size"] or None}
    if way == "in chunks":
        options["chunk_size"] = 3
    if way == "reference":
        options["implementation"] = "reference"
    features = [key for key in "xy" if key in inputs]
    args = {key: inputs[key] for key in (*features, "src_index", "dst_index", "cotangent")}
    want = [case["outputs"][key] for key in ("out", *(f"grad_{key}" for key in features))]
    if all(inputs[key].ndim == 1 for key in features):  # Paddle makes a column of the result.
        args["cotangent"], want[0] = args["cotangent"].ravel(), want[0].ravel()
    edges = len(args["src_index"])
    if way == "edges split":
        extra = {"send_ue_recv": ["y"], "send_uv": ["cotangent"]}.get(name, [])
        for key in ("src_index", "dst_index", *extra):
            widths = [(0, -edges % 4)] + [(0, 0)] * (args[key].ndim - 1)
            args[key] = put(
                make_mesh(), np.pad(args[key], widths, constant_values=-1), jax.P("model")
            )

    op = with_gradients(functools.partial(getattr(graph, name), **options), len(features))
    # With no edges, jit drops the split operands and could not tell the devices from the others.
    with jax.set_mesh(make_mesh()) if way == "edges split" else contextlib.nullcontext():
        got = list(jax.device_get(jax.jit(op)(*args.values())))

    if name != "send_u_recv":
        per_edge = 0 if name == "send_uv" else 2
        assert not got[per_edge][edges:].any()
        got[per_edge] = got[per_edge][:edges]
    assert_close(got, want, 1e-9)  # Paddle divides by y + 1e-12.
