"""The front door: what every op on logits does, from the caller's arguments to its result."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.checks import ArrayLike, as_choice, as_implementation, as_int
from jaxce._logits.arguments import Arguments, Kind, columns_of, prepare
from jaxce._logits.call import Call
from jaxce._logits.extras import Extras
from jaxce._logits.lazy import LazyLogits
from jaxce._logits.op import Op
from jaxce._logits.options import Option, check_options, mask_option, weights_option
from jaxce._logits.passes import over_chunks
from jaxce._logits.placing import check_logits, place_call, warn_if_left_to_compiler
from jaxce._logits.reference import Whole
from jaxce._logits.results import Results, divide_or_zero, result_dims
from jaxce._logits.sources import Source
from jaxce._sharding.launch import launch, on_auto_axes
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName, Placement
from jaxce._sharding.varying import psum


def run(
    op: Op,
    logits: Mapping[str, ArrayLike | LazyLogits],
    options: Sequence[Option],
    *,
    axis: int = -1,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "none",
    extras: str | Iterable[str] = (),
    num_classes: int | None = None,
    chunk_size: int | None = None,
    implementation: str | None = None,
    class_axis_name: AxisName = None,
    batch_axis_name: BatchAxisName = None,
    mesh: AnyMesh | None = None,
) -> Any:
    """Checks a call, places it on the mesh, and runs it under `jit`.

    The checks are outside that `jit`, so that they can refuse bad values that are concrete. The
    keywords are those that the ops share, as `softmax_cross_entropy` describes them.

    Args:
      op: The op.
      logits: Its arrays of logits or `LazyLogits`, by the names that an error should give them.
      options: Its other arrays. One whose value is None is left out.
    """
    checked = [check_logits(name, value) for name, value in logits.items()]
    every = weights_option(weights), mask_option(mask), *options
    options = [option for option in every if option.value is not None]
    asked = extras if isinstance(extras, Iterable) and not isinstance(extras, str) else [extras]
    call, sources = place_call(
        checked,
        options,
        (class_axis_name, batch_axis_name, mesh),
        axis=axis,
        num_classes=num_classes,
        whole_rows=op.whole_rows,
        reduction=as_choice("reduction", reduction, ("none", "sum", "mean")),
        extras=frozenset(as_choice("each of extras", name, op.extras) for name in asked),
        chunk_size=None if chunk_size is None else as_int("chunk_size", chunk_size, minimum=1),
    )
    arguments = check_options(options, call)
    op.check(sources, arguments, call)
    function = _reference if as_implementation(implementation) == "reference" else _tuned
    if function is _tuned:
        warn_if_left_to_compiler(op, call, checked, class_axis_name, batch_axis_name)
    if op.is_reusable:
        return jax.jit(function, static_argnums=(0, 1))(op, call, sources, arguments)
    return jax.jit(functools.partial(function, op, call))(sources, arguments)


def _reference(op: Op, call: Call, sources: Sequence[Source], arguments: Arguments) -> Any:
    return op.reference(Whole(sources, arguments, call))


def _tuned(op: Op, call: Call, sources: Sequence[Source], arguments: Arguments) -> Any:
    def on(placement: Placement, sources: Sequence[Source], arguments: Arguments) -> Results:
        return _results(op, dataclasses.replace(call, placement=placement), sources, arguments)

    with jax.named_scope(type(op).__name__.lstrip("_")):
        if op.whole_rows:
            dims = result_dims(op.outputs(call), call)
            dims |= dict.fromkeys(call.extras - call.token_extras, P())
            results = on_auto_axes(call.placement, on, (sources, arguments), dims)
        else:
            results = _results(op, call, sources, arguments)
    results = {name: _in_callers_shape(name, x, call) for name, x in results.items()}
    if not call.extras:
        return op.deliver(results)
    return op.deliver(results), Extras(**{name: results[name] for name in call.extras})


def _results(op: Op, call: Call, sources: Sequence[Source], given: Arguments) -> Results:
    """The op's results, with the mean taken."""
    arguments, is_mean = prepare(given, call), call.reduction == "mean"
    total = _total_weight(op, arguments, call) if is_mean or "total_weight" in call.extras else None
    divisor = total if is_mean else None
    if passes := op.own_passes():
        results = passes(sources[0], arguments, call)
        if divisor is not None:
            results["value"] = divide_or_zero(results["value"], divisor)
    else:
        # The loop divides, so that the gradients that it forms usually need no further scaling.
        results = over_chunks(op, sources, arguments, call, divisor)
        if divisor is not None and arguments.of_kind(Kind.TOKEN, Kind.CLASS):
            one = divide_or_zero(lax.stop_gradient(divisor), divisor)
            results["value"] *= with_derivative_of(jnp.ones_like(one), one)
    if total is not None and "total_weight" in call.extras:
        results["total_weight"] = total
    return results


def _total_weight(op: Op, arguments: Arguments[jax.Array], call: Call) -> jax.Array:
    """The mean's denominator. It needs no logits, so its gradient costs no pass over them."""

    def on_shard(arguments: Arguments[jax.Array]) -> jax.Array:
        weight = arguments.given.get("weights", jnp.ones((), call.dtype))
        weight = jnp.where(arguments.kept, weight, 0)
        if (counts := op.counts(columns_of(arguments, call), arguments)) is not None:
            weight *= counts
        return psum(weight.sum(), call.batch_axes)

    arguments = arguments.without(
        *arguments.of_kind(Kind.LOGIT, Kind.ROW, Kind.NUMBER, Kind.SHARED)
    )
    return launch(call.placement, on_shard, (arguments.dims(call),), P())(arguments)


def _in_callers_shape(name: str, x: jax.Array, call: Call) -> jax.Array:
    """Cuts off the tokens that were added for the mesh, and restores the caller's class axis."""
    if name == "total_weight" or (name == "value" and call.reduced):
        return x
    if x.shape[: len(call.token_shape)] != call.token_shape:
        x = x[tuple(slice(n) for n in call.token_shape)]
    if name == "softmax":
        return jnp.moveaxis(x, -1, call.axis)
    return x if call.loss_shape == call.token_shape else jnp.expand_dims(x, call.axis)
