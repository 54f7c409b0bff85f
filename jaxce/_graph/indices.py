"""How an op is given its graph: as arrays of node ids, or prepared on the host."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.arrays import MAX_COUNT, AnyArray, in_range, is_beyond, is_integer, is_symbolic
from jaxce._core.checks import ArrayLike, as_indices, as_int, concrete, culprit
from jaxce._sweep.segments import make_bundles


def as_index(name: str, value: ArrayLike) -> AnyArray:
    """Checks an array of node ids."""
    index = as_indices(name, value)
    if is_integer(index):
        return index
    raise TypeError(
        f"{name} must hold integer node ids, got dtype {index.dtype}. Cast it with .astype(int)."
    )


def as_node_count(name: str, value: int | None) -> int:
    """Checks a number of nodes, which under `jax.export` may be symbolic."""
    if value is not None and is_symbolic(value):
        return value
    count = as_int(name, value, minimum=0)
    if count > MAX_COUNT:
        raise ValueError(
            f"{name} is {count}, but a graph may have at most 2**31 - 1 nodes. "
            "Split the nodes into blocks, and call the op for each."
        )
    return count


def count_nodes(nodes: Mapping[str, AnyArray]) -> int | None:
    """The number of rows that all of `nodes` have, or None if there are no arrays."""
    rows = {name: as_node_count(f"len({name})", x.shape[0]) for name, x in nodes.items()}
    if len(set(rows.values())) > 1:
        found = ", ".join(f"{name} has {n}" for name, n in rows.items())
        raise ValueError(
            f"The arrays must each have a row for every node, but {found}. "
            "Let message_fn close over an array that is not per node."
        )
    return next(iter(rows.values()), None)


def fit_int32(index: AnyArray) -> AnyArray:
    """Makes host indices int32. Left to `jit`, 2**32 would wrap around to node 0."""
    if not isinstance(index, np.ndarray) or index.itemsize <= 4:
        return index
    narrow = index.astype(np.int32)
    return np.where(narrow == index, narrow, -1)


def check_senders(
    senders: AnyArray, receivers: AnyArray, num_senders: int, num_receivers: int, source: str
) -> None:
    """Raises if a real edge has a concrete sender out of range. `source` says what set it."""
    known_senders, known_receivers = concrete(senders), concrete(receivers)
    if known_senders is None or known_receivers is None or is_symbolic(num_senders, num_receivers):
        return
    bad = in_range(known_receivers, num_receivers) & ~in_range(known_senders, num_senders)
    if bad.any():
        raise ValueError(
            f"senders must be in [0, {num_senders}), {source}, got "
            f"{culprit(known_senders, bad)}. "
            "To mark an edge as padding, give it receiver -1."
        )


def check_receivers(receivers: AnyArray, assumed: int, argument: str) -> bool:
    """Raises if a receiver lies beyond a number of nodes that was only `assumed` from the senders.

    Returns whether it could tell. The error asks for `argument`.
    """
    known = concrete(receivers)
    if known is None or is_symbolic(assumed):
        return False
    beyond = is_beyond(known, assumed)
    if beyond.any():
        raise ValueError(
            f"receivers holds {culprit(known, beyond)}, but without {argument} the graph is taken "
            f"to have {assumed} receiving nodes, as many as send. Pass {argument}, the number of "
            "receiving nodes. Any receiver beyond that is padding, and so is a negative one."
        )
    return True


def on_host(user: str, name: str, array: AnyArray) -> np.ndarray:
    """`array` in NumPy. An error names its `user`."""
    known = concrete(array)
    if isinstance(known, np.ndarray):
        return known
    raise TypeError(
        f"{user} is built on the host, but {name} is traced or spans processes. Build it outside "
        "jit from NumPy arrays. For a graph that changes, pass the indices to the op."
    )


def ends_on_host(user: str, senders: ArrayLike, receivers: ArrayLike) -> list[np.ndarray]:
    """Checks the two index arrays from which their `user` is built."""
    given = {"senders": senders, "receivers": receivers}
    ends = [on_host(user, name, as_index(name, x)) for name, x in given.items()]
    if ends[0].ndim != 1 or ends[0].shape != ends[1].shape:
        raise ValueError(
            "senders and receivers must both have shape [edges], "
            f"got {ends[0].shape} and {ends[1].shape}."
        )
    return ends


class PreparedGraph:
    """A graph that stands for an op's index arguments and its `out_size`."""

    _called: ClassVar[str]
    """What errors call it."""

    _senders: jax.Array
    _receivers: jax.Array
    _sizes: tuple[int, int, int]
    """The numbers of senders, of receivers and of edges."""

    @property
    def senders(self) -> jax.Array:
        """Each edge's sender, in the order that per-edge arrays have."""
        return self._senders

    @property
    def receivers(self) -> jax.Array:
        """Each edge's receiver, in that order. One out of range marks padding."""
        return self._receivers

    def _checked(
        self, senders: ArrayLike, receivers: ArrayLike, num_senders: int, num_receivers: int | None
    ) -> tuple[np.ndarray, np.ndarray, int, int]:
        """The constructor's arguments, with the indices as int32 on the host."""
        senders, receivers = ends_on_host(self._called, senders, receivers)
        if len(senders) > MAX_COUNT:
            raise ValueError(
                f"{self._called} holds at most 2**31 - 1 edges, got {len(senders)}. "
                "Pass the indices themselves, split over devices."
            )
        num_senders = as_node_count("num_senders", num_senders)
        if num_receivers is None:
            num_receivers = num_senders
            check_receivers(receivers, num_receivers, "num_receivers")
        num_receivers = as_node_count("num_receivers", num_receivers)
        check_senders(senders, receivers, num_senders, num_receivers, "as num_senders says")
        senders, receivers = (np.asarray(fit_int32(x), np.int32) for x in (senders, receivers))
        return senders, receivers, num_senders, num_receivers

    def _check_whole(self) -> None:
        if self._receivers.shape != self._sizes[2:]:
            raise ValueError(
                f"{self._called} of {self._sizes[2]} edges arrived with shape "
                f"{self._receivers.shape}. "
                "vmap cannot map it, nor shard_map split it: pass senders and receivers there."
            )

    def _check_sizes(
        self, senders: Mapping[str, int | None], receivers: Mapping[str, int | None]
    ) -> int:
        """Checks the node counts that a call gives, by name, and returns `num_receivers`."""
        ends = zip(
            ("num_senders", "num_receivers"), self._sizes, (senders, receivers), strict=False
        )
        for field, own, given in ends:
            for name, size in given.items():
                if size is not None and as_node_count(name, size) != own:
                    raise ValueError(
                        f"The {type(self).__name__} has {field}={own}, which disagrees with "
                        f"{name}, {size}. "
                        "Build it with the sizes of the node arrays, and leave out_size out."
                    )
        return self._sizes[1]


class Adjacency(PreparedGraph):
    """A fixed graph, sorted once so that sums and means over it are faster in both passes.

    Any graph op takes it in place of its index arguments and `out_size`. Per-edge arrays stay in
    the order of the indices given here. It is a pytree, to be passed through `jit` as an argument.
    Its shapes depend on the graph, so each graph compiles anew.

    Args:
      senders: Concrete integer node ids, `[E]`, in `[0, num_senders)` on every real edge.
      receivers: Concrete integer node ids, `[E]`. A negative one marks padding, and so does one
        beyond a `num_receivers` that you pass.
      num_senders: The number of sending nodes.
      num_receivers: The number of receiving nodes. By default `num_senders`.

    Attributes:
      senders: `[E]`, as given, in int32.
      receivers: `[E]`, likewise.

    Examples:
      >>> adjacency = jaxce.graph.Adjacency([0, 1, 2], [1, 1, 0], num_senders=3)
      >>> jax.jit(jaxce.graph.send_u_recv)(jnp.array([1.0, 2.0, 4.0]), adjacency).tolist()
      [4.0, 3.0, 0.0]
    """

    _called = "An Adjacency"

    def __init__(
        self,
        senders: ArrayLike,
        receivers: ArrayLike,
        *,
        num_senders: int,
        num_receivers: int | None = None,
    ) -> None:
        senders, receivers, num_senders, num_receivers = self._checked(
            senders, receivers, num_senders, num_receivers
        )
        real = np.asarray(in_range(receivers, num_receivers))
        bundles = make_bundles(receivers, senders, real), make_bundles(senders, receivers, real)
        arrays = senders, receivers, bundles
        with jax.ensure_compile_time_eval():  # A graph that is built under jit stays concrete.
            self._senders, self._receivers, self._bundles = jax.tree.map(jnp.array, arrays)
        self._sizes = num_senders, num_receivers, len(senders)

    def __repr__(self) -> str:
        return "Adjacency(num_senders={}, num_receivers={}, {} edges)".format(*self._sizes)

    def _flatten(self) -> tuple[tuple, tuple[int, int, int]]:
        return (self._senders, self._receivers, self._bundles), self._sizes

    @classmethod
    def _unflatten(cls, sizes: tuple[int, int, int], arrays: tuple) -> "Adjacency":
        adjacency = object.__new__(cls)
        adjacency._senders, adjacency._receivers, adjacency._bundles = arrays
        adjacency._sizes = sizes
        return adjacency


jax.tree_util.register_pytree_node(Adjacency, Adjacency._flatten, Adjacency._unflatten)


def read_graph(
    indices: Mapping[str, ArrayLike | PreparedGraph | None],
) -> tuple[dict[str, AnyArray], PreparedGraph | None]:
    """Checks an op's index arguments, the first of which may be a prepared graph for them all."""
    first, *others = indices.values()
    if not isinstance(first, PreparedGraph):
        arrays = {}
        for name, value in indices.items():
            if value is None or isinstance(value, PreparedGraph):
                raise TypeError(
                    f"{name} must be an array of node ids, got {value}. "
                    "Pass every index array, or one Adjacency or Partition in place of them all."
                )
            arrays[name] = as_index(name, value)
        return arrays, None
    if any(other is not None for other in others):
        raise TypeError(f"{first._called} holds the receivers too, so leave that argument out.")
    first._check_whole()
    own = {"senders": first.senders, "receivers": first.receivers}
    return {name: own[name] for name in indices}, first
