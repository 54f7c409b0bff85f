"""A source that forms its logits by matrix products."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.checks import AnyArray, accumulator_dtype
from jaxce._core.products import product
from jaxce._core.rows import keep_rows
from jaxce._logits.chunks import Chunks
from jaxce._logits.columns import Columns
from jaxce._logits.sources import STATIC, RowGradient, Source, field_prefix
from jaxce._logits.transpose import Transpose, has_float32_range
from jaxce._sharding.loss_rules import CLASSES, FEATURES, projection_inputs
from jaxce._sharding.merge import Axes, as_axes
from jaxce._sharding.placement import Placement, named_axes

# Each chunk rounds a narrow running sum once more, and eight leave an error of up to 0.5%. So a sum
# is narrow only over that few chunks, and only if a wide one would be large.
_NARROW_SUM_CHUNKS, _NARROW_SUM_ENTRIES = 8, 2**27


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Projection(Source):
    """The checked operands of `hidden @ kernel + (hidden @ down) @ up + bias`.

    The last three may be None. `dtype` and `precision` are those of the products, `storage` is the
    dtype to which the logits are rounded, if any, and `row_axes` split the kernel's rows.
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
    is_lazy: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.hidden.shape[:-1], self.kernel.shape[1])

    @property
    def has_narrow_gradients(self) -> bool:
        """Whether gradients may be rounded as those of a plain bfloat16 head are."""
        return self.storage is not None and self.dtype == self.storage

    def rule_inputs(self, name: str, axis: int) -> dict[str, tuple[AnyArray, P]]:
        return projection_inputs(self.hidden, self.kernel, field_prefix(name))

    def dims(self, tokens: tuple[str, ...]) -> "Projection":
        return self._describe(P(*tokens), P(None, CLASSES), P(CLASSES), P(), P(None, CLASSES))

    def by_token(self) -> "Projection":
        return dataclasses.replace(
            self, hidden=True, kernel=False, bias=False, down=False, up=False
        )

    def placed(self, name: str, placement: Placement, num_classes: int) -> "Projection":
        """Also replaces the `row_axes` that the caller named by those that do split the rows."""
        prefix, mesh = field_prefix(name), placement.mesh
        shared = {f"{prefix}hidden": self.hidden, f"{prefix}low_rank[0]": self.down}
        placement.check_replicated(CLASSES, **shared)
        named_axes({f"{prefix}hidden_axis_name": (self.row_axes, [FEATURES])}, mesh)
        is_shard = self.kernel.shape[0] != self.hidden.shape[-1]
        manual = self.manual_rows(placement) if is_shard else ()
        if clash := set(manual) & set(placement.manual_axes(CLASSES)):
            raise ValueError(
                f"class_axis_name and {prefix}hidden_axis_name both name mesh axis "
                f"{clash.pop()!r}, which can split only one dimension. Name it once."
            )
        rows = Placement(mesh, manual=((FEATURES, manual),))
        rows.check_sharded(FEATURES, f"{prefix}kernel", self.kernel)
        free = set(mesh.auto_axes) - set(placement.split_axes(CLASSES))
        auto = (axis for axis in self.row_axes if axis in free)
        explicit = as_axes(jax.typeof(self.kernel).sharding.spec[0])
        row_axes = placement.nontrivial((*manual, *auto, *explicit))
        return dataclasses.replace(self, row_axes=row_axes, num_classes=num_classes)

    def manual_rows(self, placement: Placement) -> Axes:
        """Those of `row_axes` along which the caller's `shard_map` has split the kernel."""
        return tuple(axis for axis in self.row_axes if axis in placement.mesh.manual_axes)

    def with_all_rows(self, placement: Placement) -> "Projection":
        if not (axes := self.manual_rows(placement)):
            return self
        gather = functools.partial(lax.all_gather, axis_name=axes, tiled=True)
        return dataclasses.replace(self, kernel=self.moved(gather, self.kernel))

    def moved(self, move: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """`move(x)`, which travels in the products' dtype. Its gradient comes back in its own."""

        def in_dtype(wire: np.dtype) -> Callable[[jax.Array], jax.Array]:
            return lambda x: move(x.astype(wire)).astype(x.dtype)

        x = jnp.asarray(x)
        narrower = min(self.dtype, x.dtype, key=lambda dtype: dtype.itemsize)
        # A CPU can abort on a narrow sum over devices, which is what a gather's gradient is.
        twin = lax.platform_dependent(x, cpu=in_dtype(accumulator_dtype(x.dtype)), default=move)
        return with_derivative_of(in_dtype(narrower)(x), twin)

    def narrowed(self) -> "Projection":
        if not self.has_narrow_gradients:
            return self
        hidden, kernel = (jnp.asarray(x, self.dtype) for x in (self.hidden, self.kernel))
        return dataclasses.replace(self, hidden=hidden, kernel=kernel)

    def cast(self, wide: np.dtype) -> "Projection":
        dtypes = self._describe(self.dtype, self.dtype, wide, self.dtype, self.dtype)
        return jax.tree.map(jnp.asarray, self, dtypes)

    def without_padding(self, columns: Columns) -> "Projection":
        """0 times NaN in the matrices' padding would reach the hidden states' gradient."""
        assert self.num_classes is not None
        columns = dataclasses.replace(columns, width=self.shape[-1], num_classes=self.num_classes)
        kernel, up = jax.tree.map(lambda x: columns.mask(x, 0), (self.kernel, self.up))
        return dataclasses.replace(self, kernel=kernel, up=up)

    def into_loop(self) -> Callable[[], "Projection"]:
        """XLA's CPU back end copies a transposed table twice on its way into a loop.

        If it is also reshaped, it is copied once. The barrier keeps the reshapes from cancelling.
        """
        reshaped = self.kernel[None]

        def inside() -> Projection:
            x = lax.platform_dependent(reshaped, cpu=lax.optimization_barrier, default=lambda x: x)
            return dataclasses.replace(self, kernel=x[0])

        return inside

    @jax.named_scope("logits")
    def stored(self, kept: jax.Array | None, wide: np.dtype) -> jax.Array:
        hidden = self.hidden if kept is None else keep_rows(kept, self.hidden)
        if self.has_narrow_gradients and self.up is None and self.bias is None:
            return product(hidden, self.kernel, self.precision, self.dtype)
        logits = product(hidden, self.kernel, self.precision, wide)
        if self.up is not None:
            logits += product(self._bottleneck(hidden, wide), self.up, self.precision, wide)
        if self.storage is None:
            return logits
        return lax.optimization_barrier(self._biased(logits).astype(self.storage))

    def read(self, stored: jax.Array, kept: jax.Array | None, wide: np.dtype) -> jax.Array:
        if self.storage is None:
            logits = self._biased(stored)
        else:  # The compiler is free to skip a cast to a narrow dtype and back, but not this.
            bits = jnp.finfo(self.storage)
            logits = lax.reduce_precision(stored.astype(wide), bits.nexp, bits.nmant)
        return logits if self.bias is None or kept is None else keep_rows(kept, logits)

    def row_dtype(self, wanted: Any, wide: np.dtype) -> np.dtype:
        """The dtype in which to store the logits' gradient.

        It is that of the products, unless that could underflow or the bias needs the wide values.
        """
        needs_wide = wanted.bias and not self.has_narrow_gradients
        return self.dtype if has_float32_range(self.dtype) and not needs_wide else wide

    def gradient_dtypes(self, wide: np.dtype, chunks: Chunks, unscaled: bool) -> "Projection":
        # Rounding the hidden states' gradient gains nothing in one chunk or on a CPU. And if it is
        # unscaled, it would be rounded twice.
        may_round = self.has_narrow_gradients or (self.dtype == jnp.bfloat16 and not unscaled)
        hidden = self.dtype if may_round and chunks.count > 1 and not chunks.on_cpu else wide
        return self._describe(hidden, self._sum_dtype(chunks.count, wide), wide, wide, wide)

    @jax.named_scope("gradients")
    def gradients(
        self, d_logits: RowGradient, wanted: Any, kept: jax.Array, wide: np.dtype, chunks: int
    ) -> "Projection":
        hidden = keep_rows(kept, self.hidden)
        back = Transpose.of(d_logits, self.dtype, self.precision, wide)
        d_hidden = back.to_left(self.kernel) if wanted.hidden else None
        d_kernel = back.to_right(hidden, self._sum_dtype(chunks, wide)) if wanted.kernel else None
        d_bias = d_logits.multiplied(wide).sum(0) if wanted.bias else None
        d_up = back.to_right(self._bottleneck(hidden, wide), wide) if wanted.up else None
        d_down = None
        if self.up is not None and (wanted.down or wanted.hidden):
            back = Transpose.of(
                RowGradient(back.to_left(self.up)), self.dtype, self.precision, wide
            )
            d_down = back.to_right(hidden, wide) if wanted.down else None
            d_hidden = None if d_hidden is None else d_hidden + back.to_left(self.down)
        return self._describe(d_hidden, d_kernel, d_bias, d_down, d_up)

    def _describe(self, hidden: Any, kernel: Any, bias: Any, down: Any, up: Any) -> "Projection":
        """The same structure with other leaves."""
        bias = None if self.bias is None else bias
        down, up = (None, None) if self.up is None else (down, up)
        return dataclasses.replace(self, hidden=hidden, kernel=kernel, bias=bias, down=down, up=up)

    def _sum_dtype(self, chunks: int, wide: np.dtype) -> np.dtype:
        """The dtype of the running sum of the kernel's gradient over this many chunks."""
        most = _NARROW_SUM_CHUNKS if self.kernel.size >= _NARROW_SUM_ENTRIES else 1
        return self.dtype if self.has_narrow_gradients and chunks <= most else wide

    def _biased(self, logits: jax.Array) -> jax.Array:
        if self.bias is None:
            return logits
        return logits + lax.broadcast_to_rank(self.bias, logits.ndim)

    def _bottleneck(self, hidden: jax.Array, wide: np.dtype) -> jax.Array:
        """`hidden @ down`, in the dtype in which it enters the next product."""
        return product(hidden, self.down, self.precision, wide).astype(self.dtype)
