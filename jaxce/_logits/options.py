"""How an op declares its options: each with its kind and its check."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.checks import (
    AnyArray,
    ArrayLike,
    as_array,
    as_indices,
    as_int,
    concrete,
    culprit,
    in_range,
)
from jaxce._logits.arguments import IGNORED, OUT_OF_RANGE, Arguments, Kind, on_token_axes
from jaxce._logits.call import Call
from jaxce._logits.columns import NO_CLASS
from jaxce._logits.shaping import largest_cap
from jaxce._logits.widths import class_lengths
from jaxce._sharding.loss_rules import CLASSES


@dataclasses.dataclass(frozen=True)
class Option:
    """An argument that an op takes beside its logits.

    Attributes:
      name: Its name, in errors and in `TokenChunk.given`.
      value: What the caller passed. It is an array already if it has a say in the placement, as
        labels, ids, rows and entries for each logit do.
      kind: Which axes it has.
      check: Gives the checked array once the call is placed, or None if that has no effect.
      check_kept: `(checked, kept, call) -> kept` raises for a concrete bad value of a kept token.
        It returns which tokens remain kept, or None if that depends on a traced value.
      may_ignore: Whether it can make tokens ignored.
    """

    name: str
    value: Any
    kind: Kind
    check: Callable[[Call], AnyArray | None] | None = None
    check_kept: Callable[[AnyArray, Any, Call], Any] | None = None
    may_ignore: bool = False


def check_options(options: Sequence[Option], call: Call) -> Arguments:
    """Checks the options, and returns those that have an effect."""
    checked: dict[str, Any] = {o.name: o.check(call) if o.check else o.value for o in options}
    options = [option for option in options if checked[option.name] is not None]
    given = {option.name: checked[option.name] for option in options}
    whole = {o.name: given[o.name] for o in options if o.kind not in (Kind.CLASS, Kind.LOGIT)}
    call.placement.check_replicated(CLASSES, **whole)

    # If a traced value decides which tokens are kept, their values are not checked.
    kept: Any = np.True_
    weights = known(given.get("weights"), call)
    if "mask" in given:
        kept = known(given["mask"], call)
    elif "weights" in given:
        kept = None if weights is None else weights != 0
    if call.reduction == "mean" and weights is not None and kept is not None:
        check_summable("weights", weights, kept)
    for option in options:
        if option.check_kept and kept is not None:
            kept = option.check_kept(given[option.name], kept, call)
    return Arguments(given, tuple((option.name, option.kind) for option in options), None, None)


def number_option(
    name: str,
    value: ArrayLike | None,
    expected: str,
    holds: Callable[[float], bool],
    neutral: float | None = None,
) -> Option:
    """A single number, which may be traced. A concrete one that is `neutral` costs nothing."""

    def check(call: Call) -> AnyArray | None:
        number = representable(name, scalar(name, value, expected, holds), call.dtype)
        return _unless(neutral, number)

    return Option(name, value, Kind.NUMBER, check)


def per_token_option(name: str, value: ArrayLike | None, hint: str = "") -> Option:
    """A number for each token. The `hint` ends the error for a wrong shape."""

    def check(call: Call) -> AnyArray:
        array = _check_per_token(name, value, call, hint)
        return array.astype(call.dtype, copy=False) if isinstance(array, np.ndarray) else array

    return Option(name, value, Kind.TOKEN, check)


def per_class_option(name: str, value: Any) -> Option:
    """A number for each class."""

    def check(call: Call) -> AnyArray:
        array = as_array(name, value)
        lengths = class_lengths(array, call.placement, call.width, call.num_classes)
        if array.shape not in [shape for n in lengths for shape in ((n,), (1, n))]:
            expected = " or ".join(f"({n},)" for n in sorted(lengths))
            raise ValueError(
                f"{name} must have one entry for each class, in shape {expected}, got "
                f"{array.shape}."
            )
        return array

    return Option(name, value, Kind.CLASS, check)


def ids_option(name: str, value: ArrayLike | None, kind: Kind, ignore_index: int | None) -> Option:
    """A `LABEL` or `IDS`, as int32. A token that has only `ignore_index` is ignored."""
    ids: Any = None if value is None else as_indices(name, value)
    index = None if ignore_index is None else as_int("ignore_index", ignore_index)
    ignored = (index,) if kind is Kind.LABEL else (index, NO_CLASS)

    def check_kept(_: AnyArray, kept: Any, call: Call) -> Any:
        values = known(ids, call) if kind is Kind.LABEL else concrete(ids)
        if values is None or not isinstance(call.num_classes, int):
            return None
        encoded = _encode(values, ignored, call.num_classes)
        if (
            bad := (encoded == OUT_OF_RANGE) & (kept if kind is Kind.LABEL else kept[..., None])
        ).any():
            raise ValueError(
                f"{name} must be in [0, {call.num_classes}) or equal ignore_index={index}, got "
                f"{culprit(values, bad)}. To skip such tokens, pass that value as ignore_index or "
                "mask them."
            )
        return kept & (encoded != IGNORED).any(tuple(range(len(call.token_shape), values.ndim)))

    def check(call: Call) -> AnyArray:
        return _encode(ids, ignored, call.num_classes)

    return Option(name, ids, kind, check, check_kept, may_ignore=index is not None)


def weights_option(value: ArrayLike | None) -> Option:
    hint = "; for a weight on each class, pass class_weights"
    return dataclasses.replace(per_token_option("weights", value, hint), may_ignore=True)


def mask_option(value: ArrayLike | None) -> Option:
    def check(call: Call) -> AnyArray:
        hint = "; to mask a class, give it a logit or a bias of -inf"
        mask = _check_per_token("mask", value, call, hint)
        if mask.dtype != bool:
            raise TypeError(
                f"mask must be boolean, got dtype {mask.dtype}. Pass mask != 0, or pass it as "
                "weights."
            )
        return mask

    return Option("mask", value, Kind.TOKEN, check, may_ignore=True)


def soft_cap_option(value: Any, name: str = "soft_cap") -> Option:
    return Option(name, value, Kind.NUMBER, lambda call: check_soft_cap(name, value, call.dtype))


def temperature_option(value: Any) -> Option:
    name = "temperature"

    def check(call: Call) -> AnyArray | None:
        array = _check_per_token(name, value, call)
        if array.ndim and array.dtype != bool:
            return array.astype(call.dtype, copy=False) if isinstance(array, np.ndarray) else array
        return _unless(1, representable(name, positive(name, value), call.dtype, divides=True))

    def check_kept(checked: AnyArray, kept: Any, call: Call) -> Any:
        x, tiny = known(checked, call), jnp.finfo(call.dtype).tiny
        if x is not None and (kept & ~((x >= tiny) & (x < np.inf))).any():
            raise ValueError(
                "temperature must be finite and positive for every kept token. For a greedy "
                "rollout's temperature of 0, pass 1 or ignore its tokens."
            )
        return kept

    return Option(name, value, Kind.TOKEN, check, check_kept)


def known(x: AnyArray | None, call: Call) -> AnyArray | None:
    """The values on the token axes, or None if they are absent or traced."""
    values = None if x is None else concrete(x)
    return None if values is None else on_token_axes(values, call)


def check_summable(name: str, weights: AnyArray, counted: AnyArray | bool = True) -> None:
    """Raises if a concrete weight is negative where `counted` is true.

    The mean divides by the sum of those.
    """
    known = concrete(weights)
    if known is not None and ((known < 0) & counted).any():
        raise ValueError(
            f"{name} must not be negative under reduction='mean', which divides by their sum, "
            f"got {known.min()}. For signed weights, such as advantages, use reduction='sum'."
        )


def fraction(name: str, value: ArrayLike) -> AnyArray:
    return scalar(name, value, "in [0, 1]", lambda x: 0 <= x <= 1)


def positive(name: str, value: ArrayLike) -> AnyArray:
    return scalar(name, value, "positive", lambda x: x > 0)


def check_soft_cap(name: str, value: ArrayLike, dtype: np.dtype) -> AnyArray | None:
    """Returns None for a cap too large to have an effect in `dtype`."""
    cap = positive(name, value)
    if isinstance(cap, np.ndarray) and cap >= largest_cap(dtype):
        return None
    return representable(name, cap, dtype, divides=True)


def representable(name: str, number: AnyArray, dtype: np.dtype, divides: bool = False) -> AnyArray:
    """Raises if a concrete number is too large for `dtype`, or `divides` and is too small."""
    if not isinstance(number, np.ndarray):
        return number
    limits = jnp.finfo(dtype)
    lowest = float(limits.tiny) if divides else 0.0
    if not lowest <= abs(float(number)) <= float(limits.max):
        raise ValueError(
            f"{name} is {number}, which {dtype} cannot hold. Pass a value between {lowest:.3g} and "
            f"{float(limits.max):.3g} in size."
        )
    return number


def scalar(name: str, value: Any, expected: str, holds: Callable[[float], bool]) -> AnyArray:
    """Checks a single number. A concrete one is returned as a NumPy array."""
    array = as_array(name, value)
    if array.ndim or array.dtype == bool:
        got = f"shape {array.shape}" if array.ndim else "a bool"
        raise TypeError(f"{name} must be a single number, {expected}, got {got}.")
    if isinstance(array, jax.core.Tracer):
        return array
    number = float(array)
    if not (math.isfinite(number) and holds(number)):
        raise ValueError(f"{name} must be finite and {expected}, got {number}.")
    return np.asarray(number)


def _unless(neutral: float | None, number: AnyArray) -> AnyArray | None:
    """None for a concrete number that has no effect, so that it costs nothing."""
    return None if isinstance(number, np.ndarray) and number == neutral else number


def _check_per_token(name: str, value: Any, call: Call, hint: str = "") -> AnyArray:
    """Checks a scalar, or an array that has every token axis or a 1 in its place."""
    array, shape = as_array(name, value), call.token_shape
    full = shape if array.ndim == len(shape) else call.loss_shape
    fits = array.ndim == len(full) and all(
        n in (1, m) for n, m in zip(array.shape, full, strict=True)
    )
    if array.ndim and not fits:
        raise ValueError(
            f"{name} must be a scalar or have shape {shape}, with 1 for any axis, got "
            f"{array.shape}. Keep every token axis, as in {name}[:, None]{hint}."
        )
    return array


def _encode(indices: AnyArray, ignored: tuple[int | None, ...], classes: int) -> AnyArray:
    """Returns int32 indices in which whatever is no class is `IGNORED` or `OUT_OF_RANGE`."""
    is_static = isinstance(classes, int)  # It is symbolic under `jax.export`.
    xp: Any = np if isinstance(indices, np.ndarray) and is_static else jnp
    valid = (
        in_range(indices, classes)
        if is_static
        else (indices >= 0) & (indices < xp.asarray(classes))
    )
    encoded = xp.where(valid, indices.astype(np.int32), OUT_OF_RANGE)
    # A Python integer beyond the dtype's range would wrap: -100 equals uint8 156.
    limits = jnp.iinfo(indices.dtype)
    for value in ignored:
        if value is not None and limits.min <= value <= limits.max:
            encoded = xp.where(indices == indices.dtype.type(value), IGNORED, encoded)
    return encoded
