"""A kernel whose rows are split (FSDP): groups of devices pool tokens and divide the classes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.nn import log_softmax, softmax
from jax.sharding import AxisType

import jaxce
from tests.meshes import make_mesh, put, run

FEATURES, OWN_TOKENS = 24, 4
NAMES = {"class_axis_name": "model", "batch_axis_name": "data", "hidden_axis_name": "data"}
HEAD = {"hidden": P("data"), "kernel": P("data", "model")}
PARTS = {
    "bias": {"bias": P("model")},
    "tied": {"table": P("model", "data")},
    "lora": {"a": P(), "b": P(None, "model")},
    "teacher": {"teacher_hidden": P("data"), "teacher_kernel": P("data", "model")},
}
# Both sides are float32, and add up terms of order 1 in different orders.
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)


def group_of(lowered):
    """Among how many devices the kernel's columns are traded."""
    (size,) = set(re.findall(r"all_to_all.*split_count = (\d+)", lowered.as_text())) or {1}
    return int(size)


def operands(devices, columns, parts):
    """The floating arrays, their specs, and the labels. The last three columns hold NaN.

    The first two devices keep no token, and so neither does the first group of two.
    """
    rng, tokens = np.random.default_rng(0), OWN_TOKENS * devices
    specs = HEAD | {name: spec for part in parts for name, spec in PARTS[part].items()}
    shapes = {
        "hidden": (tokens, FEATURES),
        "kernel": (FEATURES, columns),
        "bias": (columns,),
        "a": (FEATURES, 2),
        "b": (2, columns),
        "teacher_hidden": (tokens, 2 * FEATURES),
        "teacher_kernel": (2 * FEATURES, columns),
    }
    arrays = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    for name in ("kernel", "bias", "b", "teacher_kernel"):
        arrays[name][..., -3:] = np.nan
    arrays["table"] = arrays["kernel"].T
    if "tied" in parts:
        del specs["kernel"]
    labels = rng.integers(columns - 3, size=tokens, dtype="int32")
    labels[: 2 * OWN_TOKENS] = labels[::7] = -100
    return {name: arrays[name] for name in specs}, specs, labels


def lazy_logits(x, **fields):
    low_rank = (x["a"], x["b"]) if "a" in x else None
    kernel = x["table"].T if "table" in x else x["kernel"]
    heads = [jaxce.LazyLogits(x["hidden"], kernel, x.get("bias"), low_rank=low_rank, **fields)]
    if "teacher_hidden" in x:
        heads.append(jaxce.LazyLogits(x["teacher_hidden"], x["teacher_kernel"], **fields))
    return heads


def dense_logits(x):
    kernel = x["table"].T if "table" in x else x["kernel"]
    logits = x["hidden"] @ kernel[:, :-3]
    if "a" in x:
        logits += x["hidden"] @ x["a"] @ x["b"][:, :-3]
    if "bias" in x:
        logits += x["bias"][None, :-3]
    if "teacher_hidden" in x:
        return [logits, x["teacher_hidden"] @ x["teacher_kernel"][:, :-3]]
    return [logits]


def nll(logits, label):
    return -log_softmax(logits)[label]


def losses(logits, labels):
    return (labels >= 0) * jax.vmap(nll)(logits, labels.clip(0))


def by_position(logits, label, *teacher):
    """A function of one token that changes if any two of its classes trade places."""
    value = nll(logits, label) + softmax(logits) @ jnp.cos(jnp.arange(len(logits)))
    return value + sum(softmax(x) @ logits for x in teacher)


def ramp(classes):
    return np.linspace(0.5, 1.5, classes, dtype="float32")


def with_extras(x, y, **options):
    loss, extras = jaxce.softmax_cross_entropy(x, y, extras=("entropy", "prediction"), **options)
    return loss + extras.entropy + jnp.where(y >= 0, extras.prediction, 0) % 3


def plain_with_extras(x, y):
    entropy = -(softmax(x) * log_softmax(x)).sum(1)
    return losses(x, y) + (y >= 0) * (entropy + x.argmax(1) % 3)


def folded(top, labels):
    """One number for each kept token from `top_k`'s values and ids."""
    return jnp.where(labels >= 0, (top[0] + top[1] % 3).sum(1), 0)


OPS = {  # Ours on lazy logits, and the same on dense ones. Each takes the logits, then the labels.
    "mean": (
        functools.partial(jaxce.softmax_cross_entropy, reduction="mean"),
        lambda x, y: losses(x, y).sum() / (y >= 0).sum(),
    ),
    "each loss": (jaxce.softmax_cross_entropy, losses),
    "extras": (with_extras, plain_with_extras),
    "class weights": (
        lambda x, y, **o: jaxce.softmax_cross_entropy(x, y, class_weights=ramp(x.num_classes), **o),
        lambda x, y: jnp.asarray(ramp(x.shape[1]))[y.clip(0)] * losses(x, y),
    ),
    "log_probs": (
        lambda x, y, **o: jaxce.log_probs(x, y[:, None], **o)[:, 0],
        lambda x, y: -losses(x, y),
    ),
    "top_k": (
        lambda x, y, **o: folded(jaxce.top_k(x, 3, mask=y >= 0, **o), y),
        lambda x, y: folded(lax.top_k(log_softmax(x), 3), y),
    ),
    "kl": (
        lambda x, t, y, **o: jaxce.distillation_loss(x, t, mask=y >= 0, **o),
        lambda x, t, y: (y >= 0) * optax.kl_divergence(log_softmax(x), softmax(t)),
    ),
    "map_tokens": (
        lambda x, *a, **o: jaxce.map_tokens(by_position, x, a[-1], *a[:-1], mask=a[-1] >= 0, **o),
        lambda x, *a: (a[-1] >= 0) * jax.vmap(by_position)(x, a[-1].clip(0), *a[:-1]),
    ),
}


def with_derivatives(function):
    """The value, its gradients for an uneven cotangent, and its tangent along every array."""

    def derivatives(arrays, labels):
        def of_arrays(arrays):
            return function(arrays, labels)

        value, pull = jax.vjp(of_arrays, arrays)
        moves = jax.tree.map(lambda x: jnp.cos(jnp.nan_to_num(x)), arrays)
        return value, pull(jnp.cos(value)), jax.jvp(of_arrays, (arrays,), (moves,))[1]

    return jax.jit(derivatives)


@pytest.mark.parametrize(
    ("group", "mode", "shape", "columns", "op", "parts", "chunk_size"),
    [
        (1, "explicit", (8, 1), 67, "mean", "bias", 3),  # No group divides these classes.
        (1, "manual", (4, 2), 8, "each loss", "tied", None),
        (1, "nested", (4, 2), 128, "map_tokens", "", None),  # It takes no groups on manual axes.
        (2, "explicit", (4, 2), 32, "map_tokens", "bias lora", None),
        (2, "auto", (4, 2), 32, "top_k", "tied", None),
        (2, "manual", (8, 1), 16, "kl", "teacher", 3),
        (2, "nested", (4, 2), 32, "mean", "lora", 3),
        (3, "explicit", (6, 1), 48, "class weights", "bias", None),
        (4, "explicit", (8, 1), 64, "extras", "tied", None),
        (4, "auto", (8, 1), 64, "map_tokens", "teacher", 5),
        (4, "manual", (4, 2), 128, "each loss", "bias lora", None),
        (8, "auto", (8, 1), 256, "mean", "tied bias", None),
        (8, "nested", (8, 1), 256, "log_probs", "", 7),
    ],
)
def test_groups_give_the_values_gradients_and_tangents_of_one_device(
    group, mode, shape, columns, op, parts, chunk_size
):
    arrays, specs, labels = operands(shape[0], columns, parts.split())

    def ours(arrays, labels, **names):
        logits = lazy_logits(arrays, num_classes=columns - 3, **names)
        return OPS[op][0](*logits, labels, chunk_size=chunk_size)

    def in_groups(function):
        def call(*args):
            lowered = with_derivatives(function).lower(*args)
            assert group_of(lowered) == group
            return lowered.compile()(*args)

        return call

    layout = (specs, P("data")), P() if op == "mean" else P("data")
    found = run(mode, ours, (arrays, labels), *layout, NAMES, transform=in_groups, shape=shape)
    plain = with_derivatives(lambda arrays, labels: OPS[op][1](*dense_logits(arrays), labels))
    expected = plain(arrays, labels)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))  # NaN would equal NaN.
    jax.tree.map(close, found, expected)


def small_head(token_shape=(8,), columns=128, classes=None):
    """Hidden states, a kernel and labels, with the summed loss's gradient to the kernel."""
    rng, classes = np.random.default_rng(0), classes or columns
    hidden = rng.standard_normal((*token_shape, 8), np.float32)
    kernel = rng.standard_normal((8, columns), np.float32) / 2
    labels = rng.integers(classes, size=token_shape, dtype="int32")
    rows = np.float64(hidden).reshape(-1, 8)
    exp = np.exp(rows @ kernel) * (np.arange(columns) < classes)
    slope = exp / exp.sum(1, keepdims=True) - np.eye(columns)[labels.ravel()]
    return (hidden, kernel, labels), rows.T @ slope


def test_vmap_over_kernels_in_groups():
    (hidden, kernel, labels), expected = small_head(columns=8)
    step = jax.grad(functools.partial(jaxce.linear_cross_entropy, reduction="sum"), 1)
    arrays, specs = (hidden, np.stack([kernel, 0 * kernel]), labels), (P("data"), P(None, "data"))
    with jax.set_mesh(mesh := make_mesh((4, 1))):
        arrays = put(mesh, arrays, (*specs, P("data")))
        lowered = jax.jit(jax.vmap(step, (None, 0, None))).lower(*arrays)
        assert group_of(lowered) == 2
        found = lowered.compile()(*arrays)
    close(found, [expected, hidden.T @ (1 / 8 - np.eye(8)[labels])])


def test_a_group_returns_aux_of_any_dtype():
    (hidden, kernel, _), _ = small_head()

    def function(logits):
        return logits.sum(), (logits[:3] > 0, logits.argmax().astype("uint8"))

    aux = jax.jit(lambda *a: jaxce.map_tokens(function, jaxce.LazyLogits(*a), has_aux=True)[1])
    with jax.set_mesh(mesh := make_mesh((4, 1))):
        lowered = aux.lower(*(arrays := put(mesh, (hidden, kernel), P("data"))))
        assert group_of(lowered) == 4
        signs, best = lowered.compile()(*arrays)
    np.testing.assert_array_equal(signs, (hidden @ kernel)[:, :3] > 0, strict=True)
    np.testing.assert_array_equal(best, np.uint8((hidden @ kernel).argmax(1)), strict=True)


def test_map_tokens_with_split_rows_sequences_and_padded_classes():
    """XLA can abort while it partitions the function's gather of the label's logit."""
    arrays, expected = small_head((4, 6), 384, 381)

    def loss(hidden, kernel, labels):
        logits = jaxce.LazyLogits(hidden, kernel, num_classes=381)
        return jaxce.map_tokens(
            lambda x, y: jax.nn.logsumexp(x) - x[y], logits, labels, mask=True, reduction="sum"
        )

    with jax.set_mesh(mesh := make_mesh((2, 2, 2), names=("data", "sequence", "model"))):
        tokens = P("data", "sequence")
        close(
            jax.jit(jax.grad(loss, 1))(*put(mesh, arrays, (tokens, HEAD["kernel"], tokens))),
            expected,
        )


@pytest.mark.parametrize(("op", "check_vma"), [("each loss", True), ("map_tokens", False)])
def test_manual_rows_beside_an_explicit_class_axis(op, check_vma):
    arrays, expected = small_head()

    @functools.partial(
        jax.shard_map,
        in_specs=P("data"),
        out_specs=P("data"),
        axis_names={"data"},
        check_vma=check_vma,
    )
    def loss(hidden, kernel, labels):
        logits = jaxce.LazyLogits(hidden, kernel, hidden_axis_name="data", batch_axis_name="data")
        if op == "map_tokens":
            return jaxce.map_tokens(nll, logits, labels)
        return jaxce.softmax_cross_entropy(logits, labels)

    with jax.set_mesh(mesh := make_mesh((2, 2))):
        arrays = put(mesh, arrays, (*HEAD.values(), P("data")))
        close(jax.jit(jax.grad(lambda *a: loss(*a).sum(), 1))(*arrays), expected)


def test_one_auto_axis_may_split_both_the_tokens_and_the_classes():
    """FSDP leaves a kernel so if it splits each parameter's longest axis."""
    arrays, expected = small_head()
    names = {"class_axis_name": "data", "batch_axis_name": "data"}
    loss = functools.partial(jaxce.linear_cross_entropy, reduction="sum", **names)
    with jax.set_mesh(mesh := make_mesh((4, 1), AxisType.Auto)):
        arrays = put(mesh, arrays, (P("data"), P(None, "data"), P("data")))
        close(jax.jit(jax.grad(loss, 1))(*arrays), expected)


def mean_loss(op, hidden, kernel, labels, **fields):
    logits = jaxce.LazyLogits(hidden, kernel, **fields, **NAMES)
    if op == "map_tokens":
        return jaxce.map_tokens(nll, logits, labels, mask=labels >= 0, reduction="mean")
    return jaxce.softmax_cross_entropy(logits, labels, reduction="mean")


def traced_step(loss, mesh, tokens, features, classes):
    shapes = ((tokens, features), "f"), ((features, classes), "f"), ((tokens,), "i")
    placed = zip(shapes, (*HEAD.values(), P("data")), strict=True)
    types = [jax.ShapeDtypeStruct(*x, sharding=jax.NamedSharding(mesh, spec)) for x, spec in placed]
    with jax.set_mesh(mesh):
        return jax.jit(jax.value_and_grad(loss, (0, 1))).trace(*types)


@pytest.mark.parametrize("op", ["built in", "map_tokens"])
@pytest.mark.parametrize(
    ("kind", "shape", "tokens", "group"),
    [
        (AxisType.Explicit, (8, 1), 4096, 4),
        (AxisType.Auto, (8, 1), 64, 8),
        (AxisType.Explicit, (4, 2), 4096, 2),
    ],
)
def test_a_device_receives_only_its_groups_tokens_and_its_own_columns(
    op, kind, shape, tokens, group
):
    (devices, class_shards), features, classes = shape, 256, 8192
    loss, mesh = functools.partial(mean_loss, op), make_mesh(shape, kind)
    lowered = traced_step(loss, mesh, tokens, features, classes).lower()
    assert group_of(lowered) == group
    compiled, pooled, columns = (
        lowered.compile(),
        tokens // devices * group,
        classes // class_shards,
    )
    # Its group's tokens arrive, then its group's rows of its columns, and then all their rows.
    hidden, traded = 4 * pooled * features, 4 * features * columns // devices
    gathers = group < devices
    arriving = hidden + traded + gathers * traded * devices // group
    returning = hidden // group + hidden * (class_shards > 1) + traded + gathers * traded
    found, statistics = jaxce.spmd.collectives(compiled), 32 * 4 * pooled
    assert sum(c.bytes for c in found) <= arriving + returning + statistics
    # Its group's logits would be `group` times its own.
    own_logits = 4 * pooled * columns // group
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * own_logits + 2 * arriving
    gradients, inputs = compiled.output_shardings[1], compiled.input_shardings[0]
    assert all(x.is_equivalent_to(y, 2) for x, y in zip(gradients, inputs[:2], strict=True))


@pytest.mark.parametrize("op", ["built in", "map_tokens"])
@pytest.mark.parametrize("classes", [16, 17])  # A group of two, and the whole kernel.
@pytest.mark.parametrize(("storage", "back"), [(None, "f32"), ("bfloat16", "bf16")])
def test_a_float32_kernel_that_is_multiplied_in_bfloat16_travels_in_it(op, classes, storage, back):
    """Its gradient comes back in float32, unless the storage allows less.

    A CPU widens collectives, so this reads the program that a TPU would be given.
    """
    loss = functools.partial(mean_loss, op, dtype="bfloat16", storage_dtype=storage)
    traced = traced_step(loss, make_mesh((8, 1)), 8 * OWN_TOKENS, 40, classes)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    moves = r'"stablehlo\.(all_to_all|all_gather|reduce_scatter)".*?-> tensor<([\dx]+)x(\w+)>'
    # Only the kernel's rows and the hidden states' last axis have a factor of 5.
    of_kernel = {
        (kind, dtype)
        for kind, shape, dtype in re.findall(moves, text, re.S)
        if not shape.endswith("x40") and np.prod(np.int64(shape.split("x"))) % 5 == 0
    }
    trade = ["all_to_all"] * (classes == 16)
    there, home = [*trade, "all_gather"], ["reduce_scatter", *trade]
    assert of_kernel == {(kind, "bf16") for kind in there} | {(kind, back) for kind in home}
