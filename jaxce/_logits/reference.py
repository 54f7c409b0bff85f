"""What the ops' definitions in plain `jax.numpy` share.

They share only the argument checks with the tuned paths: no formula, no masking and no reduction.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core import products
from jaxce._logits.arguments import IGNORED, OUT_OF_RANGE, Arguments, Kind
from jaxce._logits.call import Call
from jaxce._logits.columns import NO_CLASS
from jaxce._logits.extras import Extras
from jaxce._logits.sources import Source
from jaxce._sharding.launch import distribute, gather
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.varying import psum


class Whole:
    """A call's arrays with nothing split, except by the caller's `shard_map`."""

    def __init__(self, sources: Sequence[Source], arguments: Arguments, call: Call) -> None:
        call.placement.check_whole(CLASSES)
        self.call, rank = call, len(call.token_shape)
        operands = [source.with_all_rows(call.placement) for source in sources], arguments.given
        self.sources, given = gather(call.placement, jax.tree.map(jnp.asarray, operands))
        for name, kind in arguments.kinds:
            x = given[name]
            keeps_dtype = kind in (Kind.LABEL, Kind.IDS, Kind.ROW, Kind.SHARED) or name == "mask"
            x = x if keeps_dtype else x.astype(call.dtype)
            if kind in (Kind.LABEL, Kind.TOKEN):
                x = jnp.broadcast_to(x.squeeze(call.axis) if x.ndim > rank else x, call.token_shape)
            given[name] = x
        self.given: dict[str, jax.Array] = given
        everywhere = jnp.ones(call.token_shape, bool)
        self.kept = given.get("mask", given.get("weights", 1) != 0) & everywhere
        for name in arguments.of_kind(Kind.LABEL, Kind.IDS):
            self.kept &= (given[name] != IGNORED).any(range(rank, given[name].ndim))
        self.bad = ~everywhere
        for name in arguments.of_kind(Kind.LABEL):
            self.bad |= self.kept & (given[name] == OUT_OF_RANGE)
            given[name] = jnp.where(self.kept, given[name], IGNORED)

    def logits(self, index: int = 0, every_row: bool = False) -> jax.Array:
        """The real columns of a source's logits, with zeros for ignored tokens."""
        source, call = self.sources[index], self.call
        real, kept = source.num_classes, self.kept[..., None] | every_row
        if not source.is_lazy:
            logits = jnp.moveaxis(source.logits, call.axis, -1)[..., :real]
            return jnp.where(kept, logits, 0).astype(call.dtype)

        def dot(*matrices: jax.Array) -> jax.Array:
            a, b = (x.astype(source.dtype).astype(call.dtype) for x in matrices)
            return products.dot(a, b, source.precision, call.dtype)

        hidden = jnp.where(kept, source.hidden, 0)
        logits = dot(hidden, source.kernel[:, :real])
        if source.down is not None and source.up is not None:
            logits += dot(dot(hidden, source.down), source.up[:, :real])
        if source.bias is not None:
            logits += lax.broadcast_to_rank(source.bias[:real], logits.ndim).astype(call.dtype)
        if source.storage is not None:
            logits = lax.reduce_precision(logits, exponent_bits=8, mantissa_bits=7)
        return jnp.where(kept, logits, 0)

    def shaped(
        self, logits: jax.Array, cap: jax.Array | None, temperature: jax.Array | None
    ) -> jax.Array:
        """The logits after the cap and the temperature."""
        masked = jnp.isneginf(logits)
        x = jnp.where(masked, 0, logits)
        if cap is not None:
            uncapped = jnp.isposinf(cap * cap)
            cap = jnp.where(uncapped, 1, cap)
            x = jnp.where(uncapped, x, cap * jnp.tanh(x * (1 / cap)))
        if temperature is not None:
            x *= 1 / jnp.where(self.kept | (temperature > 0), temperature, 1)[..., None]
        return jnp.where(masked, -jnp.inf, x)

    def loss(
        self, loss: jax.Array, extras: dict[str, jax.Array], counted: jax.Array | None = None
    ) -> Any:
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

    def placed(self, x: jax.Array, integer: int = NO_CLASS) -> jax.Array:
        """A result with its ignored tokens cleared, split as the tokens are."""
        kept = jnp.expand_dims(self.kept, range(self.kept.ndim, x.ndim))
        x = jnp.where(kept, x, jnp.asarray(integer if x.dtype == jnp.int32 else 0, x.dtype))
        return distribute(self.call.placement, x, P(*self.call.token_dims))

    def _as_loss(self, x: jax.Array) -> jax.Array:
        x = self.placed(x)
        return x if x.ndim == len(self.call.loss_shape) else jnp.expand_dims(x, self.call.axis)


def exp_or_zero(log_p: jax.Array) -> jax.Array:
    """The select keeps the lowest float, with which callers mask classes, out of derivatives."""
    return jnp.exp(jnp.where(log_p < -1e4, -jnp.inf, log_p))


def expectation(p: jax.Array, log_q: jax.Array) -> jax.Array:
    return jnp.sum(p * jnp.where(jnp.isneginf(log_q) & (p == 0), 0, log_q), -1)


def log_probs_at(x: jax.Array, ids: jax.Array) -> jax.Array:
    picked = jnp.take_along_axis(jax.nn.log_softmax(x), jnp.maximum(ids, 0), -1)
    return jnp.where(ids == IGNORED, 0, picked * jnp.where(ids == OUT_OF_RANGE, jnp.nan, 1))


def row_extras(x: jax.Array) -> dict[str, jax.Array]:
    log_softmax, logsumexp = jax.nn.log_softmax(x), jax.nn.logsumexp(x, -1)
    probs = exp_or_zero(log_softmax)
    prediction = jnp.argmax(x, -1).astype(jnp.int32)
    return {
        "logsumexp": logsumexp,
        "entropy": -jnp.sum(probs * jnp.where(probs == 0, 0, log_softmax), -1),
        "prediction": jnp.where(jnp.isfinite(logsumexp), prediction, NO_CLASS),
    }
