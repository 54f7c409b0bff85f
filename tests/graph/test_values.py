"""Values and gradients on one device, against NumPy loops and cases worked by hand."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxce import graph
from jaxce._graph import fixed
from tests.graph import oracle
from tests.graph.oracle import assert_close, random_graph, with_gradients

FEATURES = [((3,), (1,)), ((), ()), ((2, 3), (2, 1)), ((3,), (2, 3)), ((2, 1), (3,))]
REDUCERS = ("sum", "mean", "min", "max")
both = pytest.mark.parametrize("implementation", ["xla", "reference"])


@pytest.mark.parametrize("seed", range(16))
def test_send_ue_recv_matches_a_loop(seed):
    rng = np.random.default_rng(seed)
    shapes = FEATURES[seed % len(FEATURES)]
    args = random_graph(rng, *shapes)
    cotangent = rng.normal(size=(7, *np.broadcast_shapes(*shapes))).astype(np.float32)
    options = {
        "message_op": list(oracle.OPS)[seed // 4],
        "reduce_op": REDUCERS[seed % 4],
        "ties": "all" if seed % 3 == 0 else "split",
    }
    want = oracle.send_ue_recv(*args, cotangent, **options)
    ways = [{"chunk_size": [None, 1, 5, 8][rng.integers(4)]}]
    if seed % 5 == 0:  # Once for each message op and each reducer.
        ways.append({"implementation": "reference"})
    for how in ways:
        op = oracle.sized(graph.send_ue_recv, **options, **how)
        assert_close(jax.jit(with_gradients(op))(*args, cotangent), want)


@pytest.mark.parametrize(("seed", "message_op"), list(enumerate(["dot", "div", "sub"])))
def test_send_uv_matches_a_loop(seed, message_op):
    rng = np.random.default_rng(seed)
    x, _, senders, receivers = random_graph(rng, (2, 3), ())
    y = rng.uniform(1, 2, size=(5, 3)).astype(np.float32)
    cotangent = rng.normal(size=(24, 2, 1 if message_op == "dot" else 3)).astype(np.float32)
    cotangent[receivers < 0] = np.nan
    want = oracle.send_uv(x, y, senders, receivers, cotangent, message_op)
    for how in {"chunk_size": 5}, {"implementation": "reference"}:
        op = functools.partial(graph.send_uv, message_op=message_op, **how)
        assert_close(jax.jit(with_gradients(op))(x, y, senders, receivers, cotangent), want)


@pytest.mark.parametrize("how", [{"chunk_size": 5}, {"implementation": "reference"}])
def test_edge_softmax_matches_a_loop(how):
    rng = np.random.default_rng(0)
    _, scores, _, receivers = random_graph(rng, (), (2,))
    cotangent = rng.normal(size=scores.shape).astype(np.float32)
    op = with_gradients(functools.partial(graph.edge_softmax, out_size=7, **how), 1)
    want = oracle.edge_softmax(scores, receivers, cotangent, 7)
    assert_close(jax.jit(op)(scores + 1000, receivers, cotangent), want)


@both
def test_a_score_of_minus_infinity_masks_its_edge(implementation):
    op = functools.partial(graph.edge_softmax, out_size=2, implementation=implementation)
    scores, cotangent = np.float32([[-np.inf, 0, 0, -np.inf], [np.inf, 1, 3, np.nan]])
    out, gradient = jax.jit(with_gradients(op, 1))(scores, np.array([0, 0, 0, 1]), cotangent)
    assert out.tolist() == [0, 0.5, 0.5, 0]
    assert gradient.tolist() == [0, -0.5, 0.5, 0]
    assert op(np.float32([np.nan, -np.inf, np.inf, -np.inf]), [0, 0, 1, 1])[1::2].tolist() == [0, 0]


@both
def test_an_offset_in_a_bfloat16_tangent_cancels_before_it_is_rounded(implementation):
    scores, move = np.float32([[0, 0.5, 1, -1], [100, 100.5, 101, 99.5]])
    weights = np.exp(scores) / np.exp(scores).sum()

    def op(x):
        return graph.edge_softmax(x, [0] * 4, out_size=1, implementation=implementation)

    @jax.jit
    def both_modes(x, move):  # The Jacobian is symmetric.
        return jnp.stack([jax.jvp(op, (x,), (move,))[1], *jax.vjp(op, x)[1](move)])

    found = np.float32(both_modes(*jnp.bfloat16([scores, move])))
    # The result is rounded to bfloat16 once.
    np.testing.assert_allclose(found, [weights * (move - weights @ move)] * 2, rtol=2**-7)


@pytest.mark.parametrize(("message_op", "dtype"), [("div", "float32"), ("add", "bfloat16")])
@pytest.mark.parametrize("chunk_size", [None, 64])
def test_the_backward_pass_finds_every_winner_among_inexact_messages(message_op, dtype, chunk_size):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(50, 16)), rng.uniform(1, 2, size=(500, 1))
    senders, receivers = rng.integers(50, size=500), np.arange(500) % 50

    def total(shift, x, y):
        x = ((x * 1.1 + shift) * 0.7).astype(dtype)
        options = {"message_op": message_op, "reduce_op": "max", "chunk_size": chunk_size}
        return graph.send_ue_recv(x, y * 1.3, senders, receivers, **options).sum()

    # Each feature has 50 winners, and each winner's slope is in a known range.
    winners = jax.jit(jax.grad(total))(np.zeros((1, 16)), x, y)[0] / 0.7
    if message_op == "add":
        np.testing.assert_allclose(winners, 50, rtol=1e-2)  # The gradient is rounded to bfloat16.
    else:
        messages = (x[senders] / y).reshape(10, 50, 16)
        slopes = (1 / (1.3 * y)).reshape(10, 50, 1)
        want = (slopes * (messages == messages.max(0))).sum((0, 1))
        np.testing.assert_allclose(winners, want, rtol=1e-5)


@pytest.mark.parametrize(("ties", "chunk_size"), [("split", 3), ("all", 29)])
def test_winners_keep_their_gradient_when_each_pass_rounds_differently(
    ties, chunk_size, monkeypatch
):
    traces = itertools.count()
    monkeypatch.setitem(
        fixed._MESSAGE_OPS, "div", lambda x, y: x / y * (1 + next(traces) * 2.0**-23)
    )
    rng = np.random.default_rng(0)
    # No other test has these shapes, so none shares the traces that are cached here.
    args = (*random_graph(rng, (11,), (1,), edges=29), np.float32(rng.normal(size=(7, 11))))
    options = {"message_op": "div", "reduce_op": "min", "ties": ties}
    op = oracle.sized(graph.send_ue_recv, **options, chunk_size=chunk_size)
    assert_close(jax.jit(with_gradients(op))(*args), oracle.send_ue_recv(*args, **options))
    assert next(traces) > 2


def test_pooling_four_million_rows_does_not_drift():
    """With one running float32 sum, the mean and the gradient both come out 4% short."""
    rows, ids = np.full(4_000_000, 0.1, np.float32), np.zeros(4_000_000, np.int32)
    mean = graph.segment_reduce(rows, ids, out_size=1, reduce_op="mean")
    spread = with_gradients(functools.partial(graph.send_u_recv, out_size=1), 1)
    total, gradient = jax.jit(spread)(rows[:1], ids, ids, rows[:1])
    # Each running sum still takes 4,096 equal terms, whose errors all have one sign.
    np.testing.assert_allclose([mean * 4e6, total, gradient], 4e5, rtol=1e-4)


def test_pooling_keeps_each_row_in_its_segment():
    rng = np.random.default_rng(0)
    rows, ids = rng.integers(-9, 9, (20_000, 2)).astype(np.float32), rng.integers(-1, 4, 20_000)
    got = graph.segment_reduce(rows, ids, out_size=3, chunk_size=999)
    np.testing.assert_array_equal(got, [rows[ids == i].sum(0) for i in range(3)])


@pytest.mark.parametrize("how", [{}, {"chunk_size": 7}, {"implementation": "reference"}])
def test_long_bfloat16_sums_do_not_stall(how):
    one, zeros = jnp.ones(1, jnp.bfloat16), np.zeros(1000, np.int32)
    op = with_gradients(functools.partial(graph.send_u_recv, **how), 1)
    for array in jax.jit(op)(one, zeros, zeros, one):
        assert array.dtype == jnp.bfloat16
        assert array.tolist() == [1000]


@both
@pytest.mark.parametrize(
    ("y", "receivers", "out", "gradient"),
    [
        ([-2, -5, 9], [0, 0, -1], [-2, 0], [1, 0, 0]),
        ([-np.inf, -np.inf, 1], [0, 0, 1], [-np.inf, 1], [0.5, 0.5, 1]),
        ([1, np.nan, 2], [0, 0, 1], [np.nan, 2], [0, 1, 1]),
    ],
    ids=["isolated node", "all -inf", "NaN"],
)
def test_max(y, receivers, out, gradient, implementation):
    got = _max_with_gradient(np.float32(y), np.int32(receivers), implementation)
    np.testing.assert_array_equal(got[0], out)
    np.testing.assert_array_equal(got[1], gradient)


@functools.partial(jax.jit, static_argnums=2)
def _max_with_gradient(y, receivers, implementation):
    options = {"out_size": 2, "reduce_op": "MAX", "implementation": implementation}
    return with_gradients(functools.partial(graph.segment_reduce, **options), 1)(
        y, receivers, jnp.ones(2)
    )


@both
def test_receivers_out_of_range_do_not_wrap(implementation):
    op = functools.partial(graph.segment_reduce, [1.0, 2, 4], implementation=implementation)
    assert op([0, -1, 5], out_size=2).tolist() == [1, 0]
    assert op([0, 2**32, 1 - 2**32], out_size=2).tolist() == [1, 0]
    assert op(np.uint32([0, 2**32 - 1, 2]), out_size=2).tolist() == [1, 0]
    assert np.flatnonzero(op(np.uint8([0, 255, 44]), out_size=300)).tolist() == [0, 44, 255]
    assert np.flatnonzero(op(np.int8([0, -1, 127]), out_size=300)).tolist() == [0, 127]


@both
@pytest.mark.parametrize(
    ("nodes", "features", "edges", "out_size", "reduce_op"),
    [(2, 4, 0, 3, "max"), (0, 4, 2, 3, "mean"), (2, 0, 2, 3, "min"), (2, 4, 2, 0, "max")],
)
def test_empty_inputs_give_zeros(nodes, features, edges, out_size, reduce_op, implementation):
    x, y, index = np.ones((nodes, features)), np.ones((edges, 1)), np.full(edges, -1)
    options = {"out_size": out_size, "reduce_op": reduce_op, "implementation": implementation}
    op = with_gradients(functools.partial(graph.send_ue_recv, **options))
    cotangent = np.ones((out_size, features))
    assert_close(jax.jit(op)(x, y, index, index, cotangent), (0 * cotangent, 0 * x, 0 * y), 0)


def test_empty_lists_are_edges():
    assert graph.send_u_recv([[1.0]], [], [], out_size=2).tolist() == [[0], [0]]
    assert graph.send_uv([[1.0]], [[1.0]], [], []).shape == (0, 1)
    assert graph.edge_softmax([], [], out_size=2).shape == (0,)


@both
@pytest.mark.parametrize("reduce_op", ["sum", "min"])
def test_a_traced_bad_sender_sends_nan(reduce_op, implementation):
    op = functools.partial(graph.send_u_recv, reduce_op=reduce_op, implementation=implementation)
    out = jax.jit(op)(np.float32([1, 2, 3]), np.int32([0, -1, 3, 1]), np.int32([0, 0, 1, 2]))
    np.testing.assert_array_equal(out, [np.nan, np.nan, 2])


@pytest.mark.parametrize(
    ("dtypes", "message_op", "reduce_op", "want"),
    [
        (("int32", "int8"), "add", "max", np.int32([2**24 + 3, 0])),
        (("int32", "int32"), "sub", "min", np.int32([1, 0])),
        (("int32", "int32"), "div", "min", np.float32([1.5, 0])),
        (("bool", "uint8"), "add", "mean", np.float32([3, 0])),
        (("bool", "bool"), "mul", "sum", np.int32([2, 0])),
        (("bool", "float16"), "mul", "sum", np.float16([4, 0])),
    ],
)
def test_dtypes(dtypes, message_op, reduce_op, want):
    x, y = np.array([3, 2**24 + 1]).astype(dtypes[0]), np.array([2, 2], dtypes[1])
    out = graph.send_ue_recv(x, y, [0, 1], [0, 0], message_op=message_op, reduce_op=reduce_op)
    np.testing.assert_array_equal(out, want, strict=True)


def test_integer_features_pass_a_gradient_to_floating_ones():
    def total(y):
        return graph.send_ue_recv([3, 5], y, [0, 1], [0, 0], message_op="mul", reduce_op="max")[0]

    assert jax.jit(jax.grad(total))(jnp.ones(2)).tolist() == [0, 5]
