"""Cross-entropy on probabilities."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxce._core.arrays import AnyArray, keep_rows
from jaxce._core.checks import ArrayLike, as_floating
from jaxce._logits.lazy import check_logits
from jaxce._logits.run import Execution, Request, check, run
from jaxce._logits.softmax import Columns
from jaxce._logits.tokens import Op, Results, Tokens
from jaxce._mesh.placement import AnyMesh, AxisName, BatchAxisName
from jaxce._ops.cross_entropy import labels_option

_AT_ZERO = 1e20  # Stands for both -log(0) and 1 / 0.


def probability_cross_entropy(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = -100,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    num_classes: int | None = None,
    reduction: str = "none",
    class_axis_name: AxisName = None,
    batch_axis_name: BatchAxisName = None,
    mesh: AnyMesh | None = None,
) -> jax.Array:
    """`-log(probs[label])`, or `-sum(labels * log(probs))` for soft labels.

    No epsilon is added. At a probability of exactly 0, both `-log(p)` and `1 / p` count as 1e20,
    and gradients are clamped to what their dtype holds. With hard labels, only the matched
    probabilities are saved for the backward pass. Prefer `softmax_cross_entropy` if there are
    logits: a probability can underflow where its logit does not.

    The options that it shares with `softmax_cross_entropy` mean the same here.

    Args:
      probs: Probabilities of shape `[..., V]`. Rows need not sum to 1.
      labels: Integer class ids of shape `[...]` or `[..., 1]`, or floating soft labels of the shape
        of `probs`.

    Returns:
      The loss, in float32 (float64 if `probs` is).

    Examples:
      >>> print(f"{jaxce.probability_cross_entropy([1e-20, 1.0], 0):.4f}")
      46.0517
    """
    checked = check_logits("probs", as_floating("probs", probs))
    request = Request(num_classes, mask, (), weights, reduction)
    how = Execution(None, None, class_axis_name, batch_axis_name, mesh)
    arguments = check([checked], [labels_option(labels, ignore_index)], request, how)
    limit, soft = _largest(jax.tree.leaves(checked.source)[0]), arguments.given.get("soft_labels")
    op = _OfHardLabels(limit) if soft is None else _OfSoftLabels(limit, _largest(soft))
    return run(op, arguments)["value"]


@dataclasses.dataclass(frozen=True)
class _OfHardLabels(Op):
    """The sweep only picks each label's probability. Its gradient is kept within `limit`."""

    limit: float
    in_chunks = False
    linear = True

    def formula(self, tokens: Tokens) -> Results:
        operands = tokens.columns, tokens.logits(), tokens.given["labels"][..., None]
        here = _pick(self.limit, *operands) if tokens.passes[0].tuned else Columns.take(*operands)
        return {"value": tokens.columns.psum(here[..., 0])}

    def finish(self, value: jax.Array) -> jax.Array:
        return _negative_log(value)


@dataclasses.dataclass(frozen=True)
class _OfSoftLabels(Op):
    """The gradients to the probabilities and to the labels are kept within their limits."""

    limit: float
    label_limit: float
    in_chunks = False

    def formula(self, tokens: Tokens) -> Results:
        columns, p = tokens.columns, tokens.logits()
        t = tokens.given["soft_labels"].astype(p.dtype)
        if tokens.passes[0].tuned:
            p, t = _clamp_gradient(self.limit, p), _clamp_gradient(self.label_limit, t)
        terms = columns.mask(t, 0) * _negative_log(columns.mask(keep_rows(tokens.kept, p, 1), 1))
        return {"value": columns.psum(terms.sum(-1))}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pick(limit: float, columns: Columns, probs: jax.Array, ids: jax.Array) -> jax.Array:
    return columns.take(probs, ids)


def _spread(limit: float, saved: tuple[Columns, jax.Array], gradient: jax.Array) -> tuple:
    columns, ids = saved
    # A label that is out of range matches no column, but its NaN must still show.
    shown = (columns.ids(ids.ndim) == ids) | jnp.isnan(gradient)
    return None, columns.mask(jnp.where(shown, gradient.clip(-limit, limit), 0), 0), None


_pick.defvjp(lambda _, columns, probs, ids: (columns.take(probs, ids), (columns, ids)), _spread)

_clamp_gradient = jax.custom_vjp(lambda limit, x: x, nondiff_argnums=(0,))
_clamp_gradient.defvjp(lambda _, x: (x, None), lambda limit, _, g: (g.clip(-limit, limit),))


def _largest(array: AnyArray) -> float:
    return float(jnp.finfo(jax.typeof(array).dtype).max)


def _negative_log(p: jax.Array) -> jax.Array:
    """`-log(p)`, which at 0 is replaced by a line whose height and steepness are `_AT_ZERO`."""
    return jnp.where(p == 0, _AT_ZERO * (1 - p), -jnp.log(jnp.where(p == 0, 1, p)))
