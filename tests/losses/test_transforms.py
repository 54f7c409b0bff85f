"""The losses under JAX's transformations, and on meshes and shapes that take other code paths."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jaxce
from tests.losses import oracle
from tests.meshes import MODES, make_mesh, put, run
from tests.tables import diagonal

NAMES = {"class_axis_name": "model", "batch_axis_name": "data"}
SPECS = P("data"), P(None, "model"), P("data")
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def problem(tokens=(6,), features=3, classes=8):
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(tokens) < 0.3, -100, rng.integers(classes, size=tokens))
    hidden, kernel = rng.normal(size=(*tokens, features)), rng.normal(size=(features, classes))
    return np.float32(hidden), np.float32(kernel), np.int32(labels)


def plain(hidden, kernel, labels, reduction="mean"):
    losses = optax.softmax_cross_entropy_with_integer_labels(
        hidden @ kernel, jnp.maximum(labels, 0)
    )
    losses = jnp.where(labels < 0, 0, losses)
    return losses if reduction == "none" else losses.sum() / (labels >= 0).sum()


def on_logits(hidden, kernel, labels, reduction="mean", **options):
    return jaxce.softmax_cross_entropy(hidden @ kernel, labels, reduction=reduction, **options)


def on_probs(hidden, kernel, labels, **options):
    return jaxce.probability_cross_entropy(
        jnp.exp(hidden @ kernel), labels, reduction="mean", **options
    )


def plain_probs(hidden, kernel, labels):
    return -(jax.nn.one_hot(labels, 8) * (hidden @ kernel)).sum() / (labels >= 0).sum()


fused = functools.partial(jaxce.linear_cross_entropy, reduction="mean", chunk_size=2)
each_loss = pytest.mark.parametrize("loss", [on_logits, fused], ids=["logits", "fused"])


def step(function):
    return jax.value_and_grad(function, (0, 1))


def assert_trees_close(got, want):
    jax.tree.map(close, got, want)


def grad_of_grad(f):
    def penalty(*args):
        return sum((g**2).sum() for g in jax.grad(lambda *a: (f(*a) ** 2).sum(), (0, 1))(*args))

    return step(penalty)


def mapped_scanned_and_checkpointed(f):
    def total(hidden, kernel, labels):
        def body(total, scale):
            each = jax.vmap(f, (0, None, None))(jnp.stack([hidden, scale * hidden]), kernel, labels)
            return total + each.sum(), None

        return jax.lax.scan(jax.checkpoint(body), 0.0, jnp.array([2.0, 3.0]))[0]

    return step(total)


@pytest.mark.parametrize(
    ("transform", "loss", "mode"),
    diagonal([grad_of_grad, mapped_scanned_and_checkpointed], [fused, on_logits], MODES),
)
def test_transforms(transform, loss, mode):
    got = run(mode, loss, problem(), SPECS, P(), NAMES, transform=lambda f: jax.jit(transform(f)))
    assert_trees_close(got, jax.jit(transform(plain))(*problem()))


@pytest.mark.parametrize("mode", ["no mesh", "nested"])
def test_second_derivatives_of_the_unreduced_fused_loss(mode):
    loss, want = (functools.partial(f, reduction="none") for f in (fused, plain))
    transform = lambda f: jax.jit(grad_of_grad(f))  # noqa: E731
    got = run(mode, loss, problem(), SPECS, P("data"), NAMES, transform=transform)
    assert_trees_close(got, transform(want)(*problem()))


@pytest.mark.parametrize("mode", ["explicit", "nested"])
def test_second_derivatives_on_probabilities(mode):
    transform = lambda f: jax.jit(grad_of_grad(f))  # noqa: E731
    got = run(mode, on_probs, problem(), SPECS, P(), NAMES, transform=transform)
    assert_trees_close(got, transform(plain_probs)(*problem()))


@each_loss
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)])
def test_vmap_counts_a_result_that_it_does_not_batch_once(loss, in_axes):
    hidden, kernel, labels = problem()

    def score(hidden, weights, **how):
        value, extras = loss(hidden, kernel, labels, weights=weights, extras="logsumexp", **how)
        return value + extras.logsumexp.sum()

    def gradients(**how):
        mapped = jax.vmap(functools.partial(score, **how), in_axes)
        args = hidden, np.float32([1, 2, 3, 1, 2, 3])
        args = [
            x if a is None else np.stack([x, x * x]) for x, a in zip(args, in_axes, strict=True)
        ]
        return jax.jit(step(lambda *args: mapped(*args).sum()))(*args)

    assert_trees_close(gradients(), gradients(implementation="reference"))


def test_the_hessian_ignores_a_nan_row():
    logits = np.float32([np.log([1, 3]), [np.nan] * 2])
    loss = functools.partial(jaxce.softmax_cross_entropy, labels=[0, -100], reduction="sum")
    want = np.zeros((2, 2, 2, 2))
    want[0, :, 0] = [[3 / 16, -3 / 16], [-3 / 16, 3 / 16]]
    close(jax.jit(jax.hessian(loss))(logits), want)


@each_loss
def test_the_reference_serves_jvp(loss):
    hidden, kernel, labels = problem()

    def slope(f):
        return jax.jvp(lambda h: f(h, kernel, labels), (hidden,), (hidden,))

    assert_trees_close(slope(functools.partial(loss, implementation="reference")), slope(plain))


@each_loss
@pytest.mark.parametrize("mode", ["no mesh", "explicit", "auto"])
def test_a_second_eager_call_compiles_nothing(loss, mode, caplog):
    def twice(f):
        def call(*args):
            step(f)(*args)
            with jax.log_compiles(), caplog.at_level(logging.WARNING):
                return step(f)(*args)

        return call

    got = run(mode, loss, problem(), SPECS, P(), NAMES, transform=twice)
    assert "Compiling" not in caplog.text
    assert_trees_close(got, step(plain)(*problem()))


@each_loss
def test_eager_inside_shard_map(loss):
    close(
        run("manual", loss, problem(), SPECS, P(), NAMES, transform=lambda f: f), plain(*problem())
    )


@each_loss
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_without_set_mesh(loss, kind):
    args = put(make_mesh(kind=kind), problem(), SPECS)
    close(loss(*args, **NAMES), plain(*problem()))
    assert_trees_close(
        jax.jit(step(functools.partial(loss, **NAMES)))(*args), step(plain)(*problem())
    )


@each_loss
@pytest.mark.parametrize("classes", ["model", None])
def test_vmap_over_an_explicit_axis(loss, classes):
    args = problem((2, 6))
    mapped = lambda f: jax.jit(step(lambda *a: jax.vmap(f, (0, None, 0))(*a).sum()))  # noqa: E731
    specs = P("data"), P(None, classes), P("data")
    got = run("explicit", loss, args, specs, P(), NAMES, transform=mapped)
    assert_trees_close(got, mapped(plain)(*args))


@each_loss
@pytest.mark.parametrize(
    "names",
    [
        {"class_axis_name": "model", "batch_axis_name": P("data", "seq")},
        {"class_axis_name": ("model", "seq"), "batch_axis_name": "data"},
        {"class_axis_name": "model"},
        {"batch_axis_name": ("seq", "data")},
        {"batch_axis_name": ()},
    ],
    ids=str,
)
def test_auto_axes_need_not_divide_the_tokens_or_be_named(loss, names):
    args = problem((2, 5))
    with jax.set_mesh(make_mesh((2, 2, 2), AxisType.Auto, ("data", "seq", "model"))):
        got = jax.jit(step(functools.partial(loss, **names)))(*jax.device_put(args, SPECS))
    assert_trees_close(got, step(plain)(*args))


def test_the_gradient_of_one_token_beside_an_unnamed_auto_axis():
    logits, loss = np.arange(8, dtype=np.float32), jaxce.softmax_cross_entropy
    with jax.set_mesh(make_mesh(kind=AxisType.Auto)):
        got = jax.grad(loss)(logits, 3, class_axis_name="model")
    close(got, np.exp(logits) / np.exp(logits).sum() - (logits == 3))


@pytest.mark.parametrize("mode", ["explicit", "auto"])
def test_hidden_and_kernel_split_along_features(mode):
    args, specs = problem(features=4), (P("data", "model"), P("data", "model"), P("data"))
    got = run(mode, fused, args, specs, P(), NAMES, transform=lambda f: jax.jit(step(f)))
    assert_trees_close(got, step(plain)(*args))


@each_loss
def test_a_batch_axis_that_is_not_named_sums_its_local_shard(loss):
    def local(*args):
        return loss(*args, class_axis_name="model")[None]

    def weighted(f):
        return jax.jit(step(lambda *a: (f(*a) * jnp.array([1.0, 3.0])).sum()))

    def halves(hidden, kernel, labels):
        return jax.vmap(plain, (0, None, 0))(hidden.reshape(2, 3, -1), kernel, labels.reshape(2, 3))

    got = run("manual", local, problem(), SPECS, P("data"), {}, transform=weighted)
    assert_trees_close(got, weighted(halves)(*problem()))


@pytest.mark.parametrize(("dtype", "reduction"), [(jnp.float32, "sum"), (jnp.bfloat16, "none")])
def test_prime_sizes_that_take_many_chunks_and_blocks(dtype, reduction):
    rng = np.random.default_rng(1)
    hidden, kernel, labels = problem((1031,), 4, 4099)
    hidden, kernel = hidden.astype(dtype), kernel.astype(dtype)
    options = {"prior": rng.dirichlet(np.ones(4099)), "class_weights": rng.random(4099)}
    options |= {"label_smoothing": 0.1, "temperature": 2.0, "reduction": reduction}
    logits = (np.float32(hidden) @ np.float32(kernel)).astype(dtype)
    bias = np.float32(rng.normal(size=4099))

    def evaluate(loss, *operands, **how):
        def scored(*operands):
            value, extras = loss(*operands, extras=("entropy", "prediction"), **options, **how)
            return value.sum(), (value, extras.entropy, extras.prediction)

        return jax.jit(jax.grad(scored, range(len(operands)), has_aux=True))(*operands)

    def linear(hidden, kernel, bias, **options):
        return jaxce.linear_cross_entropy(
            hidden, kernel, labels, bias=bias, chunk_size=300, **options
        )

    for loss, operands, exact in [
        (linear, (hidden, kernel, bias), np.float64(hidden) @ np.float64(kernel) + bias),
        (functools.partial(jaxce.softmax_cross_entropy, labels=labels), (logits,), logits),
    ]:
        gradients, results = evaluate(loss, *operands)
        want = oracle.softmax_loss(exact, labels, **options)
        assert_trees_close(results, (want["value"], want["entropy"], want["prediction"]))
        wanted = evaluate(loss, *operands, implementation="reference")[0]
        for got, want in zip(gradients, wanted, strict=True):
            error = np.linalg.norm(np.float32(got) - np.float32(want))
            # bfloat16 keeps 8 bits.
            assert error < (1e-5 if dtype == jnp.float32 else 2**-7) * np.linalg.norm(
                np.float32(want)
            )


def test_second_derivatives_pass_through_bfloat16_blocks():
    logits = jax.random.normal(jax.random.key(0), (300, 2048), jnp.bfloat16)

    def curvature(loss):
        gradient = jax.grad(lambda x: loss(x, np.zeros(300, int)).sum())
        return np.float32(jax.jit(lambda x: jax.jvp(gradient, (x,), (x,))[1])(logits))

    want = curvature(
        lambda x, y: optax.softmax_cross_entropy_with_integer_labels(jnp.float32(x), y)
    )
    close(curvature(jaxce.softmax_cross_entropy), want, rtol=2**-6)  # bfloat16 keeps 8 bits.


def test_dtype_casts_the_operands_but_not_their_gradients():
    hidden, kernel, labels = problem()
    rounded = [np.float32(x.astype(jnp.bfloat16)) for x in (hidden, kernel)]
    loss, (_, d_kernel) = step(functools.partial(fused, dtype=jnp.bfloat16))(hidden, kernel, labels)
    close(loss, plain(*rounded, labels))
    assert d_kernel.dtype == jnp.float32
    assert (d_kernel != d_kernel.astype(jnp.bfloat16).astype(jnp.float32)).any()


@each_loss
def test_labels_may_keep_a_class_axis_and_promotion_may_be_strict(loss):
    hidden, kernel, labels = problem((2, 3))
    weights = np.float32([[1], [2]])
    with jax.numpy_dtype_promotion("strict"):
        got = loss(hidden, kernel, labels[..., None], weights=weights, reduction="none", z_loss=0)
    close(got, (plain(hidden, kernel, labels, "none") * weights)[..., None])


@pytest.mark.parametrize(("mode", "prior_shape"), diagonal(MODES, [(7,), (1, 8), (2, 8)]))
def test_label_smooth(mode, prior_shape):
    rng = np.random.default_rng(0)
    labels, prior = np.float32(rng.random((2, 8))), np.float32(rng.random(prior_shape))
    weights, real = np.float32(rng.random((2, 8))), np.arange(8) < 7

    def op(labels, epsilon, prior, **names):
        return jaxce.label_smooth(labels, epsilon, prior=prior, num_classes=7, **names)

    def definition(labels, epsilon, prior):
        prior = jnp.pad(jnp.atleast_2d(prior), [(0, 0), (0, 8 - prior.shape[-1])])
        return real[None] * ((1 - epsilon) * labels + epsilon * prior)

    def scored(f):
        return jax.jit(jax.value_and_grad(lambda *a: (f(*a) * weights).sum(), (0, 1, 2)))

    args, spec = (labels, np.float32(0.2), prior), P("data", "model")
    specs = spec, P(), spec if prior_shape == (2, 8) else P()
    got = run(mode, op, args, specs, spec, NAMES, transform=scored)
    assert_trees_close(got, scored(definition)(*args))


@pytest.mark.parametrize("option", ["z_loss", "label_smoothing", "weights"])
def test_replicated_logits_beside_an_option_that_varies(option):
    hidden, kernel, labels = problem()
    values = np.float32([0.1, 0.3])

    def local(logits, value, **how):
        return jaxce.softmax_cross_entropy(logits, labels, **{option: value[0]}, **how)[None]

    def total(f):
        return jax.jit(step(lambda *args: f(*args).sum()))

    args = hidden @ kernel, values
    got = run("manual", local, args, (P(), P("data")), P("data"), {}, transform=total)
    each = jax.vmap(lambda x, v: local(x, v[None], implementation="reference"), (None, 0))
    assert_trees_close(got, total(each)(*args))


def test_float16_gradients_survive_small_weights():
    def scaled(kernel):
        hidden = np.ones((4, 1), np.float16)
        return 2.0**15 * fused(hidden, kernel, [0] * 4, weights=1e-4, reduction="sum")

    gradient = jax.grad(scaled)(np.zeros((1, 4096), np.float16))
    close(gradient[0, 1], 2**15 * 4e-4 / 4096, rtol=2**-9)  # float16 keeps 11 bits.


def test_the_mesh_may_come_with_any_operand():
    hidden, kernel, labels = problem()
    ones = put(make_mesh(), np.ones(6, np.float32), P("data"))
    zeros = put(make_mesh(), np.zeros(8, np.float32), P("model"))
    close(on_logits(hidden, kernel, labels, weights=ones), plain(hidden, kernel, labels))
    close(fused(hidden, kernel, labels, bias=zeros), plain(hidden, kernel, labels))


def test_vmap_over_an_explicit_axis_with_a_kernel_from_the_host():
    hidden, kernel, labels = problem((2, 6))
    with jax.set_mesh(make_mesh()):
        split = jax.device_put((hidden, labels), P("data"))
        got = jax.jit(jax.vmap(lambda h, y: fused(h, kernel, y)))(*split)
    close(got, jax.vmap(plain, (0, None, 0))(hidden, kernel, labels))
