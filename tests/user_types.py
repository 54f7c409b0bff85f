"""A user's program, for `mypy tests/user_types.py`. It is checked, and never run."""

from typing import Any, assert_type

import jax

import jaxce
from jaxce import Extras, spmd

WithExtras = tuple[jax.Array, Extras]
TopK = tuple[jax.Array, jax.Array]


def with_aux(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    return logits[0], logits


def results(x: jax.Array, lazy: jaxce.LazyLogits, reduction: str) -> None:
    assert_type(jaxce.softmax_cross_entropy(x, x, reduction=reduction), jax.Array)
    assert_type(jaxce.softmax_cross_entropy(lazy, [0, 1], extras=()), jax.Array)
    assert_type(jaxce.softmax_cross_entropy(x, x, extras="entropy"), WithExtras)
    assert_type(jaxce.linear_cross_entropy(x, x, x, bias=x, reduction=reduction), jax.Array)
    assert_type(jaxce.linear_cross_entropy(x, x, x, extras=("entropy", "logsumexp")), WithExtras)
    assert_type(jaxce.distillation_loss(lazy, x, divergence="jsd", beta=0.1), jax.Array)
    assert_type(jaxce.distillation_loss(lazy, lazy, x, extras=("divergence",)), WithExtras)
    assert_type(jaxce.log_probs(lazy, x, temperature=x), jax.Array)
    assert_type(jaxce.log_probs(lazy, x, extras="entropy"), WithExtras)
    assert_type(jaxce.map_tokens(jax.numpy.max, lazy[:, :-1], mask=x), jax.Array)
    assert_type(jaxce.map_tokens(with_aux, x, has_aux=True), tuple[jax.Array, Any])
    assert_type(jaxce.sample(x, lazy, top_k=5, top_p=x), TopK)
    assert_type(jaxce.top_k(lazy, 5, mask=x), TopK)
    assert_type(jaxce.top_k(lazy, 5, extras="entropy"), tuple[TopK, Extras])


def extras_of_unknown_length(x: jax.Array, names: list[str], some: tuple[str, ...]) -> None:
    assert_type(jaxce.softmax_cross_entropy(x, x, extras=names), Any)
    assert_type(jaxce.linear_cross_entropy(x, x, x, extras=some), Any)


def options_from_a_dict(x: jax.Array, options: dict[str, Any]) -> None:
    """The dict may hold `extras` or not, so both uses must pass."""
    jaxce.linear_cross_entropy(x, x, x, **options).sum()
    _, extras = jaxce.linear_cross_entropy(x, x, x, **options)
    print(extras.entropy)


def mistakes(x: jax.Array) -> None:
    """An `ignore` that is not needed is an error too."""
    jaxce.softmax_cross_entropy(x, x, reduce="mean")  # type: ignore[call-overload]
    jaxce.top_k(x, 5, weights=x)  # type: ignore[call-overload]


def planning(plan: spmd.Plan, strategy: spmd.Strategy) -> None:
    assert_type(plan.candidates[0], spmd.Candidate)
    assert_type(strategy.cost, spmd.Cost)
