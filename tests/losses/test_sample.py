"""`sample`, against a sort in float64."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxce
from tests.meshes import MODES, make_mesh, put, run
from tests.tables import diagonal

KEY, NO_CLASS = jax.random.key(0), -(2**31)
NAMES = {"class_axis_name": "model", "batch_axis_name": "data"}
ROWS, LOGITS = P("data"), P("data", "model")


def distribution(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The probability with which each class is to be drawn."""
    row = np.asarray(row, np.float64)
    if temperature == 0:
        return np.eye(len(row))[row.argmax()]
    order = np.argsort(-row, kind="stable")
    p = np.exp((row[order] - row.max()) / temperature)
    likelier = np.searchsorted(-row[order], -row[order])
    p *= (likelier < top_k) | (top_k == 0)
    share = np.append(0, p.cumsum())[likelier] / p.sum()
    p *= ((share < top_p) | (top_p == 1) | (likelier == 0)) & (p >= min_p)
    return (p / p.sum())[np.argsort(order)]


# The temperature, top_k, top_p and min_p of each request: every combination of cuts, and the edges.
REQUESTS = [(0.9, k, p, m) for k in (0, 5) for p in (1, 0.83) for m in (0, 0.3)] + [
    (0, 0, 1, 0),
    (0, 3, 0.5, 0.1),
    (1e-40, 0, 1, 0),
    (1e-30, 0, 0.9, 0),
    (1e6, 3, 1, 0),
    (1, 1, 1, 0),
    (1, 10**6, 0, 0),
    (1, 0, 1, 1),
]
DRAWS, CLASSES, COLUMNS = 1500, 21, 24


def row_with_ties(dtype):
    """Of four shards, the second is masked, and the last is half padding."""
    row = np.random.default_rng(0).normal(size=COLUMNS) - 0.5
    row[[3, 13]], row[[1, 14, 19]], row[[4, 20]] = 1.25, 0.75, [0.0, -0.0]
    row[6:12], row[CLASSES:] = -np.inf, np.nan
    return row.astype(dtype)


def check_draws(log_probs, ids, p):
    assert (p[ids] > 0).all(), "a class that is cut was drawn"
    np.testing.assert_allclose(log_probs, np.log(p[ids]), atol=1e-5)
    deviation = np.sqrt(p * (1 - p) / len(ids))
    assert (np.abs(np.bincount(ids, minlength=len(p)) / len(ids) - p) <= 4.5 * deviation).all()


def check_every_request(mode, dtype, lazy, **how):
    row, settings = row_with_ties(dtype), np.repeat(REQUESTS, DRAWS, 0).T
    given = dict(zip(["temperature", "top_k", "top_p", "min_p"], np.float32(settings), strict=True))
    given["top_k"] = np.int32(given["top_k"])

    def op(ones, row, given, **names):
        logits = (
            jaxce.LazyLogits(ones, jnp.zeros_like(row[None]), row) if lazy else ones * row[None]
        )
        return jaxce.sample(KEY, logits, num_classes=CLASSES, **given, **how, **names)

    args = np.ones((settings.shape[1], 1), dtype), row, given
    specs = ROWS, P("model"), dict.fromkeys(given, ROWS)
    results = (x.reshape(-1, DRAWS) for x in run(mode, op, args, specs, (ROWS, ROWS), NAMES))
    for (temperature, *cuts), log_probs, ids in zip(REQUESTS, *results, strict=True):
        # A float32 below 1e-38 counts as 0.
        check_draws(log_probs, ids, distribution(row[:CLASSES], round(temperature, 38), *cuts))


@pytest.mark.parametrize(("mode", "lazy"), diagonal(MODES, [False, True]))
def test_each_request_of_a_batch_draws_from_its_own_distribution(mode, lazy):
    check_every_request(mode, np.float32 if lazy else jnp.bfloat16, lazy, chunk_size=5000)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_the_search_of_an_accelerator(dtype, accelerator_code):
    check_every_request("explicit", dtype, lazy=False)


def test_the_reference_in_float64(x64):
    check_every_request("no mesh", np.float64, lazy=False, implementation="reference")


def kept_classes(logits, **settings):
    """Those to which a log-probability has a derivative, and that derivative."""

    def total(x):
        log_probs, ids = jaxce.sample(KEY, x, **settings)
        return log_probs.sum(), (log_probs, ids)

    return jax.jit(jax.grad(total, has_aux=True))(logits)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 1000},
        {"top_p": 0.9},
        {"min_p": 0.001},
        {"temperature": 0.7, "top_k": 300, "top_p": 0.95, "min_p": 0.002},
    ],
    ids=str,
)
def test_the_kept_classes_and_the_gradient_over_many_blocks(settings):
    logits = 3 * np.random.default_rng(1).standard_normal((6, 50_021), "float32")
    gradient, (log_probs, ids) = kept_classes(logits, **settings)
    p = np.array([distribution(row, **settings) for row in logits])
    np.testing.assert_array_equal(gradient != 0, p > 0)
    np.testing.assert_allclose(log_probs, np.log(p[np.arange(6), ids]), atol=1e-5)
    want = (jax.nn.one_hot(ids, p.shape[1]) - p) / settings.get("temperature", 1)
    np.testing.assert_allclose(gradient, want, rtol=1e-4, atol=1e-7)


def test_frequencies_across_blocks_and_shards():
    row = np.full(2400, -np.inf, np.float32)
    row[[0, 255, 256, 599, 600, 1500, 2399]] = np.log([1, 2, 3, 4, 5, 6, 7])

    with jax.set_mesh(mesh := make_mesh()):
        ones, bias = put(mesh, (np.ones((4000, 1), np.float32), row), (ROWS, P("model")))
        logits = jaxce.LazyLogits(ones, jnp.zeros_like(bias)[None], bias)
        check_draws(*jax.device_get(jaxce.sample(KEY, logits)), distribution(row))


def test_top_p_keeps_the_class_that_crosses_it_and_not_one_that_starts_at_it():
    logits = np.float32([[0, 0, 0, 0, -200], [-np.inf, 0, -200, -np.inf, -np.inf]])
    np.testing.assert_allclose(jaxce.sample(KEY, logits, top_p=0.25)[0], np.log([0.25, 1]))
    halves = np.log(np.float32([[0.1, 0.4, 0.2, 0.3]]))
    assert (kept_classes(halves, top_p=0.5)[0] != 0).tolist() == [[False, True, False, True]]


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [(AxisType.Explicit, P(None, "model")), (AxisType.Auto, P("data", "model"))],
    ids=["explicit", "auto with FSDP"],
)
def test_one_key_draws_the_same_ids_and_gradients_on_every_mesh(kind, kernel):
    rng = np.random.default_rng(2)
    args = rng.standard_normal((4, 50, 8), "float32"), rng.standard_normal((8, 8192), "float32")

    def step(hidden, kernel, chunk_size=None, **names):
        def total(hidden, kernel):
            logits = jaxce.LazyLogits(hidden, kernel, num_classes=8000, soft_cap=20.0, **names)
            log_probs, ids = jaxce.sample(KEY, logits, top_p=0.9, chunk_size=chunk_size)
            return log_probs.sum(), ids

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))(hidden, kernel)

    (d_hidden, _), ids = step(*args)
    with jax.set_mesh(mesh := make_mesh(kind=kind)):
        names = NAMES | {"hidden_axis_name": kernel[0]}
        (split, _), split_ids = jax.device_get(step(*put(mesh, args, (ROWS, kernel)), 32, **names))
    same = np.asarray(ids) == split_ids
    assert same.mean() >= 0.99
    # Rounding may move the class at the edge of the nucleus, which holds about 1e-4 of it.
    np.testing.assert_allclose(split[same], np.asarray(d_hidden)[same], atol=1e-2)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_no_collective_carries_more_than_a_few_numbers_a_token(kind, accelerator_code):
    def op(logits, top_k, top_p, min_p):
        return jaxce.sample(KEY, logits, top_k=top_k, top_p=top_p, min_p=min_p, **NAMES)

    with jax.set_mesh(make_mesh(kind=kind)):
        logits = jax.ShapeDtypeStruct((16, 4096), "float32", sharding=LOGITS)
        compiled = jax.jit(op).lower(logits, 5, 0.9, 0.1).compile()
    found = jaxce.spmd.collectives(compiled)
    assert {c.kind for c in found} == {"all-reduce"}
    assert max(c.bytes for c in found) <= 16 * 4 * 8 and " sort(" not in compiled.as_text()


def test_only_the_cuts_that_are_asked_for_are_searched():
    def searches(**settings):
        op = jax.jit(lambda x: jaxce.sample(KEY, x, **settings))
        return op.lower(np.zeros((2, 8), np.float32)).as_text().count("stablehlo.while")

    none = searches()
    assert searches(top_k=0, top_p=1.0, min_p=0.1) == none
    assert (searches(top_k=3), searches(top_k=3, top_p=0.5)) == (none + 1, none + 2)


def test_changing_a_setting_compiles_nothing(caplog):
    def op(temperature, top_k, top_p):
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        return jaxce.sample(KEY, np.float32([0, 1, 30, 2]), **settings)[1]

    for call in op, jax.jit(op):
        call(0.5, 2, 0.5)
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            assert int(call(0.0, 3, 0.9)) == 2
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "philox2x32"])
def test_a_token_with_its_own_key_draws_alike_in_any_batch(impl):
    with jax.default_prng_impl(impl):
        keys, logits = jax.random.split(jax.random.PRNGKey(1), (2, 20)), np.zeros((2, 20, 1000))
        ids = jaxce.sample(keys, logits)[1]
        np.testing.assert_array_equal(jaxce.sample(keys[1, ::-1], logits[1])[1], ids[1, ::-1])
    assert len(np.unique(ids)) > 35


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map_only_devices_with_other_tokens_draw_differently(check_vma):
    def op(logits, **names):
        return jaxce.sample(KEY, logits, **names)[1][:, None]

    def ids(**names):
        mesh = make_mesh(kind=AxisType.Auto)
        specs = {"in_specs": ROWS, "out_specs": LOGITS, "check_vma": check_vma}
        mapped = jax.shard_map(functools.partial(op, **names), mesh=mesh, **specs)
        return np.asarray(jax.jit(mapped)(np.zeros((40, 1000), np.float32)))

    if not check_vma:
        with pytest.raises(ValueError, match=r"cannot see.*batch_axis_name"):
            ids()
    got = ids() if check_vma else ids(batch_axis_name="data")
    assert (got == got[:, :1]).all() and (got[:20] != got[20:]).mean() > 0.9


def test_devices_that_share_their_tokens_and_split_the_kernels_rows_draw_alike():
    def op(kernel, **names):
        return jaxce.sample(KEY, jaxce.LazyLogits(np.ones((20, 4), "f"), kernel, **names))[1]

    kernel = np.zeros((4, 1000), np.float32)
    ids = run("manual", op, (kernel,), (ROWS,), ROWS, {"hidden_axis_name": "data"})
    assert ids.tolist() == 2 * op(kernel).tolist()


def test_a_key_that_differs_along_the_class_axis_is_refused():
    def op(logits, **names):
        return jaxce.sample(jax.random.fold_in(KEY, jax.lax.axis_index("model")), logits, **names)

    with pytest.raises(ValueError, match="key varies over mesh axis 'model'"):
        run("manual", op, (np.zeros((2, 8), np.float32),), (LOGITS,), (ROWS, ROWS), NAMES)


BAD = [
    ("temperature", -1.0),
    ("temperature", np.inf),
    ("top_k", -1),
    ("top_p", 1.5),
    ("top_p", np.nan),
    ("min_p", -0.1),
]


@pytest.mark.parametrize(("name", "value"), BAD)
def test_a_setting_out_of_range_is_refused(name, value):
    logits, values = np.zeros((3, 4), np.float32), np.array([value, 1, value])

    def op(logits, values, mask=(True, True, False)):
        log_probs, ids = jaxce.sample(KEY, logits, mask=mask, **{name: values})
        return log_probs.sum(), (log_probs, ids)

    for given in value, values:
        with pytest.raises(ValueError, match=f"{name} must be"):
            op(logits, given)
    assert np.isfinite(op(logits, values, (False, True, False))[0])
    gradient, (log_probs, ids) = jax.jit(jax.grad(op, has_aux=True))(logits, values)
    assert (
        np.isnan(log_probs).tolist() == np.isnan(gradient).any(1).tolist() == [True, False, False]
    )
    assert (ids == NO_CLASS).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("key", "settings", "error", "message"),
    [
        (np.zeros((2, 4)), {}, TypeError, "key must come first"),
        (0, {}, TypeError, "key must come first"),
        (jax.random.split(KEY, 3), {}, ValueError, r"one for each token in shape \(2,\)"),
        (KEY, {"top_k": 2.0}, TypeError, "top_k must be an integer"),
        (KEY, {"top_p": [0.5] * 4}, ValueError, r"top_p must be a scalar or have shape \(2,\)"),
    ],
)
def test_bad_arguments(key, settings, error, message):
    with pytest.raises(error, match=message):
        jaxce.sample(key, np.zeros((2, 4)), **settings)


@pytest.mark.parametrize("settings", [{}, {"top_k": 2, "top_p": 0.9}, {"temperature": 0}], ids=str)
def test_ignored_tokens_and_rows_without_a_softmax(settings):
    logits = np.float32([[0, np.nan], [0, np.nan], [-np.inf] * 2, [0, np.inf], [-np.inf, 5]])
    mask = np.arange(5) > 0
    gradient, (log_probs, ids) = kept_classes(logits, mask=mask, **settings)
    np.testing.assert_array_equal(log_probs, [0, np.nan, np.nan, np.nan, 0])
    assert ids.tolist() == [NO_CLASS] * 4 + [1] and not gradient[::4].any()


def test_extras_are_of_the_distribution_before_any_cut():
    logits, extras = np.log(np.float32([[1, 4, 4]] * 2)), ("logsumexp", "prediction")
    found = jaxce.sample(KEY, logits, temperature=[2, 0], top_k=1, extras=extras)[1]
    np.testing.assert_allclose(found.logsumexp, np.log([5, 9]), rtol=1e-6)
    assert found.prediction.tolist() == [1, 1]


def test_the_temperature_has_a_gradient_and_the_cuts_have_none():
    def log_prob(temperature, top_p, min_p):
        settings = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
        return jaxce.sample(KEY, np.float32([0, 1, -9]), **settings)

    gradients, drawn = jax.grad(log_prob, (0, 1, 2), has_aux=True)(2.0, 0.9, 0.0)
    want = jax.grad(lambda t: jax.nn.log_softmax(jnp.arange(2.0) / t)[drawn])(2.0)
    np.testing.assert_allclose(gradients, [want, 0, 0], rtol=1e-5)


def test_a_refused_temperature_leaves_no_plausible_number():
    def entropy(temperature):
        return jaxce.sample(KEY, np.float32([0, 1]), temperature=temperature, extras="entropy")[
            1
        ].entropy

    assert np.isnan(jax.jit(jax.value_and_grad(entropy))(-2.0)).all()
    with pytest.raises(ValueError, match="temperature must be finite"):
        entropy(1e39)


def test_a_top_k_beyond_int32_does_not_wrap_around(x64):
    def log_prob(top_k):
        return jaxce.sample(KEY, np.float32([0, 1]), top_k=top_k)[0]

    huge = [log_prob(np.uint64(2**64 - 1)), jax.jit(log_prob)(2**32 + 1)]
    np.testing.assert_allclose(huge, log_prob(None), rtol=1e-6)
    with pytest.raises(ValueError, match="top_k must be at least 0"):
        log_prob(1 - 2**32)


def test_devices_that_differ_only_in_a_setting_draw_differently():
    def op(temperature):
        return jaxce.sample(KEY, jnp.zeros((20, 1000)), temperature=temperature)[1]

    ids = run("manual", op, (np.ones(40, np.float32),), (ROWS,), ROWS, {})
    assert (ids[:20] != ids[20:]).mean() > 0.9


def test_the_reference_serves_symbolic_sizes_and_strict_promotion():
    def op(logits):
        settings = {"temperature": 0.5, "top_k": 2, "top_p": 0.5, "min_p": 0.1}
        return jaxce.sample(KEY, logits, **settings, implementation="reference")[1]

    logits = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, v"), "float32")
    with jax.numpy_dtype_promotion("strict"):
        exported = jax.export.export(jax.jit(op))(logits)
    assert exported.call(np.float32([[0, 3, 1], [2, 0, 1]])).tolist() == [1, 0]
