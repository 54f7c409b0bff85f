"""From row statistics to what a loss returns: weights, reductions and extras."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxce._losses.pullback import pullback
from jaxce._losses.rows import RowStats, Sums, shape_logits
from jaxce._losses.terms import OUT_OF_RANGE, Settings, Terms
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.varying import psum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Extras:
    """What a loss computes along the way. A field that was not asked for is None.

    All are of the logits after `soft_cap` and `temperature`. The per-token ones have the shape of
    the unreduced loss, and are 0 for an ignored token.

    Attributes:
      softmax: The probabilities, in the logits' shape, for ignored tokens too.
      logsumexp: The log of the softmax's denominator.
      entropy: The entropy of the softmax, in nats.
      prediction: The int32 class of the largest logit, the lowest on a tie. For an ignored token
        or a row without a softmax (NaN, or only `-inf`) it is the smallest int32, which equals no
        label.
      total_weight: The scalar that `reduction="mean"` divides by.
    """

    softmax: jax.Array | None = None
    logsumexp: jax.Array | None = None
    entropy: jax.Array | None = None
    prediction: jax.Array | None = None
    total_weight: jax.Array | None = None


EXTRAS = tuple(field.name for field in dataclasses.fields(Extras))
NO_PREDICTION = jnp.iinfo(jnp.int32).min


class Results(NamedTuple):
    """What per-shard code returns. A mean is still a sum here."""

    loss: Any
    total_weight: Any = None
    logsumexp: Any = None
    entropy: Any = None
    prediction: Any = None
    softmax: Any = None


def result_dims(settings: Settings) -> Results:
    tokens = P(*settings.tokens)
    loss = tokens if settings.reduction == "none" else P()
    return Results(loss, P(), tokens, tokens, tokens, P(*tokens, CLASSES))


def token_results(stats: RowStats, terms: Terms, settings: Settings) -> Results:
    """Each token's loss, weight and extras, from the statistics of its whole row."""
    kept = terms.kept
    peak, sums = jax.tree.map(lambda x: jnp.where(kept, x, 1), (stats.peak, stats.sums))
    log_exp = jnp.log(sums.exp)
    logsumexp = shape_logits(peak, None, terms.temperature) + log_exp
    loss = sums.mass * log_exp - sums.target
    if terms.z_loss is not None:
        loss += terms.z_loss * jnp.square(logsumexp)
    results = weigh(loss, sums.label_weight, terms)
    if "logsumexp" in settings.extras:
        results = results._replace(logsumexp=jnp.where(kept, logsumexp, 0))
    if sums.entropy is not None:
        results = results._replace(entropy=jnp.where(kept, log_exp - sums.entropy / sums.exp, 0))
    if stats.best is not None:
        prediction = jnp.where(kept & (sums.exp > 0), stats.best, NO_PREDICTION)
        results = results._replace(prediction=prediction)
    return results


def weigh(loss: jax.Array, label_weight: jax.Array | None, terms: Terms) -> Results:
    """Each token's weighted loss and its share of the mean's denominator."""
    weight = jnp.ones_like(loss) if terms.weights is None else terms.weights
    weight = jnp.where(terms.kept, weight, 0)
    if not terms.soft:
        bad = terms.kept & (terms.labels == OUT_OF_RANGE)
        # A factor, unlike a select, also makes the token's gradients NaN.
        loss *= jnp.where(bad, jnp.nan, 1).astype(loss.dtype)
        label_weight = None if label_weight is None else jnp.where(bad, 1, label_weight)
    return Results(
        loss=jnp.where(terms.kept, weight * loss, 0),
        total_weight=weight if label_weight is None else weight * label_weight,
    )


def reduce(results: Results, settings: Settings) -> Results:
    """Sums over all tokens on all devices what the reduction and the extras need."""
    results = _tie_to_loss(results)
    loss, total_weight = psum(
        (
            None if settings.reduction == "none" else results.loss.sum(),
            results.total_weight.sum() if settings.needs_total_weight else None,
        ),
        settings.batch_axes if settings.reduction != "none" or settings.needs_total_weight else (),
    )
    return results._replace(loss=results.loss if loss is None else loss, total_weight=total_weight)


def _tie_to_loss(results: Results) -> Results:
    """Makes `vmap` batch every result when it batches the loss. The compiler removes the selects.

    Otherwise `custom_vjp` would count a shared result's cotangent once for each batch element.
    """
    either = results.loss > 0

    def tie(x: jax.Array) -> jax.Array:
        return jnp.where(either if x.ndim == either.ndim else either[..., None], x, x)

    return jax.tree.map(tie, results._replace(loss=None))._replace(loss=results.loss)


def finish(
    stats: RowStats, terms: Terms, settings: Settings, softmax: jax.Array | None = None
) -> Results:
    """The results of a softmax loss."""
    return reduce(token_results(stats, terms, settings)._replace(softmax=softmax), settings)


def finish_gradient(
    stats: RowStats, terms: Terms, wanted: Terms, cotangents: Results, settings: Settings
) -> tuple[Sums, Terms]:
    """The transpose of `finish`."""
    sums, term_gradients = pullback(
        lambda sums, terms: finish(stats._replace(sums=sums), terms, settings),
        (stats.sums, terms),
        (True, wanted),
        cotangents._replace(softmax=None),
    )
    return sums._replace(entropy=None) if cotangents.entropy is None else sums, term_gradients


def deliver(results: Results, settings: Settings, axis: int = -1) -> Any:
    """Gives the results the caller's shapes, takes the mean, and attaches the extras."""
    tokens = tuple(slice(n) for n in settings.token_shape)

    def per_token(x: jax.Array) -> jax.Array:
        unpadded = x[tokens]
        return unpadded if x.ndim == len(settings.loss_shape) else jnp.expand_dims(unpadded, axis)

    loss = per_token(results.loss) if settings.reduction == "none" else results.loss
    if settings.reduction == "mean":
        empty = results.total_weight == 0
        loss = jnp.where(empty, 0, loss / jnp.where(empty, 1, results.total_weight))
    if not settings.extras:
        return loss
    softmax = None if results.softmax is None else jnp.moveaxis(results.softmax[tokens], -1, axis)
    logsumexp, entropy, prediction = jax.tree.map(
        per_token, (results.logsumexp, results.entropy, results.prediction)
    )
    total_weight = results.total_weight if "total_weight" in settings.extras else None
    return loss, Extras(softmax, logsumexp, entropy, prediction, total_weight)
