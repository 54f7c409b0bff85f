"""The fused output head: softmax cross-entropy on logits that are never held whole."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._arguments import (
    AnyArray,
    ArrayLike,
    accumulator_dtype,
    as_floating,
    as_implementation,
    as_indices,
    as_int,
)
from jaxce._losses import reference
from jaxce._losses.fused import Fused, Operands, Saved
from jaxce._losses.options import check_call, check_extras
from jaxce._losses.results import EXTRAS, deliver, result_dims
from jaxce._losses.terms import Terms, prepare, term_dims
from jaxce._sharding import loss_rules
from jaxce._sharding.launch import DEVICES, launch_with_vjp
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName, Placement


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    dtype: jax.typing.DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    chunk_size: int | None = None,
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
    """`softmax_cross_entropy(hidden @ kernel + bias, labels)`, without holding the logits.

    The logits exist for one chunk of tokens at a time, and ignored tokens are packed into chunks
    that are skipped. Value and gradient of a `"sum"` or `"mean"` take three matrix products, as the
    unfused loss does. Unreduced, or with a gradient through an extra or to an option that shapes
    the logits or the target, they take four.

    The options from `ignore_index` on are those of `softmax_cross_entropy`, except that `extras`
    cannot name `"softmax"`.

    Args:
      hidden: Hidden states of shape `[..., D]`.
      kernel: The head's weights, `[D, V]`. For a tied embedding table, pass `embedding.T`. It may
        be split along `V`, along `D` (FSDP), or both.
      labels: Integer class ids of shape `[...]` or `[..., 1]`.
      bias: Of shape `[V]`, added to the logits in float32. A bias of `-inf` masks its class.
      dtype: The dtype in which `hidden` and `kernel` enter the products; by default, their promoted
        one. Products accumulate in at least float32, and the logits are not rounded back.
      precision: The precision of the products.
      chunk_size: At most this many tokens' logits exist on a device at a time. It need not divide
        anything. The default follows from the shapes and the platform being compiled for.

    Returns:
      The loss, in float32 (float64 if `hidden` or `kernel` is), or `(loss, Extras)` if `extras`
      names any. Unreduced, it has the shape of the labels.

    Examples:
      >>> hidden, kernel = jnp.ones((3, 16)), jnp.zeros((16, 1000))
      >>> loss = jaxce.linear_cross_entropy(hidden, kernel, [7, 8, -100], reduction="mean")
      >>> print(f"{loss:.4f}")  # log(1000)
      6.9078
    """
    hidden, kernel = as_floating("hidden", hidden), as_floating("kernel", kernel)
    terms, settings = check_call(
        loss_rules.linear_cross_entropy(hidden, kernel, as_indices("labels", labels)),
        Terms(None, weights, class_weights, prior, label_smoothing, z_loss, soft_cap, temperature),
        dtype=accumulator_dtype(hidden.dtype, kernel.dtype),
        ignore_index=ignore_index,
        num_classes=num_classes,
        reduction=reduction,
        extras=check_extras(extras, [name for name in EXTRAS if name != "softmax"]),
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
        others=bias,
    )
    settings.placement.check_replicated(CLASSES, hidden=hidden)
    operands = Operands(hidden, kernel, _check_bias(bias, kernel), terms)
    dtype = product_dtype(dtype, hidden, kernel)
    if chunk_size is not None:
        chunk_size = as_int("chunk_size", chunk_size, minimum=1)
    if isinstance(precision, list):
        precision = tuple(precision)
    if as_implementation(implementation) == "reference":
        return reference.linear_cross_entropy(*operands, settings, dtype, precision)
    if class_axis_name is None and batch_axis_name is None:
        _warn_if_left_to_compiler(settings.placement)
    return _linear_cross_entropy(operands, Fused(settings, precision, chunk_size), dtype)


@functools.partial(jax.jit, static_argnames=("fused", "dtype"))
def _linear_cross_entropy(operands: Operands, fused: Fused, dtype: np.dtype) -> Any:
    settings = fused.settings
    tokens = P(*settings.tokens)

    def cast(operands: Operands) -> Operands:
        hidden, kernel, bias, terms = operands
        bias = None if bias is None else bias.astype(settings.dtype)
        return Operands(hidden.astype(dtype), kernel.astype(dtype), bias, terms)

    results = launch_with_vjp(
        settings.placement,
        fused.forward,
        fused.backward,
        operands._replace(
            hidden=settings.placement.pad(operands.hidden, tokens),
            terms=prepare(operands.terms, settings),
        ),
        in_dims=Operands(tokens, P(None, CLASSES), P(CLASSES), term_dims(operands.terms, settings)),
        out_dims=result_dims(settings),
        saved_dims=Saved(stats=tokens, gradients=P(DEVICES)),
        cast=cast,
    )
    return deliver(results, settings)


def _check_bias(value: ArrayLike | None, kernel: AnyArray) -> AnyArray | None:
    if value is None:
        return None
    bias = as_floating("bias", value)
    if bias.shape != kernel.shape[1:]:
        raise ValueError(
            f"bias must have shape {kernel.shape[1:]}, an entry for each column of kernel, got "
            f"{bias.shape}. Pad and split it as the kernel's columns are."
        )
    return bias


def product_dtype(
    dtype: jax.typing.DTypeLike | None, hidden: AnyArray, kernel: AnyArray
) -> np.dtype:
    """The dtype in which `hidden` and `kernel` enter the products."""
    try:
        dtype = jnp.promote_types(hidden.dtype, kernel.dtype) if dtype is None else jnp.dtype(dtype)
    except (TypeError, ValueError):
        raise TypeError(
            f"dtype={dtype!r} gives no dtype for hidden of {hidden.dtype} and kernel of "
            f"{kernel.dtype}. Pass a floating one, such as dtype=jnp.bfloat16."
        ) from None
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be floating, such as jnp.bfloat16, got {dtype}.")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _warn_if_left_to_compiler(placement: Placement) -> None:
    if axes := placement.left_to_compiler:
        warnings.warn(
            f"linear_cross_entropy cannot see how the Auto mesh axes {axes} split its operands, "
            "and may be slow. Pass class_axis_name and batch_axis_name, or batch_axis_name=() to "
            "leave it to the compiler.",
            stacklevel=3,
        )
