"""The forward and backward passes of an op on the loop, and the choice of when to differentiate.

The forward pass can form the gradients while a chunk's logits are at hand, if the backward pass
then only has to scale them. That holds for a reduced value, whose cotangent is one number, and for
one value a token if every gradient has a row for each token. Anything else takes a second pass over
the chunks, which forms the logits again unless they are one chunk that was saved.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.checks import warn
from jaxce._core.rows import keep_rows
from jaxce._logits import fsdp, projection
from jaxce._logits.call import Call
from jaxce._logits.chunks import Chunks, chunk_tokens
from jaxce._logits.heads import Head, clear_hidden, fit, head_dims, stored_logits
from jaxce._logits.loop import Logits, Loop, Op, Operands, has_token_axes, ready, shared
from jaxce._logits.projection import Projection
from jaxce._logits.pullback import any_of, overlay, select
from jaxce._logits.results import (
    Cotangents,
    Results,
    divide_or_zero,
    finish,
    for_each_token,
    result_dims,
)
from jaxce._logits.targets import Targets, target_dims
from jaxce._sharding.launch import DEVICES, launch_with_vjp
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.varying import vary, varying

Result = TypeVar("Result")

_DIVISOR = "divisor"
_VMAP_WARNING_BYTES = 2**28


class _Saved(NamedTuple):
    """What the forward pass leaves on each device, with a scalar for whatever it did not form."""

    gradients: Operands
    logits: Logits


class _Schedule(NamedTuple):
    """When one device does what.

    Attributes:
      at_once: Whether the forward pass forms the value's gradients.
      one_chunk: Whether all tokens are one chunk, whose logits are saved.
    """

    at_once: bool
    one_chunk: bool


def over_chunks(
    op: Op,
    heads: Sequence[Head],
    targets: Targets[jax.Array],
    call: Call,
    divisor: jax.Array | None = None,
) -> Results:
    """Runs `op` on the logits of `heads`, a chunk of tokens at a time, wherever the arrays live.

    A reduced value is divided by the `divisor`, which gets no gradient.
    """
    if any(map(jax.export.is_symbolic_dim, (*call.token_shape, call.width))):
        raise ValueError(
            f"The logits have the symbolic shape {(*call.token_shape, call.width)}, but chunks "
            'need fixed numbers of tokens and classes. Pass implementation="reference".'
        )

    def cast(operands: Operands[jax.Array]) -> Operands[jax.Array]:
        heads = (
            projection.cast(h, call.dtype) if isinstance(h, Projection) else h
            for h in operands.heads
        )
        return operands._replace(heads=tuple(heads))

    heads = [fit(projection.narrowed(h) if isinstance(h, Projection) else h, call) for h in heads]
    heads, targets, call, restore = fsdp.arrange(heads, targets, call)
    if divisor is not None:
        targets = targets._replace(scalars=targets.scalars | {_DIVISOR: lax.stop_gradient(divisor)})
    results = launch_with_vjp(
        call.placement,
        functools.partial(_forward, op, call),
        functools.partial(_backward, op, call),
        Operands(heads, targets),
        in_dims=Operands(tuple(head_dims(h, call) for h in heads), target_dims(targets, call)),
        out_dims=result_dims(op.outputs, call),
        saved_dims=(P(DEVICES), P(*call.token_dims)),
        cast=cast,
    )
    return {n: x if n == "value" and call.reduced else restore(x) for n, x in results.items()}


def _schedule(op: Op, call: Call, operands: Operands, wanted: Operands[bool]) -> _Schedule:
    tokens = operands.targets.kept.size
    pairs = [
        (head, flags)
        for head, flags in zip(operands.heads, wanted.heads, strict=True)
        if isinstance(head, Projection) and isinstance(flags, Projection)
    ]
    logit_bytes = sum((head.storage or call.dtype).itemsize for head, _ in pairs)
    gathered_rows = sum(len(head.kernel) for head, flags in pairs if head.row_axes and flags.kernel)
    keeps_logits = fsdp.keeps_logits(tokens, logit_bytes, gathered_rows, call.dtype.itemsize)
    if keeps_logits and tokens <= (call.chunk_size or tokens):
        return _Schedule(at_once=False, one_chunk=True)
    by_row = math.prod(op.value_shape) == 1 and not any_of(shared(wanted))
    saves_a_product = any(any_of(flags) for _, flags in pairs)
    return _Schedule(saves_a_product and (call.reduced or by_row), tokens <= (call.chunk_size or 0))


def _forward(
    op: Op, call: Call, operands: Operands[jax.Array], wanted: Operands[bool]
) -> tuple[Results, tuple[_Saved, Results]]:
    _warn_of_a_gradient_for_each_example(operands, wanted, call)
    schedule, divisor = (
        _schedule(op, call, operands, wanted),
        operands.targets.scalars.get(_DIVISOR),
    )
    operands, kept = ready(operands, call), operands.targets.kept
    logits = tuple(
        stored_logits(clear_hidden(head, kept), call.dtype)
        if schedule.one_chunk and isinstance(head, Projection)
        else None
        for head in operands.heads
    )
    on_platform = functools.partial(_on_each_platform, op, call, operands, schedule)
    if schedule.at_once:
        unit = jnp.ones(() if call.reduced else (*kept.shape, *op.value_shape), call.dtype)
        of_value = _divided(dict.fromkeys(op.outputs) | {"value": unit}, divisor)
        cotangents = for_each_token(of_value, kept, call)
        results, gradients = on_platform(
            lambda loop: loop.results_and_gradients(logits, cotangents, wanted, not call.reduced)
        )
        gradients = jax.tree.map(lambda x: _as_share(x, call), gradients)
    else:
        results = on_platform(lambda loop: loop.results(logits))
        gradients = select(operands, False)
    finished = _divided(finish(results, kept, call), divisor)
    saved = _made_uniform(_Saved(gradients, logits), operands, finished["value"])
    return finished, (saved, {name: results[name] for name in op.choices})


def _backward(
    op: Op,
    call: Call,
    operands: Operands[jax.Array],
    wanted: Operands[bool],
    residuals: tuple[_Saved, Results],
    cotangents: Cotangents,
) -> Operands:
    saved, choices = jax.tree.map(lambda x: x[0], residuals[0]), residuals[1]
    schedule, kept = _schedule(op, call, operands, wanted), operands.targets.kept
    nonzero = {name for name, cotangent in cotangents.items() if cotangent is not None}
    if not nonzero:
        return select(operands, False)
    if schedule.at_once and nonzero == {"value"} and (factor := cotangents["value"]) is not None:
        factor = factor if call.reduced else factor.reshape(kept.shape)
        scaled = jax.tree.map(
            lambda x: x * jnp.expand_dims(factor, range(factor.ndim, x.ndim)),
            select(saved.gradients, wanted),
        )
        # An ignored token's gradient is 0 even if the cotangent is NaN.
        rows, stays = select(scaled, has_token_axes(operands)), kept | jnp.isfinite(factor)
        return overlay(scaled, jax.tree.map(lambda x: keep_rows(stays, x), rows))

    def with_choices(tree: Operands, leaves: dict) -> Operands:
        per_token = tree.targets.per_token | leaves
        return tree._replace(targets=tree.targets._replace(per_token=per_token))

    cotangents = _divided(dict(cotangents), operands.targets.scalars.get(_DIVISOR))
    operands = ready(with_choices(operands, choices), call)
    wanted = with_choices(wanted, dict.fromkeys(choices, False))
    cotangents = for_each_token(cotangents, operands.targets.kept, call)
    logits = tuple(x if x.ndim else None for x in saved.logits)
    gradients = _on_each_platform(
        op,
        call,
        operands,
        schedule,
        lambda loop: loop.results_and_gradients(logits, cotangents, wanted)[1],
    )
    for name in choices:
        del gradients.targets.per_token[name]
    return gradients


def _divided(results: dict, divisor: jax.Array | None) -> dict:
    """Divides the value, or its cotangent, by the divisor if there is one."""
    value = results["value"]
    if divisor is None or value is None:
        return results
    return results | {"value": divide_or_zero(value, divisor)}


def _made_uniform(saved: _Saved, operands: Operands, value: jax.Array) -> _Saved:
    """Gives every slot an array, which `vmap` batches just when it batches the `value`.

    `launch_with_vjp` needs that of whatever is saved. The compiler removes the selects. Each array
    gains the dimension `DEVICES`.
    """
    slots = _Saved(operands, tuple(value for _ in operands.heads))
    filled = overlay(jax.tree.map(lambda _: jnp.zeros((), value.dtype), slots), saved)
    either = (value > 0).any()
    return jax.tree.map(lambda x: jnp.where(either, x, x)[None], filled)


def _on_each_platform(
    op: Op,
    call: Call,
    operands: Operands[jax.Array],
    schedule: _Schedule,
    run: Callable[[Loop], Result],
) -> Result:
    """Calls `run` with the loop that suits the platform being compiled for."""
    placement, kept = call.placement, operands.targets.kept
    # Sorting along an axis that the compiler has split would move the tokens between devices.
    may_move = not placement.left_to_compiler or bool(
        call.batch_axes or placement.split_axes(*call.token_dims)
    )
    width = call.width // placement.shards(CLASSES)
    chunk_size = kept.size if schedule.one_chunk else call.chunk_size
    has_bfloat16 = any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(operands.heads))

    @functools.cache
    def branch(size: int, on_cpu: bool) -> Callable[[], Result]:
        chunks = functools.partial(Chunks.of, kept, size, may_move, call.may_ignore, on_cpu)
        return lambda: run(Loop(op, call, chunks(), operands))

    def on(platform: str) -> Callable[[], Result]:
        copies = op.cpu_footprint if platform == "cpu" else len(operands.heads)
        size = chunk_tokens(platform, kept.size, width * copies, chunk_size)
        # The platforms share one trace unless they store bfloat16 differently.
        return branch(size, platform == "cpu" and has_bfloat16 and size < kept.size)

    cpu, accelerator = on("cpu"), on("gpu")
    return cpu() if cpu is accelerator else lax.platform_dependent(cpu=cpu, default=accelerator)


def _as_share(gradient: jax.Array, call: Call) -> jax.Array:
    """This shard's share of a gradient, which will be summed over the class shards.

    If each of them already has the whole gradient, as for `weights`, that is a fraction of it.
    """
    split = call.placement.nontrivial(call.placement.split_axes(CLASSES))
    axes = tuple(axis for axis in split if axis not in varying(gradient))
    return vary(gradient / call.placement.size(axes), axes) if axes else gradient


def _warn_of_a_gradient_for_each_example(
    operands: Operands[jax.Array], wanted: Operands[bool], call: Call
) -> None:
    """Under `vmap`, a `custom_vjp` gives a shared kernel one gradient for each example."""
    for head, flags in zip(operands.heads, wanted.heads, strict=True):
        if isinstance(head, Projection) and isinstance(flags, Projection) and flags.kernel:
            size = math.prod(head.kernel.shape) * call.dtype.itemsize
            _vmap_probe(size)(*lax.stop_gradient((head.kernel, operands)))


def _vmap_probe(gradient_bytes: int) -> Callable[[jax.Array, Operands], None]:
    """A function that computes nothing.

    Under `vmap`, it warns if the kernel is shared by the examples and their gradients would be
    large.
    """
    probe = jax.custom_batching.custom_vmap(lambda kernel, operands: None)

    @probe.def_vmap
    def rule(examples: int, is_mapped: list, *_: object) -> tuple[None, None]:
        total = examples * gradient_bytes
        if not is_mapped[0] and examples > 1 and total > _VMAP_WARNING_BYTES:
            warn(
                f"Under vmap, each of the {examples} examples gets its own gradient of the kernel, "
                f"{total / 2**20:,.0f} MiB in all. Unless you want those, drop the vmap: the op "
                "takes any number of token axes, and `weights` can give each example its own mean."
            )
        return None, None

    return probe
