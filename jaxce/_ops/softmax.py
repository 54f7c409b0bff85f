"""Softmax cross-entropy on logits, whether they exist or not."""

import functools
from collections.abc import Iterable
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp

from jaxce._core.checks import ArrayLike, as_implementation, as_indices
from jaxce._logits.call import Call
from jaxce._logits.heads import Head
from jaxce._logits.projection import Projection
from jaxce._logits.targets import Arguments, prepare
from jaxce._ops import cross_entropy, reference, whole_logits
from jaxce._ops.arguments import check_arguments
from jaxce._ops.calls import check_logits, place_call, rule_of, warn_if_left_to_compiler
from jaxce._ops.extras import (
    ROW_EXTRAS,
    Extras,
    Returned,
    deliver_loss,
    loss_over_chunks,
    per_token_extras,
)
from jaxce._ops.lazy import LazyLogits
from jaxce._ops.options import check_extras
from jaxce._ops.signatures import NoExtras, SoftmaxOptions, SomeExtras
from jaxce._sharding import loss_rules
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName


@overload
def softmax_cross_entropy(
    logits: ArrayLike | LazyLogits,
    labels: ArrayLike,
    *,
    extras: NoExtras = ...,
    **options: Unpack[SoftmaxOptions],
) -> jax.Array: ...
@overload
def softmax_cross_entropy(
    logits: ArrayLike | LazyLogits,
    labels: ArrayLike,
    *,
    extras: SomeExtras,
    **options: Unpack[SoftmaxOptions],
) -> tuple[jax.Array, Extras]: ...
@overload
def softmax_cross_entropy(
    logits: ArrayLike | LazyLogits,
    labels: ArrayLike,
    *,
    extras: Iterable[str],
    **options: Unpack[SoftmaxOptions],
) -> Any: ...
def softmax_cross_entropy(
    logits: ArrayLike | LazyLogits,
    labels: ArrayLike,
    *,
    axis: int = -1,
    ignore_index: int | None = -100,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    prior: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    num_classes: int | None = None,
    reduction: str = "none",
    extras: str | Iterable[str] = (),
    chunk_size: int | None = None,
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
      logits: Scores of shape `[..., V]`. A logit of `-inf` masks its class. With a `LazyLogits`,
        the labels must be class ids, `axis` must be the last, and there is no `"softmax"` extra.
      labels: Integer class ids of shape `[...]` or `[..., 1]`, or floating soft labels of the
        logits' shape, whose rows need not sum to 1.
      axis: The class axis of `logits`.
      ignore_index: The class id of tokens whose loss and gradients are exactly 0, or None.
      weights: A weight for each token: a scalar, or `[...]` with 1 for any axis. Without `mask`, a
        token of weight 0 is ignored.
      mask: Booleans in any shape that `weights` may have: True keeps a token. With it, a weight of
        0 is an ordinary weight, whose token has its extras and needs a valid label.
      class_weights: A weight for each class, `[V]` or `[1, V]`.
      label_smoothing: The share of the target, in [0, 1], that goes to `prior`.
      prior: The smoothing distribution, `[V]` or `[1, V]`. Uniform by default.
      z_loss: The weight of the squared logsumexp.
      soft_cap: A positive bound on the logits, or None.
      temperature: A positive divisor of the capped logits, in any shape that `weights` may have.
      num_classes: How many leading columns are real. The rest are padding, and may hold anything.
      reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the total weight of the kept
        tokens on all devices, which for hard labels includes their class weights. If that total is
        0, the mean is 0.
      extras: One or more fields of `Extras` to return as well.
      chunk_size: For a `LazyLogits`, at most this many tokens' logits exist on a device at a time.
        It need not divide anything. The default follows from the shapes and the platform. If it
        covers all of a device's tokens, their logits are kept for the backward pass.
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
    given, label_array = check_logits("logits", logits), as_indices("labels", labels)
    axis = loss_rules.class_position("logits", given, axis)
    offered = [*ROW_EXTRAS, "total_weight"]
    if given.lazy is None:
        rule = loss_rules.cross_entropy(given.head, label_array, axis)
        offered.insert(0, "softmax")
    elif axis == len(given.shape) - 1:
        rule = rule_of(given, labels=label_array)
    else:
        raise ValueError(f"A LazyLogits has its classes last, got axis={axis}. Leave axis out.")
    options = {
        "weights": weights,
        "mask": mask,
        "class_weights": class_weights,
        "label_smoothing": label_smoothing,
        "prior": prior,
        "z_loss": z_loss,
        "soft_cap": soft_cap,
        "temperature": temperature,
    }
    call = place_call(
        rule,
        given,
        axis=axis,
        num_classes=num_classes,
        reduction=reduction,
        extras=check_extras(extras, offered),
        chunk_size=chunk_size,
        ignore_index=ignore_index,
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
        others=options,
    )
    arguments = check_arguments(call, options, labels=label_array, ignore_index=ignore_index)
    if as_implementation(implementation) == "reference":
        return reference.cross_entropy(given.head, arguments, call)
    warn_if_left_to_compiler(call, class_axis_name, batch_axis_name, given)
    return _softmax_cross_entropy(given.head, arguments, call)


@functools.partial(jax.jit, static_argnames="call")
def _softmax_cross_entropy(head: Head, arguments: Arguments, call: Call) -> Returned:
    targets = prepare(arguments, call)
    if isinstance(head, Projection):
        op = cross_entropy.on_the_loop(arguments, per_token_extras(call))
        return loss_over_chunks(op, [head], targets, call)
    results = whole_logits.cross_entropy(jnp.moveaxis(head, call.axis, -1), targets, call)
    return deliver_loss(results, targets, call)
