"""An output head for Flax NNX."""

from collections.abc import Iterable
from typing import Any, overload

import flax
import jax
import jax.numpy as jnp

from jaxce import _head
from jaxce._core.checks import ArrayLike, as_int
from jaxce._logits.lazy import LazyLogits
from jaxce._logits.options import positive
from jaxce._logits.run import Extras
from jaxce._mesh.placement import AxisName, BatchAxisName
from jaxce._ops.signatures import NoExtras, SomeExtras

try:
    from flax import nnx
except (ImportError, AttributeError) as error:  # NNX uses private names of JAX's, which change.
    raise ImportError(
        f"jaxce.nnx needs flax.nnx, which Flax {flax.__version__} cannot import on JAX "
        f"{jax.__version__}. Upgrade Flax (pip install --upgrade flax). If it is up to date, "
        f'install an earlier JAX (pip install "jax<{jax.__version__}") or use jaxce.linen.'
    ) from error

__all__ = ["SoftmaxHead"]


class SoftmaxHead(nnx.Module):
    """A linear layer and its softmax cross-entropy, which never holds the logits.

    It owns `kernel` of shape `[D, V]` and perhaps `bias` of shape `[V]`, as `nnx.Linear` does.
    `V` is `num_classes`, padded with zeros. Under `jax.set_mesh` they are created already split;
    their shapes and values do not depend on the mesh. Without a mesh the axis names are unused,
    with a warning if there are several devices.

    Args:
      in_features: The hidden size, `D`.
      num_classes: The number of real classes.
      rngs: The source of the `params` keys.
      use_bias: Whether to add a bias to the logits.
      pad_to_multiple_of: `V` is the next multiple of this, which `class_axis_name` must divide.
      class_axis_name: The mesh axis, or tuple of them, that splits `V`.
      batch_axis_name: The mesh axis that splits the tokens, as in `linear_cross_entropy`.
      hidden_axis_name: The mesh axis that splits the kernel's `D` (FSDP).
      dtype: The dtype of the product's operands. By default, their promoted type.
      param_dtype: The dtype of the parameters.
      precision: The precision of the products.
      kernel_init: The initializer of the kernel's real columns.
      bias_init: The initializer of the bias's real entries.
      storage_dtype: None, or `jnp.bfloat16` to round the logits, as in `LazyLogits`.
      soft_cap: A positive bound on the logits, or None. It applies in every method.

    Examples:
      >>> from flax import nnx
      >>> with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"))):
      ...     head = jaxce.nnx.SoftmaxHead(
      ...         16, 10, pad_to_multiple_of=4, class_axis_name="model", rngs=nnx.Rngs(0)
      ...     )
      ...     loss = head(jnp.zeros((8, 16)), jnp.arange(8), reduction="mean")
      >>> print(jax.typeof(head.kernel[...]), f"{loss:.4f}")
      float32[16,12@model] 2.3026
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        rngs: nnx.Rngs,
        use_bias: bool = False,
        pad_to_multiple_of: int = 1,
        class_axis_name: AxisName = None,
        batch_axis_name: BatchAxisName = None,
        hidden_axis_name: AxisName = None,
        dtype: jax.typing.DTypeLike | None = None,
        param_dtype: jax.typing.DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: _head.Initializer = _head.KERNEL_INIT,
        bias_init: _head.Initializer = _head.BIAS_INIT,
        storage_dtype: jax.typing.DTypeLike | None = None,
        soft_cap: float | None = None,
    ) -> None:
        self.in_features = as_int("in_features", in_features, minimum=1)
        self.num_classes = as_int("num_classes", num_classes, minimum=1)
        self.use_bias = use_bias
        self.pad_to_multiple_of = as_int("pad_to_multiple_of", pad_to_multiple_of, minimum=1)
        self.class_axis_name = class_axis_name
        self.batch_axis_name = batch_axis_name
        self.hidden_axis_name = hidden_axis_name
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision
        self.storage_dtype = storage_dtype
        # An array would become a part of the state, and so of a checkpoint.
        self.soft_cap = None if soft_cap is None else float(positive("soft_cap", soft_cap))
        self.kernel = self._param(kernel_init, rngs.params(), self.in_features)
        self.bias = self._param(bias_init, rngs.params()) if use_bias else nnx.data(None)

    @overload
    def __call__(
        self, hidden: ArrayLike, labels: ArrayLike, *, extras: NoExtras = ..., **options: Any
    ) -> jax.Array: ...
    @overload
    def __call__(
        self, hidden: ArrayLike, labels: ArrayLike, *, extras: SomeExtras, **options: Any
    ) -> tuple[jax.Array, Extras]: ...
    @overload
    def __call__(
        self, hidden: ArrayLike, labels: ArrayLike, *, extras: Iterable[str], **options: Any
    ) -> Any: ...
    def __call__(self, hidden: ArrayLike, labels: ArrayLike, **options: Any) -> Any:
        """Returns `linear_cross_entropy` with the head's parameters.

        Args:
          hidden: Hidden states of shape `[..., D]`.
          labels: Integer class ids of shape `[...]`.
          **options: Those of `linear_cross_entropy`, except `bias` and `num_classes`, which the
            head supplies. One that is also a field of the head replaces that field.
        """
        return _head.loss(self, *self._arrays(), hidden, labels, options)

    def lazy_logits(self, hidden: ArrayLike) -> LazyLogits:
        """Returns the logits of `hidden` without forming them, for any op that takes logits.

        Args:
          hidden: Hidden states of shape `[..., D]`.
        """
        return _head.lazy_logits(self, *self._arrays(), hidden)

    def logits(
        self,
        hidden: ArrayLike,
        *,
        soft_cap: _head.SoftCap = ...,
        temperature: jax.typing.ArrayLike = 1.0,
    ) -> jax.Array:
        """Returns logits `[..., V]` for decoding, in at least float32, with padding at `-inf`.

        Args:
          hidden: Hidden states of shape `[..., D]`.
          soft_cap: A cap in place of the head's own, or None for no cap.
          temperature: A positive divisor of the capped logits.
        """
        return _head.logits(self.lazy_logits(hidden), soft_cap, temperature)

    def _arrays(self) -> tuple[jax.Array, jax.Array | None]:
        return self.kernel[...], None if self.bias is None else self.bias[...]

    def _param(self, init: _head.Initializer, key: jax.Array, *features: int) -> nnx.Param:
        own_metadata: dict[str, Any] = {}

        def bare_init(*args: Any) -> Any:
            value = init(*args)
            if not isinstance(value, nnx.VariableMetadata):
                return value
            own_metadata.update(value.metadata)  # From nnx.with_partitioning.
            return value.raw_value

        value = _head.create(self, bare_init, key, *features)
        names = _head.partition_names(self, value.ndim)
        if names is None or "out_sharding" in own_metadata:
            return nnx.Param(value, **own_metadata)
        if not _flax_can_shard():
            own_metadata["eager_sharding"] = False  # An optimizer copies this to its own state.
        param = nnx.Param(value, **own_metadata)
        param.set_metadata(out_sharding=names)  # Afterwards, since `value` is split already.
        return param


def _flax_can_shard() -> bool:
    """Flax splits a new variable as its metadata says, but raises on no mesh or on a mixed one."""
    mesh = jax.sharding.get_abstract_mesh()
    return not mesh.empty and (mesh.are_all_axes_explicit or mesh.are_all_axes_auto)
