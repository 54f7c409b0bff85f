"""Second derivatives, `vmap`, `scan` and `checkpoint`, and what the compiler is given."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxce import graph
from tests.graph import oracle
from tests.graph.oracle import assert_close, random_graph, with_gradients

OPS = {
    "mean": functools.partial(graph.send_ue_recv, message_op="div", reduce_op="mean"),
    "max": functools.partial(graph.send_ue_recv, message_op="mul", reduce_op="max"),
    "min": functools.partial(graph.send_ue_recv, message_op="div", reduce_op="min", ties="all"),
    "dot": lambda x, y, s, r, **how: graph.send_uv(x, x, s, r, message_op="dot", **how),
    "softmax": lambda x, y, s, r, **how: graph.edge_softmax(y, r, out_size=len(x), **how),
}


def energy(op, senders, receivers, **how):
    return lambda features: jnp.sin(op(*features, senders, receivers, **how)).sum()


def grad_of_grad(function):
    return jax.grad(lambda features: sum((g**2).sum() for g in jax.grad(function)(features)))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("name", "transform"),
    [("mean", grad_of_grad), ("min", grad_of_grad), ("max", jax.hessian), ("softmax", jax.hessian)],
)
def test_second_derivatives_match_the_reference(name, transform):
    x, y, *edges = random_graph(np.random.default_rng(0), (2,), (1,))
    got, want = (
        jax.jit(transform(energy(OPS[name], *edges, **how)))((np.float64(x), np.float64(y)))
        for how in ({"chunk_size": 5}, {"implementation": "reference"})
    )
    assert any(np.any(array) for array in jax.tree.leaves(want))
    assert_close(got, want, 1e-10)


def test_the_reference_serves_jvp():
    def op(y):
        options = {"out_size": 1, "reduce_op": "max", "implementation": "reference"}
        return graph.segment_reduce(y, [0, 0, 0], **options)

    assert jax.jvp(op, (np.float32([3, 3, 1]),), (np.float32([2, 4, 9]),))[1].tolist() == [3]


@pytest.mark.parametrize("outer", ["vmap", "scan"])
def test_a_batch_of_graphs(outer):
    rng = np.random.default_rng(0)
    graphs = [(*random_graph(rng, (2,), (1,)), np.float32(rng.normal(size=(7, 2)))) for _ in "ab"]
    op = with_gradients(jax.checkpoint(functools.partial(OPS["max"], chunk_size=5)))
    run = jax.vmap(op) if outer == "vmap" else lambda *a: jax.lax.map(lambda g: op(*g), a)
    got = jax.jit(run)(*map(np.stack, zip(*graphs, strict=True)))
    want = [oracle.send_ue_recv(*g, "mul", "max") for g in graphs]
    assert_close(got, [np.stack(arrays) for arrays in zip(*want, strict=True)])


def shapes(edges, x_features, y_features, dtype="float32"):
    index = jax.ShapeDtypeStruct((edges,), "int32")
    x = jax.ShapeDtypeStruct((100, x_features), dtype)
    return (x, jax.ShapeDtypeStruct((edges, y_features), dtype)), index, index


@pytest.mark.parametrize(
    ("name", "y_features", "transform"),
    [
        ("max", 64, jax.grad),
        ("dot", 1, jax.grad),
        ("max", 1, grad_of_grad),
    ],
)
def test_no_temporary_holds_the_features_of_every_edge(name, y_features, transform):
    edges = 1_000_003
    run = jax.jit(lambda features, *index: transform(energy(OPS[name], *index))(features))
    compiled = run.lower(*shapes(edges, 64, y_features)).compile()
    # The messages would take 256 bytes an edge.
    assert compiled.memory_analysis().temp_size_in_bytes < 40 * edges


def test_edge_softmax_holds_no_per_edge_temporary_even_in_bfloat16():
    (_, scores), _, receivers = shapes(1_000_003, 1, 64, "bfloat16")
    op = with_gradients(functools.partial(graph.edge_softmax, out_size=100), 1)
    compiled = jax.jit(op).lower(scores, receivers, scores).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 1_000_003


def test_the_default_chunk_follows_the_platform_compiled_for():
    features, *index = shapes(10_000_000, 64, 1)

    def chunk(platform):
        traced = jax.jit(graph.send_ue_recv).trace(*features, *index)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        return max(int(rows) for rows in re.findall(r"tensor<(\d+)x64xf32>", text))

    assert 16 * chunk("cpu") <= min(chunk("tpu"), chunk("cuda"))


def test_a_second_eager_call_compiles_nothing(caplog):
    x, y, *edges = random_graph(np.random.default_rng(0), (5,), (1,))

    def compilations():
        caplog.clear()
        with jax.log_compiles():
            jax.value_and_grad(energy(OPS["max"], *edges))((x, y))
            OPS["max"](x, y, *edges)
        return [record for record in caplog.records if "Compiling" in record.getMessage()]

    assert compilations()
    assert not compilations()
