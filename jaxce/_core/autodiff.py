"""Helpers for custom derivatives."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax


@jax.custom_jvp
def with_derivative_of(value: jax.Array, twin: jax.Array) -> jax.Array:
    """Returns `value`, with the derivative of `twin`, which computes the same number another way.

    The compiler drops the twin's own value, which need not be finite.
    """

    # Before JAX 0.12, linearizing a `scan` replaces a `custom_jvp` by its body, so the body must
    # have the same derivative as the rule. JAX differentiates a linear solve by its equations, here
    # `x - twin * one = value` and `one = 1`, but runs only its solver, which here ignores `twin`.
    def equations(unknowns: jax.Array) -> jax.Array:
        x, one = unknowns[0], unknowns[1]
        return _pair(x - twin * one, one)

    def solver(_: object, known: jax.Array) -> jax.Array:
        return known

    # A constant select, which the compiler removes, gives its result the axes of both arrays.
    known = _pair(lax.stop_gradient(jnp.where(True, value, twin)), 1)
    return lax.custom_linear_solve(equations, known, solver, solver)[0]


with_derivative_of.defjvp(lambda primals, tangents: (with_derivative_of(*primals), tangents[1]))


def flags_as_residuals(flags: Iterable[bool]) -> list[jax.Array]:
    """Tells a `custom_vjp`'s backward rule which gradients its forward rule was asked for.

    JAX may differentiate one traced call several times, each time to other operands, but it keeps
    only the latest pytree structure of the residuals. Flags held in that structure would reach the
    wrong backward pass, which would silently return zeros. So they travel in the shapes of arrays.
    """
    return [jnp.zeros((1,) if flag else (), bool) for flag in flags]


def flags_from_residuals(residuals: Iterable[jax.Array]) -> tuple[bool, ...]:
    return tuple(residual.ndim == 1 for residual in residuals)


def _pair(a: jax.Array, b: jax.Array | int) -> jax.Array:
    # Under `vmap` over an Explicit axis, `jnp.stack` fails unless both arrays are mapped.
    return jnp.stack([jnp.where(True, a, b), jnp.where(False, a, b)])
