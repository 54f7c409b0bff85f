"""Softmax cross-entropy on logits."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._arguments import (
    ArrayLike,
    accumulator_dtype,
    as_floating,
    as_implementation,
    as_indices,
)
from jaxce._losses import reference, rows
from jaxce._losses.options import check_call, check_extras
from jaxce._losses.pullback import add, pullback
from jaxce._losses.results import EXTRAS, Results, deliver, finish, finish_gradient, result_dims
from jaxce._losses.rows import RowStats
from jaxce._losses.terms import Settings, Terms, prepare, term_dims
from jaxce._losses.tiling import sweep
from jaxce._sharding import loss_rules
from jaxce._sharding.launch import launch_with_vjp
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName
from jaxce._sharding.varying import vary, varying
from jaxce._slicing import loop_slice

_CPU_BLOCK = 2**19  # Logits in one block of rows: 2 MiB in float32.


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
    ignore_index: int | None = -100,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    prior: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    num_classes: int | None = None,
    reduction: str = "none",
    extras: str | Iterable[str] = (),
    implementation: str | None = None,
    class_axis_name: AxisName = None,
    batch_axis_name: BatchAxisName = None,
    mesh: AnyMesh | None = None,
) -> Any:
    """Cross-entropy between the softmax of `logits` and `labels`, with classes on any devices.

    With `...` for the token axes and `V` for the classes:

        x    = soft_cap * tanh(logits / soft_cap) / temperature
        t    = (1 - label_smoothing) * target + label_smoothing * prior
        loss = weights * (-sum(class_weights * t * log_softmax(x)) + z_loss * logsumexp(x) ** 2)

    The logits are never gathered, and neither a softmax nor a one-hot is stored. Every floating
    argument has a gradient, and the numeric options may be traced.

    Args:
      logits: Scores of shape `[..., V]`. A logit of `-inf` masks its class.
      labels: Integer class ids of shape `[...]` or `[..., 1]`, or floating soft labels of the
        logits' shape, whose rows need not sum to 1.
      axis: The class axis of `logits`.
      ignore_index: The class id of tokens whose loss and gradients are exactly 0, or None.
      weights: A weight for each token: a scalar, or `[...]` with 1 for any axis. A token of weight
        0 is ignored.
      class_weights: A weight for each class, `[V]` or `[1, V]`.
      label_smoothing: The share of the target, in [0, 1], that goes to `prior`.
      prior: The smoothing distribution, `[V]` or `[1, V]`. Uniform by default.
      z_loss: The weight of the squared logsumexp.
      soft_cap: A positive bound on the logits, or None.
      temperature: A positive divisor of the capped logits.
      num_classes: How many leading columns are real. The rest are padding, and may hold anything.
      reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the total weight of the kept
        tokens on all devices, which for hard labels includes their class weights. It is 0 if that
        total is.
      extras: One or more fields of `Extras` to return as well.
      implementation: `"xla"`, the default, or `"reference"`: the formula in plain `jax.numpy`,
        which may gather the logits, and which supports `jax.jvp`.
      class_axis_name: The mesh axis, or a tuple of them, that splits the classes. Needed for Auto
        axes and inside `shard_map`; Explicit axes are read from the arrays.
      batch_axis_name: Likewise for the first token axis. A `PartitionSpec` splits several.
      mesh: The mesh of those axes, if neither `jax.set_mesh` nor the arrays give one.

    Returns:
      The loss, in float32 (float64 if the logits are), or `(loss, Extras)` if `extras` names any.
      Unreduced, it has the shape of hard labels, and `[...]` for soft ones.

    Raises:
      ValueError: For a shape, mesh axis or value that cannot be right. A label outside
        `[0, num_classes)` raises if it is concrete, and gives NaN if it is traced.
      TypeError: For a dtype that cannot be right.

    Examples:
      >>> logits = jnp.log(jnp.array([[1.0, 2.0, 3.0, 4.0]] * 2))
      >>> loss = jaxce.softmax_cross_entropy(logits, [3, -100], reduction="mean")
      >>> print(f"{loss:.4f}")  # -log(0.4)
      0.9163
    """
    logits = as_floating("logits", logits)
    axis = loss_rules.class_position("logits", logits, axis)
    terms, settings = check_call(
        loss_rules.cross_entropy(logits, as_indices("labels", labels), axis),
        Terms(None, weights, class_weights, prior, label_smoothing, z_loss, soft_cap, temperature),
        dtype=accumulator_dtype(logits.dtype),
        ignore_index=ignore_index,
        num_classes=num_classes,
        reduction=reduction,
        extras=check_extras(extras, EXTRAS),
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
    )
    if as_implementation(implementation) == "reference":
        return reference.softmax_cross_entropy(logits, terms, settings, axis)
    return _softmax_cross_entropy(logits, terms, settings, axis)


@functools.partial(jax.jit, static_argnames=("settings", "axis"))
def _softmax_cross_entropy(logits: jax.Array, terms: Terms, settings: Settings, axis: int) -> Any:
    dims = P(*settings.tokens, CLASSES)
    results = launch_with_vjp(
        settings.placement,
        functools.partial(_forward, settings),
        functools.partial(_backward, settings),
        (
            settings.placement.pad(jnp.moveaxis(logits, axis, -1), dims),
            prepare(terms, settings, axis),
        ),
        in_dims=(dims, term_dims(terms, settings)),
        out_dims=result_dims(settings),
        saved_dims=P(*settings.tokens),
    )
    return deliver(results, settings, axis)


def _forward(settings: Settings, operands: Any, wanted: Any) -> tuple[Results, RowStats]:
    logits, terms = _vary_logits(operands)
    stats = rows.merge(_local_stats(logits, terms, settings), terms, settings)
    softmax = rows.softmax(logits, stats, terms, settings) if "softmax" in settings.extras else None
    return finish(stats, terms, settings, softmax), stats


def _backward(
    settings: Settings, operands: Any, wanted: Any, stats: RowStats, cotangents: Results
) -> tuple[jax.Array | None, Terms]:
    logits, terms = _vary_logits(operands)
    d_sums, d_terms = finish_gradient(stats, terms, wanted[1], cotangents, settings)
    d_logits, live = None, terms.kept
    if cotangents.softmax is not None:
        live |= stats.sums.exp > 0
        d_logits, through_sums, through_terms = pullback(
            lambda x, sums, terms: rows.softmax(x, stats._replace(sums=sums), terms, settings),
            (logits.astype(settings.dtype), stats.sums, terms),
            (wanted[0], True, wanted[1]),
            cotangents.softmax,
        )
        d_sums = d_sums._replace(exp=d_sums.exp + through_sums.exp)
        d_terms = add(d_terms, through_terms)
    peak = jnp.where(live, stats.peak, 0)
    (through_terms,) = pullback(
        lambda terms: rows.row_sums(logits, peak, terms, settings, live),
        (terms,),
        (wanted[1],),
        d_sums,
    )
    if wanted[0]:
        d_logits = add(d_logits, rows.logits_gradient(logits, peak, d_sums, terms, settings, live))
    return d_logits, add(d_terms, through_terms)


def _vary_logits(operands: Any) -> tuple[jax.Array, Terms]:
    """Makes all that follows from the logits a device's own share, to be summed once at the end."""
    logits, terms = operands
    return vary(logits, varying(operands)), terms


@jax.named_scope("row_stats")
def _local_stats(logits: jax.Array, terms: Terms, settings: Settings) -> RowStats:
    def of_rows(logits: jax.Array, terms: Terms) -> RowStats:
        live = None if "softmax" in settings.extras else terms.kept
        return rows.row_stats(logits, terms, settings, live)

    def in_blocks(logits: jax.Array, terms: Terms) -> RowStats:
        """XLA's CPU back end stores the operand of most row sums, so keep that in the cache."""
        count = terms.kept.size
        flat = jax.tree.map(
            lambda x: x.reshape(count, *x.shape[terms.kept.ndim :]), (logits, terms.per_token())
        )

        def block(_: None, start: jax.Array, size: int, __: None) -> tuple[None, RowStats]:
            logits, per_token = jax.tree.map(lambda x: loop_slice(x, start, size), flat)
            return None, of_rows(logits, terms.for_tokens(per_token))

        _, parts = sweep(block, None, count, max(2, _CPU_BLOCK // logits.shape[-1]))
        return jax.tree.map(
            lambda *parts: jnp.concatenate(parts, axis=None).reshape(terms.kept.shape),
            *(part for part in parts if part is not None),
        )

    # Slicing rows that the compiler has split would gather them.
    if logits.size <= _CPU_BLOCK or settings.placement.left_to_compiler:
        return of_rows(logits, terms)
    return lax.platform_dependent(logits, terms, cpu=in_blocks, default=of_rows)
