"""What a sweep is: a function of a chunk of items, and where its operands and results lie.

An item is a token or an edge. The first operand of a sweep says which items are real. It holds a
flag for each token, or each edge's receiver, which is out of range on padding.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxce._mesh.placement import Placement
from jaxce._mesh.rules import Axes, Dims

OWN, IN_ORDER, SHARED = "own", "in order", "shared"
STATIC = {"static": True}

SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)
"""Those of JAX that a sweep's function may read. It is traced after the caller's `with` ends."""

Rows: TypeAlias = list[jax.Array]


class Move(NamedTuple):
    """A linear exchange between devices, which an array undergoes on its way into the loop."""

    there: Callable[[jax.Array], jax.Array]
    back: Callable[[jax.Array], jax.Array]  # Its transpose.


@dataclasses.dataclass(frozen=True)
class Place:
    """Where an operand is read, or a result is added. Each of those is the other's transpose.

    Attributes:
      at: An item's `OWN` row, the whole `SHARED` array, or the position of an operand that holds a
        node's id for each item, and so names a row. Rows that one sweep saves for another may lie
        `IN_ORDER`: on one axis, in the order in which the loop takes the items. A single chunk
        gets all of those, even if it takes only the first items.
      dims: The array's dimensions, which the placement splits.
      copies: Split dimensions that the array lacks. Each of their devices reads a copy of an
        operand, and adds its share to a result. That always holds for the dimensions of the items.
      dtype: Set only for an operand of a matrix product: the dtype in which it is multiplied, and
        so travels between devices.
      move: How it travels, if it is not simply split.
      stand_in: Whether an item that is not real reads the row of one that is, and not zeros.
      as_typed: Whether the operand keeps the type that it has inside the caller's `shard_map`.
      saved: Whether this result has no derivative, and comes back to the function as `Chunk.saved`
        in the passes that find the others' derivatives.
      narrow_chunks: Over at most this many chunks, a `SHARED` result is added up in its own dtype.
        If it is not 0, a gradient to `OWN` rows may be rounded to that before it is scaled.
    """

    at: str | int
    dims: Dims = dataclasses.field(default_factory=P)
    copies: tuple[str, ...] = ()
    dtype: np.dtype | None = None
    move: Move | None = None
    stand_in: bool = False
    as_typed: bool = False
    saved: bool = False
    narrow_chunks: int = 0


class Wanted(NamedTuple):
    """The positions of the results that a derivative is taken of, and of the operands it is to."""

    results: tuple[int, ...]
    operands: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chunk:
    """What the function of a sweep is told, beside the rows.

    Attributes:
      real: Which of the chunk's items are real. The function must leave the others out of a
        `SHARED` result. Their rows of any other result are dropped.
      saved: The rows of the results that were saved, if this pass is for a derivative.
      platform: "cpu", "gpu" or "tpu", whichever is being compiled for, or "any" in a reference.
      count: How many chunks there are.
      tuned: Whether this pass takes only the function's value, or one `jax.vjp` of it. It may then
        use a `custom_vjp`, and any trick that has no derivative.
      wanted: The derivative that this pass takes, if any.
    """

    real: jax.Array
    saved: tuple[jax.Array, ...]
    platform: str = dataclasses.field(metadata=STATIC)
    count: int = dataclasses.field(metadata=STATIC)
    tuned: bool = dataclasses.field(metadata=STATIC)
    wanted: Wanted | None = dataclasses.field(default=None, metadata=STATIC)


class Foreign(NamedTuple):
    """How to run a function of the caller's, which was traced outside any `shard_map` of ours.

    Attributes:
      shards: The dimensions of which it sees one shard. `vmap` maps it over those shards.
      on_auto_axes: Whether it was traced with the mesh's Explicit axes turned Auto.
      needs_real_rows: Whether it may never run on zeros, as a `while_loop` may never end on them.
      effects: Its side effects, such as prints.
      has_custom_vjp: Whether it calls a `custom_vjp`.
      group: A dimension, and how many neighbours along it the function sees at once. An array that
        has that dimension, or copies along it, gets an axis for them. They share any other array.
    """

    shards: tuple[str, ...]
    on_auto_axes: bool
    needs_real_rows: bool
    effects: frozenset
    has_custom_vjp: bool
    group: tuple[str, int] = ("", 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """The parameter of the primitive. Nothing in it may hold a traced value.

    Attributes:
      function: Maps a `Chunk`, and its rows of each operand, to its part of each result.
      origins: Where each operand is read.
      targets: Where each result is added.
      types: The type of each result.
      placement: The mesh axes of their dimensions.
      chunk_size: Gives the items in a chunk, for a platform, a device's items and the examples of
        a `vmap`. If it is None, the items are one chunk and keep their axes.
      nodes: For each operand of ids, which come first, the number of nodes on a device.
      skips: Whether to sort the real items first, and to stop after the last of them.
      separate: Whether each result has a loop of its own, which pays for a cheap function.
      bundles: The positions of the operands that hold the edges in bundles, for each operand of
        ids, and the most edges in a chunk if the caller has limited that.
      extreme: Keeps the least or greatest result at each node in place of the sum. See `extremes`.
      foreign: What to know about a function of the caller's.
      linear: Whether the function is linear in its floating operands, so that none is saved.
      for_gradient: Given this sweep and the operands to differentiate, a better one to take.
      at_once: Whether the forward pass forms the first result's gradient. That result must be a
        sum, or one number an item whose gradient is only to that item's own rows.
      whole_pullback: The results whose gradient takes all the items as one chunk.
      whole: Whether this is such a gradient.
      tangent_of: The sweep of which this one is the JVP, and what that is of and to.
      vmaps: How many leading axes of examples every array has. A length of 1 is shared by all.
      settings: The values that `SETTINGS` had when the op was called.
    """

    function: Callable[[Chunk, Rows], Rows]
    origins: tuple[Place, ...]
    targets: tuple[Place, ...]
    types: tuple[jax.core.ShapedArray, ...]
    placement: Placement
    chunk_size: Callable[[str, int, int], int] | None
    nodes: tuple[int, ...] = ()
    skips: bool = False
    separate: bool = False
    bundles: tuple[tuple[slice, ...], int | None] | None = None
    extreme: Literal["min", "max"] | None = None
    foreign: Foreign | None = None
    linear: bool = False
    for_gradient: Callable[["Sweep", tuple[int, ...]], "Sweep"] | None = None
    at_once: bool = False
    whole_pullback: tuple[int, ...] = ()
    whole: bool = False
    tangent_of: tuple["Sweep", Wanted] | None = None
    vmaps: int = 0
    settings: tuple = dataclasses.field(default_factory=lambda: tuple(x.value for x in SETTINGS))

    def __repr__(self) -> str:
        return f"Sweep(to {[place.at for place in self.targets]})"

    def axes(self, place: Place) -> Axes:
        """The mesh axes along which the function's rows of an array at `place` may differ."""
        examples = map(example_dim, range(self.vmaps))
        dims = (*examples, *self.origins[0].dims, *place.dims, *place.copies)
        return () if place.as_typed else self.placement.axes(*dims)

    def derived(self, **changes: Any) -> "Sweep":
        """A sweep with another function, which this one's plans for a gradient do not fit."""
        plans = ("linear", "for_gradient", "at_once", "whole_pullback", "whole", "tangent_of")
        return dataclasses.replace(self, **{name: getattr(Sweep, name) for name in plans} | changes)

    def over_examples(self, axes: Axes, mapped: Sequence[bool], name: Hashable = None) -> "Sweep":
        """The sweep with a leading axis of examples, which these mesh `axes` split.

        An operand that is not `mapped` has a length of 1 there. `name` is that of the `vmap`.
        """
        dim = example_dim(self.vmaps)

        def with_examples(place: Place, is_mapped: bool = True) -> Place:
            return dataclasses.replace(place, dims=P(dim if is_mapped else None, *place.dims))

        return dataclasses.replace(
            self,
            function=for_each_example(self.function, 1, name),
            origins=tuple(map(with_examples, self.origins, mapped)),
            targets=tuple(map(with_examples, self.targets)),
            placement=self.placement.with_split(dim, axes),
            tangent_of=None,
            vmaps=self.vmaps + 1,
        )

    def only(self, results: Sequence[int]) -> "Sweep":
        """The sweep with some of the results."""

        def function(chunk: Chunk, rows: Rows) -> Rows:
            every = self.function(chunk, rows)
            return [every[j] for j in results]

        return self.derived(
            function=function,
            targets=tuple(self.targets[j] for j in results),
            types=tuple(self.types[j] for j in results),
            whole=self.whole,
        )


def example_dim(depth: int) -> str:
    """The name of the dimension that a `vmap` adds, around `depth` others."""
    return f"examples of vmap {depth}"


def for_each_example(function: Callable[..., Any], vmaps: int, name: Hashable = None) -> Any:
    """Maps `function` over that many leading axes of its arrays. A length of 1 broadcasts."""
    if not vmaps:
        return function
    inner = for_each_example(function, vmaps - 1)

    @functools.wraps(function)
    def mapped(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        single = all(x.shape[0] == 1 for x in leaves)
        axes = [0 if single or x.shape[0] != 1 else None for x in leaves]
        leaves = [x[0] if axis is None else x for x, axis in zip(leaves, axes, strict=True)]
        call = jax.vmap(lambda x: inner(*jax.tree.unflatten(structure, x)), (axes,), axis_name=name)
        return call(leaves)

    return mapped
