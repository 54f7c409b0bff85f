"""Second derivatives through a caller's `scan`, which before JAX 0.12 drops `custom_jvp` rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxce import graph
from tests.graph.oracle import assert_close

# Edge 0 is padding, and its weight is junk. Edges 1 and 2 tie. The nodes' degrees differ, so an
# Adjacency has empty slots, which read the first weight.
SENDERS, RECEIVERS = np.array([9, 1, 1, 2, 0, 2, 0, 1]), np.array([-1, 0, 0, 0, 1, 1, 2, 0])
X = np.float32([[0.3, -0.2], [0.7, 0.9], [-0.4, 0.5]])
Y = np.float32([[0], [1.5], [1.5], [0.75], [2], [1.25], [1], [3]])
S, R = SENDERS[1:], RECEIVERS[1:]
ADJACENCY = graph.Adjacency(SENDERS, RECEIVERS, num_senders=3)


def maximum(message_op, **how):
    options = {"message_op": message_op, "reduce_op": "max", "chunk_size": 3, **how}
    return lambda x, y: graph.send_ue_recv(x, y, SENDERS, RECEIVERS, **options)


def every_tie(messages):
    """The maximum, with the whole derivative of each edge that holds it."""
    fixed = lax.stop_gradient(messages)
    peak = jax.ops.segment_max(fixed, R, 3)
    return peak + jax.ops.segment_sum((fixed == peak[R]) * (messages - fixed), R, 3)


def learned(x, y):
    rows = {"edges": y, "sender_nodes": x, "out_size": 3, "reduce_op": "max", "chunk_size": 3}
    return graph.message_passing(lambda e, s, r: e * s, SENDERS, RECEIVERS, **rows)


def dots(dtype):
    def layer(x, y):
        x = x.astype(dtype)
        return x * graph.send_uv(x, x, S, R, message_op="dot", chunk_size=3)[2:5].astype(y.dtype)

    return layer


def plain_dots(x, y):
    return x * (x[S] * x[R]).sum(1, keepdims=True)[2:5]


LAYERS = {  # Ours, and the same in plain JAX.
    "compared max": (maximum("mul"), lambda x, y: jax.ops.segment_max(x[S] * y[1:], R, 3)),
    "marked max": (maximum("div", ties="all"), lambda x, y: every_tie(x[S] / y[1:])),
    "reference max": (
        maximum("mul", ties="all", implementation="reference"),
        lambda x, y: every_tie(x[S] * y[1:]),
    ),
    "learned max": (learned, lambda x, y: jax.ops.segment_max(x[S] * y[1:], R, 3)),
    "bundles": (
        lambda x, y: graph.send_ue_recv(x, y, ADJACENCY, message_op="div", chunk_size=3),
        lambda x, y: jax.ops.segment_sum(x[S] / y[1:], R, 3),
    ),
    "per edge": (dots("float32"), plain_dots),
}


def second_derivative(layer):
    def energy(features):
        x, y = features
        return (lax.scan(lambda x, _: (layer(jnp.sin(x), y), None), x, length=2)[0] ** 2).sum()

    return jax.jit(jax.grad(lambda f: sum((g**2).sum() for g in jax.grad(energy)(f))))((X, Y))


@pytest.mark.parametrize("name", LAYERS)
def test_a_second_derivative_matches_plain_jax(name):
    assert_close(*map(second_derivative, LAYERS[name]), 1e-4)


def test_a_second_derivative_reaches_bfloat16_results_for_each_edge():
    # bfloat16 keeps 8 bits, and the second derivative of two layers rounds many times.
    got, want = second_derivative(dots("bfloat16"))[0], second_derivative(plain_dots)[0]
    np.testing.assert_allclose(got, want, atol=0.05 * np.abs(want).max())
