"""What the graphs that are prepared on the host share, and how an op reads one for its indices."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import numpy as np

from jaxce._core.checks import MAX_COUNT, AnyArray, ArrayLike, concrete
from jaxce._graph.checks import as_index, as_node_count, check_senders, fit_int32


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
        senders, receivers = (
            self._on_host("senders", senders),
            self._on_host("receivers", receivers),
        )
        if senders.ndim != 1 or senders.shape != receivers.shape:
            raise ValueError(
                "senders and receivers must both have shape [edges], "
                f"got {senders.shape} and {receivers.shape}."
            )
        if len(senders) > MAX_COUNT:
            raise ValueError(
                f"{self._called} holds at most 2**31 - 1 edges, got {len(senders)}. "
                "Pass the indices themselves, split over devices."
            )
        num_senders = as_node_count("num_senders", num_senders)
        if num_receivers is None:
            num_receivers = num_senders
        num_receivers = as_node_count("num_receivers", num_receivers)
        check_senders(senders, receivers, num_senders, num_receivers, "as num_senders says")
        senders, receivers = (np.asarray(fit_int32(x), np.int32) for x in (senders, receivers))
        return senders, receivers, num_senders, num_receivers

    def _on_host(self, name: str, value: ArrayLike) -> np.ndarray:
        index = concrete(as_index(name, value))
        if isinstance(index, np.ndarray):
            return index
        raise TypeError(
            f"{self._called} sorts its edges on the host, but {name} is traced or spans processes. "
            "Build it outside jit from NumPy arrays, or pass the indices to the op."
        )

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
