"""What the ops' signatures share: the types of their options, and the descriptions of those.

The types let a type checker know when `Extras` are returned. Each op has three overloads: for no
extras, for a name or a tuple of at least one, and for any other iterable, whose length a type
checker cannot know.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypedDict

import jax
from jax import lax

from jaxce._core.checks import ArrayLike
from jaxce._mesh.placement import AnyMesh, AxisName, BatchAxisName

NoExtras: TypeAlias = tuple[()]
SomeExtras: TypeAlias = str | tuple[str, *tuple[str, ...]]
LogProbsAndIds: TypeAlias = tuple[jax.Array, jax.Array]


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


class SampleOptions(TopKOptions, total=False):
    top_k: ArrayLike | None
    top_p: ArrayLike | None
    min_p: ArrayLike | None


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


def describe_shared_options(op: Callable[..., Any], described: Callable[..., Any]) -> None:
    """Completes the `Args` of the op's docstring from those of another, so each is written once."""
    if not op.__doc__:  # As under `python -OO`.
        return
    text, section = inspect.cleandoc(op.__doc__), re.compile(r"(?<=\nArgs:\n)(?: .*\n)+")
    entries: dict[str, str] = {}
    for source in (inspect.getdoc(described) or "", text):
        found = re.findall(r"^(  \*?(\w+):.*\n(?:    .*\n)*)", section.findall(source)[0], re.M)
        entries |= {name: entry for entry, name in found}
    in_order = "".join(entries[name] for name in inspect.signature(op).parameters)
    op.__doc__ = section.sub(lambda _: in_order, text)
