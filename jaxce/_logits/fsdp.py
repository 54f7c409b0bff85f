"""A kernel whose rows are split (FSDP): either it travels, or the tokens do.

Where the same mesh axes split the tokens, the devices can trade their rows of the kernel for
columns, and gather the tokens. Those axes then split the classes for the length of the call, so the
loop needs to know nothing of the trade. Otherwise each device gathers the kernel's rows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.checks import accumulator_dtype
from jaxce._logits.call import Call
from jaxce._logits.heads import Head
from jaxce._logits.projection import Projection
from jaxce._logits.targets import Targets
from jaxce._sharding.launch import constrain, distribute
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.merge import Axes, as_axes
from jaxce._sharding.placement import Placement
from jaxce._sharding.varying import vary, varying


def tokens_travel(tokens: int, classes: int, devices: int) -> bool:
    """Whether `devices` that each hold this many tokens and classes do better to trade.

    Counted in vectors of the hidden size, and once each way, a gathered kernel moves the classes.
    A trade moves all the tokens and one device's share of the classes. The tokens count one and a
    half times, since their gradient may come back by an all-reduce.
    """
    divides = devices > 1 and classes % devices == 0
    return divides and 3 * tokens * devices // 2 + classes // devices < classes


def keeps_logits(tokens: int, logit_bytes: int, rows: int, sum_bytes: int) -> bool:
    """Whether the logits of all `tokens` are no larger than a running sum of `rows` kernel rows.

    That sum would be a second, wider copy of a kernel that has had to be gathered. With the logits
    kept instead, the backward pass forms the gradient in a single product. Bytes are for one entry.
    """
    return 0 < tokens * logit_bytes <= rows * sum_bytes


class Arranged(NamedTuple):
    """A call in which every kernel has all its rows, or will have once it is launched.

    A head's `row_axes` are those along which it is gathered. `restore` takes a result with an entry
    for each token back to where the caller has the tokens.
    """

    heads: tuple[Head, ...]
    targets: Targets[jax.Array]
    call: Call
    restore: Callable[[jax.Array], jax.Array] = lambda x: x


def arrange(heads: Sequence[Head], targets: Targets[jax.Array], call: Call) -> Arranged:
    """Chooses what travels."""
    placement = call.placement
    lazy = [_with_row_axes(head, placement) for head in heads if isinstance(head, Projection)]
    axes = _axes_to_trade(lazy, targets, call) if len(lazy) == len(heads) else ()
    if not axes:
        whole = (with_all_rows(h, placement) if isinstance(h, Projection) else h for h in heads)
        return Arranged(tuple(whole), targets, call)
    trade = _trade_shards if axes[0] in placement.mesh.manual_axes else _trade
    heads, targets, call, restore = trade(lazy, targets, call, axes)
    offsets = call.placement.shard_offsets(CLASSES, call.width)
    return Arranged(heads, targets._replace(offsets=offsets), call, restore)


def with_all_rows(head: Projection, placement: Placement) -> Projection:
    """Gathers the kernel's rows along the caller's manual axes. A launch does so along the rest."""
    head = _with_row_axes(head, placement)
    if not (axes := _manual_rows(head, placement)):
        return head
    gather = functools.partial(lax.all_gather, axis_name=axes, tiled=True)
    return dataclasses.replace(head, kernel=_moved(gather, head.kernel, head.dtype))


def _with_row_axes(head: Projection, placement: Placement) -> Projection:
    """Replaces the axes that the caller named by those that do split the rows."""
    mesh, is_shard = placement.mesh, len(head.kernel) != head.hidden.shape[-1]
    named = [
        a for a in head.row_axes if a in mesh.auto_axes or (is_shard and a in mesh.manual_axes)
    ]
    typed = as_axes(jax.typeof(head.kernel).sharding.spec[0])
    return dataclasses.replace(head, row_axes=placement.nontrivial((*named, *typed)))


def _manual_rows(head: Projection, placement: Placement) -> Axes:
    return tuple(axis for axis in head.row_axes if axis in placement.mesh.manual_axes)


def _axes_to_trade(heads: Sequence[Projection], targets: Targets[jax.Array], call: Call) -> Axes:
    """The axes that are to split the classes in place of the rows and the tokens, if any."""
    placement, tokens = call.placement, call.token_dims
    rows = max((head.row_axes for head in heads), key=len)
    if any(_manual_rows(head, placement) for head in heads):
        axes = rows if _can_trade_shards(heads, targets, call, rows) else ()
    else:
        axes = tuple(axis for axis in rows if axis in placement.split_axes(*tokens))
    own_tokens = targets.kept.size // math.prod(map(placement.shards, tokens))
    own_classes = call.width // placement.shards(CLASSES)
    return axes if tokens_travel(own_tokens, own_classes, placement.size(axes)) else ()


def _trade(
    heads: Sequence[Projection], targets: Targets[jax.Array], call: Call, axes: Axes
) -> Arranged:
    """On Explicit and Auto axes it is enough to say how the arrays are to be split."""
    home, tokens = call.placement, P(*call.token_dims)

    def traded(head: Projection) -> Projection:
        # The constraint keeps the gathered tokens' layout from spreading to the caller's model.
        hidden = constrain(home, head.hidden, P(*tokens, None))
        rest = tuple(axis for axis in head.row_axes if axis not in axes)
        return dataclasses.replace(head, hidden=hidden, row_axes=rest)

    def restore(x: jax.Array) -> jax.Array:
        return constrain(home, distribute(home, x, tokens), tokens)

    away = dataclasses.replace(call, placement=home.moved(axes, CLASSES))
    return Arranged(tuple(map(traded, heads)), targets, away, restore)


def _can_trade_shards(
    heads: Sequence[Projection], targets: Targets[jax.Array], call: Call, axes: Axes
) -> bool:
    """Whether the caller's manual `axes` split just the kernels' rows and one token axis."""
    placement = call.placement
    others = targets.per_class, targets.scalars, [(h.bias, h.down, h.up) for h in heads]
    return (
        not placement.nontrivial((*placement.mesh.auto_axes, *placement.mesh.explicit_axes))
        and any(set(axes) <= set(placement.manual_axes(dim)) for dim in call.token_dims)
        and all(head.row_axes == axes for head in heads)
        and not varying(others) & set(axes)
    )


def _trade_shards(
    heads: Sequence[Projection], targets: Targets[jax.Array], call: Call, axes: Axes
) -> Arranged:
    """Inside the caller's `shard_map` the collectives have to be written out."""
    home, devices = call.placement, call.placement.size(axes)
    position = next(i for i, dim in enumerate(call.token_dims) if axes[0] in home.manual_axes(dim))

    def own_part(x: jax.Array, axis: int) -> jax.Array:
        size = x.shape[axis] // devices
        return lax.dynamic_slice_in_dim(vary(x, axes), lax.axis_index(axes) * size, size, axis)

    def own_columns(x: jax.Array) -> jax.Array:
        return own_part(x, x.ndim - 1)

    def all_tokens(x: jax.Array) -> jax.Array:
        return lax.all_gather(vary(x, axes), axes, axis=position, tiled=True, to="invarying")

    def rows_for_columns(kernel: jax.Array) -> jax.Array:
        return lax.all_to_all(kernel, axes, split_axis=1, concat_axis=0, tiled=True)

    def traded(head: Projection) -> Projection:
        bias, up = jax.tree.map(own_columns, (head.bias, head.up))
        hidden = _moved(all_tokens, head.hidden, head.dtype)
        kernel = _moved(rows_for_columns, head.kernel, head.dtype)
        return dataclasses.replace(
            head, hidden=hidden, kernel=kernel, bias=bias, up=up, row_axes=()
        )

    kept, per_token = jax.tree.map(all_tokens, (targets.kept, targets.per_token))
    per_class = jax.tree.map(own_columns, targets.per_class)
    return Arranged(
        tuple(map(traded, heads)),
        targets._replace(kept=kept, per_token=per_token, per_class=per_class),
        dataclasses.replace(
            call,
            placement=home.moved(axes, CLASSES),
            token_shape=kept.shape,
            width=call.width // devices,
        ),
        lambda x: own_part(x, position),
    )


def _moved(move: Callable[[jax.Array], jax.Array], x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`move(x)`, which travels in the products' `dtype`. Its gradient comes back in its own."""

    def in_dtype(wire: np.dtype) -> Callable[[jax.Array], jax.Array]:
        return lambda x: move(x.astype(wire)).astype(x.dtype)

    x = jnp.asarray(x)
    narrower = min(dtype, x.dtype, key=lambda d: d.itemsize)
    # A CPU can abort on a narrow sum over devices, which is what a gather's gradient is.
    twin = lax.platform_dependent(x, cpu=in_dtype(accumulator_dtype(x.dtype)), default=move)
    return with_derivative_of(in_dtype(narrower)(x), twin)
