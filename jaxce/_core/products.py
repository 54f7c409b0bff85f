"""A matrix product that neither a quantiser nor a checkpoint policy can get hold of."""

import functools

import jax
import numpy as np
from jax import lax


def dot(
    a: jax.Array, b: jax.Array, precision: lax.PrecisionLike, dtype: np.dtype, axis: int = 0
) -> jax.Array:
    """Contracts the last axis of `a` with this `axis` of `b`, to a result of this `dtype`."""
    # While qwix traces a model, it replaces `jnp.dot` and `lax.dot_general`, but not `lax.dot`. A
    # replaced forward product would not match our backward pass.
    dimensions = ((a.ndim - 1,), (axis,)), ((), ())
    return lax.dot(
        a, b, dimension_numbers=dimensions, precision=precision, preferred_element_type=dtype
    )


# A caller's `jax.checkpoint` policy that saves products would save every chunk's logits. It cannot
# see a product that is inside a `custom_jvp`.
product = jax.custom_jvp(dot, nondiff_argnums=(2, 3, 4))
product.defjvp(
    lambda precision, dtype, axis, primals, tangents: jax.jvp(
        functools.partial(dot, precision=precision, dtype=dtype, axis=axis), primals, tangents
    )
)


@functools.cache
def cpu_has_matrix_unit() -> bool:
    """Whether this CPU has AMX, as those do for which NumPy picks its Sapphire Rapids code.

    With it, bfloat16 products are about three times as fast as float32 ones. Without, slower.
    """
    return "AVX512_SPR" in np.show_config("dicts")["SIMD Extensions"].get("found", ())


def dot_code() -> object:
    """The present code of `lax.dot_general`, to be a static argument of a `jit` with products.

    JAX's own rules for `vmap` and `grad` call that function, and `jit` keeps what they give. With
    this argument, what was traced while the code was replaced is not used afterwards.
    """
    return getattr(lax.dot_general, "__code__", None)
