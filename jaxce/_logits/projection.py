"""The matrix products that form a chunk's logits, and those that take their gradient back."""

import dataclasses
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.products import cpu_has_matrix_unit, product
from jaxce._logits.columns import Columns
from jaxce._sharding.merge import Axes

Leaf = TypeVar("Leaf")
Other = TypeVar("Other")

# Each chunk rounds a narrow running sum once more, and eight leave an error of up to 0.5%. So a sum
# is narrow only over that few chunks, and only if a wide one would be large.
_NARROW_SUM_CHUNKS, _NARROW_SUM_ENTRIES = 8, 2**27


class RowGradient(NamedTuple):
    """A gradient of shape `[tokens, n]`, which is `rows` times a `scale` for each row.

    `rows` is as large as the logits. Keeping the scale apart lets it multiply the `[tokens, D]`
    operand or result of a product instead.
    """

    rows: jax.Array
    scale: jax.Array | None = None

    def times(self, factor: jax.Array | None) -> "RowGradient":
        """The same gradient with each row multiplied by its `factor`, if there is one."""
        if factor is None:
            return self
        return RowGradient(self.rows, factor if self.scale is None else self.scale * factor)

    def multiplied(self) -> jax.Array:
        return self.rows if self.scale is None else self.rows * self.scale[:, None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Projection(Generic[Leaf]):
    """The checked operands of `hidden @ kernel + (hidden @ down) @ up + bias`.

    The leaves are arrays, or something about each array: its gradient, its dimensions, or a flag.
    `dtype` and `precision` are those of the products, `storage` is the dtype to which the logits
    are rounded, if any, and `row_axes` are the mesh axes that split the kernel's rows.
    """

    hidden: Leaf
    kernel: Leaf
    bias: Leaf | None
    down: Leaf | None
    up: Leaf | None
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    precision: lax.PrecisionLike = dataclasses.field(metadata={"static": True})
    storage: np.dtype | None = dataclasses.field(metadata={"static": True})
    row_axes: Axes = dataclasses.field(metadata={"static": True})

    def describe(
        self, *, hidden: Other, matrix: Other, bias: Other, down: Other
    ) -> "Projection[Other]":
        """The same structure with other leaves. `matrix` stands for the kernel and for `up`."""
        return self.with_leaves(hidden, matrix, bias, down, matrix)

    def with_leaves(
        self, hidden: Other, kernel: Other, bias: Other, down: Other, up: Other
    ) -> "Projection[Other]":
        static = self.dtype, self.precision, self.storage, self.row_axes
        return Projection(hidden, kernel, bias, down, up, *static)

    @property
    def has_narrow_gradients(self) -> bool:
        """Whether gradients may be rounded as those of a plain bfloat16 head are."""
        return self.storage is not None and self.dtype == self.storage


def cast(head: Projection[jax.Array], wide: np.dtype) -> Projection[jax.Array]:
    """Gives the matrices the dtype of the products, and the bias that of the logits."""
    dtypes = head.describe(hidden=head.dtype, matrix=head.dtype, bias=wide, down=head.dtype)
    return jax.tree.map(lambda d, x: None if x is None else jnp.asarray(x, d), dtypes, head)


def without_padding(head: Projection[jax.Array], columns: Columns) -> Projection[jax.Array]:
    """Zeroes the matrices' padding, where 0 times NaN would reach the hidden states' gradient."""
    kernel, up = jax.tree.map(lambda x: columns.mask(x, 0), (head.kernel, head.up))
    return dataclasses.replace(head, kernel=kernel, up=up)


def narrowed(head: Projection[jax.Array]) -> Projection[jax.Array]:
    """Casts the large operands ahead of an op, if their gradients may cross devices that narrow."""
    if not head.has_narrow_gradients:
        return head
    hidden, kernel = (jnp.asarray(x, head.dtype) for x in (head.hidden, head.kernel))
    return dataclasses.replace(head, hidden=hidden, kernel=kernel)


@jax.named_scope("logits")
def stored_logits(head: Projection[jax.Array], wide: np.dtype) -> jax.Array:
    """The array that the products write. `read_logits` makes the logits of it, entry by entry."""
    if head.has_narrow_gradients and head.up is None and head.bias is None:
        return product(head.hidden, head.kernel, head.precision, head.dtype)
    logits = product(head.hidden, head.kernel, head.precision, wide)
    if head.up is not None:
        logits += product(_bottleneck(head, wide), head.up, head.precision, wide)
    if head.storage is None:
        return logits
    return lax.optimization_barrier(_biased(head, logits).astype(head.storage))


def read_logits(head: Projection[jax.Array], stored: jax.Array, wide: np.dtype) -> jax.Array:
    """The logits in the `wide` dtype."""
    if head.storage is None:
        return _biased(head, stored)
    # The compiler is free to skip a cast to a narrow dtype and back, but not this rounding.
    bits = jnp.finfo(head.storage)
    return lax.reduce_precision(stored.astype(wide), bits.nexp, bits.nmant)


def row_dtype(head: Projection[jax.Array], wanted: Projection[bool], wide: np.dtype) -> np.dtype:
    """The dtype in which to store the logits' gradient.

    It is that of the products, unless that could underflow or the bias needs the wide values.
    """
    needs_wide = wanted.bias and not head.has_narrow_gradients
    return head.dtype if _has_float32_range(head.dtype) and not needs_wide else wide


def sum_dtype(head: Projection[jax.Array], chunks: int, wide: np.dtype) -> np.dtype:
    """The dtype of the running sum of the kernel's gradient over this many chunks."""
    most = _NARROW_SUM_CHUNKS if head.kernel.size >= _NARROW_SUM_ENTRIES else 1
    return head.dtype if head.has_narrow_gradients and chunks <= most else wide


@jax.named_scope("gradients")
def gradients(
    head: Projection[jax.Array],
    d_logits: RowGradient,
    wanted: Projection[bool],
    wide: np.dtype,
    chunks: int,
) -> Projection[jax.Array | None]:
    """The logits' transpose for one of several `chunks`, with None for what is not `wanted`."""
    back = _Backward.of(d_logits, head, wide)
    d_hidden = back.to_left(head.kernel) if wanted.hidden else None
    d_kernel = back.to_right(head.hidden, sum_dtype(head, chunks, wide)) if wanted.kernel else None
    d_bias = (
        d_logits._replace(rows=d_logits.rows.astype(wide)).multiplied().sum(0)
        if wanted.bias
        else None
    )
    d_up = back.to_right(_bottleneck(head, wide), wide) if wanted.up else None
    d_down = None
    if head.down is not None and head.up is not None and (wanted.down or wanted.hidden):
        back = _Backward.of(RowGradient(back.to_left(head.up)), head, wide)
        d_down = back.to_right(head.hidden, wide) if wanted.down else None
        d_hidden = None if d_hidden is None else d_hidden + back.to_left(head.down)
    return head.with_leaves(d_hidden, d_kernel, d_bias, d_down, d_up)


@dataclasses.dataclass(frozen=True)
class _Backward:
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
    def of(cls, gradient: RowGradient, head: Projection[jax.Array], wide: np.dtype) -> "_Backward":
        rows, scale = gradient
        unit: jax.Array | int = 1
        unrounded = None
        if not _has_float32_range(head.dtype):
            # These products run in the forward pass, before the caller's loss scale is known. To
            # keep float16 from underflowing, scale the gradient until its largest entry is near the
            # top of the range, and undo that after the product.
            unrounded = gradient.multiplied()
            rows, scale = lax.stop_gradient(unrounded), None
            largest = jnp.nanmax(jnp.abs(rows), initial=2.0**-64)
            unit = largest / 2.0 ** (jnp.finfo(head.dtype).maxexp - 2)
            rows /= unit
        # Without the barrier a TPU keeps float32 logits, and redoes the softmax in each product.
        rows = lax.optimization_barrier(rows.astype(head.dtype))
        return cls(rows, scale, unit, unrounded, head.precision, wide)

    def to_left(self, right: jax.Array) -> jax.Array:
        result = self._product(self.rows, right, self.wide, axis=1)
        result = self.unit * RowGradient(result, self.scale).multiplied()
        if self.unrounded is None:
            return result
        return self._with_wide_derivative(result, self.unrounded, right.T)

    def to_right(self, left: jax.Array, dtype: np.dtype) -> jax.Array:
        scaled = RowGradient(left.astype(self.wide), self.scale).multiplied().astype(left.dtype)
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


def _biased(head: Projection[jax.Array], logits: jax.Array) -> jax.Array:
    return logits if head.bias is None else logits + lax.broadcast_to_rank(head.bias, logits.ndim)


def _bottleneck(head: Projection[jax.Array], wide: np.dtype) -> jax.Array:
    """`hidden @ down`, in the dtype in which it enters the next product."""
    return product(head.hidden, head.down, head.precision, wide).astype(head.dtype)


def _has_float32_range(dtype: np.dtype) -> bool:
    return jnp.finfo(dtype).minexp <= jnp.finfo(jnp.float32).minexp
