"""The results of per-shard code, and their cotangents."""

import functools
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxce._core.checks import is_floating
from jaxce._core.rows import keep_rows
from jaxce._logits.call import Call
from jaxce._logits.columns import NO_CLASS
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.varying import psum

Results: TypeAlias = dict[str, jax.Array]
"""An op's main result under `"value"`, and its others under their names, all for each token."""

Cotangents: TypeAlias = Mapping[str, jax.Array | None]
"""The cotangent of each result, or None if it is known to be zero."""


def result_dims(names: Iterable[str], call: Call) -> dict[str, P]:
    """The dimensions of what `finish` returns: `"value"`, and the results with these `names`."""
    tokens = P(*call.token_dims)
    dims = {name: P(*tokens, CLASSES) if name == "softmax" else tokens for name in names}
    return dims | {"value": P() if call.reduced else tokens}


def finish(results: Results, kept: jax.Array, call: Call, integer: int = NO_CLASS) -> Results:
    """Clears the ignored tokens, and sums the value over all devices if the call is reduced.

    An ignored token's floating results are 0, and its others are `integer`.
    """
    results = {
        name: x if name == "softmax" else keep_rows(kept, x, 0 if is_floating(x) else integer)
        for name, x in results.items()
    }
    # Under `vmap`, a `custom_vjp` counts the cotangent of a result that is not batched once for
    # each example. So each result goes through `where(f(results), x, x)`, which the compiler
    # removes, but which makes it batched whenever another one is.
    signs = [(x != 0).any(range(kept.ndim, x.ndim)) for n, x in results.items() if n != "softmax"]
    either = functools.reduce(jnp.logical_or, signs)
    tied = {name: keep_rows(either, x, x) for name, x in results.items()}
    return tied | {"value": psum(tied["value"].sum(), call.batch_axes)} if call.reduced else tied


def for_each_token(cotangents: Cotangents, kept: jax.Array, call: Call) -> Cotangents:
    """The transpose of `finish`."""
    spread = dict(cotangents)
    if call.reduced and (value := cotangents["value"]) is not None:
        spread["value"] = jnp.broadcast_to(value, kept.shape)
    return jax.tree.map(lambda x: keep_rows(kept, x), spread)


def divide_or_zero(x: jax.Array, total: jax.Array) -> jax.Array:
    """`x / total`, or 0 if `total` is 0."""
    return jnp.where(total == 0, 0, x / jnp.where(total == 0, 1, total))
