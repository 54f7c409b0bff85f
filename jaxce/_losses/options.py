"""Checks the arguments that the losses share."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._arguments import (
    AnyArray,
    ArrayLike,
    as_array,
    as_choice,
    as_int,
    concrete,
    culprit,
    in_range,
    is_floating,
)
from jaxce._losses.terms import IGNORED, OUT_OF_RANGE, Settings, Terms, is_local
from jaxce._sharding.loss_rules import CLASSES, token_dims
from jaxce._sharding.merge import Rule
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName, Placement, place


def check_call(
    rule: Rule,
    given: Terms,
    *,
    dtype: np.dtype,
    ignore_index: int | None,
    num_classes: int | None,
    reduction: str,
    extras: frozenset[str] = frozenset(),
    class_axis_name: AxisName,
    batch_axis_name: BatchAxisName,
    mesh: AnyMesh | None,
    others: Any = (),
) -> tuple[Terms, Settings]:
    """Checks a loss's options against the operands of its `rule`, and places the call."""
    reduction = as_choice("reduction", reduction, ("none", "sum", "mean"))
    labels, label_dims = rule.inputs["labels"]
    loss_shape = tuple(n for n, dim in zip(labels.shape, label_dims, strict=True) if dim != CLASSES)
    token_shape = tuple(n for n, dim in zip(loss_shape, rule.outputs[0], strict=True) if dim)
    tokens = token_dims(len(token_shape))
    sums_tokens = reduction != "none" or "total_weight" in extras
    placement = place(
        rule,
        axis_names(class_axis_name, batch_axis_name, tokens),
        mesh,
        communicates=(CLASSES, *tokens) if sums_tokens else (CLASSES,),
        pads=tokens,
        others=(given, others),
    )
    columns, num_classes = check_classes(rule, placement, num_classes)
    settings = Settings(
        placement, token_shape, loss_shape, columns, num_classes, dtype, reduction, extras
    )
    weights = _check_weights(given.weights, rule, settings)
    scalars = {
        "label_smoothing": _unless(0, fraction("label_smoothing", given.label_smoothing)),
        "z_loss": _unless(0, _scalar("z_loss", given.z_loss, "at least 0", lambda x: x >= 0)),
        "soft_cap": positive("soft_cap", given.soft_cap),
        "temperature": _unless(1, positive("temperature", given.temperature)),
    }
    placement.check_replicated(CLASSES, weights=weights, **scalars)
    if ignore_index is not None:
        ignore_index = as_int("ignore_index", ignore_index)
    if not is_floating(labels):
        placement.check_replicated(CLASSES, labels=labels)
        labels = _check_labels(labels, weights, ignore_index, settings)
    class_weights = _check_per_class("class_weights", given.class_weights, settings)
    if class_weights is not None and not is_floating(labels):
        _check_summable("class_weights", class_weights, settings, real=num_classes)
    prior = _check_per_class("prior", given.prior, settings)
    return Terms(labels, weights, class_weights, prior, **scalars), settings


def axis_names(classes: AxisName, batch: BatchAxisName, tokens: tuple[str, ...]) -> dict[str, Any]:
    """The `names` argument of `place`."""
    return {"class_axis_name": (classes, [CLASSES]), "batch_axis_name": (batch, tokens)}


def check_classes(rule: Rule, placement: Placement, num_classes: int | None) -> tuple[int, int]:
    """Returns the length of the class axis as the caller holds it, and the real classes in all."""
    name, scores, dims = next((n, x, d) for n, (x, d) in rule.inputs.items() if CLASSES in d)
    columns = scores.shape[tuple(dims).index(CLASSES)]
    if columns == 0:
        raise ValueError(f"{name} must have at least one class, got shape {scores.shape}.")
    total = placement.global_length(CLASSES, columns)
    real = total if num_classes is None else as_int("num_classes", num_classes, minimum=1)
    if real > total:
        raise ValueError(
            f"num_classes is {real}, but {name} has only {total} classes. If it is one shard of "
            "them inside shard_map, pass class_axis_name."
        )
    fix = f"Pad it to {{padded}} columns and pass num_classes={real}."
    placement.check_divides(name, CLASSES, columns, fix)
    placement.check_sharded(CLASSES, name, scores)
    return columns, real


def check_extras(extras: str | Iterable[str], offered: Collection[str]) -> frozenset[str]:
    names = extras if isinstance(extras, Iterable) and not isinstance(extras, str) else [extras]
    return frozenset(as_choice("each of extras", name, offered) for name in names)


def class_lengths(
    per_class: AnyArray, placement: Placement, columns: int, num_classes: int
) -> set[int]:
    """The lengths that the class axis of a prior or of class weights may have."""
    if is_local(per_class, placement):
        placement.check_sharded(CLASSES, "a prior or class_weights that is split", per_class)
        return {columns}
    return {placement.global_length(CLASSES, columns), num_classes}


def fraction(name: str, value: ArrayLike | None) -> AnyArray | None:
    return _scalar(name, value, "in [0, 1]", lambda x: 0 <= x <= 1)


def positive(name: str, value: ArrayLike | None) -> AnyArray | None:
    return _scalar(name, value, "positive", lambda x: x > 0)


def _scalar(
    name: str, value: ArrayLike | None, expected: str, holds: Callable[[float], bool]
) -> AnyArray | None:
    if value is None:
        return None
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


def _unless(neutral: int, scalar: AnyArray | None) -> AnyArray | None:
    return None if isinstance(scalar, np.ndarray) and scalar == neutral else scalar


def _check_weights(value: ArrayLike | None, rule: Rule, settings: Settings) -> AnyArray | None:
    """Returns a scalar, or an array with the rank of the unreduced loss."""
    if value is None:
        return None
    weights, shape = as_array("weights", value), settings.token_shape
    full = shape if weights.ndim == len(shape) else settings.loss_shape
    fits = weights.ndim == len(full) and all(
        n in (1, m) for n, m in zip(weights.shape, full, strict=True)
    )
    if weights.ndim and not fits:
        raise ValueError(
            f"weights must be a scalar or have shape {shape}, with 1 for any axis, got "
            f"{weights.shape}. Keep every token axis, as in weights[:, None]; for a weight on each "
            "class, pass class_weights."
        )
    _check_summable("weights", weights, settings)
    if isinstance(weights, np.ndarray):
        weights = weights.astype(settings.dtype, copy=False)
    if 0 < weights.ndim < len(settings.loss_shape):
        position = tuple(rule.outputs[0]).index(None)
        return weights[(slice(None),) * position + (None,)]
    return weights


def _check_summable(
    name: str, weights: AnyArray, settings: Settings, real: int | None = None
) -> None:
    known = concrete(weights) if settings.reduction == "mean" else None
    if known is None:
        return
    if real is not None:  # Padding may hold anything.
        known = known * (np.arange(known.size) < real).reshape(known.shape)
    if (known < 0).any():
        raise ValueError(
            f"{name} must not be negative under reduction='mean', which divides by their sum, "
            f"got {known.min()}. For signed weights, such as advantages, use reduction='sum'."
        )


def _check_per_class(name: str, value: ArrayLike | None, settings: Settings) -> AnyArray | None:
    if value is None:
        return None
    array = as_array(name, value)
    lengths = class_lengths(array, settings.placement, settings.columns, settings.num_classes)
    if array.shape not in [shape for n in lengths for shape in ((n,), (1, n))]:
        expected = " or ".join(f"({n},)" for n in sorted(lengths))
        raise ValueError(
            f"{name} must have one entry for each class, in shape {expected}, got {array.shape}."
        )
    return array


def _check_labels(
    labels: AnyArray, weights: AnyArray | None, ignore_index: int | None, settings: Settings
) -> AnyArray:
    """Returns int32 labels in which whatever is no class is `IGNORED` or `OUT_OF_RANGE`."""
    classes = settings.num_classes
    known = concrete(labels)
    known_weights = np.ones(()) if weights is None else concrete(weights)
    if known is not None and known_weights is not None:
        bad = (_encode(known, ignore_index, classes) == OUT_OF_RANGE) & (known_weights != 0)
        if bad.any():
            raise ValueError(
                f"labels must be in [0, {classes}) or equal ignore_index={ignore_index}, got "
                f"{culprit(known, bad)}. To skip such tokens, pass that value as "
                "ignore_index or give them weight 0."
            )
    return _encode(labels, ignore_index, classes)


def _encode(labels: AnyArray, ignore_index: int | None, classes: int) -> AnyArray:
    xp: Any = np if isinstance(labels, np.ndarray) else jnp
    ids = xp.where(in_range(labels, classes), labels.astype(np.int32), OUT_OF_RANGE)
    # A Python integer beyond the dtype's range would wrap: -100 equals uint8 156.
    limits = jnp.iinfo(labels.dtype)
    if ignore_index is None or not limits.min <= ignore_index <= limits.max:
        return ids
    return xp.where(labels == labels.dtype.type(ignore_index), IGNORED, ids)
