"""Label smoothing of dense labels."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.arrays import accumulator_dtype, is_floating
from jaxce._core.checks import ArrayLike, as_array
from jaxce._logits.call import axis_names, check_classes, class_lengths
from jaxce._logits.lazy import whole_columns
from jaxce._logits.options import fraction, local_columns
from jaxce._mesh import loss_rules
from jaxce._mesh.loss_rules import CLASSES, token_dims
from jaxce._mesh.placement import AnyMesh, AxisName, BatchAxisName, Placement, place


def label_smooth(
    labels: ArrayLike,
    epsilon: ArrayLike = 0.1,
    *,
    prior: ArrayLike | None = None,
    num_classes: int | None = None,
    class_axis_name: AxisName = None,
    batch_axis_name: BatchAxisName = None,
    mesh: AnyMesh | None = None,
) -> jax.Array:
    """`(1 - epsilon) * labels + epsilon * prior`, with classes on any devices.

    To smooth class ids, pass `label_smoothing` to a loss instead, which builds no dense array.

    The options that it shares with `softmax_cross_entropy` mean the same here.

    Args:
      labels: Floating dense labels of shape `[..., V]`, such as one-hot rows.
      epsilon: The share, in [0, 1], that goes to `prior`. It may be traced.
      prior: A distribution that broadcasts to `labels`. Uniform over `num_classes` by default.
      num_classes: How many leading columns are real. The rest are padding, and come out as 0.

    Returns:
      An array of the labels' shape and dtype, with 0 in the columns past `num_classes`.

    Examples:
      >>> print(jaxce.label_smooth([0.0, 0.0, 1.0, 0.0], 0.5))
      [0.125 0.125 0.625 0.125]
    """
    labels = as_array("labels", labels)
    if not is_floating(labels):
        raise TypeError(
            f"labels must be floating dense labels, got dtype {labels.dtype}. Cast one-hot rows "
            "with .astype(float); for class ids, pass label_smoothing to the loss."
        )
    share = fraction("epsilon", epsilon)
    prior = None if prior is None else as_array("prior", prior)
    # A prior whose length differs from the labels' is padded or sliced later, so the rule ignores
    # how it is split.
    aligned = prior is None or prior.shape[-1:] in ((), (1,), labels.shape[-1:])
    rule = loss_rules.label_smooth(labels, prior if aligned else None)
    tokens = token_dims(labels.ndim - 1)
    names = axis_names(class_axis_name, batch_axis_name, tokens)
    placement = place(rule, names, mesh, communicates=(), pads=tokens, others=(prior, share))
    width, num_classes = check_classes(rule, placement, num_classes)
    if prior is not None and prior.shape[-1:] not in ((), (1,)):
        lengths = class_lengths(prior, placement, width, num_classes)
        if prior.shape[-1] not in lengths:
            raise ValueError(
                f"prior must have {' or '.join(map(str, sorted(lengths)))} entries on its last "
                f"axis, one for each class, got shape {prior.shape}."
            )
        loss_rules.label_smooth(
            labels, jax.ShapeDtypeStruct((*prior.shape[:-1], width), prior.dtype)
        )
    return _label_smooth(labels, share, prior, placement, num_classes)


@functools.partial(jax.jit, static_argnames=("placement", "num_classes"))
def _label_smooth(
    labels: jax.Array,
    epsilon: jax.Array,
    prior: jax.Array | None,
    placement: Placement,
    num_classes: int,
) -> jax.Array:
    dtype, width = accumulator_dtype(labels.dtype), labels.shape[-1]
    dims = P(*token_dims(labels.ndim - 1), CLASSES)
    prior = jnp.asarray(1 / num_classes if prior is None else prior, dtype)
    prior = lax.broadcast_to_rank(prior, labels.ndim)
    if prior.shape[-1] != 1:
        prior = local_columns(prior, placement, width)
    prior_dims = P(*(None if n == 1 else dim for n, dim in zip(prior.shape, dims, strict=True)))
    wide = placement.distribute(jnp.asarray(labels, dtype), dims)
    prior, share = placement.distribute(prior, prior_dims), jnp.asarray(epsilon, dtype)
    columns = whole_columns(placement, width, num_classes)
    smoothed = (1 - share) * columns.mask(wide, 0) + share * columns.mask(prior, 0)
    return placement.constrain(smoothed.astype(labels.dtype), dims)
