"""A head is where an op gets logits from: an array of them, or the projection that forms them."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.rows import keep_rows
from jaxce._logits import projection
from jaxce._logits.call import Call
from jaxce._logits.projection import Projection
from jaxce._logits.targets import pad_tokens
from jaxce._sharding.launch import distribute
from jaxce._sharding.loss_rules import CLASSES

Head: TypeAlias = jax.Array | Projection[jax.Array]


def head_dims(head: Head, call: Call) -> P | Projection[P]:
    if isinstance(head, Projection):
        return projection_dims(head, call.token_dims)
    return P(*call.token_dims, CLASSES)


def projection_dims(head: Projection[jax.Array], token_dims: tuple[str, ...]) -> Projection[P]:
    return head.describe(hidden=P(*token_dims), matrix=P(None, CLASSES), bias=P(CLASSES), down=P())


def fit(head: Head, call: Call) -> Head:
    """Cuts or pads the columns to the call's width, and pads the tokens to fit their mesh axes."""
    placement = call.placement

    def fit_array(dims: P, given: jax.Array | None) -> jax.Array | None:
        if given is None:
            return None
        x = jnp.asarray(given)
        if CLASSES in dims and (missing := call.width - x.shape[-1]):
            # The shards do not divide this width, so make the columns whole before resizing them.
            if x.shape[-1] % placement.shards(CLASSES):
                x = distribute(placement, x, P(*dims[:-1]))
            widths = [(0, 0)] * (x.ndim - 1) + [(0, missing)]
            x = x[..., : call.width] if missing < 0 else jnp.pad(x, widths)
        return pad_tokens(x, call) if set(dims) & set(call.token_dims) else x

    return jax.tree.map(fit_array, head_dims(head, call), head)


def into_loop(head: Head, steps: int) -> Callable[[], Head]:
    """Call this before a loop. Inside the loop, the function that it returns gives `head`.

    XLA's CPU back end copies a transposed table twice on its way into a loop, but only once if it
    is also reshaped. The barrier keeps the two reshapes from cancelling.
    """
    if steps == 1 or not isinstance(head, Projection):
        return lambda: head
    reshaped = head.kernel[None]

    def read() -> Head:
        kernel = lax.platform_dependent(reshaped, cpu=lax.optimization_barrier, default=lambda x: x)
        return dataclasses.replace(head, kernel=kernel[0])

    return read


def clear_hidden(head: Head, kept: jax.Array) -> Head:
    """Zeroes the hidden states of ignored tokens."""
    if not isinstance(head, Projection):
        return head
    return dataclasses.replace(head, hidden=keep_rows(kept, head.hidden))


def stored_logits(head: Head, dtype: np.dtype) -> jax.Array:
    """The array from which the logits of a head from `clear_hidden` are read."""
    return projection.stored_logits(head, dtype) if isinstance(head, Projection) else head


def read_logits(head: Head, stored: jax.Array, kept: jax.Array, dtype: np.dtype) -> jax.Array:
    """The logits, which are 0 for ignored tokens."""
    if not isinstance(head, Projection):
        return keep_rows(kept, stored.astype(dtype))
    logits = projection.read_logits(head, stored, dtype)
    return logits if head.bias is None else keep_rows(kept, logits)
