"""The sharding rules of the cross-entropy losses."""

from typing import Any

from jax.sharding import PartitionSpec as P

from jaxce._core.checks import as_int, is_floating
from jaxce._sharding.merge import Layout, Rule, as_operand

CLASSES, FEATURES = "classes", "features"


def token_dims(count: int) -> tuple[str, ...]:
    """Names for `count` token axes."""
    return tuple(f"tokens on axis {i}" for i in range(count))


def class_position(name: str, scores: Any, axis: int) -> int:
    """Checks `axis` against the rank of `scores`, and makes it non-negative."""
    rank = len(scores.shape)
    if rank == 0:
        raise ValueError(f"{name} must have shape [..., classes], got a scalar.")
    if not -rank <= as_int("axis", axis) < rank:
        raise ValueError(
            f"axis must be in [{-rank}, {rank}) for {name} of shape {scores.shape}, got {axis}."
        )
    return int(axis) % rank


def cross_entropy(scores: Any, labels: Any, axis: int, name: str = "logits") -> Rule:
    """The rule of a loss on per-class `scores`. It checks the labels' shape and dtype."""
    axis = class_position(name, scores, axis)
    shape = tuple(scores.shape)
    tokens = token_dims(len(shape) - 1)
    dims = P(*tokens[:axis], CLASSES, *tokens[axis:])
    if not is_floating(labels):
        loss = _hard_label_dims(name, shape, labels, axis)
        return Rule({name: (scores, dims), "labels": (labels, loss)}, (loss, dims))
    if tuple(labels.shape) != shape:
        raise ValueError(
            f"labels of dtype {labels.dtype} are soft labels and must have the shape of {name}, "
            f"{shape}, got {labels.shape}. If they are class ids, cast them with .astype(int); "
            "to share one distribution, use jnp.broadcast_to."
        )
    return Rule({name: (scores, dims), "labels": (labels, dims)}, (P(*tokens), dims))


def linear_cross_entropy(hidden: Any, kernel: Any, labels: Any) -> Rule:
    """The rule of the fused loss. It checks the operands' shapes."""
    check_projection(hidden, kernel)
    inputs = projection_inputs(hidden, kernel)
    loss = class_id_dims("the logits", (*hidden.shape[:-1], kernel.shape[1]), labels)
    return Rule(inputs | {"labels": (labels, loss)}, (loss,), first=(CLASSES,))


def check_projection(hidden: Any, kernel: Any, prefix: str = "", row_shards: int = 1) -> None:
    """Checks the shapes of `hidden @ kernel`. The kernel may be one of `row_shards` shards."""
    if len(kernel.shape) != 2:
        raise ValueError(f"{prefix}kernel must have shape [features, classes], got {kernel.shape}.")
    rows = kernel.shape[0]
    if tuple(hidden.shape[-1:]) not in ((rows,), (rows * row_shards,)):
        raise ValueError(
            f"{prefix}hidden must have shape [..., {rows * row_shards}] to match kernel of shape "
            f"{kernel.shape}, got {hidden.shape}. For an embedding table, pass embedding.T; for a "
            "kernel whose rows your shard_map has split, pass hidden_axis_name."
        )


def projection_inputs(hidden: Any, kernel: Any, prefix: str = "") -> dict[str, tuple[Any, P]]:
    """A rule's inputs for `hidden @ kernel`. Each name has `prefix`."""
    return {
        f"{prefix}hidden": (hidden, P(*token_dims(len(hidden.shape) - 1), None)),
        f"{prefix}kernel": (kernel, P(None, CLASSES)),
    }


def class_id_dims(name: str, shape: tuple[int, ...], labels: Any, axis: int = -1) -> P:
    """The dimensions of `labels`, which must be class ids for logits of `shape`."""
    if is_floating(labels) or labels.dtype == bool:
        raise TypeError(
            f"labels must be integer class ids, got dtype {labels.dtype}. Cast ids with "
            ".astype(int); soft labels need softmax_cross_entropy on an array of logits."
        )
    return _hard_label_dims(name, shape, labels, axis % len(shape))


def cross_entropy_rule(logits: Any, labels: Any, *, axis: int = -1) -> Layout:
    """Says how `softmax_cross_entropy` splits its operands. The classes stay split.

    Args:
      logits: An array or `ShapeDtypeStruct`, with a `NamedSharding` or none.
      labels: Likewise: hard labels if its dtype is an integer, and soft ones if floating.
      axis: The class axis of `logits`.

    Returns:
      The specs of `(logits, labels)` and of `(loss, softmax)`.

    Examples:
      >>> mesh = jax.sharding.AbstractMesh((2, 4), ("data", "model"))
      >>> split = jax.NamedSharding(mesh, jax.P("data", "model"))
      >>> logits = jax.ShapeDtypeStruct((8, 32), "float32", sharding=split)
      >>> jaxce.spmd.cross_entropy_rule(logits, jax.ShapeDtypeStruct((8,), "int32")).outputs
      (P('data',), P('data', 'model'))
    """
    return cross_entropy(as_operand("logits", logits), as_operand("labels", labels), axis).layout()


def linear_cross_entropy_rule(hidden: Any, kernel: Any, labels: Any) -> Layout:
    """Says how `linear_cross_entropy` splits its operands.

    The feature axis is made whole. A mesh axis that splits both classes and tokens stays with the
    classes.

    Args:
      hidden: An array or `ShapeDtypeStruct` of shape `[..., D]`, with a `NamedSharding` or none.
      kernel: Likewise, of shape `[D, V]`.
      labels: Likewise, of shape `[...]` or `[..., 1]`.

    Returns:
      The specs of `(hidden, kernel, labels)` and of `(loss,)`.

    Examples:
      >>> mesh = jax.sharding.AbstractMesh((2, 4), ("data", "model"))
      >>> fsdp = jax.NamedSharding(mesh, jax.P("data", "model"))
      >>> jaxce.spmd.linear_cross_entropy_rule(
      ...     jax.ShapeDtypeStruct((8, 16), "float32"),
      ...     jax.ShapeDtypeStruct((16, 32), "float32", sharding=fsdp),
      ...     jax.ShapeDtypeStruct((8,), "int32"),
      ... ).inputs[1]
      P(None, 'model')
    """
    operands = map(as_operand, ("hidden", "kernel", "labels"), (hidden, kernel, labels))
    return linear_cross_entropy(*operands).layout()


def _hard_label_dims(name: str, shape: tuple[int, ...], labels: Any, axis: int) -> P:
    before, after = shape[:axis], shape[axis + 1 :]
    tokens = token_dims(len(shape) - 1)
    if labels.dtype == bool:
        raise TypeError(
            "labels must be integer class ids or floating soft labels, got dtype bool. "
            "Cast ids with .astype(int), or one-hot rows with .astype(float)."
        )
    if tuple(labels.shape) == (*before, *after):
        return P(*tokens)
    if tuple(labels.shape) == (*before, 1, *after):
        return P(*tokens[:axis], None, *tokens[axis:])
    fix = (
        f"If they are one-hot rows, pass labels.argmax({axis}), or cast them to float."
        if tuple(labels.shape) == shape
        else "Labels are never broadcast: pass one for each token."
    )
    raise ValueError(
        f"labels of dtype {labels.dtype} are class ids and must have shape {(*before, *after)} or "
        f"{(*before, 1, *after)} for {name} of shape {shape}, got {labels.shape}. {fix}"
    )
