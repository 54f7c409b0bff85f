"""Refuses a message function whose result would depend on how the edges fall into chunks.

That is one which combines its edges, as batch normalisation does, or which draws random numbers
for many edges from one key. The same goes for the examples of a batch that is split. One trace
cannot tell an axis of edges from an axis of features. So the function is traced for two numbers of
edges, and a step is along the edges if its size differs between the two.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval as pe

from jaxce._core.arrays import is_inexact
from jaxce._graph.message_function import ADVICE_ON_BATCHES, CheckedFunction
from jaxce._mesh.graph_rules import BATCH, EDGES
from jaxce._mesh.placement import is_typed
from jaxce._sweep.draws import Draw, find_draws, may_span_rows, spans_rows
from jaxce._sweep.tracing import Traced

_OTHER_SIZE = 840  # Any small number divides it, and no layer is likely to be that wide.
_ACCUMULATING = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "top_k", "sort", "fft")
_DECOMPOSING = ("qr", "geqrf", "svd", "eigh", "cholesky", "lu", "triangular_solve")


def checked_sizes(
    function: CheckedFunction,
    first: int,
    sizes: dict[str, int],
    count: int | None,
    ids: Sequence[bool],
) -> dict[str, int]:
    """Returns a chunk size for each platform with which the edges stay apart, or raises.

    Args:
      function: The message function.
      first: A number of edges for which it can be traced.
      sizes: The chunk size that each platform would like.
      count: The edges on a device, or None if they are all one chunk on every device.
      ids: Which arrays may hold a different key or id for every edge.
    """
    others = [*(set(sizes.values()) - {first}), _OTHER_SIZE + (first == _OTHER_SIZE), 2 * first]
    traces = _two_traces(function.trace, first, others)
    if step := _mixing_step(traces, first):
        raise ValueError(
            f"message_fn combines its edges with {step}, as batch normalisation does, "
            "but it sees only a chunk of them at a time. Compute that statistic outside, with "
            "jax.numpy or segment_reduce, and let message_fn close over it or get it among the "
            "nodes. To end a loop, test (error > tolerance).any()."
        )
    if count is None:
        return sizes

    placement, backend = function.placement, jax.default_backend()
    several_chunks = sizes.get(backend, sizes["gpu"]) < count
    manual = function.axes.intersection(placement.nontrivial(placement.manual_axes(EDGES)))

    def repeats(draw: Draw) -> bool:
        # Inside shard_map the caller may have given each device a key of its own.
        shared = not manual <= draw.keys.manual_axis_type.varying
        return several_chunks or placement.shards(EDGES) > 1 or shared

    # A chunk holds only its own edges' keys and ids, so no other chunk draws from them.
    if _draws_span(traces, first, ids, lambda draw: repeats(draw) and not draw.from_ids):
        where = "in each chunk of edges" if several_chunks else "on each device"
        raise ValueError(
            "message_fn draws random numbers for many edges from one key, as a dropout layer does, "
            f"so the same numbers would repeat {where}. Give each edge a key: pass "
            "edges=jax.random.split(key, len(senders)), alone or in a pytree, and jax.vmap the "
            "draw over those keys."
        )
    # One chunk is right on this platform, and the program may yet be compiled for another.
    if min(sizes.values()) < count and _draws_span(traces, first, ids, lambda d: not d.from_ids):
        return dict.fromkeys(sizes, count)
    return sizes


def check_examples(function: CheckedFunction, edges: int) -> None:
    """Raises if the function would give other results on one device's share of the batch."""
    placement, batch, share = function.placement, function.batch, function.share
    manual = placement.nontrivial(placement.manual_axes(BATCH))
    if batch is None or (share == batch and not manual):
        return

    def trace_for(examples: int) -> Traced:
        return function.trace(edges, examples, typed_ids=True)

    traces = [trace_for(share), trace_for(batch)]
    if share == batch:
        traces = _two_traces(trace_for, share, [2 * share])
    elif step := _mixing_step(traces, share):
        raise ValueError(f"message_fn combines its examples with {step}. {ADVICE_ON_BATCHES}")
    # Unless JAX checks the types, none says whether the devices' keys differ.
    untold, differing = share < batch or not is_typed(manual), function.axes.intersection(manual)

    def repeats(draw: Draw) -> bool:
        return (untold and not draw.from_ids) or not differing <= draw.keys.manual_axis_type.varying

    if _draws_span(traces, share, function.batched, repeats):
        raise ValueError(
            "message_fn draws random numbers for many examples from one key, so the same numbers "
            "would repeat on each device along batch_axis_name. Give each edge and example a key: "
            "pass edges=jax.random.split(jax.random.key(seed), (len(senders), batch)), alone or "
            "in a pytree, and jax.vmap the draw over both axes."
        )


def _two_traces(
    trace_for: Callable[[int], Traced], first: int, others: Sequence[int]
) -> list[Traced]:
    """The trace for `first`, and for the first of the `others` that the function accepts."""
    for size in others:
        try:
            return [trace_for(first), trace_for(size)]
        except (TypeError, ValueError, AssertionError):  # The function expects one size.
            continue
    return [trace_for(first)]


def _draws_span(
    traces: Sequence[Traced], first: int, ids: Sequence[bool], counted: Callable[[Draw], bool]
) -> bool:
    """Whether a `counted` draw has the axis in which the `traces` differ, or seems to in one."""
    every = (find_draws(x.steps.jaxpr, len(x.closed_over), ids) for x in traces)
    draws = [list(filter(counted, found)) for found in every]
    return spans_rows(*draws) if len(draws) == 2 else may_span_rows(draws[0], first)


def _mixing_step(traces: Sequence[Traced], first: int) -> str | None:
    """The name of a step that combines the entries of the axis in which the `traces` differ."""
    one, other = (_combining_steps(x.steps.jaxpr) for x in (traces[0], traces[-1]))
    names = [name for name, _ in (other - one if first == 1 else other ^ one)]
    return max(names, default=None)


def _combining_steps(jaxpr: core.Jaxpr) -> set[tuple[str, float]]:
    """The steps on which the results depend that combine floats, and how many each combines."""
    # A print has no results, and would keep alive whatever it shows.
    silent = jaxpr.replace(eqns=[step for step in jaxpr.eqns if step.outvars])
    return set(_visit(pe.dce_jaxpr(silent, True, instantiate=True)[0]))


def _visit(jaxpr: core.Jaxpr) -> Iterator[tuple[str, float]]:
    for step in jaxpr.eqns:
        if count := _combined(step):
            yield step.primitive.name, count
        inner = set().union(*map(_combining_steps, core.jaxprs_in_params(step.params)))
        if step.primitive.name == "while":
            # As a test for the end of a loop, the largest error says what `any` would.
            body = _combining_steps(step.params["body_jaxpr"].jaxpr)
            inner = body | {x for x in inner if x[0] not in ("reduce_max", "reduce_min")}
        yield from inner


def _combined(step: core.JaxprEqn) -> float:
    """How many floating entries one result of `step` combines, or 0 if it is no such step."""
    name, params = step.primitive.name, step.params
    types: list[Any] = [x.aval for x in step.invars]
    if name == "scan":  # It combines its steps in a carry, unless that has an entry for each.
        pairs: Any = zip((x.aval for x in step.outvars), params["jaxpr"].out_avals, strict=True)
        carried = [x for stacked, x in pairs if stacked.ndim == x.ndim and is_inexact(x)]
        return params["length"] * any(params["length"] not in x.shape for x in carried)
    if not any(hasattr(t, "dtype") and is_inexact(t) for t in types):
        return 0
    if name == "div" and isinstance(step.invars[1], core.Literal):  # As in the gradient of a mean.
        return int(np.abs(np.nan_to_num(step.invars[1].val)).max())
    shape = types[0].shape
    if name.startswith(("scatter-", "scatter_")):
        numbers = params["dimension_numbers"]
        updates = math.prod(types[1].shape[:-1])
        updates //= max(math.prod(shape[axis] for axis in numbers.operand_batching_dims), 1)
        # As in `x.at[arange(len(x)), ids]`, the array may have entries of its own for each update.
        indexed = [shape[axis] for axis in numbers.scatter_dims_to_operand_dims]
        return updates / max(math.prod(indexed), 1) if len(indexed) > 1 else updates
    if name == "conv_general_dilated":  # `vmap` makes each example a group of features.
        inputs = math.prod(shape[axis] for axis in params["dimension_numbers"].lhs_spec[1:])
        return inputs // params["feature_group_count"]
    if name == "dot_general":
        axes = params["dimension_numbers"][0][0]
    elif name == "approx_top_k":
        axes = [params["reduction_dimension"]]
    elif name.startswith("reduce_window"):
        axes = [i for i, length in enumerate(params["window_dimensions"]) if length > 1]
    elif name.startswith(("reduce", "argm")):
        axes = params.get("axes", params.get("dimensions", ()))
    elif name == "pad":  # `associative_scan` interleaves its partial results in this way.
        axes = [i for i, (_, _, between) in enumerate(params["padding_config"]) if between]
    elif name in _ACCUMULATING:
        axes = [params.get("axis", params.get("dimension", -1))]
    else:
        axes = [-2, -1] if name in _DECOMPOSING else []
    return math.prod(shape[axis] for axis in axes) if axes else 0
