"""Calls on logits that could give a plausible wrong number are right, or else refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxce
from tests.losses import oracle
from tests.meshes import MODES, make_mesh, run

rng = np.random.default_rng(0)
HIDDEN, KERNEL = (rng.standard_normal(shape, np.float32) for shape in [(8, 4), (4, 128)])
LABELS = rng.integers(128, size=8).astype(np.int32)
LOG_P = oracle.log_softmax(np.float64(HIDDEN) @ KERNEL)
LOSSES, SLOPES = -LOG_P[np.arange(8), LABELS], np.exp(LOG_P) - np.eye(128)[LABELS]
NAMES = {"class_axis_name": "model", "batch_axis_name": "data"}
SPECS = P("data"), P(None, "model"), P("data"), P("data")
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def nll(logits, label):
    return -jax.nn.log_softmax(logits)[label]


def lazy(hidden):
    return jaxce.LazyLogits(hidden, KERNEL)


OPS = {
    "fused": lambda h, **o: jaxce.softmax_cross_entropy(lazy(h), LABELS, **o),
    "array": lambda h, **o: jaxce.softmax_cross_entropy(h @ KERNEL, LABELS, **o),
    "reference": lambda h, **o: OPS["fused"](h, implementation="reference", **o),
    "probabilities": lambda h, **o: jaxce.probability_cross_entropy(
        jax.nn.softmax(h @ KERNEL), LABELS, **o
    ),
    "distillation": lambda h, **o: jaxce.distillation_loss(
        lazy(h), LOG_P, LABELS, **{"divergence": "jsd", "hard_weight": 1} | o
    ),
    "map_tokens": lambda h, **o: jaxce.map_tokens(nll, lazy(h), LABELS, **o),
    "log_probs": lambda h, **o: jaxce.log_probs(lazy(h), LABELS[:, None], **o),
    "top_k": lambda h, **o: jaxce.top_k(lazy(h), 2, **o)[0],
    "label_smooth": lambda h, **o: jaxce.label_smooth(h, **o),
}
WEIGHTED = "fused", "array", "reference", "probabilities", "distillation", "map_tokens"


@pytest.mark.parametrize(
    ("op", "name", "good", "bad"),
    [
        ("fused", "label_smoothing", 0.1, (10.0, -0.1)),
        ("array", "z_loss", 0.1, (-1.0, np.inf)),
        ("reference", "soft_cap", np.inf, (-1.0, 0.0)),
        ("log_probs", "soft_cap", 5.0, (-1.0, -np.inf)),
        ("fused", "temperature", 0.5, (-1.0, 0.0, np.inf)),
        ("top_k", "temperature", np.ones(8), (-np.ones(8),)),
        ("distillation", "beta", 0.5, (0.0, 1.0)),
        ("distillation", "teacher_soft_cap", 5.0, (-1.0,)),
        ("label_smooth", "epsilon", 0.1, (1.5,)),
        *[(op, "weights", np.ones(8), (np.tile([1.0, -1], 4),)) for op in WEIGHTED],
        *[(op, "class_weights", np.ones(128), (np.arange(128.0) - 1,)) for op in WEIGHTED[:3]],
    ],
)
def test_a_traced_value_out_of_range_gives_nan(op, name, good, bad):
    options = {"reduction": "mean"} if "weights" in name else {}
    step = jax.jit(jax.value_and_grad(lambda h, x: OPS[op](h, **options, **{name: x}).sum()))
    assert all(np.isfinite(x).all() for x in step(HIDDEN, good))
    for value in bad:
        assert all(np.isnan(x).all() for x in step(HIDDEN, value))


def test_a_negative_class_weight_on_another_device_gives_nan():
    def op(hidden, kernel, labels, class_weights, **names):
        options = {"class_weights": class_weights, "reduction": "mean"}
        return jaxce.linear_cross_entropy(hidden, kernel, labels, **options, **names)

    arrays = HIDDEN, KERNEL, LABELS % 8, np.float32([1] * 127 + [-1])
    assert np.isnan(run("manual", op, arrays, (*SPECS[:3], P("model")), P(), NAMES))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["concrete", "traced"])
def test_an_ignored_token_may_have_any_weight_and_temperature(wrap):
    labels, values = np.where(np.arange(8), LABELS, -100), np.float32([-1] + [1] * 7)

    def mean(x):
        options = {"weights": x, "temperature": x, "reduction": "mean"}
        return jaxce.linear_cross_entropy(HIDDEN, KERNEL, labels, **options)

    close(wrap(mean)(values), LOSSES[1:].mean())
    assert wrap(jax.grad(mean))(values)[0] == 0


def test_a_concrete_negative_weight_beside_a_traced_mask_gives_nan():
    mean = jax.jit(lambda mask: OPS["array"](HIDDEN, weights=-1, mask=mask, reduction="mean"))
    assert np.isnan(mean(True))


@pytest.mark.parametrize("marker", [-100, oracle.NO_CLASS])
def test_map_tokens_refuses_an_ignored_label_without_a_mask(marker):
    labels = np.where(np.arange(8) < 6, LABELS, marker).astype(np.int32)

    def losses(hidden, labels, **options):
        function = lambda x, row: nll(x, row["ids"][0])  # noqa: E731
        return jaxce.map_tokens(function, lazy(hidden), {"ids": labels[:, None]}, **options)

    with pytest.raises(ValueError, match=r"\['ids'\] holds -100.*pass mask=True"):
        losses(HIDDEN, labels)
    close(jax.jit(losses)(HIDDEN, labels), [*LOSSES[:6], np.nan, np.nan])
    assert np.isnan(jax.jit(jax.grad(lambda *x: losses(*x).sum()))(HIDDEN, labels)[6:]).all()
    assert np.isfinite(losses(HIDDEN, labels, mask=True)).all()
    weighted = jax.value_and_grad(lambda w: losses(HIDDEN, labels, weights=w, reduction="sum"))
    value, gradient = jax.jit(weighted)(np.float32(np.arange(8) < 5))
    close([value, *gradient], [LOSSES[:5].sum(), *LOSSES[:6], 0, 0])


@pytest.mark.parametrize("op", WEIGHTED)
def test_the_gradient_to_a_weight_of_zero_is_the_true_one(op):
    weights = np.float32([0, 1, 0, 2, 0, 0, 1, 0])
    gradient = jax.jit(jax.grad(lambda w: OPS[op](HIDDEN, weights=w, reduction="mean")))(weights)
    close(gradient, (LOSSES - weights @ LOSSES / 4) / 4)


@pytest.mark.parametrize("mode", MODES)
def test_a_token_of_weight_zero_that_has_no_loss_reaches_nothing(mode):
    """Of the four such tokens, one holds NaN, one has a bad label and one a masked class."""
    hidden, labels, bias = HIDDEN.copy(), LABELS.copy(), np.zeros(128, np.float32)
    hidden[0], labels[1], bias[labels[2]] = np.nan, 999, -np.inf
    weights = np.float32(np.arange(8) > 3)

    def op(hidden, kernel, labels, weights, bias, **names):
        options = {"weights": weights, "reduction": "sum", "extras": "entropy", "chunk_size": 2}
        loss, extras = jaxce.linear_cross_entropy(
            hidden, kernel, labels, bias=bias, **options, **names
        )
        return loss, extras.entropy

    (d_kernel, d_weights), entropy = run(
        mode,
        op,
        (hidden, KERNEL, labels, weights, bias),
        (*SPECS, P("model")),
        (P(), P("data")),
        NAMES,
        transform=lambda f: jax.jit(jax.grad(f, (1, 3), has_aux=True)),
    )
    log_p = oracle.log_softmax(LOG_P + bias)
    close(d_weights, [0, 0, 0, *-log_p[np.arange(8), LABELS][3:]])
    close(d_kernel, HIDDEN[4:].T @ (np.exp(log_p) - np.eye(128)[LABELS])[4:])
    assert (entropy != 0).tolist() == weights.astype(bool).tolist()


def test_an_infinite_hidden_state_of_weight_zero_reaches_nothing_under_a_cap():
    """The cap gives it a finite loss, but its product with a gradient of 0 would be NaN."""

    def gradients(hidden):
        def loss(kernel, weights):
            options = {"weights": weights, "soft_cap": 5.0, "reduction": "sum"}
            return jaxce.linear_cross_entropy(hidden, kernel, LABELS, **options)

        return jax.jit(jax.grad(loss, (0, 1)))(KERNEL, np.float32(np.arange(8) > 0))

    hidden = HIDDEN.copy()
    hidden[0, 0] = np.inf
    (d_kernel, d_weights), finite = gradients(hidden), gradients(HIDDEN)
    close(d_kernel, finite[0])
    close(d_weights, [0, *finite[1][1:]])


@pytest.mark.parametrize("around", [lax.map, lambda f, x: jax.vmap(f)(x)], ids=["scan", "vmap"])
def test_example_weights_that_start_at_zero_learn_through_an_inner_gradient(around):
    def loss(kernel, weights):
        def part(rows):
            return jaxce.linear_cross_entropy(rows[0], kernel, rows[1], weights=rows[2]).sum()

        rows = [x.reshape(2, 4, *x.shape[1:]) for x in (HIDDEN, LABELS, weights)]
        return around(part, rows).sum()

    outer = jax.grad(lambda weights: jnp.vdot(jax.grad(loss)(KERNEL, weights), KERNEL))
    close(jax.jit(outer)(np.zeros(8, np.float32)), (HIDDEN @ KERNEL * SLOPES).sum(1))


@pytest.mark.parametrize("classes", [128, 16], ids=["many classes", "few classes"])
def test_fsdp_is_right_without_check_vma(classes):
    kernel, labels = KERNEL[:, :classes], LABELS % classes
    losses = jax.shard_map(
        lambda *x: jaxce.linear_cross_entropy(*x, hidden_axis_name="data", batch_axis_name="data"),
        mesh=make_mesh((4, 1), AxisType.Auto),
        in_specs=P("data"),
        out_specs=P("data"),
        check_vma=False,
    )
    found = jax.jit(jax.grad(lambda *x: losses(*x, labels).sum(), (0, 1)))(HIDDEN, kernel)
    slopes = np.exp(oracle.log_softmax(HIDDEN @ kernel)) - np.eye(classes)[labels]
    jax.tree.map(close, found, (slopes @ kernel.T, HIDDEN.T @ slopes))


@pytest.mark.parametrize(
    "op", [jaxce.softmax_cross_entropy, functools.partial(jaxce.map_tokens, nll)]
)
def test_classes_on_an_auto_axis_inside_a_shard_map_without_check_vma(op):
    losses = jax.shard_map(
        lambda h, k, y: op(jaxce.LazyLogits(h, k), y, chunk_size=2, **NAMES),
        in_specs=(P("data"), P(), P("data")),
        out_specs=P("data"),
        axis_names={"data"},
        check_vma=False,
    )
    with jax.set_mesh(make_mesh(kind=AxisType.Auto)):
        found = jax.jit(jax.grad(lambda *x: losses(*x, LABELS).sum(), (0, 1)))(HIDDEN, KERNEL)
    jax.tree.map(close, found, (SLOPES @ KERNEL.T, HIDDEN.T @ SLOPES))
