"""The sharding rules of ops that work element by element and broadcast as NumPy does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec as P

from jaxce._sharding.loss_rules import CLASSES, class_position, token_dims
from jaxce._sharding.merge import Dims, Layout, Rule, as_operand


def label_smooth(labels: Any, prior: Any = None) -> Rule:
    """The rule of label smoothing. It checks that `prior` broadcasts to `labels`."""
    names = (*token_dims(class_position("labels", labels, -1)), CLASSES)
    shape = tuple(labels.shape)
    inputs = {"labels": (labels, P(*names))}
    if prior is None:
        return Rule(inputs, (P(*names),))
    extra = len(shape) - len(prior.shape)
    if extra < 0 or any(n not in (1, m) for n, m in zip(prior.shape, shape[extra:], strict=True)):
        raise ValueError(
            f"prior must broadcast to labels of shape {shape}, got {prior.shape}. "
            f"Pass one probability for each class, of shape ({shape[-1]},)."
        )
    inputs["prior"] = (prior, _broadcast_dims(prior, shape, names))
    return Rule(inputs, (P(*names),), exclusive=names[:extra])


def elementwise_rule(*operands: Any) -> Layout:
    """Says how an element-wise op on `operands`, such as their sum, is split.

    A split dimension beats a whole one, and a dimension that is broadcast stays whole. A mesh axis
    that two dimensions claim stays with the first, reading each operand in turn from the left.

    Args:
      *operands: Arrays or `ShapeDtypeStruct`s that broadcast together, each with a
        `NamedSharding` or none.

    Returns:
      The spec of each operand, and of the one result.

    Raises:
      ValueError: If two operands split one dimension over different mesh axes.

    Examples:
      >>> mesh = jax.sharding.AbstractMesh((2, 4), ("data", "model"))
      >>> def operand(shape, *spec):
      ...     sharding = jax.NamedSharding(mesh, jax.P(*spec))
      ...     return jax.ShapeDtypeStruct(shape, "float32", sharding=sharding)
      >>> jaxce.spmd.elementwise_rule(operand((8, 1), "data"), operand((16,), "model")).outputs
      (P('data', 'model'),)
    """
    if not operands:
        raise TypeError("elementwise_rule needs at least one operand, got none.")
    named = {f"operand {i}": as_operand(f"operand {i}", x) for i, x in enumerate(operands)}
    shapes = [tuple(operand.shape) for operand in named.values()]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"operands must broadcast together, got shapes {', '.join(map(str, shapes))}. "
            "Counting from the right, their lengths must be equal or 1."
        ) from None
    names = [f"axis {i} of the result" for i in range(len(shape))]
    inputs = {name: (x, _broadcast_dims(x, shape, names)) for name, x in named.items()}
    return Rule(inputs, (P(*names),)).layout()


def label_smooth_rule(labels: Any, prior: Any = None) -> Layout:
    """Says how `label_smooth` splits its operands.

    This is `elementwise_rule`, but that the prior first gives up each mesh axis that splits one of
    the leading axes of `labels` which it lacks.

    Args:
      labels: An array or `ShapeDtypeStruct` of shape `[..., V]`, with a `NamedSharding` or none.
      prior: Likewise, of a shape that broadcasts to the labels', or None.

    Returns:
      The specs of `(labels, prior)` or `(labels,)`, and of the one result.

    Examples:
      >>> mesh = jax.sharding.AbstractMesh((2, 4), ("data", "model"))
      >>> split = jax.NamedSharding(mesh, jax.P("data", "model"))
      >>> labels = jax.ShapeDtypeStruct((8, 32), "float32", sharding=split)
      >>> jaxce.spmd.label_smooth_rule(labels, jax.ShapeDtypeStruct((32,), "float32")).inputs
      (P('data', 'model'), P('model',))
    """
    prior = None if prior is None else as_operand("prior", prior)
    return label_smooth(as_operand("labels", labels), prior).layout()


def label_smooth_grad_rule(out_grad: Any) -> Layout:
    """Says how the gradient of `label_smooth` to its labels is split: as the cotangent is.

    Args:
      out_grad: The cotangent, an array or `ShapeDtypeStruct` with a `NamedSharding` or none.

    Returns:
      The specs of `(out_grad,)` and of the labels' gradient.

    Examples:
      >>> rows = jax.NamedSharding(jax.sharding.AbstractMesh((2,), ("data",)), jax.P("data"))
      >>> out_grad = jax.ShapeDtypeStruct((8, 32), "float32", sharding=rows)
      >>> jaxce.spmd.label_smooth_grad_rule(out_grad).outputs
      (P('data', None),)
    """
    return label_smooth(as_operand("out_grad", out_grad)).layout()


def _broadcast_dims(operand: Any, shape: Sequence[int], names: Sequence[str]) -> Dims:
    """The last of `names`, with None where `operand` is stretched to `shape`."""
    extra = len(shape) - len(operand.shape)
    aligned = zip(operand.shape, shape[extra:], names[extra:], strict=True)
    return P(*(name if length == full else None for length, full, name in aligned))
