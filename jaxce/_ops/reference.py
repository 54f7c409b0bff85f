"""The ops' definitions in plain `jax.numpy`.

They share only the argument checks with the tuned paths: no formula, no masking and no reduction.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core import products
from jaxce._logits.call import Call
from jaxce._logits.columns import NO_CLASS
from jaxce._logits.fsdp import with_all_rows
from jaxce._logits.heads import Head
from jaxce._logits.projection import Projection
from jaxce._logits.targets import IGNORED, OUT_OF_RANGE, Arguments
from jaxce._ops.extras import Extras, Returned
from jaxce._ops.signatures import TopK
from jaxce._sharding.launch import distribute, gather
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.varying import psum


@functools.partial(jax.jit, static_argnames="call")
def cross_entropy(head: Head, arguments: Arguments, call: Call) -> Returned:
    whole = _Whole([head], arguments, call)
    given, real = whole.given, call.num_classes

    def per_class(name: str, default: jax.Array | int) -> jax.Array:
        row = given[name].ravel()[:real] if name in given else jnp.full(real, default, call.dtype)
        return lax.broadcast_to_rank(row, x.ndim)

    x = whole.shaped(whole.logits(0), "soft_cap")
    class_weights = per_class("class_weights", 1)
    if "soft_labels" in given:
        soft = jnp.moveaxis(given["soft_labels"], call.axis, -1)[..., :real]
        target, counted = jnp.where(whole.kept[..., None], soft, 0), None
    else:
        target = jax.nn.one_hot(given["labels"], real, dtype=call.dtype)
        counted = jnp.where(whole.bad, 1, jnp.sum(class_weights * target, -1))
        target = jnp.where(whole.bad[..., None], jnp.nan, target)
    smoothing = given.get("label_smoothing", 0)
    t = (1 - smoothing) * target + smoothing * per_class("prior", 1 / jnp.asarray(real, x.dtype))
    loss = -_expectation(class_weights * t, jax.nn.log_softmax(x))
    if "z_loss" in given:
        loss += given["z_loss"] * jax.nn.logsumexp(x, -1) ** 2
    extras = _row_extras(x)
    if "softmax" in call.extras:
        softmax = jax.nn.softmax(whole.shaped(whole.logits(0, every_row=True), "soft_cap"))
        extras["softmax"] = jnp.pad(softmax, [(0, 0)] * (x.ndim - 1) + [(0, call.width - real)])
    return whole.loss(loss, extras, counted)


@functools.partial(jax.jit, static_argnames=("call", "divergence"))
def distillation_loss(
    heads: tuple[Head, Head], arguments: Arguments, call: Call, divergence: str
) -> Returned:
    whole = _Whole(heads, arguments, call)
    given, student = whole.given, whole.logits(0)
    x = whole.shaped(student, "soft_cap")
    log_q = jax.nn.log_softmax(x)
    log_p = jax.nn.log_softmax(whole.shaped(whole.logits(1), "teacher_soft_cap"))

    def kl(log_a: jax.Array, log_b: jax.Array) -> jax.Array:
        a = _exp(log_a)
        return jnp.sum(a * jnp.where(a == 0, 0, log_a - log_b), -1)

    extras = _row_extras(x)
    if divergence == "jsd":
        beta = given["beta"]
        log_p, log_q = (jnp.where(y < -1e4, -1e4, y) for y in (log_p, log_q))
        log_m = jnp.logaddexp(jnp.log(beta) + log_p, jnp.log1p(-beta) + log_q)
        extras["divergence"] = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    else:
        extras["divergence"] = kl(log_p, log_q) if divergence == "kl" else kl(log_q, log_p)
    if "labels" in given:
        untempered = whole.shaped(student, "soft_cap", tempered=False)
        extras["cross_entropy"] = -_log_probs_at(untempered, given["labels"][..., None])[..., 0]
    loss = jnp.zeros_like(extras["divergence"])
    if "soft_weight" in given:
        loss += given["soft_weight"] * extras["divergence"]
    if "hard_weight" in given:
        loss += given["hard_weight"] * extras["cross_entropy"]
    return whole.loss(loss, extras)


@functools.partial(jax.jit, static_argnames="call")
def log_probs(head: Head, arguments: Arguments, call: Call) -> Returned:
    whole = _Whole([head], arguments, call)
    x = whole.shaped(whole.logits(0), "soft_cap")
    value = whole.placed(_log_probs_at(x, whole.given["ids"]))
    return (value, whole.extras(_row_extras(x))) if call.extras else value


@functools.partial(jax.jit, static_argnames=("call", "k"))
def top_k(head: Head, arguments: Arguments, call: Call, k: int) -> TopK | tuple[TopK, Extras]:
    whole = _Whole([head], arguments, call)
    x = whole.shaped(whole.logits(0), "soft_cap")
    ids = jnp.argsort(-x, axis=-1, stable=True)[..., :k].astype(jnp.int32)
    value = _log_probs_at(x, ids)
    ids = jnp.where(jnp.isnan(value), NO_CLASS, ids)
    pair = whole.placed(value), whole.placed(ids)
    return (pair, whole.extras(_row_extras(x))) if call.extras else pair


class _Whole:
    """A call's arrays with nothing split, except by the caller's `shard_map`."""

    def __init__(self, heads: Sequence[Head], arguments: Arguments, call: Call) -> None:
        call.placement.check_whole(CLASSES)
        self.call = call
        heads = [
            with_all_rows(h, call.placement) if isinstance(h, Projection) else h for h in heads
        ]
        self.heads, given = gather(
            call.placement, jax.tree.map(jnp.asarray, (heads, dict(arguments)))
        )
        for name, x in given.items():
            x = x if name in ("labels", "ids", "mask") else x.astype(call.dtype)
            if name in ("labels", "mask", "weights", "temperature"):
                x = x.squeeze(call.axis) if x.ndim > len(call.token_shape) else x
                x = jnp.broadcast_to(x, call.token_shape)
            given[name] = x
        self.given: dict[str, jax.Array] = given
        labels = given.get("labels", jnp.zeros(call.token_shape, jnp.int32))
        self.kept = given.get("mask", given.get("weights", 1) != 0) & (labels != IGNORED)
        if "ids" in given:
            self.kept &= (given["ids"] != IGNORED).any(-1)
        self.bad = self.kept & (labels == OUT_OF_RANGE)
        if "labels" in given:
            given["labels"] = jnp.where(self.kept, labels, IGNORED)

    def logits(self, index: int, every_row: bool = False) -> jax.Array:
        """The real columns of a head's logits, with zeros for ignored tokens."""
        head, call = self.heads[index], self.call
        real, kept = call.num_classes, self.kept[..., None] | every_row
        if not isinstance(head, Projection):
            logits = jnp.moveaxis(head, call.axis, -1)[..., :real]
            return jnp.where(kept, logits, 0).astype(call.dtype)

        def dot(*matrices: jax.Array) -> jax.Array:
            a, b = (x.astype(head.dtype).astype(call.dtype) for x in matrices)
            return products.dot(a, b, head.precision, call.dtype)

        hidden = jnp.where(kept, head.hidden, 0)
        logits = dot(hidden, head.kernel[:, :real])
        if head.down is not None and head.up is not None:
            logits += dot(dot(hidden, head.down), head.up[:, :real])
        if head.bias is not None:
            logits += lax.broadcast_to_rank(head.bias[:real], logits.ndim).astype(call.dtype)
        if head.storage is not None:
            logits = lax.reduce_precision(logits, exponent_bits=8, mantissa_bits=7)
        return jnp.where(kept, logits, 0)

    def shaped(self, logits: jax.Array, cap_name: str, tempered: bool = True) -> jax.Array:
        """The logits after the cap of this name, and after the temperature."""
        masked = jnp.isneginf(logits)
        x = jnp.where(masked, 0, logits)
        if (cap := self.given.get(cap_name)) is not None:
            uncapped = jnp.isposinf(cap * cap)
            cap = jnp.where(uncapped, 1, cap)
            x = jnp.where(uncapped, x, cap * jnp.tanh(x * (1 / cap)))
        if tempered and (temperature := self.given.get("temperature")) is not None:
            x *= 1 / jnp.where(self.kept | (temperature > 0), temperature, 1)[..., None]
        return jnp.where(masked, -jnp.inf, x)

    def loss(
        self, loss: jax.Array, extras: dict[str, jax.Array], counted: jax.Array | None = None
    ) -> Returned:
        """Weighs and reduces the loss. The mean divides by the sum of `weights * counted`."""
        call = self.call
        weights = jnp.where(self.kept, self.given.get("weights", 1), 0).astype(call.dtype)
        loss = weights * jnp.where(self.kept, loss * jnp.where(self.bad, jnp.nan, 1), 0)
        axes = call.placement.manual_axes(*call.token_dims)
        if call.reduction == "mean" or "total_weight" in call.extras:
            counts = weights if counted is None else weights * counted
            extras["total_weight"] = total = psum(counts.sum(), axes)
        loss = psum(loss.sum(), axes) if call.reduced else self._as_loss(loss)
        if call.reduction == "mean":
            loss = jnp.where(total == 0, 0, loss / jnp.where(total == 0, 1, total))
        return (loss, self.extras(extras)) if call.extras else loss

    def extras(self, offered: dict[str, jax.Array]) -> Extras:
        def field(name: str, x: jax.Array) -> jax.Array:
            if name == "softmax":
                x = distribute(self.call.placement, x, P(*self.call.token_dims, CLASSES))
                return jnp.moveaxis(x, -1, self.call.axis)
            return x if name == "total_weight" else self._as_loss(x)

        return Extras(**{name: field(name, offered[name]) for name in self.call.extras})

    def placed(self, x: jax.Array) -> jax.Array:
        """A result with its ignored tokens cleared, split as the tokens are."""
        kept = self.kept if x.ndim == self.kept.ndim else self.kept[..., None]
        x = jnp.where(kept, x, NO_CLASS if x.dtype == jnp.int32 else 0)
        return distribute(self.call.placement, x, P(*self.call.token_dims))

    def _as_loss(self, x: jax.Array) -> jax.Array:
        x = self.placed(x)
        return x if x.ndim == len(self.call.loss_shape) else jnp.expand_dims(x, self.call.axis)


def _exp(log_p: jax.Array) -> jax.Array:
    """The select keeps the lowest float, with which callers mask classes, out of derivatives."""
    return jnp.exp(jnp.where(log_p < -1e4, -jnp.inf, log_p))


def _expectation(p: jax.Array, log_q: jax.Array) -> jax.Array:
    return jnp.sum(p * jnp.where(jnp.isneginf(log_q) & (p == 0), 0, log_q), -1)


def _log_probs_at(x: jax.Array, ids: jax.Array) -> jax.Array:
    picked = jnp.take_along_axis(jax.nn.log_softmax(x), jnp.maximum(ids, 0), -1)
    return jnp.where(ids == IGNORED, 0, picked * jnp.where(ids == OUT_OF_RANGE, jnp.nan, 1))


def _row_extras(x: jax.Array) -> dict[str, jax.Array]:
    log_softmax, logsumexp = jax.nn.log_softmax(x), jax.nn.logsumexp(x, -1)
    probs = _exp(log_softmax)
    prediction = jnp.argmax(x, -1).astype(jnp.int32)
    return {
        "logsumexp": logsumexp,
        "entropy": -jnp.sum(probs * jnp.where(probs == 0, 0, log_softmax), -1),
        "prediction": jnp.where(jnp.isfinite(logsumexp), prediction, NO_CLASS),
    }
