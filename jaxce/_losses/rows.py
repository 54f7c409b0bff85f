"""The per-shard mathematics of softmax cross-entropy: statistics, their merge, and the gradient.

Each function works on some columns of some rows. With `s = x - max(x)`, a row's loss follows from a
few sums over its classes, and the sums of disjoint columns add once they share a maximum.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._losses.terms import Settings, Terms
from jaxce._sharding.varying import pmax, pmin, psum

_NO_CLASS = jnp.iinfo(jnp.int32).max


class Sums(NamedTuple):
    """Sums over classes, one for each token. Here `t` includes the class weights."""

    exp: Any  # exp(s)
    target: Any  # t * s
    mass: Any  # t
    label_weight: Any = None  # the hard label's class weight
    entropy: Any = None  # exp(s) * s


class RowStats(NamedTuple):
    """All that the loss needs to know about some columns."""

    peak: jax.Array  # The largest capped logit. It cancels in every result, so has no derivative.
    sums: Sums
    best: Any = None  # The class of the peak.


def shape_logits(logits: jax.Array, soft_cap: Any, temperature: Any) -> jax.Array:
    """The `x` of the definition. Either option may be None."""
    return _cool(_cap(logits, soft_cap), temperature)


def empty_stats(tokens: int, terms: Terms, settings: Settings) -> RowStats:
    """The statistics of no columns, which `combine` leaves unchanged. For hard labels only."""
    zeros = jnp.zeros(tokens, settings.dtype)
    sums = Sums(
        exp=zeros,
        target=zeros,
        mass=zeros,
        label_weight=None if terms.class_weights is None else zeros,
        entropy=zeros if "entropy" in settings.extras else None,
    )
    best = jnp.full(tokens, _NO_CLASS, jnp.int32) if "prediction" in settings.extras else None
    return RowStats(zeros - jnp.inf, sums, best)


def row_stats(
    logits: jax.Array, terms: Terms, settings: Settings, live: jax.Array | None = None
) -> RowStats:
    """The statistics of the columns at hand. Rows that are not `live` count as zeros."""
    x = _capped(logits, terms, settings, live)
    peak = lax.stop_gradient(x).max(-1)
    best = None
    if "prediction" in settings.extras:
        best = lax.argmax(x, x.ndim - 1, jnp.int32) + terms.first_class[0]
    return RowStats(peak, row_sums(logits, peak, terms, settings, live), best)


def row_sums(
    logits: jax.Array, peak: jax.Array, terms: Terms, settings: Settings, live: jax.Array | None
) -> Sums:
    """The sums over the columns at hand, relative to `peak`."""
    s = _shift(_capped(logits, terms, settings, live), peak[..., None], terms)
    exp = jnp.exp(s)
    target = mass = jnp.zeros_like(peak)
    label_weight = None
    if (t := _spread_target(s, terms, settings)) is not None:
        mass += t.sum(-1)
        if terms.soft or terms.prior is not None or terms.class_weights is not None:
            target = _times(t, s).sum(-1)
        else:  # Uniform, so that the factor can leave the sum, which a CPU then need not store.
            total = mask_padding(s, 0, terms, settings).sum(-1)
            target = _times(terms.label_smoothing / settings.num_classes, total)
    if not terms.soft:
        # A masked sum would be another pass. A TPU stores whatever it gathers from, so this reads
        # the logits as they came.
        column, here = label_column(terms, logits.shape[-1])
        picked = jnp.where(here, take_column(logits, column).astype(settings.dtype), -jnp.inf)
        label_weight = _label_weight(terms, logits.shape[-1], settings)
        t = _unsmoothed(label_weight, terms)
        target += _times(t, _shift(_cap(picked, terms.soft_cap), peak, terms))
        mass += t
    return Sums(
        exp.sum(-1),
        target,
        mass,
        label_weight=None if terms.class_weights is None else label_weight,
        entropy=_times(exp, s).sum(-1) if "entropy" in settings.extras else None,
    )


def combine(a: RowStats, b: RowStats, terms: Terms) -> RowStats:
    """The statistics of two sets of columns together."""
    peak = jnp.maximum(a.peak, b.peak)
    a, b = _rebase(a, peak, terms), _rebase(b, peak, terms)
    sums = jax.tree.map(jnp.add, a.sums, b.sums)
    return RowStats(peak, sums, jax.tree.map(jnp.minimum, a.best, b.best))


def merge(local: RowStats, terms: Terms, settings: Settings) -> RowStats:
    """Combines each shard's statistics into those of the whole row."""
    if not (axes := settings.class_axes):
        return local
    peak, sums, best = _rebase(local, pmax(lax.stop_gradient(local.peak), axes), terms)
    return RowStats(peak, psum(sums, axes), None if best is None else pmin(best, axes))


def softmax(logits: jax.Array, stats: RowStats, terms: Terms, settings: Settings) -> jax.Array:
    """The probabilities of the columns at hand, given the whole row's statistics."""
    s = _shift(_capped(logits, terms, settings), stats.peak[..., None], terms)
    return jnp.exp(s) / stats.sums.exp[..., None]


def logits_gradient(
    logits: jax.Array,
    peak: jax.Array,
    cotangent: Sums,
    terms: Terms,
    settings: Settings,
    live: jax.Array | None,
) -> jax.Array:
    """The transpose of `row_sums`, as one elementwise expression that the compiler fuses."""
    x = _capped(logits, terms, settings, live)
    s = _shift(x, peak[..., None], terms)
    exp = jnp.exp(s)
    gradient = exp * cotangent.exp[..., None]
    if cotangent.entropy is not None:
        gradient += _times(exp, 1 + s) * cotangent.entropy[..., None]
    if (t := _spread_target(s, terms, settings)) is not None:
        gradient += t * cotangent.target[..., None]
    if not terms.soft:
        t = _unsmoothed(_label_weight(terms, s.shape[-1], settings), terms)
        is_label = class_ids(s, terms) == terms.labels[..., None]
        gradient += jnp.where(is_label, (t * cotangent.target)[..., None], 0)
    if terms.temperature is not None:
        gradient /= terms.temperature
    if terms.soft_cap is not None:
        gradient *= _keep_masked(lambda x: 1 - jnp.square(x / terms.soft_cap), x, masked=0)
    return mask_padding(gradient, 0, terms, settings)


def class_ids(like: jax.Array, terms: Terms) -> jax.Array:
    """The global index of each column, shaped to broadcast against `like`."""
    ids = terms.first_class[0] + jnp.arange(like.shape[-1], dtype=jnp.int32)
    return lax.broadcast_to_rank(ids, like.ndim)


def mask_padding(per_class: jax.Array, fill: float, terms: Terms, settings: Settings) -> jax.Array:
    """Overwrites the columns past `num_classes`, whatever they hold."""
    if not settings.padded:
        return per_class
    return jnp.where(class_ids(per_class, terms) < settings.num_classes, per_class, fill)


def mask_rows(rows: jax.Array, kept: jax.Array) -> jax.Array:
    """Zeroes ignored rows. Masking results alone would leave 0 * NaN in their derivatives."""
    return jnp.where(kept[..., None], rows, 0)


def label_column(terms: Terms, columns: int) -> tuple[jax.Array, jax.Array]:
    """Each kept label's column among those at hand, and whether it is among them."""
    column = terms.labels - terms.first_class[0]
    here = terms.kept & (column >= 0) & (column < columns)
    return jnp.where(here, column, 0), here


def take_column(rows: jax.Array, column: jax.Array) -> jax.Array:
    return jnp.take_along_axis(rows, column[..., None], -1, mode="promise_in_bounds")[..., 0]


def _spread_target(like: jax.Array, terms: Terms, settings: Settings) -> jax.Array | None:
    """The weighted target without a hard label's share: one row for all, if labels are hard."""
    t = None
    if terms.label_smoothing is not None:
        prior = terms.prior
        if prior is None:
            prior = jnp.full(like.shape[-1], 1 / settings.num_classes, settings.dtype)
        prior = mask_padding(prior, 0, terms, settings)
        t = lax.broadcast_to_rank(terms.label_smoothing * prior, like.ndim)
    if terms.soft:
        labels = mask_padding(mask_rows(terms.labels, terms.kept), 0, terms, settings)
        labels = _unsmoothed(labels.astype(settings.dtype), terms)
        t = labels if t is None else labels + t
    if t is None or terms.class_weights is None:
        return t
    return t * lax.broadcast_to_rank(mask_padding(terms.class_weights, 0, terms, settings), t.ndim)


def _label_weight(terms: Terms, columns: int, settings: Settings) -> jax.Array:
    column, here = label_column(terms, columns)
    if terms.class_weights is None:
        return here.astype(settings.dtype)
    return jnp.where(here, terms.class_weights[column], 0)


def _unsmoothed(target: jax.Array, terms: Terms) -> jax.Array:
    return target if terms.label_smoothing is None else (1 - terms.label_smoothing) * target


def _rebase(stats: RowStats, peak: jax.Array, terms: Terms) -> RowStats:
    """The same statistics, relative to a higher peak."""
    gap = _cool(jnp.where(stats.peak == -jnp.inf, 0, stats.peak - peak), terms.temperature)
    scale, old = jnp.exp(gap), stats.sums
    sums = old._replace(exp=scale * old.exp, target=old.target + _times(old.mass, gap))
    if old.entropy is not None:
        sums = sums._replace(entropy=scale * old.entropy + _times(sums.exp, gap))
    best = None if stats.best is None else jnp.where(stats.peak == peak, stats.best, _NO_CLASS)
    return RowStats(peak, sums, best)


def _capped(
    logits: jax.Array, terms: Terms, settings: Settings, live: jax.Array | None = None
) -> jax.Array:
    x = logits.astype(settings.dtype)
    x = x if live is None else mask_rows(x, live)
    return _cap(mask_padding(x, -jnp.inf, terms, settings), terms.soft_cap)


def _shift(x: jax.Array, peak: jax.Array, terms: Terms) -> jax.Array:
    # Subtracting before dividing keeps the peak at exactly 0, even in a fused multiply-add.
    return _cool(x - jnp.where(peak == -jnp.inf, 0, peak), terms.temperature)


def _cap(x: jax.Array, cap: Any) -> jax.Array:
    return x if cap is None else _keep_masked(lambda x: cap * jnp.tanh(x / cap), x)


def _cool(x: jax.Array, temperature: Any) -> jax.Array:
    return x if temperature is None else _keep_masked(lambda x: x / temperature, x)


def _keep_masked(function: Any, x: jax.Array, masked: float = -jnp.inf) -> jax.Array:
    """Applies `function` where `x` is not -inf, and keeps -inf out of its derivatives."""
    is_masked = x == -jnp.inf
    return jnp.where(is_masked, masked, function(jnp.where(is_masked, 0, x)))


def _times(weight: jax.Array, s: jax.Array) -> jax.Array:
    """`weight * s`, in which 0 * -inf is 0."""
    return weight * jnp.where((weight == 0) & (s == -jnp.inf), 0, s)
