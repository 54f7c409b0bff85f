"""The random draws in a function that is traced for one chunk of rows and run on many."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

# By name, since JAX exports only some of them. The first operand of each is the key.
_DRAWS = (
    "random_bits",
    "raw_bits",
    "random_split",
    "random_gamma",
    "random_poisson",
    "rng_bit_generator",
)
_BATCHED_FROM_FIRST_KEY = ("key<rbg>", "key<urbg>")


@dataclasses.dataclass(frozen=True)
class Draw:
    """One step that makes random numbers or new keys.

    Attributes:
      keys: The type of its keys.
      from_rows: Whether the keys depend on the function's rows.
      from_ids: Whether they depend on an array that may tell every row from every other.
      per_key: How many numbers it draws from each key.
      versions: How many values its keys take in the loops around it.
    """

    keys: jax.core.ShapedArray
    from_rows: bool
    from_ids: bool
    per_key: int
    versions: int


def find_draws(jaxpr: core.Jaxpr, constants: int, ids: Sequence[bool]) -> list[Draw]:
    """The draws, at any depth, of a function whose inputs are some `constants` and then rows.

    `ids` flags the rows that may hold a different key or id for every row.
    """

    def visit(
        jaxpr: core.Jaxpr, rows: Sequence[int], ids: Sequence[int], versions: Sequence[int]
    ) -> Iterator[Draw]:
        readers = _sure_readers(jaxpr, ids)
        steps = zip(_steps(jaxpr, rows), _steps(jaxpr, versions), strict=True)
        for (step, from_rows), (_, counts) in steps:
            from_ids = _among(step.invars, readers)
            if step.primitive.name in _DRAWS:
                keys, drawn = _type(step.invars[0]), _type(step.outvars[-1])
                per_key = drawn.size // max(keys.size, 1)
                yield Draw(keys, bool(from_rows[0]), bool(from_ids[0]), per_key, max(counts[0], 1))
            for inner in core.jaxprs_in_params(step.params):
                inside = _in_scan(step, inner, counts) if step.primitive.name == "scan" else counts
                yield from visit(
                    inner, *(_passed_to(inner, x) for x in (from_rows, from_ids, inside))
                )

    rows, flags = ([False] * constants + list(x) for x in ([True] * len(ids), ids))
    return list(visit(jaxpr, rows, flags, [1] * len(rows)))


def spans_rows(draws: Sequence[Draw], with_more_rows: Sequence[Draw]) -> bool:
    """Whether some draw has an axis of rows without having a key for each row.

    One trace cannot tell: a weight may be as wide as the chunk is long.
    """

    def amounts(draws: Sequence[Draw]) -> tuple[int, set[int]]:
        shared = sum(d.keys.size * d.per_key * d.versions for d in draws if not d.from_rows)
        return shared, {d.per_key for d in draws if d.from_rows}

    return amounts(draws) != amounts(with_more_rows)


def may_span_rows(draws: Iterable[Draw], rows: int) -> bool:
    """A guess at `spans_rows`, for a function that can be traced for only one number of `rows`."""
    return any(d.per_key * (1 if d.from_rows else d.keys.size) % rows == 0 for d in draws)


def keep_keys_apart(jaxpr: core.Jaxpr, rows: Sequence[int]) -> core.Jaxpr:
    """Makes each row's draws depend on that row's key alone. `rows` flags the inputs that are rows.

    A batched draw from "rbg" or "unsafe_rbg" keys reads only the first key, and so repeats in all
    chunks that start alike. A loop over the keys would not help under a further `vmap`. So each
    such key seeds a Threefry key, from which the draw is made.
    """

    def rewrite(step: core.JaxprEqn, from_rows: list[int]) -> core.JaxprEqn:
        if not any(from_rows):
            return step
        draws = step.primitive.name in _DRAWS and from_rows[0]
        if draws or step.primitive.name == "random_fold_in":
            batches_badly = str(_type(step.invars[0]).dtype) in _BATCHED_FROM_FIRST_KEY
            return _through_threefry(step) if batches_badly else step
        params = {name: nested(value, from_rows) for name, value in step.params.items()}
        if _same(params.values(), step.params.values()):
            return step
        if step.primitive.name.startswith(("custom_jvp", "custom_vjp", "custom_vmap")):
            raise ValueError(
                "A custom_jvp, custom_vjp or custom_vmap function draws from an 'rbg' key for each "
                "row, and a batch of such draws reads only its first key. Draw outside that "
                "function, or make the keys from jax.random.key(seed, dtype='threefry2x32')."
            )
        return step.replace(params=params)

    def nested(value: Any, from_rows: list[int]) -> Any:
        if isinstance(value, core.Jaxpr):
            return keep_keys_apart(value, _passed_to(value, from_rows))
        if isinstance(value, core.ClosedJaxpr):
            inner = nested(value.jaxpr, from_rows)
            return value if inner is value.jaxpr else core.ClosedJaxpr(inner, value.consts)
        if type(value) is tuple:
            items = tuple(nested(item, from_rows) for item in value)
            return value if _same(items, value) else items
        return value

    steps = [rewrite(*pair) for pair in _steps(jaxpr, rows)]
    return jaxpr if _same(steps, jaxpr.eqns) else jaxpr.replace(eqns=steps)


def threefry_key(key_data: jax.Array) -> jax.Array:
    """A Threefry key that is seeded by one key of any kind. Under `vmap`, each draws on its own."""
    key = jax.random.wrap_key_data(jnp.resize(key_data, (2,)), impl="threefry2x32")
    return functools.reduce(jax.random.fold_in, key_data[2:], key)


def _through_threefry(step: core.JaxprEqn) -> core.JaxprEqn:
    def draw(keys: jax.Array, *operands: jax.Array) -> object:
        seeded = _each(threefry_key, keys.ndim)(jax.random.key_data(keys))
        drawn = step.primitive.bind(seeded, *operands, **step.params)
        if not jnp.issubdtype(_type(step.outvars[0]).dtype, jax.dtypes.prng_key):
            return drawn
        words = _each(lambda key: jax.random.bits(key, (4,), jnp.uint32), drawn.ndim)(drawn)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(keys))

    # On Explicit axes, JAX 0.10 traces a draw with those axes turned Auto.
    mesh = _type(step.invars[0]).sharding.mesh
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    with jax.disable_jit(False), jax.sharding.use_abstract_mesh(mesh):
        (call,) = jax.make_jaxpr(jax.jit(draw))(*map(_type, step.invars)).eqns
    return call.replace(invars=step.invars, outvars=step.outvars)


def _each(function: Callable[..., jax.Array], rank: int) -> Callable[..., jax.Array]:
    return functools.reduce(lambda f, _: jax.vmap(f), range(rank), function)


def _steps(jaxpr: core.Jaxpr, marks: Sequence[int]) -> Iterator[tuple[core.JaxprEqn, list[int]]]:
    """Each step, and for each operand the greatest of the `marks` of the inputs that it reads."""
    marked = dict(zip(jaxpr.invars, marks, strict=True))
    for step in jaxpr.eqns:
        operands = [marked.get(x, 0) if isinstance(x, core.Var) else 0 for x in step.invars]
        marked.update(dict.fromkeys(step.outvars, max(operands, default=0)))
        yield step, operands


def _sure_readers(jaxpr: core.Jaxpr, flags: Sequence[int]) -> set[core.Var]:
    """The values that read a flagged input. Unlike `_steps`, it tells a call's results apart."""
    readers = set(itertools.compress(jaxpr.invars, flags))
    for step in jaxpr.eqns:
        operands = _among(step.invars, readers)
        if not any(operands):
            continue
        results = set(step.outvars)
        for inner in core.jaxprs_in_params(step.params):
            if len(inner.outvars) == len(step.outvars):
                reading = _among(inner.outvars, _sure_readers(inner, _passed_to(inner, operands)))
                results &= set(itertools.compress(step.outvars, reading))
        readers |= results
    return readers


def _among(atoms: Sequence[object], variables: set[core.Var]) -> list[int]:
    return [isinstance(x, core.Var) and x in variables for x in atoms]


def _passed_to(inner: core.Jaxpr, marks: list[int]) -> list[int]:
    """The marks of a step's last operands, which are what a call, branch or loop body takes."""
    extra = len(marks) - len(inner.invars)
    return marks[extra:] if extra >= 0 else [max(marks, default=0)] * len(inner.invars)


def _in_scan(scan: core.JaxprEqn, body: core.Jaxpr, counts: list[int]) -> list[int]:
    """How many values each operand takes inside a scan, given the `counts` outside it."""

    # The parameter that counts the constants differs between JAX versions. The ranks do not.
    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

    constants = unstacked(scan.invars, body.invars) - unstacked(scan.outvars, body.outvars)
    return counts[:constants] + [max(n, 1) * scan.params["length"] for n in counts[constants:]]


def _type(atom: core.Var | core.Literal) -> jax.core.ShapedArray:
    assert isinstance(atom.aval, jax.core.ShapedArray)
    return atom.aval


def _same(these: Iterable[object], those: Iterable[object]) -> bool:
    return all(a is b for a, b in zip(these, those, strict=True))
