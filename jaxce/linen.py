"""An output head for Flax Linen."""

from collections.abc import Iterable
from typing import Any, overload

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxce import _head
from jaxce._core.checks import ArrayLike
from jaxce._logits.lazy import LazyLogits
from jaxce._logits.run import Extras
from jaxce._mesh.placement import AxisName, BatchAxisName
from jaxce._ops.signatures import NoExtras, SomeExtras

__all__ = ["SoftmaxHead"]


class SoftmaxHead(nn.Module):
    """A dense layer and its softmax cross-entropy, which never holds the logits.

    It owns `kernel` of shape `[D, V]` and perhaps `bias` of shape `[V]`, as `nn.Dense` does.
    `V` is `num_classes`, padded with zeros. A parameter with a mesh axis is boxed in
    `nn.Partitioned`, and under `jax.set_mesh` is created already split; its shape and values do
    not depend on the mesh. Without a mesh the axis names are unused, with a warning if there are
    several devices.

    Attributes:
      num_classes: The number of real classes.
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
      >>> head = jaxce.linen.SoftmaxHead(10, pad_to_multiple_of=4, class_axis_name="model")
      >>> hidden, labels = np.zeros((8, 16), "float32"), np.arange(8)
      >>> with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"))):
      ...     variables = head.init(jax.random.key(0), hidden, labels)
      ...     loss = head.apply(variables, hidden, labels, reduction="mean")
      >>> print(jax.typeof(variables["params"]["kernel"].value), f"{loss:.4f}")
      float32[16,12@model] 2.3026
    """

    num_classes: int
    use_bias: bool = False
    pad_to_multiple_of: int = 1
    class_axis_name: AxisName = None
    batch_axis_name: BatchAxisName = None
    hidden_axis_name: AxisName = None
    dtype: jax.typing.DTypeLike | None = None
    param_dtype: jax.typing.DTypeLike = jnp.float32
    precision: jax.lax.PrecisionLike = None
    kernel_init: _head.Initializer = _head.KERNEL_INIT
    bias_init: _head.Initializer = _head.BIAS_INIT
    storage_dtype: jax.typing.DTypeLike | None = None
    soft_cap: float | None = None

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
        return _head.loss(self, *self._arrays(hidden), hidden, labels, options)

    def lazy_logits(self, hidden: ArrayLike) -> LazyLogits:
        """Returns the logits of `hidden` without forming them, for any op that takes logits.

        Args:
          hidden: Hidden states of shape `[..., D]`.
        """
        return _head.lazy_logits(self, *self._arrays(hidden), hidden)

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

    @nn.compact
    def _arrays(self, hidden: ArrayLike) -> tuple[jax.Array, jax.Array | None]:
        kernel = self._param("kernel", self.kernel_init, _head.features(hidden))
        return kernel, self._param("bias", self.bias_init) if self.use_bias else None

    @nn.nowrap
    def _param(self, name: str, init: _head.Initializer, *features: int) -> jax.Array:
        def boxed_init(key: jax.Array) -> Any:
            value = _head.create(self, init, key, *features)
            names = _head.partition_names(self, len(features) + 1)
            is_boxed = isinstance(value, nn.meta.AxisMetadata)
            return value if is_boxed or names is None else nn.Partitioned(value, names)

        # `param` would compare a shard's shape with the whole one, and unboxing would add a
        # sharding constraint: either fails inside shard_map.
        box: Any
        if self.has_variable("params", name):
            box = self.get_variable("params", name)
        else:
            box = self.param(name, boxed_init, unbox=False)
        (array,) = jax.tree.leaves(box)
        return array
