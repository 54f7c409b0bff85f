"""A slice that a loop can afford on every platform."""

import jax
import jax.numpy as jnp
from jax import lax


def loop_slice(array: jax.Array, start: jax.Array | int, size: int, axis: int = 0) -> jax.Array:
    """The `size` entries of `axis` from `start` on.

    XLA's CPU back end slices bfloat16 by widening the whole array, and moves that out of the loop
    as a float32 copy. A barrier keeps it in the loop, where it fuses into the slice.
    """
    if array.dtype == jnp.bfloat16:
        array, start = lax.platform_dependent(
            (array, start), cpu=lax.optimization_barrier, default=lambda pair: pair
        )
    return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)
