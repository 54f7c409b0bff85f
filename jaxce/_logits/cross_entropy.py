"""Softmax cross-entropy for one shard of the classes, on an array of logits or on a chunk.

With `s` for a row's shifted logits and `t` for its target, class weights included, the loss is
`sum(t) * log(sum(exp(s))) - sum(t * s)`. The shift takes a `pmax` over the shards, and the sums a
`psum`. The sweep runs this under `shard_map`.

`with_gradient` forms that loss and its gradient for hard labels, and `cross_entropy` is the
`custom_vjp` around it. `losses` gives the same numbers in plain JAX. It serves every other option,
tangents, and the derivatives of the extras.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.arrays import keep_rows
from jaxce._core.autodiff import with_derivative_of
from jaxce._logits.softmax import Normalizer, Shifted, apply_cap, apply_temperature, floored, times
from jaxce._logits.sources import LogitArray, RowGradient, Source
from jaxce._logits.tokens import Results, Tokens

# It takes a loss above 27 for a sum to get here from a guessed shift.
_LARGEST_TOTAL = 2.0**40


@jax.custom_vjp
def cross_entropy(source: Source, tokens: Tokens) -> Results:
    """Each token's loss for hard labels, with no option but a temperature.

    `source` is `tokens.sources[0]` again, as an argument of its own so that it gets a cotangent.
    """
    return with_gradient(tokens)[0]


def _forward(source: Source, tokens: Tokens) -> tuple[Results, tuple[Tokens, RowGradient]]:
    results, gradient = with_gradient(tokens)
    return results, (tokens, gradient)


def _backward(saved: tuple[Tokens, RowGradient], cotangents: Results) -> tuple[Source, None]:
    return pull_back(*saved, cotangents["value"]), None


cross_entropy.defvjp(_forward, _backward)


def with_gradient(tokens: Tokens) -> tuple[Results, RowGradient]:
    """The loss, and its gradient to the logits: `(exp(s) - total * one_hot(label)) / total`."""
    columns, labels = tokens.columns, tokens.given["labels"][..., None]
    stored = tokens.sources[0].stored(tokens.passes[0])
    temperature = tokens.given.get("temperature")

    def summed(peak: jax.Array | None = None) -> tuple[Normalizer, jax.Array]:
        logits = columns.mask(tokens.logits(0, stored), -np.inf)
        if peak is None:
            peak = columns.pmax(logits.max(-1))
        shifted = Shifted(columns, logits, peak, temperature)
        exp, moments = _stored_exp(shifted, tokens)
        return shifted.normalizer(columns.psum(moments), tokens.extras), exp

    take = columns.take if _gathers(tokens) else columns.select
    picked = columns.psum(take(tokens.logits(0, stored), labels))
    if tokens.saved:  # The backward pass of an array needs no collective.
        peak, sums = tokens.saved["peak"], _Sums.unstack(tokens.saved["sums"])
        normalizer, exp = summed(peak)
        normalizer, target = normalizer._replace(total=sums.total), sums.target
    else:
        normalizer, exp = _by_guess(summed, picked, tokens) if _may_guess(tokens) else summed()
        target = Shifted(columns, picked, normalizer.peak, temperature).values[..., 0]
    sums = _Sums(normalizer.total, target, jnp.ones_like(target), normalizer.weighted)
    return _results(normalizer, sums, tokens), _gradient(exp, sums, tokens)


def pull_back(tokens: Tokens, gradient: RowGradient, cotangent: jax.Array) -> Source:
    """The gradient to the first source, from that of each token's value to its logits."""
    # Each device of a group is given only its share of the value's cotangent.
    copies = tokens.columns.groups.size if tokens.columns.groups else 1
    scale = gradient.scale * cotangent.reshape(tokens.kept.shape) * copies
    return tokens.sources[0].gradient(RowGradient(gradient.rows, scale), tokens.passes[0])


def formula(tokens: Tokens) -> Results:
    """Each token's loss and extras, by `cross_entropy` wherever that serves."""
    if is_plain(tokens) and tokens.passes[0].tuned and tokens.differentiated <= {"value"}:
        return cross_entropy(tokens.sources[0], tokens)
    return losses(tokens)


def is_plain(tokens: Tokens) -> bool:
    """Whether `with_gradient` covers the options."""
    return tokens.given.keys() <= {"labels", "temperature", "prior"}


def losses(tokens: Tokens) -> Results:
    """Each token's loss and extras for any options, in code that has every derivative."""
    tokens, counted = _with_softmax_rows(tokens) if "softmax" in tokens.extras else (tokens, None)
    columns, given = tokens.columns, tokens.given
    is_lazy = not isinstance(tokens.sources[0], LogitArray)
    logits = apply_cap(columns.mask(tokens.logits(), -np.inf), given.get("soft_cap"), store=is_lazy)
    peak = tokens.saved["peak"] if tokens.saved else columns.pmax(logits.max(-1))
    shifted = Shifted(columns, logits, peak, given.get("temperature"))
    sums = columns.psum(_sums_here(shifted, tokens))
    if tokens.saved:  # The compiler drops the `psum`, so the backward pass exchanges nothing.
        sums = jax.tree.map(with_derivative_of, _Sums.unstack(tokens.saved["sums"]), sums)
    normalizer = shifted.normalizer((sums.total, sums.weighted), tokens.extras)
    if counted is None:
        return _results(normalizer, sums, tokens)
    every_row = {"softmax": shifted.exp / sums.total[..., None], "peak": peak, "sums": sums.stack()}
    normalizer, sums = jax.tree.map(lambda x: keep_rows(counted, x, 1), (normalizer, sums))
    return _results(normalizer, sums, tokens) | every_row


class _Sums(NamedTuple):
    """The sums over classes from which a token's loss follows."""

    total: jax.Array  # Of exp(s).
    target: jax.Array  # Of t * s.
    mass: jax.Array  # Of t.
    weighted: jax.Array | None = None  # Of exp(s) * s, if the entropy is asked for.

    def stack(self) -> jax.Array:
        return jnp.stack(jax.tree.leaves(self), -1)

    @classmethod
    def unstack(cls, stacked: jax.Array) -> "_Sums":
        return cls(*jnp.unstack(stacked, axis=-1))


def _sums_here(shifted: Shifted, tokens: Tokens) -> _Sums:
    """This shard's share of the sums."""
    columns, s, given = shifted.columns, shifted.values, tokens.given
    smoothing, class_weights = given.get("label_smoothing"), given.get("class_weights")
    unsmoothed = 1 if smoothing is None else 1 - smoothing

    def weighted(t: jax.Array) -> jax.Array:
        t = lax.broadcast_to_rank(columns.mask(t, 0), s.ndim)
        if class_weights is None:
            return t
        return t * lax.broadcast_to_rank(columns.mask(class_weights, 0), s.ndim)

    if "labels" in given:
        ids = given["labels"][..., None]
        own = columns.holds(ids) if class_weights is None else columns.take(class_weights, ids)
        t = unsmoothed * own.astype(s.dtype)
        target, mass = times(t, shifted.at(ids, _gathers(tokens)))[..., 0], t[..., 0]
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
    total, of_entropy = shifted.moments(tokens.extras)
    return _Sums(total, target, mass, of_entropy)


def _results(normalizer: Normalizer, sums: _Sums, tokens: Tokens) -> Results:
    temperature = tokens.given.get("temperature")
    loss = sums.mass * jnp.log(sums.total) - sums.target
    if "z_loss" in tokens.given:
        loss += tokens.given["z_loss"] * jnp.square(normalizer.logsumexp(temperature))
    to_save = {"peak": normalizer.peak, "sums": sums.stack()}
    return {"value": loss} | to_save | normalizer.extras(tokens.extras, temperature)


def _gathers(tokens: Tokens) -> bool:
    """Whether to gather the label's logit. A TPU would store all of a cast array to do so."""
    return tokens.passes[0].platform != "tpu" or not isinstance(tokens.sources[0], LogitArray)


def _with_softmax_rows(tokens: Tokens) -> tuple[Tokens, jax.Array]:
    """Tokens with harmless rows where none is needed, and which of them count for the loss.

    An ignored token has a softmax too, though its row may hold NaN.
    """
    given, saved = dict(tokens.given), tokens.saved
    needed = counted = given.pop("counted")
    if not tokens.differentiated:
        needed = tokens.kept
    elif "softmax" in tokens.differentiated:
        needed |= saved["sums"][..., 0] > 0 if saved else True
    if "temperature" in given:
        usable = counted | (needed & (given["temperature"] > 0))
        given["temperature"] = jnp.where(usable, given["temperature"], 1)
    if "soft_labels" in given:
        given["soft_labels"] = keep_rows(counted, given["soft_labels"])
    sources = jax.tree.map(lambda x: keep_rows(needed, x), tokens.sources)
    saved = jax.tree.map(lambda x: keep_rows(needed, x, 1), saved)
    return dataclasses.replace(tokens, given=given, sources=sources, saved=saved), counted


def _stored_exp(shifted: Shifted, tokens: Tokens) -> tuple[jax.Array, tuple]:
    """The exponentials in the dtype of a gradient's rows, and the moments, from one pass."""
    # With no derivative to keep finite, this needs no select, at which a CPU would store it.
    how, exp = tokens.passes[0], jnp.exp(shifted.values)
    total, weighted = exp.sum(-1), shifted.moments(tokens.extras)[1]
    dtype = tokens.sources[0].row_dtype(how)
    if how.platform == "gpu" and how.trained and exp.shape[-1] % 256:
        # XLA sums a long row in pieces. If it finds no size of piece that divides the row, it pads
        # the row, and then needs a pass of its own.
        pieces = exp.reshape(*exp.shape[:-1], math.gcd(exp.shape[-1], 256), -1)
        total = lax.optimization_barrier(pieces.sum(-1)).sum(-1)
    rows = (exp * _row_unit(tokens)).astype(dtype) if how.trained else exp[..., :0]
    # The barrier makes the kernel that sums the exponentials also store them in `dtype`.
    return rows if rows.dtype == exp.dtype else lax.optimization_barrier(rows), (total, weighted)


def _gradient(exp: jax.Array, sums: _Sums, tokens: Tokens) -> RowGradient:
    """Turns the stored exponentials into the gradient, by changing the label's entry of each row.

    That entry is worked out before it is narrowed: for a confident token it is a small difference
    of two numbers near 1. It is the largest entry, so its rounding is moved into the scale.
    """
    columns, labels, how = tokens.columns, tokens.given["labels"], tokens.passes[0]
    if not how.trained:
        return RowGradient(exp, sums.total)
    unit, bits = _row_unit(tokens), jnp.finfo(exp.dtype)
    own = (jnp.exp(floored(sums.target)) - sums.total) * unit
    rounded = lax.reduce_precision(own, bits.nexp, bits.nmant)
    error = jnp.where(rounded == 0, 1, own / jnp.where(rounded == 0, 1, rounded))
    scale = apply_temperature(error / (sums.total * unit), tokens.given.get("temperature"))
    # A select fuses into whatever reads an array's gradient, and on a TPU into the products too.
    # Elsewhere it is a pass over the rows, but a CPU would widen narrow ones to scatter into them.
    fuses = isinstance(tokens.sources[0], LogitArray) or how.platform == "tpu"
    own = rounded.astype(exp.dtype)
    if fuses or (how.platform == "cpu" and exp.dtype.itemsize < 4):
        rows = jnp.where(columns.ids(exp.ndim) == labels[..., None], own[..., None], exp)
    else:
        rows = jax.vmap(_with_entry)(exp, labels - columns.first, own)
    return RowGradient(rows, scale)


def _with_entry(row: jax.Array, column: jax.Array, entry: jax.Array) -> jax.Array:
    return row.at[column].set(entry, mode="drop", wrap_negative_indices=False)


def _may_guess(tokens: Tokens) -> bool:
    """Whether to guess the shift, which pays where a maximum is one more pass through memory.

    On an accelerator, the fallback would make XLA store an array that it can cast as it reads it.
    """
    source, how = tokens.sources[0], tokens.passes[0]
    if tokens.extras & {"prediction", "entropy"}:
        return False
    if not isinstance(source, LogitArray):
        return how.platform != "cpu"
    is_whole = how.chunks == 1 and jax.sharding.get_abstract_mesh().size <= 1
    return how.platform == "cpu" and is_whole and source.logits.dtype == how.wide


def _row_unit(tokens: Tokens) -> float:
    """A factor on the stored rows, which keeps their scale from underflowing after a guess."""
    return _LARGEST_TOTAL**-0.5 if _may_guess(tokens) else 1


def _by_guess(summed: Callable[..., Any], picked: jax.Array, tokens: Tokens) -> Any:
    """`summed`, shifted by the label's logit, which spares the pass that finds the maximum.

    Any shift gives the same softmax, unless the exponentials overflow or all underflow. Here one of
    them is 1, and if their sum comes out too large, the work is done again with the true maximum.
    A label at `-inf`, or one that is no class, gives the lowest float, from which any overflows.
    """
    lowest = jnp.finfo(picked.dtype).min
    guessed = summed(
        jnp.where(tokens.given["labels"] < 0, lowest, jnp.maximum(picked[:, 0], lowest))
    )
    usable = _in_every_example(~(guessed[0].total > _LARGEST_TOTAL).any())
    fallback = jax.named_scope("fallback")(summed)
    # With the branches the other way round, XLA's GPU back end copies `guessed` to pass it on.
    return lax.cond(usable, lambda guessed: guessed, lambda _: fallback(), guessed)


# Under `vmap`, a `cond` with a choice for each example would run both of its branches.
_in_every_example = jax.custom_batching.custom_vmap(lambda holds: holds)
_in_every_example.def_vmap(lambda size, mapped, holds: (_in_every_example(holds.all()), False))
