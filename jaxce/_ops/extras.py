"""From an op's results to what it returns: the caller's shapes, the mean, and the extras."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.autodiff import with_derivative_of
from jaxce._logits.call import Call
from jaxce._logits.heads import Head
from jaxce._logits.loop import Op
from jaxce._logits.passes import over_chunks
from jaxce._logits.results import Results, divide_or_zero
from jaxce._logits.targets import OUT_OF_RANGE, Targets, columns_of, target_dims
from jaxce._sharding.launch import launch
from jaxce._sharding.varying import psum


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

Returned: TypeAlias = jax.Array | tuple[jax.Array, Extras]


def per_token_extras(call: Call) -> frozenset[str]:
    """The extras that an op's formula must give."""
    return call.extras - {"total_weight"}


def loss_over_chunks(
    op: Op, heads: Sequence[Head], targets: Targets[jax.Array], call: Call
) -> Returned:
    """Runs a loss on the loop, and returns what `deliver_loss` does."""
    if call.reduction != "mean":
        return deliver_loss(over_chunks(op, heads, targets, call), targets, call)
    # The loop divides, so that the gradients that it forms usually need no further scaling.
    total = _total_weight(targets, call)
    results = over_chunks(op, heads, targets, call, total)
    loss = results["value"]
    if targets.by_name().keys() & {"weights", "class_weights"}:
        one = divide_or_zero(lax.stop_gradient(total), total)
        loss *= with_derivative_of(jnp.ones_like(one), one)
    return _with_extras(loss, results, targets, call)


def deliver_loss(results: Results, targets: Targets[jax.Array], call: Call) -> Returned:
    """The loss, with its extras if there are any."""
    return _with_extras(loss_of(results, targets, call), results, targets, call)


def loss_of(results: Results, targets: Targets[jax.Array], call: Call) -> jax.Array:
    loss = results["value"]
    if call.reduction == "mean":
        return divide_or_zero(loss, _total_weight(targets, call))
    return loss if call.reduced else _as_loss(loss, call)


def _with_extras(
    loss: jax.Array, results: Results, targets: Targets[jax.Array], call: Call
) -> Returned:
    if "total_weight" in call.extras:
        results = results | {"total_weight": _total_weight(targets, call)}
    return (loss, extras_of(results, call)) if call.extras else loss


def extras_of(results: Mapping[str, jax.Array], call: Call) -> Extras:
    def in_callers_shape(name: str, x: jax.Array) -> jax.Array:
        if name == "softmax":
            return jnp.moveaxis(unpadded(x, call), -1, call.axis)
        return x if name == "total_weight" else _as_loss(x, call)

    return Extras(**{name: in_callers_shape(name, results[name]) for name in call.extras})


def unpadded(x: jax.Array, call: Call) -> jax.Array:
    """Cuts off the tokens that were added so that their mesh axes divide them."""
    if x.shape[: len(call.token_shape)] == call.token_shape:
        return x
    return x[tuple(slice(n) for n in call.token_shape)]


def _as_loss(x: jax.Array, call: Call) -> jax.Array:
    x = unpadded(x, call)
    return x if x.ndim == len(call.loss_shape) else jnp.expand_dims(x, call.axis)


def _total_weight(targets: Targets[jax.Array], call: Call) -> jax.Array:
    """The mean's denominator. It needs no logits, so its gradient costs no pass over them."""

    def on_shard(targets: Targets[jax.Array]) -> jax.Array:
        given = targets.by_name()
        weight = given.get("weights", jnp.ones((), call.dtype))
        weight = jnp.where(targets.kept, weight, 0)
        if "class_weights" in given and "labels" in given:
            here = columns_of(targets, call).take_here(given["class_weights"], given["labels"])
            # A label that is out of range gets weight 1. With 0, the total could be 0, and the mean
            # would be 0 instead of NaN.
            bad = given["labels"] == OUT_OF_RANGE
            weight *= jnp.where(bad | ~targets.kept, 1, psum(here, call.class_axes))
        return psum(weight.sum(), call.batch_axes)

    targets = targets._replace(per_logit={}, scalars={})
    return launch(call.placement, on_shard, (target_dims(targets, call),), P())(targets)
