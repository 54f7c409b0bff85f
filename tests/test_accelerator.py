"""Every op as a user first runs it: on the default device, precision and chunk size.

    pytest -m accelerator

Each op's value and gradients are compared with a plain formula at full float32 precision. To cover
another op, add a line to `OPS`, and to `OPERANDS` any array that it needs.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxce
from jaxce import graph

pytestmark = [pytest.mark.accelerator, pytest.mark.optimized]

# An error's norm over the result's. By default a GPU rounds the operands of a float32 product to
# 11 bits and a TPU to bfloat16's 8. Each bound allows for several such roundings.
FLOAT32_TOLERANCE = {"cpu": 1e-4, "gpu": 2**-8, "tpu": 2**-6}
BFLOAT16_TOLERANCE = 2**-6

FEATURES, ROWS = 64, 200


class Sizes(NamedTuple):
    """Enough for three default chunks or more, the last of them short."""

    tokens: int
    classes: int
    nodes: int
    edges: int


CPU = Sizes(tokens=3_300, classes=16_001, nodes=400, edges=13_001)
ACCELERATOR = Sizes(tokens=13_100, classes=128_256, nodes=100_000, edges=3_300_001)


def normal(scale=1.0):
    return lambda rng, shape: scale * rng.standard_normal(shape, "float32")


def near_one(rng, shape):
    return 0.5 + rng.random(shape, "float32")


class Operand(NamedTuple):
    shape: tuple[int, ...]
    draw: Callable = normal()
    floating: bool = True


def indices(length, limit, *, ignored=0.0):
    def draw(rng, shape):
        return np.where(rng.random(shape) < ignored, -100, rng.integers(limit, size=shape))

    return Operand((length,), draw, floating=False)


OPERANDS = {
    "hidden": lambda s: Operand((s.tokens, FEATURES)),
    "kernel": lambda s: Operand((FEATURES, s.classes), normal(2 * FEATURES**-0.5)),
    "bias": lambda s: Operand((s.classes,)),
    "teacher_hidden": lambda s: Operand((s.tokens, FEATURES // 2)),
    "teacher_kernel": lambda s: Operand((FEATURES // 2, s.classes), normal(2 * FEATURES**-0.5)),
    "labels": lambda s: indices(s.tokens, s.classes, ignored=0.1),
    "logits": lambda s: Operand((ROWS, s.classes), normal(2)),
    "probs": lambda s: Operand((ROWS, s.classes), lambda *args: near_one(*args) / s.classes),
    "row_labels": lambda s: indices(ROWS, s.classes, ignored=0.1),
    "x": lambda s: Operand((s.nodes, FEATURES)),
    "other_x": lambda s: Operand((s.nodes, FEATURES)),
    "y": lambda s: Operand((s.edges, FEATURES)),
    "weights": lambda s: Operand((s.edges, 1), near_one),
    "edge_kernel": lambda s: Operand((3 * FEATURES, FEATURES), normal((3 * FEATURES) ** -0.5)),
    "senders": lambda s: indices(s.edges, s.nodes),
    "receivers": lambda s: indices(s.edges, s.nodes),
}


def cross_entropy(logits, labels):
    kept = labels != -100
    return kept * optax.softmax_cross_entropy_with_integer_labels(logits, kept * labels)


def mean(losses, labels):
    return losses.sum() / (labels != -100).sum()


def per_token(formula, *arrays):
    """Applies `formula` to each token's rows, a hundred at a time so that the logits fit."""
    return lax.map(jax.checkpoint(lambda rows: formula(*rows)), arrays, batch_size=100)


def head(hidden, kernel, labels):
    return per_token(lambda h, label: cross_entropy(h @ kernel, label), hidden, labels)


def head_with_options(hidden, kernel, bias, labels):
    def formula(h, label):
        logits = 5 * jnp.tanh((h @ kernel + bias) / 5)
        target = optax.smooth_labels(jax.nn.one_hot(label, len(bias)), 0.1)
        loss = optax.softmax_cross_entropy(logits, target) + 1e-2 * jax.nn.logsumexp(logits) ** 2
        return (label != -100) * loss

    return mean(per_token(formula, hidden, labels), labels)


def distillation(divergence):
    def ours(hidden, kernel, *teacher):
        heads = jaxce.LazyLogits(hidden, kernel), jaxce.LazyLogits(*teacher)
        return jaxce.distillation_loss(*heads, divergence=divergence, reduction="mean")

    def plain(hidden, kernel, teacher_hidden, teacher_kernel):
        def formula(h, t):
            q, p = jax.nn.softmax(h @ kernel), jax.nn.softmax(t @ teacher_kernel)
            if divergence == "kl":
                return optax.kl_divergence(jnp.log(q), p)
            return sum(optax.kl_divergence(jnp.log((p + q) / 2), x) for x in (p, q)) / 2

        return per_token(formula, hidden, teacher_hidden).mean()

    return "hidden kernel teacher_hidden teacher_kernel", ours, plain


def drawn_classes(hidden, kernel):
    logits = jaxce.LazyLogits(hidden, kernel, dtype=jnp.bfloat16)
    return jaxce.sample(jax.random.key(0), logits, top_k=8)


def among_the_best(logits, drawn):
    return logits[drawn] - jax.nn.logsumexp(lax.top_k(logits, 8)[0])


def edge_softmax(scores, receivers, nodes):
    weights = jnp.exp(scores)
    return weights / jax.ops.segment_sum(weights, receivers, nodes)[receivers]


def segment_mean(y, receivers, nodes):
    counts = jax.ops.segment_sum(jnp.ones_like(y[:, :1]), receivers, nodes)
    return jax.ops.segment_sum(y, receivers, nodes) / counts


def edge_layer(kernel, *rows):
    return jnp.tanh(jnp.concatenate(rows, axis=1) @ kernel)


def with_score(values):
    return values[:, :1], values


def learned(op, finish=lambda messages: messages):
    def run(kernel, x, y, senders, receivers):
        rows = {"edges": y, "sender_nodes": x, "receiver_nodes": x}
        return op(lambda *rows: finish(edge_layer(kernel, *rows)), senders, receivers, **rows)

    return run


def attention(scores, values, receivers, nodes):
    return jax.ops.segment_sum(edge_softmax(scores, receivers, nodes) * values, receivers, nodes)


class Op(NamedTuple):
    """`ours` and `plain` take the named operands, and return floating arrays."""

    operands: str
    ours: Callable
    plain: Callable
    chunked: bool = True
    dtypes: tuple[str, ...] = ("float32", "bfloat16")


OPS = {
    "linear_cross_entropy, mean": Op(
        "hidden kernel labels",
        functools.partial(jaxce.linear_cross_entropy, reduction="mean"),
        lambda h, w, labels: mean(head(h, w, labels), labels),
    ),
    "linear_cross_entropy, unreduced": Op("hidden kernel labels", jaxce.linear_cross_entropy, head),
    "linear_cross_entropy, with options": Op(
        "hidden kernel bias labels",
        lambda h, w, b, labels: jaxce.linear_cross_entropy(
            h, w, labels, bias=b, soft_cap=5.0, label_smoothing=0.1, z_loss=1e-2, reduction="mean"
        ),
        head_with_options,
        dtypes=("bfloat16",),
    ),
    "distillation_loss, KL": Op(*distillation("kl"), dtypes=("bfloat16",)),
    "distillation_loss, JSD": Op(*distillation("jsd"), dtypes=("float32",)),
    "map_tokens": Op(
        "hidden kernel labels",
        lambda h, w, labels: jaxce.map_tokens(
            cross_entropy, jaxce.LazyLogits(h, w), labels, mask=labels >= 0, reduction="mean"
        ),
        lambda h, w, labels: mean(head(h, w, labels), labels),
        dtypes=("bfloat16",),
    ),
    "log_probs": Op(
        "hidden kernel labels",
        lambda h, w, labels: jaxce.log_probs(jaxce.LazyLogits(h, w), jnp.c_[labels, labels]),
        lambda h, w, labels: -jnp.tile(head(h, w, labels)[:, None], 2),
        dtypes=("bfloat16",),
    ),
    "top_k": Op(
        "hidden kernel",
        lambda h, w: jaxce.top_k(jaxce.LazyLogits(h, w), 8)[0],
        lambda h, w: per_token(lambda row: lax.top_k(jax.nn.log_softmax(row @ w), 8)[0], h),
        dtypes=("bfloat16",),  # Rounding float32 operands would change which classes win.
    ),
    "sample": Op(
        "hidden kernel",
        lambda h, w: drawn_classes(h, w)[0],
        lambda h, w: per_token(
            lambda row, drawn: among_the_best(row @ w, drawn), h, drawn_classes(h, w)[1]
        ),
        dtypes=("bfloat16",),
    ),
    "softmax_cross_entropy": Op(
        "logits row_labels", jaxce.softmax_cross_entropy, cross_entropy, chunked=False
    ),
    "softmax_cross_entropy, soft labels": Op(
        "logits probs", jaxce.softmax_cross_entropy, optax.softmax_cross_entropy, chunked=False
    ),
    "probability_cross_entropy": Op(
        "probs row_labels",
        jaxce.probability_cross_entropy,
        lambda p, labels: (labels != -100) * -jnp.log(p[jnp.arange(ROWS), jnp.maximum(labels, 0)]),
        chunked=False,
    ),
    "label_smooth": Op(
        "probs", jaxce.label_smooth, lambda p: optax.smooth_labels(p, 0.1), chunked=False
    ),
    "send_u_recv, max": Op(
        "x senders receivers",
        functools.partial(graph.send_u_recv, reduce_op="max"),
        lambda x, s, r: jax.ops.segment_max(x[s], r, len(x)),
    ),
    "send_ue_recv, weighted sum": Op(
        "x weights senders receivers",
        functools.partial(graph.send_ue_recv, message_op="mul"),
        lambda x, w, s, r: jax.ops.segment_sum(x[s] * w, r, len(x)),
    ),
    "send_ue_recv, least quotient": Op(
        "x weights senders receivers",
        functools.partial(graph.send_ue_recv, message_op="div", reduce_op="min"),
        # The barrier makes both passes read one copy of the quotients, which they compare.
        lambda x, w, s, r: jax.ops.segment_min(lax.optimization_barrier(x[s] / w), r, len(x)),
        dtypes=("float32",),  # Rounding the quotients to bfloat16 would change which edge wins.
    ),
    "send_uv": Op(
        "x other_x senders receivers",
        functools.partial(graph.send_uv, message_op="mul"),
        lambda x, other, s, r: x[s] * other[r],
    ),
    "segment_reduce, mean": Op(
        "y receivers x",
        lambda y, r, x: graph.segment_reduce(y, r, out_size=len(x), reduce_op="mean"),
        lambda y, r, x: segment_mean(y, r, len(x)),
    ),
    "edge_softmax": Op(
        "y receivers x",
        lambda y, r, x: graph.edge_softmax(y, r, out_size=len(x)),
        lambda y, r, x: edge_softmax(y, r, len(x)),
    ),
    "send_ue_recv, with an Adjacency": Op(
        "x weights senders receivers adjacency",
        lambda x, w, s, r, adjacency: graph.send_ue_recv(x, w, adjacency, message_op="mul"),
        lambda x, w, s, r, _: jax.ops.segment_sum(x[s] * w, r, len(x)),
        chunked=False,  # Sorted into bundles, these edges fit one chunk of a GPU.
    ),
    "message_passing": Op(
        "edge_kernel x y senders receivers",
        learned(graph.message_passing),
        lambda k, x, y, s, r: jax.ops.segment_sum(edge_layer(k, y, x[s], x[r]), r, len(x)),
    ),
    "edge_attention": Op(
        "edge_kernel x y senders receivers",
        learned(graph.edge_attention, with_score),
        lambda k, x, y, s, r: attention(*with_score(edge_layer(k, y, x[s], x[r])), r, len(x)),
    ),
}
CASES = [(name, dtype) for name, op in OPS.items() for dtype in op.dtypes]


@functools.cache
def drawn(name, sizes):
    operand = OPERANDS[name](sizes)
    return operand.draw(np.random.default_rng(list(name.encode())), operand.shape)


def concrete_operand(name, sizes, dtype):
    if name == "adjacency":
        ends = drawn("senders", sizes), drawn("receivers", sizes)
        return graph.Adjacency(*ends, num_senders=sizes.nodes)
    floating = OPERANDS[name](sizes).floating
    return jnp.asarray(drawn(name, sizes)).astype(dtype if floating else "int32")


def abstract_operands(op, sizes, dtype):
    operands = (OPERANDS[name](sizes) for name in op.operands.split())
    return [jax.ShapeDtypeStruct(x.shape, dtype if x.floating else "int32") for x in operands]


def value_and_gradients(function, operands, cotangent):
    value, backward = jax.vjp(function, *operands)
    gradients = backward(jax.tree.map(lambda c, v: c.astype(v.dtype), cotangent, value))
    return [x for x in jax.tree.leaves((value, gradients)) if x.dtype != jax.dtypes.float0]


def widened(array):
    return array.astype("float32") if jnp.issubdtype(array.dtype, jnp.floating) else array


@jax.jit(static_argnums=0)
def errors(plain, results, operands, cotangent):
    """The norm of each result's error, and that of the right result."""
    expected = value_and_gradients(plain, jax.tree.map(widened, operands), cotangent)
    assert [x.shape for x in results] == [x.shape for x in expected]
    norm = jnp.linalg.norm
    return [(norm(widened(x) - y), norm(y)) for x, y in zip(results, expected, strict=True)]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_value_and_gradients(name, dtype):
    op, platform = OPS[name], jax.default_backend()
    sizes = CPU if platform == "cpu" else ACCELERATOR
    operands = [concrete_operand(operand, sizes, dtype) for operand in op.operands.split()]
    rng = np.random.default_rng(0)
    cotangent = jax.tree.map(  # Small odd integers, which are not 0 and are exact in any dtype.
        lambda x: jnp.asarray(2 * rng.integers(-2, 2, x.shape, "int8") + 1),
        jax.eval_shape(op.ours, *operands),
    )
    with jax.default_matmul_precision(None):
        results = jax.jit(value_and_gradients, static_argnums=0)(op.ours, operands, cotangent)

    tolerance = BFLOAT16_TOLERANCE if dtype == "bfloat16" else FLOAT32_TOLERANCE[platform]
    for i, (error, norm) in enumerate(errors(op.plain, results, operands, cotangent)):
        assert float(error) <= tolerance * float(norm), f"result {i}, of the value and gradients"


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.chunked])
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_the_sizes_take_several_chunks(name, platform):
    """Lowering needs no device, so any machine notices a default that outgrows `Sizes`."""
    op = OPS[name]
    operands = abstract_operands(op, CPU if platform == "cpu" else ACCELERATOR, op.dtypes[0])
    lowered = jax.jit(op.ours).trace(*operands).lower(lowering_platforms=(platform,))
    assert "stablehlo.while" in lowered.as_text()
