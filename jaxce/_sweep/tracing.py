"""Traces a function of the caller's, for tokens and for edges alike.

It is traced when the op is called, since a variable that it closes over may change afterwards.
Arrays that it closes over become operands. Two traces of the same steps are equal, so `jit` finds
the program that it compiled for the first.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxce._sweep.draws import keep_keys_apart
from jaxce._sweep.sweep import STATIC, Foreign, Rows

_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")


class Steps:
    """A jaxpr without constants, and the types of its results as a pytree."""

    def __init__(self, jaxpr: core.Jaxpr, results: Any) -> None:
        self.jaxpr, self.results = jaxpr, results

    def __call__(self, *arrays: jax.Array) -> Rows:
        """The results, for arrays that may have been widened."""
        inputs = zip(arrays, self.jaxpr.invars, strict=True)
        narrowed = (x if x.dtype == v.aval.dtype else x.astype(v.aval.dtype) for x, v in inputs)  # type: ignore[attr-defined]
        return jax.core.eval_jaxpr(self.jaxpr, (), *narrowed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Steps) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def _key(self) -> Hashable:
        return _fingerprint(self.jaxpr), jax.tree.structure(self.results)

    def use(self, *primitives: str) -> bool:
        """Whether a step at any depth is one of these primitives."""
        return any(step.primitive.name in primitives for step in every_step(self.jaxpr))

    @property
    def need_true_cotangent(self) -> bool:
        """Whether their gradient cannot be scaled afterwards: it may be clipped, or underflow."""
        results = (x for step in every_step(self.jaxpr) for x in step.outvars)
        has_float16 = any(getattr(x.aval, "dtype", None) == np.float16 for x in results)
        return has_float16 or self.use("custom_vjp_call")

    def with_keys_apart(self, rows: Sequence[bool]) -> "Steps":
        """The steps in which each item draws from its own key alone. `rows` flags the inputs."""
        return Steps(keep_keys_apart(self.jaxpr, rows), self.results)

    def foreign(self, shards: tuple[str, ...], on_auto_axes: bool, reference: bool) -> Foreign:
        """How a sweep, or its `reference`, is to run these steps."""
        steps = list(every_step(self.jaxpr))
        names = {step.primitive.name for step in steps}
        checks = (step for step in steps if step.primitive.name == "check")
        if not reference and not all(step.params["debug"] for step in checks):
            raise ValueError(
                "The function calls checkify.check, but checkify cannot see into the loop over "
                'chunks. Check the arrays outside the function, or pass implementation="reference".'
            )
        needs_real_rows = any(name == "while" or "callback" in name for name in names)
        effects, has_custom_vjp = frozenset(self.jaxpr.effects), "custom_vjp_call" in names
        return Foreign(shards, on_auto_axes, needs_real_rows, effects, has_custom_vjp)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced:
    """A function, as the arrays that it closed over and `steps` that take those first."""

    closed_over: list[jax.Array]
    steps: Steps = dataclasses.field(metadata=STATIC)


def trace(function: Callable[..., object], *types: Any) -> Traced:
    """Traces `function` on arguments of these types."""
    closed, results = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*types)
    whole = closed.jaxpr
    values = [*whole.constvars, *(x for step in every_step(whole) for x in step.outvars)]
    if any(isinstance(x.aval, jax.ref.AbstractRef) for x in values):
        raise ValueError(
            "The function uses a jax.Ref, which cannot enter the loop over chunks. Read ref[...] "
            "outside the function, and update arrays inside it with x.at[...].set."
        )
    jaxpr = _part(whole, [*whole.constvars, *whole.invars], whole.eqns, whole.outvars)
    return Traced(list(closed.consts), Steps(jaxpr, results))


def hoist(traced: Traced) -> Traced:
    """Computes, here and once, all that the function computes without reading its arguments.

    Inside `shard_map` that includes casting a replicated weight to a varying one, so the weight's
    gradient is summed over devices after the loop, and not once a chunk.
    """
    whole, count = traced.steps.jaxpr, len(traced.closed_over)
    arguments = whole.invars[count:]
    on_rows, once, each_time = set(arguments), [], []
    for step in whole.eqns:
        if step.effects or not on_rows.isdisjoint(_variables(step.invars)):
            each_time.append(step)
            on_rows.update(step.outvars)
        else:
            once.append(step)
    read = _variables([*(x for step in each_time for x in step.invars), *whole.outvars])
    parameters = [x for x in dict.fromkeys(read) if x not in on_rows]
    first = _part(whole, whole.invars[:count], once, parameters)
    rest = _part(whole, [*parameters, *arguments], each_time, whole.outvars)
    values = jax.core.eval_jaxpr(first, (), *traced.closed_over)
    return Traced(values, Steps(rest, traced.steps.results))


def call_compiled(function: Callable[..., Any], steps: Sequence[Steps], *arguments: Any) -> Any:
    """`function(*arguments)` under `jit`. The `steps` are among the static parts of those pytrees.

    Traces that differ only in a custom derivative are equal. So a call that has one, and that may
    be differentiated, neither uses `jit`'s cache nor enters it.
    """
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments))
    if is_traced and any(each.use(*_WITH_RULES) for each in steps):
        return jax.jit(functools.partial(function))(*arguments)
    return jax.jit(_copy_for(function, *steps) if steps else function)(*arguments)


@functools.lru_cache(maxsize=32)
def _copy_for(function: Callable[..., Any], *steps: Steps) -> Callable[..., Any]:
    """`jit` keeps a function's programs while it lives, and the steps may differ in every call."""
    return functools.partial(function)


def every_step(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """The steps at any depth."""
    for step in jaxpr.eqns:
        yield step
        for inner in core.jaxprs_in_params(step.params):
            yield from every_step(inner)


def _part(whole: core.Jaxpr, inputs: Sequence, steps: Sequence, outputs: Sequence) -> core.Jaxpr:
    effects = frozenset().union(*(step.effects for step in steps))
    names = whole.debug_info.with_unknown_names()
    return core.Jaxpr((), list(inputs), list(outputs), list(steps), effects, names)


def _variables(atoms: Sequence[object]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _fingerprint(x: Any) -> Hashable:
    """A key that is equal for two jaxprs, or parts of them, only if they compute the same."""
    if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
        jaxpr, constants = getattr(x, "jaxpr", x), getattr(x, "consts", ())
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        defined = [*inputs, *(result for step in jaxpr.eqns for result in step.outvars)]
        numbers = {variable: number for number, variable in enumerate(defined)}

        def atoms(atoms: Sequence[Any]) -> Hashable:
            return tuple(
                (a.aval, numbers[a] if isinstance(a, core.Var) else _fingerprint(a.val))
                for a in atoms
            )

        def of_step(step: core.JaxprEqn) -> Hashable:
            has_rules = step.primitive.name in _WITH_RULES
            params = list(core.jaxprs_in_params(step.params)) if has_rules else step.params
            variables = atoms([*step.invars, *step.outvars])
            return step.primitive, _fingerprint(params), variables, step.ctx

        steps = tuple(map(of_step, jaxpr.eqns))
        return _fingerprint(list(constants)), atoms(inputs), steps, atoms(jaxpr.outvars)
    if isinstance(x, dict):
        return _fingerprint(sorted(x.items()))
    if type(x) in (tuple, list):
        return tuple(map(_fingerprint, x))
    if isinstance(x, jax.Array):
        return id(x)  # It cannot change, and the jaxpr keeps it alive.
    if isinstance(x, float) or hasattr(x, "__array__"):
        values = np.asarray(x)
        return values.dtype, values.shape, values.tobytes()
    return x if isinstance(x, Hashable) else object()
