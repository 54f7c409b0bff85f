"""Gives each device the edges into its nodes, and plans which rows travel. All on the host."""

import collections
from typing import NamedTuple

import numpy as np

from jaxce._core.checks import MAX_COUNT, in_range


class Round(NamedTuple):
    """One permutation of the devices, in which each sends at most one message.

    Attributes:
      rows: The length of every message. Shorter ones are padded.
      pairs: Each message's source and destination.
    """

    rows: int
    pairs: tuple[tuple[int, int], ...]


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


def regroup(receivers: np.ndarray, num_receivers: int, devices: int) -> np.ndarray:
    """`[devices, slots]`: the positions of the edges into each block of receivers, and then -1."""
    real = np.flatnonzero(in_range(receivers, num_receivers))
    owners = receivers[real] // max(num_receivers // devices, 1)
    counts = np.bincount(owners, minlength=devices)
    slots = max(int(counts.max()), 1)
    # An array in the caller's order must never have the right length by chance.
    slots += devices * slots == len(receivers)
    if devices * slots > MAX_COUNT:
        raise ValueError(
            f"A Partition holds at most 2**31 - 1 edges, but {devices} devices that are each "
            f"padded to {slots} have more. Renumber the nodes so that the blocks get as many."
        )
    order = np.full((devices, slots), -1, np.int32)
    # NumPy sorts integers of up to 16 bits in linear time.
    by_owner = np.argsort(owners.astype(np.min_scalar_type(devices)), kind="stable")
    order[np.arange(slots) < counts[:, None]] = real[by_owner]
    return order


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
