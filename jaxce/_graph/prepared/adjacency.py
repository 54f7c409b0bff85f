"""A fixed graph, sorted once on the host."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.checks import ArrayLike, in_range
from jaxce._graph.edges import SortedEdges
from jaxce._graph.prepared.bundles import make_bundles
from jaxce._graph.prepared.graph import PreparedGraph


class Adjacency(PreparedGraph):
    """A fixed graph, sorted once so that sums and means over it are faster in both passes.

    Any graph op takes it in place of its index arguments and `out_size`. Per-edge arrays stay in
    the order of the indices given here. It is a pytree, to be passed through `jit` as an argument.
    Its shapes depend on the graph, so each graph compiles anew.

    Args:
      senders: Concrete integer node ids, `[E]`, in `[0, num_senders)` on every real edge.
      receivers: Concrete integer node ids, `[E]`. One outside `[0, num_receivers)` marks padding.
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


jax.tree_util.register_pytree_node(Adjacency, Adjacency._flatten, Adjacency._unflatten)
