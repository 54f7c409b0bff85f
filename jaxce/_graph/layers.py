"""Lets a function that makes or calls the layers of a neural network be traced several times.

A layer may make its parameters in its first call, and each call may take new names and new random
keys from the module that is running. Linen's own transforms rewind both, but they must be handed
the module, and an op gets only a closure. So this file reads Linen's stack of modules, for which
there is no public name.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend import core, linear_util
from jax.interpreters import partial_eval as pe

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def initializes_linen(function: object) -> bool:
    """Whether `function` may create the variables of a Linen module."""
    return any(m.scope.is_mutable_collection("params") for m in _modules_of(function))


def call_without_values(function: Callable[..., object], types: Sequence[Any]) -> None:
    """Calls `function` on rows of these `types`, whose values are unknown, and drops its result.

    What it computes without reading them, such as a new parameter, is computed in the caller's own
    trace, and so may outlive the call. Nothing else is run.
    """

    def call(*rows: jax.Array) -> list:
        function(*rows)
        return []

    names = core.DebugInfo("a first call", "message_fn", None, None)
    unknown = [pe.PartialVal.unknown(t) for t in types]
    pe.trace_to_jaxpr_nounits(linear_util.wrap_init(call, debug_info=names), unknown)


def repeatable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, with each call starting from the names and keys that Linen would give out now.

    After any number of calls, Linen is in the state that the first one left. That includes the
    variables it created, so the first call must be in the caller's own trace.
    """
    modules, function = _modules_of(function), _with_same_haiku_modules(function)
    before = [_Snapshot(module) for module in modules]
    after: list[_Snapshot] = []

    def rewound(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if modules and not after:
            result = function(*args, **kwargs)
            after.extend(map(_Snapshot, modules))
            return result
        for snapshot in before:
            snapshot.restore()
        try:
            return function(*args, **kwargs)
        finally:
            for snapshot in after:
                snapshot.restore()

    return rewound


def _with_same_haiku_modules(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, which raises if a later call uses a Haiku module that the first one did not."""
    haiku = sys.modules.get("haiku")
    if haiku is None:
        return function
    calls: list[set[str]] = []

    def note(method: Callable[..., object], args: tuple, kwargs: dict, context: Any) -> object:
        if context.method_name != "__init__":
            calls[-1].add(context.module.module_name)
            if new := calls[-1] - calls[0]:
                raise ValueError(
                    f"message_fn builds a Haiku module, {new.pop()!r}, which would get a new name "
                    "and new parameters each time that message_fn is traced. Build the module "
                    "outside message_fn, and only call it inside."
                )
        return method(*args, **kwargs)

    def watched(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        calls.append(set())
        with haiku.intercept_methods(note):
            return function(*args, **kwargs)

    return watched


class _Snapshot:
    """The names and keys that a module has given out, and the variables that it has created."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._names = copy.deepcopy((module._state.autoname_cursor, module.scope.reservations))
        self._counts = _copy_dicts(module.scope.rng_counters)
        # Updates, as by `sow`, are left to fail. Those of the first call would be wrong silently.
        self._variables = {
            collection: _copy_dicts(variables)
            for collection, variables in module.scope.mutable_variables().items()
            if collection == "params" or module.is_initializing()
        }

    def restore(self) -> None:
        """Variables that were created since then remain."""
        module = self._module
        module._state.autoname_cursor, module.scope.reservations = copy.deepcopy(self._names)
        _restore_counts(module.scope.rng_counters, self._counts)
        # A transform such as nn.remat writes its variables back, as values of the current trace.
        for collection, variables in _copy_dicts(self._variables).items():
            for name, value in variables.items():
                module.scope.put_variable(collection, name, value)


def _modules_of(function: object) -> list[Any]:
    linen = sys.modules.get("flax.linen.module")
    if linen is None:
        return []
    candidates = [*linen._context.module_stack, getattr(function, "__self__", function)]
    return [m for m in candidates if isinstance(m, linen.Module) and m.scope is not None]


def _copy_dicts(tree: dict) -> dict:
    return {name: _copy_dicts(x) if isinstance(x, dict) else x for name, x in tree.items()}


def _restore_counts(counts: dict, saved: dict) -> None:
    """Works in place, since each submodule holds its own part of the nested `counts`."""
    for name, count in counts.items():
        if isinstance(count, dict):
            _restore_counts(count, saved.get(name, {}))
        else:
            counts[name] = saved.get(name, 0)
