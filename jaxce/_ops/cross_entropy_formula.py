"""The mathematics of softmax cross-entropy, for an array of logits and for the loop alike.

With `s` for a row's shifted logits and `t` for its target, class weights included, the loss is
`sum(t) * log(sum(exp(s))) - sum(t * s)`. Each shard adds up its own share of those three sums.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.autodiff import with_derivative_of
from jaxce._logits.columns import Peak
from jaxce._logits.guess import guess_peak, may_guess, unless_overflowed
from jaxce._logits.op import TokenChunk
from jaxce._logits.results import Results
from jaxce._logits.shaping import apply_temperature, floored, times
from jaxce._logits.softmax import Moments, Normalizer, Shifted, shift
from jaxce._logits.sources import RowGradient
from jaxce._sharding.varying import psum

ChunkArguments = Mapping[str, jax.Array]
"""The loss's arguments by name, without those that have no effect."""


class Sums(NamedTuple):
    """The sums over classes from which a token's loss follows."""

    moments: Moments
    target: jax.Array  # Of t * s.
    mass: jax.Array  # Of t.


def sums_here(
    shifted: Shifted,
    given: ChunkArguments,
    extras: Collection[str],
    picked: jax.Array | None = None,
) -> Sums:
    """This shard's share of the sums. `picked` is as in `Shifted.at`, for the labels."""
    columns, s = shifted.columns, shifted.values
    smoothing, class_weights = given.get("label_smoothing"), given.get("class_weights")
    unsmoothed = 1 if smoothing is None else 1 - smoothing

    def weighted(t: jax.Array) -> jax.Array:
        t = lax.broadcast_to_rank(columns.mask(t, 0), s.ndim)
        if class_weights is None:
            return t
        return t * lax.broadcast_to_rank(columns.mask(class_weights, 0), s.ndim)

    if "labels" in given:
        ids = given["labels"][..., None]
        own = columns.holds(ids) if class_weights is None else columns.take_here(class_weights, ids)
        t = unsmoothed * own.astype(s.dtype)
        target, mass = times(t, shifted.at(ids, picked))[..., 0], t[..., 0]
    else:
        t = unsmoothed * weighted(given["soft_labels"].astype(s.dtype))
        target, mass = times(t, s).sum(-1), t.sum(-1)
    if smoothing is not None:
        uniform = 1 / jnp.asarray(columns.num_classes, s.dtype)
        t = smoothing * weighted(given.get("prior", jnp.full(columns.width, uniform)))
        mass += t.sum(-1)
        if "prior" in given or class_weights is not None:
            target += times(t, s).sum(-1)
        else:
            # The target is the same for every class, so multiply after summing. A CPU then stores
            # no array of products.
            target += times(smoothing * uniform, columns.mask(s, 0).sum(-1))
    return Sums(shifted.moments(extras), target, mass)


def results_of(peak: Peak, sums: Sums, given: ChunkArguments, extras: Collection[str]) -> Results:
    """Each token's loss and extras, from the sums over its whole row."""
    normalizer, temperature = Normalizer(peak, sums.moments), given.get("temperature")
    loss = sums.mass * normalizer.log_total - sums.target
    if "z_loss" in given:
        loss += given["z_loss"] * jnp.square(normalizer.logsumexp(temperature))
    return {"value": loss} | normalizer.extras(extras, temperature)


def with_one_exponential(
    chunk: TokenChunk, read: Callable[[], jax.Array], dtype: np.dtype | None
) -> tuple[Results, RowGradient | None]:
    """The plain loss, and if a `dtype` is given its gradient, in one pass over the logits.

    That gradient is `(exp(s) - total * one_hot(label)) / total`. The forward pass has `exp(s)`
    already, so only the label's entry of each row needs changing. That entry is worked out before
    it is narrowed to `dtype`: for a confident token it is a small difference of two numbers near 1.
    """
    columns, (logits,), given, _, extras = chunk
    labels, temperature = given["labels"], given.get("temperature")
    picked = psum(columns.take_here(logits, labels[:, None]), columns.axes)

    def summed(logits: jax.Array, temperature: jax.Array | None, peak: Peak | None) -> _Summed:
        peak = peak or shift(columns, logits, None, temperature, extras)[0]
        shifted = Shifted(columns, logits, peak.value, None, temperature)
        rows, moments = None, shifted.moments(extras)
        if dtype is not None:
            rows, total = shifted.stored_exp(dtype)
            moments = moments._replace(exp=total)
        return _Summed(Normalizer(peak, psum(moments, columns.axes)), rows)

    def constant(peak: Peak | None) -> _Summed:
        # Reading anew gives the fallback the stored logits, so that no wider copy is made for it.
        return summed(*lax.stop_gradient((read(), temperature)), peak)

    def by_maximum() -> _Summed:
        return summed(read(), temperature, None)

    def by_guess() -> _Summed:
        guessed = constant(Peak(guess_peak(picked[:, 0], labels)))
        found = unless_overflowed(guessed.normalizer.moments.exp, guessed, lambda: constant(None))
        return jax.tree.map(
            with_derivative_of, found, summed(read(), temperature, found.normalizer.peak)
        )

    # The maximum costs a CPU little beside the products, and the fallback would cost it memory.
    (peak, moments), rows = (
        lax.platform_dependent(cpu=by_maximum, default=by_guess)
        if may_guess(extras)
        else by_maximum()
    )
    total = moments.exp
    target = Shifted(columns, logits, peak.value, None, temperature).shift(picked)
    results = results_of(peak, Sums(moments, target[:, 0], jnp.ones_like(total)), given, extras)
    if rows is None or dtype is None:
        return results, None
    own = jnp.exp(floored(target[:, 0])) - total
    # It is the largest entry, so its rounding is moved into the scale, and onto the small ones.
    bits = jnp.finfo(dtype)
    rounded = lax.reduce_precision(own, bits.nexp, bits.nmant)
    error = lax.stop_gradient(jnp.where(rounded == 0, 1, own / jnp.where(rounded == 0, 1, rounded)))
    scale = apply_temperature(error / total, temperature)
    return results, RowGradient(columns.put(rows, labels, own / error), scale)


class _Summed(NamedTuple):
    normalizer: Normalizer
    rows: jax.Array | None  # The exponentials.
