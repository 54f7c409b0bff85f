"""Every op on logits among what real trainers use: transformations, switches and exports."""

import contextlib
import functools
import gc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax import ShapeDtypeStruct as Shape

import jaxce
from tests.meshes import MODES, make_mesh, put, run

NAMES = {"class_axis_name": "model", "batch_axis_name": "data"}
SPECS = P("data"), P(None, "model"), P("data")
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)

rng = np.random.default_rng(0)
HIDDEN, KERNEL = (rng.standard_normal(shape, np.float32) for shape in [(8, 3), (3, 8)])
LABELS = np.int32([-100, -100, -100, 1, 7, 0, 3, 4])  # The first of two devices skips a chunk.
ARGS = HIDDEN, KERNEL, LABELS


def cross_entropy(head, hidden, kernel, labels, reduction="sum", **options):
    logits = head(hidden, kernel)
    return jaxce.softmax_cross_entropy(logits, labels, reduction=reduction, **options).sum()


def distillation(head, hidden, kernel, labels, **options):
    heads = head(hidden, kernel), head(jnp.sin(hidden), kernel)
    options |= {"divergence": "jsd", "hard_weight": 1, "reduction": "sum"}
    return jaxce.distillation_loss(*heads, labels, **options)


def log_probs(head, hidden, kernel, labels, **options):
    ids = jnp.stack([labels, labels], -1)
    return total(jaxce.log_probs(head(hidden, kernel), ids, **options), options)


def top_k(head, hidden, kernel, labels, **options):
    return total(jaxce.top_k(head(hidden, kernel), 3, mask=labels >= 0, **options)[0], options)


def total(x, options):
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return jax.lax.psum(x.sum(), options["batch_axis_name"]) if manual else x.sum()


def plain(op, hidden, kernel, labels, temperature=1.0):
    """What each of the four functions above computes."""

    def picked(log_p):
        return jnp.take_along_axis(log_p, jnp.maximum(labels, 0)[:, None], 1)[:, 0]

    def kl(a, b):
        return (a * jnp.log(a / b)).sum(1)

    log_q = jax.nn.log_softmax(hidden @ kernel / temperature)
    p, q = jax.nn.softmax(jnp.sin(hidden) @ kernel / temperature), jnp.exp(log_q)
    jsd = (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2
    each = {
        cross_entropy: -picked(log_q),
        distillation: jsd - picked(jax.nn.log_softmax(hidden @ kernel)),
        log_probs: 2 * picked(log_q),
        top_k: jax.lax.top_k(log_q, 3)[0].sum(1),
    }
    return jnp.where(labels >= 0, each[op], 0).sum()


def lazily(op, **options):
    return functools.partial(op, jaxce.LazyLogits, **{"chunk_size": 2} | options)


def on_an_array(op, **options):
    return functools.partial(op, jnp.dot, **options)


OPS = [cross_entropy, distillation, log_probs, top_k]
each_op = pytest.mark.parametrize("op", OPS)


def step(function):
    return jax.jit(jax.value_and_grad(function, (0, 1)))


@contextlib.contextmanager
def strictly():
    gc.freeze()  # The search for leaks would otherwise go through the whole heap many times.
    try:
        with jax.checking_leaks(), jax.numpy_dtype_promotion("strict"):
            yield
    finally:
        gc.unfreeze()


def assert_right(got, op):
    jax.tree.map(close, got, step(functools.partial(plain, op))(*ARGS))


def mib(loss, *shapes, argnums=(0, 1)):
    compiled = jax.jit(jax.value_and_grad(loss, argnums)).lower(*shapes).compile()
    return compiled.memory_analysis().temp_size_in_bytes / 2**20


def shapes(*tokens, features=256, classes=32_768):
    hidden, kernel = Shape((*tokens, features), "float32"), Shape((features, classes), "float32")
    return hidden, kernel, Shape(tokens, "int32")


def outer_gradient(loss):
    """Of the kernel gradient's squared norm, to a number that the loss takes last."""
    return jax.jit(
        jax.grad(lambda x, *args: (jax.grad(loss, 1)(*args, x) ** 2).sum(), (0, 1, 2)),
    )


@pytest.mark.parametrize(("op", "mode"), [*zip(OPS * 2, [*MODES[1:], *MODES[:0:-1]], strict=True)])
def test_second_derivatives_where_devices_skip_different_chunks(op, mode):
    def loss(hidden, kernel, labels, temperature, **names):
        return lazily(op, temperature=temperature, **names)(hidden, kernel, labels)

    def transform(f):
        return lambda *args: outer_gradient(f)(args[3], *args[:3])

    args = *ARGS, np.float32(0.7)
    got = run(mode, loss, args, (*SPECS, P()), P(), NAMES, transform=transform, shape=(2, 2))
    jax.tree.map(close, got, transform(functools.partial(plain, op))(*args))


@pytest.mark.parametrize("option", ["z_loss", "label_smoothing", "soft_cap"])
def test_no_derivative_puts_a_collective_where_only_some_devices_go(option):
    def loss(hidden, kernel, labels, value):
        return lazily(cross_entropy, **{option: value})(hidden, kernel, labels)

    with jax.set_mesh(mesh := make_mesh((2, 1))):
        compiled = outer_gradient(loss).lower(0.7, *put(mesh, ARGS, SPECS)).compile()
    assert not any(c.in_loop for c in jaxce.spmd.collectives(compiled))


@pytest.mark.parametrize(
    ("op", "mode"), [(distillation, "nested"), (log_probs, "manual"), (top_k, "explicit")]
)
def test_mapped_scanned_and_checkpointed(op, mode):
    def transform(f):
        def scanned(hidden, kernel, labels):
            def body(scale):
                stacked = jnp.stack([hidden, scale * hidden])
                return jax.vmap(f, (0, None, None))(stacked, kernel, labels)

            return jax.lax.map(jax.checkpoint(body), jnp.array([2.0, 3.0])).sum()

        return step(scanned)

    got = run(mode, lazily(op), ARGS, SPECS, P(), NAMES, transform=transform)
    jax.tree.map(close, got, transform(functools.partial(plain, op))(*ARGS))


@pytest.mark.parametrize("op", [cross_entropy, log_probs])
@pytest.mark.parametrize("mapped", [False, True])
def test_one_traced_call_differentiated_to_different_operands(op, mapped):
    def gradients(loss):
        def batched(hidden, kernel):
            return jax.vmap(loss, (0, None, None))(hidden[None], kernel, LABELS).sum()

        f, frozen = batched if mapped else lambda h, k: loss(h, k, LABELS), jax.lax.stop_gradient
        return step(lambda h, k: f(h, frozen(k)) + 2 * f(frozen(h), k))(HIDDEN, KERNEL)

    jax.tree.map(close, gradients(lazily(op)), gradients(functools.partial(plain, op)))


@each_op
def test_the_backward_pass_keeps_the_ambient_precision(op):
    def loss(*args):
        with jax.default_matmul_precision("highest"):
            return lazily(op)(*args)

    with jax.default_matmul_precision(None):
        lines = step(loss).lower(*ARGS).as_text().splitlines()
    assert {"HIGHEST" in line for line in lines if "dot_general" in line} == {True}


@each_op
@pytest.mark.parametrize("head", [lazily, on_an_array])
def test_no_leak_and_no_implicit_promotion(op, head):
    args = Shape((8, 3), "bfloat16"), Shape((3, 8), "bfloat16"), LABELS
    with strictly():
        value, gradients = jax.eval_shape(step(head(op, temperature=0.5, soft_cap=3)), *args)
    assert (value.dtype, gradients[0].dtype) == ("float32", "bfloat16")


@pytest.mark.parametrize("soft", [False, True])
def test_probabilities_without_a_leak_or_an_implicit_promotion(soft):
    probs = jnp.full((4, 8), 0.125, "bfloat16")
    loss = functools.partial(jaxce.probability_cross_entropy, reduction="mean")
    with strictly():
        gradient = jax.jit(jax.grad(loss))(probs, probs if soft else np.zeros(4, int))
    assert gradient[0, 0] == (-1 / 4 if soft else -2)


@pytest.mark.parametrize("op", [cross_entropy, top_k])
def test_numpy_operands_without_jit(op):
    with jax.disable_jit():
        got = lazily(op, chunk_size=4)(*ARGS)
    close(got, plain(op, *ARGS))


def exported(function, *tokens):
    return jax.export.export(step(function))(*shapes(*tokens, features=3, classes=8)).call


@each_op
def test_export_with_a_symbolic_batch_names_the_reference(op):
    (n,) = jax.export.symbolic_shape("n")
    with pytest.raises(ValueError, match='implementation="reference"'):
        exported(lazily(op), n)
    assert_right(exported(lazily(op, implementation="reference"), n)(*ARGS), op)


def test_what_exports_as_it_is():
    (n,) = jax.export.symbolic_shape("n")
    assert_right(exported(on_an_array(cross_entropy), n)(*ARGS), cross_entropy)
    assert_right(exported(lazily(cross_entropy), 8)(*ARGS), cross_entropy)


@each_op
@pytest.mark.parametrize("implementation", ["xla", "reference"])
def test_an_infinite_cap_and_classes_masked_by_the_lowest_float(op, implementation):
    def masked(hidden, kernel):
        bias = np.float32([0] * 8 + [np.finfo("float32").min])
        return jaxce.LazyLogits(hidden, jnp.pad(kernel, [(0, 0), (0, 1)]), bias)

    def loss(temperature, cap):
        options = {"temperature": temperature, "soft_cap": cap, "implementation": implementation}
        return op(masked, *ARGS, **options)

    value, d_temperature = jax.value_and_grad(lambda t: plain(op, *ARGS, t))(0.3)
    jax.tree.map(close, step(loss)(0.3, np.inf), (value, (d_temperature, 0)))


def test_a_learned_temperature_on_an_array_masked_by_the_lowest_float():
    logits = np.float32([[0.5, 0.3, 0.4, np.finfo("float32").min]])
    loss = functools.partial(jaxce.softmax_cross_entropy, logits, [0], reduction="sum")
    p = np.exp(logits[0, :3] / 0.07 - np.logaddexp.reduce(logits[0, :3] / 0.07))
    want = (0.5 - p @ logits[0, :3]) / 0.07**2
    close(jax.grad(lambda t: loss(temperature=t))(0.07), want)


def test_a_cap_too_large_for_the_dtype_is_no_cap_but_a_concrete_inf_is_refused():
    assert_right(step(on_an_array(cross_entropy, soft_cap=1e300))(*ARGS), cross_entropy)
    with pytest.raises(ValueError, match="soft_cap must be finite"):
        on_an_array(cross_entropy, soft_cap=np.inf)(*ARGS)


@each_op
@pytest.mark.parametrize(("tokens", "classes"), [(2**31, 8), (8, 2**31)])
def test_more_tokens_or_classes_than_int32_counts(op, tokens, classes):
    with pytest.raises(ValueError, match="at most 2147483647"):
        jax.eval_shape(lazily(op), *shapes(tokens, features=1, classes=classes))


def test_as_many_tokens_as_int32_counts():
    loss = lazily(cross_entropy, chunk_size=1000, reduction="none")
    with warnings.catch_warnings(action="ignore"):  # JAX would index the spare slots in int64.
        assert jax.eval_shape(loss, *shapes(2**31 - 1, features=1, classes=8)).shape == ()


@pytest.mark.parametrize("op", [cross_entropy, log_probs])
def test_a_checkpoint_that_saves_products_does_not_save_the_logits(op):
    loss, policy = lazily(op, chunk_size=None), jax.checkpoint_policies.dots_saveable
    saving = jax.checkpoint(loss, policy=policy)
    assert mib(saving, *shapes(8192)) <= 1.25 * mib(loss, *shapes(8192))


def test_under_vmap_the_examples_share_one_gradient_of_the_kernel():
    def memory(examples):
        each = jax.vmap(lazily(cross_entropy), (0, None, 0))
        return mib(lambda *arrays: each(*arrays).sum(), *shapes(examples, 4))

    assert memory(32) < memory(2) + 128  # A gradient for each would take 960 MiB more.


def test_a_frozen_tied_table_is_copied_once_at_most():
    hidden, kernel, labels = shapes(1024, features=2048)
    loss, table = lazily(cross_entropy, chunk_size=None), Shape(kernel.shape[::-1], "float32")
    tied = mib(lambda h, e, y: loss(h, e.T, y), hidden, table, labels, argnums=0)
    assert tied <= mib(loss, hidden, kernel, labels, argnums=0) + 257  # The table takes 256 MiB.
