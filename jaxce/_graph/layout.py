"""Which device holds each node, and the renumbering that lets a `Partition` split them so."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.arrays import (
    MAX_COUNT,
    AnyArray,
    explicit_sharding,
    in_range,
    is_beyond,
    is_integer,
)
from jaxce._core.checks import ArrayLike, as_array, as_indices, concrete, culprit, warn
from jaxce._graph import owners as partitioners
from jaxce._graph.arrangement import Arrangement, Devices, group_by_device
from jaxce._graph.indices import as_index, as_node_count, check_senders, ends_on_host, on_host
from jaxce._mesh.placement import AnyMesh
from jaxce._mesh.rules import describe


class NodeLayout:
    """Where a graph's nodes live: a new numbering in which each device owns one block of ids.

    A `Partition` gives block `d` of the ids to device `d`, and sends little only if neighbours
    share a block. A layout finds such ids, and pads the blocks to one length, so that any number of
    nodes and of devices works. Make one with `by_position`, with `by_edges`, or from the result of
    another partitioner.

    It is built on the host, alike in every process, and is a pytree that passes through `jit`.

    Args:
      owners: Concrete integers, `[nodes]`: each node's device, counted along `axis_name`.
      axis_name: The Explicit or Auto mesh axes that split the nodes.
      mesh: The mesh of those axes, if `jax.set_mesh` has set none.

    Examples:
      >>> mesh = jax.make_mesh((2,), ("nodes",), axis_types=(jax.sharding.AxisType.Explicit,))
      >>> layout = jaxce.graph.NodeLayout([1, 0, 1], axis_name="nodes", mesh=mesh)
      >>> layout.size, layout.renumber([0, 1, 2, -1]).tolist()
      (4, [2, 0, 3, -1])
      >>> arranged = layout.arrange(np.array([10, 20, 30]))
      >>> arranged.tolist(), layout.restore(arranged).tolist()
      ([20, 0, 10, 30], [10, 20, 30])
    """

    def __init__(
        self, owners: ArrayLike, *, axis_name: str | tuple[str, ...], mesh: AnyMesh | None = None
    ) -> None:
        devices = Devices.along("NodeLayout", axis_name, mesh)
        owners = on_host("A NodeLayout", "owners", as_indices("owners", owners))
        if not is_integer(owners):
            raise TypeError(f"owners must be integers, got dtype {owners.dtype}.")
        if owners.ndim != 1:
            raise ValueError(f"owners must have shape [nodes], got {owners.shape}.")
        if (bad := ~in_range(owners, devices.count)).any():
            raise ValueError(
                f"owners must be in [0, {devices.count}), the devices along mesh axis "
                f"{describe(devices.axes)}, got {culprit(owners, bad)}. Ask your partitioner for "
                f"{devices.count} parts, numbered from 0."
            )
        owners = owners.astype(np.int32)
        block = int(np.bincount(owners).max(initial=1))
        if devices.count * block > MAX_COUNT:
            raise ValueError(
                f"A graph may have at most 2**31 - 1 nodes, but {devices.count} devices that are "
                f"each padded to {block} have more. Give the devices more equal shares."
            )
        if block > 1 and devices.count * block > 2 * len(owners):
            warn(
                f"One of the {devices.count} devices owns {block} of the {len(owners)} nodes, and "
                "the others are padded to as many, which more than doubles every node array. Give "
                "the devices more equal shares, as NodeLayout.by_position does."
            )
        order = group_by_device(owners, devices.count, block).ravel()
        self._ids: AnyArray = np.empty(len(owners), np.int32)
        self._ids[order[order >= 0]] = np.flatnonzero(order >= 0)
        self._rows = Arrangement(
            devices.split(order), devices, "node", len(owners), len(order), True
        )

    @classmethod
    def by_position(
        cls, *positions: ArrayLike, axis_name: str | tuple[str, ...], mesh: AnyMesh | None = None
    ) -> tuple["NodeLayout", ...]:
        """Lays out one or more sets of nodes whose edges join nodes that are near each other.

        Each set is divided evenly, and all by nearly the same cuts, so that the edges between two
        sets, such as a grid and a mesh, also stay on one device.

        Args:
          *positions: For each set, its nodes' concrete coordinates, `[nodes, dimensions]`, all in
            one space. For a sphere, pass points in three dimensions, and not angles.
          axis_name: The Explicit or Auto mesh axes that split the nodes.
          mesh: The mesh of those axes, if `jax.set_mesh` has set none.

        Returns:
          A tuple with a layout for each set, even if there is only one.
        """
        devices = Devices.along("NodeLayout", axis_name, mesh)
        given = {f"positions[{i}]": x for i, x in enumerate(positions)}
        sets = [on_host("A NodeLayout", name, as_array(name, x)) for name, x in given.items()]
        shapes = [x.shape for x in sets]
        if len({s[1:] for s in shapes}) != 1 or len(shapes[0]) != 2 or not shapes[0][1]:
            raise ValueError(
                "by_position needs one or more arrays of shape [nodes, dimensions], all with the "
                f"same dimensions, got shapes {shapes}."
            )
        for name, points in zip(given, sets, strict=True):
            if len(bad := np.flatnonzero(~np.isfinite(points).all(1))):
                raise ValueError(
                    f"{name} must be finite, but node {bad[0]} is at {points[bad[0]]}. Give every "
                    "node a position, or use NodeLayout.by_edges."
                )
        found = partitioners.by_position(sets, devices.count)
        return tuple(cls(owners, axis_name=axis_name, mesh=mesh) for owners in found)

    @classmethod
    def by_edges(
        cls,
        senders: ArrayLike,
        receivers: ArrayLike,
        *,
        num_nodes: int,
        axis_name: str | tuple[str, ...],
        mesh: AnyMesh | None = None,
    ) -> "NodeLayout":
        """Lays out the nodes of one graph from its edges alone, with METIS, which `pymetis` brings.

        It evens out each device's share of the nodes plus its share of the incoming edges.

        Args:
          senders: Concrete integer node ids, `[E]`, in `[0, num_nodes)` on every real edge.
          receivers: Concrete integer node ids, `[E]`. One outside that range marks padding.
          num_nodes: The number of nodes.
          axis_name: The Explicit or Auto mesh axes that split the nodes.
          mesh: The mesh of those axes, if `jax.set_mesh` has set none.
        """
        devices = Devices.along("NodeLayout", axis_name, mesh)
        nodes = as_node_count("num_nodes", num_nodes)
        senders, receivers = ends_on_host("A NodeLayout", senders, receivers)
        check_senders(senders, receivers, nodes, nodes, "num_nodes")
        real = in_range(receivers, nodes)
        senders, receivers = senders[real].astype(np.int32), receivers[real].astype(np.int32)
        owners = partitioners.by_edges(senders, receivers, nodes, devices.count)
        return cls(owners, axis_name=axis_name, mesh=mesh)

    @property
    def size(self) -> int:
        """The number of nodes with the padding, which is what a `Partition` must be told."""
        return self._rows.size

    @property
    def mask(self) -> jax.Array:
        """`[size]`, split over the devices: True for a real node, and False for padding."""
        return self._rows.order >= 0

    def renumber(self, ids: ArrayLike) -> Any:
        """The new ids of some nodes, in int32. They stay on the host unless something is traced.

        Args:
          ids: Integer node ids in the caller's numbering, of any shape. A negative one becomes -1.
            One beyond the nodes raises, or becomes `size`, which is no node, if it is traced.
        """
        ids, nodes = as_index("ids", ids), self._rows.given
        known, table = concrete(ids), concrete(self._ids)
        if known is not None and (beyond := is_beyond(known, nodes)).any():
            raise ValueError(
                f"ids must be below {nodes}, the number of nodes in this layout, got "
                f"{culprit(known, beyond)}. Use the layout of their own set of nodes, and mark "
                "padding with -1."
            )
        if isinstance(known, np.ndarray) and table is not None:
            return np.append(table, np.int32(-1))[np.where(known >= 0, known.astype(np.int64), -1)]
        rows = jnp.where(in_range(ids, nodes), ids.astype(jnp.int32), nodes)
        entries = jnp.append(self._ids, jnp.int32(self.size)).at[rows]
        new = entries.get(out_sharding=explicit_sharding(ids))
        return jnp.where(ids < 0, -1, new)

    def arrange(self, node_arrays: Any) -> Any:
        """Puts per-node arrays in the layout's order, split over its devices.

        Do it once, since it moves rows between all the devices. Of a NumPy array, each device gets
        only its own rows, and so the array need not fit on one.

        Args:
          node_arrays: A pytree of arrays or PRNG keys, `[nodes, ...]`, in the caller's order.

        Returns:
          That pytree with `size` rows, of which the padding is zeros.
        """
        return self._rows.arrange(node_arrays)

    def restore(self, node_arrays: Any) -> Any:
        """The inverse of `arrange`. Its results are whole on every device.

        Args:
          node_arrays: A pytree of arrays or PRNG keys, `[size, ...]`.

        Returns:
          That pytree in the caller's order, without the padding.
        """
        return self._rows.restore(node_arrays)

    def __repr__(self) -> str:
        axes = describe(self._rows.devices.axes)
        return f"NodeLayout({self._rows.given} nodes, size={self.size}, axis_name={axes})"

    def _flatten(self) -> tuple[tuple, None]:
        return (self._rows, self._ids), None

    @classmethod
    def _unflatten(cls, _: None, children: tuple) -> "NodeLayout":
        layout = object.__new__(cls)
        layout._rows, layout._ids = children
        return layout


jax.tree_util.register_pytree_node(NodeLayout, NodeLayout._flatten, NodeLayout._unflatten)
