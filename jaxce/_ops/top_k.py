"""The likeliest classes of each token."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._core.checks import ArrayLike, as_int
from jaxce._logits.call import Call, exceeds, warn_if_classes_may_be_gathered
from jaxce._logits.lazy import LazyLogits, check_logits
from jaxce._logits.options import soft_cap_option, temperature_option
from jaxce._logits.run import ROW_EXTRAS, Execution, Extras, Request, check, run, with_extras
from jaxce._logits.softmax import Columns, Softmax
from jaxce._logits.tokens import Op, Results, Tokens
from jaxce._mesh.placement import AnyMesh, AxisName, BatchAxisName
from jaxce._ops.signatures import LogProbsAndIds, NoExtras, SomeExtras, TopKOptions


@overload
def top_k(
    logits: ArrayLike | LazyLogits,
    k: int,
    *,
    extras: NoExtras = ...,
    **options: Unpack[TopKOptions],
) -> LogProbsAndIds: ...
@overload
def top_k(
    logits: ArrayLike | LazyLogits, k: int, *, extras: SomeExtras, **options: Unpack[TopKOptions]
) -> tuple[LogProbsAndIds, Extras]: ...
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
    `-inf` come last, and padding never appears.

    The options that it shares with `softmax_cross_entropy` mean the same here.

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
    k = as_int("k", k, minimum=1)
    checked = check_logits("logits", logits)
    options = [soft_cap_option(checked, soft_cap), temperature_option(temperature)]
    request = Request(num_classes, mask, extras)
    how = Execution(chunk_size, implementation, class_axis_name, batch_axis_name, mesh)
    arguments = check([checked], options, request, how, ROW_EXTRAS)
    call = arguments.call
    if exceeds(k, call.num_classes):
        raise ValueError(
            f"k is {k}, but there are only {call.num_classes} real classes. Pass at most that."
        )
    warn_if_classes_may_be_gathered(call, checked, class_axis_name)
    results = run(_TopK(k), arguments)
    return with_extras((results["value"], results["ids"]), results, arguments)


@dataclasses.dataclass(frozen=True)
class _TopK(Op):
    k: int
    saved = ("ids",)

    def formula(self, tokens: Tokens) -> Results:
        cap, temperature = tokens.given.get("soft_cap"), tokens.given.get("temperature")
        softmax = Softmax.of(tokens.columns, tokens.logits(), cap, temperature, tokens.extras)
        ids = tokens.saved.get("ids")
        if ids is None:
            ids = softmax.normalizer.or_no_class(self._best(tokens.columns, softmax.shifted.logits))
        value = jnp.where(ids < 0, jnp.nan, softmax.log_probs_at(ids))
        return {"value": value, "ids": ids} | softmax.extras(tokens.extras)

    def results(self, call: Call, given: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
        dtypes = {"value": call.dtype, "ids": jnp.int32}
        return {name: jax.ShapeDtypeStruct((self.k,), dtype) for name, dtype in dtypes.items()}

    def _best(self, columns: Columns, x: jax.Array) -> jax.Array:
        """The ids of each whole row's `k` largest entries, descending, the lowest id on a tie."""
        x = lax.stop_gradient(jnp.where(x == 0, 0, x))  # `lax.top_k` would rank 0.0 above -0.0.
        if columns.is_whole:
            return lax.top_k(x, self.k)[1]
        values, ids = lax.top_k(x, min(self.k, columns.width))
        values, ids = columns.of_each_shard(values), columns.of_each_shard(columns.first + ids)
        return jnp.take_along_axis(ids, lax.top_k(values, self.k)[1], -1, mode="promise_in_bounds")
