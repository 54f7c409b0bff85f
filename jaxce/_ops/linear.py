"""The fused output head: softmax cross-entropy on logits that are never held whole."""

from collections.abc import Iterable
from typing import Any, Unpack, overload

import jax
from jax import lax

from jaxce._core.checks import ArrayLike
from jaxce._logits.extras import Extras
from jaxce._logits.lazy import LazyLogits
from jaxce._ops.cross_entropy import softmax_cross_entropy
from jaxce._ops.signatures import LinearOptions, NoExtras, SomeExtras
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName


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
    unfused loss does. Unreduced, or with a gradient through an extra, they take four, unless
    `chunk_size` covers all of a device's tokens. If only `hidden` is trained, any gradient of the
    value takes two.

    This is `softmax_cross_entropy(LazyLogits(hidden, kernel, bias), labels)`, and the options that
    are not listed below are that function's.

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
