"""Turns the caller's function into a pure one, with whatever it closes over as arguments."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxce._core.draws import Draw, find_draws, keep_keys_apart
from jaxce._sharding.varying import varying


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function of a chunk's rows, traced for one chunk size. It holds no traced value.

    Attributes:
      jaxpr: The steps that depend on the rows. Its inputs are the rows, and then the parameters.
      shardings: How each of those inputs was split during tracing.
      results: The function's result, with a shape and dtype for each array.
      width: The most entries that an edge has in any array that the function reads or forms.
      draws: Its random draws, also those that became parameters.
    """

    jaxpr: core.Jaxpr
    shardings: Sequence[jax.NamedSharding]
    results: Any
    width: int
    draws: Sequence[Draw]

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(self.jaxpr, (), *arrays)

    def with_keys_apart(self, rows: int) -> "Traced":
        """The function of `rows` arrays of rows, with each edge drawing from its own key alone."""
        flags = [i < rows for i in range(len(self.jaxpr.invars))]
        return dataclasses.replace(self, jaxpr=keep_keys_apart(self.jaxpr, flags))


def trace(
    function: Callable[..., object], rows: Sequence[jax.Array], size: int, ids: Sequence[bool]
) -> tuple[Traced, list[jax.Array]]:
    """Traces `function(*rows)` for `size` edges, and returns it with its parameters.

    The parameters are all that the function computes without reading the rows, and are evaluated
    here, once. Inside `shard_map` that includes casting a replicated weight to a varying one, so
    the weight's gradient is summed over devices after the loop, and not once a chunk.

    `ids` flags the rows that may hold a different key or id for every edge.
    """

    def inlined(*rows: jax.Array) -> object:
        # Inside a jitted helper such as jnp.einsum, that cast could not be moved out of the loop.
        with jax.disable_jit() if varying(rows) else contextlib.nullcontext():
            return function(*rows)

    closed, results = jax.make_jaxpr(inlined, return_shape=True)(*rows)
    whole = closed.jaxpr
    on_rows, once, per_chunk = set(whole.invars), [], []
    for step in whole.eqns:
        if step.effects or not on_rows.isdisjoint(_variables(step.invars)):
            per_chunk.append(step)
            on_rows.update(step.outvars)
        else:
            once.append(step)
    read = _variables([*(x for step in per_chunk for x in step.invars), *whole.outvars])
    parameters = [x for x in dict.fromkeys(read) if x not in on_rows]

    def part(inputs: list, steps: list, outputs: list) -> core.Jaxpr:
        effects = frozenset().union(*(step.effects for step in steps))
        return core.Jaxpr(
            (), inputs, outputs, steps, effects, whole.debug_info.with_unknown_names()
        )

    values = jax.core.eval_jaxpr(part([*whole.constvars], once, parameters), (), *closed.consts)
    largest = max((math.prod(getattr(x.aval, "shape", ())) for x in on_rows), default=0)
    jaxpr = part([*whole.invars, *parameters], per_chunk, [*whole.outvars])
    shardings = [jax.typeof(x).sharding for x in (*rows, *values)]
    return Traced(jaxpr, shardings, results, largest // size, find_draws(whole, ids)), values


def _variables(atoms: Sequence[object]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]
