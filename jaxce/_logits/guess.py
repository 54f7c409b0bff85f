"""Shifts the logits by a guess at their maximum, which spares a pass over them.

Any shift gives the same softmax, unless the exponentials overflow or all underflow. The guess is
one of the row's own logits, so one exponential is 1. If their sum comes out too large, the work is
done again with the true maximum.
"""

from collections.abc import Callable, Collection
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Result = TypeVar("Result")

# It takes a loss above 27 to get here. Its cube, which a third derivative forms, is still finite.
_LARGEST_TOTAL = 2.0**40


def may_guess(extras: Collection[str]) -> bool:
    """Whether none of these extras needs the true maximum."""
    return not {"prediction", "entropy", "softmax"} & set(extras)


def guess_peak(picked: jax.Array, labels: jax.Array) -> jax.Array:
    """The shift to try first, from the logits `picked` at the labels. It has no gradient.

    A label at `-inf`, or one that is no class, gives the lowest float, from which any logit
    overflows.
    """
    lowest = jnp.finfo(picked.dtype).min
    return lax.stop_gradient(jnp.where(labels < 0, lowest, jnp.maximum(picked, lowest)))


def unless_overflowed(total: jax.Array, guessed: Result, exact: Callable[[], Result]) -> Result:
    """`guessed` if every `total` of exponentials is usable, and otherwise `exact()`.

    Neither may carry a derivative: that of a guess which overflowed would be NaN.
    """
    usable, fallback = ~(total > _LARGEST_TOTAL).any(), jax.named_scope("fallback")(exact)
    # With the branches the other way round, XLA's GPU back end copies `guessed` to pass it on.
    return lax.cond(usable, lambda guessed: guessed, lambda _: fallback(), guessed)
