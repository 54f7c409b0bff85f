"""Checks an op's logits against each other and against the mesh, and settles its `Call`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec as P

from jaxce._core.checks import (
    MAX_COUNT,
    ArrayLike,
    accumulator_dtype,
    as_floating,
    is_integer,
    warn,
)
from jaxce._logits import widths
from jaxce._logits.arguments import Kind
from jaxce._logits.call import Call
from jaxce._logits.lazy import LazyLogits, check_lazy
from jaxce._logits.op import Op
from jaxce._logits.options import Option
from jaxce._logits.sources import LogitArray, Source, field_prefix
from jaxce._sharding import loss_rules
from jaxce._sharding.loss_rules import CLASSES, token_dims
from jaxce._sharding.merge import Rule, as_axes, describe
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName, Placement, place


class Checked(NamedTuple):
    """One of an op's logits, checked on its own: its name, its source, and any `LazyLogits`."""

    name: str
    source: Source
    lazy: LazyLogits | None = None


def check_logits(name: str, logits: ArrayLike | LazyLogits) -> Checked:
    if isinstance(logits, LazyLogits):
        return Checked(name, check_lazy(logits, field_prefix(name)), logits)
    array = as_floating(name, logits)
    loss_rules.class_position(name, array, -1)
    return Checked(name, LogitArray(array))


def place_call(
    logits: Sequence[Checked],
    options: Sequence[Option],
    where: tuple[AxisName, BatchAxisName, AnyMesh | None],
    *,
    axis: int,
    num_classes: int | None,
    whole_rows: bool,
    reduction: str,
    extras: frozenset[str],
    chunk_size: int | None,
) -> tuple[Call, tuple[Source, ...]]:
    """Settles where a call runs, from its class axis, batch axis and mesh, and its sizes."""
    shape = logits[0].source.shape
    axis %= len(shape)
    token_shape = shape[:axis] + shape[axis + 1 :]
    tokens, rule = token_dims(len(token_shape)), _rule(logits, options, axis)
    classes = _field_or("class_axis_name", where[0], logits)
    sums_tokens = reduction != "none" or "total_weight" in extras
    placement = place(
        rule,
        widths.axis_names(classes, _field_or("batch_axis_name", where[1], logits), tokens),
        where[2],
        communicates=(CLASSES, *tokens) if sums_tokens else (CLASSES,),
        pads=tokens,
        others=([option.value for option in options], [each.source for each in logits]),
    )
    if whole_rows:
        width, counts = _own_widths(rule, logits, placement, num_classes)
    else:
        width, count = _common_width(rule, logits, placement, num_classes)
        counts = [count] * len(logits)
    _check_tokens(token_shape, placement)
    sources = tuple(
        x.source.placed(x.name, placement, n) for x, n in zip(logits, counts, strict=True)
    )
    operands = [x for each in logits for x, _ in each.source.rule_inputs(each.name, axis).values()]
    label_shapes = (option.value.shape for option in options if option.kind is Kind.LABEL)
    call = Call(
        placement,
        token_shape,
        next(label_shapes, token_shape),
        axis,
        width,
        counts[0],
        accumulator_dtype(*(x.dtype for x in operands)),
        reduction,
        extras,
        chunk_size,
        may_ignore=any(option.may_ignore for option in options),
    )
    return call, sources


def warn_if_left_to_compiler(
    op: Op,
    call: Call,
    logits: Sequence[Checked],
    class_axis_name: AxisName,
    batch_axis_name: BatchAxisName,
) -> None:
    """Warns if the caller has said too little about a mesh with Auto axes."""
    axes, lazy = call.placement.left_to_compiler, [each.lazy for each in logits if each.lazy]
    names = [class_axis_name, batch_axis_name]
    names += [name for x in lazy for name in (x.class_axis_name, x.batch_axis_name)]
    if axes and lazy and all(name is None for name in names):
        warn(
            f"jaxce cannot see how the Auto mesh axes {axes} split the hidden states and the "
            "kernel, and may be slow. Pass class_axis_name and batch_axis_name, or "
            "batch_axis_name=() to leave it to the compiler."
        )
    if axes and not lazy and op.gathers_unnamed and class_axis_name is None:
        warn(
            f"This op cannot see whether the Auto mesh axes {axes} split the classes, and gathers "
            "them if they do. Pass class_axis_name, or class_axis_name=() if they are whole."
        )


def _rule(logits: Sequence[Checked], options: Sequence[Option], axis: int) -> Rule:
    """The op's rule. It checks the shapes of the arrays that have a say in the placement."""
    first, shape = logits[0].name, logits[0].source.shape
    token_shape, tokens = shape[:-1], token_dims(len(shape) - 1)
    inputs: dict[str, tuple[Any, P]] = {}
    for name, source, _ in logits:
        if source.shape[:-1] != token_shape:
            raise ValueError(
                f"{name} must have the token axes of {first}, {token_shape}, got shape "
                f"{source.shape}. Logits are never broadcast: pass a row for each token."
            )
        inputs |= source.rule_inputs(name, axis)
    for option in options:
        name, x = option.name, option.value
        if option.kind is Kind.LABEL:
            inputs[name] = x, loss_rules.class_id_dims(first, shape, x, axis)
        elif option.kind is Kind.LOGIT:
            inputs[name] = x, P(*tokens[:axis], CLASSES, *tokens[axis:])
        elif option.kind is Kind.IDS:
            _check_ids(name, x, token_shape)
            inputs[name] = x, P(*tokens)
        elif option.kind is Kind.ROW:
            _check_row(name, x, token_shape)
            inputs[name] = x, P(*tokens)
    return Rule(inputs, (), first=(CLASSES,) if any(each.lazy for each in logits) else ())


def _check_ids(name: str, ids: Any, token_shape: tuple[int, ...]) -> None:
    if not is_integer(ids):
        raise TypeError(f"{name} must be integers, got dtype {ids.dtype}. Use .astype(int).")
    if ids.ndim == 0 or ids.shape[:-1] != token_shape:
        raise ValueError(
            f"{name} must have the token axes {token_shape} and then an axis of ids, got shape "
            f"{ids.shape}. For one id a token, pass {name}[..., None]."
        )


def _check_row(name: str, x: Any, token_shape: tuple[int, ...]) -> None:
    fits = (n == 1 or n == m for n, m in zip(x.shape, token_shape, strict=False))
    if x.ndim < len(token_shape) or not all(fits):
        raise ValueError(
            f"{name} must start with the token axes {token_shape}, with 1 for any of them, got "
            f"shape {x.shape}. Keep every token axis, as in x[:, None]; if all tokens get the same "
            "array, pass it in shared. A list is a pytree here, so make it an array first."
        )


def _field_or(field: str, argument: Any, logits: Sequence[Checked]) -> Any:
    """The op's `argument` if given, or else that `field` of its `LazyLogits`, which must agree."""
    found = {g.name: v for g in logits if (v := getattr(g.lazy, field, None)) is not None}
    if argument is not None or not found:
        return argument
    first, *rest = found.values()
    if any(as_axes(value) != as_axes(first) for value in rest):
        raise ValueError(f"The logits differ in {field}: {_listed(found)}. Pass {field} to the op.")
    return first


def _own_widths(
    rule: Rule, logits: Sequence[Checked], placement: Placement, num_classes: int | None
) -> tuple[int, list[int]]:
    """For an op on whole rows, the first source's width, and each one's own real classes."""
    if axes := placement.manual_axes(CLASSES):
        raise ValueError(
            f"class_axis_name names manual mesh axis {describe(axes)}, but the function needs "
            "whole rows of logits. Leave that axis out of your shard_map's axis_names, so that the "
            "compiler can split the classes."
        )
    operands = widths.class_operands(rule)
    sizes = [
        _common_width(
            Rule({name: rule.inputs[name]}, ()), [each], placement, None if i else num_classes
        )
        for i, (each, (name, _, _)) in enumerate(zip(logits, operands, strict=True))
    ]
    return sizes[0][0], [count for _, count in sizes]


def _common_width(
    rule: Rule, logits: Sequence[Checked], placement: Placement, num_classes: int | None
) -> tuple[int, int]:
    """Returns the width that every source is cut to, and the real classes."""
    operands = widths.class_operands(rule)[: len(logits)]  # Soft labels come later.
    columns = {name: width for name, _, width in operands}
    if placement.manual_axes(CLASSES) and len(set(columns.values())) > 1:
        raise ValueError(
            f"Inside shard_map the shards must be equally wide, got {_listed(columns)} columns. "
            "Pad both heads to one width, and pass num_classes."
        )
    # An array as wide as a LazyLogits is taken to be padded as that is.
    stated = {
        width: each.lazy.num_classes
        for each, width in zip(logits, columns.values(), strict=True)
        if each.lazy
    }
    real = {}
    for each, (name, scores, width) in zip(logits, operands, strict=True):
        own = each.lazy.num_classes if each.lazy else stated.get(width)
        if num_classes is not None and not each.lazy:
            own = None
        real[each.name] = widths.count_classes(name, scores, width, placement, own)
        if num_classes is not None:
            wanted = widths.count_classes(name, scores, width, placement, num_classes)
            if widths.exceeds(wanted, real[each.name]):
                raise ValueError(
                    f"num_classes is {wanted}, but {each.name} has only {own} real classes. "
                    "Leave num_classes out, or pass a smaller one."
                )
            real[each.name] = wanted
    if len(set(real.values())) > 1:
        raise ValueError(
            f"The heads must have the same real classes, got {_listed(real)}. If the rest are "
            f"padding, pass num_classes={min(real.values())}."
        )
    classes = real[logits[0].name]
    if len(set(columns.values())) > 1:
        narrowest = min(columns.values())
        return narrowest + -narrowest % placement.shards(CLASSES), classes
    name, _, width = operands[0]
    widths.check_divisible(name, width, classes, placement)
    return width, classes


def _check_tokens(token_shape: tuple[int, ...], placement: Placement) -> None:
    if any(map(jax.export.is_symbolic_dim, token_shape)):
        return
    dims = token_dims(len(token_shape))
    count = math.prod(-(-n // placement.shards(d)) for n, d in zip(token_shape, dims, strict=True))
    if count > MAX_COUNT:
        raise ValueError(
            f"A device would hold {count} tokens, but they are counted in int32, so at most "
            f"{MAX_COUNT} are possible. Split them over more devices or more calls."
        )


def _listed(values: Mapping[str, object]) -> str:
    return " and ".join(f"{value!r} for {name}" for name, value in values.items())
