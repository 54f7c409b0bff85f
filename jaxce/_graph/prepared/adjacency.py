"""A fixed graph, prepared once on the host, and how an op reads it in place of its indices."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.checks import MAX_COUNT, AnyArray, ArrayLike, concrete, in_range
from jaxce._graph.checks import as_index, as_node_count, check_senders, fit_int32
from jaxce._graph.edges import SortedEdges
from jaxce._graph.prepared.bundles import make_bundles


class Adjacency:
    """A fixed graph, sorted once so that sums and means over it are faster in both passes.

    Any graph op takes it in place of its index arguments and `out_size`. Per-edge arrays stay in
    the order of the indices given here. It is a pytree, to be passed through `jit` as an argument.
    Its shapes depend on the graph, so each graph compiles anew.

    Args:
      senders: Concrete integer node ids, `[E]`, in `[0, num_senders)` on every real edge.
      receivers: Concrete integer node ids, `[E]`. One outside `[0, num_receivers)` marks padding.
      num_senders: The number of sending nodes.
      num_receivers: The number of receiving nodes. By default `num_senders`.

    Examples:
      >>> adjacency = jaxce.graph.Adjacency([0, 1, 2], [1, 1, 0], num_senders=3)
      >>> jax.jit(jaxce.graph.send_u_recv)(jnp.array([1.0, 2.0, 4.0]), adjacency).tolist()
      [4.0, 3.0, 0.0]
    """

    def __init__(
        self,
        senders: ArrayLike,
        receivers: ArrayLike,
        *,
        num_senders: int,
        num_receivers: int | None = None,
    ) -> None:
        senders, receivers = _on_host("senders", senders), _on_host("receivers", receivers)
        if senders.ndim != 1 or senders.shape != receivers.shape:
            raise ValueError(
                "senders and receivers must both have shape [edges], "
                f"got {senders.shape} and {receivers.shape}."
            )
        if len(senders) > MAX_COUNT:
            raise ValueError(
                f"An Adjacency holds at most 2**31 - 1 edges, got {len(senders)}. "
                "Pass the indices themselves, split over devices."
            )
        num_senders = as_node_count("num_senders", num_senders)
        if num_receivers is None:
            num_receivers = num_senders
        num_receivers = as_node_count("num_receivers", num_receivers)
        check_senders(senders, receivers, num_senders, num_receivers, "as num_senders says")

        real = np.asarray(in_range(receivers, num_receivers))
        senders, receivers = (np.asarray(fit_int32(x), np.int32) for x in (senders, receivers))
        arrays = (
            senders,
            receivers,
            SortedEdges(
                by_sender=make_bundles(senders, receivers, real),
                by_receiver=make_bundles(receivers, senders, real),
            ),
        )
        with jax.ensure_compile_time_eval():  # A graph that is built under jit stays concrete.
            self._senders, self._receivers, self._sorted = jax.tree.map(jnp.array, arrays)
        self._sizes = num_senders, num_receivers, len(senders)

    def __repr__(self) -> str:
        return "Adjacency(num_senders={}, num_receivers={}, {} edges)".format(*self._sizes)

    def _flatten(self) -> tuple[tuple, tuple[int, int, int]]:
        return (self._senders, self._receivers, self._sorted), self._sizes

    @classmethod
    def _unflatten(cls, sizes: tuple[int, int, int], arrays: tuple) -> "Adjacency":
        adjacency = object.__new__(cls)
        adjacency._senders, adjacency._receivers, adjacency._sorted = arrays
        adjacency._sizes = sizes
        return adjacency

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
                        f"The Adjacency has {field}={own}, which disagrees with {name}, {size}. "
                        "Build it with the sizes of the node arrays, and leave out_size out."
                    )
        return self._sizes[1]


jax.tree_util.register_pytree_node(Adjacency, Adjacency._flatten, Adjacency._unflatten)


def read_graph(
    indices: Mapping[str, ArrayLike | Adjacency | None],
) -> tuple[dict[str, AnyArray], Adjacency | None]:
    """Checks an op's index arguments, the first of which may be an `Adjacency` for them all."""
    first, *others = indices.values()
    if not isinstance(first, Adjacency):
        arrays = {}
        for name, value in indices.items():
            if value is None or isinstance(value, Adjacency):
                raise TypeError(
                    f"{name} must be an array of node ids, got {value}. "
                    "Pass every index array, or one Adjacency in place of them all."
                )
            arrays[name] = as_index(name, value)
        return arrays, None
    if any(other is not None for other in others):
        raise TypeError("An Adjacency holds the receivers too, so leave that argument out.")
    if first._receivers.shape != first._sizes[2:]:
        raise ValueError(
            f"An Adjacency of {first._sizes[2]} edges arrived with shape {first._receivers.shape}. "
            "vmap cannot map it, nor shard_map split it: pass senders and receivers there."
        )
    own = {"senders": first._senders, "receivers": first._receivers}
    return {name: own[name] for name in indices}, first


def _on_host(name: str, value: ArrayLike) -> np.ndarray:
    index = concrete(as_index(name, value))
    if isinstance(index, np.ndarray):
        return index
    raise TypeError(
        f"An Adjacency sorts its edges on the host, but {name} is traced or spans processes. "
        "Build it outside jit from NumPy arrays, or pass the indices to the op."
    )
