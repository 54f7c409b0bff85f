"""The likeliest classes of each token."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Unpack, overload

import jax.numpy as jnp

from jaxce._core.checks import (
    ArrayLike,
    as_int,
)
from jaxce._logits import reference
from jaxce._logits.arguments import (
    Arguments,
)
from jaxce._logits.call import Call
from jaxce._logits.columns import NO_CLASS
from jaxce._logits.extras import ROW_EXTRAS, Extras
from jaxce._logits.lazy import LazyLogits
from jaxce._logits.op import Op, TokenChunk
from jaxce._logits.options import (
    soft_cap_option,
    temperature_option,
)
from jaxce._logits.results import Results
from jaxce._logits.run import run
from jaxce._logits.softmax import Softmax
from jaxce._logits.sources import Source
from jaxce._logits.widths import exceeds
from jaxce._ops.signatures import (
    NoExtras,
    SomeExtras,
    TopK,
    TopKOptions,
)
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName


@overload
def top_k(
    logits: ArrayLike | LazyLogits,
    k: int,
    *,
    extras: NoExtras = ...,
    **options: Unpack[TopKOptions],
) -> TopK: ...
@overload
def top_k(
    logits: ArrayLike | LazyLogits, k: int, *, extras: SomeExtras, **options: Unpack[TopKOptions]
) -> tuple[TopK, Extras]: ...
@overload
def top_k(
    logits: ArrayLike | LazyLogits, k: int, *, extras: Iterable[str], **options: Unpack[TopKOptions]
) -> Any: ...
def top_k(
    logits: ArrayLike | LazyLogits,
    k: int,
    *,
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
    """The `k` largest log-probabilities of each token, in descending order, and their ids.

    A tie goes to the lowest id on every mesh, so the first id is the `prediction`. Real classes at
    `-inf` come last, and padding never appears. The options that are not listed below are those of
    `softmax_cross_entropy`.

    Args:
      logits: Scores of shape `[..., V]`, or a `LazyLogits`.
      k: A Python integer, at most the number of real classes.
      mask: Booleans, `[...]` with 1 for any axis: True keeps a token. The others get
        log-probabilities of 0, and as ids the smallest int32, which equals no label.
      extras: Any of `"logsumexp"`, `"entropy"` and `"prediction"`, each of shape `[...]`.

    Returns:
      `(log_probs, ids)`, both of shape `[..., k]`, or `((log_probs, ids), Extras)` if `extras`
      names any. A row without a softmax (NaN, or only `-inf`) gets NaN and the smallest int32.

    Examples:
      >>> log_probs, ids = jaxce.top_k(jnp.log(jnp.array([1.0, 4.0, 2.0, 3.0])), 2)
      >>> print(ids, f"{jnp.exp(log_probs).sum():.2f}")
      [1 3] 0.70
    """
    return run(
        _TopK(as_int("k", k, minimum=1)),
        {"logits": logits},
        [soft_cap_option(soft_cap), temperature_option(temperature)],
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
class _TopK(Op):
    k: int
    extras = ROW_EXTRAS
    choices = ("ids",)
    gathers_unnamed = True

    def check(self, sources: Sequence[Source], arguments: Arguments, call: Call) -> None:
        if exceeds(self.k, call.num_classes):
            raise ValueError(
                f"k is {self.k}, but there are only {call.num_classes} real classes. Pass at most "
                "that."
            )

    def formula(self, chunk: TokenChunk) -> Results:
        columns, (logits,), given, _, extras = chunk
        cap, temperature, ids = given.get("soft_cap"), given.get("temperature"), given.get("ids")
        softmax = Softmax.of(columns, logits, cap, temperature, extras)
        if ids is None:
            ranked = columns.mask(softmax.shifted.logits, -jnp.inf)
            ids = softmax.normalizer.or_no_class(columns.top_k(ranked, self.k))
        value = jnp.where(ids < 0, jnp.nan, softmax.log_probs_at(ids))
        return {"value": value, "ids": ids} | softmax.extras(extras)

    def value_shape(self, arguments: Arguments) -> tuple[int, ...]:
        return (self.k,)

    def deliver(self, results: Results) -> TopK:
        return results["value"], results["ids"]

    def reference(self, whole: reference.Whole) -> Any:
        given = whole.given
        x = whole.shaped(whole.logits(), given.get("soft_cap"), given.get("temperature"))
        ids = jnp.argsort(-x, axis=-1, stable=True)[..., : self.k].astype(jnp.int32)
        value = reference.log_probs_at(x, ids)
        ids = jnp.where(jnp.isnan(value), NO_CLASS, ids)
        pair = whole.placed(value), whole.placed(ids)
        return (pair, whole.extras(reference.row_extras(x))) if whole.call.extras else pair
