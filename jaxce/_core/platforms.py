"""Code that differs with the platform that is compiled for."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Setting = TypeVar("Setting")
Result = TypeVar("Result")


def on_platform(settings: Mapping[str, Setting], run: Callable[[Setting], Result]) -> Result:
    """Calls `run` with the platform's setting, or the `"default"`. Equal settings share a trace."""
    default = functools.partial(run, settings["default"])
    others = {p: functools.partial(run, s) for p, s in settings.items() if s != settings["default"]}
    return lax.platform_dependent(default=default, **others) if others else default()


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
