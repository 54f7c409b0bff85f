"""`batch_axis_name` in learned messages, against plain JAX on the whole batch."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, random
from jax.sharding import AxisType

from jaxce import graph, spmd
from tests.graph.oracle import assert_close
from tests.graph.test_learned import EDGES, NODES, REAL, RECEIVERS, SENDERS, derivatives
from tests.meshes import make_mesh, put, run

BATCH = 4
_rng = np.random.default_rng(0)
# All examples share the edges' features, whose gradient is therefore summed over the batch.
W, X, E = (_rng.normal(size=shape) for shape in [(2, 2), (NODES, BATCH, 2), (EDGES, 2)])
E[~REAL] = np.nan


def network(kind, w, edge, sender, receiver):
    hidden = jnp.tanh((edge[:, None] * sender) @ w + receiver)
    scores = {"attention": hidden[..., :1], "shared scores": edge @ w[0]}
    return scores.get(kind, hidden), hidden


def ours(kind, w, x, e, *index, **how):
    how |= {"edges": e, "sender_nodes": x, "receiver_nodes": x}
    message = functools.partial(network, kind, w)
    if kind in ("attention", "shared scores"):
        return (graph.edge_attention(message, *index, **how),)
    return graph.message_passing(message, *index, reduce_op=kind, with_edges=True, **how)


def plain(kind, w, x, e):
    senders, receivers = SENDERS[REAL], RECEIVERS[REAL]
    scores, hidden = network(kind, w, e[REAL], x[senders], x[receivers])
    total = functools.partial(jax.ops.segment_sum, segment_ids=receivers, num_segments=NODES)
    if kind in ("attention", "shared scores"):
        weights = jnp.exp(scores).reshape(len(scores), -1, 1)
        return (total(weights / total(weights)[receivers] * hidden),)
    degree = np.bincount(receivers, minlength=NODES)[:, None, None]
    out = total(hidden) / np.maximum(degree, 1)
    if kind == "max":
        out = jnp.where(degree > 0, jax.ops.segment_max(hidden, receivers, NODES), 0)
    return out, jnp.zeros((EDGES, BATCH, 2)).at[REAL].set(hidden)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("mode", "kind", "order", "edge_axis", "implementation"),
    [
        ("explicit", "mean", 2, "model", "xla"),
        ("explicit", "max", 1, "model", "xla"),
        ("explicit", "shared scores", 1, None, "xla"),
        ("explicit", "attention", 1, None, "reference"),
        ("auto", "attention", 2, "model", "xla"),
        ("manual", "mean", 2, "model", "xla"),
        ("nested", "shared scores", 1, "model", "xla"),
    ],
)
def test_values_and_derivatives_match_jax_ops(mode, kind, order, edge_axis, implementation):
    how = {"batch_axis_name": "data", "chunk_size": 3, "implementation": implementation}
    out_specs = (P(None, "data"), P(edge_axis, "data"))[: 2 if kind in ("mean", "max") else 1]

    def transform(op):
        def call(*args):
            compiled = jax.jit(derivatives(op, order)).lower(*args).compile()
            if implementation == "xla":
                found = {(c.kind, c.in_loop) for c in spmd.collectives(compiled)}
                assert found == {("all-reduce", False)}
            if mode == "explicit":
                types = jax.eval_shape(op, *args)
                assert [t.sharding.spec for t in types] == [P(*s, None) for s in out_specs]
            return compiled(*args)

        return call

    got = run(
        mode,
        functools.partial(ours, kind, **how),
        (W, X, E, SENDERS, RECEIVERS),
        (P(), P(None, "data"), *[P(edge_axis)] * 3),
        out_specs,
        {"edge_axis_name": edge_axis},
        transform=transform,
        shape=(2, 2),
    )
    assert_close(got, jax.jit(derivatives(functools.partial(plain, kind), order))(W, X, E), 1e-10)


def layer_gradient(mesh, w_axis=None, **how):
    """The compiled gradients of a layer on eight examples."""

    def loss(w, x, senders, receivers):
        def message(_, sender, receiver):
            return jnp.tanh((sender - receiver) @ w)

        rows = {"sender_nodes": x, "receiver_nodes": x, "chunk_size": 64}
        return graph.message_passing(message, senders, receivers, **rows, **how).sum()

    ends = np.arange(256, dtype=np.int32) % 16
    args = np.ones((128, 128), np.float32), np.ones((16, 8, 128), np.float32), ends, ends
    with jax.set_mesh(mesh):
        args = put(mesh, args, (P(w_axis), P(None, "data"), P(), P()))
        return jax.jit(jax.grad(loss, (0, 1))).lower(*args).compile()


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_eight_devices_share_the_arithmetic_and_reduce_a_gradient_once(kind):
    whole = layer_gradient(make_mesh((1, 1), kind))
    split = layer_gradient(make_mesh((8, 1), kind), batch_axis_name="data")
    # Adding a chunk's gradient of the weight to the running sum does not shrink.
    assert split.cost_analysis()["flops"] < 1.02 * whole.cost_analysis()["flops"] / 8
    found = [(c.kind, c.in_loop, c.bytes) for c in spmd.collectives(split)]
    assert found == [("all-reduce", False, 128 * 128 * 4)]


def test_a_parameter_may_be_split_over_the_batch_axis():
    compiled = layer_gradient(make_mesh((8, 1)), "data", batch_axis_name="data")
    assert not any(c.in_loop for c in spmd.collectives(compiled))


def test_the_gradient_of_shared_bfloat16_edges_is_summed_over_the_batch():
    def total(e):
        how = {"edges": e, "receiver_nodes": jnp.ones((2, BATCH, 1), e.dtype), "mesh": make_mesh()}
        return graph.message_passing(
            lambda e, s, r: e * r, [0], [1], **how, batch_axis_name="data"
        ).sum()

    assert jax.jit(jax.grad(total))(jnp.ones((1, 1, 1), jnp.bfloat16)) == BATCH


def each_edge(mode, function, edges, spec):
    """The messages of edges that each have their own receiver, for a batch of ones."""
    ends = np.arange(EDGES)

    def op(x, edges):
        rows = {"edges": edges, "sender_nodes": x, "out_size": EDGES, "chunk_size": 8}
        return graph.message_passing(
            lambda e, s, r: function(e, s), ends, ends, **rows, batch_axis_name="data"
        )

    args, batch = (np.ones((EDGES, BATCH, 2), np.float32), edges), P(None, "data")
    return run(mode, op, args, (batch, spec), batch, {}, shape=(2, 1))


def normal(keys, shape):
    draw = functools.partial(random.normal, shape=shape)
    return functools.reduce(lambda f, _: jax.vmap(f), keys.shape, draw)(keys)


@pytest.mark.parametrize("mode", ["explicit", "manual"])
def test_draws_do_not_repeat_between_shards_of_the_batch(mode):
    keys = random.split(random.key(0), (EDGES, BATCH))
    for repeating in (
        lambda k, x: x * normal(k, x.shape[1:]),
        lambda k, x: x * random.normal(random.key(0), (1, *x.shape[1:])),
    ):
        with pytest.raises(ValueError, match=r"many examples.*\(len\(senders\), batch\)"):
            each_edge(mode, repeating, keys[:, 0], P())
    own = each_edge(mode, lambda k, x: x * normal(k, (2,)), keys, P(None, "data"))
    assert_close(own, normal(keys, (2,)))
    shared = each_edge(mode, lambda k, x: x * normal(k, (1, 2)), keys[:, 0], P())
    assert_close(shared, np.broadcast_to(normal(keys[:, 0], (1, 2)), shared.shape))


@pytest.mark.parametrize(
    ("function", "shape", "error", "message"),
    [
        (lambda e, x: x.sum(1), (2,), ValueError, "each result must have them as its second"),
        (lambda e, x: e, (BATCH,), ValueError, "given 2 examples, and each result"),
        (lambda e, x: x + np.ones((1, BATCH, 2)), (), TypeError, "without closing over it"),
        (lambda e, x: x, (3, 2), ValueError, "edges has 3, sender_nodes has 4"),
    ],
)
def test_a_function_or_array_that_does_not_follow_the_batch(function, shape, error, message):
    with pytest.raises(error, match=message):
        each_edge("explicit", function, np.ones((EDGES, *shape), np.float32), P())


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 3, 1), "3 examples.*does not divide. Pad .* to 4"), ((2, 4), "third")],
)
def test_a_batch_that_cannot_be_split(shape, message):
    how = {"receiver_nodes": np.ones(shape), "batch_axis_name": "data", "mesh": make_mesh()}
    with pytest.raises(ValueError, match=message):
        graph.message_passing(lambda e, s, r: r, [0], [1], **how)


def test_a_pytree_that_checks_its_fields_is_rebuilt_only_from_arrays():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Nodes:
        features: jax.Array

        def __post_init__(self):
            assert self.features.ndim == 2

    nodes = Nodes(np.float32([[1], [2]]))
    out = graph.message_passing(
        lambda e, s, r: s.features, [0, 1], [0, 0], sender_nodes=nodes, out_size=1
    )
    assert out.tolist() == [[3]]
