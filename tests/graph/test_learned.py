"""`message_passing` and `edge_attention`, against plain `jax.ops` on the real edges alone."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from jaxce import graph, spmd
from tests.graph.oracle import assert_close
from tests.meshes import make_mesh, put, run

NODES, EDGES = 5, 16
both = pytest.mark.parametrize("implementation", ["xla", "reference"])

_rng = np.random.default_rng(0)
# The last node receives nothing. The first of four devices holds only padding.
SENDERS = np.int32([9, -1, 0, 0, 1, 2, 3, 4, 0, 2, 2, 4, 0, 1, 77, 1])
RECEIVERS = np.int32([-1, 5, -1, 99, 0, 0, 0, 1, 1, 1, 3, 3, 2, 2, -5, 3])
REAL = (RECEIVERS >= 0) & (RECEIVERS < NODES)
W, X, E = (_rng.normal(size=shape) for shape in [(2, 4), (NODES, 2), (EDGES, 2)])
E[~REAL] = np.nan


def network(w, edge, sender, receiver):
    """It has no derivative where both ends are equal, as they would be on padding of zeros."""
    distance = jnp.linalg.norm(w[:1, :2] * (receiver - sender), axis=1, keepdims=True)
    return jnp.tanh(jnp.einsum("ef,fg->eg", edge * sender, w)) * distance


def scored(hidden):
    return hidden[:, :2, None], hidden.reshape(-1, 2, 2)


def ours(kind, w, x, e, senders, receivers, **how):
    def message(*rows):
        hidden = network(w, *rows)
        return scored(hidden) if kind == "attention" else (hidden, {"new": 2 * hidden})

    how |= {"edges": e, "sender_nodes": x, "receiver_nodes": x}
    if kind == "attention":
        return graph.edge_attention(message, senders, receivers, **how), jnp.zeros_like(e)
    out, new = graph.message_passing(
        message, senders, receivers, reduce_op=kind, with_edges=True, **how
    )
    return out, new["new"]


def plain(kind, w, x, e):
    senders, receivers = SENDERS[REAL], RECEIVERS[REAL]
    hidden = network(w, e[REAL], x[senders], x[receivers])
    total = functools.partial(jax.ops.segment_sum, segment_ids=receivers, num_segments=NODES)
    if kind == "attention":
        scores, values = scored(hidden)
        weights = jnp.exp(scores) / total(jnp.exp(scores))[receivers]
        return total(weights * values), jnp.zeros_like(e)
    degree = np.bincount(receivers, minlength=NODES)[:, None]
    out = getattr(jax.ops, f"segment_{kind.replace('mean', 'sum')}")(hidden, receivers, NODES)
    out = jnp.where(degree > 0, out, 0) / (np.maximum(degree, 1) if kind == "mean" else 1)
    return out, jnp.zeros((EDGES, 4)).at[REAL].set(2 * hidden)


def derivatives(op, order=2):
    """The results, the gradients of a function of them, and those of the gradients' norm."""

    def run(w, x, e, *index):
        def first(floats):
            results = op(*floats, *index)
            return sum(jnp.sin(r).sum() for r in results), results

        def second(floats):
            gradients, results = jax.grad(first, has_aux=True)(floats)
            return sum((g**2).sum() for g in gradients), (gradients, results)

        return jax.grad(second if order == 2 else first, has_aux=True)((w, x, e))

    return run


@functools.cache
def expected(kind, order):
    if order == 1:
        return expected(kind, 2)[1]
    return jax.device_get(jax.jit(derivatives(functools.partial(plain, kind)))(W, X, E))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("mode", "kind", "order", "how"),
    [
        ("no mesh", "max", 2, {"chunk_size": 5}),
        ("no mesh", "attention", 1, {}),
        ("no mesh", "mean", 2, {"implementation": "reference"}),
        ("explicit", "attention", 1, {"implementation": "reference"}),
        ("explicit", "mean", 2, {"chunk_size": 3}),
        ("explicit", "max", 1, {"chunk_size": 3}),
        ("auto", "attention", 2, {"chunk_size": 3}),
        ("manual", "mean", 2, {"chunk_size": 3}),
        ("manual", "attention", 1, {"chunk_size": 3}),
        ("nested", "max", 2, {"chunk_size": 3}),
    ],
    ids=str,
)
def test_values_and_derivatives_match_jax_ops(mode, kind, order, how):
    axes = ("data", "model")
    split = P("data" if mode == "nested" else axes)
    compiled = []

    def transform(op):
        def call(*args):
            compiled.append(jax.jit(derivatives(op, order)).lower(*args).compile())
            return compiled[0](*args)

        return call

    got = run(
        mode,
        functools.partial(ours, kind, **how),
        (W, X, E, SENDERS, RECEIVERS),
        (P(), P(), split, split, split),
        (P(), split),
        {"edge_axis_name": axes},
        transform=transform,
        shape=(2, 2),
    )
    assert_close(got, expected(kind, order), 1e-10)
    if "chunk_size" in how:
        found = {(c.kind, c.in_loop) for c in spmd.collectives(compiled[0])}
        assert found <= {("all-reduce", False)}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("spec", "on_mesh"),
    [(P("data"), "everything"), (P(None, "model"), "the operands"), (P(None, "model"), "itself")],
    ids=str,
)
def test_a_parameter_may_be_split_with_or_without_an_ambient_mesh(spec, on_mesh):
    mesh = make_mesh((2, 2))
    args = put(mesh, (W, X, E), (spec, P(), P("data")))
    args = (args[0], X, E) if on_mesh == "itself" else args

    def total(w, x, e):
        how = {"edges": e, "sender_nodes": x, "out_size": NODES, "chunk_size": 3}
        messages = graph.message_passing(
            lambda e, s, r: jax.nn.relu((e * s) @ w), SENDERS, RECEIVERS, **how
        )
        return messages.sum()

    with jax.set_mesh(mesh if on_mesh == "everything" else None):
        got = jax.jit(jax.grad(total))(*args)
    rows = E[REAL] * X[SENDERS[REAL]]
    assert_close(got, rows.T @ (rows @ W > 0), 1e-10)


@pytest.mark.usefixtures("x64")
def test_a_function_with_its_own_checkpoint_inside_shard_map():
    """The function itself then sums the weight's gradient, also over a device of padding."""

    def op(w, x, e, *index, **names):
        message = jax.checkpoint(functools.partial(network, w))
        how = {"edges": e, "sender_nodes": x, "receiver_nodes": x, "reduce_op": "mean"}
        return graph.message_passing(message, *index, **how, **names)

    split = P(("data", "model"))
    got = run(
        "manual",
        op,
        (W, X, E, SENDERS, RECEIVERS),
        (P(), P(), split, split, split),
        P(),
        {"edge_axis_name": ("data", "model")},
        transform=lambda f: jax.jit(jax.grad(lambda *a: f(*a).sum())),
        shape=(2, 2),
    )
    assert_close(got, jax.jit(jax.grad(lambda w: plain("mean", w, X, E)[0].sum()))(W), 1e-10)


@both
def test_the_norm_of_a_padded_edge_reaches_no_gradient(implementation):
    """The second graph of the batch is all padding."""

    def total(w, positions, receivers):
        nodes = {"sender_nodes": positions, "receiver_nodes": positions}
        return graph.message_passing(
            lambda _, s, r: w * jnp.linalg.norm(r - s, axis=1),
            [0, 0],
            receivers,
            **nodes,
            implementation=implementation,
        ).sum()

    each = jax.vmap(jax.value_and_grad(total, (0, 1)), (None, None, 0))
    got = jax.jit(each)(1.0, np.float32([[0, 0], [3, 4]]), np.int32([[1, -1], [-1, -1]]))
    forces = [[[-0.6, -0.8], [0.6, 0.8]], np.zeros((2, 2))]
    assert_close(got, [np.array([5, 0]), np.array([5, 0]), np.array(forces)])


def test_the_function_sees_only_rows_of_real_edges():
    seen = []

    def message(e, s, r):
        jax.debug.callback(lambda rows: seen.extend(rows.tolist()), e)
        return e

    edges = np.float32([np.nan, 1, 2, 0, 3])
    out = graph.message_passing(
        message, [0] * 5, [-1, 0, 0, 7, 0], edges=edges, out_size=1, chunk_size=2
    )
    jax.effects_barrier()
    assert out.tolist() == [6]
    assert set(seen) == {1, 2, 3}


@pytest.mark.parametrize(("ties", "want"), [("split", [0.5, 0, 0.5, 1]), ("all", [1, 0, 1, 1])])
def test_winners_keep_their_gradient_when_the_function_never_rounds_alike(ties, want):
    calls = itertools.count(1)

    @jax.custom_jvp
    def noisy(x):
        scale = jax.pure_callback(lambda _: np.float32(1 + next(calls) * 2.0**-22), x[0], x)
        return x * scale

    noisy.defjvp(lambda primals, tangents: (noisy(*primals), *tangents))

    def total(e):
        how = {"edges": e, "out_size": 2, "reduce_op": "max", "ties": ties}
        return graph.message_passing(
            lambda e, s, r: noisy(e) ** 2 / 6, [0] * 4, [0, 0, 0, 1], **how
        ).sum()

    assert_close(jax.jit(jax.grad(total))(np.float32([3, 1, 3, 3])), np.array(want))
    assert next(calls) > 2


@both
def test_integers_and_keys_pass_through_and_may_be_closed_over(implementation):
    keys, types = jax.random.split(jax.random.key(0), 3), np.int32([1, 0, 1])
    draw = jax.vmap(jax.random.uniform)

    def total(table, offset, key):
        def message(edge, s, r):
            scale = draw(edge["key"]) + jax.random.uniform(key)
            x = table[edge["type"] - offset] * scale
            return {"x": x, "count": edge["type"] > 1}, edge["key"]

        edges = {"key": keys, "type": types + offset}
        how = {"out_size": 2, "chunk_size": 2, "implementation": implementation}
        out, new = graph.message_passing(
            message, [0, 0, 0], [1, 1, 0], edges=edges, with_edges=True, **how
        )
        return out["x"].sum(), (out["count"], new)

    gradient, (count, new) = jax.jit(jax.grad(total, has_aux=True))(jnp.ones(2), 1, keys[0])
    assert_close(gradient, np.bincount(types, draw(keys) + draw(keys)[0]))
    np.testing.assert_array_equal(count, np.int32([1, 1]), strict=True)
    assert (new == keys).all()


@both
def test_a_score_of_minus_infinity_masks_its_edge(implementation):
    def total(edges):
        how = {"edges": edges, "out_size": 2, "implementation": implementation}
        out = graph.edge_attention(lambda e, s, r: e, [0] * 4, [0, 0, 0, 1], **how)
        return out.sum(), out

    edges = np.float32([1e4, 1e4, -np.inf, -np.inf]), np.float32([[1], [3], [np.nan], [np.inf]])
    gradients, out = jax.jit(jax.grad(total, has_aux=True))(edges)
    assert out.tolist() == [[2], [0]]
    assert [g.ravel().tolist() for g in gradients] == [[-0.5, 0.5, 0, 0], [0.5, 0.5, 0, 0]]


def test_long_bfloat16_sums_do_not_stall():
    one, zeros = jnp.ones(1, jnp.bfloat16), np.zeros(1000, np.int32)

    def total(w, x):
        how = {"sender_nodes": x, "out_size": 1, "chunk_size": 1}
        return graph.message_passing(lambda e, s, r: w * s, zeros, zeros, **how)[0]

    with jax.numpy_dtype_promotion("strict"):
        results = jax.tree.leaves(jax.jit(jax.value_and_grad(total, (0, 1)))(one, one))
    assert [(x.dtype, x.item()) for x in results] == [(jnp.bfloat16, 1000)] * 3


@both
def test_no_edges_and_a_traced_bad_sender(implementation):
    how = {"sender_nodes": np.ones((2, 3)), "out_size": 2, "implementation": implementation}
    op = functools.partial(graph.message_passing, **how)
    out, new = op(lambda e, s, r: (s.reshape(len(s), -1), s), [], [], with_edges=True)
    assert (out.tolist(), new.shape) == ([[0] * 3] * 2, (0, 3))
    # A comparison drops the NaN that a bad sender reads, as a lookup by integer types would.
    message, index = (lambda e, s, r: jnp.float32(s[:, 0] > 0)), np.int32([[0, 2], [0, 1]])
    np.testing.assert_array_equal(jax.jit(op, static_argnums=0)(message, *index), [1, np.nan])


def loss(kind, floats, **how):
    return sum(r.sum() for r in ours(kind, *floats, SENDERS, RECEIVERS, **how))


FLOATS = tuple(np.float32(x) for x in (W, X, E))


@pytest.mark.usefixtures("x64")
def test_under_scan_and_checkpoint():
    step = derivatives(jax.checkpoint(functools.partial(ours, "mean", chunk_size=5)), order=1)
    batch = [np.stack([x, x]) for x in (W, X, E, SENDERS, RECEIVERS)]
    got = jax.jit(lambda batch: jax.lax.map(lambda args: step(*args), batch))(batch)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[1], got), expected("mean", 1), 1e-10)


@pytest.mark.usefixtures("x64")
def test_numpy_operands_without_jit():
    with jax.disable_jit():
        got = ours("mean", W, X, E, SENDERS, RECEIVERS, chunk_size=8)
    assert_close(got, expected("mean", 1)[1], 1e-10)


def test_the_backward_pass_keeps_the_ambient_precision():
    def total(floats):
        with jax.default_matmul_precision("highest"):
            return loss("attention", floats, chunk_size=5)

    with jax.default_matmul_precision("bfloat16"):
        text = jax.jit(jax.grad(total)).lower(FLOATS).as_text()
    assert {"HIGHEST" in line for line in text.splitlines() if "dot_general" in line} == {True}


def test_only_the_gradients_asked_for_are_computed():
    def products(wrt):
        run = jax.grad(lambda *floats: loss("sum", floats, chunk_size=5), wrt)
        return jax.jit(run).lower(*FLOATS).as_text().count("dot_general")

    assert products(0) < products((0, 1))


def test_the_reference_serves_symbolic_sizes_and_hessians():
    nodes, edges = jax.export.symbolic_shape("n, e")
    args = (*FLOATS, SENDERS, RECEIVERS)
    shapes = [W.shape, (nodes, 2), (edges, 2), (edges,), (edges,)]
    types = [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, args, strict=True)]
    with pytest.raises(ValueError, match='implementation="reference"'):
        jax.export.export(jax.jit(functools.partial(ours, "attention")))(*types)

    def hessian(op):
        return jax.jit(jax.hessian(lambda *args: op("attention", *args)[0].sum()))

    exported = jax.export.export(hessian(functools.partial(ours, implementation="reference")))(
        *types
    )
    # Two float32 orders of summation, for second derivatives of up to about 10.
    assert_close(exported.call(*args), hessian(plain)(*FLOATS), 1e-4)


def test_an_nnx_module_can_be_called():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def total(layer):
        how = {"sender_nodes": FLOATS[1], "out_size": NODES, "chunk_size": 5}
        return graph.message_passing(lambda e, s, r: layer(s), SENDERS, RECEIVERS, **how).sum()

    gradients = nnx.jit(nnx.grad(total))(nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
    assert_close(gradients["kernel"][...], X[SENDERS[REAL]].sum(0)[:, None])
    assert gradients["bias"][...].tolist() == [REAL.sum()]


def test_more_edges_than_int32_counts():
    index = jax.ShapeDtypeStruct((2**31,), "uint8")
    op = functools.partial(graph.message_passing, lambda e, s, r: r, receiver_nodes=X)
    with pytest.raises(ValueError, match="2147483648 edges on a device"):
        jax.eval_shape(op, index, index)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"message_fn": X}, TypeError, "message_fn must be a function"),
        ({"receivers": None}, TypeError, "receivers must be an array of node ids"),
        ({"out_size": None}, TypeError, "required without receiver_nodes"),
        ({"receiver_nodes": X}, ValueError, "out_size is 2, but receiver_nodes has 5 rows"),
        ({"sender_nodes": {"a": X, "b": W}}, ValueError, r"sender_nodes\['b'\] has 2"),
        ({"edges": (E,)}, ValueError, r"edges\[0\] must have a row for each of the 2 edges"),
        ({"senders": [0, 5]}, ValueError, r"\[0, 5\), the rows of sender_nodes, got 5"),
        ({"message_fn": lambda e, s, r: s.sum()}, ValueError, "must return a row for each"),
        ({"message_fn": lambda e, s, r: None}, ValueError, "returned no arrays"),
        ({"with_edges": True}, TypeError, r"a pair \(messages, new_edges\)"),
    ],
)
def test_bad_argument(change, error, message):
    good = {"message_fn": lambda e, s, r: s, "senders": [0, 1], "receivers": [1, 1]}
    with pytest.raises(error, match=message):
        graph.message_passing(**good | {"sender_nodes": X, "out_size": 2} | change)


def test_scores_for_each_head_must_keep_the_rank_of_the_values():
    how = {"edges": np.ones((1, 2, 2)), "out_size": 1}
    with pytest.raises(ValueError, match=r"\[edges, heads, 1\]"):
        graph.edge_attention(lambda e, s, r: (e.sum(2), e), [0], [0], **how)
