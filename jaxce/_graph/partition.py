"""A fixed graph whose nodes are split over devices.

The host gives each device the edges into its nodes, and plans its halo: the rows of other devices
that those edges read. `with_halo` then sends them.
"""

import collections
import itertools
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.arrays import MAX_COUNT, AnyArray, in_range, widen
from jaxce._core.checks import ArrayLike, warn
from jaxce._graph.arrangement import Arrangement, Devices, group_by_device
from jaxce._graph.indices import PreparedGraph
from jaxce._mesh.graph_rules import BATCH, EDGES, NODES
from jaxce._mesh.placement import AnyMesh, AxisName, Placement, find_mesh, named_axes
from jaxce._mesh.rules import Dims, as_axes, describe


class Round(NamedTuple):
    """One permutation of the devices, in which each sends at most one message.

    Attributes:
      rows: The length of every message. Shorter ones are padded.
      pairs: Each message's source and destination.
    """

    rows: int
    pairs: tuple[tuple[int, int], ...]


class _Tables(NamedTuple):
    """The arrays of a partition that the caller does not see. Each is split by rows.

    Attributes:
      senders: Each edge's row in its device's block of senders and its halo.
      receivers: Each edge's row in its device's block of receivers, or -1.
      sends: `[devices, rows]`, the rows of its block that each device sends.
    """

    senders: jax.Array
    receivers: jax.Array
    sends: jax.Array


class Partition(PreparedGraph):
    """A fixed graph whose nodes are split over devices, so that only the boundary travels.

    Device `d` along `axis_name` owns block `d` of the senders and of the receivers, and every edge
    into its receivers. It is sent only those rows of other devices that its edges read. They are
    few if neighbours share a block, which a `NodeLayout` sees to.

    Any graph op takes a partition in place of its index arguments and `out_size`, and gives what it
    gives for `senders` and `receivers`, split by rows. Per-edge arrays are in the order of those
    two: see `arrange`. It is a pytree, to be passed through `jit` as an argument. Every process
    builds it from the whole graph.

    Args:
      senders: Concrete integer node ids, `[E]`, in `[0, num_senders)` on every real edge.
      receivers: Concrete integer node ids, `[E]`. A negative one marks padding, and so does one
        beyond a `num_receivers` that you pass.
      num_senders: The number of sending nodes, a multiple of the number of devices.
      num_receivers: The number of receiving nodes, likewise. By default `num_senders`.
      axis_name: The Explicit or Auto mesh axes that split the nodes.
      mesh: The mesh of those axes, if `jax.set_mesh` has set none.

    Attributes:
      senders: The edges' senders, regrouped by device, with -1 where a device's edges are padded.
        Node ids are the caller's.
      receivers: Their receivers, likewise.

    Examples:
      >>> mesh = jax.make_mesh((2,), ("nodes",), axis_types=(jax.sharding.AxisType.Explicit,))
      >>> part = jaxce.graph.Partition(
      ...     [0, 1, 2], [3, 0, 3], num_senders=4, axis_name="nodes", mesh=mesh
      ... )
      >>> part.receivers.tolist(), part.halo
      ([0, -1, 3, 3], 1)
      >>> x, weights = np.array([1.0, 2.0, 4.0, 8.0]), part.arrange(np.array([1.0, 10.0, 100.0]))
      >>> jaxce.graph.send_ue_recv(x, weights, part, message_op="mul").tolist()
      [20.0, 0.0, 0.0, 401.0]
    """

    _called = "A Partition"

    def __init__(
        self,
        senders: ArrayLike,
        receivers: ArrayLike,
        *,
        num_senders: int,
        num_receivers: int | None = None,
        axis_name: str | tuple[str, ...],
        mesh: AnyMesh | None = None,
    ) -> None:
        senders, receivers, num_senders, num_receivers = self._checked(
            senders, receivers, num_senders, num_receivers
        )
        devices = Devices.along("Partition", axis_name, mesh)
        for name, count in (("num_senders", num_senders), ("num_receivers", num_receivers)):
            if count % devices.count:
                raise ValueError(
                    f"{name} is {count}, which mesh axis {describe(devices.axes)} (size "
                    f"{devices.count}) does not divide. Renumber the nodes with a NodeLayout, and "
                    f"pass its size. Or pad the node arrays to {count + -count % devices.count} "
                    "rows, and pass that number."
                )

        order = _regroup(senders, receivers, num_receivers, devices.count)
        real, block = order >= 0, num_senders // devices.count
        # Padding reads its own device's first node, so that no row travels for it.
        own = np.arange(devices.count, dtype=np.int32)[:, None] * block
        grouped_senders = np.where(real, np.append(senders, np.int32(0))[order], own)
        grouped_receivers = np.append(receivers, np.int32(-1))[order]
        receiving = max(num_receivers // devices.count, 1)
        local_receivers = np.where(real, grouped_receivers % receiving, -1)
        halo = plan_halo(grouped_senders, block)

        self._senders = devices.split(np.where(real, grouped_senders, -1).ravel())
        self._receivers = devices.split(grouped_receivers.ravel())
        self._tables = _Tables(
            *map(devices.split, (halo.senders, local_receivers.ravel(), halo.sends))
        )
        self._sizes, self._rounds = (num_senders, num_receivers, order.size), halo.rounds
        self._edges = Arrangement(
            devices.split(order.ravel()), devices, "edge", len(senders), order.size, zeros=False
        )

    @property
    def halo(self) -> int:
        """The most rows of other devices that a device receives, with their messages' padding."""
        received: dict[int, int] = {}
        for rows, pairs in self._rounds:
            for _, destination in pairs:
                received[destination] = received.get(destination, 0) + rows
        return max(received.values(), default=0)

    def arrange(self, edge_arrays: Any) -> Any:
        """Puts per-edge arrays in the partition's order, split over its devices.

        Do it once, since it moves rows between all the devices. Of a NumPy array, each device gets
        only its own rows, and so the array need not fit on one.

        Args:
          edge_arrays: A pytree of arrays or PRNG keys, `[E, ...]`, in the order of the indices
            that the partition was built from.

        Returns:
          That pytree, with a row for each of `receivers`. The rows of padding may hold anything.
        """
        self._check_whole()
        return self._edges.arrange(edge_arrays)

    def restore(self, edge_arrays: Any) -> Any:
        """The inverse of `arrange`. Its results are whole on every device.

        Args:
          edge_arrays: A pytree of arrays or PRNG keys, with a row for each of `receivers`.

        Returns:
          That pytree in the order of the indices that the partition was built from, with zeros
          at the edges that were padding there.
        """
        self._check_whole()
        return self._edges.restore(edge_arrays)

    def __repr__(self) -> str:
        axes = describe(self._edges.devices.axes)
        return (
            f"Partition(num_senders={self._sizes[0]}, num_receivers={self._sizes[1]}, "
            f"axis_name={axes}, {self._sizes[2]} edges, halo {self.halo})"
        )

    def _check_whole(self) -> None:
        self._edges.devices.check_not_manual()
        super()._check_whole()

    def _check_call(
        self,
        edges: Mapping[str, AnyArray],
        nodes: Mapping[str, AnyArray],
        edge_axis_name: AxisName,
        batch_axis_name: AxisName,
        mesh: AnyMesh | None,
    ) -> None:
        """Raises unless an op's arrays and its mesh arguments fit the partition."""
        own, axes, count = self._edges.devices.mesh, self._edges.devices.axes, self._sizes[2]
        mesh = find_mesh(mesh, nodes, edges)
        if not mesh.empty and mesh.shape_tuple != own.shape_tuple:
            raise ValueError(
                f"The Partition was built for a mesh with axes {dict(own.shape)}, but this call "
                f"uses {dict(mesh.shape)}. Build it again for that mesh."
            )
        names = {"the Partition": (axes, [EDGES]), "batch_axis_name": (batch_axis_name, [BATCH])}
        named_axes(names, own)
        if edge_axis_name is not None and as_axes(edge_axis_name) != axes:
            raise ValueError(
                f"edge_axis_name is {edge_axis_name!r}, but the Partition splits the edges over "
                f"mesh axis {describe(axes)}. Leave edge_axis_name out."
            )
        for name, array in edges.items():
            if array.shape[:1] != (count,):
                raise ValueError(
                    f"{name} must have a row for each of the Partition's {count} edges, got shape "
                    f"{array.shape}. Put it in this Partition's order with its arrange method. "
                    "What another Partition has arranged, even this graph's reverse, does not fit."
                )

    def _flatten(self) -> tuple[tuple, tuple]:
        arrays = self._senders, self._receivers, self._tables, self._edges
        return arrays, (self._sizes, self._rounds)

    @classmethod
    def _unflatten(cls, static: tuple, arrays: tuple) -> "Partition":
        partition = object.__new__(cls)
        partition._senders, partition._receivers, partition._tables, partition._edges = arrays
        partition._sizes, partition._rounds = static
        return partition


jax.tree_util.register_pytree_node(Partition, Partition._flatten, Partition._unflatten)


class Halo(NamedTuple):
    """How each device gets the rows of other devices that its edges read.

    Attributes:
      rounds: The messages. A device appends what it receives in each round to its own block.
      sends: `[devices, rows of all rounds]`, the rows of its block that each device sends.
      senders: `[edges]`, each edge's row in its device's block, once that is extended.
    """

    rounds: tuple[Round, ...]
    sends: np.ndarray
    senders: np.ndarray


def _regroup(
    senders: np.ndarray, receivers: np.ndarray, num_receivers: int, devices: int
) -> np.ndarray:
    """`[devices, slots]`: the positions of the edges into each block of receivers, and then -1."""
    real = np.flatnonzero(in_range(receivers, num_receivers))
    owners = receivers[real] // max(num_receivers // devices, 1)
    most = int(np.bincount(owners).max(initial=1))
    slots = _telling_length(most, senders[real], receivers[real], len(receivers) / devices)
    if devices * slots > MAX_COUNT:
        raise ValueError(
            f"A Partition holds at most 2**31 - 1 edges, but {devices} devices that are each "
            f"padded to {slots} have more. Renumber the nodes so that the blocks get as many."
        )
    if most > 1 and devices * most > 2 * len(real):
        warn(
            f"One of the {devices} devices has {most} of this Partition's {len(real)} edges, and "
            "the others are padded to as many, which more than doubles the work. If you have not, "
            "even out the blocks with NodeLayout.by_edges. If a few nodes receive most of the "
            "edges, leave those edges out, and sum them with an op on index arrays."
        )
    return np.append(real.astype(np.int32), np.int32(-1))[group_by_device(owners, devices, slots)]


def _telling_length(least: int, senders: np.ndarray, receivers: np.ndarray, unfit: float) -> int:
    """A number of edges for each device, by which an op can tell an array in another order.

    Under `jit` the length is all that it can see. So that is never the `unfit` one of the caller's
    order. It is odd for just one of a graph and its reverse, and otherwise follows a checksum of
    the edges. That adds at most 511 edges or a sixteenth, and twice as many to avoid `unfit`.
    """
    period = 2 * min(max(least // 32, 1), 256)
    forth, back = _checksum(senders, receivers), _checksum(receivers, senders)
    # A graph that has every edge both ways differs from its reverse only in their order.
    is_odd = (
        forth > back if forth != back else (senders > receivers)[senders != receivers][:1].any()
    )
    remainder = 2 * zlib.crc32(receivers.astype("<i4").tobytes()) + int(is_odd)
    length = least + (remainder - least) % period
    return length + period * (length == unfit)


def _checksum(senders: np.ndarray, receivers: np.ndarray) -> int:
    """A number that depends on the edges and their directions, but not on their order."""
    mixed = (senders.astype(np.uint64) << 32 | receivers.astype(np.uint64)) * 0x9E3779B97F4A7C15
    return int(((mixed >> 32) * mixed).sum())


def plan_halo(senders: np.ndarray, block: int) -> Halo:
    """Plans for `senders`, `[devices, slots]`, of which each device owns a `block` of rows."""
    if not block:  # Without nodes, every edge is padding.
        return Halo((), senders[:, :0], senders.ravel())
    devices = len(senders)
    owners, local = np.divmod(senders, block)
    remote = owners != np.arange(devices)[:, None]
    # A row travels once to a device, however many of that device's edges read it.
    pair_of_edge = owners[remote].astype(np.int64) * devices + np.nonzero(remote)[0]
    needed, of_edge = np.unique(pair_of_edge * block + local[remote], return_inverse=True)
    pairs, firsts, counts = np.unique(needed // block, return_index=True, return_counts=True)
    sources, destinations = np.divmod(pairs, devices)

    # Rounds by distance never send more than gathering all the blocks would.
    by_distance = np.unique((destinations - sources) % devices, return_inverse=True)[1]
    by_size = _rounds_by_size(sources, destinations, counts)
    round_of = min(by_distance, by_size, key=lambda rounds: _longest(rounds, counts).sum())
    lengths = _longest(round_of, counts)

    starts = lengths.cumsum() - lengths
    places = np.repeat(starts[round_of] - firsts, counts) + np.arange(len(needed))
    sends = np.zeros((devices, lengths.sum()), np.int32)
    sends[np.repeat(sources, counts), places] = needed % block
    local[remote] = block + places[of_edge]

    members = collections.defaultdict(list)
    for i, *pair in zip(round_of.tolist(), sources.tolist(), destinations.tolist(), strict=True):
        members[i].append(tuple(pair))
    rounds = tuple(Round(rows, tuple(members[i])) for i, rows in enumerate(lengths.tolist()))
    return Halo(rounds, sends, local.ravel())


def _rounds_by_size(
    sources: np.ndarray, destinations: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Puts each message, longest first, in the first round in which both its devices are free.

    Messages of about one length then share a round, so that little of it is padding.
    """
    sending: dict[int, int] = collections.defaultdict(int)  # For each device, a bit a round.
    receiving: dict[int, int] = collections.defaultdict(int)
    rounds = np.zeros(len(counts), np.intp)
    for i in np.argsort(-counts, kind="stable"):
        source, destination = int(sources[i]), int(destinations[i])
        busy = sending[source] | receiving[destination]
        first_free = ~busy & (busy + 1)
        sending[source] |= first_free
        receiving[destination] |= first_free
        rounds[i] = first_free.bit_length() - 1
    return rounds


def _longest(rounds: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The longest message of each round."""
    lengths = np.zeros(rounds.max(initial=-1) + 1, np.intp)
    np.maximum.at(lengths, rounds, counts)
    return lengths


def with_halo(
    placement: Placement, rounds: tuple[Round, ...], dims: Dims, sends: jax.Array, nodes: jax.Array
) -> jax.Array:
    """`nodes`, with what each device receives in the `rounds` after its own block.

    It is linear, and JAX's own transpose sends the halo's gradient back the way it came.
    """
    axes, ranks = _in_mesh_order(placement)
    starts = list(itertools.accumulate((rows for rows, _ in rounds), initial=0))

    def on_device(sends: jax.Array, block: jax.Array) -> jax.Array:
        # The cast makes a row's gradients add up in float32. The compiler removes the round trip.
        wide = widen(block)
        outgoing = wide.at[sends[0]].get(mode="promise_in_bounds").astype(block.dtype)
        messages = zip(jnp.split(outgoing, starts[1:-1]), rounds, strict=True)
        halo = [
            lax.ppermute(rows, axes, [(ranks[a], ranks[b]) for a, b in pairs])
            for rows, (_, pairs) in messages
        ]
        return jnp.concatenate([wide.astype(block.dtype), *halo])

    # Inside the caller's `shard_map`, JAX cannot differentiate ours if that has residuals.
    exchange = jax.checkpoint(on_device, prevent_cse=False)
    with placement.context():
        launched = placement.shard_map(exchange, (P(NODES), dims), dims, lowering=False)
        return launched(jnp.asarray(sends), nodes)


def _in_mesh_order(placement: Placement) -> tuple[tuple[str, ...], list[int]]:
    """The nodes' axes in the mesh's order, and the rank along them of each block's device.

    `ppermute` may count devices in that order, whichever order it is given the axes in.
    """
    given = placement.axes(NODES)
    axes = tuple(axis for axis in placement.mesh.axis_names if axis in given)
    ranks = np.arange(placement.size(axes)).reshape([placement.mesh.shape[a] for a in axes])
    return axes, ranks.transpose([axes.index(axis) for axis in given]).ravel().tolist()
