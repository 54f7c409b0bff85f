"""A quantiser such as qwix replaces JAX's matrix products while it traces one model."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxce

rng = np.random.default_rng(0)
HIDDEN, KERNEL = (rng.standard_normal(shape, np.float32) for shape in [(2, 7, 5), (5, 11)])
LABELS = rng.integers(11, size=(2, 7))


def coarse_dot_general(lhs, rhs, dimension_numbers, *_, **options):
    import jax  # This code runs with the globals of the function that it replaces.

    dtype = options.get("preferred_element_type")
    return jax.lax.dot(
        lhs.round(), rhs, dimension_numbers=dimension_numbers, preferred_element_type=dtype
    )


@contextlib.contextmanager
def intercepted():
    """Replaces the function's code, which reaches its aliases inside JAX too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lax.dot_general, "__code__", coarse_dot_general.__code__)
        patch.setattr(jnp, "dot", lambda a, b, **_: a.round() @ b)
        yield


def fused(hidden, labels, **options):
    return jaxce.linear_cross_entropy(hidden, KERNEL, labels, **options)


def materialized(hidden, labels):
    logits = jaxce.LazyLogits(hidden, KERNEL).materialize()
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


LOSSES = {
    "fused": fused,
    "reference": lambda *arrays: fused(*arrays, implementation="reference"),
    "materialized": materialized,
}
EXPECTED = optax.softmax_cross_entropy_with_integer_labels(HIDDEN @ KERNEL, LABELS)


@pytest.mark.parametrize("name", LOSSES)
def test_the_head_is_not_intercepted(name):
    with intercepted():
        found = jax.jit(lambda hidden: LOSSES[name](hidden, LABELS))(HIDDEN)
    np.testing.assert_allclose(found, EXPECTED, rtol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_a_vmap_that_was_intercepted_does_not_change_the_next_one(name):
    with intercepted():
        jax.eval_shape(jax.vmap(LOSSES[name]), HIDDEN, LABELS)
    np.testing.assert_allclose(jax.vmap(LOSSES[name])(HIDDEN, LABELS), EXPECTED, rtol=1e-5)
