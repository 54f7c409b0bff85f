"""The edges of one call, and how an op sweeps over them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxce._core.arrays import is_beyond
from jaxce._graph.partition import Round, with_halo
from jaxce._mesh.collectives import psum, vary, varying
from jaxce._mesh.graph_rules import EDGES, NODES
from jaxce._mesh.placement import Placement
from jaxce._sweep.primitive import run_sweep
from jaxce._sweep.segments import Bundles
from jaxce._sweep.sweep import OWN, SHARED, STATIC, Chunk, Place, Rows

RECEIVER, SENDER = 0, 1
"""The positions of the ids among a sweep's operands, and so the places of the node arrays."""

CHUNKS = {"cpu": (2**18, 1), "tpu": (2**24, 128), "gpu": (2**26, 1)}
"""For each platform: how many entries (edges times features) a chunk holds, and a least row width.

On a CPU a chunk should fit the cache. On an accelerator it should be large, so that few kernels are
launched. A TPU pads each row to 128 lanes, so a narrower row counts as that wide.
"""


def default_chunk(
    budgets: Mapping[str, tuple[int, int]], width: int, platform: str, edges: int, examples: int = 1
) -> int:
    """How many of a device's `edges` make a chunk, if each has rows of `width` entries."""
    entries, narrowest = budgets[platform]
    return min(edges, max(1, entries // (max(width, narrowest) * examples)))


class Row(NamedTuple):
    """The type of an array's rows: their shape, their dtype, and the names of their dimensions."""

    shape: tuple[int, ...]
    dtype: np.dtype
    dims: tuple[Any, ...] = ()


class Operand(NamedTuple):
    """An array, which of its rows an edge reads, and the names of its other dimensions."""

    at: str | int
    array: jax.Array
    dims: tuple[Any, ...] = ()
    stand_in: bool = False
    as_typed: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Edges:
    """A checked and placed graph. In a `Partition`, ids refer to one device's rows of the nodes.

    Attributes:
      receivers: `[E]`.
      senders: `[E]`, or None for an op without any.
      bundles: The same edges by receiver and by sender, if they came as an `Adjacency`.
      sends: The rows that each device of a `Partition` sends to others.
      placement: The mesh axes of the edges, the nodes and the features.
      num_receivers: The receiving nodes on all devices.
      nodes: The receiving and the sending nodes that one device's ids refer to.
      rounds: How the halo of a `Partition` travels.
      chunk_size: The caller's limit on the edges of a chunk, if any.
      reference: Whether the caller asked for the reference implementation.
      unchecked: Whether `num_receivers` was only assumed, and the receivers are traced.
    """

    receivers: Any
    senders: Any
    bundles: tuple[Bundles, Bundles] | None
    sends: Any
    placement: Placement = dataclasses.field(metadata=STATIC)
    num_receivers: int = dataclasses.field(metadata=STATIC)
    nodes: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    rounds: tuple[Round, ...] = dataclasses.field(metadata=STATIC)
    chunk_size: int | None = dataclasses.field(metadata=STATIC)
    reference: bool = dataclasses.field(metadata=STATIC)
    unchecked: bool = dataclasses.field(metadata=STATIC)

    @property
    def count(self) -> int:
        return self.receivers.shape[0]

    @property
    def on_device(self) -> int:
        """The edges that one device sweeps over, where a graph without any has one of padding."""
        shards = 1 if self.reference else self.placement.shards(EDGES)
        return 1 if self.count == 0 else self.count // shards

    def operand(self, at: str | int, array: Any, dims: Sequence[Any], **how: bool) -> Operand:
        """A node or edge array of the caller's. The senders' rows gain the halo."""
        array = jnp.asarray(array)
        if at == SENDER and self.rounds:
            array = with_halo(self.placement, self.rounds, P(NODES, *dims), self.sends, array)
        return Operand(at, array, tuple(dims), **how)

    def sweep(
        self,
        function: Callable[[Chunk, Rows], Rows],
        operands: Sequence[Operand],
        results: Sequence[tuple[str | int, Row]],
        **fields: Any,
    ) -> Rows:
        """Applies `function` to each edge's rows of `operands`. Its `results` go to their places.

        The `fields` are those of `Sweep`. A sender that is out of range reads NaN.
        """
        placement = self.placement
        features = tuple(dim for dim, _ in placement.split + placement.manual)
        features = tuple(dim for dim in features if dim not in (EDGES, NODES))
        # A count of edges is the same on all the devices that split the features.
        copies = features if operands else ()

        def place(at: str | int, dims: tuple[Any, ...], **how: Any) -> Place:
            rows = P() if at == SHARED else P(EDGES if at == OWN else NODES, *dims)
            return Place(at, rows, copies, **how)

        ids = [self._padded(x, -1) for x in (self.receivers, self.senders) if x is not None]
        sources = [(Place(OWN, P(EDGES)), x) for x in ids]
        for at, array, dims, stand_in, as_typed in operands:
            array = self._padded(array, 0) if at == OWN else array
            sources.append((place(at, dims, stand_in=stand_in, as_typed=as_typed), array))
        first, last = len(ids), len(sources)
        if self.bundles and operands and fields.get("separate"):
            sources += [(Place(SHARED), table) for tables in self.bundles for table in tables]
            fields["bundles"] = (slice(last, last + 3), slice(last + 3, last + 6)), self.chunk_size

        rows = [Row(x.array.shape[1:], x.array.dtype, x.dims) for x in operands]
        width = max(map(self.width, rows + [row for _, row in results]))
        size = functools.partial(_chunk_size, self.chunk_size, width)
        lengths = {OWN: ids[0].shape[0], RECEIVER: self.num_receivers}
        totals = run_sweep(
            lambda chunk, rows: function(chunk, rows[first:last]),
            sources,
            [
                (place(at, row.dims), jax.ShapeDtypeStruct((lengths[at], *row.shape), row.dtype))
                for at, row in results
            ],
            placement,
            reference=self.reference,
            nodes=self.nodes[:first],
            **{"chunk_size": size} | fields,
        )
        pairs = zip(results, totals, strict=True)
        return [self._unpadded(x, row) if at == OWN else x for (at, row), x in pairs]

    def width(self, row: Row) -> int:
        """The entries of a `row` on one device."""
        return math.prod(row.shape) // (1 if self.reference else self.placement.shards(*row.dims))

    def refusal(self, dtype: np.dtype) -> jax.Array:
        """NaN if an unchecked receiver lies beyond the result's rows, and otherwise 0."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(
                "Pass out_size, the number of receiving nodes. The receivers are traced, and an "
                "integer result could not show NaN for one beyond the rows of x."
            )
        beyond = is_beyond(self.receivers, self.num_receivers)
        count = psum(beyond.any().astype(jnp.int32), self.placement.manual_axes(EDGES))
        return jnp.where(count == 0, 0, jnp.nan).astype(dtype)

    def _padded(self, array: jax.Array, fill: int) -> jax.Array:
        """Gives a graph without edges one of padding on each device, since no loop can be empty."""
        if self.count != 0:
            return array
        dtype = jnp.int32 if fill else array.dtype
        rows = jnp.full((self.placement.shards(EDGES), *array.shape[1:]), fill, dtype)
        return vary(rows, varying(array).union(self.placement.manual_axes(EDGES)))

    def _unpadded(self, array: jax.Array, row: Row) -> jax.Array:
        if self.count != 0:
            return array
        whole = self.placement.distribute(array, P(None, *row.dims))
        return self.placement.distribute(whole[:0], P(EDGES, *row.dims))


def _chunk_size(limit: int | None, width: int, platform: str, edges: int, examples: int) -> int:
    return limit or default_chunk(CHUNKS, width, platform, edges, examples)
