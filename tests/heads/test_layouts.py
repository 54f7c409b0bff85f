"""FSDP and `storage_dtype` through the NNX and Linen heads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxce
from tests.heads.test_heads import FEATURES, HIDDEN, LABELS, Linen, assert_close, mesh_of, with_nnx
from tests.meshes import put, run

# So many classes that the tokens travel, and not the kernel.
CLASSES, PADDED = 250, 256
FSDP = {
    "class_axis_name": "model",
    "batch_axis_name": "data",
    "hidden_axis_name": "data",
    "pad_to_multiple_of": 8,
}
SPECS = {"kernel": P("data", "model"), "bias": P("model")}, P("data"), P("data")

rng = np.random.default_rng(0)
PARAMS = {
    "kernel": rng.normal(size=(FEATURES, PADDED)).astype("float32"),
    "bias": rng.normal(size=PADDED).astype("float32"),
}
ARGS = PARAMS, HIDDEN, LABELS


def step(loss):
    return jax.jit(jax.value_and_grad(loss, (0, 1)))


def mean_of(head):
    return lambda *args: head.apply(*args, reduction="mean", chunk_size=5)


def reference(params, hidden, labels, **fields):
    logits = jaxce.LazyLogits(hidden, **params, num_classes=CLASSES, **fields)
    return jaxce.softmax_cross_entropy(logits, labels, reduction="mean", implementation="reference")


@pytest.mark.parametrize(
    ("Head", "kinds"),
    [with_nnx("Auto Auto"), with_nnx("Explicit Auto"), (Linen, "Auto Explicit")],
)
def test_the_tokens_travel_under_fsdp(Head, kinds):
    mesh = mesh_of(kinds)
    with jax.set_mesh(mesh):
        args = put(mesh, ARGS, SPECS)
        compiled = step(mean_of(Head(CLASSES, use_bias=True, **FSDP))).lower(*args).compile()
        got = jax.device_get(compiled(*args))
    assert f"f32[{FEATURES},{PADDED // 8}]" in compiled.as_text()  # All rows of a device's columns.
    assert_close(got, step(reference)(*ARGS))


@pytest.mark.parametrize(("Head", "mode"), [with_nnx("manual"), (Linen, "nested")])
def test_bfloat16_storage_under_fsdp_in_a_shard_map(Head, mode):
    narrow = {"dtype": jnp.bfloat16, "storage_dtype": jnp.bfloat16}
    head = Head(CLASSES, use_bias=True, **FSDP, **narrow)
    got = run(mode, mean_of(head), ARGS, SPECS, P(), {}, transform=step)
    expected = step(lambda *args: reference(*args, **narrow))(*ARGS)
    np.testing.assert_allclose(got[0], expected[0], rtol=1e-5)
    for actual, wanted in zip(*map(jax.tree.leaves, (got[1], expected[1])), strict=True):
        assert actual.dtype == np.float32
        assert np.linalg.norm(actual - wanted) < 0.01 * np.linalg.norm(wanted)


@pytest.mark.parametrize("Head", [with_nnx(), Linen])
def test_storage_dtype_reaches_the_loss_and_the_logits(Head):
    head = Head(CLASSES, use_bias=True, pad_to_multiple_of=8, storage_dtype=jnp.bfloat16)
    logits = np.asarray(head.apply(PARAMS, HIDDEN, method="logits"))
    assert logits.dtype == np.float32
    np.testing.assert_array_equal(logits, logits.astype(jnp.bfloat16).astype("float32"))
    assert_close(head.apply(*ARGS), jaxce.softmax_cross_entropy(logits, LABELS))
