"""The head in the layouts that people train in: FSDP, bfloat16 storage, and a frozen kernel."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.nn import log_softmax

import jaxce
from jaxce._logits import sources
from tests.meshes import make_mesh, put, run

NAMES = {"class_axis_name": "model", "batch_axis_name": "data", "hidden_axis_name": "data"}
FEATURES = 16
SPECS = P("data"), P("data", "model"), P("model"), P(), P(None, "model"), P("data")
close = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5)


def arrays(tokens, classes):
    """Hidden states, kernel, bias, adapter and labels. The last column is padding."""
    rng = np.random.default_rng(0)
    shapes = (tokens, FEATURES), (FEATURES, classes), (classes,), (FEATURES, 2), (2, classes)
    hidden, kernel, bias, a, b = (rng.standard_normal(s, np.float32) / 2 for s in shapes)
    labels = np.where(np.arange(tokens) % 4, rng.integers(classes - 1, size=tokens), -100)
    kernel[:, -1] = np.nan
    return hidden, kernel, bias, a, b, labels.astype("int32")


def picked(x, labels):
    return (labels >= 0) * jnp.take_along_axis(x, labels.clip(0)[:, None], 1)[:, 0]


def with_gradients(function):
    def objective(*operands):
        value = function(*operands)
        return jnp.sin(value).sum(), value

    return jax.jit(jax.grad(objective, range(5), has_aux=True))


@pytest.mark.usefixtures("accelerator_code")
@pytest.mark.parametrize("mode", ["auto", "manual", "nested"])
def test_a_guessed_shift_that_overflows_on_one_device(mode):
    hidden, kernel, bias, a, b, labels = arrays(80, 16)
    bias[labels[1]], labels[2:] = -500, np.where(labels[2:] == labels[1], -100, labels[2:])
    operands = hidden, kernel, bias, a, b, labels

    def call(hidden, kernel, bias, a, b, labels, **names):
        logits = jaxce.LazyLogits(hidden, kernel, bias, low_rank=(a, b), num_classes=15, **names)
        return jaxce.log_probs(logits, labels[:, None], chunk_size=16)[:, 0]

    def plain(hidden, kernel, bias, a, b, labels):
        logits = hidden @ (kernel[:, :-1] + a @ b[:, :-1]) + bias[None, :-1]
        return picked(log_softmax(logits), labels)

    found = run(mode, call, operands, SPECS, P("data"), NAMES, transform=with_gradients)
    jax.tree.map(close, found, with_gradients(plain)(*operands))


@pytest.mark.parametrize("mode", ["explicit", "manual"])
def test_second_derivatives_of_a_tied_table_under_fsdp(mode):
    hidden, kernel, *_, labels = arrays(8, 64)
    operands, specs = (np.nan_to_num(kernel.T), hidden, labels), (P("model", "data"), *SPECS[::5])

    def loss(table, hidden, labels, **names):
        return jaxce.linear_cross_entropy(hidden, table.T, labels, reduction="sum", **names)

    def second(f):
        return jax.jit(jax.grad(lambda *a: jnp.sin(jax.grad(f, 1)(*a)).sum()))

    found = run(mode, loss, operands, specs, P(), NAMES, transform=second, shape=(4, 2))
    close(found, second(lambda t, h, y: -picked(log_softmax(h @ t.T), y).sum())(*operands))


def test_results_come_back_split_as_the_tokens_are():
    hidden, kernel, *_, labels = arrays(8, 64)
    with jax.set_mesh(mesh := make_mesh((4, 2))):
        operands = put(mesh, (hidden, kernel, labels), (*SPECS[:2], P("data")))
        loss, extras = jaxce.linear_cross_entropy(*operands, extras="entropy")
    assert loss.sharding.spec == extras.entropy.sharding.spec == P("data")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"storage_dtype": "float16"}, "storage_dtype must be jnp.bfloat16"),
        ({"storage_dtype": jnp.int8}, "storage_dtype must be jnp.bfloat16"),
        ({"storage_dtype": "narrow"}, "storage_dtype must be jnp.bfloat16"),
        ({"hidden_axis_name": "fsdp"}, "hidden_axis_name names mesh axis 'fsdp', but the mesh has"),
    ],
)
def test_bad_layouts(options, message):
    with jax.set_mesh(make_mesh()), pytest.raises(ValueError, match=message):
        jaxce.linear_cross_entropy(np.ones((2, 4)), np.ones((4, 8)), [0, 1], **options)


def test_a_shard_of_rows_needs_its_axis_named():
    specs = P(), P("data"), P()
    loss = jax.shard_map(
        jaxce.linear_cross_entropy, mesh=make_mesh(), in_specs=specs, out_specs=P()
    )
    with pytest.raises(ValueError, match="pass hidden_axis_name"):
        jax.eval_shape(
            loss, *put(make_mesh(), (np.ones((2, 4)), np.ones((4, 8)), np.arange(2)), specs)
        )


@pytest.mark.parametrize("implementation", ["xla", "reference"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_storage_rounds_the_logits_once(dtype, implementation):
    hidden, kernel, bias, a, b, labels = (np.round(x * 8) / 8 for x in arrays(8, 16))  # Exact sums.
    a, labels, bias = np.sign(a) / 4, labels.astype(int), bias + np.float32(0.001)
    fields = {"low_rank": (a, b), "num_classes": 15, "dtype": dtype, "storage_dtype": jnp.bfloat16}
    logits = jaxce.LazyLogits(hidden, kernel, bias, **fields)
    rounded = np.float32((hidden @ kernel + hidden @ a @ b + bias).astype(jnp.bfloat16))[:, :15]
    np.testing.assert_array_equal(logits.materialize()[:, :15], rounded)
    loss = jaxce.softmax_cross_entropy(logits, labels, chunk_size=3, implementation=implementation)
    assert loss.dtype == np.float32
    np.testing.assert_allclose(loss, -picked(log_softmax(rounded), labels), rtol=1e-6)


@pytest.mark.optimized
@pytest.mark.parametrize("chunks", [1, 8, 256])
@pytest.mark.parametrize(("spread", "is_large"), [(1, False), (1, True), (3, True)])
def test_the_error_of_stored_gradients(chunks, spread, is_large, monkeypatch):
    """It is within twice that of plain bfloat16 code, or with a large kernel 0.55%."""
    rng, tokens, classes = np.random.default_rng(0), 1024, 2048 + is_large  # So it is traced anew.
    if is_large:
        monkeypatch.setattr(sources, "_NARROW_SUM_ENTRIES", 1)
    hidden = jnp.bfloat16(rng.standard_normal((tokens, 64)))
    kernel = jnp.bfloat16(rng.standard_normal((64, classes)) * spread / 8)
    labels = rng.integers(classes, size=tokens)
    h, k = np.float64(hidden), np.float64(kernel)
    rows = np.exp(h @ k) / np.exp(h @ k).sum(1, keepdims=True) - np.eye(classes)[labels]
    exact = rows @ k.T / tokens, h.T @ rows / tokens

    def errors(loss):
        found = jax.jit(jax.grad(loss, (0, 1)))(hidden, kernel)
        pairs = zip(found, exact, strict=True)
        return np.array([np.linalg.norm(np.float64(g) - e) / np.linalg.norm(e) for g, e in pairs])

    def dense(h, k):
        # A CPU may skip a plain cast to bfloat16 and back.
        logits = lax.reduce_precision((h @ k).astype("float32"), 8, 7)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    options = {"reduction": "mean", "storage_dtype": "bfloat16", "chunk_size": -(-tokens // chunks)}
    stored = errors(lambda h, k: jaxce.linear_cross_entropy(h, k, labels, **options))
    np.testing.assert_array_less(stored, np.maximum(2 * errors(dense), 0.0055 * is_large))


FROZEN = {
    "loss": lambda x, y: jaxce.softmax_cross_entropy(x, y, chunk_size=3),
    "loss with a cap": lambda x, y: jaxce.softmax_cross_entropy(x, y, soft_cap=1e4, chunk_size=3),
    "log_probs": lambda x, y: -jaxce.log_probs(x, y[:, None], chunk_size=3)[:, 0],
}


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_head_takes_two_products_for_any_cotangent(name):
    hidden, kernel, *_, labels = arrays(8, 16)
    kernel, cotangent = kernel[:, :-1], np.where(labels < 0, np.nan, np.arange(8) - 3).astype("f")

    @jax.jit
    def step(hidden):
        value, pull = jax.vjp(lambda h: FROZEN[name](jaxce.LazyLogits(h, kernel), labels), hidden)
        return value, pull(cotangent)[0]

    assert step.lower(hidden).as_text().count("stablehlo.dot_general") == 2
    value, pull = jax.vjp(lambda h: -picked(log_softmax(h @ kernel), labels), hidden)
    jax.tree.map(close, step(hidden), (value, pull(np.nan_to_num(cotangent))[0]))


@pytest.mark.parametrize(("ignore_index", "skips"), [(-100, True), (None, False)])
def test_the_loop_sorts_only_if_a_token_can_be_ignored(ignore_index, skips):
    options = {"ignore_index": ignore_index, "z_loss": 0.1, "chunk_size": 3}
    loss = jax.jit(functools.partial(jaxce.linear_cross_entropy, **options))
    text = loss.lower(np.ones((8, 2)), np.ones((2, 4)), np.arange(8) % 4).compile().as_text()
    assert (" sort(" in text) == skips


def test_a_cpu_with_a_matrix_unit_multiplies_in_bfloat16(monkeypatch):
    monkeypatch.setattr(sources, "cpu_has_matrix_unit", lambda: True)
    loss = functools.partial(jaxce.linear_cross_entropy, reduction="mean")
    shapes = [((1031, 768), "bfloat16"), ((768, 50_304), "bfloat16"), ((1031,), "int32")]
    step = jax.jit(jax.grad(loss, (0, 1)))
    with jax.default_matmul_precision("default"), jax.default_device(jax.devices("cpu")[0]):
        text = step.lower(*(jax.ShapeDtypeStruct(*s) for s in shapes)).compile().as_text()
    dtypes = dict(re.findall(r"(%\S+) = (\w+)\[", text))
    products = re.findall(r" dot\((\S+), (\S+)\)", text)
    assert [dtypes[x] for pair in products for x in pair] == ["bf16"] * 6
