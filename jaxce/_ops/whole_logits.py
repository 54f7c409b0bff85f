"""The passes of cross-entropy on logits that exist as an array.

They need no loop over chunks. The forward pass saves a few numbers for each token, and from those
the backward pass is one elementwise expression, with no collective and no array of its own.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.platforms import loop_slice
from jaxce._core.rows import keep_rows
from jaxce._logits.arguments import (
    Arguments,
    Kind,
    blanked,
    columns_of,
    weigh,
)
from jaxce._logits.call import Call
from jaxce._logits.columns import Peak
from jaxce._logits.guess import guess_peak, may_guess, unless_overflowed
from jaxce._logits.pullback import add, overlay, value_and_gradients
from jaxce._logits.results import Cotangents, Results, finish, result_dims
from jaxce._logits.softmax import Moments, Normalizer, Shifted, Softmax, capped
from jaxce._logits.sources import LogitArray, Source
from jaxce._ops.cross_entropy_formula import Sums, results_of, sums_here
from jaxce._sharding.launch import launch_with_vjp
from jaxce._sharding.varying import psum, vary, varying

_CPU_BLOCK = 2**19  # Logits in one block of rows: 2 MiB in float32.

Stats = TypeVar("Stats")
Scored: TypeAlias = tuple[jax.Array, Arguments[jax.Array]]
"""The operands of a loss on an array of logits or probabilities."""


def cross_entropy(source: Source, arguments: Arguments[jax.Array], call: Call) -> Results:
    assert isinstance(source, LogitArray)
    dims = arguments.dims(call)
    return launch_with_vjp(
        call.placement,
        functools.partial(_forward, call),
        functools.partial(_backward, call),
        (call.pad_tokens(jnp.moveaxis(source.logits, call.axis, -1)), arguments),
        in_dims=(Kind.LOGIT.dims(call.token_dims), dims),
        out_dims=result_dims(call.token_extras, call),
        saved_dims=dims.kept,
    )


def _forward(
    call: Call, operands: Scored, wanted: tuple[bool, Arguments[bool]]
) -> tuple[Results, tuple[Peak, Sums]]:
    logits, arguments = operands
    logits = vary(logits, varying(logits, arguments))
    live = arguments.kept | ("softmax" in call.extras)  # The softmax is given for every token.
    statistics = functools.partial(_statistics, call)
    if wanted[0] and _is_plain(logits, arguments, call):
        guessed = functools.partial(_guessed_statistics, call)
        peak, sums = lax.platform_dependent(
            logits, live, arguments, cpu=guessed, default=statistics
        )
    else:
        peak, sums = statistics(logits, live, arguments)
    shifted = _shifted(logits.astype(call.dtype), live, peak.value, arguments, call)
    return _results(shifted, peak, sums, arguments, call), (peak, sums)


def _statistics(
    call: Call, logits: jax.Array, live: jax.Array, arguments: Arguments[jax.Array]
) -> tuple[Peak, Sums]:
    """Each whole row's peak and sums, in two passes."""
    columns, soft_cap = columns_of(arguments, call), arguments.given.get("soft_cap")

    def peak_of(logits: jax.Array, live: jax.Array) -> Peak:
        x = capped(columns, keep_rows(live, logits.astype(call.dtype)), soft_cap)
        return columns.peak_here(x, "prediction" in call.extras)

    peak = columns.highest(_in_blocks(peak_of, call, logits, live))
    return peak, _sums(call, logits, live, peak.value, arguments)


def _sums(
    call: Call, logits: jax.Array, live: jax.Array, peak: jax.Array, arguments: Arguments[jax.Array]
) -> Sums:
    def sums_of(logits: jax.Array, live: jax.Array, peak: jax.Array, own: Arguments) -> Sums:
        block = overlay(arguments, own)
        shifted = _shifted(logits.astype(call.dtype), live, peak, block, call)
        picked = _picked(logits, live, block, call)
        return sums_here(shifted, blanked(block), call.extras, picked)

    own = arguments.map(lambda kind, x: x if kind.by_token else None)
    return psum(_in_blocks(sums_of, call, logits, live, peak, own), call.class_axes)


def _is_plain(logits: jax.Array, arguments: Arguments[jax.Array], call: Call) -> bool:
    """Whether the labels are ids, and one device takes the softmax of the logits as they are."""
    given = arguments.given.keys()
    changed = logits.dtype != call.dtype or given & {"soft_cap", "temperature"}
    split = call.class_axes or call.placement.left_to_compiler
    padded = call.num_classes != call.width
    return "labels" in given and may_guess(call.extras) and not (changed or split or padded)


def _guessed_statistics(
    call: Call, logits: jax.Array, live: jax.Array, arguments: Arguments[jax.Array]
) -> tuple[Peak, Sums]:
    """`_statistics` of a plain call on a CPU, in one pass.

    A CPU needs no blocks for a sum that has no select in it. Should it store the exponentials after
    all, they take the place that the gradient needs later. An accelerator is better off without the
    `cond`, which would make it store logits that it can otherwise cast as it reads them.
    """
    x, constants = lax.stop_gradient((logits, arguments))
    labels = blanked(constants)["labels"]
    picked = columns_of(arguments, call).take_here(x, labels[..., None])[..., 0]
    guess = keep_rows(live, guess_peak(picked, labels))
    total = keep_rows(live, jnp.exp(x - guess[..., None]).sum(-1), 1)

    def exact() -> tuple[jax.Array, jax.Array]:
        peak, sums = _statistics(call, x, live, constants)
        return peak.value, sums.moments.exp

    peak, total = unless_overflowed(total, (guess, total), exact)
    sums = _sums(call, logits, live, peak, arguments)
    moments = Moments(with_derivative_of(total, sums.moments.exp), None)
    return Peak(peak), sums._replace(moments=moments)


def _backward(
    call: Call,
    operands: Scored,
    wanted: tuple[bool, Arguments[bool]],
    saved: tuple[Peak, Sums],
    cotangents: Cotangents,
) -> Scored:
    """Differentiates in two steps, neither of which needs a collective.

    The first goes from the results back to the saved sums, and the second from this shard's part
    of the sums back to its logits.
    """
    (logits, arguments), (peak, sums) = operands, saved
    logits = vary(logits, varying(logits, arguments))
    live = arguments.kept
    if cotangents.get("softmax") is not None:
        live |= sums.moments.exp > 0

    def shifted(wide: jax.Array, arguments: Arguments[jax.Array]) -> Shifted:
        return _shifted(wide, live, jnp.where(live, peak.value, 0), arguments, call)

    def after_sums(given: tuple[Scored, Sums]) -> Results:
        (wide, arguments), sums = given
        return _results(shifted(wide, arguments), peak, sums, arguments, call)

    def before_sums(given: tuple[Scored, jax.Array | None]) -> Sums:
        (wide, arguments), picked = given
        return sums_here(shifted(wide, arguments), blanked(arguments), call.extras, picked)

    operands = logits.astype(call.dtype), arguments
    sees_logits = wanted[0] and cotangents.get("softmax") is not None
    _, (direct, d_sums) = value_and_gradients(
        after_sums, (operands, sums), ((sees_logits, wanted[1]), True), cotangents
    )
    if cotangents.get("entropy") is None:
        d_sums = d_sums._replace(moments=d_sums.moments._replace(weighted=None))
    picked = _picked(logits, live, arguments, call)
    _, (through_sums, d_picked) = value_and_gradients(
        before_sums, (operands, picked), (wanted, wanted[0]), d_sums
    )
    d_logits, d_arguments = add(direct, through_sums)
    if d_picked is not None:
        ids = blanked(arguments)["labels"][..., None]
        # A select, since a scatter would keep a CPU from writing the gradient over the logits.
        is_label = columns_of(arguments, call).ids(ids.ndim) == ids
        d_logits += jnp.where(is_label, keep_rows(live, d_picked), 0)
    return d_logits, d_arguments


def _picked(
    logits: jax.Array, live: jax.Array, arguments: Arguments[jax.Array], call: Call
) -> jax.Array | None:
    """This shard's share of each label's logit, `[..., 1]`, or None if the labels are soft.

    It is read from the caller's array, since a gather from a cast or masked one would make a TPU
    store all of that.
    """
    if "soft_labels" in arguments.given:
        return None
    ids = blanked(arguments)["labels"][..., None]
    return keep_rows(live, columns_of(arguments, call).take_here(logits, ids).astype(call.dtype))


def _shifted(
    wide: jax.Array, live: jax.Array, peak: jax.Array, arguments: Arguments[jax.Array], call: Call
) -> Shifted:
    """The rows that are not `live` count as zeros."""
    temperature = arguments.given.get("temperature")
    if temperature is not None:
        usable = arguments.kept | (live & (temperature > 0))
        temperature = jnp.where(usable, temperature, 1)
    columns, soft_cap = columns_of(arguments, call), arguments.given.get("soft_cap")
    return Shifted(columns, keep_rows(live, wide), peak, soft_cap, temperature)


def _results(
    shifted: Shifted, peak: Peak, sums: Sums, arguments: Arguments[jax.Array], call: Call
) -> Results:
    # Ignored rows may hold NaN if their softmax is asked for.
    value, kept_sums = jax.tree.map(lambda x: keep_rows(arguments.kept, x, 1), (peak.value, sums))
    given = blanked(arguments)
    results = results_of(peak._replace(value=value), kept_sums, given, call.extras)
    results["value"] = weigh(results["value"], arguments)
    if "softmax" in call.extras:
        results["softmax"] = Softmax(shifted, Normalizer(peak, sums.moments)).probs
    return finish(results, arguments.kept, call)


@jax.named_scope("row_statistics")
def _in_blocks(function: Callable[..., Stats], call: Call, *by_token: object) -> Stats:
    """`function(logits, ...)`, a few rows at a time on a CPU.

    XLA's CPU back end stores the operand of most row sums, and a block of it stays in the cache.
    """
    logits = jax.tree.leaves(by_token)[0]
    # Slicing rows that the compiler has split would gather them.
    if call.placement.left_to_compiler or jax.export.is_symbolic_dim(logits.size):
        return function(*by_token)
    token_shape, size = logits.shape[:-1], max(2, _CPU_BLOCK // logits.shape[-1])
    count = logits.size // logits.shape[-1]
    if count <= size:
        return function(*by_token)

    def in_blocks(*by_token: object) -> Stats:
        rows = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(token_shape) :]), by_token)

        def block(start: jax.Array | int, size: int) -> Stats:
            return function(*jax.tree.map(lambda x: loop_slice(x, start, size), rows))

        # Without the checkpoint, a second derivative would save every block.
        step = jax.checkpoint(lambda start: block(start, size), prevent_cse=False)
        whole, rest = divmod(count, size)
        parts = [lax.map(step, jnp.arange(whole, dtype=jnp.int32) * size)]
        parts += [block(count - rest, rest)] if rest else []
        return jax.tree.map(lambda *x: jnp.concatenate(x, axis=None).reshape(token_shape), *parts)

    return lax.platform_dependent(*by_token, cpu=in_blocks, default=function)
