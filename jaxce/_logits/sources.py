"""Where an op gets its logits from: an array of them, or the matrix products that form them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.arrays import dot
from jaxce._mesh.rules import Axes
from jaxce._sweep.sweep import STATIC

# Each chunk rounds a narrow running sum once more, and eight leave an error of up to 0.5%. So a sum
# is narrow only over that few chunks, and only if a wide one would be large.
_NARROW_SUM_CHUNKS, _NARROW_SUM_ENTRIES = 8, 2**27


class Pass(NamedTuple):
    """What a source needs to know of the pass over the chunks that it is in.

    Attributes:
      wide: The dtype of the statistics.
      trained: The names of the source's arrays that are being differentiated.
      platform: The platform that is being compiled for.
      chunks: How many chunks there are.
      tuned: Whether the pass takes at most one gradient, and so may use the hand-written one.
    """

    wide: np.dtype
    trained: frozenset[str] = frozenset()
    platform: str = "any"
    chunks: int = 1
    tuned: bool = True


class RowGradient(NamedTuple):
    """A gradient of shape `[tokens, n]`, which is `rows` times a `scale` for each row.

    `rows` is as large as the logits. Keeping the scale apart lets it multiply the `[tokens, D]`
    operand or result of a product instead. Any rows beyond those of the scale do not count.
    """

    rows: jax.Array
    scale: Any = None

    def multiplied(self, dtype: np.dtype) -> jax.Array:
        rows = self.rows.astype(dtype)
        if self.scale is None:
            return rows
        if self.scale.ndim and rows.shape[0] != self.scale.shape[0]:
            rows = rows[: len(self.scale)]
        return rows * lax.expand_dims(self.scale, range(self.scale.ndim, rows.ndim))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogitArray:
    """Logits that exist."""

    logits: Any
    num_classes: int | None = dataclasses.field(default=None, metadata=STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.logits.shape

    def stored(self, how: Pass) -> jax.Array:
        return self.logits

    def read(self, stored: jax.Array, how: Pass) -> jax.Array:
        return stored.astype(how.wide)

    def form(self, how: Pass) -> jax.Array:
        return self.read(self.logits, how)

    def row_dtype(self, how: Pass) -> np.dtype:
        return how.wide

    def gradient(self, d_logits: RowGradient, how: Pass) -> "LogitArray":
        return LogitArray(d_logits.multiplied(how.wide).astype(self.logits.dtype), self.num_classes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Projection:
    """The checked operands of `hidden @ kernel + (hidden @ down) @ up + bias`.

    The last three may be None. `dtype` and `precision` are those of the products, `storage` is the
    dtype to which the logits are rounded, if any, and `row_axes` split the kernel's rows. Over at
    most `narrow_chunks`, the kernel's gradient is added up in `dtype`.
    """

    hidden: Any
    kernel: Any
    bias: Any
    down: Any
    up: Any
    dtype: np.dtype = dataclasses.field(metadata=STATIC)
    precision: lax.PrecisionLike = dataclasses.field(metadata=STATIC)
    storage: np.dtype | None = dataclasses.field(metadata=STATIC)
    row_axes: Axes = dataclasses.field(metadata=STATIC)
    num_classes: int | None = dataclasses.field(default=None, metadata=STATIC)
    narrow_chunks: int = dataclasses.field(default=0, metadata=STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.hidden.shape[:-1], self.kernel.shape[1])

    def map_columns(self, function: Callable[..., jax.Array], *names: str) -> "Projection":
        """Applies `function` to those of the named arrays that are present."""
        arrays = {name: getattr(self, name) for name in names}
        return dataclasses.replace(self, **jax.tree.map(function, arrays))

    def narrowed(self, columns: int) -> "Projection":
        """Rounds the gradients as a plain bfloat16 head does, if the logits are stored as its are.

        A device works on that many `columns` of the kernel.
        """
        if self.dtype != jnp.bfloat16:
            return self
        if self.storage is None:
            return dataclasses.replace(self, narrow_chunks=int(self.kernel.dtype == self.dtype))
        hidden, kernel = (jnp.asarray(x, self.dtype) for x in (self.hidden, self.kernel))
        chunks = _NARROW_SUM_CHUNKS if hidden.shape[-1] * columns >= _NARROW_SUM_ENTRIES else 1
        return dataclasses.replace(self, hidden=hidden, kernel=kernel, narrow_chunks=chunks)

    def form(self, how: Pass) -> jax.Array:
        """The logits, in the dtype of the statistics."""
        if how.tuned and how.trained:
            return _with_own_gradient(self, how)
        return self.read(self.stored(how), how)

    @jax.named_scope("logits")
    def stored(self, how: Pass) -> jax.Array:
        """The one large array from which `read` takes the logits, entry by entry."""
        if how.tuned and self.dtype == self.storage and self.up is None and self.bias is None:
            return self._product(self.hidden, self.kernel, how._replace(wide=self.dtype))
        logits = self._product(self.hidden, self.kernel, how)
        if self.up is not None:
            logits += self._product(self._product(self.hidden, self.down, how), self.up, how)
        if self.storage is None:
            return logits
        logits = self._biased(logits)
        if how.tuned:
            return lax.optimization_barrier(logits.astype(self.storage))
        return _rounded(logits, self.storage)

    def read(self, stored: jax.Array, how: Pass) -> jax.Array:
        if self.storage is None:
            return self._biased(stored)
        return _rounded(stored.astype(how.wide), self.storage)

    def row_dtype(self, how: Pass) -> np.dtype:
        """The dtype in which to store the logits' gradient.

        It is that of the products, unless that could underflow or the bias needs the wide values.
        """
        needs_wide = "bias" in how.trained and self.dtype != self.storage
        return self.dtype if _has_float32_range(self.dtype) and not needs_wide else how.wide

    @jax.named_scope("gradients")
    def gradient(self, d_logits: RowGradient, how: Pass) -> "Projection":
        """Takes the logits' gradient back to the trained arrays. The others get zeros."""
        back, wide, found = _Transpose(d_logits, self, how), how.wide, {}
        if "hidden" in how.trained:
            found["hidden"] = back.to_left(self.kernel)
        if "kernel" in how.trained:
            is_narrow = how.chunks <= self.narrow_chunks
            found["kernel"] = back.to_right(self.hidden, self.dtype if is_narrow else wide)
        if "bias" in how.trained:
            found["bias"] = d_logits.multiplied(wide).sum(0)
        if "up" in how.trained:
            found["up"] = back.to_right(self._product(self.hidden, self.down, how), wide)
        if self.up is not None and how.trained & {"down", "hidden"}:
            back = _Transpose(RowGradient(back.to_left(self.up)), self, how)
            if "down" in how.trained:
                found["down"] = back.to_right(self.hidden, wide)
            if "hidden" in how.trained:
                found["hidden"] += back.to_left(self.down)
        cast = {name: x.astype(getattr(self, name).dtype) for name, x in found.items()}
        return dataclasses.replace(jax.tree.map(jnp.zeros_like, self), **cast)

    def _product(self, a: jax.Array, b: jax.Array, how: Pass) -> jax.Array:
        if how.tuned:
            return dot(a.astype(self.dtype), b.astype(self.dtype), self.precision, how.wide)
        # The same numbers, multiplied wide, so that no tangent or cotangent is rounded.
        a, b = (_rounded(x.astype(how.wide), self.dtype) for x in (a, b))
        return dot(a, b, self.precision, how.wide)

    def _biased(self, logits: jax.Array) -> jax.Array:
        if self.bias is None:
            return logits
        return logits + lax.broadcast_to_rank(self.bias.astype(logits.dtype), logits.ndim)


Source: TypeAlias = LogitArray | Projection


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _with_own_gradient(source: Projection, how: Pass) -> jax.Array:
    """The logits. JAX's own gradient would multiply in float32, at half the speed."""
    return source.read(source.stored(how), how)


_with_own_gradient.defvjp(
    lambda source, how: (_with_own_gradient(source, how), source),
    lambda how, source, d_logits: (source.gradient(RowGradient(d_logits), how),),
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`x` rounded to `dtype` but still in its own, with a derivative of 1."""
    if dtype != jnp.bfloat16:
        return x.astype(dtype).astype(x.dtype)
    # The compiler is free to skip a cast to bfloat16 and back, but not this.
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


_rounded.defjvp(lambda dtype, primals, tangents: (_rounded(primals[0], dtype), tangents[0]))


class _Transpose:
    """The two products that take the cotangent of `left @ right` back to its operands."""

    def __init__(self, gradient: RowGradient, source: Projection, how: Pass) -> None:
        self._source, self._how, (rows, self._scale) = source, how, gradient
        self._unit: jax.Array | int = 1
        if not _has_float32_range(source.dtype):
            # These products may run in the forward pass, before the caller's loss scale is known.
            # To keep float16 from underflowing, scale the gradient until its largest entry is near
            # the top of the range, and undo that after the product.
            rows, self._scale = gradient.multiplied(how.wide), None
            largest = jnp.nanmax(jnp.abs(rows), initial=2.0**-64)
            self._unit = largest / 2.0 ** (jnp.finfo(source.dtype).maxexp - 2)
            rows /= self._unit
        # Without the barrier a TPU keeps float32 logits, and redoes the softmax in each product.
        self._rows = lax.optimization_barrier(rows.astype(source.dtype))

    def to_left(self, right: jax.Array) -> jax.Array:
        rows, right = self._rows_beside(right.astype(self._rows.dtype))
        result = self._product(rows, right, self._how.wide, axis=1)
        return self._unit * RowGradient(result, self._scale).multiplied(self._how.wide)

    def to_right(self, left: jax.Array, dtype: np.dtype) -> jax.Array:
        scaled = RowGradient(left.astype(self._rows.dtype), self._scale).multiplied(self._how.wide)
        # Both a CPU and a TPU multiply faster once the transpose is stored.
        transposed = lax.optimization_barrier(scaled.astype(self._rows.dtype).T)
        rows, transposed = self._rows_beside(transposed)
        return self._unit * self._product(transposed, rows, dtype, axis=0)

    def _rows_beside(self, other: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The rows that count, and the `other` operand of their product."""
        if self._scale is None or len(self._scale) == len(self._rows):
            return self._rows, other
        # A GPU's product reads a slice in place if no other shares it, and its start is unknown.
        start, other = lax.optimization_barrier((jnp.int32(0), other))
        size = len(self._scale)
        return lax.dynamic_slice_in_dim(
            self._rows, start, size, allow_negative_indices=False
        ), other

    def _product(self, a: jax.Array, b: jax.Array, dtype: np.dtype, axis: int) -> jax.Array:
        """The product, in whichever dtype a CPU multiplies bfloat16 numbers faster.

        It takes an `axis`, since a CPU would convert a transposed operand to float32 regardless.
        """
        precision, wide = self._source.precision, self._how.wide
        if a.dtype == jnp.bfloat16 and self._how.platform == "cpu":
            if not cpu_has_matrix_unit():
                # The barrier keeps the wide copy of the kernel from outliving its product.
                a, b = (x.astype(wide) for x in lax.optimization_barrier((a, b)))
                return dot(a, b, precision, wide, axis).astype(dtype)
            # Only a reshape makes a CPU store a transposed `a` row by row.
            a = lax.optimization_barrier(a.ravel()).reshape(a.shape)
        return dot(a, b, precision, dtype, axis)


@functools.cache
def cpu_has_matrix_unit() -> bool:
    """Whether this CPU has AMX, as those do for which NumPy picks its Sapphire Rapids code.

    With it, bfloat16 products are about three times as fast as float32 ones. Without, slower.
    """
    return "AVX512_SPR" in np.show_config("dicts")["SIMD Extensions"].get("found", ())


def _has_float32_range(dtype: np.dtype) -> bool:
    return jnp.finfo(dtype).minexp <= jnp.finfo(jnp.float32).minexp
