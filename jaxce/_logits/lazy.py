"""Logits that need not exist."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.arrays import AnyArray, accumulator_dtype
from jaxce._core.autodiff import with_derivative_of
from jaxce._core.checks import ArrayLike, as_array, as_floating
from jaxce._logits.call import Call, Checked, Kind, place_call
from jaxce._logits.options import check_soft_cap
from jaxce._logits.softmax import Columns, apply_cap
from jaxce._logits.sources import LogitArray, Pass, Projection
from jaxce._mesh.collectives import vary, varying
from jaxce._mesh.loss_rules import CLASSES, check_projection, class_position, field_prefix
from jaxce._mesh.placement import AxisName, BatchAxisName, Placement
from jaxce._mesh.rules import as_axes
from jaxce._sweep.sweep import STATIC


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LazyLogits:
    """Stands for the logits `hidden @ kernel + (hidden @ a) @ b + bias`, without forming them.

    Every op on logits takes one in place of an array. It then forms the logits a chunk of tokens at
    a time, and skips chunks of ignored tokens. This is a pytree whose leaves are the arrays,
    which are checked when it is used. It can be indexed on its token axes.

    Attributes:
      hidden: Hidden states of shape `[..., D]`.
      kernel: The head's weights, `[D, V]`. For a tied embedding table, pass `embedding.T`. It may
        be split along `V`, along `D` (FSDP), or both.
      bias: Of shape `[V]`, added in at least float32. A bias of `-inf` masks its class.
      low_rank: A LoRA adapter `(a, b)` of shapes `[D, R]` and `[R, V]`. Multiply `a` or `b` by
        LoRA's scale yourself.
      soft_cap: A positive bound, or None. With one, this stands for `soft_cap * tanh(x / soft_cap)`
        of the logits `x` above, in every op, and an op may not cap them again.
      num_classes: How many leading columns are real. The rest are padding, and may hold anything.
      dtype: The dtype in which the matrices enter the products; by default, the promoted one of
        `hidden` and `kernel`. Products accumulate in at least float32.
      precision: The precision of the products.
      storage_dtype: None, or `jnp.bfloat16` to round the logits once, after the adapter and the
        bias. That saves time and memory. A gradient's error is then at most twice that of plain
        bfloat16 code, or about 0.5% if that is more. Statistics and results stay float32.
      hidden_axis_name: The mesh axis, or a tuple of them, that splits the kernel's `D` rows (FSDP).
        An Explicit kernel says so itself. Inside `shard_map`, `kernel` is this device's rows.
      class_axis_name: The default for that argument of an op.
      batch_axis_name: Likewise.

    Examples:
      >>> logits = jaxce.LazyLogits(jnp.ones((3, 16)), jnp.zeros((16, 1024)), num_classes=1000)
      >>> loss = jaxce.softmax_cross_entropy(logits, [7, 8, -100], reduction="mean")
      >>> print(logits.shape, f"{loss:.4f}")  # log(1000)
      (3, 1024) 6.9078
    """

    hidden: ArrayLike
    kernel: ArrayLike
    bias: ArrayLike | None = None
    _: dataclasses.KW_ONLY
    low_rank: tuple[ArrayLike, ArrayLike] | None = None
    soft_cap: ArrayLike | None = None
    num_classes: int | None = dataclasses.field(default=None, metadata=STATIC)
    dtype: jax.typing.DTypeLike | None = dataclasses.field(default=None, metadata=STATIC)
    precision: lax.PrecisionLike = dataclasses.field(default=None, metadata=STATIC)
    class_axis_name: AxisName = dataclasses.field(default=None, metadata=STATIC)
    batch_axis_name: BatchAxisName = dataclasses.field(default=None, metadata=STATIC)
    storage_dtype: jax.typing.DTypeLike | None = dataclasses.field(default=None, metadata=STATIC)
    hidden_axis_name: AxisName = dataclasses.field(default=None, metadata=STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the logits, `[..., V]`, padding included."""
        return (*np.shape(self.hidden)[:-1], np.shape(self.kernel)[-1])

    @property
    def ndim(self) -> int:
        """The number of axes of the logits."""
        return np.ndim(self.hidden)

    def __getitem__(self, index: Any) -> "LazyLogits":
        """The logits of some of the tokens, as in `logits[:, :-1]`. The classes stay whole."""
        entries = index if isinstance(index, tuple) else (index,)
        if entries and entries[-1] is ...:
            entries = entries[:-1]
        at_the_end = any(e is ... for e in entries) or sum(map(_axes_taken, entries)) >= self.ndim
        if at_the_end and not (isinstance(entries[-1], slice) and entries[-1] == slice(None)):
            raise IndexError(
                f"The index reaches the classes of a LazyLogits of shape {self.shape}, but only "
                "its token axes can be indexed. For some classes' values use log_probs, or index "
                "materialize()."
            )
        hidden = as_floating("hidden", self.hidden)
        on_device = any(isinstance(entry, jax.Array) for entry in entries)
        return dataclasses.replace(
            self, hidden=(jnp.asarray(hidden) if on_device else hidden)[index]
        )

    __iter__ = None  # Python would iterate by index, and JAX clamps an index past the end.

    def materialize(self) -> jax.Array:
        """Forms the logits, in at least float32, with the padding at `-inf`."""
        logits = [check_logits("logits", self)]
        try:
            call, sources = place_call(logits, {}, (None, None, None))
        except ValueError:  # No value depends on a name that does not fit, as for a single token.
            call, sources = place_call(logits, {}, (None, (), None))
        cap = self.soft_cap
        cap = None if cap is None else check_soft_cap("soft_cap", cap, call.dtype)
        return _materialize(call, sources[0], cap)


def _axes_taken(entry: Any) -> int:
    """How many axes one entry of an index consumes."""
    if entry is None or entry is ... or isinstance(entry, slice):
        return int(isinstance(entry, slice))
    array = as_array("an index", entry)
    return array.ndim if array.dtype == bool else 1


def check_logits(name: str, logits: ArrayLike | LazyLogits) -> Checked:
    """Checks an op's argument `name` on its own."""
    if isinstance(logits, LazyLogits):
        return Checked(name, _check_lazy(logits, field_prefix(name)), logits)
    array = as_floating(name, logits)
    class_position(name, array, -1)
    return Checked(name, LogitArray(array))


def whole_columns(placement: Placement, width: int, num_classes: int) -> Columns:
    """The `width` columns that the caller holds, which inside its `shard_map` may be a shard."""
    axes = placement.manual_axes(CLASSES)
    return Columns(placement.offset(CLASSES, width), width, num_classes, placement.size(axes), axes)


def without_padding(source: Projection, placement: Placement) -> Projection:
    """Zeroes the padding. 0 times NaN there would reach a gradient, or the tangent of a sum."""
    assert source.num_classes is not None
    columns = whole_columns(placement, source.shape[-1], source.num_classes)
    return source.map_columns(lambda x: columns.mask(x, 0), "kernel", "bias", "up")


def _check_lazy(logits: LazyLogits, prefix: str) -> Projection:
    """Checks the fields' shapes and dtypes. In an error, `prefix` starts their names."""
    hidden = as_floating(f"{prefix}hidden", logits.hidden)
    kernel = as_floating(f"{prefix}kernel", logits.kernel)
    row_axes, mesh = as_axes(logits.hidden_axis_name), jax.sharding.get_abstract_mesh()
    row_shards = math.prod(mesh.shape[axis] for axis in row_axes if axis in mesh.manual_axes)
    check_projection(hidden, kernel, prefix, row_shards)
    bias = None if logits.bias is None else as_floating(f"{prefix}bias", logits.bias)
    if bias is not None and bias.shape != kernel.shape[1:]:
        raise ValueError(
            f"{prefix}bias must have shape {kernel.shape[1:]}, an entry for each column of kernel, "
            f"got {bias.shape}. Pad and split it as the kernel's columns are."
        )
    down, up = _check_low_rank(f"{prefix}low_rank", logits.low_rank, hidden, kernel)
    precision: Any = logits.precision
    precision = tuple(precision) if isinstance(precision, list) else precision
    dtype = _product_dtype(logits.dtype, hidden, kernel)
    storage = _storage_dtype(logits.storage_dtype)
    return Projection(hidden, kernel, bias, down, up, dtype, precision, storage, row_axes)


def _storage_dtype(dtype: jax.typing.DTypeLike | None) -> np.dtype | None:
    """The dtype to which the logits are rounded, or None if they are not."""
    try:
        name = "float32" if dtype is None else jnp.dtype(dtype).name
    except (TypeError, ValueError):
        name = repr(dtype)
    if name not in ("bfloat16", "float32"):
        raise ValueError(
            f"storage_dtype must be jnp.bfloat16, or None for at least float32, got {name}. No "
            "other narrow dtype has the range that logits and their exponentials need."
        )
    return np.dtype(jnp.bfloat16) if name == "bfloat16" else None


def _check_low_rank(
    name: str, pair: object, hidden: AnyArray, kernel: AnyArray
) -> tuple[AnyArray, AnyArray] | tuple[None, None]:
    if pair is None:
        return None, None
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair of matrices (a, b), got {type(pair).__name__}.")
    down, up = (as_floating(f"{name}[{i}]", x) for i, x in enumerate(pair))
    features, classes = hidden.shape[-1], kernel.shape[1]
    if down.ndim != 2 or (down.shape[0], up.shape) != (features, (down.shape[1], classes)):
        raise ValueError(
            f"{name} must have shapes ({features}, R) and (R, {classes}) for a kernel of shape "
            f"{kernel.shape}, got {down.shape} and {up.shape}. Pad and split the second as the "
            "kernel's columns are."
        )
    return down, up


def _product_dtype(
    dtype: jax.typing.DTypeLike | None, hidden: AnyArray, kernel: AnyArray
) -> np.dtype:
    try:
        dtype = jnp.promote_types(hidden.dtype, kernel.dtype) if dtype is None else jnp.dtype(dtype)
    except (TypeError, ValueError):
        raise TypeError(
            f"dtype={dtype!r} gives no dtype for hidden of {hidden.dtype} and kernel of "
            f"{kernel.dtype}. Pass a floating one, such as dtype=jnp.bfloat16."
        ) from None
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be floating, such as jnp.bfloat16, got {dtype}.")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


@jax.jit
def _materialize(call: Call, source: Projection, cap: jax.Array | None) -> jax.Array:
    placement, how = call.placement, Pass(accumulator_dtype(source.dtype))
    kernel = jnp.asarray(source.kernel)
    if rows := tuple(axis for axis in source.row_axes if axis in placement.mesh.manual_axes):
        kernel = lax.all_gather(kernel.astype(accumulator_dtype(kernel.dtype)), rows, tiled=True)
    matrix = P(None, CLASSES)
    dims = dataclasses.replace(
        source, hidden=call.dims(), kernel=matrix, bias=P(CLASSES), down=P(), up=matrix
    )
    source = dataclasses.replace(source, kernel=kernel.astype(source.dtype))
    source = placement.distribute(jax.tree.map(jnp.asarray, source), dims)
    source = vary(source, varying(source))
    columns, logits = whole_columns(placement, call.width, call.num_classes), source.form(how)
    if columns.num_classes < columns.width * columns.shards:
        # Clearing the kernel's padding copies the kernel. Only derivatives need that, since the
        # logits are masked afterwards.
        logits = with_derivative_of(logits, without_padding(source, placement).form(how))
    logits = apply_cap(columns.mask(logits, -np.inf), cap if cap is None else cap.astype(how.wide))
    return placement.constrain(logits, call.dims(Kind.LOGIT))
