"""The passes of cross-entropy on logits that exist as an array.

They need no loop over chunks. The forward pass saves a few numbers for each token, and from those
the backward pass is one elementwise expression, with no collective and no array of its own.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.platforms import loop_slice
from jaxce._core.rows import keep_rows
from jaxce._logits.call import Call
from jaxce._logits.columns import Peak
from jaxce._logits.guess import guess_peak, may_guess, unless_overflowed
from jaxce._logits.heads import fit, head_dims
from jaxce._logits.pullback import add, value_and_gradients
from jaxce._logits.results import Cotangents, Results, finish, result_dims
from jaxce._logits.softmax import Moments, Normalizer, Shifted, Softmax, capped
from jaxce._logits.targets import ScoresAndTargets, Targets, blanked, columns_of, target_dims
from jaxce._ops.cross_entropy import Sums, results_of, sums_here
from jaxce._ops.extras import per_token_extras
from jaxce._sharding.launch import launch_with_vjp
from jaxce._sharding.varying import psum, vary, varying

_CPU_BLOCK = 2**19  # Logits in one block of rows: 2 MiB in float32.

Stats = TypeVar("Stats")


def cross_entropy(logits: jax.Array, targets: Targets[jax.Array], call: Call) -> Results:
    """The results for `logits` with the classes last."""
    dims = target_dims(targets, call)
    return launch_with_vjp(
        call.placement,
        functools.partial(_forward, call),
        functools.partial(_backward, call),
        (fit(logits, call), targets),
        in_dims=(head_dims(logits, call), dims),
        out_dims=result_dims(per_token_extras(call), call),
        saved_dims=dims.kept,
    )


def _forward(
    call: Call, operands: ScoresAndTargets, wanted: tuple[bool, Targets[bool]]
) -> tuple[Results, tuple[Peak, Sums]]:
    logits, targets = operands
    logits = vary(logits, varying(logits, targets))
    live = targets.kept | ("softmax" in call.extras)  # The softmax is given for every token.
    statistics = functools.partial(_statistics, call)
    if wanted[0] and _is_plain(logits, targets, call):
        guessed = functools.partial(_guessed_statistics, call)
        peak, sums = lax.platform_dependent(logits, live, targets, cpu=guessed, default=statistics)
    else:
        peak, sums = statistics(logits, live, targets)
    shifted = _shifted(logits.astype(call.dtype), live, peak.value, targets, call)
    return _results(shifted, peak, sums, targets, call), (peak, sums)


def _statistics(
    call: Call, logits: jax.Array, live: jax.Array, targets: Targets[jax.Array]
) -> tuple[Peak, Sums]:
    """Each whole row's peak and sums, in two passes."""
    columns, soft_cap = columns_of(targets, call), targets.scalars.get("soft_cap")

    def peak_of(logits: jax.Array, live: jax.Array) -> Peak:
        x = capped(columns, keep_rows(live, logits.astype(call.dtype)), soft_cap)
        return columns.peak_here(x, "prediction" in call.extras)

    peak = columns.highest(_in_blocks(peak_of, call, logits, live))
    return peak, _sums(call, logits, live, peak.value, targets)


def _sums(
    call: Call, logits: jax.Array, live: jax.Array, peak: jax.Array, targets: Targets[jax.Array]
) -> Sums:
    def sums_of(logits: jax.Array, live: jax.Array, peak: jax.Array, own: tuple) -> Sums:
        block = targets._replace(kept=own[0], per_token=own[1], per_logit=own[2])
        shifted = _shifted(logits.astype(call.dtype), live, peak, block, call)
        picked = _picked(logits, live, block, call)
        return sums_here(shifted, blanked(block).by_name(), call.extras, picked)

    own = targets.kept, targets.per_token, targets.per_logit
    return psum(_in_blocks(sums_of, call, logits, live, peak, own), call.class_axes)


def _is_plain(logits: jax.Array, targets: Targets[jax.Array], call: Call) -> bool:
    """Whether the labels are ids, and one device takes the softmax of the logits as they are."""
    given = targets.by_name().keys()
    changed = logits.dtype != call.dtype or given & {"soft_cap", "temperature"}
    split = call.class_axes or call.placement.left_to_compiler
    padded = call.num_classes != call.width
    return "labels" in given and may_guess(call.extras) and not (changed or split or padded)


def _guessed_statistics(
    call: Call, logits: jax.Array, live: jax.Array, targets: Targets[jax.Array]
) -> tuple[Peak, Sums]:
    """`_statistics` of a plain call on a CPU, in one pass.

    A CPU needs no blocks for a sum that has no select in it. Should it store the exponentials after
    all, they take the place that the gradient needs later. An accelerator is better off without the
    `cond`, which would make it store logits that it can otherwise cast as it reads them.
    """
    x, constants = lax.stop_gradient((logits, targets))
    labels = blanked(constants).per_token["labels"]
    picked = columns_of(targets, call).take_here(x, labels[..., None])[..., 0]
    guess = keep_rows(live, guess_peak(picked, labels))
    total = keep_rows(live, jnp.exp(x - guess[..., None]).sum(-1), 1)

    def exact() -> tuple[jax.Array, jax.Array]:
        peak, sums = _statistics(call, x, live, constants)
        return peak.value, sums.moments.exp

    peak, total = unless_overflowed(total, (guess, total), exact)
    sums = _sums(call, logits, live, peak, targets)
    moments = Moments(with_derivative_of(total, sums.moments.exp), None)
    return Peak(peak), sums._replace(moments=moments)


def _backward(
    call: Call,
    operands: ScoresAndTargets,
    wanted: tuple[bool, Targets[bool]],
    saved: tuple[Peak, Sums],
    cotangents: Cotangents,
) -> ScoresAndTargets:
    """Differentiates in two steps, neither of which needs a collective.

    The first goes from the results back to the saved sums, and the second from this shard's part
    of the sums back to its logits.
    """
    (logits, targets), (peak, sums) = operands, saved
    logits = vary(logits, varying(logits, targets))
    live = targets.kept
    if cotangents.get("softmax") is not None:
        live |= sums.moments.exp > 0

    def shifted(wide: jax.Array, targets: Targets[jax.Array]) -> Shifted:
        return _shifted(wide, live, jnp.where(live, peak.value, 0), targets, call)

    def after_sums(given: tuple[ScoresAndTargets, Sums]) -> Results:
        (wide, targets), sums = given
        return _results(shifted(wide, targets), peak, sums, targets, call)

    def before_sums(given: tuple[ScoresAndTargets, jax.Array | None]) -> Sums:
        (wide, targets), picked = given
        return sums_here(shifted(wide, targets), blanked(targets).by_name(), call.extras, picked)

    operands = logits.astype(call.dtype), targets
    sees_logits = wanted[0] and cotangents.get("softmax") is not None
    _, (direct, d_sums) = value_and_gradients(
        after_sums, (operands, sums), ((sees_logits, wanted[1]), True), cotangents
    )
    if cotangents.get("entropy") is None:
        d_sums = d_sums._replace(moments=d_sums.moments._replace(weighted=None))
    picked = _picked(logits, live, targets, call)
    _, (through_sums, d_picked) = value_and_gradients(
        before_sums, (operands, picked), (wanted, wanted[0]), d_sums
    )
    d_logits, d_targets = add(direct, through_sums)
    if d_picked is not None:
        ids = blanked(targets).per_token["labels"][..., None]
        # A select, since a scatter would keep a CPU from writing the gradient over the logits.
        is_label = columns_of(targets, call).ids(ids.ndim) == ids
        d_logits += jnp.where(is_label, keep_rows(live, d_picked), 0)
    return d_logits, d_targets


def _picked(
    logits: jax.Array, live: jax.Array, targets: Targets[jax.Array], call: Call
) -> jax.Array | None:
    """This shard's share of each label's logit, `[..., 1]`, or None if the labels are soft.

    It is read from the caller's array, since a gather from a cast or masked one would make a TPU
    store all of that.
    """
    if targets.per_logit:
        return None
    ids = blanked(targets).per_token["labels"][..., None]
    return keep_rows(live, columns_of(targets, call).take_here(logits, ids).astype(call.dtype))


def _shifted(
    wide: jax.Array, live: jax.Array, peak: jax.Array, targets: Targets[jax.Array], call: Call
) -> Shifted:
    """The rows that are not `live` count as zeros."""
    temperature = targets.per_token.get("temperature")
    if temperature is not None:
        usable = targets.kept | (live & (temperature > 0))
        temperature = jnp.where(usable, temperature, 1)
    columns, soft_cap = columns_of(targets, call), targets.scalars.get("soft_cap")
    return Shifted(columns, keep_rows(live, wide), peak, soft_cap, temperature)


def _results(
    shifted: Shifted, peak: Peak, sums: Sums, targets: Targets[jax.Array], call: Call
) -> Results:
    # Ignored rows may hold NaN if their softmax is asked for.
    value, kept_sums = jax.tree.map(lambda x: keep_rows(targets.kept, x, 1), (peak.value, sums))
    given = blanked(targets).by_name()
    results = results_of(peak._replace(value=value), kept_sums, given, call.extras)
    if "softmax" in call.extras:
        results["softmax"] = Softmax(shifted, Normalizer(peak, sums.moments)).probs
    return finish(results, targets.kept, call)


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
