"""Checks an op's logits against each other and against the mesh, and settles its `Call`."""

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxce._core.arrays import MAX_COUNT, AnyArray, accumulator_dtype, dot_code, is_symbolic
from jaxce._core.checks import as_int, warn
from jaxce._logits.sources import LogitArray, Projection, Source
from jaxce._mesh import loss_rules
from jaxce._mesh.collectives import varying
from jaxce._mesh.loss_rules import CLASSES, FEATURES, field_prefix, token_dims
from jaxce._mesh.placement import AnyMesh, AxisName, BatchAxisName, Placement, named_axes, place
from jaxce._mesh.rules import Axes, Rule, as_axes, describe

if TYPE_CHECKING:
    from jaxce._logits.lazy import LazyLogits


class Kind(enum.Enum):
    """Which axes an option has. `TOKEN`, `CLASS` and `NUMBER` get the dtype of the statistics."""

    LABEL = "a class id for each token, [...]"
    IDS = "several class ids for each token, [..., K]"
    FLAG = "a boolean or a count for each token, [...]"
    TOKEN = "a number for each token, [...]"
    ROW = "any array for each token, [..., *rest]"
    LOGIT = "an entry for each logit, [..., V]"
    CLASS = "a number for each class, [V]"
    NUMBER = "a single number"
    SHARED = "any array, the same for all tokens"
    CONSTANT = "an array that the caller's function closes over"

    @property
    def by_token(self) -> bool:
        return self not in (Kind.CLASS, Kind.NUMBER, Kind.SHARED, Kind.CONSTANT)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Call:
    """One call's shapes and options: all that is known while tracing.

    Attributes:
      placement: Where the call runs.
      token_shape: The token axes, as the caller holds them.
      loss_shape: The shape of the unreduced loss, which may have a 1 for the class axis.
      axis: The position of the class axis in the caller's logits.
      width: The length of the class axis, as the caller holds it, with any padding.
      num_classes: How many columns are real, over all devices.
      dtype: The dtype of statistics and of the results.
      reduction: `"none"`, `"sum"` or `"mean"`.
      extras: The fields of `Extras` that the caller asked for.
      chunk_size: The caller's limit on the tokens of a chunk, if any.
      reference: Whether the caller asked for the reference implementation.
      kinds: The kind of each option that has an effect.
      may_ignore: Whether an option could make tokens ignored, so that skipping them may pay.
      dot_code: See `arrays.dot_code`.
    """

    placement: Placement
    token_shape: tuple[int, ...]
    loss_shape: tuple[int, ...]
    axis: int
    width: int
    num_classes: int
    dtype: np.dtype
    reduction: str = "none"
    extras: frozenset[str] = frozenset()
    chunk_size: int | None = None
    reference: bool = False
    kinds: tuple[tuple[str, Kind], ...] = ()
    may_ignore: bool = False
    dot_code: object = dataclasses.field(default_factory=dot_code)

    def dims(self, kind: Kind = Kind.TOKEN) -> P:
        """The dimensions of an array of this kind."""
        classes = [CLASSES] if kind in (Kind.LOGIT, Kind.CLASS) else []
        return P(*token_dims(len(self.token_shape) if kind.by_token else 0), *classes)

    def kind(self, name: str) -> Kind:
        """The kind of an option. One that the op has added is a flag."""
        return dict(self.kinds).get(name, Kind.FLAG)

    def axes(self, dim: str) -> Axes:
        """The axes that the formula's collectives over `dim` cover. The reference has none."""
        return () if self.reference else self.placement.axes(dim)


class Checked(NamedTuple):
    """One of an op's logits, checked on its own: its name, its source, and any `LazyLogits`."""

    name: str
    source: Source
    lazy: "LazyLogits | None" = None


def place_call(
    logits: Sequence[Checked],
    arrays: Mapping[str, tuple[Kind, Any]],
    where: tuple[AxisName, BatchAxisName, AnyMesh | None],
    *,
    axis: int = -1,
    num_classes: int | None = None,
    whole_rows: bool = False,
    communicates: Sequence[str] = (),
) -> tuple[Call, tuple[Source, ...]]:
    """Settles where a call runs, from its class axis, batch axis and mesh, and its sizes.

    Args:
      logits: The op's logits.
      arrays: Its other arguments by name.
      where: Its `class_axis_name`, `batch_axis_name` and `mesh`.
      axis: The position of the class axis.
      num_classes: The op's argument.
      whole_rows: Whether the op needs each of the logits whole, with only its own real classes.
      communicates: "classes" and "tokens", if the op makes a collective over them.
    """
    shape = logits[0].source.shape
    axis %= len(shape)
    token_shape, tokens = shape[:axis] + shape[axis + 1 :], token_dims(len(shape) - 1)
    heads = {
        name: x.logits if isinstance(x, LogitArray) else (x.hidden, x.kernel)
        for name, x, _ in logits
    }
    with_a_say = (Kind.LABEL, Kind.LOGIT, Kind.IDS, Kind.ROW)
    others = {name: (kind.name, x) for name, (kind, x) in arrays.items() if kind in with_a_say}
    rule = loss_rules.on_logits(heads, others, axis)
    classes = _field_or("class_axis_name", where[0], logits)
    placement = place(
        rule,
        axis_names(classes, _field_or("batch_axis_name", where[1], logits), tokens),
        where[2],
        communicates=(*communicates, *(tokens if "tokens" in communicates else ())),
        pads=tokens,
        others=([x for _, x in arrays.values()], [each.source for each in logits]),
    )
    if whole_rows:
        width, counts = _own_widths(rule, logits, placement, num_classes)
    else:
        width, count = _common_width(rule, logits, placement, num_classes)
        counts = [count] * len(logits)
    _check_tokens(token_shape, placement)
    sources = tuple(_placed(x, placement, n) for x, n in zip(logits, counts, strict=True))
    label_shapes = (x.shape for kind, x in arrays.values() if kind is Kind.LABEL)
    dtype = accumulator_dtype(*(x.dtype for x in jax.tree.leaves(heads)))
    loss_shape = next(label_shapes, token_shape)
    return Call(placement, token_shape, loss_shape, axis, width, counts[0], dtype), sources


def warn_if_left_to_compiler(
    call: Call, logits: Sequence[Checked], class_axis_name: AxisName, batch_axis_name: BatchAxisName
) -> None:
    """Warns if the caller has named none of the Auto axes that split a `LazyLogits`."""
    axes, lazy = call.placement.left_to_compiler, [each.lazy for each in logits if each.lazy]
    names = [class_axis_name, batch_axis_name]
    names += [name for x in lazy for name in (x.class_axis_name, x.batch_axis_name)]
    if axes and lazy and all(name is None for name in names):
        warn(
            f"jaxce cannot see how the Auto mesh axes {axes} split the hidden states and the "
            "kernel, and may be slow. Pass class_axis_name and batch_axis_name, or "
            "batch_axis_name=() to leave it to the compiler."
        )


def warn_if_classes_may_be_gathered(call: Call, logits: Checked, class_axis_name: AxisName) -> None:
    """Warns if an unnamed Auto axis may split an array that the compiler would have to gather."""
    axes = call.placement.left_to_compiler
    if axes and class_axis_name is None and not (call.reference or logits.lazy):
        warn(
            f"This op cannot see whether the Auto mesh axes {axes} split the classes, and gathers "
            "them if they do. Pass class_axis_name, or class_axis_name=() if they are whole."
        )


def _placed(logits: Checked, placement: Placement, num_classes: int) -> Source:
    """Checks a source against the mesh. Its `row_axes` become those that do split the rows."""
    source, prefix, mesh = logits.source, field_prefix(logits.name), placement.mesh
    if isinstance(source, LogitArray):
        return dataclasses.replace(source, num_classes=num_classes)
    assert isinstance(source, Projection)
    shared = {f"{prefix}hidden": source.hidden, f"{prefix}low_rank[0]": source.down}
    placement.check_replicated(CLASSES, **shared)
    named_axes({f"{prefix}hidden_axis_name": (source.row_axes, [FEATURES])}, mesh)
    is_shard = source.kernel.shape[0] != source.hidden.shape[-1]
    manual = tuple(axis for axis in source.row_axes if is_shard and axis in mesh.manual_axes)
    if clash := set(manual) & set(placement.manual_axes(CLASSES)):
        raise ValueError(
            f"class_axis_name and {prefix}hidden_axis_name both name mesh axis "
            f"{clash.pop()!r}, which can split only one dimension. Name it once."
        )
    rows = Placement(mesh, manual=((FEATURES, manual),))
    rows.check_sharded(FEATURES, f"{prefix}kernel", source.kernel)
    free = set(mesh.auto_axes) - set(placement.split_axes(CLASSES))
    auto = (axis for axis in source.row_axes if axis in free)
    explicit = as_axes(jax.typeof(source.kernel).sharding.spec[0])
    row_axes = placement.nontrivial((*manual, *auto, *explicit))
    return dataclasses.replace(source, row_axes=row_axes, num_classes=num_classes)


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
    operands = class_operands(rule)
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
    operands = class_operands(rule)[: len(logits)]  # Soft labels come later.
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
        real[each.name] = count_classes(name, scores, width, placement, own)
        if num_classes is not None:
            wanted = count_classes(name, scores, width, placement, num_classes)
            if exceeds(wanted, real[each.name]):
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
    check_divisible(name, width, classes, placement)
    return width, classes


def _check_tokens(token_shape: tuple[int, ...], placement: Placement) -> None:
    if is_symbolic(*token_shape):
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


def axis_names(classes: AxisName, batch: BatchAxisName, tokens: tuple[str, ...]) -> dict[str, Any]:
    """The `names` argument of `place`."""
    return {"class_axis_name": (classes, [CLASSES]), "batch_axis_name": (batch, tokens)}


def class_operands(rule: Rule) -> list[tuple[str, AnyArray, int]]:
    """Each operand that has a class axis, with its name and that axis's length."""
    return [
        (name, x, x.shape[tuple(dims).index(CLASSES)])
        for name, (x, dims) in rule.inputs.items()
        if CLASSES in dims
    ]


def check_classes(rule: Rule, placement: Placement, num_classes: int | None) -> tuple[int, int]:
    """Returns the length of the class axis as the caller holds it, and the real classes in all."""
    name, scores, width = class_operands(rule)[0]
    real = count_classes(name, scores, width, placement, num_classes)
    check_divisible(name, width, real, placement)
    return width, real


def check_divisible(name: str, width: int, num_classes: int, placement: Placement) -> None:
    fix = f"Pad it to {{padded}} columns and pass num_classes={num_classes}."
    placement.check_divides(name, CLASSES, width, fix)


def count_classes(
    name: str, scores: AnyArray, width: int, placement: Placement, num_classes: int | None
) -> int:
    """The real classes over all devices, of an operand with `width` columns."""
    if width == 0:
        raise ValueError(f"{name} must have at least one class, got shape {scores.shape}.")
    total = placement.global_length(CLASSES, width)
    real = total if num_classes is None else as_int("num_classes", num_classes, minimum=1)
    if exceeds(total, MAX_COUNT):
        raise ValueError(
            f"{name} has {total} classes, but class ids are int32, so at most {MAX_COUNT} are "
            "possible. Factor the classes into groups, with a softmax for each level."
        )
    if exceeds(real, total):
        raise ValueError(
            f"num_classes is {real}, but {name} has only {total} classes. If it is one shard of "
            "them inside shard_map, pass class_axis_name."
        )
    placement.check_sharded(CLASSES, name, scores)
    return real


def exceeds(size: int, limit: int) -> bool:
    """Whether `size > limit`, as far as that is known under `jax.export`."""
    return not is_symbolic(size, limit) and size > limit


def class_lengths(
    per_class: AnyArray, placement: Placement, width: int, num_classes: int
) -> set[int]:
    """The lengths that the class axis of a prior or of class weights may have."""
    if is_local(per_class, placement):
        placement.check_sharded(CLASSES, "a prior or class_weights that is split", per_class)
        return {width}
    return {placement.global_length(CLASSES, width), num_classes}


def is_local(per_class: AnyArray, placement: Placement) -> bool:
    """Whether an array with a class axis is already one shard of it."""
    return bool(varying(per_class) & set(placement.manual_axes(CLASSES)))
