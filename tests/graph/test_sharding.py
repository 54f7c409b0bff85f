"""Edges and features split over devices, in each mode."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from jaxce import graph, spmd
from tests.graph import oracle
from tests.graph.oracle import assert_close, random_graph, with_gradients
from tests.graph.test_transforms import grad_of_grad
from tests.meshes import MODES, make_mesh, put, run

EDGES = P(("data", "model"))
NAMES = {"edge_axis_name": ("data", "model")}
SPECS = (P(), EDGES, EDGES, EDGES)


def problem(x_features=(4,), y_features=(1,)):
    rng = np.random.default_rng(1)
    cotangent = rng.normal(size=(8, *x_features)).astype(np.float32)
    return *random_graph(rng, x_features, y_features, nodes=8), cotangent


def run_split(mode, op, args, in_specs, out_specs, transform):
    """Splits the edges over both mesh axes, of which "nested" makes only the first manual."""
    if mode == "nested":
        in_specs, out_specs = jax.tree.map(
            lambda spec: P("data") if spec == EDGES else spec, (in_specs, out_specs)
        )
    return run(
        mode, op, args, in_specs, out_specs, NAMES, transform=lambda f: jax.jit(transform(f))
    )


@pytest.mark.parametrize(
    ("mode", "reduce_op"), list(zip(MODES[1:], ["mean", "max", "min", "mean"], strict=True))
)
def test_send_ue_recv(mode, reduce_op):
    *args, cotangent = problem()
    op = oracle.sized(graph.send_ue_recv, message_op="mul", reduce_op=reduce_op, chunk_size=2)
    got = run_split(
        mode, op, tuple(args), SPECS, P(), lambda f: lambda *a: with_gradients(f)(*a, cotangent)
    )
    assert_close(got, oracle.send_ue_recv(*args, cotangent, "mul", reduce_op))


def test_grad_inside_shard_map_does_not_grow_with_the_devices():
    def op(*args, **names):
        return with_gradients(oracle.sized(graph.send_ue_recv, **names))(*args)

    got = run_split("manual", op, problem(), (*SPECS, P()), (P(), P(), EDGES), lambda f: f)
    assert_close(got, oracle.send_ue_recv(*problem(), "add", "sum"))


def attention(x, y, senders, receivers, **how):
    scores = graph.send_uv(x, x, senders, receivers, message_op="dot", **how)
    weights = graph.edge_softmax(scores / 4 + y, receivers, out_size=len(x), **how)
    return graph.send_ue_recv(
        x, weights, senders, receivers, message_op="mul", reduce_op="max", out_size=len(x), **how
    )


def second_order(op):
    return lambda x, y, *index: grad_of_grad(lambda f: (op(*f, *index) ** 2).sum())((x, y))


@functools.cache
def attention_case():
    _, y, senders, receivers, x = problem()
    receivers[:3] = -1  # The first device holds nothing but padding.
    args = (np.float64(x), np.float64(y), senders, receivers)
    reference = functools.partial(attention, implementation="reference")
    return args, jax.device_get(jax.jit(second_order(reference))(*args))


@pytest.mark.usefixtures("x64")
def test_second_derivatives_of_attention_in_a_nested_shard_map():
    args, want = attention_case()
    assert_close(run_split("nested", attention, args, SPECS, P(), second_order), want, 1e-9)


@pytest.mark.usefixtures("x64")
def test_a_second_derivative_makes_no_collective_in_a_loop():
    """One would hang, or be wrong, if a device that holds only padding ever skipped its chunks."""
    args, want = attention_case()
    with jax.set_mesh(mesh := make_mesh()):
        args = put(mesh, args, SPECS)
        op = second_order(functools.partial(attention, chunk_size=2))
        compiled = jax.jit(op).lower(*args).compile()
    assert {c.in_loop for c in spmd.collectives(compiled)} == {False}
    assert_close(compiled(*args), want, 1e-9)


@pytest.mark.parametrize("how", [{"chunk_size": 5}, {"implementation": "reference"}])
def test_features_stay_split_and_nodes_are_gathered(how):
    mesh, args = make_mesh(), problem()
    specs = (P("data", "model"), P("data"), P("data"), P(), P(None, "model"))
    op = oracle.sized(graph.send_ue_recv, message_op="mul", reduce_op="min", **how)
    got = jax.jit(with_gradients(op))(*put(mesh, args, specs))
    assert_close(got, oracle.send_ue_recv(*args, "mul", "min"))
    assert [a.sharding.spec for a in got] == [P(None, "model"), specs[0], P("data", None)]


def test_whole_edges_on_a_mesh_that_is_not_the_ambient_one():
    x, *others = problem()
    op = oracle.sized(graph.send_ue_recv, message_op="mul", reduce_op="max", chunk_size=5)
    got = jax.jit(with_gradients(op))(put(make_mesh(), x, P("data")), *others)
    assert_close(got, oracle.send_ue_recv(x, *others, "mul", "max"))


def test_dot_sums_over_split_features():
    x, _, senders, receivers, y = problem()
    args = (x, y, senders, receivers, np.float32(np.arange(24)[:, None]))
    specs = (P(None, "model"), P("data"), P("data"), P("data"), P("data"))
    op = with_gradients(functools.partial(graph.send_uv, message_op="dot", chunk_size=5))
    assert_close(jax.jit(op)(*put(make_mesh(), args, specs)), oracle.send_uv(*args, "dot"))


@pytest.mark.parametrize("edges", [None, "model"])
def test_vmap_over_an_explicit_axis(edges):
    args = problem()
    batch = tuple(np.stack([array, array]) for array in args)
    specs = (P("data"), *[P("data", edges)] * 3, P("data"))
    op = oracle.sized(graph.send_ue_recv, message_op="mul", reduce_op="max", chunk_size=5)
    with jax.set_mesh(mesh := make_mesh()):
        got = jax.device_get(jax.jit(jax.vmap(with_gradients(op)))(*put(mesh, batch, specs)))
    assert_close([array[1] for array in got], oracle.send_ue_recv(*args, "mul", "max"))


@pytest.mark.parametrize("reduce_op", ["min", "max"])
def test_shards_merge_before_empty_nodes_are_zeroed_and_keep_nan(reduce_op):
    sign = 1 if reduce_op == "max" else -1
    y = sign * np.float32([-2, np.nan, 1, -np.inf, 7, 1, np.nan, 7])
    receivers = [0, 1, 2, 3, -1, 1, 2, -1]
    how = {"edge_axis_name": "data", "mesh": make_mesh(kind=AxisType.Auto)}
    out = graph.segment_reduce(y, receivers, out_size=5, reduce_op=reduce_op, **how)
    np.testing.assert_array_equal(sign * out, [-2, np.nan, np.nan, -np.inf, 0])


@pytest.mark.parametrize("spec", [P(), P(None, "model")], ids=str)
def test_no_edges_on_a_mesh(spec):
    x, y, index = np.ones((2, 4)), np.ones((0, 1)), np.zeros(0, int)
    op = with_gradients(oracle.sized(graph.send_ue_recv, reduce_op="min"))
    with jax.set_mesh(mesh := make_mesh()):
        got = jax.jit(op)(*put(mesh, (x, y, index, index, x), (spec, *[P("data")] * 3, spec)))
    assert_close(got, (0 * x, 0 * x, y), 0)


def test_bfloat16_on_a_partly_manual_mesh():
    one, zeros = np.ones(1, jax.numpy.bfloat16), np.zeros(1000, np.int32)
    got = run_split(
        "nested",
        graph.send_u_recv,
        (one, zeros, zeros),
        (P(), EDGES, EDGES),
        P(),
        lambda f: lambda *a: with_gradients(f, 1)(*a, one),
    )
    assert [array.tolist() for array in got] == [[1000], [1000]]


def test_a_sum_makes_one_all_reduce_each_way_and_none_in_a_loop():
    op = with_gradients(oracle.sized(graph.send_ue_recv, message_op="mul", chunk_size=2))
    compiled = jax.jit(op).lower(*put(make_mesh(), problem(), (*SPECS, P()))).compile()
    found = spmd.collectives(compiled)
    assert {(c.kind, c.in_loop) for c in found} == {("all-reduce", False)}
    assert sum(c.bytes for c in found) == 2 * problem()[0].nbytes


@pytest.mark.parametrize(
    ("given", "x", "y", "out"),
    [
        ((P("data", "model"), P(), P()), (None, "model", None), (None,) * 2, (None, "model", None)),
        ((P(None, "data"), P(), P("data")), (None,) * 3, ("data", None), (None,) * 3),
        (
            (P(), P("data", "model"), P()),
            (None, None, "model"),
            ("data", "model"),
            (None, None, "model"),
        ),
    ],
    ids=["nodes are gathered", "edges come first", "features align from the right"],
)
def test_rule(given, x, y, out):
    operands = [
        jax.ShapeDtypeStruct(shape, "int32", sharding=jax.NamedSharding(make_mesh(), spec))
        for shape, spec in zip([(8, 4, 4), (24, 4), (24,)], given, strict=True)
    ]
    layout = spmd.send_ue_recv_rule(*operands, [0] * 24)
    assert layout == spmd.Layout((P(*x), P(*y), P(y[0]), P(y[0])), (P(*out),))
