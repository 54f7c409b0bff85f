"""The rows of nodes or of edges, put in another order and split over devices."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxce._core.arrays import AnyArray, keep_rows, keys_as_integers, restore_keys
from jaxce._core.checks import ArrayLike, as_array
from jaxce._mesh.placement import AnyMesh, AxisName, Placement, find_mesh, named_axes
from jaxce._mesh.rules import Axes, Dims, as_axes, describe
from jaxce._sweep.sweep import STATIC

_ROWS = "rows"


@dataclasses.dataclass(frozen=True)
class Devices:
    """The mesh `axes` over which a `Partition` or a `NodeLayout`, its `owner`, splits the nodes."""

    owner: str
    mesh: AnyMesh
    axes: Axes

    @classmethod
    def along(cls, owner: str, axis_name: AxisName, given: AnyMesh | None) -> "Devices":
        """Checks `axis_name`, and finds its mesh, with the devices if they are known."""
        mesh, axes = find_mesh(given), as_axes(axis_name)
        named_axes({"axis_name": (axes or None, [_ROWS])}, mesh)
        if not axes:
            raise ValueError(
                f"axis_name must name the mesh axes that split the nodes, got {axis_name!r}. "
                "For a graph that stays whole, use an Adjacency."
            )
        cls(owner, mesh, axes).check_not_manual()
        if isinstance(given, Mesh):
            return cls(owner, given, axes)
        try:
            concrete = jax.sharding.get_mesh()
        except ValueError:  # Under jit.
            return cls(owner, mesh, axes)
        return cls(owner, mesh if concrete.empty else concrete, axes)

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def check_not_manual(self) -> None:
        if manual := tuple(
            a for a in self.axes if a in jax.sharding.get_abstract_mesh().manual_axes
        ):
            raise ValueError(
                f"A {self.owner} splits the nodes over mesh axis {describe(manual)} itself, so it "
                "cannot be used inside a shard_map over that axis. Use it outside, or leave that "
                "axis out of the shard_map's axis_names."
            )

    def split(self, array: np.ndarray) -> jax.Array:
        """Puts each device's rows on it. Without devices, the ops split the array when they run."""
        if isinstance(self.mesh, Mesh):
            return _from_host(
                NamedSharding(self.mesh, P(self.axes)), array.shape, array.__getitem__
            )
        with jax.ensure_compile_time_eval():  # A graph that is built under jit stays concrete.
            return jnp.asarray(array)


def group_by_device(owners: np.ndarray, devices: int, slots: int) -> np.ndarray:
    """`[devices, slots]`: the positions in `owners` that name each device, and then -1."""
    order = np.full((devices, slots), -1, np.int32)
    counts = np.bincount(owners, minlength=devices)
    # NumPy sorts integers of up to 16 bits in linear time.
    by_owner = np.argsort(owners.astype(np.min_scalar_type(devices)), kind="stable")
    order[np.arange(slots) < counts[:, None]] = by_owner
    return order


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arrangement:
    """How to move arrays between the caller's order of rows and ours.

    Attributes:
      order: For each of our rows, its position in the caller's order, or -1 on padding.
      devices: Where our rows lie.
      noun: What a row is, in errors: "node" or "edge".
      given: The number of the caller's rows.
      size: The number of ours.
      zeros: Whether padding gets zeros, and not a copy of some real row.
    """

    order: jax.Array
    devices: Devices = dataclasses.field(metadata=STATIC)
    noun: str = dataclasses.field(metadata=STATIC)
    given: int = dataclasses.field(metadata=STATIC)
    size: int = dataclasses.field(metadata=STATIC)
    zeros: bool = dataclasses.field(metadata=STATIC)

    def arrange(self, tree: Any) -> Any:
        def arrange(array: AnyArray) -> jax.Array:
            if not array.size:
                array = np.zeros((max(len(array), 1), *array.shape[1:]), array.dtype)
            if not (isinstance(array, np.ndarray) and self._has_split_order()):
                return self._move(array, None)
            shards = {s.index[0].start: np.asarray(s.data) for s in self.order.addressable_shards}

            def shard(index: tuple[slice, ...]) -> np.ndarray:
                order = shards[index[0].start]
                rows = array[order]
                if self.zeros:
                    rows[order < 0] = 0
                return rows

            return _from_host(self.order.sharding, (self.size, *array.shape[1:]), shard)

        fix = f"arrange takes them in the order that the {self.devices.owner} was built from."
        return self._map(arrange, tree, self.given, fix)

    def restore(self, tree: Any) -> Any:
        fix = "restore takes what arrange, or an op on a Partition, has returned."
        return self._map(lambda array: self._move(array, self.given), tree, self.size, fix)

    def _has_split_order(self) -> bool:
        """Whether `order` is concrete, and each device holds its own part of it."""
        order = self.order
        if isinstance(order, jax.core.Tracer) or not isinstance(order, jax.Array):
            return False
        return isinstance(order.sharding, NamedSharding) and order.sharding.spec == P(
            self.devices.axes
        )

    def _map(
        self, function: Callable[[AnyArray], jax.Array], tree: Any, rows: int, fix: str
    ) -> Any:
        """Applies `function` to each array of `tree`, which must have that many `rows`."""
        self.devices.check_not_manual()

        def checked(path: tuple, leaf: ArrayLike) -> jax.Array:
            name = f"{self.noun}_arrays{jax.tree_util.keystr(path)}"
            array = as_array(name, leaf)
            if array.shape[:1] != (rows,):
                raise ValueError(
                    f"{name} must have a row for each of {rows} {self.noun}s, got shape "
                    f"{array.shape}. {fix} A list is a pytree here, so make it an array first."
                )
            return function(array)

        return restore_keys(jax.tree.map_with_path(checked, keys_as_integers(tree)))

    def _move(self, array: AnyArray, size: int | None) -> jax.Array:
        """Arranges `array`, or restores it to `size` rows. Its features stay split as they are."""
        mesh, axes = find_mesh(self.devices.mesh, self.order, array), self.devices.axes
        features = {
            f"axis {i}": tuple(axis for axis in as_axes(entry) if axis not in axes)
            for i, entry in enumerate(tuple(jax.typeof(array).sharding.spec)[1:], 1)
        }
        placement = Placement(mesh, ((_ROWS, axes), *features.items()))
        dims = P(_ROWS if size is None else None, *features)
        return _moved(size, self.zeros, placement, dims, self.order, array)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _moved(
    size: int | None,
    zeros: bool,
    placement: Placement,
    dims: Dims,
    order: jax.Array,
    array: jax.Array,
) -> jax.Array:
    """Takes the rows that `order` lists, or with a `size` puts them back among that many."""

    def move(order: jax.Array, array: jax.Array) -> jax.Array:
        if size is None:
            rows = array.at[order].get(mode="clip")
            return placement.constrain(keep_rows(order >= 0, rows) if zeros else rows, dims)
        rows = jnp.zeros((size, *array.shape[1:]), array.dtype)
        return rows.at[order].set(array, mode="drop", wrap_negative_indices=False)

    with placement.context():
        order, array = placement.distribute(jnp.asarray(order), P(_ROWS)), jnp.asarray(array)
        if axes := placement.mesh.explicit_axes:
            spec = placement.spec(dims, axes)
            return jax.sharding.auto_axes(move, axes=axes, out_sharding=spec)(order, array)
        return move(order, array)


def _from_host(
    sharding: jax.sharding.Sharding, shape: tuple[int, ...], shard: Callable[[Any], np.ndarray]
) -> jax.Array:
    with jax.ensure_compile_time_eval():
        return jax.make_array_from_callback(shape, sharding, shard)
