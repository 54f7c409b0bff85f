"""The forward and backward passes of an op on the loop, and the choice of when to differentiate.

The forward pass can form the gradients while a chunk's logits are at hand, if the backward pass
then only has to scale them. That holds for a reduced value, whose cotangent is one number, and for
one value a token if every gradient has a row for each token. Anything else takes a second pass over
the chunks, which forms the logits again unless they are one chunk that was saved.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.checks import warn
from jaxce._core.platforms import on_platform
from jaxce._core.rows import keep_rows
from jaxce._logits import fsdp
from jaxce._logits.arguments import Arguments, Kind
from jaxce._logits.call import Call
from jaxce._logits.chunks import Chunks, chunk_tokens
from jaxce._logits.loop import Loop, Operands, StoredLogits
from jaxce._logits.op import Op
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
from jaxce._logits.sources import Source
from jaxce._sharding.launch import DEVICES, launch_with_vjp
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.varying import vary, varying

Result = TypeVar("Result")

_DIVISOR = "divisor"
_VMAP_WARNING_BYTES = 2**28


class _Saved(NamedTuple):
    """What the forward pass leaves on each device, with a scalar for whatever it did not form."""

    gradients: Operands
    logits: StoredLogits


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
    sources: Sequence[Source],
    arguments: Arguments[jax.Array],
    call: Call,
    divisor: jax.Array | None = None,
) -> Results:
    """Runs `op` on the logits of `sources`, a chunk of tokens at a time, wherever the arrays live.

    A reduced value is divided by the `divisor`, which gets no gradient.
    """
    if any(map(jax.export.is_symbolic_dim, (*call.token_shape, call.width))):
        raise ValueError(
            f"The logits have the symbolic shape {(*call.token_shape, call.width)}, but chunks "
            'need fixed numbers of tokens and classes. Pass implementation="reference".'
        )
    fitted = [s.narrowed().fit(call, s.shape[-1] if op.whole_rows else call.width) for s in sources]
    sources, arguments, call, restore = fsdp.arrange(fitted, arguments, call, op.whole_rows)
    if op.whole_rows:
        unnamed = () if op.splits_tokens else call.token_dims
        call = dataclasses.replace(call, placement=call.placement.left_to(CLASSES, *unnamed))
    offsets = call.placement.shard_offsets(CLASSES, call.width)
    arguments = dataclasses.replace(arguments, offsets=offsets)
    if divisor is not None:
        arguments = arguments.adding(Kind.NUMBER, {_DIVISOR: lax.stop_gradient(divisor)})
    operands = Operands(sources, arguments)
    results = launch_with_vjp(
        call.placement,
        functools.partial(_forward, op, call),
        functools.partial(_backward, op, call),
        operands,
        in_dims=operands.dims(call),
        out_dims=result_dims(op.outputs(call), call),
        saved_dims=(P(DEVICES), P(*call.token_dims)),
        cast=lambda x: x._replace(sources=tuple(source.cast(call.dtype) for source in x.sources)),
    )
    return {n: x if n == "value" and call.reduced else restore(x) for n, x in results.items()}


def _schedule(op: Op, call: Call, operands: Operands, wanted: Operands) -> _Schedule:
    tokens, pairs = operands.arguments.kept.size, _projections(operands, wanted)
    logit_bytes = sum((source.storage or call.dtype).itemsize for source, _ in pairs)
    gathered_rows = sum(len(s.kernel) for s, flags in pairs if s.row_axes and flags.kernel)
    keeps_logits = fsdp.keeps_logits(tokens, logit_bytes, gathered_rows, call.dtype.itemsize)
    if keeps_logits and tokens <= (call.chunk_size or tokens):
        return _Schedule(at_once=False, one_chunk=True)
    by_row = math.prod(op.value_shape(operands.arguments)) == 1 and not any_of(wanted.shared())
    saves_a_product = any(any_of(flags) for _, flags in pairs)
    return _Schedule(saves_a_product and (call.reduced or by_row), tokens <= (call.chunk_size or 0))


def _forward(
    op: Op, call: Call, operands: Operands, wanted: Operands
) -> tuple[Results, tuple[_Saved, Results]]:
    _warn_of_a_gradient_for_each_example(operands, wanted, call)
    schedule = _schedule(op, call, operands, wanted)
    divisor, operands = operands.arguments.given.get(_DIVISOR), operands.ready(call)
    kept = operands.arguments.kept
    logits = tuple(
        source.stored(kept, call.dtype) if schedule.one_chunk and source.is_lazy else None
        for source in operands.sources
    )
    with_loop = functools.partial(_with_loop, op, call, operands, schedule)
    if schedule.at_once:
        shape = () if call.reduced else (*kept.shape, *op.value_shape(operands.arguments))
        unit = dict.fromkeys(op.outputs(call)) | {"value": jnp.ones(shape, call.dtype)}
        cotangents = for_each_token(_divided(unit, divisor), kept, call)
        results, gradients = with_loop(
            lambda loop: loop.results_and_gradients(logits, cotangents, wanted, not call.reduced)
        )
        gradients = jax.tree.map(lambda x: _as_share(x, call), gradients)
    else:
        results, gradients = with_loop(lambda loop: loop.results(logits)), select(operands, False)
    finished = _divided(finish(results, kept, call, op.ignored_integer), divisor)
    saved = _made_uniform(_Saved(gradients, logits), operands, finished["value"])
    return finished, (saved, {name: results[name] for name in op.choices})


def _backward(
    op: Op,
    call: Call,
    operands: Operands,
    wanted: Operands,
    residuals: tuple[_Saved, Results],
    cotangents: Cotangents,
) -> Operands:
    saved, choices = jax.tree.map(lambda x: x[0], residuals[0]), residuals[1]
    schedule, kept = _schedule(op, call, operands, wanted), operands.arguments.kept
    nonzero = {name: x for name, x in cotangents.items() if x is not None}
    if not nonzero:
        return select(operands, False)
    if schedule.at_once and nonzero.keys() == {"value"}:
        factor = nonzero["value"] if call.reduced else nonzero["value"].reshape(kept.shape)
        scaled = jax.tree.map(
            lambda x: x * jnp.expand_dims(factor, range(factor.ndim, x.ndim)).astype(x.dtype),
            select(saved.gradients, wanted),
        )
        # An ignored token's gradient is 0 even if the cotangent is NaN.
        clear = functools.partial(keep_rows, kept | jnp.isfinite(factor))
        return overlay(scaled, jax.tree.map(clear, scaled.by_token()))

    def with_choices(tree: Operands, leaves: dict) -> Operands:
        return tree._replace(arguments=tree.arguments.adding(Kind.ROW, leaves))

    cotangents = _divided(dict(cotangents), operands.arguments.given.get(_DIVISOR))
    operands = with_choices(operands, choices).ready(call)
    wanted = with_choices(wanted, dict.fromkeys(choices, False))
    cotangents = for_each_token(cotangents, operands.arguments.kept, call)
    logits = tuple(x if x.ndim else None for x in saved.logits)
    gradients = _with_loop(
        op,
        call,
        operands,
        schedule,
        lambda loop: loop.results_and_gradients(logits, cotangents, wanted)[1],
    )
    return gradients._replace(arguments=gradients.arguments.without(*choices))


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
    slots = _Saved(operands, tuple(value for _ in operands.sources))
    filled = overlay(jax.tree.map(lambda _: jnp.zeros((), value.dtype), slots), saved)
    either = (value > 0).any()
    return jax.tree.map(lambda x: jnp.where(either, x, x)[None], filled)


def _with_loop(
    op: Op, call: Call, operands: Operands, schedule: _Schedule, run: Callable[[Loop], Result]
) -> Result:
    """Calls `run` with the loop that suits the platform being compiled for."""
    placement, kept = call.placement, operands.arguments.kept
    # Sorting along an axis that the compiler has split would move the tokens between devices.
    may_move = not placement.left_to_compiler or bool(
        call.batch_axes or placement.split_axes(*call.token_dims)
    )
    hinted = placement.size(placement.hinted_axes(CLASSES))
    width = -(-max(source.shape[-1] for source in operands.sources) // hinted)
    chunk_size = kept.size if schedule.one_chunk else call.chunk_size
    has_bfloat16 = any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(operands.sources))

    def size_on(platform: str, copies: int) -> int:
        return chunk_tokens(platform, kept.size, width * copies, chunk_size)

    def with_chunks(setting: tuple[int, bool]) -> Result:
        chunks = Chunks.of(kept, setting[0], may_move, call.may_ignore, on_cpu=setting[1])
        mesh = jax.sharding.get_abstract_mesh()
        # The compiler may put a collective of all devices in any chunk.
        if op.whole_rows and placement.nontrivial((*mesh.auto_axes, *mesh.explicit_axes)):
            chunks = chunks.in_step(placement.nontrivial(mesh.manual_axes))
        return run(Loop(op, call, chunks, operands))

    # The platforms share one trace unless their chunks differ, or how they store bfloat16.
    cpu, accelerator = size_on("cpu", op.cpu_footprint()), size_on("gpu", len(operands.sources))
    settings = {"cpu": (cpu, has_bfloat16 and cpu < kept.size), "default": (accelerator, False)}
    return on_platform(settings, with_chunks)


def _projections(operands: Operands, wanted: Operands) -> list[tuple[Projection, Projection]]:
    """Each lazy source, with its flags."""
    pairs = zip(operands.sources, wanted.sources, strict=True)
    return [(s, f) for s, f in pairs if isinstance(s, Projection) and isinstance(f, Projection)]


def _as_share(gradient: jax.Array, call: Call) -> jax.Array:
    """This shard's share of a gradient, which will be summed over the class shards.

    If each of them already has the whole gradient, as for `weights`, that is a fraction of it.
    """
    split = call.placement.nontrivial(call.placement.split_axes(CLASSES))
    axes = tuple(axis for axis in split if axis not in varying(gradient))
    return vary(gradient / call.placement.size(axes), axes) if axes else gradient


def _warn_of_a_gradient_for_each_example(operands: Operands, wanted: Operands, call: Call) -> None:
    """Under `vmap`, a `custom_vjp` gives a shared kernel one gradient for each example."""
    for source, flags in _projections(operands, wanted):
        if flags.kernel:
            size = source.kernel.size * call.dtype.itemsize
            _vmap_probe(size)(*lax.stop_gradient((source.kernel, operands)))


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
