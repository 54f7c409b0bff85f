"""Logits that need not exist."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._arguments import AnyArray, ArrayLike, accumulator_dtype, as_floating
from jaxce._autodiff import with_derivative_of
from jaxce._classes import projection
from jaxce._classes.columns import Columns
from jaxce._classes.heads import projection_dims
from jaxce._classes.projection import Projection
from jaxce._losses.options import axis_names, check_classes
from jaxce._products import dot_code
from jaxce._sharding.launch import constrain, distribute
from jaxce._sharding.loss_rules import CLASSES, projection_inputs, token_dims
from jaxce._sharding.merge import Rule
from jaxce._sharding.placement import AxisName, BatchAxisName, Placement, place
from jaxce._sharding.varying import vary, varying

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LazyLogits:
    """Stands for the logits `hidden @ kernel + (hidden @ a) @ b + bias`, without forming them.

    Every op on logits takes one in place of an array. It then forms the logits a chunk of tokens at
    a time, and skips chunks of ignored tokens. This is a pytree whose leaves are the arrays,
    which are checked when it is used.

    Attributes:
      hidden: Hidden states of shape `[..., D]`.
      kernel: The head's weights, `[D, V]`. For a tied embedding table, pass `embedding.T`. It may
        be split along `V`, along `D` (FSDP), or both.
      bias: Of shape `[V]`, added in at least float32. A bias of `-inf` masks its class.
      low_rank: A LoRA adapter `(a, b)` of shapes `[D, R]` and `[R, V]`. Multiply `a` or `b` by
        LoRA's scale yourself.
      num_classes: How many leading columns are real. The rest are padding, and may hold anything.
      dtype: The dtype in which the matrices enter the products; by default, the promoted one of
        `hidden` and `kernel`. Products accumulate in at least float32.
      precision: The precision of the products.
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
    num_classes: int | None = dataclasses.field(default=None, metadata=_STATIC)
    dtype: jax.typing.DTypeLike | None = dataclasses.field(default=None, metadata=_STATIC)
    precision: lax.PrecisionLike = dataclasses.field(default=None, metadata=_STATIC)
    class_axis_name: AxisName = dataclasses.field(default=None, metadata=_STATIC)
    batch_axis_name: BatchAxisName = dataclasses.field(default=None, metadata=_STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the logits, `[..., V]`, padding included."""
        return (*np.shape(self.hidden)[:-1], np.shape(self.kernel)[-1])

    def materialize(self) -> jax.Array:
        """Forms the logits, in at least float32, with the padding at `-inf`."""
        head = check_lazy(self)
        rule = Rule(projection_inputs(head.hidden, head.kernel), (), first=(CLASSES,))
        tokens = token_dims(head.hidden.ndim - 1)

        def placed(batch_axis_name: BatchAxisName) -> Placement:
            names = axis_names(self.class_axis_name, batch_axis_name, tokens)
            return place(rule, names, None, communicates=(), pads=tokens, others=head)

        try:
            placement = placed(self.batch_axis_name)
        except ValueError:  # No value depends on a name that does not fit, as for a single token.
            placement = placed(None)
        width, num_classes = check_classes(rule, placement, self.num_classes)
        check_shards(head, placement)
        return _materialize(head, placement, width, num_classes, dot_code())


def check_lazy(logits: LazyLogits, prefix: str = "") -> Projection:
    """Checks the fields' shapes and dtypes. In an error, `prefix` starts their names."""
    hidden = as_floating(f"{prefix}hidden", logits.hidden)
    kernel = as_floating(f"{prefix}kernel", logits.kernel)
    projection_inputs(hidden, kernel, prefix)
    bias = None if logits.bias is None else as_floating(f"{prefix}bias", logits.bias)
    if bias is not None and bias.shape != kernel.shape[1:]:
        raise ValueError(
            f"{prefix}bias must have shape {kernel.shape[1:]}, an entry for each column of kernel, "
            f"got {bias.shape}. Pad and split it as the kernel's columns are."
        )
    down, up = _check_low_rank(f"{prefix}low_rank", logits.low_rank, kernel)
    # The backward pass is traced after the caller's `with default_matmul_precision` has ended.
    precision: Any = logits.precision
    precision = jax.config.jax_default_matmul_precision if precision is None else precision
    precision = tuple(precision) if isinstance(precision, list) else precision
    dtype = _product_dtype(logits.dtype, hidden, kernel)
    return Projection(hidden, kernel, bias, down, up, dtype, precision)


def check_shards(head: Projection, placement: Placement, prefix: str = "") -> None:
    """Inside `shard_map`, raises if an operand differs between shards that must share it."""
    shared = {f"{prefix}hidden": head.hidden, f"{prefix}low_rank[0]": head.down}
    placement.check_replicated(CLASSES, **shared)


def _check_low_rank(
    name: str, pair: object, kernel: AnyArray
) -> tuple[AnyArray, AnyArray] | tuple[None, None]:
    if pair is None:
        return None, None
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair of matrices (a, b), got {type(pair).__name__}.")
    down, up = (as_floating(f"{name}[{i}]", x) for i, x in enumerate(pair))
    features, classes = kernel.shape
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


@functools.partial(jax.jit, static_argnames=("placement", "width", "num_classes", "code"))
def _materialize(
    head: Projection[jax.Array], placement: Placement, width: int, num_classes: int, code: object
) -> jax.Array:
    del code  # It is only a key to the cache.
    wide = accumulator_dtype(head.dtype)
    tokens = token_dims(head.hidden.ndim - 1)
    dims = projection_dims(head, tokens)
    head = distribute(placement, projection.cast(head, wide), dims)
    head = vary(head, varying(head))
    shards = placement.size(placement.manual_axes(CLASSES))
    columns = Columns(placement.offset(CLASSES, width), width, num_classes, shards=shards)
    logits = projection.logits_of(head, wide)
    if num_classes < width * shards:
        # Clearing the kernel's padding copies the kernel. Only derivatives need that, since the
        # logits are masked afterwards.
        cleared = projection.logits_of(projection.without_padding(head, columns), wide)
        logits = with_derivative_of(logits, cleared)
    return constrain(placement, columns.mask(logits, -np.inf), P(*tokens, CLASSES))
