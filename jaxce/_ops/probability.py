"""Cross-entropy on probabilities."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.checks import ArrayLike, as_floating, as_indices
from jaxce._core.rows import keep_rows
from jaxce._logits.call import Call
from jaxce._logits.heads import fit, head_dims
from jaxce._logits.pullback import Tree, value_and_gradients
from jaxce._logits.results import Cotangents, Results, finish, result_dims
from jaxce._logits.targets import (
    Arguments,
    ScoresAndTargets,
    Targets,
    blanked,
    columns_of,
    prepare,
    target_dims,
)
from jaxce._ops.arguments import check_arguments
from jaxce._ops.calls import check_logits, place_call
from jaxce._ops.cross_entropy import weigh
from jaxce._ops.extras import loss_of
from jaxce._sharding import loss_rules
from jaxce._sharding.launch import launch_with_vjp
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName
from jaxce._sharding.varying import psum

_AT_ZERO = 1e20  # Stands for both -log(0) and 1 / 0.


def probability_cross_entropy(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = -100,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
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
    given = check_logits("probs", as_floating("probs", probs))
    label_array, options = as_indices("labels", labels), {"weights": weights, "mask": mask}
    call = place_call(
        loss_rules.cross_entropy(given.head, label_array, -1, "probs"),
        given,
        num_classes=num_classes,
        reduction=reduction,
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
        others=options,
    )
    arguments = check_arguments(call, options, labels=label_array, ignore_index=ignore_index)
    return _probability_cross_entropy(given.head, arguments, call)


@functools.partial(jax.jit, static_argnames="call")
def _probability_cross_entropy(probs: jax.Array, arguments: Arguments, call: Call) -> jax.Array:
    targets = prepare(arguments, call)
    dims = target_dims(targets, call)
    results = launch_with_vjp(
        call.placement,
        functools.partial(_forward, call),
        functools.partial(_backward, call, probs.dtype),
        (fit(probs, call), targets),
        in_dims=(head_dims(probs, call), dims),
        out_dims=result_dims((), call),
        saved_dims=dims.kept,
        reread=lambda operands: operands if operands[1].per_logit else (None, operands[1]),
    )
    return loss_of(results, targets, call)


def _forward(call: Call, operands: ScoresAndTargets, _: object) -> tuple[Results, jax.Array]:
    """Saves each token's matched probability, or its loss if the labels are soft."""
    probs, targets = operands
    if targets.per_logit:
        here = _soft_loss(call, operands)
    else:
        ids = targets.per_token["labels"][..., None]
        here = columns_of(targets, call).take_here(probs, ids)[..., 0].astype(call.dtype)
    saved = psum(here, call.class_axes)
    return _finish(call, (saved, targets)), saved


def _backward(
    call: Call,
    dtype: np.dtype,
    operands: ScoresAndTargets,
    wanted: tuple[bool, Targets[bool]],
    saved: jax.Array,
    cotangents: Cotangents,
) -> tuple[jax.Array | None, Targets]:
    probs, targets = operands
    _, (d_saved, d_targets) = value_and_gradients(
        functools.partial(_finish, call), (saved, targets), (True, wanted[1]), cotangents
    )
    if not targets.per_logit:
        columns = columns_of(targets, call)
        d_row = jnp.broadcast_to(d_saved[..., None], (*d_saved.shape, columns.width))
        is_label = columns.ids(d_row.ndim) == targets.per_token["labels"][..., None]
        # A label that is out of range matches no column, but its NaN must still show.
        d_probs = columns.mask(jnp.where(is_label | jnp.isnan(d_row), d_row, 0), 0)
        return _clamp(d_probs, dtype), d_targets
    labels = targets.per_logit["soft_labels"]
    wide = targets._replace(per_logit={"soft_labels": labels.astype(call.dtype)})
    _, (d_probs, through) = value_and_gradients(
        functools.partial(_soft_loss, call), (probs.astype(call.dtype), wide), wanted, d_saved
    )
    d_probs, d_labels = _clamp(d_probs, dtype), _clamp(through.per_logit, labels.dtype)
    return d_probs, d_targets._replace(per_logit=d_labels)


def _soft_loss(call: Call, operands: ScoresAndTargets) -> jax.Array:
    probs, targets = operands
    columns = columns_of(targets, call)
    t = columns.mask(blanked(targets).per_logit["soft_labels"].astype(call.dtype), 0)
    p = columns.mask(keep_rows(targets.kept, probs.astype(call.dtype), 1), 1)
    return jnp.sum(t * _negative_log(p), -1)


def _finish(call: Call, operands: ScoresAndTargets) -> Results:
    saved, targets = operands
    loss = saved if targets.per_logit else _negative_log(keep_rows(targets.kept, saved, 1))
    return finish({"value": weigh(loss, blanked(targets).per_token)}, targets.kept, call)


def _clamp(gradients: Tree, dtype: np.dtype) -> Tree:
    """Keeps a pytree of gradients within what `dtype` can hold."""

    def clamp(gradient: jax.Array) -> jax.Array:
        limit = min(float(jnp.finfo(dtype).max), float(jnp.finfo(gradient.dtype).max))
        return jnp.clip(gradient, -limit, limit)

    return jax.tree.map(clamp, gradients)


def _negative_log(p: jax.Array) -> jax.Array:
    """`-log(p)`, which at 0 is replaced by a line whose height and steepness are `_AT_ZERO`."""
    return jnp.where(p == 0, _AT_ZERO * (1 - p), -jnp.log(jnp.where(p == 0, 1, p)))
