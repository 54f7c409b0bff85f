"""The sharding rules of the ops on classes."""

from collections.abc import Mapping
from typing import Any

from jax.sharding import PartitionSpec as P

from jaxce._core.arrays import is_floating, is_integer
from jaxce._core.checks import as_int
from jaxce._mesh.rules import (
    Axes,
    Layout,
    Rule,
    as_axes,
    as_operand,
    broadcast_dims,
    declared_specs,
)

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


def field_prefix(name: str) -> str:
    """What starts the names of the fields of the argument `name` in an error."""
    return "" if name == "logits" else f"{name}."


def on_logits(heads: Mapping[str, Any], others: Mapping[str, tuple[str, Any]], axis: int) -> Rule:
    """The rule of every op on logits. It checks the shapes of the arrays that it is given.

    Args:
      heads: By name, each array of logits, or pair of hidden states and kernel.
      others: By name, the op's other arrays with the token axes, each after its kind: "LABEL",
        "LOGIT" for an entry for each logit, "IDS" or "ROW".
      axis: The position of the class axis, from 0.
    """
    shapes = {
        name: (*x[0].shape[:-1], x[1].shape[1]) if isinstance(x, tuple) else tuple(x.shape)
        for name, x in heads.items()
    }
    first, shape = next(iter(shapes.items()))
    tokens = token_dims(len(shape) - 1)
    loss, scores = P(*tokens), P(*tokens[:axis], CLASSES, *tokens[axis:])
    inputs: dict[str, tuple[Any, P]] = {}
    for name, head in heads.items():
        if shapes[name][:-1] != shape[:-1]:
            raise ValueError(
                f"{name} must have the token axes of {first}, {shape[:-1]}, got shape "
                f"{shapes[name]}. Logits are never broadcast: pass a row for each token."
            )
        if isinstance(head, tuple):
            inputs[f"{field_prefix(name)}hidden"] = head[0], P(*tokens, None)
            inputs[f"{field_prefix(name)}kernel"] = head[1], P(None, CLASSES)
        else:
            inputs[name] = head, scores
    for name, (kind, x) in others.items():
        if kind == "LABEL":
            loss = _label_dims(first, shape, x, axis)
        else:
            _CHECKS[kind](name, x, shape, first)
        inputs[name] = x, {"LABEL": loss, "LOGIT": scores}.get(kind, P(*tokens))
    if any(isinstance(head, tuple) for head in heads.values()):
        return Rule(inputs, (loss,), first=(CLASSES,))
    return Rule(inputs, (loss, scores))


def split_rows(row_axes: Axes, token_axes: Axes) -> Axes:
    """Those axes of a kernel's rows that stay split (FSDP): all, if all split the tokens too."""
    return row_axes if set(row_axes) <= set(token_axes) else ()


def cross_entropy(scores: Any, labels: Any, axis: int, name: str = "logits") -> Rule:
    """The rule of a loss on per-class `scores`, whose `labels` are soft if they are floating."""
    others = {"labels": ("LOGIT" if is_floating(labels) else "LABEL", labels)}
    return on_logits({name: scores}, others, class_position(name, scores, axis))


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

    A mesh axis that splits both classes and tokens stays with the classes. The features are made
    whole, but the kernel's rows stay split over axes that all split the tokens too (FSDP).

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
    hidden, kernel, labels = map(
        as_operand, ("hidden", "kernel", "labels"), (hidden, kernel, labels)
    )
    check_projection(hidden, kernel)
    heads, others = {"logits": (hidden, kernel)}, {"labels": ("LABEL", labels)}
    layout = on_logits(heads, others, len(hidden.shape) - 1).layout()
    (tokens, columns, ids), declared = layout.inputs, declared_specs({"kernel": kernel})["kernel"]
    token_axes = tuple(axis for entry in tokens for axis in as_axes(entry))
    rows = split_rows(as_axes(declared[0] if declared else None), token_axes)
    return Layout((tokens, P(rows or None, columns[1]), ids), layout.outputs)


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
    inputs["prior"] = (prior, broadcast_dims(prior, shape, names))
    return Rule(inputs, (P(*names),), exclusive=names[:extra])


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


def _label_dims(name: str, shape: tuple[int, ...], labels: Any, axis: int) -> P:
    """The dimensions of `labels`, which must be class ids for logits of `shape`."""
    if is_floating(labels):
        raise TypeError(
            f"labels must be integer class ids, got dtype {labels.dtype}. Cast ids with "
            ".astype(int); soft labels need softmax_cross_entropy on an array of logits."
        )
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


def _check_soft_labels(_: str, labels: Any, shape: tuple[int, ...], logits: str) -> None:
    if tuple(labels.shape) != shape:
        raise ValueError(
            f"labels of dtype {labels.dtype} are soft labels and must have the shape of {logits}, "
            f"{shape}, got {labels.shape}. If they are class ids, cast them with .astype(int); "
            "to share one distribution, use jnp.broadcast_to."
        )


def _check_ids(name: str, ids: Any, shape: tuple[int, ...], _: str) -> None:
    token_shape = shape[:-1]
    if not is_integer(ids):
        raise TypeError(f"{name} must be integers, got dtype {ids.dtype}. Use .astype(int).")
    if ids.ndim == 0 or ids.shape[:-1] != token_shape:
        raise ValueError(
            f"{name} must have the token axes {token_shape} and then an axis of ids, got shape "
            f"{ids.shape}. For one id a token, pass {name}[..., None]."
        )


def _check_row(name: str, x: Any, shape: tuple[int, ...], _: str) -> None:
    token_shape = shape[:-1]
    fits = (n == 1 or n == m for n, m in zip(x.shape, token_shape, strict=False))
    if x.ndim < len(token_shape) or not all(fits):
        raise ValueError(
            f"{name} must start with the token axes {token_shape}, with 1 for any of them, got "
            f"shape {x.shape}. Keep every token axis, as in x[:, None]; if all tokens get the same "
            "array, pass it in shared. A list is a pytree here, so make it an array first."
        )


_CHECKS = {"LOGIT": _check_soft_labels, "IDS": _check_ids, "ROW": _check_row}
