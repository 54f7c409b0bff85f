"""Refuses a message function whose random numbers would repeat in each chunk or on each device."""

from collections.abc import Callable, Sequence

import jax

from jaxce._core.draws import Draw, may_span_rows, spans_rows
from jaxce._sharding.graph_rules import EDGES
from jaxce._sharding.placement import Placement


def checked_sizes(
    sizes: dict[str, int],
    count: int,
    placement: Placement,
    varying_axes: frozenset[str],
    draws_for: Callable[[int], Sequence[Draw]],
    traced_size: int,
) -> dict[str, int]:
    """Returns chunk sizes with which no draw repeats, or raises.

    Args:
      sizes: The chunk size by platform.
      count: The edges on a device.
      placement: Where the edges lie.
      varying_axes: The axes of the caller's `shard_map` along which the rows are typed as varying.
      draws_for: Traces the function for a number of edges, and returns its draws.
      traced_size: A number for which it has been traced already.
    """
    several_chunks = sizes.get(jax.default_backend(), sizes["default"]) < count
    manual = varying_axes.intersection(placement.nontrivial(placement.manual_axes(EDGES)))

    def repeats(draw: Draw) -> bool:
        # Inside shard_map the caller may have given each device a key of its own.
        shared = not manual <= draw.keys.manual_axis_type.varying
        return several_chunks or placement.shards(EDGES) > 1 or shared

    def along_edges(counted: Callable[[Draw], bool]) -> bool:
        def suspects(size: int) -> list[Draw]:
            # A chunk holds only its own edges' keys and ids, so no other chunk draws from them.
            return [draw for draw in draws_for(size) if counted(draw) and not draw.from_ids]

        draws = suspects(traced_size)
        if not draws:
            return False
        try:
            more = suspects(2 * traced_size)
        except (TypeError, ValueError, AssertionError):  # The function expects one chunk size.
            return may_span_rows(draws, traced_size)
        return spans_rows(draws, more)

    if along_edges(repeats):
        where = "in each chunk of edges" if several_chunks else "on each device"
        raise ValueError(
            "message_fn draws random numbers for many edges from one key, as a dropout layer does, "
            f"so the same numbers would repeat {where}. Give each edge a key: pass "
            "edges=jax.random.split(key, len(senders)), alone or in a pytree, and jax.vmap the "
            "draw over those keys."
        )
    # One chunk is right on this platform, and the program may yet be compiled for another.
    if not several_chunks and min(sizes.values()) < count and along_edges(lambda _: True):
        return dict.fromkeys(sizes, count)
    return sizes


def check_batch_draws(
    draws_for: Callable[[int], Sequence[Draw]], size: int, shards: int, manual: frozenset[str]
) -> None:
    """Raises if a draw has an axis of examples, and the same key on devices with other examples.

    Args:
      draws_for: Traces the function for a number of examples, and returns its draws. One counts as
        `from_ids` if its keys read an array with the batch.
      size: The examples that the caller holds.
      shards: Into how many pieces the engine cuts them.
      manual: The axes along which the caller's `shard_map` has cut them already.
    """

    def repeated(examples: int) -> list[int]:
        return [
            draw.keys.size * draw.per_key * draw.versions
            for draw in draws_for(examples)
            if (shards > 1 and not draw.from_ids)
            or not manual <= draw.keys.manual_axis_type.varying
        ]

    amounts = repeated(size)
    if not amounts:
        return
    try:
        spans_batch = sum(amounts) != sum(repeated(size // shards if shards > 1 else 2 * size))
    except (TypeError, ValueError, AssertionError):  # The function expects one size of batch.
        spans_batch = any(amount % size == 0 for amount in amounts)
    if spans_batch:
        raise ValueError(
            "message_fn draws random numbers for many examples from one key, so the same numbers "
            "would repeat on each device along batch_axis_name. Give each edge and example a key: "
            "pass edges=jax.random.split(jax.random.key(seed), (len(senders), batch)), alone or "
            "in a pytree, and jax.vmap the draw over both axes."
        )
