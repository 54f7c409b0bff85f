"""Calls that cannot be right say why, and how to fix them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxce
from tests.meshes import make_mesh, put

LOGITS, LABELS = np.zeros((2, 6, 8), np.float32), np.zeros((2, 6), np.int32)
HIDDEN, KERNEL = np.zeros((2, 6, 3), np.float32), np.zeros((3, 8), np.float32)
AUTO = make_mesh(kind=AxisType.Auto)

SHARED = [
    ({"labels": LABELS.astype(float)}, r"astype\(int\)"),
    ({"labels": LABELS.astype(bool)}, "dtype bool"),
    ({"labels": LOGITS.astype(int)}, r"one-hot rows, pass labels.argmax\(2\)"),
    ({"labels": LABELS[:1]}, r"must have shape \(2, 6\) .* got \(1, 6\)"),
    ({"labels": None}, "labels must be an array of real numbers, got NoneType"),
    ({"labels": LABELS - 1}, r"in \[0, 8\) or equal ignore_index=-100, got -1"),
    ({"labels": jnp.asarray(LABELS + 8)}, r"in \[0, 8\) .* got 8"),
    ({"labels": LABELS.astype(np.int64) + 2**32}, "got 4294967296"),
    ({"labels": LABELS + 7, "num_classes": 7}, r"in \[0, 7\) .* got 7"),
    ({"labels": LABELS - 100, "ignore_index": None}, "got -100"),
    ({"weights": jnp.ones((), "complex64")}, "weights must be an array of real numbers"),
    ({"ignore_index": 0.5}, "ignore_index must be an integer"),
    ({"weights": np.ones(6)}, r"weights must be a scalar or have shape \(2, 6\)"),
    ({"weights": -1, "reduction": "mean"}, "use reduction='sum'"),
    ({"num_classes": 9}, "num_classes is 9, but .* only 8"),
    ({"num_classes": 0}, "num_classes must be at least 1"),
    ({"reduction": "average"}, "reduction must be one of 'none', 'sum', 'mean'"),
    ({"class_axis_name": "model"}, "there is no mesh"),
    ({"class_axis_name": "tensor", "mesh": AUTO}, r"'tensor', but the mesh has only \('data'"),
    ({"class_axis_name": 1, "mesh": AUTO}, "must be a mesh axis name"),
    ({"class_axis_name": "data", "batch_axis_name": "data", "mesh": AUTO}, "both name"),
    ({"batch_axis_name": P(None, None, "data"), "mesh": AUTO}, "splits 3 axes"),
    (
        {"class_axis_name": "model", "mesh": make_mesh((1, 3), AxisType.Auto)},
        r"8 classes, which mesh axis 'model' \(size 3\) .* to 9 columns and pass num_classes=8",
    ),
]
SOFTMAX = [
    ({"label_smoothing": 1.5}, r"label_smoothing must be finite and in \[0, 1\], got 1.5"),
    ({"label_smoothing": np.nan}, "got nan"),
    ({"label_smoothing": [0.1, 0.2]}, "must be a single number"),
    ({"temperature": 0}, "temperature must be finite and positive"),
    ({"soft_cap": -1.0}, "soft_cap must be finite and positive"),
    ({"z_loss": -1e-4}, "z_loss must be finite and at least 0"),
    ({"prior": np.ones(7)}, r"prior must have one entry for each class, in shape \(8,\)"),
    ({"class_weights": np.ones((8, 1))}, "class_weights must have one entry"),
    (
        {"class_weights": np.arange(8) - 1, "reduction": "mean"},
        "class_weights must not be negative",
    ),
    ({"extras": ["accuracy"]}, "each of extras must be one of"),
    ({"implementation": "pallas"}, "implementation must be one of 'xla', 'reference'"),
]
on_logits = functools.partial(jaxce.softmax_cross_entropy, logits=LOGITS, labels=LABELS)
fused = functools.partial(jaxce.linear_cross_entropy, hidden=HIDDEN, kernel=KERNEL, labels=LABELS)
on_probs = functools.partial(jaxce.probability_cross_entropy, probs=LOGITS, labels=LABELS)
smooth = functools.partial(jaxce.label_smooth, labels=LOGITS)
CALLS = [
    *[(op, *case) for op in (on_logits, fused, on_probs) for case in SHARED],
    *[(op, *case) for op in (on_logits, fused) for case in SOFTMAX],
    (on_logits, {"logits": LOGITS.astype(int)}, "logits must be floating"),
    (on_logits, {"logits": LOGITS[..., :0]}, "at least one class"),
    (on_logits, {"logits": 1.0}, "got a scalar"),
    (on_logits, {"axis": 3}, r"axis must be in \[-3, 3\)"),
    (fused, {"kernel": KERNEL.T}, "pass embedding.T"),
    (fused, {"kernel": KERNEL[0]}, r"kernel must have shape \[features, classes\]"),
    (fused, {"bias": np.zeros(7)}, r"bias must have shape \(8,\)"),
    (fused, {"labels": LOGITS}, "soft labels need softmax_cross_entropy"),
    (fused, {"extras": "softmax"}, "each of extras must be one of 'logsumexp'"),
    (fused, {"chunk_size": 0}, "chunk_size must be at least 1"),
    (fused, {"dtype": "bf16"}, "dtype='bf16' gives no dtype"),
    (fused, {"dtype": int}, "dtype must be floating"),
    (smooth, {"labels": LABELS}, "for class ids, pass label_smoothing"),
    (smooth, {"epsilon": -0.1}, r"epsilon must be finite and in \[0, 1\]"),
    (smooth, {"prior": np.ones(5)}, "prior must have 8 entries"),
    (smooth, {"prior": np.ones((4, 8))}, "prior"),
]


@pytest.mark.parametrize(("op", "arguments", "message"), CALLS)
def test_refused(op, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        op(**arguments)


def test_concrete_labels_are_checked_while_tracing_the_logits():
    labels = jnp.asarray(LABELS + 8)
    with pytest.raises(ValueError, match="got 8"):
        jax.jit(lambda x: on_logits(logits=x, labels=labels))(LOGITS)


def test_a_name_may_not_contradict_an_explicit_sharding():
    with pytest.raises(ValueError, match="classes are split over 'model'"):
        on_logits(logits=put(make_mesh(), LOGITS, P(None, None, "model")), class_axis_name="data")


def test_a_reduced_spec_is_refused():
    with pytest.raises(ValueError, match=r"kernel has the spec .* no reduced"):
        fused(kernel=put(make_mesh(), KERNEL, P(None, "model", reduced={"data"})))


CLASS_SPLIT = P(None, None, "model")


@pytest.mark.parametrize(
    ("op", "specs", "options", "check_vma", "message"),
    [
        (on_logits, {"logits": P()}, {}, True, "not shards"),
        (on_logits, {"logits": CLASS_SPLIT}, {}, False, "check_vma=False"),
        (on_logits, {"logits": CLASS_SPLIT}, {"batch_axis_name": "data"}, True, "not shards"),
        (on_logits, {"logits": CLASS_SPLIT, "labels": P("model")}, {}, True, "labels varies"),
        (on_logits, {"logits": CLASS_SPLIT}, {"implementation": "reference"}, True, "whole arrays"),
        (fused, {"kernel": P(None, "model"), "hidden": P("model")}, {}, True, "hidden varies"),
    ],
)
def test_refused_inside_shard_map(op, specs, options, check_vma, message):
    def whole(name):
        """An array whose shards have the shape that `op` has by default."""
        return np.tile(
            op.keywords[name],
            [4 if axis else 1 for axis in specs[name]]
            + [1] * (op.keywords[name].ndim - len(specs[name])),
        )

    local = jax.shard_map(
        lambda arrays: op(**arrays, class_axis_name="model", **options),
        mesh=AUTO,
        in_specs=(specs,),
        out_specs=P(),
        check_vma=check_vma,
    )
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(local, {name: whole(name) for name in specs})


def test_pmap_allows_local_losses_only():
    logits, labels = LOGITS[: jax.local_device_count()], LABELS[: jax.local_device_count()]
    loss = functools.partial(jaxce.softmax_cross_entropy, batch_axis_name="i")
    np.testing.assert_allclose(jax.pmap(loss, "i")(logits, labels), np.log(8), rtol=1e-6)
    with pytest.raises(ValueError, match="or pmap"):
        jax.pmap(functools.partial(loss, reduction="mean"), "i")(logits, labels)


def test_the_fused_loss_warns_about_auto_axes_that_are_not_named(recwarn):
    with jax.set_mesh(AUTO):
        jax.eval_shape(lambda: fused(batch_axis_name=()))
        assert not recwarn
        with pytest.warns(UserWarning, match="Pass class_axis_name and batch_axis_name"):
            jax.eval_shape(lambda: fused())
