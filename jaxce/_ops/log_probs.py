"""The log-probabilities of a few classes of each token."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.checks import (
    ArrayLike,
    as_indices,
)
from jaxce._logits import reference
from jaxce._logits.arguments import (
    IGNORED,
    Arguments,
    Kind,
    nan_if_out_of_range,
)
from jaxce._logits.extras import ROW_EXTRAS, Extras
from jaxce._logits.lazy import LazyLogits
from jaxce._logits.op import Op, Shortcut, TokenChunk
from jaxce._logits.options import (
    ids_option,
    soft_cap_option,
    temperature_option,
)
from jaxce._logits.results import Results
from jaxce._logits.run import run
from jaxce._logits.softmax import Softmax
from jaxce._logits.sources import RowGradient
from jaxce._ops.cross_entropy_formula import with_one_exponential
from jaxce._ops.signatures import (
    LogProbsOptions,
    NoExtras,
    SomeExtras,
)
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName


@overload
def log_probs(
    logits: ArrayLike | LazyLogits,
    ids: ArrayLike,
    *,
    extras: NoExtras = ...,
    **options: Unpack[LogProbsOptions],
) -> jax.Array: ...
@overload
def log_probs(
    logits: ArrayLike | LazyLogits,
    ids: ArrayLike,
    *,
    extras: SomeExtras,
    **options: Unpack[LogProbsOptions],
) -> tuple[jax.Array, Extras]: ...
@overload
def log_probs(
    logits: ArrayLike | LazyLogits,
    ids: ArrayLike,
    *,
    extras: Iterable[str],
    **options: Unpack[LogProbsOptions],
) -> Any: ...
def log_probs(
    logits: ArrayLike | LazyLogits,
    ids: ArrayLike,
    *,
    ignore_index: int | None = -100,
    mask: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    num_classes: int | None = None,
    extras: str | Iterable[str] = (),
    chunk_size: int | None = None,
    implementation: str | None = None,
    class_axis_name: AxisName = None,
    batch_axis_name: BatchAxisName = None,
    mesh: AnyMesh | None = None,
) -> Any:
    """`log_softmax(x)` at `K` ids of each token, where `x` is after the cap and the temperature.

    The options that are not listed below are those of `softmax_cross_entropy`.

    Args:
      logits: Scores of shape `[..., V]`, or a `LazyLogits`.
      ids: Integer class ids of shape `[..., K]`, which may repeat. For one id a token, pass
        `ids[..., None]`.
      ignore_index: An id equal to this, or to the smallest int32, gives 0 with gradient 0. A token
        with only such ids is ignored. That 0 reads as a probability of 1, so leave those entries
        out when you renormalise, with `where=`.
      mask: Booleans, `[...]` with 1 for any axis: True keeps a token. The others get zeros.
      extras: Any of `"logsumexp"`, `"entropy"` and `"prediction"`, each of shape `[...]`.

    Returns:
      An array of the shape of `ids`, in float32 (float64 if the logits are), or
      `(log_probs, Extras)` if `extras` names any.

    Examples:
      >>> logits = jnp.log(jnp.array([[1.0, 2.0, 3.0, 4.0]]))
      >>> print(jaxce.log_probs(logits, [[3, 0, -100]]).round(3))  # log(0.4), log(0.1), ignored
      [[-0.916... -2.303...  0. ]]
    """
    options = [
        ids_option("ids", as_indices("ids", ids), Kind.IDS, ignore_index),
        soft_cap_option(soft_cap),
        temperature_option(temperature),
    ]
    return run(
        _LogProbs(),
        {"logits": logits},
        options,
        mask=mask,
        num_classes=num_classes,
        extras=extras,
        chunk_size=chunk_size,
        implementation=implementation,
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
    )


@dataclasses.dataclass(frozen=True)
class _LogProbs(Op):
    extras = ROW_EXTRAS

    def formula(self, chunk: TokenChunk) -> Results:
        columns, (logits,), given, _, extras = chunk
        cap, temperature, ids = given.get("soft_cap"), given.get("temperature"), given["ids"]
        softmax = Softmax.of(columns, logits, cap, temperature, extras)
        value = jnp.where(ids == IGNORED, 0, softmax.log_probs_at(ids))
        return {"value": value} | softmax.extras(extras)

    def value_shape(self, arguments: Arguments) -> tuple[int, ...]:
        return arguments.given["ids"].shape[-1:]

    def shortcut(self, arguments: Arguments) -> Shortcut | None:
        is_plain = self.value_shape(arguments) == (1,) and "soft_cap" not in arguments.given
        return _negated_cross_entropy if is_plain else None

    def reference(self, whole: reference.Whole) -> Any:
        given = whole.given
        x = whole.shaped(whole.logits(), given.get("soft_cap"), given.get("temperature"))
        value = whole.placed(reference.log_probs_at(x, given["ids"]))
        return (value, whole.extras(reference.row_extras(x))) if whole.call.extras else value


def _negated_cross_entropy(
    chunk: TokenChunk, read: Callable[[], jax.Array], dtype: np.dtype | None
) -> tuple[Results, RowGradient | None]:
    labels = chunk.given["ids"][:, 0]
    chunk = chunk._replace(given={**chunk.given, "labels": labels})
    results, gradient = with_one_exponential(chunk, read, dtype)
    value = 0 - nan_if_out_of_range(results["value"], labels)
    if gradient is not None and gradient.scale is not None:
        gradient = RowGradient(gradient.rows, -nan_if_out_of_range(gradient.scale, labels))
    return results | {"value": value[:, None]}, gradient
