"""The minimum or maximum of fixed messages, and a quick way to find the edges that hold it."""

import math

import jax
from jax import lax

from jaxce._core.checks import is_floating
from jaxce._graph.chunk_sizes import chunk_sizes
from jaxce._graph.edges import At, Edges
from jaxce._graph.fixed.messages import Features, Message
from jaxce._graph.sweep import sweep
from jaxce._graph.winners import MinOrMax, Winners, pack, peak_of_devices, same, stored, with_ties


def find_peak(edges: Edges, message: Message, op: MinOrMax, features: Features) -> jax.Array:
    """The extreme of each node's messages, over the edges of every device."""
    local = sweep(edges, message, message.inputs(features), At.RECEIVER, op)
    return peak_of_devices(edges.axes, op, local)


def compare_with_peak(
    edges: Edges, message: Message, op: MinOrMax, split_ties: bool, features: Features
) -> Winners[jax.Array]:
    """Finds the extremes in one pass, and in a second the `repeatable` messages that equal them."""
    width = max(math.prod(array.shape[1:]) for array in features)
    one_chunk = chunk_sizes(edges, width)["cpu"] == edges.count
    features = [_pinned(array, one_chunk) if is_floating(array) else array for array in features]
    peak = find_peak(edges, message, op, features)
    marks = sweep(
        edges,
        lambda peak, *rows: pack(same(message(*rows), peak)),
        [(At.RECEIVER, peak), *message.inputs(features)],
        At.EDGE,
    )
    return with_ties(edges, split_ties, peak, marks)


def _pinned(array: jax.Array, one_chunk: bool) -> jax.Array:
    """Makes every later pass read the very same `array`, and not compute its own.

    On a CPU `stored` makes a copy, which a pass over several chunks does not need: the operands of
    a loop are in memory anyway.
    """
    if one_chunk:
        return stored(array)[0]
    return lax.platform_dependent(array, cpu=lambda a: a, default=lax.optimization_barrier)
