"""The forward and backward passes of an op on the loop, and the choice of when to differentiate.

A reduced loss has one cotangent for all tokens. So its forward pass can form the gradients while a
chunk's logits are at hand, and its backward pass only scales them: three products in all. Any other
cotangent takes a second pass over the chunks. That forms the logits again, unless the caller's
`chunk_size` covers all tokens, in which case they are saved.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._arguments import warn
from jaxce._classes import projection
from jaxce._classes.call import Call
from jaxce._classes.chunks import Chunks, chunk_tokens
from jaxce._classes.heads import Head, clear_hidden, fit, form_logits, head_dims
from jaxce._classes.loop import Logits, Loop, Op, Operands, has_token_axes, ready
from jaxce._classes.projection import Projection
from jaxce._classes.pullback import any_of, overlay, select
from jaxce._classes.results import Cotangents, Results, finish, for_each_token, result_dims
from jaxce._classes.targets import Targets, mask_rows, target_dims
from jaxce._sharding.launch import DEVICES, launch_with_vjp
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.varying import vary, varying

Result = TypeVar("Result")

_VMAP_WARNING_BYTES = 2**28


class _Saved(NamedTuple):
    """What the forward pass leaves for the backward pass, on each device."""

    gradients: Operands | None  # Of a reduced value, with a scalar for each that was not formed.
    logits: Logits


def over_chunks(op: Op, heads: Sequence[Head], targets: Targets[jax.Array], call: Call) -> Results:
    """Runs `op` on the logits of `heads`, a chunk of tokens at a time, wherever the arrays live."""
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

    return launch_with_vjp(
        call.placement,
        functools.partial(_forward, op, call),
        functools.partial(_backward, op, call),
        Operands(tuple(fit(head, call) for head in heads), targets),
        in_dims=Operands(tuple(head_dims(h, call) for h in heads), target_dims(targets, call)),
        out_dims=result_dims(op.outputs, call),
        saved_dims=(P(DEVICES), P(*call.token_dims)),
        cast=cast,
    )


def _forward(
    op: Op, call: Call, operands: Operands[jax.Array], wanted: Operands[bool]
) -> tuple[Results, tuple[_Saved, Results]]:
    _warn_of_a_gradient_for_each_example(operands, wanted, call)
    operands, kept = ready(operands, call), operands.targets.kept
    in_one_chunk = call.chunk_size is not None and call.chunk_size >= kept.size
    logits = tuple(
        form_logits(clear_hidden(head, kept), kept, call.dtype)
        if in_one_chunk and isinstance(head, Projection)
        else None
        for head in operands.heads
    )
    if _differentiates_at_once(call, wanted):
        unit = dict.fromkeys(op.outputs) | {"value": jnp.ones((), call.dtype)}
        cotangents = for_each_token(unit, kept, call)
        results, gradients = _on_each_platform(
            op, call, operands, lambda loop: loop.results_and_gradients(logits, cotangents, wanted)
        )
        gradients = jax.tree.map(lambda x: _as_share(x, call), gradients)
    else:
        results = _on_each_platform(op, call, operands, lambda loop: loop.results(logits))
        gradients = select(operands, False)
    finished = finish(results, kept, call)
    uniform = _made_uniform(gradients, operands, finished["value"]) if call.reduced else None
    saved = jax.tree.map(lambda x: x[None], _Saved(uniform, logits))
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
    nonzero = {name for name, cotangent in cotangents.items() if cotangent is not None}
    if not nonzero:
        return select(operands, False)
    if _differentiates_at_once(call, wanted) and nonzero == {"value"}:
        scaled = jax.tree.map(lambda x: x * cotangents["value"], select(saved.gradients, wanted))
        # An ignored token's gradient is 0 even if the cotangent is NaN.
        rows = select(scaled, has_token_axes(operands))
        return overlay(scaled, jax.tree.map(lambda x: mask_rows(x, operands.targets.kept), rows))

    def with_choices(tree: Operands, leaves: dict) -> Operands:
        per_token = tree.targets.per_token | leaves
        return tree._replace(targets=tree.targets._replace(per_token=per_token))

    operands = ready(with_choices(operands, choices), call)
    wanted = with_choices(wanted, dict.fromkeys(choices, False))
    cotangents = for_each_token(cotangents, operands.targets.kept, call)
    gradients = _on_each_platform(
        op,
        call,
        operands,
        lambda loop: loop.results_and_gradients(saved.logits, cotangents, wanted)[1],
    )
    for name in choices:
        del gradients.targets.per_token[name]
    return gradients


def _differentiates_at_once(call: Call, wanted: Operands[bool]) -> bool:
    """Whether the forward pass forms the gradients, which pays only if that saves a product."""
    return call.reduced and any(isinstance(h, Projection) and any_of(h) for h in wanted.heads)


def _made_uniform(gradients: Operands, operands: Operands, value: jax.Array) -> Operands:
    """Gives every operand an array, which `vmap` batches just when it batches the `value`.

    `launch_with_vjp` needs that of whatever is saved. The compiler removes the selects.
    """
    filled = overlay(jax.tree.map(lambda _: jnp.zeros((), value.dtype), operands), gradients)
    either = (value > 0).any()
    return jax.tree.map(lambda x: jnp.where(either, x, x), filled)


def _on_each_platform(
    op: Op, call: Call, operands: Operands[jax.Array], run: Callable[[Loop], Result]
) -> Result:
    """Calls `run` with the loop that suits the platform being compiled for."""
    placement, kept = call.placement, operands.targets.kept
    # Sorting along an axis that the compiler has split would move the tokens between devices.
    pack = not placement.left_to_compiler or bool(
        call.batch_axes or placement.split_axes(*call.token_dims)
    )
    width = call.width // placement.shards(CLASSES)
    has_bfloat16 = any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(operands.heads))

    @functools.cache
    def branch(size: int, on_cpu: bool) -> Callable[[], Result]:
        return lambda: run(Loop(op, call, Chunks.of(kept, size, pack, on_cpu), operands))

    def on(platform: str) -> Callable[[], Result]:
        copies = op.cpu_footprint if platform == "cpu" else len(operands.heads)
        size = chunk_tokens(platform, kept.size, width * copies, call.chunk_size)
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
