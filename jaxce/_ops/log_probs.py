"""The log-probabilities of a few classes of each token: those asked for, or the likeliest."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.checks import ArrayLike, as_implementation, as_indices, as_int, warn
from jaxce._logits.call import Call
from jaxce._logits.columns import Columns
from jaxce._logits.heads import Head
from jaxce._logits.loop import Op
from jaxce._logits.passes import over_chunks
from jaxce._logits.projection import RowGradient
from jaxce._logits.results import Results
from jaxce._logits.softmax import Softmax
from jaxce._logits.targets import IGNORED, Arguments, prepare
from jaxce._ops import reference
from jaxce._ops.arguments import check_arguments
from jaxce._ops.calls import check_logits, place_call, rule_of, warn_if_left_to_compiler
from jaxce._ops.cross_entropy import with_one_exponential
from jaxce._ops.extras import ROW_EXTRAS, Extras, Returned, extras_of, unpadded
from jaxce._ops.lazy import LazyLogits
from jaxce._ops.options import check_extras, exceeds
from jaxce._ops.signatures import LogProbsOptions, NoExtras, SomeExtras, TopK, TopKOptions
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
      extras: Any of `"logsumexp"`, `"entropy"` and `"prediction"`, each of shape `[...]`.

    Returns:
      An array of the shape of `ids`, in float32 (float64 if the logits are), or
      `(log_probs, Extras)` if `extras` names any.

    Examples:
      >>> logits = jnp.log(jnp.array([[1.0, 2.0, 3.0, 4.0]]))
      >>> print(jaxce.log_probs(logits, [[3, 0, -100]]).round(3))  # log(0.4), log(0.1), ignored
      [[-0.916... -2.303...  0. ]]
    """
    given, id_array = check_logits("logits", logits), as_indices("ids", ids)
    options = {"soft_cap": soft_cap, "temperature": temperature}
    call = place_call(
        rule_of(given, ids=id_array),
        given,
        num_classes=num_classes,
        extras=check_extras(extras, ROW_EXTRAS),
        chunk_size=chunk_size,
        ignore_index=ignore_index,
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
        others=options,
    )
    arguments = check_arguments(call, options, ids=id_array, ignore_index=ignore_index)
    if as_implementation(implementation) == "reference":
        return reference.log_probs(given.head, arguments, call)
    warn_if_left_to_compiler(call, class_axis_name, batch_axis_name, given)
    return _log_probs(given.head, arguments, call)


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
    given, k = check_logits("logits", logits), as_int("k", k, minimum=1)
    options = {"mask": mask, "soft_cap": soft_cap, "temperature": temperature}
    call = place_call(
        rule_of(given),
        given,
        num_classes=num_classes,
        extras=check_extras(extras, ROW_EXTRAS),
        chunk_size=chunk_size,
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
        others=options,
    )
    if exceeds(k, call.num_classes):
        raise ValueError(
            f"k is {k}, but there are only {call.num_classes} real classes. Pass at most that."
        )
    arguments = check_arguments(call, options)
    if as_implementation(implementation) == "reference":
        return reference.top_k(given.head, arguments, call, k)
    warn_if_left_to_compiler(call, class_axis_name, batch_axis_name, given)
    if not given.lazy and class_axis_name is None and (axes := call.placement.left_to_compiler):
        warn(
            f"top_k cannot see whether the Auto mesh axes {axes} split the classes, and gathers "
            "them if they do. Pass class_axis_name, or class_axis_name=() if they are whole."
        )
    return _top_k(given.head, arguments, call, k)


@functools.partial(jax.jit, static_argnames="call")
def _log_probs(head: Head, arguments: Arguments, call: Call) -> Returned:
    def formula(columns: Columns, logits: jax.Array, ids: jax.Array, **given: jax.Array) -> Results:
        softmax = _softmax(columns, logits, given, call)
        value = jnp.where(ids == IGNORED, 0, softmax.log_probs_at(ids))
        return {"value": value} | softmax.extras(call.extras)

    def shortcut(
        columns: Columns,
        read: Callable[[], jax.Array],
        dtype: np.dtype | None,
        ids: jax.Array,
        **given: jax.Array,
    ) -> tuple[Results, RowGradient | None]:
        """One id's log-probability is its cross-entropy, negated."""
        given["labels"] = ids[:, 0]
        results, gradient = with_one_exponential(call.extras, columns, read, dtype, **given)
        negated = gradient and gradient.times(jnp.full(len(ids), -1, call.dtype))
        return results | {"value": 0 - results["value"][:, None]}, negated

    shape = arguments["ids"].shape[-1:]
    is_plain = shape == (1,) and "soft_cap" not in arguments
    op = Op(formula, call.extras, value_shape=shape, shortcut=shortcut if is_plain else None)
    results = over_chunks(op, [head], prepare(arguments, call), call)
    value = unpadded(results["value"], call)
    return (value, extras_of(results, call)) if call.extras else value


@functools.partial(jax.jit, static_argnames=("call", "k"))
def _top_k(head: Head, arguments: Arguments, call: Call, k: int) -> TopK | tuple[TopK, Extras]:
    def formula(
        columns: Columns, logits: jax.Array, ids: jax.Array | None = None, **given: jax.Array
    ) -> Results:
        softmax = _softmax(columns, logits, given, call)
        if ids is None:
            ranked = columns.mask(softmax.shifted.logits, -jnp.inf)
            ids = softmax.normalizer.or_no_class(columns.top_k(ranked, k))
        value = jnp.where(ids < 0, jnp.nan, softmax.log_probs_at(ids))
        return {"value": value, "ids": ids} | softmax.extras(call.extras)

    op = Op(formula, call.extras | {"ids"}, choices=("ids",), value_shape=(k,))
    results = over_chunks(op, [head], prepare(arguments, call), call)
    pair = unpadded(results["value"], call), unpadded(results["ids"], call)
    return (pair, extras_of(results, call)) if call.extras else pair


def _softmax(
    columns: Columns, logits: jax.Array, given: dict[str, jax.Array], call: Call
) -> Softmax:
    return Softmax.of(columns, logits, given.get("soft_cap"), given.get("temperature"), call.extras)
