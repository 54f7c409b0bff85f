"""A fixed graph whose nodes are split over devices."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxce._core.checks import AnyArray, ArrayLike, as_array
from jaxce._core.keys import keys_as_integers, restore_keys
from jaxce._graph.prepared.graph import PreparedGraph
from jaxce._graph.prepared.regroup import Round, plan_halo, regroup
from jaxce._sharding.graph_rules import BATCH, EDGES
from jaxce._sharding.launch import constrain, distribute, on_auto_axes, on_mesh
from jaxce._sharding.merge import Axes, Dims, as_axes, describe
from jaxce._sharding.placement import AnyMesh, AxisName, Placement, find_mesh, named_axes


class _Layout(NamedTuple):
    """What is static about a partition, beside its sizes."""

    mesh: AnyMesh
    axes: Axes
    rounds: tuple[Round, ...]
    given_edges: int


class _Tables(NamedTuple):
    """The arrays of a partition that the caller does not see. Each is split by rows.

    Attributes:
      order: Each edge's position in the caller's order, or -1 on padding.
      senders: Each edge's row in its device's block of senders and its halo.
      receivers: Each edge's row in its device's block of receivers, or -1.
      sends: `[devices, rows]`, the rows of its block that each device sends.
    """

    order: jax.Array
    senders: jax.Array
    receivers: jax.Array
    sends: jax.Array


class Partition(PreparedGraph):
    """A fixed graph whose nodes are split over devices, so that only the boundary travels.

    Device `d` along `axis_name` owns block `d` of the senders and of the receivers, and every edge
    into its receivers. It is sent only those rows of other devices that its edges read. They are
    few if neighbours have near ids.

    Any graph op takes a partition in place of its index arguments and `out_size`, and gives what it
    gives for `senders` and `receivers`, split by rows. Per-edge arrays are in the order of those
    two: see `arrange`. It is a pytree, to be passed through `jit` as an argument. Every process
    builds it from the whole graph.

    Args:
      senders: Concrete integer node ids, `[E]`, in `[0, num_senders)` on every real edge.
      receivers: Concrete integer node ids, `[E]`. One outside `[0, num_receivers)` marks padding.
      num_senders: The number of sending nodes, a multiple of the number of devices.
      num_receivers: The number of receiving nodes, likewise. By default `num_senders`.
      axis_name: The Explicit or Auto mesh axes that split the nodes.
      mesh: The mesh of those axes, if `jax.set_mesh` has set none.

    Attributes:
      senders: The edges' senders, regrouped by device. Node ids are the caller's.
      receivers: Their receivers, with -1 where a device's edges are padded.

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
        mesh, axes = _find_axes(axis_name, mesh)
        devices = math.prod(mesh.shape[axis] for axis in axes)
        for name, count in (("num_senders", num_senders), ("num_receivers", num_receivers)):
            if count % devices:
                raise ValueError(
                    f"{name} is {count}, which mesh axis {describe(axes)} (size {devices}) does "
                    f"not divide. Pad the node arrays to {count + -count % devices} rows, and pass "
                    "that number. The new nodes need no edges."
                )

        order = regroup(receivers, num_receivers, devices)
        real, block = order >= 0, num_senders // devices
        # Padding reads its own device's first node, so that no row travels for it.
        own = np.arange(devices, dtype=np.int32)[:, None] * block
        grouped_senders = np.where(real, np.append(senders, np.int32(0))[order], own)
        grouped_receivers = np.append(receivers, np.int32(-1))[order]
        local_receivers = np.where(real, grouped_receivers % max(num_receivers // devices, 1), -1)
        halo = plan_halo(grouped_senders, block)

        put = functools.partial(_split_rows, mesh, axes)
        self._senders, self._receivers = (
            put(grouped_senders.ravel()),
            put(grouped_receivers.ravel()),
        )
        tables = order.ravel(), halo.senders, local_receivers.ravel(), halo.sends
        self._tables = _Tables(*map(put, tables))
        self._sizes = num_senders, num_receivers, order.size
        self._layout = _Layout(mesh, axes, halo.rounds, len(senders))

    @property
    def halo(self) -> int:
        """The most rows of other devices that a device receives, with their messages' padding."""
        received: dict[int, int] = {}
        for rows, pairs in self._layout.rounds:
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

        def arrange(array: AnyArray) -> jax.Array:
            order = self._tables.order
            if not array.size:
                array = np.zeros((max(len(array), 1), *array.shape[1:]), array.dtype)
            if isinstance(array, np.ndarray) and _is_placed(order):
                shards = order.addressable_shards
                rows = {s.index[0].start: np.asarray(s.data) for s in shards}
                return _from_host(
                    order.sharding,
                    (len(order), *array.shape[1:]),
                    lambda index: array[rows[index[0].start]],
                )
            return self._move(array, None)

        fix = "arrange takes them in the order of the indices that the Partition was built from."
        return self._map(arrange, edge_arrays, self._layout.given_edges, fix)

    def restore(self, edge_arrays: Any) -> Any:
        """The inverse of `arrange`. Its results are whole on every device.

        Args:
          edge_arrays: A pytree of arrays or PRNG keys, with a row for each of `receivers`.

        Returns:
          That pytree in the order of the indices that the partition was built from, with zeros
          at the edges that were padding there.
        """

        def restore(array: AnyArray) -> jax.Array:
            return self._move(array, self._layout.given_edges)

        fix = "restore takes what arrange or an op on the Partition has returned."
        return self._map(restore, edge_arrays, self._sizes[2], fix)

    def __repr__(self) -> str:
        return (
            f"Partition(num_senders={self._sizes[0]}, num_receivers={self._sizes[1]}, "
            f"axis_name={describe(self._layout.axes)}, {self._sizes[2]} edges, halo {self.halo})"
        )

    def _map(
        self, function: Callable[[AnyArray], jax.Array], tree: Any, rows: int, fix: str
    ) -> Any:
        """Applies `function` to each array of `tree`, which must have that many `rows`."""
        self._check_whole()

        def checked(path: tuple, leaf: ArrayLike) -> jax.Array:
            name = "edge_arrays" + jax.tree_util.keystr(path)
            array = as_array(name, leaf)
            if array.shape[:1] != (rows,):
                raise ValueError(
                    f"{name} must have a row for each of {rows} edges, got shape {array.shape}. "
                    f"{fix} A list is a pytree here, so make it an array first."
                )
            return function(array)

        return restore_keys(jax.tree.map_with_path(checked, keys_as_integers(tree)))

    def _move(self, array: AnyArray, size: int | None) -> jax.Array:
        """Arranges `array`, or restores it to `size` rows. Its features stay split as they are."""
        order = self._tables.order
        mesh, axes = find_mesh(self._layout.mesh, order, array), self._layout.axes
        features = {
            f"axis {i}": tuple(axis for axis in as_axes(entry) if axis not in axes)
            for i, entry in enumerate(tuple(jax.typeof(array).sharding.spec)[1:], 1)
        }
        placement = Placement(mesh, ((EDGES, axes), *features.items()))
        return _moved(size, placement, P(EDGES if size is None else None, *features), order, array)

    def _check_whole(self) -> None:
        _check_not_manual(self._layout.axes)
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
        own, axes, count = self._layout.mesh, self._layout.axes, self._sizes[2]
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
                    f"{array.shape}. Put it in the Partition's order with its arrange method."
                )

    def _flatten(self) -> tuple[tuple, tuple]:
        return (self._senders, self._receivers, self._tables), (self._sizes, self._layout)

    @classmethod
    def _unflatten(cls, static: tuple, arrays: tuple) -> "Partition":
        partition = object.__new__(cls)
        partition._senders, partition._receivers, partition._tables = arrays
        partition._sizes, partition._layout = static
        return partition


jax.tree_util.register_pytree_node(Partition, Partition._flatten, Partition._unflatten)


def _find_axes(axis_name: AxisName, given: AnyMesh | None) -> tuple[AnyMesh, Axes]:
    """Checks `axis_name`, and finds its mesh, with the devices if they are known."""
    mesh, axes = find_mesh(given), as_axes(axis_name)
    named_axes({"axis_name": (axes or None, [EDGES])}, mesh)
    if not axes:
        raise ValueError(
            f"axis_name must name the mesh axes that split the nodes, got {axis_name!r}. "
            "For a graph that stays whole, use an Adjacency."
        )
    _check_not_manual(axes)
    if isinstance(given, Mesh):
        return given, axes
    try:
        concrete = jax.sharding.get_mesh()
    except ValueError:  # Under jit.
        return mesh, axes
    return (mesh if concrete.empty else concrete), axes


def _check_not_manual(axes: Axes) -> None:
    if manual := tuple(a for a in axes if a in jax.sharding.get_abstract_mesh().manual_axes):
        raise ValueError(
            f"A Partition splits the nodes over mesh axis {describe(manual)} itself, so it cannot "
            "be used inside a shard_map over that axis. Call the op outside it, or leave that axis "
            "out of the shard_map's axis_names."
        )


def _split_rows(mesh: AnyMesh, axes: Axes, array: np.ndarray) -> jax.Array:
    """Puts each device's rows on it. Without devices, the ops split the array when they run."""
    if isinstance(mesh, Mesh):
        return _from_host(NamedSharding(mesh, P(axes)), array.shape, lambda index: array[index])
    with jax.ensure_compile_time_eval():  # A graph that is built under jit stays concrete.
        return jnp.asarray(array)


def _from_host(
    sharding: jax.sharding.Sharding, shape: tuple[int, ...], shard: Callable[[Any], np.ndarray]
) -> jax.Array:
    with jax.ensure_compile_time_eval():
        return jax.make_array_from_callback(shape, sharding, shard)


def _is_placed(array: jax.Array) -> bool:
    """Whether `array` is concrete, and lies on a mesh."""
    concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return concrete and isinstance(array.sharding, NamedSharding)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _moved(
    size: int | None, placement: Placement, dims: Dims, order: jax.Array, array: jax.Array
) -> jax.Array:
    """Takes the rows that `order` lists, or with a `size` puts them back among that many."""

    def move(placement: Placement, order: jax.Array, array: jax.Array) -> jax.Array:
        if size is None:
            return constrain(placement, array.at[order].get(mode="clip"), dims)
        rows = jnp.zeros((size, *array.shape[1:]), array.dtype)
        return rows.at[order].set(array, mode="drop", wrap_negative_indices=False)

    with on_mesh(placement):
        order = distribute(placement, jnp.asarray(order), P(EDGES))
        return on_auto_axes(placement, move, (order, jnp.asarray(array)), dims)
