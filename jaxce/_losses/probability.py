"""Cross-entropy on probabilities."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxce._arguments import ArrayLike, accumulator_dtype, as_floating, as_indices
from jaxce._losses import rows
from jaxce._losses.options import check_call
from jaxce._losses.pullback import add, pullback
from jaxce._losses.results import Results, deliver, reduce, result_dims, weigh
from jaxce._losses.terms import Settings, Terms, prepare, term_dims
from jaxce._sharding import loss_rules
from jaxce._sharding.launch import launch_with_vjp
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName
from jaxce._sharding.varying import psum

_AT_ZERO = 1e20  # Stands for both -log(0) and 1 / 0.


def probability_cross_entropy(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = -100,
    weights: ArrayLike | None = None,
    num_classes: int | None = None,
    reduction: str = "none",
    class_axis_name: AxisName = None,
    batch_axis_name: BatchAxisName = None,
    mesh: AnyMesh | None = None,
) -> jax.Array:
    """`-log(probs[label])`, or `-sum(labels * log(probs))` for soft labels.

    No epsilon is added. At a probability of exactly 0, both `-log(p)` and `1 / p` count as 1e20,
    and gradients are clamped to what their dtype holds. With hard labels, only the matched
    probabilities are saved for the backward pass. Prefer `softmax_cross_entropy` if there are
    logits: a probability can underflow where its logit does not.

    The options are those of `softmax_cross_entropy`.

    Args:
      probs: Probabilities of shape `[..., V]`. Rows need not sum to 1.
      labels: Integer class ids of shape `[...]` or `[..., 1]`, or floating soft labels of the shape
        of `probs`.

    Returns:
      The loss, in float32 (float64 if `probs` is).

    Examples:
      >>> print(f"{jaxce.probability_cross_entropy([1e-20, 1.0], 0):.4f}")
      46.0517
    """
    probs = as_floating("probs", probs)
    terms, settings = check_call(
        loss_rules.cross_entropy(probs, as_indices("labels", labels), -1, "probs"),
        Terms(weights=weights),
        dtype=accumulator_dtype(probs.dtype),
        ignore_index=ignore_index,
        num_classes=num_classes,
        reduction=reduction,
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
    )
    return _probability_cross_entropy(probs, terms, settings)


@functools.partial(jax.jit, static_argnames="settings")
def _probability_cross_entropy(probs: jax.Array, terms: Terms, settings: Settings) -> jax.Array:
    dims = P(*settings.tokens, CLASSES)
    results = launch_with_vjp(
        settings.placement,
        functools.partial(_forward, settings),
        functools.partial(_backward, settings, probs.dtype),
        (settings.placement.pad(probs, dims), prepare(terms, settings)),
        in_dims=(dims, term_dims(terms, settings)),
        out_dims=result_dims(settings),
        saved_dims=P(*settings.tokens),
        reread=lambda operands: operands if terms.soft else (None, operands[1]),
    )
    return deliver(results, settings)


def _forward(settings: Settings, operands: Any, wanted: Any) -> tuple[Results, jax.Array]:
    """Saves each token's matched probability, or its loss if labels are soft."""
    probs, terms = operands
    if terms.soft:
        local = _soft_loss(probs, terms, settings)
    else:
        column, here = rows.label_column(terms, probs.shape[-1])
        local = jnp.where(here, rows.take_column(probs, column).astype(settings.dtype), 0)
    saved = psum(local, settings.class_axes)
    return _finish(saved, terms, settings), saved


def _backward(
    settings: Settings,
    dtype: Any,
    operands: Any,
    wanted: Any,
    saved: jax.Array,
    cotangents: Results,
) -> tuple[jax.Array | None, Terms]:
    probs, terms = operands
    finish = functools.partial(_finish, settings=settings)
    d_saved, d_terms = pullback(finish, (saved, terms), (True, wanted[1]), cotangents)
    if not terms.soft:
        columns = settings.columns // settings.placement.shards(CLASSES)
        d_row = jnp.broadcast_to(d_saved[..., None], (*d_saved.shape, columns))
        # A label that is out of range matches no column, and must not vanish for that.
        lands = (rows.class_ids(d_row, terms) == terms.labels[..., None]) | jnp.isnan(d_row)
        d_probs = rows.mask_padding(jnp.where(lands, d_row, 0), 0, terms, settings)
        return _clamp(d_probs, dtype), d_terms
    label_dtype = terms.labels.dtype
    wide = probs.astype(settings.dtype), terms._replace(labels=terms.labels.astype(settings.dtype))
    d_probs, through = pullback(
        functools.partial(_soft_loss, settings=settings), wide, wanted, d_saved
    )
    through = through._replace(labels=_clamp(through.labels, label_dtype))
    return _clamp(d_probs, dtype), add(d_terms, through)


def _soft_loss(probs: jax.Array, terms: Terms, settings: Settings) -> jax.Array:
    t = rows.mask_rows(terms.labels, terms.kept).astype(settings.dtype)
    t = rows.mask_padding(t, 0, terms, settings)
    p = jnp.where(terms.kept[..., None], probs, 1).astype(settings.dtype)
    return jnp.sum(t * _negative_log(rows.mask_padding(p, 1, terms, settings)), -1)


def _finish(saved: jax.Array, terms: Terms, settings: Settings) -> Results:
    loss = saved if terms.soft else _negative_log(jnp.where(terms.kept, saved, 1))
    return reduce(weigh(loss, None, terms), settings)


def _clamp(gradient: jax.Array | None, dtype: Any) -> jax.Array | None:
    if gradient is None:
        return None
    limit = min(float(jnp.finfo(dtype).max), float(jnp.finfo(gradient.dtype).max))
    return jnp.clip(gradient, -limit, limit)


@jax.custom_jvp
def _negative_log(p: jax.Array) -> jax.Array:
    return jnp.where(p == 0, _AT_ZERO, -jnp.log(p))


_negative_log.defjvps(
    lambda tangent, _, p: -tangent * jnp.where(p == 0, _AT_ZERO, 1 / jnp.where(p == 0, 1, p))
)
