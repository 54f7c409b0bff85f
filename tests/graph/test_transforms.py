"""Second derivatives, `vmap`, `scan` and `checkpoint`."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxce import graph
from tests.graph import oracle
from tests.graph.oracle import assert_close, random_graph, with_gradients

OPS = {
    "mean": oracle.sized(graph.send_ue_recv, message_op="div", reduce_op="mean"),
    "max": oracle.sized(graph.send_ue_recv, message_op="mul", reduce_op="max"),
    "min": oracle.sized(graph.send_ue_recv, message_op="div", reduce_op="min", ties="all"),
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


def every_op(x, y, senders, receivers, **how):
    """A scalar that passes through each op on fixed messages, and each kind of reducer."""
    edges, nodes = (senders, receivers), x.shape[0]
    y = y + graph.send_uv(x, x, *edges, message_op="dot", **how)
    y = graph.edge_softmax(y, receivers, out_size=nodes, **how)
    x = graph.send_ue_recv(x, y, *edges, message_op="mul", reduce_op="mean", out_size=nodes, **how)
    x = graph.send_u_recv(x, *edges, reduce_op="max", out_size=nodes, **how)
    return (x * graph.segment_reduce(y, receivers, out_size=nodes, **how)).sum()


def other_ops(x, y, adjacency, **how):
    """The same for a sum in bundles, and the ops with a message function, which closes over `x`."""
    x = graph.send_ue_recv(x, y, adjacency, **how)
    rows = {"edges": y, "sender_nodes": x, **how}
    top = graph.message_passing(lambda e, s, r: s @ x[:2] * e, adjacency, **rows, reduce_op="max")
    return (top * graph.edge_attention(lambda e, s, r: (e, s @ x[:2]), adjacency, **rows)).sum()


GRAPH = random_graph(np.random.default_rng(0), (2,), (1,))


def all_ops(x, y, **how):
    adjacency = graph.Adjacency(*GRAPH[2:], num_senders=len(x), num_receivers=len(x))
    return every_op(x, y, *GRAPH[2:], **how) + other_ops(x, y, adjacency, **how)


def test_no_tracer_leaks():
    gc.freeze()  # The check collects garbage after every trace. This hides the older objects.
    try:
        with jax.checking_leaks():
            assert jax.jit(jax.grad(all_ops)).trace(*GRAPH[:2]).out_info.shape == GRAPH[0].shape
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("implementation", ["xla", "reference"])
def test_strict_dtype_promotion_is_satisfied(implementation):
    run = jax.grad(functools.partial(all_ops, chunk_size=5, implementation=implementation), (0, 1))
    with jax.numpy_dtype_promotion("strict"):
        gradients = jax.eval_shape(run, *map(jnp.bfloat16, GRAPH[:2]))
    assert [g.dtype for g in gradients] == [jnp.bfloat16] * 2


def test_a_checkpoint_policy_saves_nothing_from_the_loops():
    """What a loop saved would be stacked, with an axis for the chunks in front of their edges."""
    policy = jax.checkpoint_policies.everything_saveable
    saving = jax.checkpoint(functools.partial(all_ops, chunk_size=5), policy=policy)
    program = jax.jit(jax.grad(saving, (0, 1))).lower(*GRAPH[:2]).as_text()
    assert "stablehlo.while" in program and "<5x5" not in program


def test_the_only_product_has_full_precision_whatever_the_ambient_one():
    with jax.default_matmul_precision("bfloat16"):
        text = jax.jit(jax.grad(every_op, (0, 1))).lower(*GRAPH).as_text()
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line)


def test_numpy_operands_without_jit():
    x, y, senders, receivers = GRAPH
    with jax.disable_jit():
        got = OPS["max"](x, y, senders, receivers, chunk_size=12)
    assert_close(got, oracle.send_ue_recv(*GRAPH, np.ones(x.shape), "mul", "max")[0])


@pytest.mark.parametrize("sizes", ["n, 2, 24", "7, 2, e", "7, f, 24"])
def test_a_symbolic_size_is_sent_to_the_reference(sizes):
    with pytest.raises(ValueError, match=r'symbolic size.*implementation="reference"'):
        export(every_op, sizes)


def test_the_reference_exports_with_symbolic_sizes():
    run = functools.partial(every_op, implementation="reference")
    assert_close(export(run, "n, f, e").call(*GRAPH), jax.jit(run)(*GRAPH))


def export(function, sizes):
    nodes, features, edges = jax.export.symbolic_shape(sizes)
    shapes = [(nodes, features), (edges, 1), (edges,), (edges,)]
    types = [jax.ShapeDtypeStruct(s, a.dtype) for s, a in zip(shapes, GRAPH, strict=True)]
    return jax.export.export(jax.jit(function))(*types)


def test_examples_share_the_default_chunk_under_vmap():
    """4,096 features make a CPU's chunk 64 edges, so these three graphs need several each."""
    rng = np.random.default_rng(0)
    graphs = [(*random_graph(rng, (4096,), (1,)), np.ones((7, 4096), np.float32)) for _ in "abc"]
    got = jax.jit(jax.vmap(with_gradients(OPS["mean"])))(*map(np.stack, zip(*graphs, strict=True)))
    want = [oracle.send_ue_recv(*g, "div", "mean") for g in graphs]
    # The gradient to a weight adds up 4,096 rounded terms, which largely cancel.
    assert_close(got, [np.stack(arrays) for arrays in zip(*want, strict=True)], 1e-3)


@pytest.mark.parametrize("learned", [False, True])
def test_one_traced_call_differentiated_to_different_operands(learned):
    @jax.jit
    def total(x, y):
        if learned:
            rows = {"edges": y, "sender_nodes": x, "out_size": 2}
            return graph.message_passing(lambda e, s, r: e * s, [1, 0], [0, 0], **rows).sum()
        return graph.send_ue_recv(x, y, [1, 0], [0, 0], message_op="mul").sum()

    def both(x, y):
        return total(x, jax.lax.stop_gradient(y)) + 2 * total(jax.lax.stop_gradient(x), y)

    gradients = jax.jit(jax.grad(both, (0, 1)))(np.float32([1, 2]), np.float32([3, 5]))
    np.testing.assert_array_equal(gradients, [[5, 3], [4, 2]])
