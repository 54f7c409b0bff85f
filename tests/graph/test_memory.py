"""The temporaries of compiled programs. Nothing here runs.

They are compiled for a CPU whatever the default device, since these graphs fit one GPU chunk.
"""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

from jaxce import graph
from tests.graph.oracle import with_gradients
from tests.graph.test_transforms import OPS, energy, grad_of_grad
from tests.meshes import make_mesh

EDGES = 1_000_003


def on_cpu(*shape, dtype="float32"):
    device = jax.NamedSharding(make_mesh((1, 1), AxisType.Auto), jax.P())
    return jax.ShapeDtypeStruct(shape, dtype, sharding=device)


def operands(y_features, edges=EDGES):
    index = on_cpu(edges, dtype="int32")
    return (on_cpu(100, 64), on_cpu(edges, y_features)), index, index


def temporaries(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("name", "y_features", "transform"),
    [("max", 64, jax.grad), ("dot", 1, jax.grad), ("mean", 1, grad_of_grad)],
)
def test_no_temporary_holds_the_features_of_every_edge(name, y_features, transform):
    def run(features, *index):
        return transform(energy(OPS[name], *index))(features)

    # The messages would take 256 bytes an edge.
    assert temporaries(run, *operands(y_features)) < 40 * EDGES


def test_a_sum_and_its_gradient_hold_no_copy_of_the_nodes():
    nodes, index = on_cpu(100_000, 64), on_cpu(EDGES, dtype="int32")

    def step(x, *ends):
        total, transpose = jax.vjp(lambda x: graph.send_u_recv(x, *ends, out_size=len(x)), x)
        return total, transpose(total)

    assert temporaries(step, nodes, index, index) < 100_000 * 64  # A copy takes four bytes each.


def test_a_scan_of_layers_stores_no_rows_of_the_weights_that_they_share():
    def run(features, *index):
        x, y = features

        def layer(x, _):
            return graph.send_ue_recv(x, y, *index, message_op="mul"), None

        return grad_of_grad(lambda x: (jax.lax.scan(layer, x[0], length=2)[0] ** 2).sum())([x])

    assert temporaries(run, *operands(1)) < 40 * EDGES


def test_finding_the_winners_does_not_copy_the_nodes_for_each_chunk():
    """That would make the time grow with the nodes times the edges."""
    features, *index = operands(1)
    run = jax.jit(lambda features, *index: jax.grad(energy(OPS["max"], *index))(features))
    text = run.lower(features, *index).compile().as_text()
    loops = "".join(part for part in text.split("\n\n") if not part.startswith("ENTRY"))
    assert "scatter(" in loops and not re.search(r"\[\d+00,64\]\S* copy\(", loops)


def test_edge_softmax_holds_no_per_edge_temporary_even_in_bfloat16():
    scores, receivers = on_cpu(EDGES, 64, dtype="bfloat16"), on_cpu(EDGES, dtype="int32")
    op = with_gradients(functools.partial(graph.edge_softmax, out_size=100), 1)
    assert temporaries(op, scores, receivers, scores) < 8 * EDGES


@pytest.mark.parametrize(
    ("op", "transform"), [(graph.message_passing, grad_of_grad), (graph.edge_attention, jax.grad)]
)
def test_nothing_that_a_message_function_forms_outlives_its_chunk(op, transform):
    """Not even under a checkpoint that saves every product."""

    def layer(x, w, *index):
        def message(_, sender, receiver):
            hidden = jnp.tanh(sender @ w) * receiver
            return (hidden[:, :1], hidden) if op is graph.edge_attention else hidden

        return op(message, *index, sender_nodes=x, receiver_nodes=x)

    def run(features, *index):
        loss = energy(layer, *index)
        policy = jax.checkpoint_policies.dots_saveable
        return transform(jax.checkpoint(loss, policy=policy))(features)

    (x, _), *index = operands(1)
    # One hidden layer would take 256 bytes an edge. A chunk's arrays take 4 MiB each.
    assert temporaries(run, (x, on_cpu(64, 64)), *index) < 100 * EDGES


def test_a_checkpoint_policy_saves_no_product_from_a_second_derivative():
    def run(features, *index):
        loss = energy(OPS["dot"], *index, chunk_size=1000)
        saving = jax.checkpoint(loss, policy=jax.checkpoint_policies.dots_saveable)
        return grad_of_grad(saving)(features)

    # What a loop saves is stacked, with the 1,001 chunks and then their edges in front.
    assert str(jax.make_jaxpr(run)(*operands(1))).count("[1001,1000") == 0


def test_a_batch_of_small_graphs_takes_no_more_than_one_large_graph():
    def run(features, *index):
        return jax.grad(energy(jax.vmap(OPS["mean"]), *index))(features)

    index = on_cpu(1024, 1024, dtype="int32")
    features = on_cpu(1024, 16, 64), on_cpu(1024, 1024, 1)
    assert temporaries(run, features, index, index) < 40 * 1024**2


def test_the_default_chunk_follows_the_platform_compiled_for():
    features, *index = operands(1, edges=10_000_000)

    def chunk(platform):
        traced = jax.jit(graph.send_ue_recv).trace(*features, *index)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        return max(int(rows) for rows in re.findall(r"tensor<(\d+)x64xf32>", text))

    assert 16 * chunk("cpu") <= min(chunk("tpu"), chunk("cuda"))
