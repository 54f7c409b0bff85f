"""Softmax cross-entropy on logits, and fused with the output head that forms them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.arrays import AnyArray, is_floating, nan_unless
from jaxce._core.checks import ArrayLike, as_indices, concrete
from jaxce._logits import cross_entropy
from jaxce._logits.call import Call, Kind, is_local
from jaxce._logits.lazy import LazyLogits, check_logits, whole_columns
from jaxce._logits.options import (
    FRACTION,
    Option,
    check_summable,
    ids_option,
    number_option,
    per_class_option,
    soft_cap_option,
    temperature_option,
)
from jaxce._logits.run import ROW_EXTRAS, Execution, Extras, Request, check, run, with_extras
from jaxce._logits.softmax import OUT_OF_RANGE
from jaxce._logits.sources import RowGradient
from jaxce._logits.tokens import Op, Results, Tokens
from jaxce._mesh.collectives import psum
from jaxce._mesh.loss_rules import CLASSES, class_position
from jaxce._mesh.placement import AnyMesh, AxisName, BatchAxisName
from jaxce._ops.signatures import LinearOptions, NoExtras, SoftmaxOptions, SomeExtras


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
        token of weight 0 is ignored, but the weight has its true gradient if its loss is finite.
      mask: Booleans, `[...]` with 1 for any axis: True keeps a token. With it, a weight of 0 is an
        ordinary weight, whose token has its extras and needs a valid label.
      class_weights: A weight for each class, `[V]` or `[1, V]`.
      label_smoothing: The share of the target, in [0, 1], that goes to `prior`.
      prior: The smoothing distribution, `[V]` or `[1, V]`. Uniform by default.
      z_loss: The weight of the squared logsumexp.
      soft_cap: A positive bound on the logits, or None. A `LazyLogits` that has one takes no other.
      temperature: A positive divisor of the capped logits: a scalar, or `[...]` with 1 for any
        axis.
      num_classes: How many leading columns are real. The rest are padding, and may hold anything.
      reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the total weight of the kept
        tokens on all devices, which for hard labels includes their class weights. If that total is
        0, the mean is 0.
      extras: One or more fields of `Extras` to return as well.
      chunk_size: For a `LazyLogits`, at most this many tokens' logits exist on a device at a time.
        It need not divide anything. The default follows from the shapes and the platform. If it
        covers all of a device's tokens, a loss keeps their gradients to the logits for the
        backward pass, in the products' dtype.
      implementation: `"xla"`, the default, or `"reference"`: the formula on all tokens at once,
        in ordinary JAX, which may gather the logits.
      class_axis_name: The mesh axis, or a tuple of them, that splits the classes. Needed for Auto
        axes and inside `shard_map`; Explicit axes are read from the arrays.
      batch_axis_name: Likewise for the first token axis. A `PartitionSpec` splits several.
      mesh: The mesh of those axes, if neither `jax.set_mesh` nor the arrays give one.

    Returns:
      The loss, in float32 (float64 if the logits are), or `(loss, Extras)` if `extras` names any.
      Unreduced, it has the shape of hard labels, and `[...]` for soft ones.

    Raises:
      ValueError: For a shape, mesh axis or value that cannot be right. A label, option or
        weight that is out of range raises if it is concrete, and gives NaN if it is traced.
      TypeError: For a dtype that cannot be right.

    Examples:
      >>> logits = jnp.log(jnp.array([[1.0, 2.0, 3.0, 4.0]] * 2))
      >>> loss = jaxce.softmax_cross_entropy(logits, [3, -100], reduction="mean")
      >>> print(f"{loss:.4f}")  # -log(0.4)
      0.9163
    """
    checked = check_logits("logits", logits)
    is_last = class_position("logits", checked.source, axis) == len(checked.source.shape) - 1
    if checked.lazy and not is_last:
        raise ValueError(f"A LazyLogits has its classes last, got axis={axis}. Leave axis out.")
    label_option = labels_option(labels, ignore_index, may_be_soft=not checked.lazy)
    options = [
        label_option,
        _class_weights(class_weights, are_summed=label_option.kind is Kind.LABEL),
        number_option("label_smoothing", label_smoothing, *FRACTION, neutral=0),
        per_class_option("prior", prior),
        number_option("z_loss", z_loss, "at least 0", lambda x: x >= 0, neutral=0),
        soft_cap_option(checked, soft_cap),
        temperature_option(temperature),
    ]
    op = _CrossEntropy() if checked.lazy else _CrossEntropyOfArray()
    request = Request(num_classes, mask, extras, weights, reduction)
    how = Execution(chunk_size, implementation, class_axis_name, batch_axis_name, mesh)
    arguments = check([checked], options, request, how, op.extras, axis=axis)
    results = run(op, arguments)
    return with_extras(results["value"], results, arguments)


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    extras: NoExtras = ...,
    **options: Unpack[LinearOptions],
) -> jax.Array: ...
@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    extras: SomeExtras,
    **options: Unpack[LinearOptions],
) -> tuple[jax.Array, Extras]: ...
@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    extras: Iterable[str],
    **options: Unpack[LinearOptions],
) -> Any: ...
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    dtype: jax.typing.DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    storage_dtype: jax.typing.DTypeLike | None = None,
    chunk_size: int | None = None,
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
    implementation: str | None = None,
    class_axis_name: AxisName = None,
    batch_axis_name: BatchAxisName = None,
    hidden_axis_name: AxisName = None,
    mesh: AnyMesh | None = None,
) -> Any:
    """`softmax_cross_entropy(hidden @ kernel + bias, labels)`, without holding the logits.

    The logits exist for one chunk of tokens at a time, and ignored tokens are packed into chunks
    that are skipped. Value and gradient of a `"sum"` or `"mean"` take three matrix products, as the
    unfused loss does. So does each token's loss, if a device has few enough tokens to keep their
    gradients to the logits, or `chunk_size` covers them all. Otherwise, or with a gradient through
    an extra, they take four. If only `hidden` is trained, any gradient of the value takes two.

    This is `softmax_cross_entropy(LazyLogits(hidden, kernel, bias), labels)`.

    The options that it shares with `softmax_cross_entropy` mean the same here.

    Args:
      hidden: Hidden states of shape `[..., D]`.
      kernel: The head's weights, `[D, V]`. For a tied embedding table, pass `embedding.T`. It may
        be split along `V`, along `D` (FSDP), or both.
      labels: Integer class ids of shape `[...]` or `[..., 1]`.
      bias: Of shape `[V]`, added in at least float32. A bias of `-inf` masks its class.
      dtype: The dtype in which `hidden` and `kernel` enter the products; by default, their promoted
        one. Products accumulate in at least float32, and the logits are not rounded to `dtype`.
      precision: The precision of the products.
      storage_dtype: As in `LazyLogits`: `jnp.bfloat16` rounds the logits, to save time and memory.
      hidden_axis_name: As in `LazyLogits`: the mesh axes that split the kernel's rows (FSDP).

    Returns:
      The loss, in float32 (float64 if `hidden` or `kernel` is), or `(loss, Extras)` if `extras`
      names any. Unreduced, it has the shape of the labels.

    Examples:
      >>> hidden, kernel = jnp.ones((3, 16)), jnp.zeros((16, 1000))
      >>> loss = jaxce.linear_cross_entropy(hidden, kernel, [7, 8, -100], reduction="mean")
      >>> print(f"{loss:.4f}")  # log(1000)
      6.9078
    """
    return softmax_cross_entropy(
        LazyLogits(
            hidden,
            kernel,
            bias,
            dtype=dtype,
            precision=precision,
            storage_dtype=storage_dtype,
            hidden_axis_name=hidden_axis_name,
        ),
        labels,
        chunk_size=chunk_size,
        ignore_index=ignore_index,
        weights=weights,
        mask=mask,
        class_weights=class_weights,
        label_smoothing=label_smoothing,
        prior=prior,
        z_loss=z_loss,
        soft_cap=soft_cap,
        temperature=temperature,
        num_classes=num_classes,
        reduction=reduction,
        extras=extras,
        implementation=implementation,
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
    )


def labels_option(labels: ArrayLike, ignore_index: int | None, may_be_soft: bool = True) -> Option:
    """`"labels"` if they are class ids, and `"soft_labels"` if they are floating."""
    array = as_indices("labels", labels)
    hard = ids_option("labels", array, Kind.LABEL, ignore_index)
    return Option("soft_labels", array, Kind.LOGIT) if may_be_soft and is_floating(array) else hard


def _class_weights(value: ArrayLike | None, are_summed: bool) -> Option:
    option = per_class_option("class_weights", value)

    def check(call: Call) -> AnyArray | None:
        weights = option.check(call) if option.check else None
        if weights is None or not (are_summed and call.reduction == "mean"):
            return weights
        placement = call.placement
        axes = placement.manual_axes(CLASSES) if is_local(weights, placement) else ()
        first = placement.offset(CLASSES, call.width) if axes else 0
        real = first + np.arange(weights.size).reshape(weights.shape) < call.num_classes
        if concrete(weights) is None:
            return nan_unless(psum(((weights < 0) & real).sum(), axes) == 0, weights)
        check_summable("class_weights", weights, real)
        return weights

    return dataclasses.replace(option, check=check)


@dataclasses.dataclass(frozen=True)
class _CrossEntropy(Op):
    extras: ClassVar[tuple[str, ...]] = (*ROW_EXTRAS, "total_weight")

    def formula(self, tokens: Tokens) -> Results:
        return cross_entropy.formula(tokens)

    def with_gradient(self, tokens: Tokens) -> tuple[Results, RowGradient]:
        if cross_entropy.is_plain(tokens):
            return cross_entropy.with_gradient(tokens)
        return super().with_gradient(tokens)

    def counts(self, call: Call, given: Mapping[str, jax.Array]) -> jax.Array | None:
        if not given.keys() >= {"class_weights", "labels"}:
            return None
        columns = whole_columns(call.placement, call.width, call.num_classes)
        here = columns.take(given["class_weights"], given["labels"])
        # A label that is out of range gets weight 1. With 0, the total could be 0, and the mean
        # would be 0 instead of NaN.
        return jnp.where(given["labels"] == OUT_OF_RANGE, 1, columns.psum(here))


@dataclasses.dataclass(frozen=True)
class _CrossEntropyOfArray(_CrossEntropy):
    """It saves a few numbers for each token, from which the gradient is one elementwise pass."""

    extras = ("softmax", *_CrossEntropy.extras)
    saved = ("peak", "sums")
    in_chunks = False

    def results(self, call: Call, given: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = {"value": (), "peak": (), "sums": (3 + ("entropy" in call.extras),)}
        return {name: jax.ShapeDtypeStruct(shape, call.dtype) for name, shape in shapes.items()}
