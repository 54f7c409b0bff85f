"""Faults that other libraries shipped, and the corners of the contract, in every mode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxce
from tests.meshes import MODES, make_mesh, run
from tests.tables import diagonal

A = np.log(np.float32([1, 2, 3, 4]))  # Its softmax is [.1, .2, .3, .4].
INF, NAN = np.inf, np.nan
NAMES = {"class_axis_name": "model", "batch_axis_name": "data"}
close = functools.partial(np.testing.assert_allclose, rtol=2e-6, atol=2e-6)
each_mode = pytest.mark.parametrize("mode", MODES)
PATHS = [*MODES, "reference"]
each_path = pytest.mark.parametrize("mode", PATHS)


def differentiate(mode, loss, operands, specs, labels, cotangent=1.0, **options):
    """The loss and its gradients, with classes on two devices, and rows too if they are even."""
    if mode == "reference":
        mode, options = "no mesh", options | {"implementation": "reference"}
    labels = np.asarray(labels)

    def with_gradients(function):
        def both(*args):
            value, pull = jax.vjp(lambda *x: function(*x, args[-1]), *args[:-1])
            return value, *pull(jnp.ones_like(value) * np.float32(cotangent))

        return jax.jit(both)

    return run(
        mode,
        functools.partial(loss, **options),
        (*operands, labels),
        (*specs, P(*["data", "model"][: labels.ndim])),
        P("data") if options.get("reduction", "none") == "none" else P(),
        NAMES,
        transform=with_gradients,
        shape=(2 - len(labels) % 2, 2),
    )


def on_logits(mode, logits, labels, loss=jaxce.softmax_cross_entropy, **options):
    return differentiate(mode, loss, [np.float32(logits)], [P("data", "model")], labels, **options)


def fused(mode, hidden, kernel, labels, dtype=np.float32, **options):
    operands = [np.asarray(x).astype(dtype) for x in (hidden, kernel)]
    specs = [P("data"), P(None, "model")]
    return differentiate(mode, jaxce.linear_cross_entropy, operands, specs, labels, **options)


LOGIT_CASES = {
    "smoothing covers all shards": (
        [A], [3], {"label_smoothing": 0.1}, 0.975469, [[0.075, 0.175, 0.275, -0.525]],
    ),
    "so does a prior": (
        [A], [3], {"label_smoothing": 0.1, "prior": [0.4, 0.3, 0.2, 0.1]}, 0.998291,
        [[0.06, 0.17, 0.28, -0.51]],
    ),
    "a probability underflows": ([[0, -200]], [0], {"label_smoothing": 0.1}, 10, [[0.05, -0.05]]),
    "padding holds junk": (
        [[0, 0, 0, NAN]], [0], {"num_classes": 3, "label_smoothing": 0.3, "soft_cap": 5}, np.log(3),
        [[1 / 3 - 0.8, 1 / 3 - 0.1, 1 / 3 - 0.1, 0]],
    ),
    "a class is masked": (
        [[-INF, 0, 0, -INF]], [[0.0, 1, 0, 0]], {}, np.log(2), [[0, -0.5, 0.5, 0]],
    ),
    "a shard is masked, under a cap": (
        [[-INF, -INF, 0, 0]], [2], {"soft_cap": 1}, np.log(2), [[0, 0, -0.5, 0.5]],
    ),
    "a shard is masked by a huge number": (
        [[-1e30, -1e30, 0, 0]], [2], {"temperature": 0.7}, np.log(2), [[0, 0, -5 / 7, 5 / 7]],
    ),
    "nothing is kept": ([A, A], [-100, -100], {"reduction": "mean"}, 0, np.zeros((2, 4))),
    "an ignored row holds NaN": (
        [A, A * NAN], [3, -100], {"label_smoothing": 0.1, "reduction": "mean"}, 0.975469,
        [[0.075, 0.175, 0.275, -0.525], [0, 0, 0, 0]],
    ),
    "the mean is not one of means": (
        [A, A], [0, 3], {"class_weights": [1, 1, 1, 3], "reduction": "mean"}, 1.262864,
        [[-0.225, 0.05, 0.075, 0.1], [0.075, 0.15, 0.225, -0.45]],
    ),
    "the cap applies": ([[60, 0]], [1], {"soft_cap": 30}, 28.920827, [[np.cosh(2) ** -2, -1]]),
    "the maximum goes first": ([[1e8] * 4], [0], {}, np.log(4), [[-0.75, 0.25, 0.25, 0.25]]),
}  # fmt: skip


@pytest.mark.parametrize(("name", "mode"), diagonal(LOGIT_CASES, PATHS))
def test_logits(name, mode):
    logits, labels, options, loss, gradient = LOGIT_CASES[name]
    got_loss, got_gradient = on_logits(mode, logits, labels, **options)
    close(got_loss, loss)
    close(got_gradient, gradient)
    assert not got_gradient[np.equal(gradient, 0)].any()


@each_path
def test_a_traced_bad_label_gives_nan_to_its_token_alone(mode):
    loss, gradient = on_logits(mode, [A] * 4, [-1, 4, 3, -100])
    close(loss, [NAN, NAN, -np.log(0.4), 0])
    close(gradient, [[NAN] * 4, [NAN] * 4, [0.1, 0.2, 0.3, -0.6], [0] * 4])


@pytest.mark.parametrize("mode", ["no mesh", "explicit", "reference"])
def test_a_traced_bad_label_reaches_the_other_losses(mode):
    options = {"reduction": "mean", "class_weights": np.zeros(4)}
    loss, d_hidden, d_kernel = fused(mode, [[1], [1]], [A], [4, -100], **options)
    assert np.isnan([loss, d_hidden[0, 0], *d_kernel[0]]).all()
    assert d_hidden[1] == 0
    if mode != "reference":
        loss, gradient = on_logits(mode, [[0.5, 0.5]] * 2, [2, 0], jaxce.probability_cross_entropy)
        close(loss, [NAN, np.log(2)])
        close(gradient, [[NAN, NAN], [-2, 0]])


@pytest.mark.parametrize("mode", ["no mesh", "explicit", "reference"])
def test_masked_targets_are_infinite_and_masked_rows_nan(mode):
    logits = [[-INF, -INF, 0, 0], [-INF] * 4]
    close(on_logits(mode, logits, [0, 0])[0], [INF, NAN])
    close(on_logits(mode, logits[:1], [2], label_smoothing=0.1)[0], [INF])
    masked = on_logits(mode, logits[:1], [2], label_smoothing=0.1, prior=[0, 0, 0.5, 0.5])
    close(masked[0], [np.log(2)])


@each_path
def test_each_token_has_its_own_cotangent(mode):
    _, _, d_kernel = fused(mode, [[1], [1]], [A], [3, 3], cotangent=[0, 2])
    close(d_kernel, [[0.2, 0.4, 0.6, -1.2]])


@pytest.mark.parametrize(("mode", "reduction"), diagonal(PATHS, ["none", "mean"]))
def test_the_hidden_gradient_sums_over_shards_and_skips_junk(mode, reduction):
    hidden, kernel = [[1], [NAN], [NAN], [NAN]], [[*A, NAN, INF]]
    options = {"reduction": reduction, "num_classes": 4, "chunk_size": 1}
    loss, d_hidden, d_kernel = fused(mode, hidden, kernel, [3, -100, -100, -100], **options)
    close(loss.sum(), -np.log(0.4))
    close(d_hidden, [[-0.363564], [0], [0], [0]])
    close(d_kernel, [[0.1, 0.2, 0.3, -0.6, 0, 0]])


@each_mode
def test_bfloat16_gradients_do_not_stall(mode):
    args = np.ones((1024, 1)), [[0, 0]], np.zeros(1024, int), jnp.bfloat16
    _, _, d_kernel = fused(mode, *args, reduction="sum", chunk_size=1)
    assert d_kernel.tolist() == [[-512, 512]]


@each_mode
def test_the_fused_loss_keeps_the_cap(mode):
    close(fused(mode, [[1]], [[60, 0]], [1], soft_cap=30, reduction="sum")[0], 28.920827)


@each_mode
def test_probabilities_are_not_clipped(mode):
    probs = [[1e-20, 1], [0, 1]]
    loss, gradient = on_logits(mode, probs, [0, 0], jaxce.probability_cross_entropy)
    close(loss, [46.051702, 1e20])
    close(gradient, [[-1e20, 0], [-1e20, 0]])


@pytest.mark.parametrize("labels", [0, [1.0, 0, 0]])
def test_the_gradient_at_probability_zero_fits_its_dtype(labels):
    gradient = jax.grad(jaxce.probability_cross_entropy)(jnp.float16([0, 0, 1]), labels)
    assert gradient.tolist() == [-65504, 0, 0]


@pytest.mark.parametrize("linear", [False, True])
def test_grad_inside_shard_map_does_not_grow_with_the_devices(linear):
    def local(row):
        options = {"reduction": "sum", "class_axis_name": "model"}
        if linear:
            return jaxce.linear_cross_entropy(np.ones((1, 1)), row, [3], **options)
        return jaxce.softmax_cross_entropy(row, [3], **options)

    spec = P(None, "model")
    with jax.set_mesh(make_mesh(kind=jax.sharding.AxisType.Auto)):
        gradient = jax.jit(jax.shard_map(jax.grad(local), in_specs=spec, out_specs=spec))(A[None])
    close(gradient, [[0.1, 0.2, 0.3, -0.6]])


@pytest.mark.parametrize("mode", ["no mesh", "explicit"])
def test_a_tie_predicts_the_lowest_class(mode):
    def predict(logits, labels):
        return jaxce.softmax_cross_entropy(logits, labels, extras="prediction")[1].prediction

    args = np.float32([[0, 1, 1, 1], [0, 0, 0, 0], [NAN, 0, 0, 0], A]), np.int32([0, 0, 0, -100])
    got = run(mode, predict, args, (P("data", "model"), P("data")), P("data"), NAMES)
    assert got.tolist() == [1, 0, -(2**31), -(2**31)]


@each_mode
def test_an_empty_batch_is_valid(mode):
    labels = np.zeros(0, int)
    loss, gradient = on_logits(mode, np.zeros((0, 4)), labels, reduction="mean")
    assert (loss, gradient.shape) == (0, (0, 4))
    loss, d_hidden, d_kernel = fused(mode, np.zeros((0, 1)), [A], labels, reduction="mean")
    assert (loss, d_hidden.shape, d_kernel.tolist()) == (0, (0, 1), [[0] * 4])


def test_a_narrow_label_is_not_taken_for_ignore_index():
    labels = jnp.array([156], "uint8")  # The same bits as -100.
    close(jaxce.softmax_cross_entropy(np.zeros((1, 300)), labels), [np.log(300)])


def test_a_token_of_weight_zero_may_have_any_label():
    def loss(weights):
        return jaxce.softmax_cross_entropy([A, A * NAN], [3, 99], weights=weights, reduction="sum")

    close(loss([True, False]), -np.log(0.4))
    close(jax.grad(loss)(jnp.array([1.0, 0])), [-np.log(0.4), 0])
