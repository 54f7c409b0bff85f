"""Reads and writes a run of rows of a per-edge array, at a cost that depends on the run alone.

Plain slices would touch the whole array for each chunk, in two cases:

- The transpose of a slice builds a full array and adds it. So the tangents here are a gather and a
  scatter, whose transposes work in place.
- The CPU back end of JAX 0.10 converts a whole bfloat16 array to float32 in order to slice it.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.platforms import loop_slice


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def get_rows(array: jax.Array, start: jax.Array, size: int) -> jax.Array:
    """`array[start : start + size]`."""
    return loop_slice(array, start, size)


@get_rows.defjvp
def _get_rows_jvp(size: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    array, start = primals
    return get_rows(array, start, size), tangents[0][start + jnp.arange(size, dtype=start.dtype)]


@jax.custom_jvp
def fill_rows(array: jax.Array, start: jax.Array, rows: jax.Array) -> jax.Array:
    """Writes `rows` from `start` on, over rows whose tangent is zero."""

    def fill(old: jax.Array, new: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(old, new, start, 0, allow_negative_indices=False)

    def fill_bits(old: jax.Array, new: jax.Array) -> jax.Array:
        bits = fill(*(lax.bitcast_convert_type(x, jnp.uint16) for x in (old, new)))
        # A bitcast has a derivative of zero.
        return with_derivative_of(lax.bitcast_convert_type(bits, old.dtype), fill(old, new))

    if array.dtype != jnp.bfloat16:
        return fill(array, rows)
    return lax.platform_dependent(array, rows, cpu=fill_bits, default=fill)


@fill_rows.defjvp
def _fill_rows_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    _, start, rows = primals
    index = start + jnp.arange(len(rows), dtype=start.dtype)
    return fill_rows(*primals), tangents[0].at[index].add(tangents[2])
