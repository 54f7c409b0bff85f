"""Checks the arguments that an op takes beside its logits, once the call is placed."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxce._core.checks import (
    AnyArray,
    ArrayLike,
    as_int,
    concrete,
    culprit,
    in_range,
    is_floating,
)
from jaxce._logits.call import Call
from jaxce._logits.columns import NO_CLASS
from jaxce._logits.targets import IGNORED, OUT_OF_RANGE, on_token_axes
from jaxce._ops import options
from jaxce._sharding.loss_rules import CLASSES


def check_arguments(
    call: Call,
    given: Mapping[str, ArrayLike | None],
    *,
    labels: AnyArray | None = None,
    ids: AnyArray | None = None,
    ignore_index: int | None = None,
) -> dict[str, AnyArray]:
    """Returns the arguments that have an effect, with labels and ids as int32.

    `labels` and `ids` are arrays whose shapes have been checked. Floating labels are returned as
    `"soft_labels"`.
    """
    checked = {n: _CHECKS[n](n, value, call) for n, value in given.items() if value is not None}
    arguments = {name: x for name, x in checked.items() if x is not None}
    if ignore_index is not None:
        ignore_index = as_int("ignore_index", ignore_index)
    if ids is not None:
        arguments["ids"] = _encode(ids, (ignore_index, NO_CLASS), call.num_classes)
    if labels is not None and not is_floating(labels):
        arguments["labels"] = _encode(labels, (ignore_index,), call.num_classes)
    shared = {name: x for name, x in arguments.items() if name not in ("class_weights", "prior")}
    call.placement.check_replicated(CLASSES, **shared)
    if labels is not None and is_floating(labels):
        arguments["soft_labels"], labels = labels, None
    _check_values(arguments, labels, ids, ignore_index, call)
    return arguments


def _check_values(
    arguments: dict[str, AnyArray],
    labels: AnyArray | None,
    ids: AnyArray | None,
    ignore_index: int | None,
    call: Call,
) -> None:
    """Raises for a concrete bad value of a kept token.

    If a traced value decides which tokens are kept, nothing is checked.
    """

    def known(x: AnyArray | None) -> AnyArray | None:
        """The values on the token axes, or None if they are absent or traced."""
        values = None if x is None else concrete(x)
        return None if values is None else on_token_axes(values, call)

    weights, temperature = known(arguments.get("weights")), known(arguments.get("temperature"))
    kept: Any = np.True_  # None, once it depends on a traced value.
    if "mask" in arguments:
        kept = known(arguments["mask"])
    elif "weights" in arguments:
        kept = None if weights is None else weights != 0

    if call.reduction == "mean" and weights is not None and kept is not None:
        options.check_summable("weights", weights, kept)
    if call.reduction == "mean" and labels is not None and "class_weights" in arguments:
        class_weights = arguments["class_weights"]
        real = np.arange(class_weights.size).reshape(class_weights.shape) < call.num_classes
        options.check_summable("class_weights", class_weights, real)

    if labels is not None and kept is not None:
        other = "mask them" if "mask" in arguments else "give them weight 0"
        fix = f"To skip such tokens, pass that value as ignore_index or {other}."
        used = _check_indices("labels", known(labels), kept, (ignore_index,), call.num_classes, fix)
        kept = None if used is None else kept & used
    if ids is not None:
        fix = "To skip such ids, pass that value as ignore_index."
        ignored = ignore_index, NO_CLASS
        used = _check_indices("ids", concrete(ids), True, ignored, call.num_classes, fix)
        kept = None if used is None else used.any(-1)
    if temperature is not None and kept is not None:
        _check_temperatures(temperature, kept, call.dtype)


def _check_temperatures(temperature: AnyArray, kept: AnyArray, dtype: np.dtype) -> None:
    if (kept & ~((temperature >= jnp.finfo(dtype).tiny) & (temperature < np.inf))).any():
        raise ValueError(
            "temperature must be finite and positive for every kept token. For a greedy "
            "rollout's temperature of 0, pass 1 or ignore its tokens."
        )


def _check_indices(
    name: str,
    values: AnyArray | None,
    kept: AnyArray | bool,
    ignored: tuple[int | None, ...],
    classes: int,
    fix: str,
) -> AnyArray | None:
    """Raises for a kept index that is no class. Returns which indices are not `ignored`."""
    if values is None or not isinstance(classes, int):
        return None
    encoded = _encode(values, ignored, classes)
    if (bad := (encoded == OUT_OF_RANGE) & kept).any():
        raise ValueError(
            f"{name} must be in [0, {classes}) or equal ignore_index={ignored[0]}, got "
            f"{culprit(values, bad)}. {fix}"
        )
    return encoded != IGNORED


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


def _weights(name: str, value: ArrayLike, call: Call) -> AnyArray:
    weights = options.check_per_token(name, value, call)
    return weights.astype(call.dtype, copy=False) if isinstance(weights, np.ndarray) else weights


def _mask(name: str, value: ArrayLike, call: Call) -> AnyArray:
    mask = options.check_per_token(name, value, call)
    if mask.dtype != bool:
        raise TypeError(
            f"mask must be boolean, got dtype {mask.dtype}. Pass mask != 0, or pass it as weights."
        )
    return mask


def _temperature(name: str, value: ArrayLike, call: Call) -> AnyArray | None:
    temperature = options.check_per_token(name, value, call)
    if temperature.ndim and temperature.dtype != bool:
        return _weights(name, temperature, call)
    return options.unless(1, options.representable(name, options.positive(name, value), call.dtype))


def _factor(
    expected: str, holds: Callable[[float], bool], name: str, value: ArrayLike, call: Call
) -> AnyArray | None:
    """A number that multiplies a term of the loss, which a concrete 0 drops."""
    number = options.scalar(name, value, expected, holds)
    return options.unless(0, options.representable(name, number, call.dtype))


def _soft_cap(name: str, value: ArrayLike, call: Call) -> AnyArray | None:
    return options.check_soft_cap(name, value, call.dtype)


def _beta(name: str, value: ArrayLike, call: Call) -> AnyArray:
    expected = 'strictly between 0 and 1 (for those limits, pass divergence="kl" or "reverse_kl")'
    beta = options.scalar(name, value, expected, lambda x: 0 < x < 1 and 0 < call.dtype.type(x) < 1)
    if isinstance(beta, np.ndarray):
        return beta
    return jnp.where((beta > 0) & (beta < 1), beta, jnp.nan)


_CHECKS: dict[str, Callable[[str, ArrayLike, Call], AnyArray | None]] = {
    "weights": _weights,
    "mask": _mask,
    "temperature": _temperature,
    "class_weights": options.check_per_class,
    "prior": options.check_per_class,
    "label_smoothing": lambda name, value, _: options.unless(0, options.fraction(name, value)),
    "z_loss": functools.partial(_factor, "at least 0", lambda x: x >= 0),
    "soft_weight": functools.partial(_factor, "real", lambda _: True),
    "hard_weight": functools.partial(_factor, "real", lambda _: True),
    "soft_cap": _soft_cap,
    "teacher_soft_cap": _soft_cap,
    "beta": _beta,
}
