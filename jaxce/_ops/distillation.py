"""Distillation: a divergence between two heads' distributions, and perhaps a hard loss."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, Unpack, overload

import jax
import jax.numpy as jnp

from jaxce._core.arrays import AnyArray
from jaxce._core.autodiff import with_derivative_of
from jaxce._core.checks import ArrayLike, as_choice
from jaxce._logits.call import Call, Kind
from jaxce._logits.lazy import LazyLogits, check_logits
from jaxce._logits.options import (
    Option,
    ids_option,
    number_option,
    scalar,
    soft_cap_option,
    temperature_option,
)
from jaxce._logits.run import ROW_EXTRAS, Execution, Extras, Request, check, run, with_extras
from jaxce._logits.softmax import Softmax, floored
from jaxce._logits.tokens import Op, Results, Tokens
from jaxce._mesh.placement import AnyMesh, AxisName, BatchAxisName
from jaxce._ops.signatures import DistillationOptions, NoExtras, SomeExtras


@overload
def distillation_loss(
    student: ArrayLike | LazyLogits,
    teacher: ArrayLike | LazyLogits,
    labels: ArrayLike | None = None,
    *,
    extras: NoExtras = ...,
    **options: Unpack[DistillationOptions],
) -> jax.Array: ...
@overload
def distillation_loss(
    student: ArrayLike | LazyLogits,
    teacher: ArrayLike | LazyLogits,
    labels: ArrayLike | None = None,
    *,
    extras: SomeExtras,
    **options: Unpack[DistillationOptions],
) -> tuple[jax.Array, Extras]: ...
@overload
def distillation_loss(
    student: ArrayLike | LazyLogits,
    teacher: ArrayLike | LazyLogits,
    labels: ArrayLike | None = None,
    *,
    extras: Iterable[str],
    **options: Unpack[DistillationOptions],
) -> Any: ...
def distillation_loss(
    student: ArrayLike | LazyLogits,
    teacher: ArrayLike | LazyLogits,
    labels: ArrayLike | None = None,
    *,
    divergence: str = "kl",
    beta: ArrayLike = 0.5,
    soft_weight: ArrayLike = 1.0,
    hard_weight: ArrayLike = 0.0,
    teacher_soft_cap: ArrayLike | None = None,
    ignore_index: int | None = -100,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reduction: str = "none",
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    num_classes: int | None = None,
    extras: str | Iterable[str] = (),
    chunk_size: int | None = None,
    implementation: str | None = None,
    class_axis_name: AxisName = None,
    batch_axis_name: BatchAxisName = None,
    mesh: AnyMesh | None = None,
) -> Any:
    """A divergence of the student's distribution from the teacher's, plus a hard loss.

    With `q` and `p` the softmax of the student's and the teacher's logits, each after its own soft
    cap and then over `temperature`:

        "kl"          D = sum(p * (log p - log q))
        "reverse_kl"  D = sum(q * (log q - log p))
        "jsd"         D = beta * KL(p, m) + (1 - beta) * KL(q, m),  m = beta * p + (1 - beta) * q

        loss = weights * (soft_weight * D + hard_weight * cross_entropy(student, labels))

    The hard loss is of the student's capped logits at temperature 1. There is no hidden factor of
    `temperature ** 2`: pass it in `soft_weight`.

    The options that it shares with `softmax_cross_entropy` mean the same here.

    Args:
      student: Logits of shape `[..., V]`, or a `LazyLogits`.
      teacher: Likewise. It may differ in hidden size, dtype and padding. It gets a gradient if one
        is asked for, so use `stop_gradient` where it shares the student's parameters.
      labels: Integer class ids, for the hard loss or only to ignore tokens.
      divergence: `"kl"`, `"reverse_kl"` or `"jsd"`.
      beta: The teacher's share of the mixture in `"jsd"`, strictly between 0 and 1.
      soft_weight: The weight of the divergence. A concrete 0 drops it, even if it is infinite.
      hard_weight: The weight of the hard loss, likewise. Any other value needs `labels`.
      soft_cap: A positive bound on the student's logits, or None.
      teacher_soft_cap: A positive bound on the teacher's logits, or None.
      extras: Any of `"divergence"`, `"cross_entropy"`, `"total_weight"`, and the student's
        `"logsumexp"`, `"entropy"` and `"prediction"`.

    Returns:
      The loss, in float32 (float64 if either head is), or `(loss, Extras)` if `extras` names any.

    Examples:
      >>> student, teacher = jnp.log(jnp.array([0.9, 0.1])), jnp.log(jnp.array([0.5, 0.5]))
      >>> print(f"{jaxce.distillation_loss(student, teacher):.4f}")  # log(5 / 3)
      0.5108
    """
    for name, value in (("beta", beta), ("soft_weight", soft_weight), ("hard_weight", hard_weight)):
        if value is None:
            raise TypeError(f"{name} must be a number, got None. For its default, leave it out.")
    heads = [check_logits("student", student), check_logits("teacher", teacher)]
    options = [
        ids_option("labels", labels, Kind.LABEL, ignore_index),
        Option("beta", beta, Kind.NUMBER, functools.partial(_check_beta, beta)),
        number_option("soft_weight", soft_weight, "real", lambda _: True, neutral=0),
        number_option("hard_weight", hard_weight, "real", lambda _: True, neutral=0),
        soft_cap_option(heads[1], teacher_soft_cap, "teacher_soft_cap"),
        soft_cap_option(heads[0], soft_cap),
        temperature_option(temperature),
    ]
    op = _Distillation(as_choice("divergence", divergence, ("kl", "reverse_kl", "jsd")))
    request = Request(num_classes, mask, extras, weights, reduction)
    how = Execution(chunk_size, implementation, class_axis_name, batch_axis_name, mesh)
    arguments = check(heads, options, request, how, op.extras)
    needs_labels = "hard_weight" in arguments.given or "cross_entropy" in arguments.call.extras
    if labels is None and needs_labels:
        raise ValueError(
            'labels are needed for the "cross_entropy" extra, and for a hard_weight that is not a '
            "concrete 0. Pass them as the third argument."
        )
    results = run(op, arguments)
    return with_extras(results["value"], results, arguments)


def _check_beta(value: ArrayLike, call: Call) -> AnyArray:
    expected = 'strictly between 0 and 1 (for those limits, pass divergence="kl" or "reverse_kl")'

    def holds(x: Any) -> Any:
        rounded = call.dtype.type(x) if isinstance(x, float) else x
        return (rounded > 0) & (rounded < 1)

    return scalar("beta", value, expected, holds)


@dataclasses.dataclass(frozen=True)
class _Distillation(Op):
    divergence: str
    extras = ("divergence", "cross_entropy", "total_weight", *ROW_EXTRAS)

    def cpu_footprint(self, sources: int) -> int:
        return 4 if self.divergence == "jsd" else 2

    def formula(self, tokens: Tokens) -> Results:
        columns, given, extras = tokens.columns, tokens.given, tokens.extras
        student, teacher = tokens.logits(0), tokens.logits(1)
        cap, temperature = given.get("soft_cap"), given.get("temperature")
        q = Softmax.of(columns, student, cap, temperature, extras)
        results = q.extras(extras)
        # The compiler removes whichever of the two terms goes unused.
        p = Softmax.of(columns, teacher, given.get("teacher_soft_cap"), temperature)
        if self.divergence == "jsd":
            rows = [_Row(floored(x.shifted.values), jnp.log(x.normalizer.total)) for x in (p, q)]
            results["divergence"] = columns.psum(_jensen_shannon(*rows, given["beta"]))
        else:
            results["divergence"] = _kl(p, q) if self.divergence == "kl" else _kl(q, p)
        if "labels" in given:
            untempered = q if temperature is None else Softmax.of(columns, student, cap, None)
            results["cross_entropy"] = -untempered.log_probs_at(given["labels"][..., None])[..., 0]

        loss = jnp.zeros_like(results["divergence"])
        for weight, term in (("soft_weight", "divergence"), ("hard_weight", "cross_entropy")):
            if weight in given:
                loss += given[weight] * results[term]
        return {"value": loss} | {name: results[name] for name in extras}


def _kl(p: Softmax, q: Softmax) -> jax.Array:
    """`sum(p * (log p - log q))`. A class with `p = 0` adds nothing, whatever `q` is."""
    # Both normalizers are taken out of the sum, which can then share a pass with theirs.
    a, b = p.shifted, q.shifted
    differences = a.columns.psum((a.exp * jnp.where(a.exp == 0, 0, a.values - b.values)).sum(-1))
    return differences / p.normalizer.total + _log_ratio_of_totals(p, q)


def _log_ratio_of_totals(p: Softmax, q: Softmax) -> jax.Array:
    """The logarithm of `q`'s normalizer over `p`'s.

    The compiler may round the two totals differently even if the heads are equal. So if they are
    close, their difference is summed class by class.
    """
    a, b = p.shifted, q.shifted
    excess = a.columns.psum(jnp.where(a.values == b.values, 0, b.exp - a.exp).sum(-1))
    excess = jax.lax.stop_gradient(excess / p.normalizer.total)
    plain = jnp.log(q.normalizer.total) - jnp.log(p.normalizer.total)
    return with_derivative_of(jnp.where(jnp.abs(excess) < 0.5, jnp.log1p(excess), plain), plain)


class _Row(NamedTuple):
    """Log-probabilities, as shifted logits and what is to be taken from all of a row's."""

    values: jax.Array
    log_total: jax.Array

    @property
    def log_probs(self) -> jax.Array:
        return self.values - self.log_total[..., None]


@jax.custom_jvp
def _jensen_shannon(p: _Row, q: _Row, beta: jax.Array) -> jax.Array:
    """This shard's share of the divergence."""
    of_p, of_q = _against_mixture(p.log_probs, q.log_probs, beta)
    return beta * of_p.sum(-1) + (1 - beta) * of_q.sum(-1)


@_jensen_shannon.defjvp
def _jensen_shannon_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """The derivatives through the mixture cancel, and the gradient needs only the value's sums."""
    (p, q, beta), (d_p, d_q, d_beta) = primals, tangents
    of_p, of_q = _against_mixture(p.log_probs, q.log_probs, beta)
    kl_p, kl_q = of_p.sum(-1), of_q.sum(-1)
    by_p = (of_p * d_p.values).sum(-1) - kl_p * d_p.log_total
    by_q = (of_q * d_q.values).sum(-1) - kl_q * d_q.log_total
    by_beta = kl_p - kl_q + (jnp.exp(q.log_probs) - jnp.exp(p.log_probs)).sum(-1)
    return beta * kl_p + (1 - beta) * kl_q, beta * by_p + (1 - beta) * by_q + by_beta * d_beta


def _against_mixture(
    log_p: jax.Array, log_q: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`p * log(p / m)` and `q * log(q / m)`."""
    # Measured from the larger of the two probabilities, the mixture can never underflow.
    p_leads = log_p > log_q
    larger, share = jnp.where(p_leads, log_p, log_q), jnp.where(p_leads, beta, 1 - beta)
    ratio = jnp.exp(jnp.where(p_leads, log_q, log_p) - larger)
    log_m = jnp.log(share + (1 - share) * ratio)
    return jnp.exp(log_p) * (log_p - larger - log_m), jnp.exp(log_q) * (log_q - larger - log_m)
