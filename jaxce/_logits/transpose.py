"""The two products that take the gradient of a product back to its operands."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.products import cpu_has_matrix_unit, product
from jaxce._logits.sources import RowGradient


@dataclasses.dataclass(frozen=True)
class Transpose:
    """The cotangent of `left @ right`, stored as `unit * scale * rows`.

    `rows` has the products' dtype, `scale` has a factor for each token, and `unit` is 1 except in
    float16. No one unit suits both a cotangent and its derivative, so float16 takes second
    derivatives from the `unrounded` cotangent.
    """

    rows: jax.Array
    scale: jax.Array | None
    unit: jax.Array | int
    unrounded: jax.Array | None
    precision: lax.PrecisionLike
    wide: np.dtype

    @classmethod
    def of(
        cls, gradient: RowGradient, dtype: np.dtype, precision: lax.PrecisionLike, wide: np.dtype
    ) -> "Transpose":
        rows, scale = gradient
        unit: jax.Array | int = 1
        unrounded = None
        if not has_float32_range(dtype):
            # These products run in the forward pass, before the caller's loss scale is known. To
            # keep float16 from underflowing, scale the gradient until its largest entry is near the
            # top of the range, and undo that after the product.
            unrounded = gradient.multiplied(wide)
            rows, scale = lax.stop_gradient(unrounded), None
            largest = jnp.nanmax(jnp.abs(rows), initial=2.0**-64)
            unit = largest / 2.0 ** (jnp.finfo(dtype).maxexp - 2)
            rows /= unit
        # Without the barrier a TPU keeps float32 logits, and redoes the softmax in each product.
        rows = lax.optimization_barrier(rows.astype(dtype))
        return cls(rows, scale, unit, unrounded, precision, wide)

    def to_left(self, right: jax.Array) -> jax.Array:
        result = self._product(self.rows, right, self.wide, axis=1)
        result = self.unit * RowGradient(result, self.scale).multiplied(self.wide)
        if self.unrounded is None:
            return result
        return self._with_wide_derivative(result, self.unrounded, right.T)

    def to_right(self, left: jax.Array, dtype: np.dtype) -> jax.Array:
        scaled = RowGradient(left, self.scale).multiplied(self.wide).astype(left.dtype)
        # Both a CPU and a TPU multiply faster once the transpose is stored.
        transposed = lax.optimization_barrier(scaled.T)
        result = self.unit * self._product(transposed, self.rows, dtype, axis=0)
        if self.unrounded is None:
            return result
        return self._with_wide_derivative(result, left.T, self.unrounded)

    def _product(self, a: jax.Array, b: jax.Array, dtype: np.dtype, axis: int) -> jax.Array:
        """`product`, in whichever dtype a CPU multiplies bfloat16 numbers faster.

        It takes an `axis`, since a CPU would convert a transposed operand to float32 regardless.
        """

        def narrow(a: jax.Array, b: jax.Array) -> jax.Array:
            return product(a, b, self.precision, dtype, axis)

        def widened(a: jax.Array, b: jax.Array) -> jax.Array:
            # The barrier keeps the wide copy of the kernel from outliving its product.
            a, b = (x.astype(self.wide) for x in lax.optimization_barrier((a, b)))
            return product(a, b, self.precision, self.wide, axis).astype(dtype)

        def in_order(a: jax.Array, b: jax.Array) -> jax.Array:
            # Only a reshape makes a CPU store a transposed `a` row by row.
            return narrow(lax.optimization_barrier(a.ravel()).reshape(a.shape), b)

        if a.dtype != jnp.bfloat16:
            return narrow(a, b)
        cpu = in_order if cpu_has_matrix_unit() else widened
        return lax.platform_dependent(a, b, cpu=cpu, default=narrow)

    def _with_wide_derivative(self, result: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        twin = product(a.astype(self.wide), b.astype(self.wide), self.precision, self.wide)
        return with_derivative_of(result, twin)


def has_float32_range(dtype: np.dtype) -> bool:
    return jnp.finfo(dtype).minexp <= jnp.finfo(jnp.float32).minexp
