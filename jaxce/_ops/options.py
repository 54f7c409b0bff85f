"""Checks of single arguments, which several ops share."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.checks import MAX_COUNT, AnyArray, ArrayLike, as_array, as_choice, as_int, concrete
from jaxce._logits.call import Call
from jaxce._logits.shaping import largest_cap
from jaxce._logits.targets import is_local
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.merge import Rule
from jaxce._sharding.placement import AxisName, BatchAxisName, Placement


def axis_names(classes: AxisName, batch: BatchAxisName, tokens: tuple[str, ...]) -> dict[str, Any]:
    """The `names` argument of `place`."""
    return {"class_axis_name": (classes, [CLASSES]), "batch_axis_name": (batch, tokens)}


def class_operands(rule: Rule) -> list[tuple[str, AnyArray, int]]:
    """Each operand that has a class axis, with its name and that axis's length."""
    return [
        (name, x, x.shape[tuple(dims).index(CLASSES)])
        for name, (x, dims) in rule.inputs.items()
        if CLASSES in dims
    ]


def check_classes(rule: Rule, placement: Placement, num_classes: int | None) -> tuple[int, int]:
    """Returns the length of the class axis as the caller holds it, and the real classes in all."""
    name, scores, width = class_operands(rule)[0]
    real = count_classes(name, scores, width, placement, num_classes)
    check_divisible(name, width, real, placement)
    return width, real


def check_divisible(name: str, width: int, num_classes: int, placement: Placement) -> None:
    fix = f"Pad it to {{padded}} columns and pass num_classes={num_classes}."
    placement.check_divides(name, CLASSES, width, fix)


def count_classes(
    name: str, scores: AnyArray, width: int, placement: Placement, num_classes: int | None
) -> int:
    """The real classes over all devices, of an operand with `width` columns."""
    if width == 0:
        raise ValueError(f"{name} must have at least one class, got shape {scores.shape}.")
    total = placement.global_length(CLASSES, width)
    real = total if num_classes is None else as_int("num_classes", num_classes, minimum=1)
    if exceeds(total, MAX_COUNT):
        raise ValueError(
            f"{name} has {total} classes, but class ids are int32, so at most {MAX_COUNT} are "
            "possible. Factor the classes into groups, with a softmax for each level."
        )
    if exceeds(real, total):
        raise ValueError(
            f"num_classes is {real}, but {name} has only {total} classes. If it is one shard of "
            "them inside shard_map, pass class_axis_name."
        )
    placement.check_sharded(CLASSES, name, scores)
    return real


def exceeds(size: int, limit: int) -> bool:
    """Whether `size > limit`, as far as that is known under `jax.export`."""
    return not any(map(jax.export.is_symbolic_dim, (size, limit))) and size > limit


def check_extras(extras: str | Iterable[str], offered: Collection[str]) -> frozenset[str]:
    names = extras if isinstance(extras, Iterable) and not isinstance(extras, str) else [extras]
    return frozenset(as_choice("each of extras", name, offered) for name in names)


def class_lengths(
    per_class: AnyArray, placement: Placement, width: int, num_classes: int
) -> set[int]:
    """The lengths that the class axis of a prior or of class weights may have."""
    if is_local(per_class, placement):
        placement.check_sharded(CLASSES, "a prior or class_weights that is split", per_class)
        return {width}
    return {placement.global_length(CLASSES, width), num_classes}


def check_per_class(name: str, value: ArrayLike, call: Call) -> AnyArray:
    array = as_array(name, value)
    lengths = class_lengths(array, call.placement, call.width, call.num_classes)
    if array.shape not in [shape for n in lengths for shape in ((n,), (1, n))]:
        expected = " or ".join(f"({n},)" for n in sorted(lengths))
        raise ValueError(
            f"{name} must have one entry for each class, in shape {expected}, got {array.shape}."
        )
    return array


def check_per_token(name: str, value: ArrayLike, call: Call) -> AnyArray:
    """Checks a scalar, or an array that has every token axis or a 1 in its place."""
    array, shape = as_array(name, value), call.token_shape
    full = shape if array.ndim == len(shape) else call.loss_shape
    fits = array.ndim == len(full) and all(
        n in (1, m) for n, m in zip(array.shape, full, strict=True)
    )
    if array.ndim and not fits:
        per_class = {
            "weights": "; for a weight on each class, pass class_weights",
            "mask": "; to mask a class, give it a logit or a bias of -inf",
        }
        raise ValueError(
            f"{name} must be a scalar or have shape {shape}, with 1 for any axis, got "
            f"{array.shape}. Keep every token axis, as in {name}[:, None]{per_class.get(name, '')}."
        )
    return array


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
    return representable(name, cap, dtype)


def representable(name: str, number: AnyArray, dtype: np.dtype) -> AnyArray:
    """Raises if a concrete number is too large for `dtype`, or too small to divide by in it."""
    if not isinstance(number, np.ndarray):
        return number
    limits = jnp.finfo(dtype)
    lowest = float(limits.tiny) if name.endswith(("temperature", "soft_cap")) else 0.0
    if not lowest <= abs(float(number)) <= float(limits.max):
        raise ValueError(
            f"{name} is {number}, which {dtype} cannot hold. Pass a value between {lowest:.3g} and "
            f"{float(limits.max):.3g} in size."
        )
    return number


def scalar(name: str, value: ArrayLike, expected: str, holds: Callable[[float], bool]) -> AnyArray:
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


def unless(neutral: int, number: AnyArray) -> AnyArray | None:
    """None for a concrete number that has no effect, so that it costs nothing."""
    return None if isinstance(number, np.ndarray) and number == neutral else number
