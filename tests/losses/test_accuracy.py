"""The fused loss where rounding is least kind: narrow dtypes, and tokens that are nearly sure."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxce

pytestmark = pytest.mark.optimized

# The first has a hand-written gradient, and the second one that JAX derives.
each_gradient = pytest.mark.parametrize("options", [{}, {"class_weights": np.ones(64)}], ids=len)
each_pass = pytest.mark.parametrize(
    ("reduction", "chunk_size"), [("sum", 2), ("none", 2), ("none", 4)]
)


def kernel_gradient(logits, dtype, scale=1.0, **options):
    """The gradient to one row of logits, which four tokens of label 0 share."""

    def loss(kernel):
        hidden = jnp.ones((4, 1), dtype)
        return scale * jaxce.linear_cross_entropy(hidden, kernel, [0] * 4, **options).sum() / 4

    return np.float64(jax.jit(jax.grad(loss))(jnp.asarray([logits], dtype))[0])


@each_gradient
@each_pass
def test_a_confident_token_keeps_its_gradient_in_bfloat16(options, reduction, chunk_size):
    logits = np.array([13.375] + [0] * 63)  # The label's probability is 0.9999.
    want = np.exp(logits - np.logaddexp.reduce(logits)) - (np.arange(64) == 0)
    got = kernel_gradient(
        logits, jnp.bfloat16, reduction=reduction, chunk_size=chunk_size, **options
    )
    np.testing.assert_allclose(got, want, rtol=0.02)  # 1 - p, from a bfloat16 p, would be 0.


@each_gradient
@each_pass
@pytest.mark.parametrize("winner", [0, 63])
def test_a_logit_500_above_the_rest_is_exact(options, reduction, chunk_size, winner):
    logits = 500.0 * (np.arange(64) == winner)
    got = kernel_gradient(
        logits, jnp.bfloat16, reduction=reduction, chunk_size=chunk_size, **options
    )
    np.testing.assert_array_equal(got, logits / 500 - (np.arange(64) == 0))


@each_pass
def test_a_float16_loss_scale_rescues_small_gradients(reduction, chunk_size):
    options = {"weights": 1e-7, "reduction": reduction, "chunk_size": chunk_size}
    got = kernel_gradient(np.zeros(64), jnp.float16, 2.0**15, **options)
    want = 2**15 * 1e-7 * (1 / 64 - (np.arange(64) == 0))
    np.testing.assert_allclose(got, want, rtol=2**-9)  # float16 keeps 11 bits.


@pytest.mark.parametrize("forward", [False, True], ids=["grad of grad", "jvp of grad"])
def test_second_derivatives_through_float16_products(forward):
    rng = np.random.default_rng(0)
    hidden, kernel, direction = (
        np.float32(rng.normal(size=s)) for s in [(4096, 8), (8, 64), (8, 64)]
    )
    labels = rng.integers(64, size=4096)

    def curvature(loss):
        if forward:
            return jax.jvp(jax.grad(loss), (kernel,), (direction,))[1]
        return jax.grad(lambda k: (jax.grad(loss)(k) * direction).sum())(kernel)

    options = {"dtype": "float16", "reduction": "mean"}
    got = curvature(lambda k: jaxce.linear_cross_entropy(hidden, k, labels, **options))
    want = curvature(
        lambda k: optax.softmax_cross_entropy_with_integer_labels(hidden @ k, labels).mean()
    )
    assert np.linalg.norm(got - want) < 2**-8 * np.linalg.norm(want)  # float16 keeps 11 bits.


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("at_label", [0.0, -20.0, -30.0, -500.0, -3e38, -np.inf])
def test_a_label_far_below_the_maximum_leaves_two_derivatives_exact(at_label, lazy, request):
    """The label's logit is the first guess at a shift. The second token shares its fate."""
    if lazy:
        request.getfixturevalue("accelerator_code")
    offsets, labels = np.float32([at_label, 1, 0, 2]), np.array([0, 1])
    hidden, direction = np.float32([[0.5], [-1]]), np.float32([[0, 1, 2, -1]])

    def loss(hidden):
        logits = jaxce.LazyLogits(hidden, direction, offsets)
        return jaxce.softmax_cross_entropy(logits if lazy else logits.materialize(), labels).sum()

    x = np.float64(hidden @ direction + offsets)
    probs = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    mean, square = probs @ direction[0], probs @ direction[0] ** 2
    value, first = jax.jit(jax.value_and_grad(loss))(hidden)
    second = jax.jit(jax.grad(lambda h: jax.grad(loss)(h).sum()))(hidden)
    np.testing.assert_allclose(value, (np.log(np.exp(x).sum(-1)) - x[[0, 1], labels]).sum(), 1e-6)
    np.testing.assert_allclose(first[:, 0], mean - direction[0, labels], 1e-5)
    np.testing.assert_allclose(second[:, 0], square - mean**2, 1e-5)
