"""A call of each op, beside the same thing in plain JAX or optax."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import jaxce

TOKENS, FEATURES, CLASSES, NODES, EDGES = 8, 3, 6, 5, 16
EVERY_DEVICE = ("model", "data")
LOSS_NAMES = {"class_axis_name": "model", "batch_axis_name": "data"}
GRAPH_NAMES = {"edge_axis_name": EVERY_DEVICE}

_rng = np.random.default_rng(0)


def _normal(*shape):
    return _rng.normal(size=shape).astype("float32")


# Each array with its spec. Both halves of the batch have ignored labels, in unequal numbers.
ARRAYS = {
    "logits": (_normal(TOKENS, CLASSES), P("data", "model")),
    "probs": (_rng.dirichlet(np.ones(CLASSES), TOKENS).astype("float32"), P("data", "model")),
    "hidden": (_normal(TOKENS, FEATURES), P("data")),
    "kernel": (_normal(FEATURES, CLASSES), P(None, "model")),
    "fsdp_hidden": (_normal(TOKENS, 4), P("data")),
    "fsdp_kernel": (_normal(4, 64), P("data", "model")),
    "group_hidden": (_normal(TOKENS, 4), P(EVERY_DEVICE)),
    "group_kernel": (_normal(4, 16), P(EVERY_DEVICE)),  # Four devices take it in groups of two.
    "crossed_kernel": (_normal(4, 16), P(EVERY_DEVICE[::-1])),
    "labels": (np.array([0, -100, 5, 3, -100, 2, -100, 4], "int32"), P("data")),
    "group_labels": (np.array([-100, -100, 15, 3, -100, 8, 7, 0], "int32"), P(EVERY_DEVICE)),
    "weights": (_rng.uniform(0.5, 2, TOKENS).astype("float32"), P("data")),
    "nodes": (_normal(NODES, FEATURES), P()),
    "edges": (_normal(EDGES, FEATURES), P(EVERY_DEVICE)),
    "senders": (_rng.integers(NODES, size=EDGES, dtype="int32"), P(EVERY_DEVICE)),
    "receivers": (_rng.permutation(np.arange(EDGES, dtype="int32") % NODES), P(EVERY_DEVICE)),
    "edge_kernel": (_normal(FEATURES, FEATURES), P()),
    "split_nodes": (_normal(8, FEATURES), P(EVERY_DEVICE)),
}
PARTITION_ENDS = _rng.integers(8, size=(2, EDGES))
_ENDS = ARRAYS["senders"][0], ARRAYS["receivers"][0]


@dataclasses.dataclass(frozen=True)
class Case:
    operands: str
    names: dict
    op: Callable
    plain: Callable


def plain_mean(logits, labels, weights=1.0):
    weights = weights * (labels != -100)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return (weights * losses).sum() / weights.sum()


def _kept_share(logits, **names):
    log_probs, ids = jaxce.sample(jax.random.key(0), logits, top_k=4, **names)
    return jaxce.log_probs(logits, ids[:, None], **names)[:, 0] - log_probs


def _plain_softmax(scores, receivers):
    return jnp.exp(scores) / jax.ops.segment_sum(jnp.exp(scores), receivers, NODES)[receivers]


def _learned(op, finish=lambda messages: messages):
    """`op` with a layer on each edge, whose weight the function closes over."""

    def run(w, x, y, senders, receivers, **names):
        rows = {"edges": y, "sender_nodes": x, "receiver_nodes": x}
        return op(
            lambda *rows: finish(_layer(w, *rows)),
            senders,
            receivers,
            **rows,
            **names,
            chunk_size=3,
        )

    return run


def _layer(w, edge, sender, receiver):
    return jnp.tanh((edge * sender + receiver) @ w)


def _plain_attention(w, x, y, senders, receivers):
    values = _layer(w, y, x[senders], x[receivers])
    return jax.ops.segment_sum(_plain_softmax(values, receivers) * values, receivers, NODES)


def on_partition(part, w, x, y):
    """A learned op and a fixed one, on edges in the caller's order."""
    y = part.arrange(y)
    total = _learned(jaxce.graph.message_passing)(w, x, y, part, None)
    return part.restore(jaxce.graph.send_uv(total, x, part, message_op="mul"))


def plain_on_partition(w, x, y):
    senders, receivers = PARTITION_ENDS
    total = jax.ops.segment_sum(_layer(w, y, x[senders], x[receivers]), receivers, len(x))
    return total[senders] * x[receivers]


def value_and_gradients(function, *operands):
    """The result, and the gradients of a nonlinear function of it to the floating operands."""

    def objective(*operands):
        result = function(*operands)
        return jnp.sin(result).sum(), result

    floating = [i for i, x in enumerate(operands) if x.dtype == "float32"]
    gradients, result = jax.grad(objective, floating, has_aux=True)(*operands)
    return result, *gradients


CASES = {
    "softmax_cross_entropy": Case(
        "logits labels",
        LOSS_NAMES,
        lambda *a, **k: jaxce.softmax_cross_entropy(*a, reduction="mean", **k),
        plain_mean,
    ),
    "linear_cross_entropy": Case(
        "hidden kernel labels",
        LOSS_NAMES,
        lambda *a, **k: jaxce.linear_cross_entropy(*a, chunk_size=2, **k),
        lambda h, w, y: optax.softmax_cross_entropy(h @ w, jax.nn.one_hot(y, CLASSES)),
    ),
    "linear_cross_entropy under FSDP": Case(
        "fsdp_hidden fsdp_kernel labels",
        LOSS_NAMES | {"hidden_axis_name": "data"},
        lambda *a, **k: jaxce.linear_cross_entropy(*a, reduction="mean", chunk_size=3, **k),
        lambda h, w, y: plain_mean(h @ w, y),
    ),
    "FSDP with a group in each process": Case(
        "group_hidden group_kernel group_labels",
        {"batch_axis_name": (EVERY_DEVICE,), "hidden_axis_name": EVERY_DEVICE},
        jaxce.linear_cross_entropy,
        lambda h, w, y: optax.softmax_cross_entropy(h @ w, jax.nn.one_hot(y, 16)),
    ),
    "FSDP with groups across the processes": Case(
        "group_hidden crossed_kernel group_labels",
        {"batch_axis_name": (EVERY_DEVICE,), "hidden_axis_name": EVERY_DEVICE[::-1]},
        lambda h, w, y, **k: jaxce.map_tokens(
            optax.softmax_cross_entropy_with_integer_labels,
            jaxce.LazyLogits(h, w, **k),
            y,
            mask=y >= 0,
            reduction="mean",
            chunk_size=3,
        ),
        lambda h, w, y: plain_mean(h @ w, y),
    ),
    "distillation_loss": Case(
        "hidden kernel logits",
        LOSS_NAMES,
        lambda h, w, teacher, **k: jaxce.distillation_loss(
            jaxce.LazyLogits(h, w), teacher, reduction="sum", chunk_size=2, **k
        ),
        lambda h, w, t: optax.kl_divergence(jax.nn.log_softmax(h @ w), jax.nn.softmax(t)).sum(),
    ),
    "log_probs": Case(
        "hidden kernel labels",
        LOSS_NAMES,
        lambda h, w, y, **k: jaxce.log_probs(jaxce.LazyLogits(h, w), y[:, None], **k),
        lambda h, w, y: -optax.softmax_cross_entropy(h @ w, jax.nn.one_hot(y, CLASSES))[:, None],
    ),
    "map_tokens": Case(
        "hidden kernel labels",
        LOSS_NAMES,
        lambda h, w, y, **k: jaxce.map_tokens(
            optax.softmax_cross_entropy_with_integer_labels,
            jaxce.LazyLogits(h, w),
            y,
            mask=y >= 0,
            reduction="mean",
            chunk_size=2,
            **k,
        ),
        lambda h, w, y: plain_mean(h @ w, y),
    ),
    "top_k": Case(
        "logits",
        LOSS_NAMES,
        lambda x, **k: jaxce.top_k(x, 4, **k)[0],
        lambda x: jax.lax.top_k(jax.nn.log_softmax(x), 4)[0],
    ),
    "sample": Case(  # The share of the kept classes, which does not depend on the draw.
        "logits",
        LOSS_NAMES,
        _kept_share,
        lambda x: jax.nn.logsumexp(jax.lax.top_k(jax.nn.log_softmax(x), 4)[0], 1),
    ),
    "probability_cross_entropy": Case(
        "probs labels",
        LOSS_NAMES,
        lambda *a, **k: jaxce.probability_cross_entropy(*a, reduction="mean", **k),
        lambda p, y: -(jax.nn.one_hot(y, CLASSES) * jnp.log(p)).sum() / (y != -100).sum(),
    ),
    "label_smooth": Case(
        "probs", LOSS_NAMES, jaxce.label_smooth, lambda p: optax.smooth_labels(p, 0.1)
    ),
    "send_ue_recv": Case(
        "nodes edges senders receivers",
        GRAPH_NAMES,
        lambda *a, **k: jaxce.graph.send_ue_recv(*a, message_op="mul", reduce_op="max", **k),
        lambda x, y, s, r: jax.ops.segment_max(x[s] * y, r, NODES),
    ),
    "send_u_recv": Case(
        "nodes senders receivers",
        GRAPH_NAMES,
        lambda *a, **k: jaxce.graph.send_u_recv(*a, chunk_size=3, **k),
        lambda x, s, r: jax.ops.segment_sum(x[s], r, NODES),
    ),
    "segment_reduce": Case(
        "edges receivers",
        GRAPH_NAMES,
        lambda *a, **k: jaxce.graph.segment_reduce(*a, out_size=NODES, reduce_op="mean", **k),
        lambda y, r: jax.ops.segment_sum(y, r, NODES) / jnp.bincount(r, length=NODES)[:, None],
    ),
    "send_uv": Case(
        "nodes nodes senders receivers",
        GRAPH_NAMES,
        lambda *a, **k: jaxce.graph.send_uv(*a, message_op="mul", **k),
        lambda x, y, s, r: x[s] * y[r],
    ),
    "edge_softmax": Case(
        "edges receivers",
        GRAPH_NAMES,
        lambda *a, **k: jaxce.graph.edge_softmax(*a, out_size=NODES, **k),
        _plain_softmax,
    ),
    "message_passing": Case(
        "edge_kernel nodes edges senders receivers",
        GRAPH_NAMES,
        _learned(jaxce.graph.message_passing),
        lambda w, x, y, s, r: jax.ops.segment_sum(_layer(w, y, x[s], x[r]), r, NODES),
    ),
    "edge_attention": Case(
        "edge_kernel nodes edges senders receivers",
        GRAPH_NAMES,
        _learned(jaxce.graph.edge_attention, lambda values: (values, values)),
        _plain_attention,
    ),
    "Adjacency": Case(
        "nodes edges",
        GRAPH_NAMES,
        lambda x, y, **k: jaxce.graph.send_ue_recv(
            x, y, jaxce.graph.Adjacency(*_ENDS, num_senders=NODES), **k
        ),
        lambda x, y: jax.ops.segment_sum(x[_ENDS[0]] + y, _ENDS[1], NODES),
    ),
}
