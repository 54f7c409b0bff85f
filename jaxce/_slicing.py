"""A slice that a loop can afford on every platform."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Index = TypeVar("Index")


def loop_slice(array: jax.Array, start: jax.Array | int, size: int, axis: int = 0) -> jax.Array:
    """The `size` entries of `axis` from `start` on."""
    array, start = kept_in_loop(array, start)
    return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)


def kept_in_loop(array: jax.Array, index: Index) -> tuple[jax.Array, Index]:
    """Returns its arguments, for a loop that is about to read `array` at `index`.

    XLA's CPU back end reads part of a bfloat16 array by widening all of it, and moves that out of
    the loop as a float32 copy. A barrier keeps it in the loop, where it fuses into the read.
    """
    if array.dtype != jnp.bfloat16:
        return array, index
    pair = array, index
    return lax.platform_dependent(pair, cpu=lax.optimization_barrier, default=lambda pair: pair)
