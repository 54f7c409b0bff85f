"""Random numbers in a message function. Each edge has its own receiver, which shows its draw."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax, random

from jaxce import graph
from tests.meshes import run

EDGES, WIDTH = 16, 4
ENDS, ONES = np.arange(EDGES, dtype=np.int32), np.ones((EDGES, WIDTH), np.float32)
KEY = random.key(0)
REFUSAL = r"from one key.*jax\.random\.split\(key, len\(senders\)\)"


def each_edge(function, edges=ONES, ends=ENDS, attention=False, **how):
    how = {"edges": edges, "out_size": EDGES} | how
    if attention:
        return graph.edge_attention(lambda e, s, r: (e[:, 0], function(e)), ends, ends, **how)
    return graph.message_passing(lambda e, s, r: function(e), ends, ends, **how)


def noise(x, key=KEY):
    return x * random.normal(key, x.shape)


def normal_for_each(keys):
    return jax.vmap(lambda key: random.normal(key, (WIDTH,)))(keys)


def key_in_the_carry(x):
    def step(key, row):
        key, own = random.split(key)
        return key, noise(row, own)

    return lax.scan(step, KEY, x)[1]


def with_custom_rule(function):
    custom = jax.custom_jvp(function)
    custom.defjvps(None)
    return custom


REPEATING = {
    "plain": noise,
    "raw key": lambda x: noise(x, random.PRNGKey(0)),
    "rbg": lambda x: noise(x, random.key(0, impl="rbg")),
    "flat": lambda x: random.uniform(KEY, (x.size,)).reshape(x.shape),
    "transposed": lambda x: noise(x.T).T,
    "size written in": lambda x: x * random.normal(KEY, (4, WIDTH)),
    "split": lambda x: normal_for_each(random.split(KEY, len(x))),
    "positions": lambda x: normal_for_each(
        jax.vmap(random.fold_in, (None, 0))(KEY, jnp.arange(len(x)))
    ),
    "first row's key": lambda x: noise(x, random.fold_in(KEY, x[0, 0].astype(int))),
    "gamma": lambda x: random.gamma(KEY, x),
    "poisson": lambda x: random.poisson(KEY, x),
    "checkpoint": lambda x: jax.checkpoint(noise)(x, KEY),
    "custom rule": lambda x: with_custom_rule(lambda x: noise(x))(x),
    "cond": lambda x: lax.cond(x[0, 0] > 0, noise, lambda x, _: x, x, KEY),
    "layers": lambda x: lax.scan(lambda x, k: (noise(x, k), None), x, random.split(KEY))[0],
    "loop over rows": key_in_the_carry,
}


@pytest.mark.parametrize("name", REPEATING)
def test_a_draw_that_would_repeat_in_each_chunk_is_refused(name):
    with pytest.raises(ValueError, match=REFUSAL):
        jax.eval_shape(lambda: each_edge(REPEATING[name], chunk_size=4))


def test_attention_and_the_default_chunk_are_checked_too():
    with pytest.raises(ValueError, match=REFUSAL):
        each_edge(noise, attention=True, chunk_size=1)
    edges, ends = (
        jax.ShapeDtypeStruct((2**27, 1), "float32"),
        jax.ShapeDtypeStruct((2**27,), "int32"),
    )
    with pytest.raises(ValueError, match=REFUSAL):
        jax.eval_shape(functools.partial(each_edge, noise), edges, ends)


@pytest.mark.parametrize("count", [EDGES, 1500])
def test_one_chunk_draws_what_plain_jax_draws(count):
    ones = np.ones((count, WIDTH), np.float32)
    got = each_edge(noise, ones, np.arange(count), out_size=count)
    np.testing.assert_allclose(got, noise(ones), rtol=1e-6)


def test_one_chunk_on_this_platform_is_one_chunk_on_all(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    ones = np.ones((20_000, 1), np.float32)  # Two chunks on a CPU.
    got = each_edge(noise, ones, np.arange(len(ones)), out_size=len(ones))
    np.testing.assert_allclose(got, noise(ones), rtol=1e-6)


def test_noise_on_a_weight_as_wide_as_the_chunk_stays_shared():
    def layer(x):
        return x @ noise(jnp.ones((WIDTH, WIDTH))) + lax.map(noise, x)

    np.testing.assert_allclose(each_edge(layer, chunk_size=WIDTH), layer(ONES), atol=1e-6)


def test_a_function_that_asserts_its_chunk_size_may_share_noise():
    def layer(x):
        assert len(x) == 8
        return x * noise(ONES[:1])

    np.testing.assert_allclose(each_edge(layer, chunk_size=8), ONES * noise(ONES[:1]), rtol=1e-6)


def on_devices(mode, function, edges, ends=ENDS, **how):
    op = functools.partial(each_edge, function, **how)
    names = {"edge_axis_name": "data"}
    return run(mode, op, (edges, ends), (P("data"), P("data")), P(), names, shape=(2, 1))


@pytest.mark.parametrize("mode", ["explicit", "auto", "manual", "nested"])
def test_a_draw_that_would_repeat_on_each_device_is_refused(mode):
    with pytest.raises(ValueError, match="on each device"):
        on_devices(mode, noise, ONES)


def test_a_key_for_each_device_serves_its_one_chunk():
    def own(x):
        return noise(x, random.fold_in(KEY, lax.axis_index("data")))

    want = np.concatenate([noise(ONES[:8], random.fold_in(KEY, i)) for i in range(2)])
    np.testing.assert_allclose(on_devices("manual", own, ONES), want, rtol=1e-6)
    with pytest.raises(ValueError, match="in each chunk"):
        on_devices("manual", own, ONES, chunk_size=4)


@pytest.mark.parametrize(
    ("mode", "ids", "to_key"),
    [
        ("no mesh", random.split(KEY, EDGES), lambda key: key),
        ("explicit", random.split(random.PRNGKey(0), EDGES), lambda key: key),
        ("manual", ENDS, functools.partial(random.fold_in, KEY)),
    ],
    ids=["keys", "raw keys", "ids"],
)
def test_a_chunk_may_draw_from_its_first_key(mode, ids, to_key):
    """Most chunks start with padding, and the last one overlaps the one before it."""
    ends = np.where(np.isin(ENDS, [0, 3, 8, 11]), -1, ENDS)
    got = on_devices(mode, lambda e: noise(e[0], to_key(e[1][0])), (ONES, ids), ends, chunk_size=3)[
        ends >= 0
    ]
    assert len(np.unique(got)) == got.size


@pytest.mark.parametrize("reduce_op", ["sum", "max"])
def test_the_backward_pass_repeats_a_draw_from_the_first_key(reduce_op):
    def total(x):
        edges, how = (x, random.split(KEY, EDGES)), {"chunk_size": 6, "reduce_op": reduce_op}
        out = each_edge(lambda e: noise(e[0], e[1][0]), edges, **how)
        return out.sum(), out

    gradient, out = jax.jit(jax.grad(total, has_aux=True))(ONES)
    want = [noise(ONES[:6], key) for key in random.split(KEY, EDGES)[::6]]
    np.testing.assert_allclose(out, np.concatenate([*want[:2], want[2][2:]]), rtol=1e-6)
    np.testing.assert_allclose(gradient, out, rtol=1e-6)


def test_a_key_that_is_not_an_edges_own_is_refused():
    def passed_along(e, sender, _):
        return noise(*jax.jit(lambda x, ids, key: (x * ids[:, None], key))(ONES[:1], e, KEY))

    rows = {"edges": ENDS, "sender_nodes": random.split(KEY, EDGES)}
    for message in (passed_along, lambda e, keys, _: random.normal(keys[0], e.shape)):
        with pytest.raises(ValueError, match=REFUSAL):
            graph.message_passing(message, ENDS, ENDS, **rows, out_size=EDGES, chunk_size=4)


@pytest.mark.parametrize(
    ("mode", "impl"), [("no mesh", "rbg"), ("explicit", "unsafe_rbg"), ("manual", "unsafe_rbg")]
)
def test_rbg_keys_give_each_edge_its_own_draw(mode, impl):
    """Every chunk starts with padding, and the first device holds little else."""
    ends = np.where((ENDS % 4 > 0) & (ENDS > 6), ENDS, -1)
    words = random.key_data(random.split(random.key(0, impl=impl), EDGES))

    def draw(words):
        def one(key):
            return random.uniform(random.fold_in(random.split(key)[1], 1), (WIDTH,))

        return jax.checkpoint(jax.vmap(one))(random.wrap_key_data(words, impl=impl))

    got = on_devices(mode, draw, words, ends, chunk_size=4)[ends >= 0]
    assert len(np.unique(got)) == got.size


def test_the_backward_pass_repeats_the_rbg_draws_whatever_the_chunk():
    def total(x, chunk_size):
        keys = random.split(random.key(0, impl="rbg"), EDGES)
        out = each_edge(lambda e: e[0] * normal_for_each(e[1]), (x, keys), chunk_size=chunk_size)
        return out.sum(), out

    gradient, out = jax.jit(jax.grad(total, has_aux=True), static_argnums=1)(ONES, 5)
    np.testing.assert_allclose(gradient, out, rtol=1e-6)
    np.testing.assert_allclose(total(ONES, 4)[1], out, rtol=1e-6)


def test_an_rbg_draw_that_a_custom_rule_would_make_again_is_refused():
    draw = with_custom_rule(normal_for_each)
    with pytest.raises(ValueError, match="only its first key"):
        each_edge(draw, random.split(random.key(0, impl="rbg"), EDGES), chunk_size=4)
