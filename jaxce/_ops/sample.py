"""An exact draw from the softmax of split classes, after top-k, top-p and min-p.

Nothing is sorted or gathered. Each cut keeps the classes whose logit reaches some *floor*, and a
search over the bits of that floor needs only sums over the classes. The draw then takes one uniform
number for each token, and finds where it falls among the kept classes' running sum.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.arrays import MAX_COUNT, AnyArray, is_integer, is_key, nan_unless
from jaxce._core.checks import ArrayLike, concrete
from jaxce._logits.call import Call, Checked, Kind, warn_if_classes_may_be_gathered
from jaxce._logits.lazy import LazyLogits, check_logits
from jaxce._logits.options import FRACTION, Option, check_per_token, known, soft_cap_option
from jaxce._logits.run import ROW_EXTRAS, Execution, Extras, Request, check, run, with_extras
from jaxce._logits.softmax import NO_CLASS, Columns, Softmax
from jaxce._logits.sources import LogitArray, Projection
from jaxce._logits.tokens import Op, Results, Tokens
from jaxce._mesh.collectives import vary, varying
from jaxce._mesh.loss_rules import CLASSES
from jaxce._mesh.placement import AnyMesh, AxisName, BatchAxisName, is_typed
from jaxce._mesh.rules import describe
from jaxce._ops.signatures import LogProbsAndIds, NoExtras, SampleOptions, SomeExtras
from jaxce._sweep.draws import threefry_key

_UNIFORM = "key"  # The option that holds each token's uniform number, as errors should call it.
_BLOCK = 256  # A draw chooses a block of this many classes, and then a class in it.


@overload
def sample(
    key: jax.Array,
    logits: ArrayLike | LazyLogits,
    *,
    extras: NoExtras = ...,
    **options: Unpack[SampleOptions],
) -> LogProbsAndIds: ...
@overload
def sample(
    key: jax.Array,
    logits: ArrayLike | LazyLogits,
    *,
    extras: SomeExtras,
    **options: Unpack[SampleOptions],
) -> tuple[LogProbsAndIds, Extras]: ...
@overload
def sample(
    key: jax.Array,
    logits: ArrayLike | LazyLogits,
    *,
    extras: Iterable[str],
    **options: Unpack[SampleOptions],
) -> Any: ...
def sample(
    key: jax.Array,
    logits: ArrayLike | LazyLogits,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    num_classes: int | None = None,
    extras: str | Iterable[str] = (),
    chunk_size: int | None = None,
    implementation: str | None = None,
    class_axis_name: AxisName = None,
    batch_axis_name: BatchAxisName = None,
    mesh: AnyMesh | None = None,
) -> Any:
    """Draws one class for each token, exactly, without sorting or gathering the classes.

    The cap and the temperature come first, then top-k, then top-p on what that left, and then
    min-p. Equal logits are kept or cut together, and the likeliest class is always kept. Each
    setting may be traced, and may be a scalar or `[...]` with 1 for any axis.

    The options that it shares with `softmax_cross_entropy` mean the same here.

    Args:
      key: One PRNG key, or one for each token, `[...]`. With a key of its own, a token's draw does
        not depend on the rest of the batch. Inside `shard_map`, devices that hold different tokens
        draw differently from one key, and devices that split the classes need the same key.
      logits: Scores of shape `[..., V]`, or a `LazyLogits`. A class at `-inf` is never drawn.
      temperature: A divisor of the capped logits. 0 gives the likeliest class, the lowest on a tie,
        with a log-probability of 0.
      top_k: Keeps each class that has fewer than this many likelier ones. None or 0 cuts nothing.
      top_p: Keeps each class whose likelier ones hold less than this share of the probability. None
        or 1 cuts nothing.
      min_p: Keeps each class that has at least this share of the likeliest one's probability. None
        or 0 cuts nothing.
      mask: Booleans, `[...]` with 1 for any axis: True keeps a token. The others get a
        log-probability of 0, and as id the smallest int32, which equals no label.
      extras: Any of `"logsumexp"`, `"entropy"` and `"prediction"`, each of shape `[...]`. They are
        of the distribution before any cut, and at temperature 1 where the temperature is 0.

    Returns:
      `(log_probs, ids)`, both of shape `[...]`, or `((log_probs, ids), Extras)` if `extras` names
      any. `log_probs` is of the distribution that was drawn from, and its derivative holds the kept
      classes fixed. A token with a traced setting out of range, or whose row has no softmax (NaN,
      or only `-inf`), gets NaN and the smallest int32.

    Examples:
      >>> logits = jnp.log(jnp.array([[1.0, 6.0, 2.0, 1.0]] * 2))
      >>> log_probs, ids = jaxce.sample(jax.random.key(0), logits, top_p=[0.5, 0.7])
      >>> print(ids, jnp.exp(log_probs).round(2))  # The second keeps classes 1 and 2.
      [1 2] [1.   0.25]
    """
    checked = check_logits("logits", logits)
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    options = [
        *(_setting(name, value) for name, value in settings.items()),
        _uniform_option(key, checked, (settings, mask), names_tokens=batch_axis_name is not None),
        soft_cap_option(checked, soft_cap),
    ]
    request = Request(num_classes, mask, extras)
    how = Execution(chunk_size, implementation, class_axis_name, batch_axis_name, mesh)
    arguments = check([checked], options, request, how, ROW_EXTRAS)
    warn_if_classes_may_be_gathered(arguments.call, checked, class_axis_name)
    results = run(_Sample(is_array=not checked.lazy), arguments)
    return with_extras((results["value"], results["ids"]), results, arguments)


class _Range(NamedTuple):
    """The values that a setting may have, and the one that has no effect."""

    expected: str
    holds: Callable[[Any], Any]
    neutral: int


_RANGES = {
    "temperature": _Range("finite and at least 0", lambda x: (x >= 0) & (x < np.inf), 1),
    "top_k": _Range("at least 0", lambda x: x >= 0, 0),
    "top_p": _Range(*FRACTION, 1),
    "min_p": _Range(*FRACTION, 0),
}


def _setting(name: str, value: ArrayLike | None) -> Option:
    """A setting for each token. A concrete one without effect is left out, and costs nothing."""
    expected, holds, neutral = _RANGES[name]

    def check(call: Call) -> AnyArray | None:
        array = check_per_token(name, value, call)
        if array.dtype == bool or (name == "top_k" and not is_integer(array)):
            wanted = "an integer" if name == "top_k" else "a number"
            raise TypeError(f"{name} must be {wanted}, got dtype {array.dtype}.")
        values = concrete(array)
        if values is not None and (values == neutral).all():
            return None
        if name == "top_k":  # A cast alone would wrap a large one around.
            limits = jnp.iinfo(array.dtype)
            return array.clip(max(limits.min, -1), min(limits.max, MAX_COUNT)).astype(np.int32)
        with np.errstate(over="ignore"):  # What the dtype cannot hold is refused as infinite.
            return array.astype(call.dtype)

    def check_kept(checked: AnyArray, kept: Any, call: Call) -> Any:
        values = known(checked, call)
        if values is not None and (bad := kept & ~holds(values)).any():
            got = (
                f", got {values}" if not values.ndim else f" for every kept token. {bad.sum()} fail"
            )
            raise ValueError(f"{name} must be {expected}{got}. To turn it off, pass {neutral}.")
        return kept

    kind = Kind.FLAG if name == "top_k" else Kind.TOKEN
    return Option(f"sampling {name}", value, kind, check, check_kept)


def _uniform_option(key: Any, logits: Checked, by_token: Any, names_tokens: bool) -> Option:
    """One uniform number for each token. It is drawn here, in the caller's order of the tokens.

    Devices hold different tokens if their `logits`, or their other arguments `by_token`, differ.
    """
    is_raw = isinstance(key, AnyArray) and not is_key(key) and key.dtype == np.uint32
    if not (is_raw or is_key(key)):
        raise TypeError(
            f"key must come first, and be made by jax.random.key, got {type(key).__name__}"
            f"{f' of dtype {key.dtype}' if isinstance(key, AnyArray) else ''}."
        )
    keys = jax.random.wrap_key_data(key) if is_raw else key
    names_tokens |= logits.lazy is not None and logits.lazy.batch_axis_name is not None

    def check(call: Call) -> AnyArray:
        placement, mesh = call.placement, jax.sharding.get_abstract_mesh()
        if keys.shape not in ((), call.token_shape):
            raise ValueError(
                f"key must be one key, or one for each token in shape {call.token_shape}, got "
                f"{keys.shape}. For a key for each sequence, split each into its tokens' keys."
            )
        if keys.shape:
            return _uniform_for_each(jax.random.key_data(keys), call.dtype)
        others = placement.nontrivial(mesh.manual_axes)
        others = tuple(axis for axis in others if axis not in placement.manual_axes(CLASSES))
        if not (names_tokens or is_typed(others)):
            raise ValueError(
                "Under pmap or check_vma=False, sample cannot see whether the devices along mesh "
                f"axis {describe(others)} hold different tokens. Name the axes along which they do "
                "in batch_axis_name, or pass batch_axis_name=() to draw from each device's key as "
                "it is."
            )
        arrays = [x for x in jax.tree.leaves(by_token) if isinstance(x, jax.Array)]
        differing = varying(logits.source)
        if isinstance(source := logits.source, Projection):  # Split rows make one kernel.
            differing = differing - set(source.row_axes) | varying(source.hidden)
        differing |= varying(arrays).union(placement.manual_axes(*call.dims()))
        own = keys
        for axis in (axis for axis in others if axis in differing):
            own = jax.random.fold_in(own, lax.axis_index(axis))
        return jax.random.uniform(own, call.token_shape, call.dtype)

    return Option(_UNIFORM, keys, Kind.TOKEN, check)


@functools.partial(jax.jit, static_argnums=1)
def _uniform_for_each(key_data: jax.Array, dtype: np.dtype) -> jax.Array:
    if key_data.ndim > 1:
        return jax.vmap(lambda data: _uniform_for_each(data, dtype))(key_data)
    return jax.random.uniform(threefry_key(key_data), (), dtype)


@dataclasses.dataclass(frozen=True)
class _Sample(Op):
    """Finds the kept classes, draws one, and gives its log-probability among them.

    Logits are compared by their `_levels`, which are integers. A pass for a derivative does not
    draw again. It is given the id, and the `border` between the kept and the cut levels.
    """

    is_array: bool
    saved = ("ids", "border")

    def cpu_footprint(self, sources: int) -> int:
        """An array has no kernel to read for each chunk, so a chunk can stay in the cache."""
        return 32 if self.is_array else sources

    def formula(self, tokens: Tokens) -> Results:
        columns, given = tokens.columns, tokens.given
        settings = {name: given[x] for name in _RANGES if (x := f"sampling {name}") in given}
        in_range = (_RANGES[name].holds(x) for name, x in settings.items())
        valid = functools.reduce(jnp.logical_and, in_range, jnp.ones_like(tokens.kept))
        greedy, temperature = jnp.zeros_like(valid), settings.get("temperature")
        if temperature is not None:
            greedy = valid & (temperature < jnp.finfo(temperature.dtype).tiny)
            temperature = nan_unless(valid, jnp.where(greedy, 1, temperature))
        logits, cap = tokens.logits(), given.get("soft_cap")
        # With a cut, every step must read the same logits, and not round its own copy of them.
        logits = lax.optimization_barrier(logits) if settings and not self.is_array else logits
        softmax = Softmax.of(columns, logits, cap, temperature, tokens.extras)
        shifted = softmax.shifted
        levels, best = _levels(shifted.logits), _levels(shifted.peak)

        if tokens.saved:
            ids, border = tokens.saved["ids"], tokens.saved["border"]
            kept = levels >= jnp.minimum(border, best)[:, None]
            weights = jnp.where(kept | (columns.ids(2) == ids[:, None]), shifted.exp, 0)
            total = columns.psum(weights.sum(-1))
        else:
            floor = _floor(tokens, settings, levels, lax.stop_gradient(shifted.exp))
            kept = levels >= jnp.where(greedy, best, jnp.minimum(floor, best))[:, None]
            if "min_p" in settings:
                kept &= shifted.values >= lax.stop_gradient(jnp.log(settings["min_p"]))[:, None]
            # NaN must stay, so that a row without a softmax is seen to have none.
            weights = jnp.where(kept | jnp.isnan(shifted.exp), shifted.exp, 0)
            weights = weights if settings else shifted.exp
            # A point of 0 takes the first kept class, however unlikely. That is right for a greedy
            # token, which keeps only its likeliest. The others move half a step away from 0.
            point = jnp.where(greedy, 0, given[_UNIFORM] + jnp.finfo(weights.dtype).epsneg)
            ids, total = _draw(columns, weights, point)
            ids = jnp.where(valid & (total > 0), ids, NO_CLASS)
            border = _border(columns, levels, kept)

        log_probs = columns.psum(shifted.at(ids[:, None]))[:, 0] - jnp.log(total)
        log_probs = nan_unless(ids >= 0, jnp.where(greedy & (ids >= 0), 0, log_probs))
        return {"value": log_probs, "ids": ids, "border": border} | softmax.extras(tokens.extras)

    def results(self, call: Call, given: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
        dtypes = {"value": call.dtype, "ids": jnp.int32, "border": _level_dtype(call.dtype)}
        return {name: jax.ShapeDtypeStruct((), dtype) for name, dtype in dtypes.items()}


def _level_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"int{8 * dtype.itemsize}")


def _levels(x: jax.Array) -> jax.Array:
    """Integers that compare as the floats `x` do."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), _level_dtype(x.dtype))
    return jnp.where(bits < 0, -(bits & jnp.iinfo(bits.dtype).max), bits)


def _floor(tokens: Tokens, settings: Results, levels: jax.Array, weights: jax.Array) -> jax.Array:
    """The lowest level that top-k and then top-p keep. The `weights` are unnormalised."""
    columns = tokens.columns
    floor = jnp.full(levels.shape[0], jnp.iinfo(levels.dtype).min)
    if "top_k" in settings:
        k, classes = settings["top_k"], columns.width * columns.shards
        floor = _highest_floor(tokens, levels, None, jnp.where(k > 0, classes - k, 0))
        weights = jnp.where(levels >= floor[:, None], weights, 0)
    if "top_p" in settings:
        # What is cut is summed, not what is kept, since that is exact for a `top_p` of 1.
        spare = (1 - lax.stop_gradient(settings["top_p"])) * columns.psum(weights.sum(-1))
        floor = jnp.maximum(floor, _highest_floor(tokens, levels, weights, spare))
    return floor


def _highest_floor(
    tokens: Tokens, levels: jax.Array, weights: jax.Array | None, spare: jax.Array
) -> jax.Array:
    """The highest level below which each row's `weights`, or else its count, is at most `spare`.

    It is found from its leading bits on. A pass over the logits tries every value of the next few
    bits: four where reading is what takes the time, and one on a CPU, where comparing does.
    """
    columns, source = tokens.columns, tokens.sources[0]
    on_cpu, width = tokens.passes[0].platform == "cpu", jnp.iinfo(levels.dtype).bits
    step = 1 if on_cpu else 4
    exact = source.logits.dtype if isinstance(source, LogitArray) else source.storage
    # The last 16 bits of a float32 that was bfloat16 are 0.
    is_short = exact == jnp.bfloat16 and "soft_cap" not in tokens.given and width == 32
    passes = (16 if is_short else width) // step

    counted = jnp.ones_like(levels, jnp.int32) if weights is None else weights

    def sums_below(floors: list[jax.Array]) -> list[jax.Array]:
        # As separate sums, a GPU would take them in several passes.
        terms = [jnp.where(levels < floor[:, None], counted, 0) for floor in floors]
        zeros = vary([jnp.zeros((), counted.dtype)] * len(terms), varying(terms))
        return columns.psum(lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), [1]))

    def next_bits(done: jax.Array, floor: jax.Array) -> jax.Array:
        unit = jnp.ones((), floor.dtype) << (width - step * (done + 1)).astype(floor.dtype)
        sums = sums_below([floor + i * unit for i in range(1, 2**step)])
        return floor + unit * sum((x <= spare).astype(floor.dtype) for x in sums)

    lowest = jnp.full(levels.shape[0], jnp.iinfo(levels.dtype).min, levels.dtype)
    lowest = vary(lowest, varying(sums_below([lowest]), spare))
    return lax.fori_loop(0, passes, next_bits, lowest)


def _border(columns: Columns, levels: jax.Array, kept: jax.Array) -> jax.Array:
    """A level halfway between the kept and the cut, so that recomputed logits fall as they did."""
    lowest = -jnp.iinfo(levels.dtype).max
    last_kept = -columns.pmax(jnp.where(kept, -levels, lowest).max(-1))
    first_cut = columns.pmax(jnp.where(kept, lowest, levels).max(-1))
    return (last_kept >> 1) + (first_cut >> 1) + ((last_kept | first_cut) & 1)


def _draw(columns: Columns, weights: jax.Array, point: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The class at each `point` in [0, 1) of the whole rows' `weights`, and those rows' totals.

    It finds the shard in which the point falls, then the block, and then the column.
    """
    count = (columns.width + _BLOCK - 1) // _BLOCK
    padded = jnp.pad(weights, [(0, 0), (0, count * _BLOCK - columns.width)])
    blocks = padded.reshape(weights.shape[0], count, _BLOCK)
    of_blocks = blocks.sum(-1)
    of_shards = columns.of_each_shard(of_blocks.sum(-1, keepdims=True))
    shard, point = _locate(of_shards, point)
    block, point = _locate(of_blocks, point)
    in_block = jnp.take_along_axis(blocks, block[:, None, None], 1, mode="promise_in_bounds")
    ids = columns.first + block * _BLOCK + _locate(in_block[:, 0], point)[0]
    is_here = shard == columns.first // columns.width
    return columns.psum(jnp.where(is_here, ids, 0)), of_shards.sum(-1)


def _locate(weights: jax.Array, point: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The entry at each `point` in [0, 1) of a row, and the point's place in that entry, likewise.

    However the sums round, an entry of weight 0 is never chosen.
    """
    weights = lax.stop_gradient(weights)
    ends = lax.optimization_barrier(jnp.where(weights > 0, weights.cumsum(-1), 0))
    target = point * ends.max(-1)
    index = lax.argmax(ends > target[:, None], 1, jnp.int32)
    end, weight = (
        jnp.take_along_axis(x, index[:, None], 1, mode="promise_in_bounds")[:, 0]
        for x in (ends, weights)
    )
    return index, jnp.clip((target - (end - weight)) / weight, 0, 1 - jnp.finfo(end.dtype).epsneg)
