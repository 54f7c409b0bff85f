"""Checks an op's logits against each other and against the mesh, and settles its `Call`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec as P

from jaxce._core.checks import (
    MAX_COUNT,
    AnyArray,
    ArrayLike,
    accumulator_dtype,
    as_choice,
    as_floating,
    as_int,
    is_floating,
    is_integer,
    warn,
)
from jaxce._logits.call import Call
from jaxce._logits.projection import Projection
from jaxce._ops import options
from jaxce._ops.lazy import LazyLogits, check_lazy, check_shards
from jaxce._sharding import loss_rules
from jaxce._sharding.loss_rules import CLASSES, token_dims
from jaxce._sharding.merge import Rule, as_axes
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName, Placement, place


class Given(NamedTuple):
    """One of an op's logits arguments, checked on its own.

    Attributes:
      name: The argument's name.
      head: The array of logits, or the operands that form them.
      shape: The shape of the logits.
      lazy: The argument, if it is a `LazyLogits`.
    """

    name: str
    head: AnyArray | Projection
    shape: tuple[int, ...]
    lazy: LazyLogits | None = None

    @property
    def prefix(self) -> str:
        """What starts the names of its fields in an error."""
        return _prefix(self.name)

    def rule_inputs(self) -> dict[str, tuple[Any, P]]:
        if isinstance(self.head, Projection):
            return loss_rules.projection_inputs(self.head.hidden, self.head.kernel, self.prefix)
        return {self.name: (self.head, P(*token_dims(len(self.shape) - 1), CLASSES))}


def check_logits(name: str, logits: ArrayLike | LazyLogits) -> Given:
    if isinstance(logits, LazyLogits):
        head = check_lazy(logits, _prefix(name))
        return Given(name, head, (*head.hidden.shape[:-1], head.kernel.shape[1]), logits)
    array = as_floating(name, logits)
    loss_rules.class_position(name, array, -1)
    return Given(name, array, array.shape)


def rule_of(*logits: Given, labels: AnyArray | None = None, ids: AnyArray | None = None) -> Rule:
    """The rule of an op on logits with the classes last. It checks the operands' shapes."""
    first, token_shape = logits[0], logits[0].shape[:-1]
    inputs: dict[str, tuple[Any, P]] = {}
    for given in logits:
        if given.shape[:-1] != token_shape:
            raise ValueError(
                f"{given.name} must have the token axes of {first.name}, {token_shape}, got shape "
                f"{given.shape}. Logits are never broadcast: pass a row for each token."
            )
        inputs |= given.rule_inputs()
    if labels is not None:
        inputs["labels"] = labels, loss_rules.class_id_dims(first.name, first.shape, labels)
    if ids is not None:
        if not is_integer(ids):
            raise TypeError(f"ids must be integers, got dtype {ids.dtype}. Use .astype(int).")
        if ids.ndim == 0 or ids.shape[:-1] != token_shape:
            raise ValueError(
                f"ids must have the token axes {token_shape} and then an axis of ids, got shape "
                f"{ids.shape}. For one id a token, pass ids[..., None]."
            )
        inputs["ids"] = ids, P(*token_dims(len(token_shape)), None)
    return Rule(inputs, (), first=(CLASSES,) if any(given.lazy for given in logits) else ())


def place_call(
    rule: Rule,
    *logits: Given,
    axis: int = -1,
    num_classes: int | None,
    reduction: str = "none",
    extras: frozenset[str] = frozenset(),
    chunk_size: int | None = None,
    ignore_index: int | None = None,
    class_axis_name: AxisName,
    batch_axis_name: BatchAxisName,
    mesh: AnyMesh | None,
    others: Mapping[str, object],
) -> Call:
    """Settles where a call runs, and its sizes. `others` holds its remaining array arguments."""
    reduction = as_choice("reduction", reduction, ("none", "sum", "mean"))
    shape = logits[0].shape
    axis %= len(shape)
    token_shape = shape[:axis] + shape[axis + 1 :]
    tokens = token_dims(len(token_shape))
    labels = rule.inputs["labels"][0] if "labels" in rule.inputs else None
    sums_tokens = reduction != "none" or "total_weight" in extras
    names = (
        _field_or("class_axis_name", class_axis_name, logits),
        _field_or("batch_axis_name", batch_axis_name, logits),
    )
    placement = place(
        rule,
        options.axis_names(*names, tokens),
        mesh,
        communicates=(CLASSES, *tokens) if sums_tokens else (CLASSES,),
        pads=tokens,
        others=(others, [given.head for given in logits]),
    )
    width, num_classes = _check_widths(rule, logits, placement, num_classes)
    _check_tokens(token_shape, placement)
    dtypes = []
    for given in logits:
        if isinstance(head := given.head, Projection):
            check_shards(head, placement, given.prefix)
            dtypes += [head.hidden.dtype, head.kernel.dtype]
        else:
            dtypes.append(head.dtype)
    return Call(
        placement,
        token_shape,
        token_shape if labels is None or is_floating(labels) else labels.shape,
        axis,
        width,
        num_classes,
        accumulator_dtype(*dtypes),
        reduction,
        extras,
        None if chunk_size is None else as_int("chunk_size", chunk_size, minimum=1),
        may_ignore=any(others.get(name) is not None for name in ("mask", "weights"))
        or (ignore_index is not None and bool(rule.inputs.keys() & {"labels", "ids"})),
    )


def warn_if_left_to_compiler(
    call: Call, class_axis_name: AxisName, batch_axis_name: BatchAxisName, *logits: Given
) -> None:
    """Warns if lazy logits will be formed on a mesh about which the caller has said nothing."""
    lazy = [given.lazy for given in logits if given.lazy]
    names = [class_axis_name, batch_axis_name]
    names += [name for x in lazy for name in (x.class_axis_name, x.batch_axis_name)]
    if lazy and all(name is None for name in names) and (axes := call.placement.left_to_compiler):
        warn(
            f"jaxce cannot see how the Auto mesh axes {axes} split the hidden states and the "
            "kernel, and may be slow. Pass class_axis_name and batch_axis_name, or "
            "batch_axis_name=() to leave it to the compiler."
        )


def _prefix(name: str) -> str:
    return "" if name == "logits" else f"{name}."


def _field_or(field: str, argument: Any, logits: tuple[Given, ...]) -> Any:
    """The op's `argument` if given, or else that `field` of its `LazyLogits`, which must agree."""
    found = {g.name: v for g in logits if (v := getattr(g.lazy, field, None)) is not None}
    if argument is not None or not found:
        return argument
    first, *rest = found.values()
    if any(as_axes(value) != as_axes(first) for value in rest):
        raise ValueError(f"The logits differ in {field}: {_listed(found)}. Pass {field} to the op.")
    return first


def _check_widths(
    rule: Rule, logits: tuple[Given, ...], placement: Placement, num_classes: int | None
) -> tuple[int, int]:
    """Returns the width that every head is cut to, and the real classes."""
    operands = options.class_operands(rule)[: len(logits)]  # Soft labels come later.
    widths = {name: width for name, _, width in operands}
    if placement.manual_axes(CLASSES) and len(set(widths.values())) > 1:
        raise ValueError(
            f"Inside shard_map the shards must be equally wide, got {_listed(widths)} columns. "
            "Pad both heads to one width, and pass num_classes."
        )
    # An array as wide as a LazyLogits is taken to be padded as that is.
    stated = {
        width: given.lazy.num_classes
        for given, width in zip(logits, widths.values(), strict=True)
        if given.lazy
    }
    real = {}
    for given, (name, scores, width) in zip(logits, operands, strict=True):
        own = given.lazy.num_classes if given.lazy else stated.get(width)
        if num_classes is not None and not given.lazy:
            own = None
        real[given.name] = options.count_classes(name, scores, width, placement, own)
        if num_classes is not None:
            wanted = options.count_classes(name, scores, width, placement, num_classes)
            if options.exceeds(wanted, real[given.name]):
                raise ValueError(
                    f"num_classes is {wanted}, but {given.name} has only {own} real classes. "
                    "Leave num_classes out, or pass a smaller one."
                )
            real[given.name] = wanted
    if len(set(real.values())) > 1:
        raise ValueError(
            f"The heads must have the same real classes, got {_listed(real)}. If the rest are "
            f"padding, pass num_classes={min(real.values())}."
        )
    classes = real[logits[0].name]
    if len(set(widths.values())) > 1:
        narrowest = min(widths.values())
        return narrowest + -narrowest % placement.shards(CLASSES), classes
    name, _, width = operands[0]
    options.check_divisible(name, width, classes, placement)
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
