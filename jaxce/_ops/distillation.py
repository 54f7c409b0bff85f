"""Distillation: a divergence between two heads' distributions, and perhaps a hard loss."""

import functools
from collections.abc import Iterable
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.checks import ArrayLike, as_choice, as_implementation, as_indices
from jaxce._logits.call import Call
from jaxce._logits.columns import Columns
from jaxce._logits.heads import Head
from jaxce._logits.loop import Op
from jaxce._logits.results import Results
from jaxce._logits.shaping import floored
from jaxce._logits.softmax import Softmax
from jaxce._logits.targets import Arguments, prepare
from jaxce._ops import reference
from jaxce._ops.arguments import check_arguments
from jaxce._ops.calls import check_logits, place_call, rule_of, warn_if_left_to_compiler
from jaxce._ops.cross_entropy import weigh
from jaxce._ops.extras import ROW_EXTRAS, Extras, Returned, loss_over_chunks, per_token_extras
from jaxce._ops.lazy import LazyLogits
from jaxce._ops.options import check_extras
from jaxce._ops.signatures import DistillationOptions, NoExtras, SomeExtras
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
    divergence = as_choice("divergence", divergence, ("kl", "reverse_kl", "jsd"))
    logits = check_logits("student", student), check_logits("teacher", teacher)
    label_array = None if labels is None else as_indices("labels", labels)
    options = {
        "beta": beta,
        "soft_weight": soft_weight,
        "hard_weight": hard_weight,
        "teacher_soft_cap": teacher_soft_cap,
        "weights": weights,
        "mask": mask,
        "soft_cap": soft_cap,
        "temperature": temperature,
    }
    for name in ("beta", "soft_weight", "hard_weight"):
        if options[name] is None:
            raise TypeError(f"{name} must be a number, got None. For its default, leave it out.")
    call = place_call(
        rule_of(*logits, labels=label_array),
        *logits,
        num_classes=num_classes,
        reduction=reduction,
        extras=check_extras(extras, ("divergence", "cross_entropy", "total_weight", *ROW_EXTRAS)),
        chunk_size=chunk_size,
        ignore_index=ignore_index,
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
        others=options,
    )
    arguments = check_arguments(call, options, labels=label_array, ignore_index=ignore_index)
    if labels is None and ("hard_weight" in arguments or "cross_entropy" in call.extras):
        raise ValueError(
            'labels are needed for the "cross_entropy" extra, and for a hard_weight that is not a '
            "concrete 0. Pass them as the third argument."
        )
    heads = tuple(given.head for given in logits)
    if as_implementation(implementation) == "reference":
        return reference.distillation_loss(heads, arguments, call, divergence)
    warn_if_left_to_compiler(call, class_axis_name, batch_axis_name, *logits)
    return _distillation_loss(heads, arguments, call, divergence)


@functools.partial(jax.jit, static_argnames=("call", "divergence"))
def _distillation_loss(
    heads: tuple[Head, Head], arguments: Arguments, call: Call, divergence: str
) -> Returned:
    targets, extras = prepare(arguments, call), per_token_extras(call)
    formula = functools.partial(_formula, divergence, extras)
    op = Op(formula, extras, cpu_footprint=4 if divergence == "jsd" else 2)
    return loss_over_chunks(op, heads, targets, call)


def _formula(
    divergence: str,
    extras: frozenset[str],
    columns: Columns,
    student: jax.Array,
    teacher: jax.Array,
    **given: jax.Array,
) -> Results:
    cap, temperature = given.get("soft_cap"), given.get("temperature")
    q = Softmax.of(columns, student, cap, temperature, extras)
    results = q.extras(extras)
    # The compiler removes whichever of the two terms goes unused.
    p = Softmax.of(columns, teacher, given.get("teacher_soft_cap"), temperature)
    if divergence == "jsd":
        terms = _jensen_shannon(floored(p.log_probs), floored(q.log_probs), given["beta"])
        results["divergence"] = columns.sum(terms)
    else:
        results["divergence"] = _kl(p, q) if divergence == "kl" else _kl(q, p)
    if "labels" in given:
        untempered = q if temperature is None else Softmax.of(columns, student, cap, None)
        results["cross_entropy"] = -untempered.log_probs_at(given["labels"][..., None])[..., 0]

    loss = jnp.zeros_like(results["divergence"])
    for weight, term in (("soft_weight", "divergence"), ("hard_weight", "cross_entropy")):
        if weight in given:
            loss += given[weight] * results[term]
    return {"value": weigh(loss, given)} | {name: results[name] for name in extras}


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
