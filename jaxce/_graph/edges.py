"""One device's edges, and how a chunk of them reads and writes rows.

Reading and writing both handle padding. So the function in between need not, and whatever it
computes for a padded edge reaches no row of a result or of a derivative.
"""

import dataclasses
import enum
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxce._core.checks import AnyArray, in_range, is_floating
from jaxce._core.rows import keep_rows
from jaxce._graph.slices import fill_rows, get_rows
from jaxce._sharding.merge import Axes


class At(enum.Enum):
    """Which row of an array belongs to an edge. All of a `SHARED` array belongs to every edge."""

    SENDER = enum.auto()
    RECEIVER = enum.auto()
    EDGE = enum.auto()
    SHARED = enum.auto()


Input: TypeAlias = tuple[At, jax.Array]
Combine: TypeAlias = Literal["add", "min", "max"]


class Bundles(NamedTuple):
    """Edges sorted by one of their ends, in bundles of a few that share that node.

    The ids in the slots count from 1, so that 0 marks an empty slot.

    Attributes:
      nodes: `[bundles]`, the node that the bundle's edges share.
      others: `[bundles, slots]`, the node at each edge's other end.
      edges: `[bundles, slots]`, each edge's position in the caller's order.
    """

    nodes: AnyArray
    others: AnyArray
    edges: AnyArray


class SortedEdges(NamedTuple):
    """The real edges of a graph, sorted both ways."""

    by_sender: Bundles
    by_receiver: Bundles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Edges:
    """One device's edges.

    Attributes:
      senders: `[E]`, or None for an op without any.
      receivers: `[E]`.
      num_senders: The rows of an array at `At.SENDER`.
      num_receivers: The rows of an array at `At.RECEIVER`.
      chunk_size: The most edges at a time, or None for the platform's default.
      axes: The mesh axes along which the other edges into its nodes lie.
      sorted: The same edges in bundles, if sums are to use them.
    """

    senders: jax.Array | None
    receivers: jax.Array
    num_senders: int = dataclasses.field(metadata={"static": True})
    num_receivers: int = dataclasses.field(metadata={"static": True})
    chunk_size: int | None = dataclasses.field(metadata={"static": True})
    axes: Axes = dataclasses.field(metadata={"static": True})
    sorted: SortedEdges | None = None

    @property
    def count(self) -> int:
        return self.receivers.shape[0]

    def rows(self, at: At) -> int:
        nodes = self.num_senders if at is At.SENDER else self.num_receivers
        return self.count if at is At.EDGE else nodes

    def joined(self, blocks: int) -> "Edges":
        """The edges of `blocks` graphs, whose nodes lie one block after the other, as one graph."""
        if blocks == 1:
            return self
        block = jnp.arange(self.count, dtype=jnp.int32) // (self.count // blocks)
        return dataclasses.replace(
            self,
            senders=None if self.senders is None else self.senders + block * self.num_senders,
            receivers=jnp.where(
                self.receivers < 0, -1, self.receivers + block * self.num_receivers
            ),
            num_senders=blocks * self.num_senders,
            num_receivers=blocks * self.num_receivers,
        )


class Chunk:
    """The `size` edges from `first` on.

    If the last chunk would run past the end, it starts earlier, and treats the edges that it then
    shares with the chunk before it as padding. Padding the per-edge arrays instead would copy them.

    Attributes:
      start: The position of the chunk's first edge, after any move.
      real: `[size]`, False on padding.
    """

    def __init__(self, edges: Edges, first: jax.Array | int, size: int) -> None:
        self.size = size
        self.start = jnp.minimum(first, edges.count - size).astype(jnp.int32)
        self._edges = edges
        self._whole = size == edges.count
        receivers = self._slice(edges.receivers)
        self.real = jnp.asarray(in_range(receivers, edges.num_receivers))
        if size and edges.count % size:
            self.real &= self._positions() >= first
        self._index = {At.RECEIVER: jnp.where(self.real, receivers.astype(jnp.int32), -1)}
        if edges.senders is not None:
            senders = self._slice(edges.senders)
            known = self.real & in_range(senders, edges.num_senders)
            self._index[At.SENDER] = jnp.where(known, senders.astype(jnp.int32), -1)

    def read(self, at: At, array: jax.Array) -> jax.Array:
        """Each edge's row of `array`. Padding reads 0 from an edge array, and NaN from nodes."""
        if at is At.SHARED:
            return array
        if at is At.EDGE:
            return keep_rows(self.real, self._slice(array))
        return take_rows(array, self._index[at])

    def spoil_bad_senders(self, rows: jax.Array) -> jax.Array:
        """`rows`, with NaN for each edge whose sender is out of range, if they can hold NaN."""
        if not is_floating(rows):
            return rows
        return keep_rows(self._index[At.SENDER] >= 0, rows, jnp.full((), jnp.nan, rows.dtype))

    def write(self, at: At, combine: Combine, total: jax.Array, rows: jax.Array) -> jax.Array:
        """Combines each edge's row of `rows` into `total`.

        A `total` for nodes may hold several copies of them, one after the other. The edges then
        take turns among the copies.
        """
        if at is At.SHARED:
            return total + rows
        if at is At.EDGE:
            rows = keep_rows(self.real, rows)
            return rows if self._whole else fill_rows(total, self.start, rows)
        if not len(total):
            return total
        index, nodes = self._index[at], self._edges.rows(at)
        if (copies := len(total) // nodes) > 1:
            index = jnp.where(index < 0, -1, index + self._positions() % copies * nodes)
        return getattr(total.at[index], combine)(rows, mode="drop", wrap_negative_indices=False)

    def _positions(self) -> jax.Array:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)

    def _slice(self, array: jax.Array) -> jax.Array:
        return array if self._whole else get_rows(array, self.start, self.size)


def take_rows(
    array: jax.Array, index: jax.Array, mode: Literal["fill", "clip"] = "fill"
) -> jax.Array:
    """`array[index]`. An index of -1 reads NaN and passes no gradient back, or is clipped to 0."""
    if not len(array):  # JAX refuses to index an empty axis.
        array = jnp.pad(array, [(0, 1)] + [(0, 0)] * (array.ndim - 1))
    # Under vmap over an Explicit axis, JAX cannot type the rows of an array that is not mapped.
    mesh = jax.typeof(index).sharding.mesh
    whole = jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None
    return array.at[index].get(mode=mode, wrap_negative_indices=False, out_sharding=whole)
