"""A slice that a loop can afford on every platform."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def loop_slice(array: jax.Array, start: jax.Array | int, size: int, axis: int = 0) -> jax.Array:
    """The `size` entries of `axis` from `start` on."""
    read = functools.partial(
        lax.dynamic_slice_in_dim, slice_size=size, axis=axis, allow_negative_indices=False
    )
    return read_in_loop(read, array, start)


def read_in_loop(
    read: Callable[..., jax.Array], array: jax.Array, index: jax.Array | int
) -> jax.Array:
    """`read(array, index)`.

    XLA's CPU back end reads part of a bfloat16 array by widening all of it, and moves that out of
    the loop as a float32 copy. A barrier keeps it in the loop, where it fuses into the read.
    """
    if array.dtype != jnp.bfloat16:
        return read(array, index)
    return lax.platform_dependent(
        array, index, cpu=lambda *pair: read(*lax.optimization_barrier(pair)), default=read
    )
