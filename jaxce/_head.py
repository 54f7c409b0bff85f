"""The code that the NNX and Linen heads share.

They differ only in how they hold their parameters.
"""

import dataclasses
from collections.abc import Callable
from types import EllipsisType
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.checks import ArrayLike, as_floating, as_int, warn
from jaxce._logits.lazy import LazyLogits
from jaxce._logits.options import positive
from jaxce._logits.softmax import apply_temperature
from jaxce._mesh.loss_rules import CLASSES, FEATURES
from jaxce._mesh.placement import AnyMesh, AxisName, BatchAxisName, Placement, find_mesh, place
from jaxce._mesh.rules import Rule, as_axes
from jaxce._ops.cross_entropy import linear_cross_entropy

Initializer = Callable[..., Any]
SoftCap: TypeAlias = jax.typing.ArrayLike | EllipsisType | None  # `...` is the head's own.

KERNEL_INIT = jax.nn.initializers.lecun_normal()
BIAS_INIT = jax.nn.initializers.zeros


class HeadFields(Protocol):
    """The fields of either module."""

    num_classes: int
    pad_to_multiple_of: int
    class_axis_name: AxisName
    batch_axis_name: BatchAxisName
    hidden_axis_name: AxisName
    dtype: jax.typing.DTypeLike | None
    param_dtype: jax.typing.DTypeLike
    precision: lax.PrecisionLike
    storage_dtype: jax.typing.DTypeLike | None
    soft_cap: Any


def padded_classes(head: HeadFields) -> int:
    """The number of columns that the parameters have."""
    classes = as_int("num_classes", head.num_classes, minimum=1)
    return classes + -classes % as_int("pad_to_multiple_of", head.pad_to_multiple_of, minimum=1)


def partition_names(head: HeadFields, rank: int) -> tuple[Any, ...] | None:
    """Flax's partitioning metadata for the kernel (rank 2) or the bias, if it is split."""
    names = (head.hidden_axis_name or None, head.class_axis_name or None)[-rank:]
    return names if any(names) else None


def create(head: HeadFields, init: Initializer, key: jax.Array, *features: int) -> Any:
    """Draws a parameter of shape `[*features, V]`, each device only its own shard."""
    shape = (*features, padded_classes(head))
    dims = (FEATURES, CLASSES)[-len(shape) :]

    def draw(key: jax.Array) -> Any:
        # Drawing the real columns alone makes them a dense layer's, whatever the padding.
        value = init(key, (*features, head.num_classes), head.param_dtype)
        widths = [(0, 0)] * len(features) + [(0, shape[-1] - head.num_classes)]
        return jax.tree.map(lambda x: jnp.pad(x, widths), value)

    names = partition_names(head, len(shape))
    if names is None or find_mesh(None).empty:
        return jax.jit(draw)(key)
    rule = Rule({"kernel": (jax.ShapeDtypeStruct(shape, head.param_dtype), P(*dims))}, ())
    arguments = {"class_axis_name": (head.class_axis_name, [CLASSES])}
    if features:
        arguments["hidden_axis_name"] = (head.hidden_axis_name, [FEATURES])
    placement = place(rule, arguments, None, communicates=())
    _check_classes(head, placement, shape[-1])
    placement.check_divides(
        "kernel", FEATURES, shape[0], "Use {padded} features, or leave hidden_axis_name out."
    )
    return jax.jit(_split_result(draw, P(*names), placement.mesh))(key)


def loss(
    head: HeadFields,
    kernel: jax.Array,
    bias: jax.Array | None,
    hidden: ArrayLike,
    labels: ArrayLike,
    options: dict[str, Any],
) -> Any:
    """`linear_cross_entropy`, with the head's fields as defaults for the options."""
    if own := sorted(options.keys() & {"bias", "num_classes"}):
        raise TypeError(f"{own[0]} belongs to the head, so a call cannot pass it. Leave it out.")
    options = _with_fields(head, options, hidden, kernel)
    options = _placed(head, hidden, kernel, options)
    return linear_cross_entropy(
        hidden, kernel, labels, bias=bias, num_classes=head.num_classes, **options
    )


def lazy_logits(
    head: HeadFields, kernel: jax.Array, bias: jax.Array | None, hidden: ArrayLike
) -> LazyLogits:
    """The logits that `loss` never holds, with the head's fields filled in."""
    fields = _with_fields(head, {}, hidden, kernel)
    fields = _placed(head, hidden, kernel, fields)
    return LazyLogits(hidden, kernel, bias, num_classes=head.num_classes, **fields)


def logits(lazy: LazyLogits, soft_cap: SoftCap, temperature: jax.typing.ArrayLike) -> jax.Array:
    """Forms the logits, with the call's cap in place of the head's, and applies the temperature."""
    x = (lazy if soft_cap is ... else dataclasses.replace(lazy, soft_cap=soft_cap)).materialize()
    if temperature is not None:
        x = apply_temperature(x, jnp.asarray(positive("temperature", temperature), x.dtype))
    return x


def features(hidden: ArrayLike) -> int:
    """The length of the last axis of `hidden`."""
    shape = as_floating("hidden", hidden).shape
    if not shape:
        raise ValueError("hidden must have shape [..., features], got a scalar.")
    return shape[-1]


def _with_fields(head: HeadFields, options: dict[str, Any], *operands: Any) -> dict[str, Any]:
    """Fills in `options` from the fields. Without a mesh the axis names are left out."""
    shared = "dtype", "precision", "storage_dtype", "soft_cap"
    fields = {name: getattr(head, name) for name in shared}
    names = {"class_axis_name": head.class_axis_name, "batch_axis_name": head.batch_axis_name}
    if options.get("mesh") is not None or not find_mesh(None, operands).empty:
        return fields | names | options
    dropped = [f"{key}={name!r}" for key, name in names.items() if name and key not in options]
    if dropped and jax.device_count() > 1:
        warn(
            f"SoftmaxHead ignores {' and '.join(dropped)} because it sees no mesh, so every "
            "device may do all of the work. Call it under jax.set_mesh(mesh): jit's in_shardings "
            "and the deprecated `with mesh:` are not enough. To run unsplit, leave the names out."
        )
    return fields | options


def _placed(
    head: HeadFields, hidden: ArrayLike, kernel: jax.Array, options: dict[str, Any]
) -> dict[str, Any]:
    """Checks the kernel's columns against the head, and adds the axes that split its rows."""
    rule = Rule({"kernel": (kernel, P(None, CLASSES))}, ())
    names = {"class_axis_name": (options.get("class_axis_name"), [CLASSES])}
    placement = place(rule, names, options.get("mesh"), communicates=(), others=hidden)
    _check_classes(head, placement, kernel.shape[-1])
    # A head may serve on a mesh that lacks these axes.
    rows = tuple(a for a in as_axes(head.hidden_axis_name) if a in placement.mesh.axis_names)
    return {"hidden_axis_name": rows or None} | options


def _check_classes(head: HeadFields, placement: Placement, columns: int) -> None:
    found, expected = placement.global_length(CLASSES, columns), padded_classes(head)
    if found != expected:
        raise ValueError(
            f"kernel has {found} columns, but a head with num_classes={head.num_classes} and "
            f"pad_to_multiple_of={head.pad_to_multiple_of} has {expected}. Pad a dense layer's "
            "parameters with zeros; inside shard_map, name the axis in class_axis_name."
        )
    fix = f"Set pad_to_multiple_of to a multiple of {placement.shards(CLASSES)}."
    placement.check_divides("kernel", CLASSES, columns, fix)


def _split_result(function: Callable[..., Any], spec: P, mesh: AnyMesh) -> Callable[..., Any]:
    """Wraps `function` so that each device computes only its part of the result, by `spec`."""

    def constrained(key: jax.Array) -> Any:
        return lax.with_sharding_constraint(function(key), spec)

    if not mesh.explicit_axes:
        return constrained
    # On Explicit axes each device would draw the whole array, and then keep its part.
    typed = P(*(tuple(a for a in as_axes(e) if a in mesh.explicit_axes) or None for e in spec))
    return jax.sharding.auto_axes(constrained, axes=mesh.explicit_axes, out_sharding=typed)
