"""What people write without jaxce: the baselines of the benchmarks and of the compile report.

A formula has several usual spellings, whose costs differ by device. jaxce is compared with the
fastest. Each casts after the product, so the backward products keep the operands' dtype.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

CROSS_ENTROPY = ("integer labels", "one-hot", "log_softmax", "shifted")
DIVERGENCE = ("log_softmax", "softmax", "shifted")
SELECTION = ("logsumexp", "logsumexp, late cast", "log_softmax")


def cross_entropy(
    spelling: str,
    logits: jax.Array,
    labels: jax.Array,
    soft_cap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> jax.Array:
    """Each token's loss, in a spelling from `CROSS_ENTROPY`. Options are named as jaxce's are."""
    logits = logits.astype(jnp.float32)
    if soft_cap is not None:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    if spelling == "shifted":
        peak, s, _, total = _shifted(logits)
        target = (1 - label_smoothing) * _at(s, labels)
        loss = jnp.log(total) - (
            target + label_smoothing * s.mean(-1) if label_smoothing else target
        )
        return loss + z_loss * (peak + jnp.log(total)) ** 2 if z_loss else loss
    if spelling == "one-hot":
        targets = jax.nn.one_hot(labels, logits.shape[-1])
        if label_smoothing:
            targets = optax.smooth_labels(targets, label_smoothing)
        loss = optax.softmax_cross_entropy(logits, targets)
    else:
        if spelling == "integer labels":
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            uniform = jax.nn.logsumexp(logits, -1) - logits.mean(-1)
        else:
            log_p = jax.nn.log_softmax(logits)
            loss, uniform = -jnp.take_along_axis(log_p, labels[:, None], -1)[:, 0], -log_p.mean(-1)
        if label_smoothing:
            loss = (1 - label_smoothing) * loss + label_smoothing * uniform
    return loss + z_loss * jax.nn.logsumexp(logits, -1) ** 2 if z_loss else loss


def divergence(spelling: str, student: jax.Array, teacher: jax.Array, kind: str) -> jax.Array:
    """Each token's `"kl"`, or its `"jsd"` with equal shares, in a spelling from `DIVERGENCE`."""
    student, teacher = student.astype(jnp.float32), teacher.astype(jnp.float32)
    if spelling == "shifted" and kind == "kl":
        (_, s_q, _, total_q), (_, s_p, e_p, total_p) = _shifted(student), _shifted(teacher)
        return (e_p * (s_p - s_q)).sum(-1) / total_p + jnp.log(total_q / total_p)
    log_q, log_p = jax.nn.log_softmax(student), jax.nn.log_softmax(teacher)
    if spelling == "softmax":
        q, p = jax.nn.softmax(student), jax.nn.softmax(teacher)
        if kind == "kl":
            return optax.kl_divergence(log_q, p)
        log_m = jnp.log((p + q) / 2)
        return (optax.kl_divergence(log_m, p) + optax.kl_divergence(log_m, q)) / 2

    def kl(log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)

    if kind == "kl":
        return kl(log_p, log_q)
    log_m = jnp.logaddexp(log_p, log_q) - jnp.log(2)
    return (kl(log_p, log_m) + kl(log_q, log_m)) / 2


def log_probs(spelling: str, logits: jax.Array, ids: jax.Array) -> jax.Array:
    scores, offset = _scores(spelling, logits)
    return jnp.take_along_axis(scores, ids, -1).astype(jnp.float32) - offset


def top_k(spelling: str, logits: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    scores, offset = _scores(spelling, logits)
    values, ids = lax.top_k(scores, k)
    return values.astype(jnp.float32) - offset, ids


def _scores(spelling: str, logits: jax.Array) -> tuple[jax.Array, jax.Array | float]:
    """What a spelling from `SELECTION` picks from, and what it then subtracts."""
    wide = logits.astype(jnp.float32)
    if spelling == "log_softmax":
        return jax.nn.log_softmax(wide), 0.0
    return wide if spelling == "logsumexp" else logits, jax.nn.logsumexp(wide, -1, keepdims=True)


def _shifted(logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The maximum, the logits less it, their exponentials, and the sum of those."""
    peak = lax.stop_gradient(logits.max(-1))
    s = logits - peak[..., None]
    return peak, s, jnp.exp(s), jnp.exp(s).sum(-1)


def _at(x: jax.Array, ids: jax.Array) -> jax.Array:
    """Each row's entry at its id, as a masked sum, whose gradient needs no scatter."""
    return jnp.where(
        lax.broadcasted_iota(ids.dtype, x.shape, x.ndim - 1) == ids[..., None], x, 0
    ).sum(-1)


def over_tokens(tile: int | None, function: Callable[..., Any], *arrays: jax.Array) -> Any:
    """`function(*arrays)`: whole if `tile` is None, and otherwise on `tile` tokens at a time.

    That is a `scan` under `jax.checkpoint`, the usual way to bound a head's memory. `tile` must
    divide the number of tokens, which is each array's first axis.
    """
    if tile is None:
        return function(*arrays)
    step = jax.checkpoint(lambda _, tiles: (None, function(*tiles)), prevent_cse=False)
    _, results = lax.scan(step, None, [x.reshape(-1, tile, *x.shape[1:]) for x in arrays])
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)


def mean_over_tokens(
    tile: int | None, eagerly: bool, function: Callable[..., Any], weights: Any, *arrays: jax.Array
) -> jax.Array:
    """The mean of `function(weights, *arrays)`, by `over_tokens` or else `eagerly`.

    That is a `scan` which forms the gradients to `weights` and to the first array in its forward
    pass, and adds the former up in their own dtype.
    """
    if not eagerly:
        return over_tokens(tile, functools.partial(function, weights), *arrays).mean()

    def forward(weights: Any, first: jax.Array) -> Any:
        def step(sums: Any, tiles: Any) -> Any:
            share = jax.value_and_grad(lambda *x: function(*x).sum() / len(first), (0, 1))
            value, (d_weights, d_first) = share(weights, *tiles)
            return jax.tree.map(jnp.add, sums, (value, d_weights)), d_first

        zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, weights)
        tiles = [x.reshape(-1, tile, *x.shape[1:]) for x in (first, *arrays[1:])]
        (value, d_weights), d_first = lax.scan(step, zeros, tiles)
        return value, (d_weights, d_first.reshape(first.shape))

    mean = jax.custom_vjp(lambda *operands: forward(*operands)[0])
    mean.defvjp(forward, lambda saved, g: jax.tree.map(lambda x: g.astype(x.dtype) * x, saved))
    return mean(weights, arrays[0])


def ppo(logits: jax.Array, action: jax.Array, old: jax.Array, advantage: jax.Array) -> jax.Array:
    """One token's clipped objective, with an entropy bonus."""
    _, s, e, total = _shifted(logits)
    entropy = jnp.log(total) - (e * s).sum() / total
    return _clipped(_at(s, action) - jnp.log(total) - old, advantage) - 0.01 * entropy


def log_softmax_ppo(
    logits: jax.Array, action: jax.Array, old: jax.Array, advantage: jax.Array
) -> jax.Array:
    """The same, as it is usually written."""
    log_p = jax.nn.log_softmax(logits)
    return _clipped(log_p[action] - old, advantage) + 0.01 * (jnp.exp(log_p) * log_p).sum()


def one_hot_ppo(
    logits: jax.Array, action: jax.Array, old: jax.Array, advantage: jax.Array
) -> jax.Array:
    """The same without the bonus, in the spelling that costs dense code least."""
    log_p = (jax.nn.log_softmax(logits) * jax.nn.one_hot(action, len(logits))).sum()
    return _clipped(log_p - old, advantage)


def _clipped(log_ratio: jax.Array, advantage: jax.Array) -> jax.Array:
    ratio = jnp.exp(log_ratio)
    return -jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)


def top_p_by_sort(logits: jax.Array, top_p: float) -> jax.Array:
    """The logits, with `-inf` outside the nucleus."""
    ordered = jnp.sort(logits, descending=True, stable=False)
    probs = jax.nn.softmax(ordered)
    least = ordered.min(-1, keepdims=True, initial=jnp.inf, where=probs.cumsum(-1) - probs < top_p)
    return jnp.where(logits >= least, logits, -jnp.inf)


def top_p_by_bisection(logits: jax.Array, top_p: float) -> jax.Array:
    """The same, from the 30 bits of the least probability that is kept."""
    probs = jax.nn.softmax(logits)

    def next_bit(i: jax.Array, found: jax.Array) -> jax.Array:
        tried = found + (2**29 >> i)
        held = probs.sum(-1, keepdims=True, where=probs >= tried.view(jnp.float32))
        return jnp.where(held >= top_p, tried, found)

    least = jax.lax.fori_loop(0, 30, next_bit, jnp.zeros((len(probs), 1), jnp.int32))
    return jnp.where(probs >= least.view(jnp.float32), logits, -jnp.inf)
