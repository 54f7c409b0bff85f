"""One value a token: the forward pass keeps each token's gradient to its logits."""

import collections
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxce

# Ours is float32, and adds up to a thousand terms of order 1.
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)


def nll(logits, label):
    return -jax.nn.log_softmax(logits)[label]


OPS = {  # Each token's cross-entropy, in three spellings.
    "loss": jaxce.softmax_cross_entropy,
    "log_probs": lambda x, y, **o: -jaxce.log_probs(x, y[:, None], **o)[:, 0],
    "map_tokens": lambda x, y, **o: jaxce.map_tokens(nll, x, y, mask=y >= 0, **o),
}


def problem(tokens, features, classes, kept):
    """A head, labels that keep that many tokens, and a cotangent. Ignored tokens hold NaN."""
    rng = np.random.default_rng(0)
    shapes = (tokens, features), (features, classes), (classes,), (tokens,)
    hidden, kernel, bias, cotangent = (rng.standard_normal(s, np.float32) / 2 for s in shapes)
    labels, ignored = rng.integers(classes, size=tokens), rng.permutation(tokens)[kept:]
    labels[ignored], hidden[ignored], cotangent[ignored] = -100, np.nan, np.nan
    return (hidden, kernel, bias), labels, cotangent


def exact(head, labels, cotangent):
    """Each token's loss, and the head's gradients for that cotangent, in float64."""
    hidden, kernel, bias, cotangent = (np.nan_to_num(np.float64(x)) for x in (*head, cotangent))
    logits, target = hidden @ kernel + bias, labels[:, None] == np.arange(len(bias))
    log_p = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    slope = (np.exp(log_p) - target) * (cotangent * (labels >= 0))[:, None]
    return -(target * log_p).sum(1), (slope @ kernel.T, hidden.T @ slope, slope.sum(0))


def step_of(op, **options):
    @jax.jit
    def step(head, labels, cotangent):
        value, pull = jax.vjp(lambda *x: OPS[op](jaxce.LazyLogits(*x), labels, **options), *head)
        return value, pull(cotangent)

    return step


def products(step, *args):
    return step.lower(*args).as_text().count("stablehlo.dot_general")


@pytest.mark.parametrize("op", OPS)
def test_any_cotangent_takes_three_products(op):
    args, step = problem(12, 16, 37, kept=9), step_of(op)
    assert products(step, *args) == 3
    jax.tree.map(close, step(*args), exact(*args))


@pytest.mark.parametrize(
    ("op", "features", "chunk_size", "expected"),
    [
        ("loss", 12, None, 3),  # The rows are as large as the kernel's gradient,
        ("loss", 11, None, 4),  # and here larger.
        ("loss", 16, 11, 4),
        ("loss", 2, 12, 3),
        ("log_probs", 16, 11, 4),
        ("log_probs", 2, 99, 3),
        ("map_tokens", 16, 11, 4),
        ("map_tokens", 2, 12, 3),
    ],
)
def test_a_chunk_size_decides_and_by_default_memory_does(op, features, chunk_size, expected):
    args = problem(12, features, 37, kept=9)
    assert products(step_of(op, chunk_size=chunk_size), *args) == expected


@pytest.fixture
def multiplied(monkeypatch):
    """Counts the multiplications of the matrix products that run."""
    counts, dot = collections.deque(), lax.dot

    def counted(a, b, **options):
        result = dot(a, b, **options)
        size = math.isqrt(a.size * b.size * result.size)
        jax.debug.callback(lambda: counts.append(size))
        return result

    def total():
        jax.effects_barrier()
        return sum(counts.popleft() for _ in range(len(counts)))

    monkeypatch.setattr(lax, "dot", counted)
    return total


@pytest.mark.parametrize("op", ["loss", "map_tokens"])
def test_ignored_tokens_are_skipped_in_all_three_products(op, multiplied, monkeypatch):
    """The backward pass takes a quarter, a half or all of the rows, each rounded up."""
    tokens, features, classes, chunk = 1026, 3, 11, 86
    # By default it takes 32,768 classes for so few tokens to need several chunks.
    monkeypatch.setattr("jaxce._logits.chunks.chunk_tokens", lambda *_: chunk)
    step, whole = step_of(op, chunk_size=tokens), 3 * tokens * features * classes
    for kept, rows in {0: 257, 1: 257, 257: 257, 258: 513, 513: 513, 514: 1026, 1026: 1026}.items():
        args = problem(tokens, features, classes, kept)
        jax.tree.map(close, step(*args), exact(*args))
        done = multiplied()
        assert done == (math.ceil(kept / chunk) * chunk + 2 * rows) * features * classes
        assert done <= whole / 2 or kept > 258


@pytest.mark.parametrize("op", ["loss", "map_tokens"])
def test_a_cpu_multiplies_bfloat16_rows_a_chunk_at_a_time(op, monkeypatch):
    monkeypatch.setattr("jaxce._logits.chunks.chunk_tokens", lambda *_: 6)
    (hidden, kernel, bias), labels, cotangent = problem(23, 16, 41, kept=21)
    head = jnp.bfloat16(hidden), jnp.bfloat16(kernel)
    step, (value, gradients) = step_of(op), exact((*head, 0 * bias), labels, cotangent)
    assert "23x41xf32" not in step.lower(head, labels, cotangent).as_text()
    found = step(head, labels, cotangent)
    close(found[0], value)
    for ours, want in zip(found[1], gradients[:2], strict=True):
        # The rows, the other operand and the result are each rounded to bfloat16.
        assert np.linalg.norm(np.float64(ours) - want) < 2**-7 * np.linalg.norm(want)


@pytest.mark.parametrize(
    ("trained", "how"), [(1, {}), (0, {}), (1, {"reduction": "sum", "chunk_size": 4})]
)
def test_the_callers_backward_rule_is_given_the_true_cotangent(trained, how):
    """These calls would otherwise keep rows, or form their gradients in the forward pass."""
    clip_gradient = jax.custom_vjp(lambda x: x)
    clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-0.05, 0.05),))
    (*head, _), labels, _ = problem(8, 16, 37, kept=8)

    def token(logits, label):
        return nll(clip_gradient(logits), label)

    def ours(*head):
        return jaxce.map_tokens(token, jaxce.LazyLogits(*head), labels, **how).sum() / 8

    def plain(hidden, kernel):
        return jax.vmap(token)(hidden @ kernel, labels).mean()

    close(*(jax.jit(jax.grad(f, trained))(*head) for f in (ours, plain)))


def test_a_loss_scale_reaches_the_callers_float16_arithmetic():
    (hidden, kernel, _), *_ = problem(8, 16, 37, kept=8)

    def loss(kernel):
        tiny = lambda x: jnp.float32(jnp.float16(x)).sum() * 2.0**-30  # noqa: E731
        return 2.0**30 * jaxce.map_tokens(tiny, jaxce.LazyLogits(hidden, kernel), reduction="sum")

    close(jax.jit(jax.grad(loss))(kernel), hidden.T @ np.ones((8, 37)))


@pytest.mark.usefixtures("accelerator_code")
@pytest.mark.parametrize("chunk_size", [3, 8])  # The gradients at once, and kept rows.
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_tiny_weights_beside_a_large_loss_do_not_underflow(reduction, chunk_size):
    """Shifted by the label's logit, a row sums to 5e11, and 1e-27 over that is no normal float."""
    (hidden, kernel, bias), _, _ = problem(8, 4, 16, kept=8)
    head, labels, weights = (
        (hidden / 16, kernel, bias * 0),
        np.zeros(8, int),
        np.full(8, 1e-27, "f"),
    )
    head[2][0] = np.log(15) - 27

    def loss(*head):
        options = {"weights": weights, "reduction": reduction, "chunk_size": chunk_size}
        return jaxce.softmax_cross_entropy(jaxce.LazyLogits(*head), labels, **options)

    unit = 1 / 8 if reduction == "mean" else 1e-27
    values, gradients = exact(head, labels, np.ones(8))
    np.testing.assert_allclose(values, 27, atol=0.2)
    found = jax.jit(jax.grad(loss, (0, 1, 2)))(*head)
    jax.tree.map(close, tuple(np.float64(x) / unit for x in found), gradients)


def test_a_scan_that_is_differentiated_from_outside_saves_no_kernel_gradient_for_each_step():
    shapes = ((512, 4096), "f"), ((16, 32, 512), "f"), ((16, 32), "i")

    def temporaries(loss):
        def total(kernel, *batches):
            return lax.scan(lambda sum, x: (sum + loss(kernel, *x), None), 0.0, batches)[0]

        lowered = jax.jit(jax.grad(total)).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    ours = temporaries(lambda w, h, y: jaxce.linear_cross_entropy(h, w, y, reduction="sum"))
    dense = temporaries(lambda w, h, y: jnp.sum(jax.vmap(nll)(h @ w, y)))
    assert ours < 1.5 * dense  # Sixteen gradients would take more than five times as much.
