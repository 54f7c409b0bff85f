"""Every op under pairs of JAX's transforms, beside the same formula in plain JAX.

A custom derivative can be right by itself and wrong under another transform. Before JAX 0.12, for
example, linearizing a `scan` replaces a `custom_jvp` by its body.

A seeded sample runs by default, and JAXCE_EXHAUSTIVE=1 runs the whole table. To cover another op,
add a line to `OPS`.
"""

import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import log_softmax, softmax
from jax.ops import segment_max, segment_min, segment_sum

import jaxce
from jaxce import graph
from tests.tables import EXHAUSTIVE, PUBLIC_OPS

# Each op is a function of `x`, with a row for each token or node, and of the weights `w`.
ROWS, FEATURES, CLASSES, EDGES = 7, 3, 5, 17
SEVERAL_CHUNKS, ONE_CHUNK = 3, EDGES  # Chunk sizes. The last of several chunks is short.

rng = np.random.default_rng(0)
X = rng.standard_normal((ROWS, FEATURES), "float32")
W = rng.standard_normal((CLASSES, FEATURES), "float32")
LABELS = np.array([0, 3, -100, 1, 2, 3, 0])
IDS = np.stack([LABELS, LABELS[::-1]], 1)
BIAS = np.float32([0, 0, 0, 0, -np.inf])  # It masks the last class, which is no token's label.

# Every node has an incoming edge, and the last edge is padding.
S = rng.integers(ROWS, size=EDGES)
R = np.append(rng.permutation(EDGES - 1) % ROWS, -1)
ADJACENCY = graph.Adjacency(S, R, num_senders=ROWS)


def mixed(tree, shape=X.shape):
    """An array in which each entry depends on every entry of `tree`."""
    flat = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])
    matrix = np.random.default_rng(1).standard_normal((flat.size, np.prod(shape)), "float32")
    return (flat @ (matrix / flat.size**0.5)).reshape(shape)


def logits(x, w):
    return x @ w.T


def lazy(x, w, **fields):
    return jaxce.LazyLogits(x, w.T, **fields)


def picked(values, ids=LABELS[:, None]):
    return (ids >= 0) * jnp.take_along_axis(values, ids.clip(0), 1)


def cross_entropy(z):
    return -picked(log_softmax(z))


def mean_cross_entropy(z):
    return cross_entropy(z).sum() / (LABELS >= 0).sum()


def cap(x):
    return 2 + jnp.sin(x[0, 0])


def scaled_norm(logits, row, scale):
    """It has no derivative at 0."""
    return jnp.linalg.norm(softmax(scale * logits)[:FEATURES] * row)


def kl(q, p):
    return (p * jnp.log(p / q)).sum(1)


def jsd(q, p):
    return (kl((p + q) / 2, p) + kl((p + q) / 2, q)) / 2


def edge_rows(x, w):
    """Between 1 and 3, so that they are safe to divide by."""
    return 2 + jnp.sin(mixed((x, w), (EDGES, FEATURES)))


def segment_mean(messages):
    return segment_sum(messages, R, ROWS) / np.bincount(R[:-1])[:, None]


def segment_softmax(scores):
    return jnp.exp(scores) / segment_sum(jnp.exp(scores), R, ROWS)[R]


def message(w, edge, sender, receiver):
    return jnp.sin((edge * sender + receiver) @ w.T)


def messages(x, w):
    return message(w, edge_rows(x, w), x[S], x[R])


def with_score(values):
    return values[:, :1], values[:, 1:]


def attention(scores, values):
    return segment_sum(segment_softmax(scores) * values, R, ROWS)


class Op(NamedTuple):
    """`ours(x, w, chunk_size)` and `plain(x, w)` return the same floating entries, in any shape."""

    ours: Callable
    plain: Callable
    tolerance: float = 2e-4  # Of an error's norm, after two layers and two derivatives in float32.


def capped_cross_entropy(x, w):
    return cross_entropy(cap(x) * jnp.tanh(logits(x, w[:-1]) / cap(x)))


def distillation(form, divergence):
    def heads(form, x, w):
        return form(x, w), form(jnp.cos(x), w[::-1])

    return Op(
        lambda x, w, n: jaxce.distillation_loss(
            *heads(form, x, w), divergence=divergence.__name__, chunk_size=n
        ),
        lambda x, w: divergence(*map(softmax, heads(logits, x, w))),
    )


def log_probs(form):
    return Op(
        lambda x, w, n: jaxce.log_probs(form(x, w), IDS, chunk_size=n),
        lambda x, w: picked(log_softmax(logits(x, w)), IDS),
    )


def top_k(form):
    return Op(
        lambda x, w, n: jaxce.top_k(form(x, w), 2, chunk_size=n)[0],
        lambda x, w: lax.top_k(log_softmax(logits(x, w)), 2)[0],
    )


def sample(form):
    def draw(x, w, n=None):
        return jaxce.sample(jax.random.key(0), form(x, w), top_k=3, chunk_size=n)

    def plain(x, w):
        """It takes only the drawn ids from our op."""
        ids, z = draw(*lax.stop_gradient((x, w)))[1][:, None], logits(x, w)
        return picked(z, ids)[:, 0] - jax.nn.logsumexp(lax.top_k(z, 3)[0], 1)

    return Op(lambda x, w, n: draw(x, w, n)[0], plain)


def learned(op, plain, finish=lambda messages: messages, **options):
    def ours(x, w, n):
        rows = {"edges": edge_rows(x, w), "sender_nodes": x, "receiver_nodes": x}
        return op(lambda *rows: finish(message(w, *rows)), S, R, chunk_size=n, **rows, **options)

    return Op(ours, lambda x, w: plain(finish(messages(x, w))))


def send_ue_recv(message_op, reduce_op, ends=(S, R)):
    return lambda x, w, n: graph.send_ue_recv(
        x, edge_rows(x, w), *ends, message_op=message_op, reduce_op=reduce_op, chunk_size=n
    )


OPS = {
    "softmax_cross_entropy, mean": Op(
        lambda x, w, n: jaxce.softmax_cross_entropy(logits(x, w), LABELS, reduction="mean"),
        lambda x, w: mean_cross_entropy(logits(x, w)),
    ),
    "softmax_cross_entropy, capped and masked": Op(
        lambda x, w, n: jaxce.softmax_cross_entropy(
            logits(x, w) + BIAS[None], LABELS, soft_cap=cap(x)
        ),
        capped_cross_entropy,
    ),
    "softmax_cross_entropy, lazy, capped and masked": Op(
        lambda x, w, n: jaxce.softmax_cross_entropy(
            lazy(x, w, bias=BIAS), LABELS, soft_cap=cap(x), chunk_size=n
        ),
        capped_cross_entropy,
    ),
    "linear_cross_entropy, mean": Op(
        lambda x, w, n: jaxce.linear_cross_entropy(x, w.T, LABELS, reduction="mean", chunk_size=n),
        lambda x, w: mean_cross_entropy(logits(x, w)),
    ),
    "linear_cross_entropy, float16 products": Op(
        lambda x, w, n: jaxce.linear_cross_entropy(x, w.T, LABELS, dtype="float16", chunk_size=n),
        lambda x, w: cross_entropy(logits(x, w)),
        tolerance=2e-2,  # Each product rounds its operands to 11 bits, and the formula does not.
    ),
    "distillation_loss, KL": distillation(logits, kl),
    "distillation_loss, lazy, KL": distillation(lazy, kl),
    "distillation_loss, lazy, JSD": distillation(lazy, jsd),
    "log_probs": log_probs(logits),
    "log_probs, lazy": log_probs(lazy),
    "top_k": top_k(logits),
    "top_k, lazy": top_k(lazy),
    "sample": sample(logits),
    "sample, lazy": sample(lazy),
    "map_tokens": Op(
        lambda x, w, n: jaxce.map_tokens(
            scaled_norm, lazy(x, w), x, shared={"scale": cap(x)}, mask=LABELS >= 0, chunk_size=n
        ),
        lambda x, w: (LABELS >= 0) * jax.vmap(scaled_norm, (0, 0, None))(logits(x, w), x, cap(x)),
    ),
    "probability_cross_entropy": Op(
        lambda x, w, n: jaxce.probability_cross_entropy(softmax(logits(x, w)), LABELS),
        lambda x, w: cross_entropy(logits(x, w)),
    ),
    "label_smooth": Op(
        lambda x, w, n: jaxce.label_smooth(softmax(logits(x, w)), 0.25),
        lambda x, w: 0.75 * softmax(logits(x, w)) + 0.25 / CLASSES,
    ),
    "materialize": Op(
        lambda x, w, n: lazy(x, w, num_classes=CLASSES - 1).materialize()[:, :-1],
        lambda x, w: logits(x, w[:-1]),
    ),
    "send_u_recv, max": Op(
        lambda x, w, n: graph.send_u_recv(logits(x, w), S, R, reduce_op="max", chunk_size=n),
        lambda x, w: segment_max(logits(x, w)[S], R, ROWS),
    ),
    "send_ue_recv, sum of products": Op(
        send_ue_recv("mul", "sum"), lambda x, w: segment_sum(x[S] * edge_rows(x, w), R, ROWS)
    ),
    "send_ue_recv, least quotient": Op(
        send_ue_recv("div", "min"),
        # The barrier makes both passes read one copy of the quotients, which they compare.
        lambda x, w: segment_min(lax.optimization_barrier(x[S] / edge_rows(x, w)), R, ROWS),
    ),
    "send_ue_recv, mean over an Adjacency": Op(
        send_ue_recv("mul", "mean", [ADJACENCY]), lambda x, w: segment_mean(x[S] * edge_rows(x, w))
    ),
    "send_uv": Op(
        lambda x, w, n: graph.send_uv(x, mixed(w), S, R, message_op="mul", chunk_size=n)[:-1],
        lambda x, w: (x[S] * mixed(w)[R])[:-1],
    ),
    "segment_reduce, mean": Op(
        lambda x, w, n: graph.segment_reduce(
            edge_rows(x, w), R, out_size=ROWS, reduce_op="mean", chunk_size=n
        ),
        lambda x, w: segment_mean(edge_rows(x, w)),
    ),
    "edge_softmax": Op(
        lambda x, w, n: graph.edge_softmax(edge_rows(x, w), R, out_size=ROWS, chunk_size=n)[:-1],
        lambda x, w: segment_softmax(edge_rows(x, w))[:-1],
    ),
    "message_passing, sum": learned(graph.message_passing, lambda m: segment_sum(m, R, ROWS)),
    "message_passing, max": learned(
        graph.message_passing,
        lambda m: segment_max(lax.optimization_barrier(m), R, ROWS),
        reduce_op="max",
    ),
    "edge_attention": learned(graph.edge_attention, lambda pair: attention(*pair), with_score),
}


# Each transform takes a function of `x` and `w`, and returns another.


def energy(f):
    return lambda x, w: jnp.sin(mixed(f(x, w))).sum()


def grad(f):
    return jax.value_and_grad(energy(f), (0, 1))


def grad_of_grad(f):
    """The outer loss reads the value as well as the gradients, as a force field's does."""

    def outer(x, w):
        inner = grad(f)(x, w)
        return sum((leaf**2).sum() for leaf in jax.tree.leaves(inner)), inner

    return jax.grad(outer, (0, 1), has_aux=True)


def hessian(f):
    return jax.hessian(energy(f))


def jvp(f):
    return lambda x, w: jax.jvp(f, (x, w), (x * x, w * w))[1]


def scan(f):
    """Two layers that share their weights."""
    return lambda x, w: lax.scan(lambda x, _: (mixed(f(x, w)), None), x, length=2)[0]


def vmap(f):
    return lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, -x]), w)


def cond(f):
    """The predicate is traced, and true at `X`."""
    return lambda x, w: lax.cond(jnp.vdot(x, X) > 0, lambda: mixed(f(x, w)), lambda: x)


# The outer transform, the inner, and the chunk size. `grad_of_grad` returns `grad`'s results too.
PAIRS = [
    (grad_of_grad, scan, SEVERAL_CHUNKS),
    (grad_of_grad, scan, ONE_CHUNK),  # No loop of ours then stands between the scan and our rules.
    (grad_of_grad, vmap, SEVERAL_CHUNKS),
    (grad_of_grad, jax.checkpoint, SEVERAL_CHUNKS),
    (grad_of_grad, cond, SEVERAL_CHUNKS),
    (hessian, scan, SEVERAL_CHUNKS),
    (jvp, vmap, SEVERAL_CHUNKS),
    (vmap, grad, SEVERAL_CHUNKS),
    (scan, grad, SEVERAL_CHUNKS),
]


def cases():
    """By default, each pair takes one of the ops."""
    sampler = random.Random(0)
    for outer, inner, size in PAIRS:
        for name in OPS if EXHAUSTIVE else [sampler.choice(list(OPS))]:
            label = f"{outer.__name__}_of_{inner.__name__}-chunks_of_{size}-{name}"
            yield pytest.param(OPS[name], outer, inner, size, id=label)


# The formulas are not under test, so they skip the tuning of their machine code.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@pytest.mark.parametrize(("op", "outer", "inner", "chunk_size"), list(cases()))
def test_an_op_agrees_with_plain_jax(op, outer, inner, chunk_size):
    actual = jax.jit(outer(inner(lambda x, w: op.ours(x, w, chunk_size))))(X, W)
    expected = quick_jit(outer(inner(op.plain)))(X, W)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        error = np.linalg.norm(np.ravel(got) - np.ravel(want)) / np.linalg.norm(want)
        assert error < op.tolerance


def test_every_public_op_is_in_the_table():
    assert {name.partition(",")[0] for name in OPS} >= PUBLIC_OPS
