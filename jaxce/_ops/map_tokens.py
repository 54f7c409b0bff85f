"""Any function of one token's logits, written as ordinary JAX."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxce._core.arrays import (
    AnyArray,
    is_floating,
    is_inexact,
    is_key,
    keep_rows,
    keys_as_integers,
    nan_unless,
    restore_keys,
)
from jaxce._core.checks import ArrayLike, as_array, concrete
from jaxce._logits.call import Call, Kind
from jaxce._logits.fsdp import whole_rows
from jaxce._logits.lazy import LazyLogits, check_logits
from jaxce._logits.options import Option, on_token_axes, soft_cap_option
from jaxce._logits.run import Arguments, Execution, Request, check, run
from jaxce._logits.softmax import NO_CLASS, apply_cap
from jaxce._logits.tokens import Op, Results, Tokens
from jaxce._mesh.collectives import vary, varying
from jaxce._mesh.loss_rules import CLASSES
from jaxce._mesh.placement import AnyMesh, AxisName, BatchAxisName, Placement
from jaxce._mesh.rules import describe
from jaxce._ops.signatures import MapTokensOptions
from jaxce._sweep.tracing import Steps, Traced, every_step, trace


@overload
def map_tokens(
    function: Callable[..., ArrayLike],
    logits: ArrayLike | LazyLogits,
    *arrays: Any,
    has_aux: Literal[False] = ...,
    **options: Unpack[MapTokensOptions],
) -> jax.Array: ...
@overload
def map_tokens(
    function: Callable[..., tuple[ArrayLike, Any]],
    logits: ArrayLike | LazyLogits,
    *arrays: Any,
    has_aux: Literal[True],
    **options: Unpack[MapTokensOptions],
) -> tuple[jax.Array, Any]: ...
@overload
def map_tokens(
    function: Callable[..., Any],
    logits: ArrayLike | LazyLogits,
    *arrays: Any,
    has_aux: bool,
    **options: Unpack[MapTokensOptions],
) -> Any: ...
def map_tokens(
    function: Callable[..., Any],
    logits: ArrayLike | LazyLogits,
    *arrays: Any,
    shared: Mapping[str, Any] | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "none",
    has_aux: bool = False,
    num_classes: int | None = None,
    chunk_size: int | None = None,
    implementation: str | None = None,
    class_axis_name: AxisName = None,
    batch_axis_name: BatchAxisName = None,
    mesh: AnyMesh | None = None,
) -> Any:
    """`jax.vmap(function)` over all the token axes, on logits that exist a chunk at a time.

    `function` is ordinary dense code for one token. The compiler splits it over the classes, so it
    has no collectives to write. Value and gradient of a `"sum"` or `"mean"` take three matrix
    products, and any gradient of the value takes two if only `hidden` is trained. A `custom_vjp` in
    `function`, or float16 arithmetic, adds one to each.

    The op cannot tell a label from other data, so only `mask` says which tokens to ignore. Without
    one, a token that has -100 or the smallest int32 among its integers is refused, unless its
    weight is 0. Any other indexing is JAX's.

    The options that it shares with `softmax_cross_entropy` mean the same here.

    Args:
      function: `function(logits, *arrays, **shared)` gets one token's real classes,
        `[num_classes]`, in at least float32. It returns one floating scalar, or with `has_aux` that
        and a pytree of arrays. It may not close over a traced value.
      logits: A `LazyLogits`, or an array `[..., V]`.
      *arrays: Pytrees. A leaf starts with all the token axes, any of which may have length 1, and
        `function` gets the rest of it: a label, `K` ids, a key. A `LazyLogits` among them arrives
        as its own real classes' logits.
      shared: Pytrees by name, which every token's call gets whole. They get their gradients.
      mask: Booleans, `[...]` with 1 for any axis: True keeps a token. The others' value and
        `aux` are 0, and they reach no gradient. `mask=True` keeps every token.
      weights: A factor on each token's value, in any shape that `mask` may have.
      has_aux: Whether `function` returns `(value, aux)`.

    Returns:
      The values after `weights` and `reduction`, in float32 (float64 if the logits are). With
      `has_aux`, that and each token's `aux`, unweighted, with the token axes first.

    Examples:
      >>> def focal(logits, label):
      ...     log_p = jax.nn.log_softmax(logits)[label]
      ...     return -((1 - jnp.exp(log_p)) ** 2) * log_p
      >>> logits = jaxce.LazyLogits(jnp.ones((3, 16)), jnp.zeros((16, 4)))
      >>> labels = jnp.array([0, 3, -100])
      >>> loss = jaxce.map_tokens(focal, logits, labels, mask=labels >= 0, reduction="mean")
      >>> print(f"{loss:.4f}")  # (3 / 4) ** 2 * log(4)
      0.7798
    """
    if not callable(function):
        raise TypeError(f"function must come first and be callable, got {type(function).__name__}.")
    shared = {} if shared is None else shared
    if not isinstance(shared, Mapping) or not all(isinstance(name, str) for name in shared):
        raise TypeError(
            "shared must be a dict whose keys name keyword arguments of function, such as "
            f"{{'scale': scale}}, got {type(shared).__name__}."
        )
    if (
        any(is_key(x) and not x.ndim for x in jax.tree.leaves(arrays))
        and getattr(logits, "ndim", 1) > 1
    ):
        raise ValueError(
            "arrays holds a single key. For a draw for each token, pass jax.random.split(key, "
            "token_shape); for one draw that all tokens share, pass the key in shared."
        )
    rows, row_structure = _named_leaves("arrays", arrays)
    whole, shared_structure = _named_leaves("shared", dict(shared))
    lazy = {name: x for name, x in rows.items() if isinstance(x, LazyLogits)}
    options = [
        *(Option(n, as_array(n, x), Kind.ROW) for n, x in rows.items() if n not in lazy),
        *(Option(n, as_array(n, x), Kind.SHARED) for n, x in whole.items()),
    ]
    integers = [o for o in options if o.kind is Kind.ROW and o.value.dtype.kind == "i"]
    if mask is None:
        check_mask = functools.partial(_unmarked_or_weighed, integers, weights)
        options.append(Option("mask", True, Kind.FLAG, check_mask, may_ignore=True))
    heads = [check_logits(name, x) for name, x in ({"logits": logits} | lazy).items()]
    options += [soft_cap_option(head, None, f"soft_cap {i}") for i, head in enumerate(heads)]
    request = Request(num_classes, mask, (), weights, reduction)
    how = Execution(chunk_size, implementation, class_axis_name, batch_axis_name, mesh)
    arguments = check(heads, options, request, how, whole_rows=True)
    by_token, by_name = [name for name in rows if name not in lazy], list(whole)

    def of_token(*leaves: jax.Array) -> tuple[jax.Array, Any]:
        named = dict(zip(["logits", *lazy, *by_token, *by_name], leaves, strict=True))
        positional = row_structure.unflatten(named[name] for name in rows)
        keywords = shared_structure.unflatten(named[name] for name in whole)
        result = function(named["logits"], *restore_keys(positional), **restore_keys(keywords))
        return _value_and_aux(result, has_aux)

    traced = _trace(of_token, arguments, by_token, by_name)
    constants = {f"constant {i}": x for i, x in enumerate(traced.closed_over)}
    kinds = (*arguments.call.kinds, *((name, Kind.CONSTANT) for name in constants))
    call = dataclasses.replace(arguments.call, kinds=kinds)
    watched = tuple(option.name for option in integers if mask is None)
    names = tuple(constants), tuple(by_token), tuple(by_name)
    classes = tuple(source.num_classes for source in arguments.sources)
    stored = getattr(arguments.sources[0], "storage", None) is not None
    op = _MapTokens(traced.steps, *names, watched, classes, stored, call.placement)
    results = run(op, Arguments(call, arguments.sources, {**arguments.given, **constants}))
    leaves, structure = jax.tree.flatten(traced.steps.results[1])
    aux = jax.tree.unflatten(structure, [results[f"aux {i}"] for i in range(len(leaves))])
    aux = restore_keys(aux)
    return (results["value"], aux) if has_aux else results["value"]


def _marked(x: AnyArray, rank: int) -> AnyArray:
    """Which tokens have -100 or the smallest int32, with which the other ops ignore a token."""
    found = (x == -100) | (x == NO_CLASS) if x.dtype.itemsize >= 4 else x == -100
    return found.any(tuple(range(rank, x.ndim)))


def _unmarked_or_weighed(
    integers: Sequence[Option], weights: ArrayLike | None, call: Call
) -> AnyArray | None:
    """The mask of a call without one. It raises if a concrete marked token has a weight."""
    weighed = on_token_axes(as_array("weights", 1 if weights is None else weights), call) != 0
    mask: Any = np.True_
    known = concrete(weighed)
    for option in integers:
        values = concrete(option.value)
        marked = _marked(option.value if values is None else values, len(call.token_shape))
        if values is not None and known is not None and (marked & known).any():
            raise ValueError(
                f"{option.name} holds -100 or the smallest int32, which function would take for a "
                "class. To ignore those tokens pass a mask, such as mask=labels != -100. To keep "
                "every token, pass mask=True."
            )
        mask = mask if weights is None else mask & (weighed | ~marked)
    return None if weights is None else as_array("mask", mask)


def _named_leaves(name: str, tree: object) -> tuple[dict[str, Any], Any]:
    """The leaves by their paths. A `LazyLogits` is one leaf, and keys become integers."""
    leaves, structure = jax.tree.flatten_with_path(
        keys_as_integers(tree), is_leaf=lambda x: isinstance(x, LazyLogits)
    )
    paths = (jax.tree_util.keystr(path).removesuffix(".key_data") for path, _ in leaves)
    return {name + path: x for path, (_, x) in zip(paths, leaves, strict=True)}, structure


def _trace(
    function: Callable[..., Any], arguments: Arguments, by_token: list[str], by_name: list[str]
) -> Traced:
    """Traces the function for one token, and raises if it cannot serve."""
    (call, sources, given), rank = arguments, len(arguments.call.token_shape)
    placement, mesh = call.placement, call.placement.mesh.abstract_mesh
    shapes: list[Any] = [((source.num_classes,), call.dtype) for source in sources]
    shapes += [(given[name].shape[rank:], jax.typeof(given[name]).dtype) for name in by_token]
    shapes += [(given[name].shape, jax.typeof(given[name]).dtype) for name in by_name]
    axes = varying(sources, given).union(placement.with_typed_axes().manual_axes(*call.dims()))

    def traced(axes: frozenset[str]) -> Traced:
        types = jax.make_jaxpr(lambda: vary([jnp.zeros(*x) for x in shapes], axes))().out_avals
        found = trace(function, *types)
        for constant in found.closed_over:
            is_traced = isinstance(constant, jax.core.Tracer)
            if is_traced or jax.typeof(constant).sharding.mesh.explicit_axes:
                raise ValueError(
                    f"function closes over a {jax.typeof(constant)} that is traced, or lies on a "
                    "mesh with Explicit axes. Pass it as shared={'name': value}, and take it as "
                    "that keyword argument."
                )
        return found

    # The compiler splits the function over the classes, so it is traced for Auto axes.
    context = placement.context()
    if mesh.explicit_axes and not call.reference:
        turned = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        context = jax.sharding.use_abstract_mesh(turned)
    try:
        with context:
            found = traced(axes)
    except (TypeError, ValueError, NotImplementedError) as error:
        traced(frozenset())  # If it fails on ordinary arrays too, that error is the clearer.
        if not axes:
            raise
        raise TypeError(
            "function has a loop or a cond that mixes a constant with a token's values, which JAX "
            "cannot type inside your shard_map. Add jnp.zeros_like(logits[0]) to that constant."
        ) from error
    _check_loops(found.steps, placement, {source.num_classes for source in sources})
    rows = [False] * len(found.closed_over) + [True] * (len(shapes) - len(by_name))
    return Traced(found.closed_over, found.steps.with_keys_apart(rows + [False] * len(by_name)))


def _check_loops(steps: Steps, placement: Placement, classes: set[int | None]) -> None:
    """Raises for a loop in which some devices could wait for others that have left it."""
    mesh = placement.mesh
    manual = placement.nontrivial(mesh.manual_axes)
    if not (manual and placement.nontrivial((*mesh.auto_axes, *mesh.explicit_axes))):
        return
    loops = [step for step in every_step(steps.jaxpr) if step.primitive.name == "while"]
    inside = (s for x in loops for j in core.jaxprs_in_params(x.params) for s in every_step(j))
    if any(classes.intersection(getattr(x.aval, "shape", ())) for s in inside for x in s.invars):
        raise ValueError(
            "function has a while_loop over the classes, whose trips may differ between the "
            f"devices of manual mesh axis {describe(manual)}. The compiler may put a collective "
            "of all devices in it, which would hang. Call map_tokens outside your shard_map, or "
            "use a fixed number of trips."
        )


def _value_and_aux(result: Any, has_aux: bool) -> tuple[jax.Array, Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"With has_aux=True, function must return (value, aux), got {_described(result)}."
        )
    value, aux = result if has_aux else (result, None)
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(
            f"function must return one floating scalar, got {_described(value)}. To return "
            "more, return (value, aux) and pass has_aux=True."
        )
    value = jnp.asarray(value)
    if value.ndim or not is_floating(value):
        raise (ValueError if value.ndim else TypeError)(
            f"function must return one floating scalar, got {_described(value)}. It sees one "
            "token, so sum over the classes, and cast a count or a flag with .astype(float)."
        )
    aux = keys_as_integers(aux)
    return value, jax.tree.map(lambda x: jnp.asarray(as_array("each leaf of aux", x)), aux)


def _described(result: object) -> str:
    if isinstance(result, jax.Array):
        return f"an array of shape {result.shape} and dtype {result.dtype}"
    return f"a {type(result).__name__}"


@dataclasses.dataclass(frozen=True)
class _MapTokens(Op):
    """The caller's function, which takes its constants, the logits, the rows and the shared arrays.

    The fields name those options. A token that is marked in a `watched` one gets NaN.
    """

    traced: Steps
    constants: tuple[str, ...]
    by_token: tuple[str, ...]
    by_name: tuple[str, ...]
    watched: tuple[str, ...]
    classes: tuple[int | None, ...]
    stored: bool
    placement: Placement

    @property
    def steps(self) -> Steps:  # type: ignore[override]
        return self.traced

    def formula(self, tokens: Tokens) -> Results:
        kept, given = tokens.kept, tokens.given

        def real_classes(index: int) -> jax.Array:
            logits = tokens.sources[index].form(tokens.passes[index])
            if logits.ndim == 2:
                logits = self.placement.constrain(logits, P("tokens", CLASSES))
            else:
                logits = whole_rows(logits, self.placement.shards(CLASSES))
            return apply_cap(logits[:, : self.classes[index]], given.get(f"soft_cap {index}"))

        # An ignored token has a kept one's rows. If there is none they are zeros, at which the
        # function may have no derivative, so these selects keep them out of every gradient.
        rows = [*map(real_classes, range(len(tokens.sources))), *(given[n] for n in self.by_token)]
        rows = [keep_rows(kept, x, lax.stop_gradient(x)) if is_inexact(x) else x for x in rows]
        shared = [given[name] for name in self.by_name]
        shared = [jnp.where(kept.any(), x, lax.stop_gradient(x)) for x in shared]
        constants = [given[name] for name in self.constants]
        results = jax.vmap(lambda rows: self.traced(*constants, *rows, *shared))(rows)
        for name in self.watched:
            good = ~(kept & _marked(given[name], 1))
            results = [nan_unless(good, x) if is_floating(x) else x for x in results]
        value, *aux = results
        if tokens.passes[0].tuned and not self.stored:
            # If XLA fused the value with its cotangent, their passes could not merge.
            value = lax.optimization_barrier(value)
        return {"value": value.astype(rows[0].dtype)} | {f"aux {i}": x for i, x in enumerate(aux)}

    def results(self, call: Call, given: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
        aux = enumerate(jax.tree.leaves(self.traced.results[1]))
        return super().results(call, given) | {f"aux {i}": t for i, t in aux}
