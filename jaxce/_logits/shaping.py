"""The soft cap and the temperature, written so that masked logits harm no derivative.

Callers mask a class with `-inf` or with the lowest float. `-inf` times a cotangent of 0 is NaN, and
the lowest float overflows when a second derivative squares it. So selects replace both before any
arithmetic.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_FLOOR = -1e4  # Its exponential is 0, even in float64.
_SATURATED = 30.0  # Its tanh is 1, even in float64.


def largest_cap(dtype: np.dtype) -> float:
    """A cap of this size or more is treated as no cap.

    It would change no realistic logit, and its square would overflow.
    """
    return float(jnp.finfo(dtype).max) ** 0.5


def apply_cap(x: jax.Array, cap: jax.Array | None, store: bool = False) -> jax.Array:
    """`cap * tanh(x / cap)`, but `-inf` stays.

    With `store`, the result is written to memory, and the derivative reads it and not `x`.
    """
    return x if cap is None else _capped(x, cap, store)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _capped(x: jax.Array, cap: jax.Array, store: bool) -> jax.Array:
    applies, cap = _usable(cap)
    # The clip changes no value. It keeps the derivative finite where JAX drops the rule below and
    # differentiates this body, as it does in a `scan` before JAX 0.12.
    bound = lax.stop_gradient(_SATURATED * jnp.abs(cap))
    y = jnp.where(applies & (x != -jnp.inf), cap * jnp.tanh(jnp.clip(x, -bound, bound) / cap), x)
    return lax.optimization_barrier(y) if store else y


@_capped.defjvp
def _capped_jvp(
    store: bool, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, cap), (d_x, d_cap) = primals, tangents
    y = _capped(x, cap, store)
    applies, cap = _usable(cap)
    changed = applies & (y != -jnp.inf)
    tanh = jnp.where(changed, y, 0) / cap
    slope = (1 - tanh) * (1 + tanh)
    ratio = jnp.where(changed & (jnp.abs(x) < _SATURATED * jnp.abs(cap)), x, 0) / cap
    return y, slope * d_x + (tanh - ratio * slope) * d_cap


def _usable(cap: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether the cap applies, and the cap itself, or 1 if it does not apply."""
    # Written with `~` so that a NaN cap is applied, and makes the result NaN.
    applies = ~(cap >= largest_cap(cap.dtype))
    return applies, jnp.where(applies, cap, 1)


def apply_temperature(x: jax.Array, temperature: jax.Array | None) -> jax.Array:
    """`x / temperature`."""
    if temperature is None:
        return x
    masked = x == -jnp.inf
    # The derivative of a division forms x / temperature ** 2, which the lowest float overflows.
    factor = 1 / temperature
    return jnp.where(masked, x * lax.stop_gradient(factor), jnp.where(masked, 0, x) * factor)


def floored(log_probs: jax.Array) -> jax.Array:
    """Raises the logarithms of 0 to a finite constant whose exponential is still 0."""
    return jnp.where(log_probs < _FLOOR, _FLOOR, log_probs)


def times(weight: jax.Array, log_probs: jax.Array) -> jax.Array:
    """`weight * log_probs`, in which 0 times `-inf` is 0."""
    return weight * jnp.where((weight == 0) & (log_probs == -jnp.inf), 0, log_probs)
