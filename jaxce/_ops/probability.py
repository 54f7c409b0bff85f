"""Cross-entropy on probabilities."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.checks import (
    ArrayLike,
    as_floating,
)
from jaxce._core.rows import keep_rows
from jaxce._logits.arguments import (
    Arguments,
    Kind,
    blanked,
    columns_of,
    weigh,
)
from jaxce._logits.call import Call
from jaxce._logits.op import Op, Passes
from jaxce._logits.pullback import Tree, overlay, value_and_gradients
from jaxce._logits.results import Cotangents, Results, finish, result_dims
from jaxce._logits.run import run
from jaxce._logits.sources import LogitArray, Source
from jaxce._ops.cross_entropy import hard_or_soft_labels
from jaxce._ops.whole_logits import Scored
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
    probs = as_floating("probs", probs)
    return run(
        _ProbabilityCrossEntropy(),
        {"probs": probs},
        [hard_or_soft_labels(probs, labels, ignore_index, -1, "probs")],
        mask=mask,
        weights=weights,
        reduction=reduction,
        num_classes=num_classes,
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
    )


@dataclasses.dataclass(frozen=True)
class _ProbabilityCrossEntropy(Op):
    def own_passes(self) -> Passes:
        return _passes


def _passes(source: Source, arguments: Arguments[jax.Array], call: Call) -> Results:
    assert isinstance(source, LogitArray)
    dims, is_soft = arguments.dims(call), "soft_labels" in arguments.given
    return launch_with_vjp(
        call.placement,
        functools.partial(_forward, call),
        functools.partial(_backward, call, source.logits.dtype),
        (call.pad_tokens(jnp.asarray(source.logits)), arguments),
        in_dims=(Kind.LOGIT.dims(call.token_dims), dims),
        out_dims=result_dims((), call),
        saved_dims=dims.kept,
        reread=lambda operands: operands if is_soft else (None, operands[1]),
    )


def _forward(call: Call, operands: Scored, _: object) -> tuple[Results, jax.Array]:
    """Saves each token's matched probability, or its loss if the labels are soft."""
    probs, arguments = operands
    if "soft_labels" in arguments.given:
        here = _soft_loss(call, operands)
    else:
        ids = arguments.given["labels"][..., None]
        here = columns_of(arguments, call).take_here(probs, ids)[..., 0].astype(call.dtype)
    saved = psum(here, call.class_axes)
    return _finish(call, (saved, arguments)), saved


def _backward(
    call: Call,
    dtype: np.dtype,
    operands: Scored,
    wanted: tuple[bool, Arguments[bool]],
    saved: jax.Array,
    cotangents: Cotangents,
) -> tuple[jax.Array | None, Arguments]:
    probs, arguments = operands
    _, (d_saved, d_arguments) = value_and_gradients(
        functools.partial(_finish, call), (saved, arguments), (True, wanted[1]), cotangents
    )
    if "soft_labels" not in arguments.given:
        columns = columns_of(arguments, call)
        d_row = jnp.broadcast_to(d_saved[..., None], (*d_saved.shape, columns.width))
        is_label = columns.ids(d_row.ndim) == arguments.given["labels"][..., None]
        # A label that is out of range matches no column, but its NaN must still show.
        d_probs = columns.mask(jnp.where(is_label | jnp.isnan(d_row), d_row, 0), 0)
        return _clamp(d_probs, dtype), d_arguments
    narrow = arguments.given["soft_labels"].dtype
    wide = arguments.map(lambda kind, x: x.astype(call.dtype) if kind is Kind.LOGIT else x)
    _, (d_probs, through) = value_and_gradients(
        functools.partial(_soft_loss, call), (probs.astype(call.dtype), wide), wanted, d_saved
    )
    d_labels = through.map(lambda kind, x: _clamp(x, narrow) if kind is Kind.LOGIT else None)
    return _clamp(d_probs, dtype), overlay(d_arguments, d_labels)


def _soft_loss(call: Call, operands: Scored) -> jax.Array:
    probs, arguments = operands
    columns = columns_of(arguments, call)
    t = columns.mask(blanked(arguments)["soft_labels"].astype(call.dtype), 0)
    p = columns.mask(keep_rows(arguments.kept, probs.astype(call.dtype), 1), 1)
    return jnp.sum(t * _negative_log(p), -1)


def _finish(call: Call, operands: Scored) -> Results:
    saved, arguments = operands
    loss = (
        saved
        if "soft_labels" in arguments.given
        else _negative_log(keep_rows(arguments.kept, saved, 1))
    )
    return finish({"value": weigh(loss, arguments)}, arguments.kept, call)


def _clamp(gradients: Tree, dtype: np.dtype) -> Tree:
    """Keeps a pytree of gradients within what `dtype` can hold."""

    def clamp(gradient: jax.Array) -> jax.Array:
        limit = min(float(jnp.finfo(dtype).max), float(jnp.finfo(gradient.dtype).max))
        return jnp.clip(gradient, -limit, limit)

    return jax.tree.map(clamp, gradients)


def _negative_log(p: jax.Array) -> jax.Array:
    """`-log(p)`, which at 0 is replaced by a line whose height and steepness are `_AT_ZERO`."""
    return jnp.where(p == 0, _AT_ZERO * (1 - p), -jnp.log(jnp.where(p == 0, 1, p)))
