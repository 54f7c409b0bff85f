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
    ({"mask": LABELS}, "mask must be boolean"),
    ({"mask": LOGITS == 0}, r"mask must be a scalar or have shape \(2, 6\).* -inf"),
    ({"labels": LABELS + 8, "weights": 0, "mask": True}, "got 8.* or mask them"),
    ({"num_classes": 9}, "num_classes is 9, but .* only 8"),
    ({"num_classes": 0}, "num_classes must be at least 1"),
    ({"reduction": "average"}, "reduction must be one of 'none', 'sum', 'mean'"),
    ({"class_axis_name": "model"}, "there is no mesh"),
    ({"class_axis_name": "tensor", "mesh": AUTO}, r"'tensor', but the mesh has only \('data'"),
    ({"class_axis_name": 1, "mesh": AUTO}, "must be a mesh axis name"),
    ({"class_axis_name": "data", "batch_axis_name": "data", "mesh": make_mesh()}, "both name"),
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
    ({"temperature": np.eye(2, 6)}, "positive for every kept token"),
    ({"temperature": np.full((2, 1), 1e-40)}, "positive for every kept token"),
    ({"temperature": np.ones(6)}, r"as in temperature\[:, None\]"),
    ({"temperature": 1e-300}, "float32 cannot hold"),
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
lazy = functools.partial(jaxce.LazyLogits, HIDDEN, KERNEL)
distil = functools.partial(jaxce.distillation_loss, student=lazy(), teacher=LOGITS)
log_probs = functools.partial(jaxce.log_probs, logits=lazy(), ids=LABELS[..., None])
top_k = functools.partial(jaxce.top_k, logits=lazy(), k=2)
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
    (on_logits, {"logits": lazy(), "axis": 1}, "has its classes last"),
    (on_logits, {"logits": lazy(low_rank=KERNEL)}, r"pair of matrices \(a, b\)"),
    (on_logits, {"logits": lazy(low_rank=(KERNEL, KERNEL))}, r"\(3, R\) and \(R, 8\)"),
    (on_logits, {"logits": lazy(num_classes=6), "num_classes": 7}, "only 6 real classes"),
    (fused, {"hidden": lazy(jnp.zeros(8))}, "hidden must be an array, got LazyLogits"),
    (distil, {"divergence": "mse"}, "divergence must be one of 'kl'"),
    (distil, {"divergence": "jsd", "beta": 0}, 'strictly between .*"kl" or "reverse_kl"'),
    (distil, {"divergence": "jsd", "beta": 1}, 'strictly between .*"kl" or "reverse_kl"'),
    (distil, {"hard_weight": 0.5}, "labels are needed"),
    (distil, {"extras": "cross_entropy"}, "labels are needed"),
    (distil, {"soft_weight": None}, "soft_weight must be a number"),
    (distil, {"labels": LOGITS}, "labels must be integer"),
    (distil, {"labels": LABELS + 8}, "got 8"),
    (distil, {"teacher": LOGITS[:1]}, "teacher must have the token axes of student"),
    (distil, {"teacher": LOGITS[..., :6]}, "8 for student and 6 for teacher.*num_classes=6"),
    (distil, {"teacher": lazy(np.zeros(7))}, r"teacher.bias must have shape \(8,\)"),
    (distil, {"teacher_soft_cap": 0}, "teacher_soft_cap must be finite and positive"),
    (
        distil,
        {"student": lazy(class_axis_name="data"), "teacher": lazy(class_axis_name="model")},
        "differ in class_axis_name",
    ),
    (log_probs, {"ids": LABELS}, r"pass ids\[..., None\]"),
    (log_probs, {"ids": LOGITS}, "ids must be integers"),
    (log_probs, {"ids": LABELS[..., None] - 1}, r"ids must be in \[0, 8\) .* got -1"),
    (log_probs, {"extras": "total_weight"}, "each of extras must be one of"),
    (top_k, {"k": 0}, "k must be at least 1"),
    (top_k, {"k": 7, "num_classes": 6}, "only 6 real classes"),
    (top_k, {"k": 2.0}, "k must be an integer"),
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


def test_top_k_warns_that_it_may_gather_an_array(recwarn):
    with jax.set_mesh(AUTO):
        jax.eval_shape(lambda: top_k(logits=LOGITS, class_axis_name=()))
        jax.eval_shape(lambda: top_k(logits=LOGITS, class_axis_name="model"))
        assert not recwarn
        with pytest.warns(UserWarning, match="Pass class_axis_name"):
            jax.eval_shape(lambda: top_k(logits=LOGITS))
