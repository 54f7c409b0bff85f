"""Distillation: a divergence between two heads' distributions, and perhaps a hard loss."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.checks import (
    AnyArray,
    ArrayLike,
    as_choice,
)
from jaxce._logits import reference
from jaxce._logits.arguments import (
    Arguments,
    Kind,
)
from jaxce._logits.call import Call
from jaxce._logits.extras import ROW_EXTRAS, Extras
from jaxce._logits.lazy import LazyLogits
from jaxce._logits.op import Op, TokenChunk
from jaxce._logits.options import (
    Option,
    ids_option,
    number_option,
    scalar,
    soft_cap_option,
    temperature_option,
)
from jaxce._logits.results import Results
from jaxce._logits.run import run
from jaxce._logits.shaping import floored
from jaxce._logits.softmax import Softmax
from jaxce._logits.sources import Source
from jaxce._ops.signatures import (
    DistillationOptions,
    NoExtras,
    SomeExtras,
)
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName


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
    `temperature ** 2`: pass it in `soft_weight`. The options that are not listed below are those of
    `softmax_cross_entropy`, and `soft_cap` is the student's.

    Args:
      student: Logits of shape `[..., V]`, or a `LazyLogits`.
      teacher: Likewise. It may differ in hidden size, dtype and padding. It gets a gradient if one
        is asked for, so use `stop_gradient` where it shares the student's parameters.
      labels: Integer class ids, for the hard loss or only to ignore tokens.
      divergence: `"kl"`, `"reverse_kl"` or `"jsd"`.
      beta: The teacher's share of the mixture in `"jsd"`, strictly between 0 and 1.
      soft_weight: The weight of the divergence. A concrete 0 drops it, even if it is infinite.
      hard_weight: The weight of the hard loss, likewise. Any other value needs `labels`.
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
    options = [
        ids_option("labels", labels, Kind.LABEL, ignore_index),
        Option("beta", beta, Kind.NUMBER, functools.partial(_check_beta, beta)),
        number_option("soft_weight", soft_weight, "real", lambda _: True, neutral=0),
        number_option("hard_weight", hard_weight, "real", lambda _: True, neutral=0),
        soft_cap_option(teacher_soft_cap, "teacher_soft_cap"),
        soft_cap_option(soft_cap),
        temperature_option(temperature),
    ]
    return run(
        _Distillation(as_choice("divergence", divergence, ("kl", "reverse_kl", "jsd"))),
        {"student": student, "teacher": teacher},
        options,
        mask=mask,
        weights=weights,
        reduction=reduction,
        num_classes=num_classes,
        extras=extras,
        chunk_size=chunk_size,
        implementation=implementation,
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
    )


def _check_beta(value: ArrayLike, call: Call) -> AnyArray:
    expected = 'strictly between 0 and 1 (for those limits, pass divergence="kl" or "reverse_kl")'
    beta = scalar("beta", value, expected, lambda x: 0 < x < 1 and 0 < call.dtype.type(x) < 1)
    if isinstance(beta, np.ndarray):
        return beta
    return jnp.where((beta > 0) & (beta < 1), beta, jnp.nan)


@dataclasses.dataclass(frozen=True)
class _Distillation(Op):
    divergence: str
    extras = ("divergence", "cross_entropy", "total_weight", *ROW_EXTRAS)

    def check(self, sources: Sequence[Source], arguments: Arguments, call: Call) -> None:
        given = arguments.given
        if "labels" not in given and ("hard_weight" in given or "cross_entropy" in call.extras):
            raise ValueError(
                'labels are needed for the "cross_entropy" extra, and for a hard_weight that is '
                "not a concrete 0. Pass them as the third argument."
            )

    def cpu_footprint(self) -> int:
        return 4 if self.divergence == "jsd" else 2

    def formula(self, chunk: TokenChunk) -> Results:
        columns, (student, teacher), given, _, extras = chunk
        cap, temperature = given.get("soft_cap"), given.get("temperature")
        q = Softmax.of(columns, student, cap, temperature, extras)
        results = q.extras(extras)
        # The compiler removes whichever of the two terms goes unused.
        p = Softmax.of(columns, teacher, given.get("teacher_soft_cap"), temperature)
        if self.divergence == "jsd":
            terms = _jensen_shannon(floored(p.log_probs), floored(q.log_probs), given["beta"])
            results["divergence"] = columns.sum(terms)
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

    def reference(self, whole: reference.Whole) -> Any:
        given, student = whole.given, whole.logits()
        x = whole.shaped(student, given.get("soft_cap"), given.get("temperature"))
        log_q = jax.nn.log_softmax(x)
        log_p = jax.nn.log_softmax(
            whole.shaped(whole.logits(1), given.get("teacher_soft_cap"), given.get("temperature"))
        )

        def kl(log_a: jax.Array, log_b: jax.Array) -> jax.Array:
            a = reference.exp_or_zero(log_a)
            return jnp.sum(a * jnp.where(a == 0, 0, log_a - log_b), -1)

        extras = reference.row_extras(x)
        if self.divergence == "jsd":
            beta = given["beta"]
            log_p, log_q = (jnp.where(y < -1e4, -1e4, y) for y in (log_p, log_q))
            log_m = jnp.logaddexp(jnp.log(beta) + log_p, jnp.log1p(-beta) + log_q)
            extras["divergence"] = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
        else:
            extras["divergence"] = kl(log_p, log_q) if self.divergence == "kl" else kl(log_q, log_p)
        if "labels" in given:
            untempered = whole.shaped(student, given.get("soft_cap"), None)
            extras["cross_entropy"] = -reference.log_probs_at(
                untempered, given["labels"][..., None]
            )[..., 0]
        loss = jnp.zeros_like(extras["divergence"])
        if "soft_weight" in given:
            loss += given["soft_weight"] * extras["divergence"]
        if "hard_weight" in given:
            loss += given["hard_weight"] * extras["cross_entropy"]
        return whole.loss(loss, extras)


def _kl(p: Softmax, q: Softmax) -> jax.Array:
    """`sum(p * (log p - log q))`. A class with `p = 0` adds nothing, whatever `q` is."""
    # Both normalizers are taken out of the sum, which can then share a pass with theirs.
    a, b = p.shifted, q.shifted
    differences = a.columns.sum(a.exp * jnp.where(a.exp == 0, 0, a.values - b.values))
    return differences / p.normalizer.moments.exp + _log_ratio_of_totals(p, q)


def _log_ratio_of_totals(p: Softmax, q: Softmax) -> jax.Array:
    """The logarithm of `q`'s normalizer over `p`'s.

    The compiler may round the two totals differently even if the heads are equal. So if they are
    close, their difference is summed class by class.
    """
    a, b = p.shifted, q.shifted
    excess = a.columns.sum(jnp.where(a.values == b.values, 0, b.exp - a.exp))
    excess = jax.lax.stop_gradient(excess / p.normalizer.moments.exp)
    plain = q.normalizer.log_total - p.normalizer.log_total
    return with_derivative_of(jnp.where(jnp.abs(excess) < 0.5, jnp.log1p(excess), plain), plain)


@jax.custom_jvp
def _jensen_shannon(log_p: jax.Array, log_q: jax.Array, beta: jax.Array) -> jax.Array:
    """Each class's term of the divergence."""
    of_p, of_q = _against_mixture(log_p, log_q, beta)
    return beta * of_p + (1 - beta) * of_q


@_jensen_shannon.defjvp
def _jensen_shannon_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """The derivatives through the mixture cancel, which spares half of the arrays."""
    (log_p, log_q, beta), (d_log_p, d_log_q, d_beta) = primals, tangents
    of_p, of_q = _against_mixture(log_p, log_q, beta)
    by_beta = of_p - of_q - jnp.exp(log_p) + jnp.exp(log_q)
    tangent = beta * of_p * d_log_p + (1 - beta) * of_q * d_log_q + by_beta * d_beta
    return beta * of_p + (1 - beta) * of_q, tangent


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
