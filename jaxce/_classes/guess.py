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

from jaxce._classes.columns import Columns
from jaxce._classes.shaping import apply_cap
from jaxce._sharding.varying import pmax

Result = TypeVar("Result")

# It takes a loss above 27 to get here. Its cube, which a third derivative forms, is still finite.
_LARGEST_TOTAL = 2.0**40


def may_guess(extras: Collection[str]) -> bool:
    """Whether none of these extras needs the true maximum."""
    return not {"prediction", "entropy", "softmax"} & set(extras)


def guess_peak(
    columns: Columns, logits: jax.Array, labels: jax.Array, soft_cap: jax.Array | None = None
) -> jax.Array:
    """Each token's capped logit at its label, with no gradient.

    A label at `-inf`, or one that is no class, gives the lowest float, from which any logit
    overflows.
    """
    ids = labels[..., None]
    here = jnp.where(columns.holds(ids), columns.take_here(logits, ids), -jnp.inf)[..., 0]
    here = jnp.maximum(apply_cap(here, soft_cap), jnp.finfo(here.dtype).min)
    return pmax(lax.stop_gradient(here), columns.axes)


def unless_overflowed(total: jax.Array, guessed: Result, exact: Callable[[], Result]) -> Result:
    """`guessed` if every `total` of exponentials is usable, and otherwise `exact()`.

    Neither may carry a derivative: that of a guess which overflowed would be NaN.
    """
    overflowed = (total > _LARGEST_TOTAL).any()
    return lax.cond(overflowed, jax.named_scope("fallback")(exact), lambda: guessed)
