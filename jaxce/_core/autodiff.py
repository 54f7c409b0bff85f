"""Two small primitives that act only when a program is differentiated.

They are not `custom_jvp` functions, since before JAX 0.12 a derivative of a `scan` replaces those
by their bodies, and an outer derivative then misses their rules.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def with_derivative_of(value: jax.Array, twin: jax.Array) -> jax.Array:
    """Returns `value`, with the derivative of `twin`, which computes the same number another way.

    The compiler drops the twin's own value, which need not be finite.
    """
    return _twin_p.bind(lax.stop_gradient(value), twin)


def with_transpose_of(tangent: jax.Array, twin: jax.Array) -> jax.Array:
    """Returns `tangent`, but reverse mode transposes `twin`, another form of that linear map."""
    return _twin_p.bind(tangent, twin)


def unless_differentiated(
    usual: jax.Array, watched: jax.Array, otherwise: Callable[..., jax.Array], *operands: Any
) -> jax.Array:
    """The flags `usual`, or `otherwise(usual, *operands)` if any derivative is to `watched`.

    `otherwise` may close over no traced value.
    """
    leaves, structure = jax.tree.flatten(lax.stop_gradient(operands))

    def of_leaves(usual: jax.Array, *leaves: jax.Array) -> jax.Array:
        return otherwise(usual, *jax.tree.unflatten(structure, leaves))

    return _watch_p.bind(usual, watched, *leaves, otherwise=of_leaves)


def _first_operand(name: str) -> core.Primitive:
    """A primitive whose value is its first operand."""
    primitive = core.Primitive(name)
    primitive.def_impl(lambda first, *rest, **params: first)
    primitive.def_abstract_eval(lambda first, *rest, **params: first)
    mlir.register_lowering(primitive, lambda context, first, *rest, **params: [first])
    return primitive


def _twin_jvp(primals: tuple, tangents: tuple) -> tuple:
    return _twin_p.bind(*primals), tangents[1]


def _twin_batch(operands: tuple, dims: tuple) -> tuple:
    return _twin_p.bind(*jax.vmap(lambda *both: both, tuple(dims))(*operands)), 0


def _watch_jvp(primals: tuple, tangents: tuple, *, otherwise: Callable[..., jax.Array]) -> tuple:
    flags = primals[0] if isinstance(tangents[1], ad.Zero) else otherwise(primals[0], *primals[2:])
    return flags, ad.Zero(jax.typeof(flags).to_tangent_aval())


def _watch_batch(operands: tuple, dims: tuple, *, otherwise: Callable[..., jax.Array]) -> tuple:
    usual = jax.vmap(lambda usual, *rest: usual, tuple(dims))(*operands)
    return _watch_p.bind(usual, *operands[1:], otherwise=jax.vmap(otherwise, (0, *dims[2:]))), 0


_twin_p, _watch_p = _first_operand("with_derivative_of"), _first_operand("unless_differentiated")
ad.primitive_jvps[_twin_p], batching.primitive_batchers[_twin_p] = _twin_jvp, _twin_batch
ad.primitive_jvps[_watch_p], batching.primitive_batchers[_watch_p] = _watch_jvp, _watch_batch
ad.primitive_transposes[_twin_p] = lambda cotangent, *operands: [None, cotangent]
