"""Conversions and checks that every op applies to its arguments."""

import inspect
import numbers
import warnings
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.arrays import AnyArray, is_floating, is_integer

ArrayLike: TypeAlias = jax.typing.ArrayLike | Sequence[Any]


def as_array(name: str, value: ArrayLike) -> AnyArray:
    """Makes `value` an array. Host data stays on the host, where int64 can still be checked."""
    try:
        on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        array = jnp.asarray(value) if on_device else np.asarray(value)
    except ValueError as error:
        if not isinstance(value, Sequence):
            raise TypeError(f"{name} must be an array, got {type(value).__name__}.") from None
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if not (is_floating(array) or is_integer(array) or array.dtype == bool):
        got = type(value).__name__ if array.dtype == object else f"dtype {array.dtype}"
        raise TypeError(f"{name} must be an array of real numbers, got {got}.")
    if on_device and ((spec := jax.typeof(array).sharding.spec).reduced or spec.unreduced):
        raise ValueError(
            f"{name} has the spec {spec}, but jaxce takes no reduced or unreduced arrays. "
            "Give it a plain spec with jax.sharding.reshard."
        )
    return array


def as_indices(name: str, value: ArrayLike) -> AnyArray:
    """Like `as_array`, but an empty list, which has no dtype of its own, counts as integers."""
    array = as_array(name, value)
    return array.astype(np.int32) if isinstance(value, Sequence) and not array.size else array


def as_floating(name: str, value: ArrayLike) -> AnyArray:
    """Like `as_array`, for an argument that must have a floating dtype."""
    array = as_array(name, value)
    if not is_floating(array):
        raise TypeError(
            f"{name} must be floating, got dtype {array.dtype}. Cast it with .astype(float)."
        )
    return array


def as_int(name: str, value: Any, *, minimum: int | None = None) -> int:
    """Checks an integer that must be known while tracing."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be a Python integer, got a traced value. "
            "Close over it, or list it in jit's static_argnames."
        )
    if isinstance(value, AnyArray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return int(value)


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Checks that `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def as_implementation(value: str | None) -> str:
    """Resolves the `implementation` argument."""
    return "xla" if value is None else as_choice("implementation", value, ("xla", "reference"))


def concrete(array: AnyArray) -> AnyArray | None:
    """Returns `array` in a form whose values can be tested now, or None if it is traced.

    An array that spans processes stays a JAX array: a reduction of it gives every process the
    same answer, so that all of them raise or none does.
    """
    if isinstance(array, jax.core.Tracer):
        return None
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return array
    return np.asarray(array)


def culprit(index: AnyArray, bad: AnyArray) -> int:
    """One of the concrete `index` values that are `bad`, found without gathering the array."""
    values = index * bad.astype(index.dtype)
    return min(int(values.min()), 0) or int(values.max())


def warn(message: str) -> None:
    """Warns, and blames the innermost caller that is neither jaxce, JAX nor Flax."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("jaxce", "jax", "flax"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
