"""What the ops' overloads share, so that a type checker knows when `Extras` are returned.

Each op has three: for no extras, for a name or a tuple of at least one, and for any other iterable,
whose length a type checker cannot know.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypedDict

import jax
from jax import lax

from jaxce._core.checks import ArrayLike
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName

NoExtras: TypeAlias = tuple[()]
SomeExtras: TypeAlias = str | tuple[str, *tuple[str, ...]]
TopK: TypeAlias = tuple[jax.Array, jax.Array]


class _CommonOptions(TypedDict, total=False):
    mask: ArrayLike | None
    num_classes: int | None
    chunk_size: int | None
    implementation: str | None
    class_axis_name: AxisName
    batch_axis_name: BatchAxisName
    mesh: AnyMesh | None


class _Reducing(_CommonOptions, total=False):
    weights: ArrayLike | None
    reduction: str


class MapTokensOptions(_Reducing, total=False):
    shared: Mapping[str, Any] | None


class TopKOptions(_CommonOptions, total=False):
    soft_cap: ArrayLike | None
    temperature: ArrayLike


class LogProbsOptions(TopKOptions, total=False):
    ignore_index: int | None


class _LossOptions(LogProbsOptions, _Reducing, total=False):
    pass


class DistillationOptions(_LossOptions, total=False):
    divergence: str
    beta: ArrayLike
    soft_weight: ArrayLike
    hard_weight: ArrayLike
    teacher_soft_cap: ArrayLike | None


class _CrossEntropyOptions(_LossOptions, total=False):
    class_weights: ArrayLike | None
    label_smoothing: ArrayLike
    prior: ArrayLike | None
    z_loss: ArrayLike


class SoftmaxOptions(_CrossEntropyOptions, total=False):
    axis: int


class LinearOptions(_CrossEntropyOptions, total=False):
    bias: ArrayLike | None
    dtype: jax.typing.DTypeLike | None
    precision: lax.PrecisionLike
    storage_dtype: jax.typing.DTypeLike | None
    hidden_axis_name: AxisName
