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

from jaxce._core.checks import ArrayLike, as_array, is_floating, warn
from jaxce._core.draws import keep_keys_apart
from jaxce._core.keys import keys_as_integers, restore_keys
from jaxce._core.rows import keep_rows, with_stand_in
from jaxce._logits import reference
from jaxce._logits.arguments import Arguments, Kind
from jaxce._logits.call import Call
from jaxce._logits.lazy import LazyLogits
from jaxce._logits.op import Op, TokenChunk
from jaxce._logits.options import Option
from jaxce._logits.results import Results
from jaxce._logits.run import run
from jaxce._logits.sources import Source
from jaxce._ops.signatures import MapTokensOptions
from jaxce._sharding.placement import AnyMesh, AxisName, BatchAxisName
from jaxce._sharding.varying import vary, varying

_MIXED_TYPES = (
    "function has a loop or a cond that mixes a constant with a token's values, which JAX cannot "
    "type on a shard of the tokens. Add jnp.zeros_like(logits[0]) to that constant."
)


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
    products, and any gradient of the value takes two if only `hidden` is trained.

    The op cannot tell a label from other data, and indexing is JAX's: -100 wraps, and an id that is
    too large clamps. So pass a `mask`. The options that are not listed below are those of
    `softmax_cross_entropy`.

    Args:
      function: `function(logits, *arrays, **shared)` gets one token's real classes,
        `[num_classes]`, in at least float32. It returns one floating scalar, or with `has_aux` that
        and a pytree of arrays. It may not close over a traced value.
      logits: A `LazyLogits`, or an array `[..., V]`.
      *arrays: Pytrees. A leaf starts with all the token axes, any of which may have length 1, and
        `function` gets the rest of it: a label, `K` ids, a key. A `LazyLogits` among them arrives
        as its own real classes' logits.
      shared: Pytrees by name, which every token's call gets whole. They get their gradients.
      mask: Booleans, `[...]` with 1 for any axis: True keeps a token. It alone says which are
        ignored. Their value and `aux` are 0, and they reach no gradient.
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
    if any(map(_is_one_key, jax.tree.leaves(arrays))) and getattr(logits, "ndim", 1) > 1:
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

    def of_leaves(leaves: Mapping[str, jax.Array]) -> Any:
        positional = row_structure.unflatten(leaves[name] for name in rows)
        keywords = shared_structure.unflatten(leaves[name] for name in whole)
        return function(leaves["logits"], *restore_keys(positional), **restore_keys(keywords))

    run_op = functools.partial(
        run,
        logits={"logits": logits} | lazy,
        options=options,
        mask=True if mask is None and weights is not None else mask,
        weights=weights,
        reduction=reduction,
        num_classes=num_classes,
        chunk_size=chunk_size,
        implementation=implementation,
        class_axis_name=class_axis_name,
        batch_axis_name=batch_axis_name,
        mesh=mesh,
    )
    names = "logits", *lazy
    for op in (_MapTokens, _MapAllTokens):
        try:
            result = run_op(op(_TokenFunction(of_leaves, bool(has_aux)), names))
        except _FailsOnShards as error:
            cause = error.__cause__
            continue
        if not op.splits_tokens:
            warn(f"{_MIXED_TYPES} Until then no token is skipped, and the traffic may be high.")
        return result
    raise TypeError(_MIXED_TYPES) from cause


class _FailsOnShards(Exception):
    """The caller's function could be traced on ordinary arrays, but not inside a `shard_map`."""


def _is_one_key(x: object) -> bool:
    return isinstance(x, jax.Array) and not x.ndim and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _named_leaves(name: str, tree: object) -> tuple[dict[str, Any], Any]:
    """The leaves by their paths. A `LazyLogits` is one leaf, and keys become integers."""
    leaves, structure = jax.tree.flatten_with_path(
        keys_as_integers(tree), is_leaf=lambda x: isinstance(x, LazyLogits)
    )
    paths = (jax.tree_util.keystr(path).removesuffix(".key_data") for path, _ in leaves)
    return {name + path: x for path, (_, x) in zip(paths, leaves, strict=True)}, structure


class _TokenFunction:
    """The caller's function of one token's arrays by name, which gives a flat list of results.

    JAX traces our backward pass after `map_tokens` has returned, when a variable that the function
    closes over may have changed. So its first trace on the mesh is kept.
    """

    def __init__(self, function: Callable[[Mapping[str, jax.Array]], Any], has_aux: bool) -> None:
        self._function, self.has_aux = function, has_aux
        self._traced: core.ClosedJaxpr | None = None

    def check(self, types: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        """Raises if it cannot serve, and learns the structure of its `aux`."""
        closed, result = jax.make_jaxpr(self._results, return_shape=True)(types)
        for constant in closed.consts:
            if (
                isinstance(constant, jax.core.Tracer)
                or jax.typeof(constant).sharding.mesh.explicit_axes
            ):
                raise ValueError(
                    f"function closes over a {jax.typeof(constant)} that is traced, or lies on a "
                    "mesh with Explicit axes. Pass it as shared={'name': value}, and take it as "
                    "that keyword argument."
                )
        self.aux_structure: Any = jax.tree.structure(result[1])
        self.aux_names = [f"aux {i}" for i in range(len(jax.tree.leaves(result[1])))]

    def over_tokens(
        self, kept: jax.Array, rows: Mapping[str, jax.Array], shared: Mapping[str, jax.Array]
    ) -> Results:
        """The results for the tokens along the first axis of `rows`."""
        # Selects keep what an ignored token computes, NaN included, out of every derivative. A
        # shared array has no row to select, and is safe only if some kept token can stand in.
        rows = {name: with_stand_in(kept, x) for name, x in rows.items()}
        shared = {
            name: jnp.where(kept.any(), x, lax.stop_gradient(x)) for name, x in shared.items()
        }
        if self._traced is None:
            one = {n: vary(jnp.zeros(x.shape[1:], x.dtype), varying(x)) for n, x in rows.items()}
            try:
                closed = jax.make_jaxpr(lambda a, b: self._results(a | b))(one, shared)
            except TypeError as error:
                raise _FailsOnShards from error
            flags = [True] * len(rows) + [False] * len(shared)
            self._traced = core.ClosedJaxpr(keep_keys_apart(closed.jaxpr, flags), closed.consts)
        traced = self._traced

        def of_token(rows: Mapping[str, jax.Array]) -> list[jax.Array]:
            return jax.core.eval_jaxpr(
                traced.jaxpr, traced.consts, *jax.tree.leaves((rows, shared))
            )

        value, *aux = (keep_rows(kept, x) for x in jax.vmap(of_token)(rows))
        return {"value": value.astype(rows["logits"].dtype)} | dict(
            zip(self.aux_names, aux, strict=True)
        )

    def _results(self, arrays: Mapping[str, jax.Array]) -> tuple[jax.Array, Any]:
        result = self._function(arrays)
        if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"With has_aux=True, function must return (value, aux), got {_described(result)}."
            )
        value, aux = result if self.has_aux else (result, None)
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
    """`names` are those of the logits: the first, and any among the arrays."""

    function: _TokenFunction
    names: tuple[str, ...]
    ignored_integer = 0
    whole_rows = True
    is_reusable = False

    def check(self, sources: Sequence[Source], arguments: Arguments, call: Call) -> None:
        def type_of(x: Any, skip: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape[skip:], jax.typeof(x).dtype)

        rank, pairs = len(call.token_shape), zip(self.names, sources, strict=True)
        types = {name: jax.ShapeDtypeStruct((x.num_classes,), call.dtype) for name, x in pairs}
        types |= {name: type_of(x, rank) for name, x in arguments.of_kind(Kind.ROW).items()}
        types |= {name: type_of(x, 0) for name, x in arguments.of_kind(Kind.SHARED).items()}
        self.function.check(types)

    def formula(self, chunk: TokenChunk) -> Results:
        return self._apply(chunk.kept, chunk.logits, chunk.given)

    def cpu_footprint(self) -> int:
        return len(self.names)

    def outputs(self, call: Call) -> frozenset[str]:
        return frozenset(self.function.aux_names)

    def deliver(self, results: Results) -> Any:
        aux = self.function.aux_structure.unflatten(results[n] for n in self.function.aux_names)
        return (results["value"], restore_keys(aux)) if self.function.has_aux else results["value"]

    def reference(self, whole: reference.Whole) -> Any:
        shape = whole.call.token_shape

        def flat(x: jax.Array) -> jax.Array:
            rest = x.shape[len(shape) :]
            return jnp.broadcast_to(x, (*shape, *rest)).reshape(whole.kept.size, *rest)

        logits = [flat(whole.logits(i)) for i in range(len(self.names))]
        given = {n: flat(x) if n.startswith("arrays") else x for n, x in whole.given.items()}
        results = self._apply(whole.kept.ravel(), logits, given)
        results = {name: x.reshape((*shape, *x.shape[1:])) for name, x in results.items()}
        aux = {name: whole.placed(results[name], 0) for name in self.function.aux_names}
        return self.deliver(aux | {"value": whole.loss(results["value"], {})})

    def _apply(
        self, kept: jax.Array, logits: Sequence[jax.Array], given: Mapping[str, jax.Array]
    ) -> Results:
        rows = dict(zip(self.names, logits, strict=True))
        rows |= {name: x for name, x in given.items() if name.startswith("arrays")}
        shared = {name: x for name, x in given.items() if name.startswith("shared")}
        return self.function.over_tokens(kept, rows, shared)


@dataclasses.dataclass(frozen=True)
class _MapAllTokens(_MapTokens):
    splits_tokens = False
