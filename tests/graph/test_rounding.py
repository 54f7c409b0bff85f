"""Results that must not depend on how optimised code rounds."""

import jax
import numpy as np
import pytest

from jaxce import graph

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("size", [1e9, 1e30])
def test_attention_with_huge_scores_that_the_function_scales(size):
    """Each node has one edge, whose weight is therefore 1."""
    nodes, values = np.arange(4), np.float32([1, 2, 3, 4])

    def attend(values, scores):
        rows = {"edges": scores, "sender_nodes": values, "out_size": 4, "chunk_size": 2}
        return graph.edge_attention(lambda e, s, r: (e * 3**-0.5, s), nodes, nodes, **rows).sum()

    scores = np.float32(-size * np.array([1, 0.9, 0.8, 0.7]))
    total, gradient = jax.jit(jax.value_and_grad(attend))(values, scores)
    np.testing.assert_allclose([total, *gradient], [10, 1, 1, 1, 1], rtol=1e-6)


@pytest.mark.parametrize("chunk_size", [None, 250])
@pytest.mark.parametrize("message_op", ["add", "sub", "mul"])
def test_every_maximum_has_a_winner_when_the_features_are_computed(message_op, chunk_size):
    """A product that produces the features could join the message's sum in one multiply-add."""
    rng = np.random.default_rng(0)
    x, y = np.float32(rng.normal(size=(50, 16))), np.float32(rng.uniform(1, 2, size=(500, 16)))
    senders, receivers = rng.integers(50, size=500), np.arange(500) % 50

    def total(y, x):
        options = {"message_op": message_op, "reduce_op": "max", "chunk_size": chunk_size}
        return graph.send_ue_recv(x * 1.1, y * 1.3, senders, receivers, **options).sum()

    winners = np.asarray(jax.jit(jax.grad(total))(y, x)) != 0
    np.testing.assert_array_equal(winners.reshape(10, 50, 16).sum(0), 1)
