"""Everything about one call of an op that is known while tracing."""

import dataclasses

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxce._core.products import dot_code
from jaxce._sharding.loss_rules import CLASSES, token_dims
from jaxce._sharding.merge import Axes
from jaxce._sharding.placement import Placement


@dataclasses.dataclass(frozen=True)
class Call:
    """One call's shapes and options. Hashable, to be static under `jit`.

    Attributes:
      placement: Where the call runs.
      token_shape: The token axes, as the caller holds them.
      loss_shape: The shape of the unreduced loss, which may have a 1 for the class axis.
      axis: The position of the class axis in the caller's logits.
      width: The length of the class axis, as the caller holds it, with any padding.
      num_classes: How many columns are real, over all devices.
      dtype: The dtype of statistics and of the results.
      reduction: `"none"`, `"sum"` or `"mean"`.
      extras: The fields of `Extras` that the caller asked for.
      chunk_size: The caller's limit on the tokens of a chunk, if any.
      may_ignore: Whether an argument could make tokens ignored, so that skipping them may pay.
      dot_code: See `products.dot_code`.
    """

    placement: Placement
    token_shape: tuple[int, ...]
    loss_shape: tuple[int, ...]
    axis: int
    width: int
    num_classes: int
    dtype: np.dtype
    reduction: str
    extras: frozenset[str]
    chunk_size: int | None
    may_ignore: bool
    dot_code: object = dataclasses.field(default_factory=dot_code)

    @property
    def token_dims(self) -> tuple[str, ...]:
        return token_dims(len(self.token_shape))

    @property
    def class_axes(self) -> Axes:
        return self.placement.axes(CLASSES)

    @property
    def batch_axes(self) -> Axes:
        return self.placement.axes(*self.token_dims)

    @property
    def reduced(self) -> bool:
        return self.reduction != "none"

    @property
    def token_extras(self) -> frozenset[str]:
        """The extras that an op's formula must give."""
        return self.extras - {"total_weight"}

    def pad_tokens(self, x: jax.Array) -> jax.Array:
        """Appends tokens of zeros, until every device has the same number, and at least one."""
        return self.placement.pad(x, P(*self.token_dims), nonempty=True)
