"""Softmax cross-entropy on logits, whether they exist or not."""

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.checks import (
    AnyArray,
    ArrayLike,
    as_floating,
    as_indices,
    is_floating,
)
from jaxce._logits import reference
from jaxce._logits.arguments import (
    OUT_OF_RANGE,
    Arguments,
    Kind,
)
from jaxce._logits.call import Call
from jaxce._logits.columns import Columns
from jaxce._logits.extras import ROW_EXTRAS, Extras
from jaxce._logits.lazy import LazyLogits, check_lazy
from jaxce._logits.op import Op, Passes, Shortcut, TokenChunk
from jaxce._logits.options import (
    Option,
    check_summable,
    ids_option,
    number_option,
    per_class_option,
    soft_cap_option,
    temperature_option,
)
from jaxce._logits.results import Results
from jaxce._logits.run import run
from jaxce._logits.softmax import shift
from jaxce._ops import whole_logits
from jaxce._ops.cross_entropy_formula import results_of, sums_here, with_one_exponential
from jaxce._ops.signatures import (
    NoExtras,
    SoftmaxOptions,
    SomeExtras,
)
from jaxce._sharding import loss_rules
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName
from jaxce._sharding.varying import psum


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
    if not isinstance(logits, LazyLogits):
        logits = as_floating("logits", logits)
        label_option = hard_or_soft_labels(logits, labels, ignore_index, axis)
    else:
        source = check_lazy(logits)
        if loss_rules.class_position("logits", source, axis) != len(source.shape) - 1:
            raise ValueError(f"A LazyLogits has its classes last, got axis={axis}. Leave axis out.")
        label_option = ids_option("labels", as_indices("labels", labels), Kind.LABEL, ignore_index)
    options = [
        label_option,
        _class_weights(class_weights, are_summed=label_option.kind is Kind.LABEL),
        number_option("label_smoothing", label_smoothing, "in [0, 1]", lambda x: 0 <= x <= 1, 0),
        per_class_option("prior", prior),
        number_option("z_loss", z_loss, "at least 0", lambda x: x >= 0, neutral=0),
        soft_cap_option(soft_cap),
        temperature_option(temperature),
    ]
    return run(
        _CrossEntropy() if isinstance(logits, LazyLogits) else _CrossEntropyOfArray(),
        {"logits": logits},
        options,
        axis=axis,
        mask=mask,
        weights=weights,
        reduction=reduction,
        num_classes=num_classes,
        extras=extras,
        chunk_size=chunk_size,
        implementation=implementation,
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
    )


def hard_or_soft_labels(
    scores: AnyArray, labels: ArrayLike, ignore_index: int | None, axis: int, name: str = "logits"
) -> Option:
    """`"labels"` if they are class ids, and `"soft_labels"` if they are floating."""
    array = as_indices("labels", labels)
    loss_rules.cross_entropy(scores, array, axis, name)  # It checks their shape and dtype.
    hard = ids_option("labels", array, Kind.LABEL, ignore_index)
    return Option("soft_labels", array, Kind.LOGIT) if is_floating(array) else hard


def _class_weights(value: ArrayLike | None, are_summed: bool) -> Option:
    option = per_class_option("class_weights", value)

    def check(call: Call) -> AnyArray | None:
        weights = option.check(call) if option.check else None
        if weights is not None and are_summed and call.reduction == "mean":
            real = np.arange(weights.size).reshape(weights.shape) < call.num_classes
            check_summable("class_weights", weights, real)
        return weights

    return dataclasses.replace(option, check=check)


@dataclasses.dataclass(frozen=True)
class _CrossEntropy(Op):
    extras: ClassVar[tuple[str, ...]] = (*ROW_EXTRAS, "total_weight")

    def formula(self, chunk: TokenChunk) -> Results:
        columns, (logits,), given, _, extras = chunk
        cap, temperature = given.get("soft_cap"), given.get("temperature")
        peak, shifted = shift(columns, logits, cap, temperature, extras)
        sums = psum(sums_here(shifted, given, extras), columns.axes)
        return results_of(peak, sums, given, extras)

    def shortcut(self, arguments: Arguments) -> Shortcut | None:
        others = {"soft_cap", "label_smoothing", "z_loss", "class_weights"}
        return None if arguments.given.keys() & others else with_one_exponential

    def counts(self, columns: Columns, arguments: Arguments[jax.Array]) -> jax.Array | None:
        given = arguments.given
        if not given.keys() >= {"class_weights", "labels"}:
            return None
        here = columns.take_here(given["class_weights"], given["labels"])
        # A label that is out of range gets weight 1. With 0, the total could be 0, and the mean
        # would be 0 instead of NaN.
        bad = given["labels"] == OUT_OF_RANGE
        return jnp.where(bad | ~arguments.kept, 1, psum(here, columns.axes))

    def reference(self, whole: reference.Whole) -> Any:
        call, given, real = whole.call, whole.given, whole.call.num_classes

        def per_class(name: str, default: jax.Array | int) -> jax.Array:
            row = (
                given[name].ravel()[:real] if name in given else jnp.full(real, default, call.dtype)
            )
            return lax.broadcast_to_rank(row, x.ndim)

        x = whole.shaped(whole.logits(), given.get("soft_cap"), given.get("temperature"))
        class_weights = per_class("class_weights", 1)
        if "soft_labels" in given:
            soft = jnp.moveaxis(given["soft_labels"], call.axis, -1)[..., :real]
            target, counted = jnp.where(whole.kept[..., None], soft, 0), None
        else:
            target = jax.nn.one_hot(given["labels"], real, dtype=call.dtype)
            counted = jnp.where(whole.bad, 1, jnp.sum(class_weights * target, -1))
            target = jnp.where(whole.bad[..., None], jnp.nan, target)
        smoothing = given.get("label_smoothing", 0)
        t = (1 - smoothing) * target + smoothing * per_class(
            "prior", 1 / jnp.asarray(real, x.dtype)
        )
        loss = -reference.expectation(class_weights * t, jax.nn.log_softmax(x))
        if "z_loss" in given:
            loss += given["z_loss"] * jax.nn.logsumexp(x, -1) ** 2
        extras = reference.row_extras(x)
        if "softmax" in call.extras:
            softmax = jax.nn.softmax(
                whole.shaped(
                    whole.logits(0, every_row=True), given.get("soft_cap"), given.get("temperature")
                )
            )
            extras["softmax"] = jnp.pad(softmax, [(0, 0)] * (x.ndim - 1) + [(0, call.width - real)])
        return whole.loss(loss, extras, counted)


@dataclasses.dataclass(frozen=True)
class _CrossEntropyOfArray(_CrossEntropy):
    extras = ("softmax", *_CrossEntropy.extras)

    def own_passes(self) -> Passes:
        return whole_logits.cross_entropy
