"""The front door: what every op on logits does, from the caller's arguments to its result."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxce._core.arrays import AnyArray, is_floating, keep_rows, nan_unless
from jaxce._core.autodiff import unless_differentiated
from jaxce._core.checks import ArrayLike, as_choice, as_implementation, as_int
from jaxce._logits.call import Call, Checked, Kind, place_call, warn_if_left_to_compiler
from jaxce._logits.chunks import over_chunks
from jaxce._logits.options import (
    Option,
    check_options,
    mask_option,
    placed,
    prepare,
    weights_option,
)
from jaxce._logits.softmax import IGNORED, NO_CLASS, OUT_OF_RANGE
from jaxce._logits.sources import Projection, Source
from jaxce._logits.tokens import Op, Results
from jaxce._mesh.collectives import psum, vary, varying
from jaxce._mesh.loss_rules import CLASSES
from jaxce._mesh.placement import AnyMesh, AxisName, BatchAxisName
from jaxce._sweep.tracing import call_compiled


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Extras:
    """What an op computes along the way. A field that was not asked for is None.

    All are of the logits after `soft_cap` and `temperature`, and in distillation of the student's.
    The per-token ones have the shape of the unreduced loss, and are 0 for an ignored token.

    Attributes:
      softmax: The probabilities, in the logits' shape, for ignored tokens too.
      logsumexp: The log of the softmax's denominator.
      entropy: The entropy of the softmax, in nats.
      prediction: The int32 class of the largest logit, the lowest on a tie. For an ignored token
        or a row without a softmax (NaN, or only `-inf`) it is the smallest int32, which equals no
        label.
      total_weight: The scalar that `reduction="mean"` divides by.
      divergence: Distillation's divergence for each token, without any weight.
      cross_entropy: Distillation's hard loss for each token, at temperature 1, without any weight.
    """

    softmax: jax.Array | None = None
    logsumexp: jax.Array | None = None
    entropy: jax.Array | None = None
    prediction: jax.Array | None = None
    total_weight: jax.Array | None = None
    divergence: jax.Array | None = None
    cross_entropy: jax.Array | None = None


ROW_EXTRAS = ("logsumexp", "entropy", "prediction")
"""The extras that every op on logits offers."""


class Arguments(NamedTuple):
    """A checked call: what is static about it, its logits, and its options by name."""

    call: Call
    sources: tuple[Source, ...]
    given: Mapping[str, AnyArray]


class Request(NamedTuple):
    """What the caller wants of an op, as `softmax_cross_entropy` describes these arguments."""

    num_classes: int | None
    mask: ArrayLike | None
    extras: str | Iterable[str] = ()
    weights: ArrayLike | None = None
    reduction: str = "none"


class Execution(NamedTuple):
    """How and where the caller wants it computed."""

    chunk_size: int | None
    implementation: str | None
    class_axis_name: AxisName
    batch_axis_name: BatchAxisName
    mesh: AnyMesh | None


def check(
    logits: Sequence[Checked],
    options: Sequence[Option],
    request: Request,
    how: Execution,
    offered: Sequence[str] = (),
    *,
    whole_rows: bool = False,
    axis: int = -1,
) -> Arguments:
    """Checks a call and places it on the mesh, outside `jit`, where bad values can be refused.

    Args:
      logits: The op's logits, each checked by `check_logits`.
      options: Its other arrays. One whose value is None is left out.
      request: What the caller wants.
      how: How the caller wants it computed.
      offered: The extras that the op offers.
      whole_rows: Whether it needs each of the logits whole, with only its own real classes.
      axis: The position of the class axis.
    """
    num_classes, mask, extras, weights, reduction = request
    chunk_size, implementation, class_axis_name, batch_axis_name, mesh = how
    options = [weights_option(weights), mask_option(mask), *options]
    options = [option for option in options if option.value is not None]
    asked = extras if isinstance(extras, Iterable) and not isinstance(extras, str) else [extras]
    extras = frozenset(as_choice("each of extras", name, offered) for name in asked)
    reduction = as_choice("reduction", reduction, ("none", "sum", "mean"))
    sums_tokens = reduction != "none" or "total_weight" in extras
    call, sources = place_call(
        logits,
        {option.name: (option.kind, option.value) for option in options},
        (class_axis_name, batch_axis_name, mesh),
        axis=axis,
        num_classes=num_classes,
        whole_rows=whole_rows,
        communicates=(CLASSES, "tokens") if sums_tokens else (CLASSES,),
    )
    call = dataclasses.replace(
        call,
        reduction=reduction,
        extras=extras,
        chunk_size=None if chunk_size is None else as_int("chunk_size", chunk_size, minimum=1),
        reference=as_implementation(implementation) == "reference",
    )
    call, given = check_options(options, call)
    if call.reference:
        call.placement.check_whole(CLASSES)
    else:
        warn_if_left_to_compiler(call, logits, class_axis_name, batch_axis_name)
    return Arguments(call, sources, given)


def run(op: Op, arguments: Arguments) -> Results:
    """The op's results under `jit`, weighted and reduced, in the caller's shapes."""
    return call_compiled(_results, [op.steps] if op.steps else [], op, *arguments)


def with_extras(main: Any, results: Results, arguments: Arguments) -> Any:
    """What an op returns: its `main` result, and `Extras` if the caller asked for any."""
    names = arguments.call.extras
    return (main, Extras(**{name: results[name] for name in names})) if names else main


def _results(op: Op, call: Call, sources: Sequence[Source], checked: Mapping[str, Any]) -> Results:
    placement, tokens = call.placement, call.dims()
    with placement.context(), jax.named_scope(type(op).__name__.lstrip("_")):
        given = prepare(checked, call)
        weights, mask = given.pop("weights", None), given.pop("mask", None)
        kept = placed(jnp.ones(call.token_shape, bool), tokens, placement)
        factor = jnp.ones_like(kept, call.dtype) if weights is None else weights
        for name, kind in call.kinds:
            if kind in (Kind.LABEL, Kind.IDS):
                kept &= (given[name] != IGNORED).any(range(kept.ndim, given[name].ndim))
        kept = counted = kept if mask is None else kept & mask
        if weights is not None and mask is None:
            counted = kept & (weights != 0)
            kept = _with_weights_of_zero(op, call, sources, given, kept, weights)

        factor, results = keep_rows(kept, factor), {}
        if call.reduction == "mean" or "total_weight" in call.extras:
            counts = op.counts(call, given)
            terms = factor if counts is None else factor * keep_rows(kept, counts)
            results["total_weight"] = psum(terms.sum(), placement.manual_axes(*tokens))
        if "labels" in given:
            factor = nan_unless(~kept | (given["labels"] != OUT_OF_RANGE), factor)
        divisor = results["total_weight"] if call.reduction == "mean" else None

        # A sum over lazy logits is taken in the sweep, which can then form its gradients at once.
        # It divides there too, so that those usually need no further scaling.
        in_sweep = call.reduction != "none" and any(isinstance(x, Projection) for x in sources)
        factor = _divide_or_zero(factor, divisor) if in_sweep else factor
        found = over_chunks(op, call, sources, given, kept, factor if in_sweep else None)
        value = found.pop("value")
        if not in_sweep:
            value = op.finish(value)
            value = keep_rows(kept, value * jnp.expand_dims(factor, range(kept.ndim, value.ndim)))
        if call.reduction == "none":
            value = _in_callers_shape(value, call)
        elif not in_sweep:
            value = _divide_or_zero(psum(value.sum(), placement.manual_axes(*tokens)), divisor)
        for name, x in found.items():
            if name != "softmax":
                x = keep_rows(counted, x, 0 if is_floating(x) or op.steps else NO_CLASS)
            results[name] = _in_callers_shape(x, call, has_classes=name == "softmax")
        return results | {"value": value}


def _with_weights_of_zero(
    op: Op, call: Call, sources: Any, given: Results, kept: jax.Array, weights: jax.Array
) -> jax.Array:
    """Which tokens to compute. Those of weight 0 matter only to the weights' own derivatives.

    One whose loss is not finite stays ignored, since it would make every gradient NaN.
    """
    axes = varying(sources, given, kept, weights) - set(call.placement.manual_axes(CLASSES))
    unreduced = dataclasses.replace(call, extras=frozenset())

    def or_finite(nonzero: jax.Array, sources: Any, given: Results, kept: jax.Array) -> jax.Array:
        with call.placement.context():
            others = kept & ~nonzero & (given.get("labels", 0) != OUT_OF_RANGE)
            losses = over_chunks(op, unreduced, sources, given, others, None)["value"]
            # A cap gives an infinite hidden state a finite loss.
            for source in (x for x in sources if isinstance(x, Projection)):
                others &= placed(jnp.isfinite(source.hidden).all(-1), call.dims(), call.placement)
            return vary(nonzero | (others & jnp.isfinite(op.finish(losses))), axes)

    nonzero = vary(kept & (weights != 0), axes)
    return unless_differentiated(nonzero, weights, or_finite, sources, given, kept)


def _divide_or_zero(x: jax.Array, total: jax.Array | None) -> jax.Array:
    """`x / total`, or 0 if `total` is 0."""
    return x if total is None else jnp.where(total == 0, 0, x / jnp.where(total == 0, 1, total))


def _in_callers_shape(x: jax.Array, call: Call, has_classes: bool = False) -> jax.Array:
    """Cuts off the tokens that were added for the mesh, and restores the caller's class axis."""
    if x.shape[: len(call.token_shape)] != call.token_shape:
        x = x[tuple(slice(n) for n in call.token_shape)]
    if has_classes:
        return jnp.moveaxis(x, -1, call.axis)
    return x if call.loss_shape == call.token_shape else jnp.expand_dims(x, call.axis)
