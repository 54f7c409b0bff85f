"""Random graphs, and the graph ops as NumPy loops over edges with gradients derived by hand."""

import jax
import numpy as np

# For each message op: its value, and its derivatives to either side.
OPS = {
    "add": lambda a, b: (a + b, 1.0, 1.0),
    "sub": lambda a, b: (a - b, 1.0, -1.0),
    "mul": lambda a, b: (a * b, b, a),
    "div": lambda a, b: (a / b, 1 / b, -a / b**2),
}


def random_graph(rng, x_features, y_features, nodes=7, edges=24):
    """A graph with an isolated node, a self loop, a repeated edge, ties, and junk on padding."""
    senders = rng.integers(nodes, size=edges)
    receivers = rng.integers(nodes - 1, size=edges)
    senders[0] = receivers[0]
    x = rng.integers(-2, 3, size=(nodes, *x_features)).astype(np.float32)
    # Powers of two make every message exact, so float64 sees the ties that float32 does.
    y = rng.choice([-2, -1, 0.5, 1, 2], size=(edges, *y_features)).astype(np.float32)
    senders[2], receivers[2], y[2] = senders[1], receivers[1], y[1]
    senders[3:7], receivers[3:7] = [-5, 0, 99, 1], [-1, nodes, -nodes, 1000]
    y[3], y[4], y[5] = np.nan, 0, np.inf
    order = rng.permutation(edges)
    return x, y[order], senders[order].astype(np.int32), receivers[order].astype(np.int32)


def send_ue_recv(x, y, senders, receivers, cotangent, message_op, reduce_op, ties="split"):
    x, y = np.float64(x), np.float64(y)
    out, grad_x, grad_y = np.zeros(cotangent.shape), np.zeros(x.shape), np.zeros(y.shape)
    for node in range(len(out)):
        incoming = np.flatnonzero(receivers == node)
        if not len(incoming):
            continue
        terms = [OPS[message_op](x[senders[e]], y[e]) for e in incoming]
        messages = np.array([term[0] for term in terms])
        out[node] = getattr(np, reduce_op)(messages, axis=0)
        shares = np.ones(messages.shape) if reduce_op in ("sum", "mean") else messages == out[node]
        if reduce_op == "mean" or (reduce_op != "sum" and ties == "split"):
            shares = shares / shares.sum(0)
        for e, share, (_, to_x, to_y) in zip(incoming, shares, terms, strict=True):
            grad_x[senders[e]] += _sum_to(cotangent[node] * share * to_x, x.shape[1:])
            grad_y[e] += _sum_to(cotangent[node] * share * to_y, y.shape[1:])
    return out, grad_x, grad_y


def send_uv(x, y, senders, receivers, cotangent, message_op):
    x, y = np.float64(x), np.float64(y)
    out, grad_x, grad_y = np.zeros(cotangent.shape), np.zeros(x.shape), np.zeros(y.shape)
    for e, (s, r) in enumerate(zip(senders, receivers, strict=True)):
        if 0 <= r < len(y):
            message, to_x, to_y = OPS["mul" if message_op == "dot" else message_op](x[s], y[r])
            out[e] = message.sum(-1, keepdims=True) if message_op == "dot" else message
            g = np.broadcast_to(cotangent[e], np.shape(message))
            grad_x[s] += _sum_to(g * to_x, x.shape[1:])
            grad_y[r] += _sum_to(g * to_y, y.shape[1:])
    return out, grad_x, grad_y


def edge_softmax(scores, receivers, cotangent, out_size):
    out, grad = np.zeros(scores.shape), np.zeros(scores.shape)
    for node in range(out_size):
        incoming = receivers == node
        weights = np.exp(np.float64(scores[incoming]))
        out[incoming] = p = weights / weights.sum(0)
        grad[incoming] = p * (cotangent[incoming] - (p * cotangent[incoming]).sum(0))
    return out, grad


def sized(op, **options):
    """`op` with its `out_size` stated, so that a random graph's far receivers are padding."""
    return lambda x, *args, **how: op(x, *args, out_size=len(x), **options, **how)


def with_gradients(op, count=2):
    """Maps `op`'s arguments and a cotangent to its value and its first `count` gradients."""

    def run(*args):
        out, transpose = jax.vjp(lambda *a: op(*a, *args[count:-1]), *args[:count])
        return out, *transpose(args[-1])

    return run


def assert_close(got, want, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def _sum_to(gradient, shape):
    gradient = np.sum(gradient, axis=tuple(range(np.ndim(gradient) - len(shape))))
    return np.sum(gradient, axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)
