"""The log-probabilities of a few classes of each token."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp

from jaxce._core.arrays import nan_unless
from jaxce._core.checks import ArrayLike, as_indices
from jaxce._logits import cross_entropy
from jaxce._logits.call import Call, Kind
from jaxce._logits.lazy import LazyLogits, check_logits
from jaxce._logits.options import ids_option, soft_cap_option, temperature_option
from jaxce._logits.run import ROW_EXTRAS, Execution, Extras, Request, check, run, with_extras
from jaxce._logits.softmax import IGNORED, OUT_OF_RANGE, Softmax
from jaxce._logits.sources import LogitArray, RowGradient
from jaxce._logits.tokens import Op, Results, Tokens
from jaxce._mesh.placement import AnyMesh, AxisName, BatchAxisName
from jaxce._ops.signatures import LogProbsOptions, NoExtras, SomeExtras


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

    The options that it shares with `softmax_cross_entropy` mean the same here.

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
    checked = check_logits("logits", logits)
    options = [
        ids_option("ids", as_indices("ids", ids), Kind.IDS, ignore_index),
        soft_cap_option(checked, soft_cap),
        temperature_option(temperature),
    ]
    request = Request(num_classes, mask, extras)
    how = Execution(chunk_size, implementation, class_axis_name, batch_axis_name, mesh)
    arguments = check([checked], options, request, how, ROW_EXTRAS)
    results = run(_LogProbs(), arguments)
    return with_extras(results["value"], results, arguments)


@dataclasses.dataclass(frozen=True)
class _LogProbs(Op):
    """For one id of lazy logits, this is the negated cross-entropy, and takes its gradient."""

    def formula(self, tokens: Tokens) -> Results:
        given, ids = tokens.given, tokens.given["ids"]
        if loss := _as_loss(tokens):
            return _negated(cross_entropy.formula(loss), ids)
        cap, temperature = given.get("soft_cap"), given.get("temperature")
        softmax = Softmax.of(tokens.columns, tokens.logits(), cap, temperature, tokens.extras)
        value = jnp.where(ids == IGNORED, 0, softmax.log_probs_at(ids))
        return {"value": value} | softmax.extras(tokens.extras)

    def with_gradient(self, tokens: Tokens) -> tuple[Results, RowGradient]:
        if not (loss := _as_loss(tokens)):
            return super().with_gradient(tokens)
        (results, (rows, scale)), ids = cross_entropy.with_gradient(loss), tokens.given["ids"]
        scale = -nan_unless(ids[:, 0] != OUT_OF_RANGE, scale)
        return _negated(results, ids), RowGradient(rows, scale)

    def results(self, call: Call, given: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
        return {"value": jax.ShapeDtypeStruct(given["ids"].shape[-1:], call.dtype)}


def _as_loss(tokens: Tokens) -> Tokens | None:
    given = dict(tokens.given)
    ids = given.pop("ids")
    if ids.shape[-1] != 1 or "soft_cap" in given or isinstance(tokens.sources[0], LogitArray):
        return None
    return dataclasses.replace(tokens, given=given | {"labels": ids[:, 0]})


def _negated(losses: Results, ids: jax.Array) -> Results:
    return losses | {"value": 0 - nan_unless(ids != OUT_OF_RANGE, losses["value"][:, None])}
