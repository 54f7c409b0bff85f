"""`jvp`, `jacfwd`, `linearize` and `hessian` of every op and on every mesh, beside plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.nn import log_softmax, softmax
from jax.ops import segment_max, segment_sum
from jax.sharding import AxisType

import jaxce
from jaxce import graph
from tests.meshes import MODES, make_mesh, run
from tests.tables import PUBLIC_OPS, diagonal

ROWS, FEATURES, CLASSES, EDGES = 8, 2, 8, 16
rng = np.random.default_rng(0)
X, W = (rng.standard_normal(s, "float32") for s in [(ROWS, FEATURES), (FEATURES, CLASSES)])
LABELS = np.int32([0, 3, -100, 7, 2, 5, 0, 6])
E = rng.standard_normal((EDGES, FEATURES), "float32")
S = rng.integers(ROWS, size=EDGES, dtype="int32")
R = np.int32(
    [*rng.permutation(EDGES - 1) % ROWS, -1]
)  # Each node has an edge. The last is padding.


def picked(log_probs, labels):
    return (log_probs * jax.nn.one_hot(labels, CLASSES)).sum(1)


def focal(logits, label):
    log_p = log_softmax(logits)[label]
    return -((1 - jnp.exp(log_p)) ** 2) * log_p


def kept_share(x, w, y, **how):
    logits = jaxce.LazyLogits(x, w)
    log_probs, ids = jaxce.sample(jax.random.key(0), logits, top_k=3, chunk_size=3, **how)
    return jaxce.log_probs(logits, ids[:, None], **how)[:, 0] - log_probs


def kl(student, teacher):
    return (softmax(teacher) * (log_softmax(teacher) - log_softmax(student))).sum(1)


# Ours, and the same in plain JAX. Both take hidden states, a kernel and labels.
ON_LOGITS = {
    "softmax_cross_entropy": (
        lambda x, w, y, **how: jaxce.softmax_cross_entropy(x @ w, y, reduction="mean", **how),
        lambda x, w, y: -picked(log_softmax(x @ w), y).sum() / (y >= 0).sum(),
    ),
    "linear_cross_entropy, mean": (
        functools.partial(jaxce.linear_cross_entropy, reduction="mean", chunk_size=3),
        lambda x, w, y: -picked(log_softmax(x @ w), y).sum() / (y >= 0).sum(),
    ),
    "linear_cross_entropy, kept rows": (
        functools.partial(jaxce.linear_cross_entropy, chunk_size=ROWS),
        lambda x, w, y: -picked(log_softmax(x @ w), y),
    ),
    "distillation_loss": (
        lambda x, w, y, **how: jaxce.distillation_loss(
            jaxce.LazyLogits(x, w), jaxce.LazyLogits(jnp.cos(x), w * w), chunk_size=3, **how
        ),
        lambda x, w, y: kl(x @ w, jnp.cos(x) @ (w * w)),
    ),
    "log_probs": (
        lambda x, w, y, **how: jaxce.log_probs(
            jaxce.LazyLogits(x, w), y[:, None], chunk_size=3, **how
        ),
        lambda x, w, y: picked(log_softmax(x @ w), y),
    ),
    "top_k": (
        lambda x, w, y, **how: jaxce.top_k(jaxce.LazyLogits(x, w), 2, chunk_size=3, **how)[0],
        lambda x, w, y: lax.top_k(log_softmax(x @ w), 2)[0],
    ),
    "sample": (  # The ids depend on the mode, and the share of the kept classes does not.
        kept_share,
        lambda x, w, y: jax.nn.logsumexp(lax.top_k(log_softmax(x @ w), 3)[0], 1),
    ),
    "map_tokens": (
        lambda x, w, y, **how: jaxce.map_tokens(
            focal, jaxce.LazyLogits(x, w), y, mask=y >= 0, chunk_size=3, **how
        ),
        lambda x, w, y: (y >= 0) * jax.vmap(focal)(x @ w, y.clip(0)),
    ),
    "probability_cross_entropy": (
        lambda x, w, y, **how: jaxce.probability_cross_entropy(jax.nn.sigmoid(x @ w), y, **how),
        lambda x, w, y: -picked(jax.nn.log_sigmoid(x @ w), y),
    ),
    "label_smooth": (
        lambda x, w, y, **how: jaxce.label_smooth(jax.nn.sigmoid(x @ w), 0.25, **how),
        lambda x, w, y: 0.75 * jax.nn.sigmoid(x @ w) + 0.25 / CLASSES,
    ),
}


def network(x):
    """A message function that closes over a traced parameter."""
    return lambda edge, sender, receiver: jnp.sin(edge * sender + receiver) * x.mean()


def scored(x):
    return lambda *rows: (network(x)(*rows)[:, :1], network(x)(*rows))


def segment_softmax(scores):
    return jnp.exp(scores) / segment_sum(jnp.exp(scores), R, ROWS)[R]


def attention(scores, values):
    return segment_sum(segment_softmax(scores) * values, R, ROWS)


def at_nodes(op):
    """Adds up a result for each edge, whose order a `Partition` changes."""
    return lambda x, e, ends, **how: graph.segment_reduce(
        op(x, e, ends, **how) * e, ends[-1], out_size=ROWS, **how
    )


def learned(op, function, **options):
    return lambda x, e, ends, **how: op(
        function(x), *ends, edges=e, sender_nodes=x, receiver_nodes=x, **options, **how
    )


# Ours takes node features, edge features, and the senders and receivers or a `Partition`.
ON_GRAPHS = {
    "send_u_recv": (
        lambda x, e, ends, **how: graph.send_u_recv(x, *ends, reduce_op="max", **how),
        lambda x, e: segment_max(x[S], R, ROWS),
    ),
    "send_ue_recv": (
        lambda x, e, ends, **how: graph.send_ue_recv(x, e, *ends, message_op="mul", **how),
        lambda x, e: segment_sum(x[S] * e, R, ROWS),
    ),
    "send_uv": (
        at_nodes(lambda x, e, ends, **how: graph.send_uv(x, x, *ends, message_op="mul", **how)),
        lambda x, e: segment_sum(x[S] * x[R] * e, R, ROWS),
    ),
    "segment_reduce": (
        lambda x, e, ends, **how: graph.segment_reduce(
            e * e, ends[-1], out_size=ROWS, reduce_op="mean", **how
        ),
        lambda x, e: segment_sum(e * e, R, ROWS) / np.bincount(R[:-1])[:, None],
    ),
    "edge_softmax": (
        at_nodes(lambda x, e, ends, **how: graph.edge_softmax(e, ends[-1], out_size=ROWS, **how)),
        lambda x, e: attention(e, e),
    ),
    "message_passing, sum": (
        learned(graph.message_passing, network),
        lambda x, e: segment_sum(network(x)(e, x[S], x[R]), R, ROWS),
    ),
    "message_passing, max": (
        learned(graph.message_passing, network, reduce_op="max"),
        lambda x, e: segment_max(lax.optimization_barrier(network(x)(e, x[S], x[R])), R, ROWS),
    ),
    "edge_attention": (
        learned(graph.edge_attention, scored),
        lambda x, e: attention(*scored(x)(e, x[S], x[R])),
    ),
}


PARTITIONS = {"explicit partition": AxisType.Explicit, "auto partition": AxisType.Auto}


def forward_mode(function):
    """Each transform of an energy that has two parameters, which move the first two arguments."""

    def derivatives(a, b, *others):
        def energy(t):
            return jnp.sin(function(a + t[0] * jnp.cos(a), b + t[1] * b * b, *others)).sum()

        t, direction = jnp.zeros(2), jnp.array([1.0, -2.0])
        return {
            "jvp": jax.jvp(energy, (t,), (direction,)),
            "jacfwd": jax.jacfwd(energy)(t),
            "linearize": jax.linearize(energy, t)[1](direction),
            "hessian": jax.hessian(energy)(t),
        }

    return jax.jit(derivatives)


def assert_agree(got, want):
    for name in want:
        # Second derivatives in float32, of a sum whose terms cancel.
        np.testing.assert_allclose(got[name], want[name], rtol=2e-4, atol=2e-4, err_msg=name)


@pytest.mark.parametrize(("name", "mode"), diagonal(ON_LOGITS, MODES[::-1]))
def test_an_op_on_logits(name, mode):
    ours, plain = ON_LOGITS[name]
    args, names = (X, W, LABELS), {"class_axis_name": "model", "batch_axis_name": "data"}
    specs, result = (P("data"), P(None, "model"), P("data")), P("data")
    result = P() if "mean" in name or name == "softmax_cross_entropy" else result
    result = P("data", "model") if name == "label_smooth" else result
    if (name, mode) == ("map_tokens", "manual"):  # Its classes cannot be manual.
        specs, names = (P("data"), P(), P("data")), {"batch_axis_name": "data"}
    got = run(mode, ours, args, specs, result, names, transform=forward_mode)
    assert_agree(got, forward_mode(plain)(*args))


@pytest.mark.parametrize(("name", "mode"), diagonal(ON_GRAPHS, (*MODES, *PARTITIONS)))
def test_an_op_on_a_graph(name, mode):
    ours, plain = ON_GRAPHS[name]
    ours, want = functools.partial(ours, chunk_size=3), forward_mode(plain)(X, E)
    if mode in MODES:
        specs, names = (P(), P("data"), (P("data"), P("data"))), {"edge_axis_name": "data"}
        assert_agree(
            run(mode, ours, (X, E, (S, R)), specs, P(), names, transform=forward_mode), want
        )
        return
    with jax.set_mesh(make_mesh((4,), PARTITIONS[mode], ("nodes",))):
        part = graph.Partition(S, R, num_senders=ROWS, axis_name="nodes")
        x = jax.device_put(X, P("nodes"))
        assert_agree(forward_mode(ours)(x, part.arrange(E), (part,)), want)


def test_every_public_op_is_in_the_tables():
    assert {name.partition(",")[0] for name in (*ON_LOGITS, *ON_GRAPHS)} >= PUBLIC_OPS
