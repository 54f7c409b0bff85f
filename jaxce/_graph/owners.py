"""Chooses a device for each node, so that few edges join two devices. It all runs on the host."""

import itertools
from collections.abc import Sequence

import numpy as np

_ANGLES = np.linspace(0, np.pi, 48, endpoint=False)
_SAMPLE = 8192  # The points of each set by which the direction of a cut is judged.
_REACH = 0.02  # The assumed length of an edge, as a share of the spread of the points.


def by_position(sets: Sequence[np.ndarray], devices: int) -> list[np.ndarray]:
    """Each point's device. Every set of points is divided evenly, and all by nearly the same cuts.

    It cuts the points in two, in proportion to the devices on each side, and then each side again.
    """
    owners = [np.zeros(len(points), np.int32) for points in sets]
    rng = np.random.default_rng(0)

    def divide(members: list[np.ndarray], points: list[np.ndarray], first: int, count: int) -> None:
        if count == 1 or not any(map(len, members)):
            for owner, ids in zip(owners, members, strict=True):
                owner[ids] = first
            return
        left = count // 2
        samples = [x[rng.integers(len(x), size=_SAMPLE)] if len(x) > _SAMPLE else x for x in points]
        direction = _best_direction([x for x in samples if len(x)], left / count)
        lowest = [_lowest(x @ direction, len(x) * left // count) for x in points]
        sides = (lowest, first, left), ([~x for x in lowest], first + left, count - left)
        for chosen, start, share in sides:
            side = [x[flags] for x, flags in zip(members, chosen, strict=True)]
            divide(side, [x[flags] for x, flags in zip(points, chosen, strict=True)], start, share)

    members = [np.arange(len(points), dtype=np.int32) for points in sets]
    divide(members, _on_principal_axes(sets), 0, devices)
    return owners


def _on_principal_axes(sets: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The points in their three widest directions, so that it is no matter how they are turned."""
    every = np.concatenate(sets, dtype=np.float64)
    every -= np.median(every, 0) if len(every) else 0
    every /= np.abs(every).max(initial=0) or 1
    every = every @ np.linalg.eigh(every.T @ every)[1][:, -3:]
    return np.split(every.astype(np.float32), np.cumsum([len(x) for x in sets[:-1]], dtype=int))


def _best_direction(sets: Sequence[np.ndarray], share: float) -> np.ndarray:
    """The direction along which to cut off that `share` of each set.

    Each set is cut at a place of its own. A point that lies between those places, or near one, is
    likely to be in a halo, so the best direction has the fewest such points.
    """
    axes = np.eye(sets[0].shape[1], dtype=np.float32)
    turns = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1).astype(np.float32)
    planes = [turns @ np.stack(pair) for pair in itertools.combinations(axes, 2)]
    directions = np.concatenate([axes, *planes, *(-x for x in planes if share != 0.5)])
    along = [directions @ points.T for points in sets]
    cuts = np.array([np.partition(x, k := int(share * x.shape[1]))[:, k] for x in along])
    reach = _REACH * max(x.std(1).max() for x in along)
    low, high = cuts.min(0)[:, None] - reach, cuts.max(0)[:, None] + reach
    return directions[np.argmin(sum(((low <= x) & (x <= high)).mean(1) for x in along))]


def _lowest(values: np.ndarray, count: int) -> np.ndarray:
    """Flags the `count` lowest `values`. Of equal ones it takes the first, on every machine."""
    if not count:
        return np.zeros(len(values), bool)
    border = np.partition(values, count - 1)[count - 1]
    lowest = values < border
    lowest[np.flatnonzero(values == border)[: count - lowest.sum()]] = True
    return lowest


def by_edges(senders: np.ndarray, receivers: np.ndarray, nodes: int, devices: int) -> np.ndarray:
    """Each node's device, from METIS. Each device gets a like share of the nodes and the edges."""
    try:
        import pymetis
    except ImportError as error:
        raise ImportError(
            "NodeLayout.by_edges needs METIS, which is optional. Run `pip install pymetis`, or use "
            "NodeLayout.by_position, or pass NodeLayout the owners from another partitioner."
        ) from error
    apart = senders != receivers
    if nodes <= devices or not apart.any():
        return np.arange(nodes) * devices // max(nodes, 1)

    # METIS takes each pair of neighbours once in each direction, in the order of the first of them.
    one, other = senders[apart].astype(np.int64), receivers[apart].astype(np.int64)
    pairs = np.concatenate([one << 32 | other, other << 32 | one])
    pairs.sort()
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    starts = np.searchsorted(pairs, np.arange(nodes + 1) << 32)
    # It balances one weight, so the nodes and the edges each make up half of that.
    own = max(round(len(receivers) / nodes), 1)
    # A hub that outweighed a device's share would let METIS crowd the other nodes together.
    weights = np.minimum(own + np.bincount(receivers, minlength=nodes), own * nodes // devices)
    neighbours = pymetis.CSRAdjacency(starts, pairs & 0xFFFFFFFF)
    found = pymetis.part_graph(devices, neighbours, vweights=weights, recursive=False)
    return np.asarray(found.vertex_part)
