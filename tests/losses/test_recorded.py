"""Values and gradients recorded from Paddle, PyTorch and MindSpore."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import jaxce
from tests import recorded
from tests.meshes import make_mesh
from tests.tables import diagonal

pytestmark = pytest.mark.usefixtures("x64")
close = functools.partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-10)


def each_case(name):
    table = diagonal(recorded.load(name), [True, False])
    names = [f"{case['name']}-{'split' if split else 'whole'}" for case, split in table]
    return pytest.mark.parametrize(("case", "split"), table, ids=names)


def evaluate(op, scores, cotangent, split, axis=-1):
    """`op(scores)`, what else it returns, and its gradient, with classes on 2 to 5 devices."""
    ways = next(n for n in (4, 3, 2, 5, 7) if scores.shape[axis] % n == 0)
    mesh = make_mesh((1, ways), jax.sharding.AxisType.Auto)
    names = {"class_axis_name": "model", "mesh": mesh} if split else {}
    if split:
        spec = P(*[None] * (axis % scores.ndim), "model")
        scores = jax.device_put(scores, jax.NamedSharding(mesh, spec))

    def with_aux(scores):
        result = op(scores, **names)
        return result if isinstance(result, tuple) else (result, None)

    value, pull, aux = jax.vjp(with_aux, scores, has_aux=True)
    return value, aux, pull(cotangent.reshape(value.shape))[0]


@each_case("softmax_cross_entropy")
def test_paddle(case, split):
    inputs, options, outputs = case["inputs"], case["options"], case["outputs"]
    op = functools.partial(
        jaxce.softmax_cross_entropy,
        labels=inputs["label"],
        axis=options["axis"],
        ignore_index=options["ignore_index"],
        extras="softmax",
    )
    loss, extras, gradient = evaluate(
        op, inputs["logits"], inputs["cotangent"], split, options["axis"]
    )
    close(extras.softmax, outputs["softmax"])
    if case["name"] == "quirk_far_label_clipped":  # Paddle floors logit - max at -64. We do not.
        x = inputs["logits"]
        true = np.logaddexp.reduce(x, -1, keepdims=True) - np.take_along_axis(
            x, inputs["label"], -1
        )
        close(loss, true)
        close(gradient, outputs["grad_logits"])
        return
    close(
        loss, outputs["loss"].squeeze(options["axis"]) if options["soft_label"] else outputs["loss"]
    )
    if "grad_logits_finite_difference" in outputs:  # Paddle's own takes soft rows to sum to 1.
        close(gradient, outputs["grad_logits_finite_difference"], atol=1e-6)
    else:
        close(gradient, outputs["grad_logits"])


@each_case("torch_cross_entropy")
def test_pytorch(case, split):
    inputs, outputs = case["inputs"], case["outputs"]
    op = functools.partial(
        jaxce.softmax_cross_entropy,
        labels=inputs["target"],
        class_weights=inputs["weight"],
        **case["options"],
    )
    loss, _, gradient = evaluate(op, inputs["logits"], inputs["cotangent"], split)
    # PyTorch's mean of nothing is NaN, and ours is 0.
    close(loss, np.nan_to_num(outputs["loss"]))
    close(gradient, np.nan_to_num(outputs["grad_logits"]))


@each_case("mindspore_softmax_cross_entropy")
def test_mindspore(case, split):
    inputs, outputs = case["inputs"], case["outputs"]
    op = functools.partial(jaxce.softmax_cross_entropy, labels=inputs["labels"])
    loss, extras, gradient = evaluate(
        functools.partial(op, extras="softmax"), inputs["logits"], inputs["cotangent"], split
    )
    # Recorded in float32. MindSpore's gradient takes each row of labels to sum to 1.
    dropped = (inputs["labels"].sum(-1) - 1) * inputs["cotangent"]
    close(loss, outputs["loss"], rtol=1e-5, atol=1e-5)
    close(extras.softmax - inputs["labels"], outputs["dlogits"], atol=1e-5)
    close(
        gradient - dropped[:, None] * np.asarray(extras.softmax), outputs["grad_logits"], atol=1e-5
    )


@each_case("probability_cross_entropy")
def test_paddle_on_probabilities(case, split):
    inputs, options, outputs = case["inputs"], case["options"], case["outputs"]
    op = functools.partial(
        jaxce.probability_cross_entropy,
        labels=inputs["label"],
        ignore_index=options["ignore_index"],
    )
    loss, _, gradient = evaluate(op, inputs["x"], inputs["cotangent"], split)
    close(loss, outputs["loss"].squeeze(-1) if options["soft_label"] else outputs["loss"])
    # At a probability of 0 Paddle's gradient is inf or NaN, and ours counts 1 / p as 1e20.
    labels = inputs["label"] if options["soft_label"] else 1
    at_zero = -1e20 * labels * inputs["cotangent"].reshape(*inputs["x"].shape[:-1], 1)
    close(gradient, np.where(np.isfinite(outputs["grad_x"]), outputs["grad_x"], at_zero))


@each_case("label_smooth")
def test_paddle_label_smooth(case, split):
    inputs, outputs = case["inputs"], case["outputs"]
    op = functools.partial(
        jaxce.label_smooth, epsilon=case["options"]["epsilon"], prior=inputs["prior_dist"]
    )
    smoothed, _, gradient = evaluate(op, inputs["label"], inputs["cotangent"], split)
    # Paddle holds epsilon in float32.
    close(smoothed, outputs["out"], atol=1e-7)
    close(gradient, outputs["grad_label"], atol=1e-7)
