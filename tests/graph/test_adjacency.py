"""A prepared graph in place of the index arrays."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from jaxce import graph
from tests.graph import oracle
from tests.graph.oracle import assert_close, random_graph, with_gradients
from tests.graph.test_transforms import OPS, energy, grad_of_grad
from tests.meshes import make_mesh, put


def problem(x_features=(2,), y_features=(1,), edges=24):
    rng = np.random.default_rng(edges)
    x, y, *index = random_graph(rng, x_features, y_features, edges=edges)
    cotangent = np.float32(rng.normal(size=(7, *np.broadcast_shapes(x_features, y_features))))
    return x, y, index, graph.Adjacency(*index, num_senders=7, num_receivers=7), cotangent


@pytest.mark.parametrize(
    ("features", "edges", "message_op", "reduce_op", "chunk_size"),
    [
        (((3,), (1,)), 90, "mul", "sum", 50),
        (((), ()), 9, "div", "mean", None),
        (((2, 3), (2, 1)), 24, "div", "sum", 1),
        (((3,), (2, 3)), 24, "sub", "mean", 20),
        (((3,), (1,)), 24, "mul", "max", None),
    ],
    ids=str,
)
def test_send_ue_recv_matches_a_loop(features, edges, message_op, reduce_op, chunk_size):
    x, y, index, adjacency, cotangent = problem(*features, edges)
    options = {"message_op": message_op, "reduce_op": reduce_op}
    op = functools.partial(graph.send_ue_recv, **options, chunk_size=chunk_size)
    got = jax.jit(with_gradients(op))(x, y, adjacency, cotangent)
    assert_close(got, oracle.send_ue_recv(x, y, *index, cotangent, **options))


def test_every_op_takes_it_and_learns_out_size_from_it():
    adjacency = graph.Adjacency([0, 1, 1, 9], [2, 2, 0, 3], num_senders=2, num_receivers=3)
    x, y = np.float32([1, 2]), np.float32([4, 4, 8, np.nan])

    def every_op(adjacency):
        return (
            graph.send_u_recv(x, adjacency),
            graph.segment_reduce(y, adjacency),
            graph.send_uv(x, y[:3], adjacency),
            graph.edge_softmax(y, adjacency),
            graph.message_passing(lambda e, s, r: e * s, adjacency, edges=y, sender_nodes=x),
            graph.edge_attention(lambda e, s, r: (e, s), adjacency, edges=y, sender_nodes=x),
        )

    want = [2, 0, 3], [8, 0, 8], [9, 10, 6, 0], [0.5, 0.5, 1, 0], [16, 0, 12], [2, 0, 1.5]
    assert [out.tolist() for out in jax.jit(every_op)(adjacency)] == list(want)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("transform", [grad_of_grad, jax.hessian])
def test_second_derivatives_match_the_reference(transform):
    x, y, index, adjacency, _ = problem(edges=14)
    got, want = (
        jax.jit(transform(energy(OPS["mean"], *edges, **how)))((np.float64(x), np.float64(y)))
        for edges, how in [
            ((adjacency, None), {"chunk_size": 8}),
            (index, {"implementation": "reference"}),
        ]
    )
    assert_close(got, want, 1e-10)


@pytest.mark.parametrize("specs", [(P(), P("data")), (P(None, "model"), P())], ids=str)
def test_split_edges_or_features(specs):
    x, y, index, adjacency, cotangent = problem((4,))
    mesh = make_mesh()
    x_split, y_split, g = put(mesh, (x, y, cotangent), (*specs, specs[0]))
    with jax.set_mesh(mesh):
        got = jax.jit(with_gradients(OPS["mean"]))(x_split, y_split, adjacency, g)
    assert_close(got, oracle.send_ue_recv(x, y, *index, cotangent, "div", "mean"))


def test_a_batch_of_features_on_one_graph_inside_shard_map():
    x, y, index, adjacency, cotangent = problem()
    each = jax.vmap(with_gradients(OPS["mean"]), (0, 0, None, 0))
    specs = (P("data"), P("data"), P(), P("data"))
    op = jax.shard_map(
        each, mesh=make_mesh(kind=AxisType.Auto), in_specs=specs, out_specs=P("data")
    )
    x4, y4, g4 = (np.stack([array] * 4) for array in (x, y, cotangent))
    got = jax.device_get(jax.jit(op)(x4, y4, adjacency, g4))
    want = oracle.send_ue_recv(x, y, *index, cotangent, "div", "mean")
    assert_close([array[3] for array in got], want)


@pytest.mark.parametrize("receivers", [[], [-1, 2**32]], ids=["no edges", "only padding"])
def test_no_real_edge_gives_zeros(receivers):
    adjacency = graph.Adjacency(receivers, receivers, num_senders=2, num_receivers=2)
    x, y = np.ones((2, 3)), np.ones(len(receivers))
    got = jax.jit(with_gradients(graph.send_ue_recv))(x, y, adjacency, x)
    assert_close(got, (0 * x, 0 * x, 0 * y), 0)


def test_it_keeps_its_own_copy_of_the_indices():
    index = np.zeros(64, np.int32)
    adjacency = graph.Adjacency(index, index, num_senders=2)
    index += 1
    assert graph.segment_reduce(np.ones(64), adjacency).tolist() == [64, 0]


def test_bad_input():
    build = functools.partial(graph.Adjacency, num_senders=2)
    adjacency, x = build([0, 1], [1, 1]), np.ones(2)
    with pytest.raises(ValueError, match=r"senders must be in \[0, 2\).*got 2"):
        build([0, 2], [1, 1])
    with pytest.raises(ValueError, match=r"both have shape \[edges\]"):
        build([0], [1, 1])
    with pytest.raises(TypeError, match="senders is traced"):
        jax.jit(build)(np.int32([0]), np.int32([0]))
    with pytest.raises(ValueError, match="num_senders=2, which disagrees with the rows of x, 3"):
        graph.send_u_recv(np.ones(3), adjacency)
    with pytest.raises(ValueError, match="num_receivers=2, which disagrees with out_size, 3"):
        graph.send_u_recv(x, adjacency, out_size=3)
    with pytest.raises(ValueError, match="disagrees with the rows of y, 3"):
        graph.send_uv(x, np.ones(3), adjacency)
    with pytest.raises(TypeError, match="holds the receivers too"):
        graph.send_u_recv(x, adjacency, [1, 1])
    halves = jax.tree.map(lambda array: array[:1], adjacency)
    with pytest.raises(ValueError, match="nor shard_map split it"):
        graph.send_u_recv(x, halves)


def test_more_edges_than_int32_counts():
    ends = np.broadcast_to(np.int32(0), 2**31)  # It takes no memory.
    with pytest.raises(ValueError, match=r"at most 2\*\*31 - 1 edges, got 2147483648"):
        graph.Adjacency(ends, ends, num_senders=1)
