"""A `LazyLogits` with a cap stands for the capped logits, in every op."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.nn import log_softmax, softmax

import jaxce
from tests.meshes import MODES, run

rng = np.random.default_rng(0)
HIDDEN, KERNEL = (2 * rng.standard_normal(s, "float32") for s in [(4, 3), (3, 8)])
BIAS = np.float32([0, 1, 0, -1, 0, 0, 2, np.nan])  # The last column is padding.
LABELS, CAP = np.int32([0, 6, 3, 2]), np.float32(2.5)
NAMES = {"class_axis_name": "model", "batch_axis_name": "data"}


def at(x, labels):
    return jnp.take_along_axis(x, labels[:, None], 1)[:, 0]


def teacher(lazy):
    return dataclasses.replace(lazy, hidden=-lazy.hidden, soft_cap=2 * lazy.soft_cap)


# Ours takes lazy logits. The plain one takes a function from a sign and a factor on the cap.
OPS = {
    "softmax_cross_entropy": (jaxce.softmax_cross_entropy, lambda x: -at(log_softmax(x()), LABELS)),
    "log_probs": (
        lambda lazy, y: jaxce.log_probs(lazy, y[:, None])[:, 0],
        lambda x: at(log_softmax(x()), LABELS),
    ),
    "top_k": (
        lambda lazy, y: jaxce.top_k(lazy, 1)[0][:, 0],
        lambda x: jax.lax.top_k(log_softmax(x()), 1)[0][:, 0],
    ),
    "distillation_loss": (
        lambda lazy, y: jaxce.distillation_loss(lazy, teacher(lazy)),
        lambda x: (softmax(x(-1, 2)) * (log_softmax(x(-1, 2)) - log_softmax(x()))).sum(1),
    ),
    "map_tokens": (
        lambda lazy, y: jaxce.map_tokens(jnp.vdot, lazy, teacher(lazy)),
        lambda x: (x() * x(-1, 2)).sum(1),
    ),
    "materialize": (
        lambda lazy, y: jnp.exp(lazy.materialize()).sum(1),
        lambda x: jnp.exp(x()).sum(1),
    ),
}


@pytest.mark.parametrize(("name", "mode"), list(zip(OPS, [*MODES, "explicit"], strict=True)))
def test_values_and_gradients_are_those_of_the_capped_logits(name, mode):
    op, formula = OPS[name]

    def ours(hidden, kernel, cap, bias, labels, **names):
        return op(
            jaxce.LazyLogits(hidden, kernel, bias, soft_cap=cap, num_classes=7, **names), labels
        )

    def plain(hidden, kernel, cap, *_):
        def capped(sign=1, factor=1):
            logits = sign * hidden @ kernel[:, :7] + BIAS[None, :7]
            return factor * cap * jnp.tanh(logits / (factor * cap))

        return formula(capped)

    def step(f):
        return jax.jit(jax.value_and_grad(lambda *args: f(*args).sum(), (0, 1, 2)))

    args = HIDDEN, KERNEL, CAP, BIAS, LABELS
    specs = P("data"), P(None, "model"), P(), P("model"), P("data")
    got = run(mode, ours, args, specs, P("data"), NAMES, transform=step)
    for x, want in zip(jax.tree.leaves(got), jax.tree.leaves(step(plain)(*args)), strict=True):
        np.testing.assert_allclose(x, want, rtol=1e-4, atol=1e-5)


def test_a_second_cap_is_refused():
    lazy, key = jaxce.LazyLogits(HIDDEN, KERNEL, soft_cap=30.0), jax.random.key(0)
    for call in (
        lambda: jaxce.softmax_cross_entropy(lazy, LABELS, soft_cap=30.0),
        lambda: jaxce.log_probs(lazy, LABELS[:, None], soft_cap=30.0),
        lambda: jaxce.top_k(lazy, 1, soft_cap=30.0),
        lambda: jaxce.sample(key, lazy, soft_cap=30.0),
        lambda: jaxce.distillation_loss(lazy, HIDDEN @ KERNEL, soft_cap=30.0),
        lambda: jaxce.distillation_loss(HIDDEN @ KERNEL, lazy, teacher_soft_cap=30.0),
    ):
        with pytest.raises(ValueError, match=r"cap it twice. Leave \w*soft_cap out"):
            call()


def test_a_cap_out_of_range_is_refused():
    lazy = jaxce.LazyLogits(HIDDEN, KERNEL, soft_cap=-1.0)
    for call in (jaxce.LazyLogits.materialize, lambda x: jaxce.map_tokens(jnp.sum, x)):
        with pytest.raises(ValueError, match="soft_cap must be finite and positive"):
            call(lazy)
        assert np.isnan(jax.jit(call)(lazy)).all()
