"""The definition of the loss in plain `jax.numpy`, sharing no mathematics with the tuned path."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._losses.results import NO_PREDICTION, Results, deliver, reduce, result_dims
from jaxce._losses.terms import OUT_OF_RANGE, Settings, Terms, prepare
from jaxce._sharding.launch import distribute, gather
from jaxce._sharding.loss_rules import CLASSES


@functools.partial(jax.jit, static_argnames=("settings", "axis"))
def softmax_cross_entropy(logits: jax.Array, terms: Terms, settings: Settings, axis: int) -> Any:
    logits, terms, whole = _whole(jnp.moveaxis(logits, axis, -1), terms, settings, axis)
    return _deliver(_definition(logits.astype(settings.dtype), terms, whole), whole, settings, axis)


@functools.partial(jax.jit, static_argnames=("settings", "dtype", "precision"))
def linear_cross_entropy(
    hidden: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    terms: Terms,
    settings: Settings,
    dtype: np.dtype,
    precision: Any,
) -> Any:
    (hidden, kernel, bias), terms, whole = _whole((hidden, kernel, bias), terms, settings, -1)
    real = settings.num_classes
    logits = jnp.dot(
        jnp.where(terms.kept[..., None], hidden, 0).astype(dtype).astype(settings.dtype),
        kernel[:, :real].astype(dtype).astype(settings.dtype),
        precision=precision,
    )
    if bias is not None:
        logits += lax.broadcast_to_rank(bias[:real], logits.ndim).astype(settings.dtype)
    return _deliver(_definition(logits, terms, whole), whole, settings, -1)


def _definition(logits: jax.Array, terms: Terms, settings: Settings) -> Results:
    real, kept = settings.num_classes, terms.kept

    def per_class(given: jax.Array | None, default: float) -> jax.Array:
        row = jnp.full(real, default, logits.dtype) if given is None else given[:real]
        return lax.broadcast_to_rank(row, logits.ndim)

    def shaped(logits: jax.Array) -> jax.Array:
        x = jnp.where(jnp.isneginf(logits), 0, logits)
        x = x if terms.soft_cap is None else terms.soft_cap * jnp.tanh(x / terms.soft_cap)
        x = x if terms.temperature is None else x / terms.temperature
        return jnp.where(jnp.isneginf(logits), -jnp.inf, x)

    def expectation(p: jax.Array, log_q: jax.Array) -> jax.Array:
        return jnp.sum(p * jnp.where(jnp.isneginf(log_q) & (p == 0), 0, log_q), -1)

    x = shaped(jnp.where(kept[..., None], logits[..., :real], 0))
    log_softmax, logsumexp = jax.nn.log_softmax(x), jax.nn.logsumexp(x, -1)
    class_weights = per_class(terms.class_weights, 1)
    weights = jnp.where(kept, 1 if terms.weights is None else terms.weights, 0).astype(x.dtype)
    if terms.soft:
        target = jnp.where(kept[..., None], terms.labels[..., :real], 0).astype(x.dtype)
        counted = weights
    else:
        target = jax.nn.one_hot(terms.labels, real, dtype=x.dtype)
        bad = kept & (terms.labels == OUT_OF_RANGE)
        counted = weights * jnp.where(bad, 1, jnp.sum(class_weights * target, -1))
        target = jnp.where(bad[..., None], jnp.nan, target)
    smoothing = 0 if terms.label_smoothing is None else terms.label_smoothing
    t = (1 - smoothing) * target + smoothing * per_class(terms.prior, 1 / real)
    loss = -expectation(class_weights * t, log_softmax)
    if terms.z_loss is not None:
        loss += terms.z_loss * logsumexp**2

    padding = [(0, 0)] * kept.ndim + [(0, settings.columns - real)]
    entropy = -expectation(jnp.exp(log_softmax), log_softmax)
    prediction = jnp.argmax(x, -1).astype(jnp.int32)
    extras = {
        "softmax": jnp.pad(jax.nn.softmax(shaped(logits[..., :real])), padding),
        "logsumexp": jnp.where(kept, logsumexp, 0),
        "entropy": jnp.where(kept, entropy, 0),
        "prediction": jnp.where(kept & jnp.isfinite(logsumexp), prediction, NO_PREDICTION),
    }
    asked = {name: value for name, value in extras.items() if name in settings.extras}
    return Results(jnp.where(kept, weights * loss, 0), counted, **asked)


def _whole(
    operands: Any, terms: Terms, settings: Settings, axis: int
) -> tuple[Any, Terms, Settings]:
    """The same call with nothing split, except by the caller's `shard_map`."""
    placement = settings.placement
    placement.check_whole(CLASSES)
    whole = dataclasses.replace(settings, placement=dataclasses.replace(placement, split=()))
    return gather(placement, operands), prepare(terms, whole, axis), whole


def _deliver(results: Results, whole: Settings, settings: Settings, axis: int) -> Any:
    results = distribute(settings.placement, reduce(results, whole), result_dims(settings))
    return deliver(results, settings, axis)
