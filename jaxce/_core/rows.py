"""Rows that do not count: those of ignored tokens, and of padded edges."""

import jax
import jax.numpy as jnp
from jax import lax


def keep_rows(kept: jax.Array, rows: jax.Array, others: jax.Array | int = 0) -> jax.Array:
    """`rows` where `kept`, which has their first axes, is true, and elsewhere `others`.

    Operands need this too: masking only the results would leave 0 times NaN in their derivatives.
    """
    others = jnp.asarray(others, rows.dtype) if isinstance(others, int) else others
    return jnp.where(lax.expand_dims(kept, range(kept.ndim, rows.ndim)), rows, others)


def with_stand_in(kept: jax.Array, rows: jax.Array, otherwise: jax.Array | int = 0) -> jax.Array:
    """A chunk's `rows`, with the first kept one in place of each that is not, or `otherwise`.

    Zeros would not do for a function of the caller's. If it has no derivative at 0, as a norm has
    none, even a cotangent of 0 gives its parameters NaN.
    """
    if isinstance(kept.size, int) and not kept.size:
        return rows
    first = lax.dynamic_slice_in_dim(lax.stop_gradient(rows), jnp.argmax(kept), 1)
    return keep_rows(kept, rows, keep_rows(kept.any(keepdims=True), first, otherwise))
