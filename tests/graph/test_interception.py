"""Quantisation libraries replace JAX's products while they trace. No later call may notice."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce import graph
from tests.graph.oracle import assert_close

# No other test has this width, so that none has traced the ops for it.
X = np.random.default_rng(0).normal(size=(3, 23)).astype(np.float32)
SENDERS, RECEIVERS = np.int32([0, 1, 2]), np.int32([1, 2, 0])


def results():
    def weighted(weights):
        return graph.send_ue_recv(X, weights, SENDERS, RECEIVERS, message_op="mul").sum()

    def message(edge, sender, receiver):
        return jnp.dot(sender, X[0])

    return (
        graph.send_uv(X, X, SENDERS, RECEIVERS, message_op="dot")[:, 0],
        jax.grad(weighted)(jnp.ones(3)),
        graph.message_passing(message, SENDERS, RECEIVERS, sender_nodes=X, out_size=3),
    )


def test_replaced_products_reach_only_the_message_function_that_is_being_traced(monkeypatch):
    with monkeypatch.context() as patch:
        for module, name in [(jnp, "dot"), (jnp, "einsum"), (lax, "dot_general")]:
            product = getattr(module, name)
            patch.setattr(module, name, lambda *a, product=product, **k: 2 * product(*a, **k))
        during = jax.jit(lambda: results())()
    fixed = (X[SENDERS] * X[RECEIVERS]).sum(1), X.sum(1)
    learned = np.roll(X @ X[0], 1)
    assert_close(during, (*fixed, 2 * learned))
    assert_close(jax.jit(lambda: results())(), (*fixed, learned))
