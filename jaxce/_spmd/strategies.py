"""Which splits of the loss on dense labels are legal, and what follows from each."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import jax
from jax.sharding import Mesh, PartitionSpec

from jaxce._core.arrays import MAX_COUNT
from jaxce._core.checks import as_int
from jaxce._mesh import loss_rules
from jaxce._mesh.rules import Dims, to_spec
from jaxce._spmd.meshes import as_count, divisors, explicit_mesh

Ints: TypeAlias = tuple[int, ...]

_FLOAT32_BYTES = 4
_EXCHANGED = 4  # For each token: its peak, and the sums of exp(x), of t * x and of its target t.


@dataclasses.dataclass(frozen=True)
class Cost:
    """Bytes on each device, in float32.

    Attributes:
      forward_computation: The size of the slices of the logits and the labels.
      forward_communication: The results of the collectives over the classes, if those are split.
      backward_computation: 0: the gradient is counted with the forward pass.
      backward_communication: 0: the gradient to the logits needs no collective.
    """

    forward_computation: int
    forward_communication: int
    backward_computation: int = 0
    backward_communication: int = 0


@dataclasses.dataclass(frozen=True)
class Strategy:
    """A legal split of the loss.

    `tensor_maps`, `slice_shapes` and `specs` each have four entries: for the logits, the labels,
    the loss and the logits' gradient.

    Attributes:
      splits: The number of slices along each axis of the logits.
      device_matrix: `splits`, after the number of repeats if spare devices repeat the work.
      tensor_maps: For each axis of each tensor, the axis of `device_matrix` that splits it,
        counted from the right.
      slice_shapes: The shape of each tensor on one device.
      loss_divisor: How many devices compute each slice. A framework that adds up all devices'
        results must divide by it; JAX need not.
      cost: Bytes on each device.
      specs: The `PartitionSpec` of each tensor on `mesh()`.
    """

    splits: Ints
    device_matrix: Ints
    tensor_maps: tuple[Ints, ...]
    slice_shapes: tuple[Ints, ...]
    loss_divisor: int
    cost: Cost
    specs: tuple[PartitionSpec, ...]

    def mesh(self) -> Mesh:
        """The device matrix, with Explicit axes `"repeat"` (if any), `"axis0"`, `"axis1"`, ...

        Raises:
          ValueError: If JAX has too few devices.
        """
        names = ("repeat", *map(_mesh_axis, range(len(self.splits))))
        return explicit_mesh(self.device_matrix, names[-len(self.device_matrix) :])


def loss_strategy(
    shape: Sequence[int],
    splits: Sequence[int] | None,
    num_devices: int,
    *,
    axis: int = -1,
    label_splits: Sequence[int] | None = None,
    split_classes: bool = False,
) -> Strategy:
    """Checks a split of `softmax_cross_entropy` on soft labels, and infers what follows from it.

    Args:
      shape: The shape of the logits, and of the labels.
      splits: The number of slices along each axis. None splits the first over all devices.
      num_devices: How many devices there are. Spare ones repeat the work.
      axis: The class axis.
      label_splits: The labels' splits, which must be the same. None means that they are.
      split_classes: Whether the class axis may be split.

    Raises:
      ValueError: If the split is not legal. The message says why, and what would be.

    Examples:
      >>> strategy = jaxce.spmd.loss_strategy((64, 32), (4, 1), 8)
      >>> strategy.device_matrix, strategy.loss_divisor
      ((2, 4, 1), 2)
      >>> strategy.slice_shapes
      ((16, 32), (16, 32), (16,), (16, 32))
    """
    shape, num_devices, axis = _checked_problem(shape, num_devices, axis)
    if splits is None:
        splits = (num_devices, *[1] * (len(shape) - 1))
    splits = _checked_splits("splits", splits, shape, num_devices)
    if label_splits is not None:
        label_splits = _checked_splits("label_splits", label_splits, shape, num_devices)
    if num_devices % math.prod(splits):
        raise ValueError(
            f"splits {splits} make {math.prod(splits)} slices, which does not divide "
            f"num_devices={num_devices}. Their product must be one of {divisors(num_devices)}."
        )
    if label_splits not in (None, splits):
        raise ValueError(
            f"label_splits must equal splits, {splits}, got {label_splits}. "
            "Split the labels as the logits."
        )
    if splits[axis] > 1 and not split_classes:
        raise ValueError(
            f"splits[{axis}] is {splits[axis]}, but the class axis must stay whole. "
            "Use 1 there, or pass split_classes=True."
        )
    as_count("The number of tokens on a device", _tokens(shape, axis) // _tokens(splits, axis))
    return _infer(shape, splits, num_devices, axis)


def loss_strategies(
    shape: Sequence[int],
    num_devices: int,
    *,
    axis: int = -1,
    split_classes: bool = False,
    use_all_devices: bool = True,
) -> list[Strategy]:
    """Lists the legal strategies, in lexicographic order of their `splits`.

    Args:
      shape: The shape of the logits, and of the labels.
      num_devices: How many devices there are.
      axis: The class axis.
      split_classes: Whether the class axis may be split.
      use_all_devices: Whether to keep only the strategies with a slice for every device, and the
        one that splits nothing.

    Examples:
      >>> [s.splits for s in jaxce.spmd.loss_strategies((4, 8, 32), 8)]
      [(1, 1, 1), (1, 8, 1), (2, 4, 1), (4, 2, 1)]
    """
    shape, num_devices, axis = _checked_problem(shape, num_devices, axis)
    splittable = [1 if i == axis and not split_classes else n for i, n in enumerate(shape)]
    return [
        _infer(shape, splits, num_devices, axis)
        for splits in _all_splits(splittable, num_devices)
        if not use_all_devices or math.prod(splits) in (1, num_devices)
        if _tokens(shape, axis) // _tokens(splits, axis) <= MAX_COUNT
    ]


def _tokens(counts: Ints, axis: int) -> int:
    """The product of `counts` over every axis but the classes'."""
    return math.prod(counts) // counts[axis]


def _all_splits(lengths: Sequence[int], devices: int) -> Iterator[Ints]:
    """Every tuple of divisors of `lengths` whose product divides `devices`."""
    if not lengths:
        yield ()
        return
    for count in divisors(math.gcd(lengths[0], devices)):
        for rest in _all_splits(lengths[1:], devices // count):
            yield (count, *rest)


def _infer(shape: Ints, splits: Ints, num_devices: int, axis: int) -> Strategy:
    dense = jax.ShapeDtypeStruct(shape, "float32")
    rule = loss_rules.cross_entropy(dense, dense, axis)
    tensors: list[Dims] = [*(dims for _, dims in rule.inputs.values()), *rule.outputs]
    position = {dim: i for i, dim in enumerate(tensors[0])}
    axes = [[position[dim] for dim in dims] for dims in tensors]
    mesh_axes = {dim: (_mesh_axis(i),) for dim, i in position.items() if splits[i] > 1}
    slices = tuple(tuple(shape[i] // splits[i] for i in each) for each in axes)
    logits, labels, loss, _ = (_FLOAT32_BYTES * math.prod(each) for each in slices)
    repeats = num_devices // math.prod(splits)
    return Strategy(
        splits=splits,
        device_matrix=(repeats, *splits) if repeats > 1 else splits,
        tensor_maps=tuple(tuple(len(shape) - 1 - i for i in each) for each in axes),
        slice_shapes=slices,
        loss_divisor=repeats,
        cost=Cost(logits + labels, _EXCHANGED * loss if splits[axis] > 1 else 0),
        specs=tuple(to_spec(dims, mesh_axes) for dims in tensors),
    )


def _mesh_axis(position: int) -> str:
    return f"axis{position}"


def _checked_problem(shape: Sequence[int], num_devices: int, axis: int) -> tuple[Ints, int, int]:
    shape, num_devices = _as_counts("shape", shape), as_count("num_devices", num_devices)
    axis = loss_rules.class_position("logits", jax.ShapeDtypeStruct(shape, "float32"), axis)
    as_count(f"shape[{axis}]", shape[axis])
    as_count("The number of tokens in shape", _tokens(shape, axis), MAX_COUNT * num_devices)
    return shape, num_devices, axis


def _checked_splits(name: str, values: Sequence[int], shape: Ints, num_devices: int) -> Ints:
    splits = _as_counts(name, values)
    if len(splits) != len(shape):
        raise ValueError(
            f"{name} must have {len(shape)} entries, one for each axis of shape {shape}, "
            f"got {splits}. Use 1 for an axis that stays whole."
        )
    for i, (length, count) in enumerate(zip(shape, splits, strict=True)):
        if length % count:
            raise ValueError(
                f"{name}[{i}] is {count}, which does not divide axis {i} of shape {shape}. On "
                f"{num_devices} devices, use one of {divisors(math.gcd(length, num_devices))}."
            )
    return splits


def _as_counts(name: str, values: Iterable[int]) -> Ints:
    try:
        values = tuple(values)
    except TypeError:
        raise TypeError(
            f"{name} must be a sequence with an integer for each axis, got {values!r}."
        ) from None
    return tuple(as_int(f"{name}[{i}]", value, minimum=1) for i, value in enumerate(values))
