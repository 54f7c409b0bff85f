"""Checks of how many classes the operands have, and of how those are split."""

from typing import Any

import jax

from jaxce._core.checks import MAX_COUNT, AnyArray, as_int
from jaxce._logits.arguments import is_local
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.merge import Rule
from jaxce._sharding.placement import AxisName, BatchAxisName, Placement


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
    return not any(map(jax.export.is_symbolic_dim, (size, limit))) and size > limit


def class_lengths(
    per_class: AnyArray, placement: Placement, width: int, num_classes: int
) -> set[int]:
    """The lengths that the class axis of a prior or of class weights may have."""
    if is_local(per_class, placement):
        placement.check_sharded(CLASSES, "a prior or class_weights that is split", per_class)
        return {width}
    return {placement.global_length(CLASSES, width), num_classes}
