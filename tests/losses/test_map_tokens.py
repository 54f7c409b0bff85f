"""`map_tokens`, beside the same function under `jax.vmap` on dense logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.nn import log_softmax
from jax.sharding import AxisType

import jaxce
from tests.meshes import make_mesh, only, put, run

NAMES = {"class_axis_name": "model", "batch_axis_name": "data"}
WIDTH, CLASSES = 12, 11
close = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5)

rng = np.random.default_rng(0)
HIDDEN, KERNEL, OLD = (rng.standard_normal(s, np.float32) for s in [(2, 7, 4), (4, WIDTH), (2, 7)])
ADVANTAGES, SCALE = np.float32([[0.5], [-2]]), np.float32(1.5)
# One device of the batch axis keeps one token, and the other five, in chunks of three.
MASK = np.array([[0, 0, 0, 1, 0, 0, 0], [1, 1, 0, 1, 1, 0, 1]], bool)
LABELS = np.where(MASK, rng.integers(CLASSES, size=(2, 7)), -100).astype("int32")
CLEAN = HIDDEN, KERNEL, OLD, ADVANTAGES, SCALE, LABELS, MASK
JUNK = (
    np.where(MASK[..., None], HIDDEN, np.nan),
    np.where(np.arange(WIDTH) < CLASSES, KERNEL, np.nan),
    np.where(MASK, OLD, np.nan),
    *CLEAN[3:],
)
SPECS = P("data"), P(None, "model"), P("data"), P("data"), P(), P("data"), P("data")


def from_optax(logits, teacher, row, scale):
    one_hot = jax.nn.one_hot(row["label"], len(logits))
    return (
        optax.softmax_cross_entropy_with_integer_labels(logits, row["label"])
        + optax.losses.poly_loss_cross_entropy(logits, one_hot)
        + optax.sigmoid_focal_loss(logits, one_hot).sum()
    )


def ppo(logits, teacher, row, scale):
    log_probs = log_softmax(logits)
    ratio = jnp.exp(log_probs[row["label"]] - row["old"])
    gain = jnp.minimum(ratio * row["advantage"], ratio.clip(0.8, 1.2) * row["advantage"])
    return 0.1 * (jnp.exp(log_probs) * log_probs).sum() - gain


def focal(logits, teacher, row, scale):
    log_p = log_softmax(logits)[row["label"]]
    return -((1 - jnp.exp(log_p)) ** 2) * log_p


def arcface(logits, teacher, row, scale):
    """The norm has no derivative at 0, which an ignored token must not pass on to the scale."""
    cosine = scale * logits / jnp.linalg.norm(scale * logits) * 0.99
    with_margin = jnp.cos(jnp.arccos(cosine[row["label"]]) + 0.3)
    return -log_softmax(scale * cosine.at[row["label"]].set(with_margin))[row["label"]]


def kl(logits, teacher, row, scale):
    return optax.kl_divergence(log_softmax(logits), jax.nn.softmax(teacher))


def with_metrics(function):
    def call(logits, *rows, scale):
        return function(logits, *rows, scale), {"best": logits.argmax(), "first": logits[:2]}

    return call


def ours(function, **options):
    def call(hidden, kernel, old, advantage, scale, labels, mask, **names):
        lazy = functools.partial(jaxce.LazyLogits, num_classes=CLASSES)
        logits, teacher = lazy(hidden, kernel), lazy(hidden[..., :2], kernel[:2])
        row = {"label": labels, "old": old, "advantage": advantage}
        keywords = {"shared": {"scale": scale}, "mask": mask, "has_aux": True, "chunk_size": 3}
        return jaxce.map_tokens(
            with_metrics(function), logits, teacher, row, **keywords, **options, **names
        )

    return call


def dense(function, reduction="none"):
    def call(hidden, kernel, old, advantage, scale, labels, mask):
        logits, teacher = hidden @ kernel[:, :CLASSES], hidden[..., :2] @ kernel[:2, :CLASSES]
        row = {"label": labels, "old": old, "advantage": jnp.broadcast_to(advantage, old.shape)}
        of_token = functools.partial(with_metrics(function), scale=scale)
        results = jax.vmap(jax.vmap(of_token))(logits, teacher, row)
        value, aux = jax.tree.map(lambda x: (x.T * jnp.broadcast_to(mask.T, x.T.shape)).T, results)
        return value if reduction == "none" else value.sum() / mask.sum(), aux

    return call


def with_gradients(function, through_aux=False):
    def objective(*operands):
        value, aux = results = function(*operands)
        return jnp.sin(value).sum() + (aux["first"].sum() if through_aux else 0), results

    return jax.jit(jax.grad(objective, range(5), has_aux=True))


def on_mesh(mode, op, operands, reduction, transform, shape=(2, 4)):
    out = P("data") if reduction == "none" else P(), P("data")
    return run(mode, op, operands, SPECS, out, NAMES, transform=transform, shape=shape)


@pytest.mark.parametrize(
    ("function", "mode", "reduction"),
    [
        (from_optax, "explicit", "mean"),
        (from_optax, "nested", "none"),
        (ppo, "no mesh", "mean"),
        (ppo, "auto", "mean"),
        (ppo, "explicit", "none"),
        (focal, "auto", "none"),
        (arcface, "no mesh", "none"),
        (arcface, "explicit", "mean"),
        (arcface, "nested", "mean"),
        (kl, "explicit", "mean"),
        (kl, "auto", "none"),
    ],
)
def test_values_and_gradients(function, mode, reduction):
    transform = functools.partial(with_gradients, through_aux=reduction == "none")
    found = on_mesh(mode, ours(function, reduction=reduction), JUNK, reduction, transform)
    jax.tree.map(close, found, transform(dense(function, reduction))(*CLEAN))


@pytest.mark.parametrize("mode", ["no mesh", "explicit"])
def test_the_reference(mode):
    op = ours(arcface, reduction="mean", implementation="reference")
    found = on_mesh(mode, op, JUNK, "mean", with_gradients)
    jax.tree.map(close, found, with_gradients(dense(arcface, "mean"))(*CLEAN))


def second(function):
    def outer(*operands):
        value, gradients = jax.value_and_grad(lambda *a: function(*a)[0], (0, 1, 4))(*operands)
        return value**2 + sum(jnp.sin(x).sum() for x in gradients)

    return jax.jit(jax.grad(outer, (0, 1, 4)))


@pytest.mark.parametrize("mode", ["explicit", "nested"])
def test_second_derivatives_with_a_device_that_keeps_no_token(mode):
    mask = MASK & np.array([[False], [True]])
    found = on_mesh(
        mode, ours(arcface, reduction="mean"), (*JUNK[:-1], mask), "mean", second, (2, 2)
    )
    jax.tree.map(close, found, second(dense(arcface, "mean"))(*CLEAN[:-1], mask))


def test_nothing_reaches_a_gradient_if_every_token_is_ignored():
    def loss(logits, scale):
        norm = lambda x, scale: jnp.linalg.norm(scale * x)  # noqa: E731
        options = {"shared": {"scale": scale}, "mask": False, "reduction": "mean"}
        return jaxce.map_tokens(norm, logits, **options)

    value, gradients = jax.value_and_grad(loss, (0, 1))(jnp.full((3, 4), jnp.nan), 2.0)
    assert value == 0 and not any(np.any(x) for x in gradients)


@pytest.mark.parametrize("kind", ["explicit", "auto", "nested"])
def test_fsdp(kind):
    hidden, kernel = HIDDEN[:, :2], rng.standard_normal((4, 64), np.float32)

    def loss(hidden, kernel, labels, **names):
        logits = jaxce.LazyLogits(hidden, kernel, hidden_axis_name="data" if names else None)
        return jaxce.map_tokens(
            optax.softmax_cross_entropy_with_integer_labels, logits, labels, **names
        )

    def plain(hidden, kernel, labels):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ kernel, labels)

    def transform(f):
        return jax.jit(jax.value_and_grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1)))

    operands, specs = (
        (hidden, kernel, np.int32([[0, 63], [7, 40]])),
        (P("data"), P("data", "model"), P("data")),
    )
    found = run(kind, loss, operands, specs, P("data"), NAMES, transform=transform)
    jax.tree.map(close, found, transform(plain)(*operands))


def test_weights_do_not_ignore_a_token_and_aux_is_unweighted():
    logits, weights = KERNEL[:3], np.float32([2, 0, 1])
    function = lambda x: (x.max(), x.min())  # noqa: E731
    mean, aux = jaxce.map_tokens(function, logits, weights=weights, reduction="mean", has_aux=True)
    close(mean, weights @ logits.max(1) / 3)
    close(aux, logits.min(1))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_each_token_draws_from_its_own_key(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 8)
    draw = functools.partial(
        jaxce.map_tokens, lambda _, key: jax.random.uniform(key), np.ones((8, 2)), keys
    )
    found = draw(chunk_size=3)
    assert len(set(found.tolist())) == 8
    np.testing.assert_array_equal(found, draw(chunk_size=8))
    if impl == "threefry2x32":
        np.testing.assert_array_equal(found, jax.vmap(jax.random.uniform)(keys))


def test_a_closure_is_read_when_the_op_is_called():
    def loss(logits):
        total = 0
        for factor in (1.0, 10.0):
            total += jaxce.map_tokens(lambda x: factor * x.sum(), logits).sum()  # noqa: B023
        return total

    close(jax.grad(jax.jit(loss))(jnp.ones((2, 3))), 11)


@pytest.mark.parametrize("mode", ["explicit", "auto"])
def test_control_flow_and_numpy_constants(mode):
    steps = np.arange(WIDTH, dtype="float32")

    def function(logits):
        total = lax.fori_loop(0, 2, lambda _, total: jnp.sin(total + logits @ steps), 0.0)
        return lax.cond(logits[0] > 0, lambda: total, lambda: 1.0)

    logits = HIDDEN @ KERNEL / 10
    op = functools.partial(jaxce.map_tokens, function, chunk_size=3)

    def transform(f):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(f(x)).sum()))

    specs = (P("data", None, "model"),)
    found = run(mode, op, (logits,), specs, P("data"), NAMES, transform=transform)
    jax.tree.map(close, found, transform(jax.vmap(jax.vmap(function)))(logits))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(
    ("reduction", "trained", "products"), [("mean", (0, 1), 3), ("none", 0, 2)]
)
def test_products_traffic_and_memory(kind, reduction, trained, products):
    def loss(hidden, kernel, soft, labels):
        def function(logits, soft, label):
            row = {"label": label, "old": 0.0, "advantage": 1.0}
            return ppo(logits, None, row, None) + (soft * logits).sum(), logits.argmax()

        options = {"mask": labels >= 0, "reduction": reduction, "has_aux": True, "chunk_size": 32}
        logits = jaxce.LazyLogits(hidden, kernel, **NAMES)
        value, best = jaxce.map_tokens(function, logits, soft, labels, **options)
        return jnp.sin(value).sum(), best

    mesh = make_mesh(kind=kind)
    types = [((1024, 8), "f", P("data")), ((8, 8192), "f", P(None, "model"))]
    types += [((1024, 8192), "f", P("data", "model")), ((1024,), "i", P("data"))]
    operands = [
        jax.ShapeDtypeStruct(s, d, sharding=jax.NamedSharding(mesh, p)) for s, d, p in types
    ]
    with jax.set_mesh(mesh):
        lowered = jax.jit(jax.value_and_grad(loss, trained, has_aux=True)).lower(*operands)
    assert lowered.as_text().count("stablehlo.dot_general") == products
    compiled, chunk_bytes = lowered.compile(), 4 * 32 * 8192 // 4
    assert max(c.bytes for c in jaxce.spmd.collectives(compiled) if c.in_loop) < chunk_bytes / 100
    assert max(c.bytes for c in jaxce.spmd.collectives(compiled)) < chunk_bytes / 2
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * chunk_bytes  # Half of the logits.


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (lambda x: x, {}, ValueError, r"one floating scalar, got an array of shape \(12,\)"),
        (lambda x: x.argmax(), {}, TypeError, "one floating scalar, .* dtype int32"),
        (lambda x: (x[0], x[1]), {}, TypeError, "pass has_aux=True"),
        (lambda x: None, {}, TypeError, "one floating scalar, got a NoneType"),
        (lambda x: x[0], {"has_aux": True}, TypeError, r"must return \(value, aux\)"),
        (lambda x: (x[0], "a"), {"has_aux": True}, TypeError, "each leaf of aux"),
        (lambda x, y: x[y], {"arrays": np.arange(7)}, ValueError, r"arrays\[0\] must start with"),
        (lambda x, y: x[0], {"arrays": {"t": 0.5}}, ValueError, r"arrays\[0\]\['t'\] .* in shared"),
        (lambda x, key: x[0], {"arrays": jax.random.key(0)}, ValueError, "jax.random.split"),
        (lambda x: x[0], {"shared": 0.5}, TypeError, "shared must be a dict"),
        (np.ones(3), {}, TypeError, "function must come first"),
    ],
)
def test_bad_functions_and_arrays(function, arguments, error, message):
    arrays = [arguments["arrays"]] if "arrays" in arguments else []
    options = {name: x for name, x in arguments.items() if name != "arrays"}
    with pytest.raises(error, match=message):
        jaxce.map_tokens(function, HIDDEN @ KERNEL, *arrays, **options)


@pytest.mark.parametrize("implementation", ["xla", "reference"])
def test_a_traced_closure_is_refused(implementation):
    def loss(scale):
        return jaxce.map_tokens(lambda x: scale * x[0], KERNEL, implementation=implementation).sum()

    with pytest.raises(ValueError, match="Pass it as shared"):
        jax.grad(loss)(1.0)


def test_a_manual_class_axis_is_refused():
    op = functools.partial(jaxce.map_tokens, jnp.max)
    with pytest.raises(ValueError, match="needs whole rows"):
        run("manual", op, (KERNEL,), (P("data", "model"),), P("data"), NAMES)


def test_manual_tokens_and_a_mesh_that_only_the_arrays_give():
    mesh = make_mesh((2, 1))
    op = functools.partial(jaxce.map_tokens, jnp.max, reduction="mean", chunk_size=1)
    mapped = jax.shard_map(
        functools.partial(op, batch_axis_name="data"), mesh=mesh, in_specs=P("data"), out_specs=P()
    )
    close(jax.jit(mapped)(put(mesh, KERNEL, P("data"))), KERNEL.max(1).mean())
    close(op(put(make_mesh(), KERNEL, P("data", "model"))), KERNEL.max(1).mean())


@pytest.mark.parametrize(
    "index",
    [np.s_[:, :-1], 0, np.s_[..., 1:, :], np.s_[None, 1, ...], MASK, np.s_[:, [0, 2], :], ()],
)
def test_lazy_logits_can_be_indexed_on_their_token_axes(index):
    part, expected = jaxce.LazyLogits(HIDDEN, KERNEL)[index], (HIDDEN @ KERNEL)[index]
    assert (part.shape, part.ndim) == (expected.shape, expected.ndim)
    close(part.materialize(), expected)


@pytest.mark.parametrize(
    "index", [np.s_[..., :-1], (0, 0, 0), np.s_[..., None], (MASK, 0), (0, 0, 1, ...)]
)
def test_an_index_may_not_reach_the_classes(index):
    with pytest.raises(IndexError, match="only its token axes"):
        jaxce.LazyLogits(HIDDEN, KERNEL)[index]


def test_log_probs_takes_a_mask():
    ids = np.where(MASK, LABELS, 99)[..., None]
    found = jaxce.log_probs(jaxce.LazyLogits(JUNK[0], KERNEL), ids, mask=MASK)
    close(found, MASK[..., None] * np.take_along_axis(log_softmax(HIDDEN @ KERNEL), ids % 12, -1))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_grad_outside_a_shard_map_that_leaves_an_explicit_class_axis(reduction):
    op = ours(ppo, reduction=reduction, batch_axis_name="data")
    out = P("data") if reduction == "none" else P(), P("data")
    with jax.set_mesh(mesh := make_mesh()):
        mapped = jax.shard_map(op, in_specs=only("data", SPECS), out_specs=out, axis_names={"data"})
        found = jax.device_get(with_gradients(mapped)(*put(mesh, JUNK, SPECS)))
    jax.tree.map(close, found, with_gradients(dense(ppo, reduction))(*CLEAN))


def test_where_every_axis_is_manual_no_device_waits_for_another():
    def op(logits):
        return jaxce.map_tokens(jnp.max, logits, mask=logits[:, 0] > 0, chunk_size=1)

    mesh = make_mesh((2, 1))
    mapped = jax.jit(jax.shard_map(op, mesh=mesh, in_specs=P("data"), out_specs=P("data")))
    assert not jaxce.spmd.collectives(mapped.lower(put(mesh, KERNEL, P("data"))).compile())
