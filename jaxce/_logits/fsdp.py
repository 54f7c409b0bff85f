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
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._logits.arguments import Arguments, Kind
from jaxce._logits.call import Call
from jaxce._logits.projection import Projection
from jaxce._logits.sources import Source
from jaxce._sharding.launch import constrain, distribute
from jaxce._sharding.loss_rules import CLASSES, FEATURES
from jaxce._sharding.merge import Axes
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

    A source's `row_axes` are those along which it is gathered. `restore` takes a result with an
    entry for each token back to where the caller has the tokens.
    """

    sources: tuple[Source, ...]
    arguments: Arguments[jax.Array]
    call: Call
    restore: Callable[[jax.Array], jax.Array] = lambda x: x


def arrange(
    sources: Sequence[Source], arguments: Arguments[jax.Array], call: Call, whole_rows: bool
) -> Arranged:
    """Chooses what travels. For an op on `whole_rows`, no manual axis may split the classes."""
    placement, tokens = call.placement, call.token_dims
    lazy = [source for source in sources if isinstance(source, Projection)]
    # Kernels that are split in other ways would make the compiler gather them after all.
    alike = len(lazy) == len(sources) and len({source.row_axes for source in lazy}) == 1
    rows = lazy[0].row_axes if alike else ()
    if rows and lazy[0].manual_rows(placement):
        trade, can_trade = (
            _trade_shards,
            not whole_rows and _can_trade_shards(lazy, arguments, call),
        )
    else:
        trade, can_trade = _trade, set(rows) <= set(placement.split_axes(*tokens))
    axes = rows if can_trade else ()
    own_tokens = arguments.kept.size // math.prod(map(placement.shards, tokens))
    if tokens_travel(own_tokens, call.width // placement.shards(CLASSES), placement.size(axes)):
        return trade(lazy, arguments, call, axes)
    return Arranged(tuple(source.with_all_rows(placement) for source in sources), arguments, call)


def _trade(
    sources: Sequence[Projection], arguments: Arguments[jax.Array], call: Call, axes: Axes
) -> Arranged:
    """On Explicit and Auto axes it is enough to say how the arrays are to be split."""
    home, tokens = call.placement, P(*call.token_dims)

    # The constraints reach the gradients too, and keep the traded layout out of the caller's model.
    at_home = dataclasses.replace(home, split=(*home.split, (FEATURES, axes)))

    def traded(source: Projection) -> Projection:
        dims = dataclasses.replace(source.dims(call.token_dims), kernel=P(FEATURES, CLASSES))
        pinned = jax.tree.map(functools.partial(constrain, at_home), source, dims)
        return dataclasses.replace(pinned, row_axes=())

    def restore(x: jax.Array) -> jax.Array:
        return constrain(home, distribute(home, x, tokens), tokens)

    away = dataclasses.replace(call, placement=home.moved(axes, CLASSES))
    return Arranged(tuple(map(traded, sources)), arguments, away, restore)


def _can_trade_shards(sources: Sequence[Projection], arguments: Arguments, call: Call) -> bool:
    """Whether the manual axes of the kernels' rows split one token axis, and nothing else."""
    placement, axes = call.placement, sources[0].row_axes
    shared = arguments.of_kind(Kind.CLASS, Kind.NUMBER, Kind.SHARED)
    others = shared, [(source.bias, source.down, source.up) for source in sources]
    return (
        not placement.nontrivial((*placement.mesh.auto_axes, *placement.mesh.explicit_axes))
        and any(set(axes) <= set(placement.manual_axes(dim)) for dim in call.token_dims)
        and not varying(others) & set(axes)
    )


def _trade_shards(
    sources: Sequence[Projection], arguments: Arguments[jax.Array], call: Call, axes: Axes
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

    def traded(source: Projection) -> Projection:
        bias, up = jax.tree.map(own_columns, (source.bias, source.up))
        hidden = source.moved(all_tokens, source.hidden)
        kernel = source.moved(rows_for_columns, source.kernel)
        return dataclasses.replace(
            source, hidden=hidden, kernel=kernel, bias=bias, up=up, row_axes=()
        )

    def moved(kind: Kind, x: jax.Array) -> jax.Array:
        is_per_class = kind is Kind.CLASS and x is not arguments.offsets
        return all_tokens(x) if kind.by_token else own_columns(x) if is_per_class else x

    gathered = arguments.map(moved)
    return Arranged(
        tuple(map(traded, sources)),
        gathered,
        dataclasses.replace(
            call,
            placement=home.moved(axes, CLASSES),
            token_shape=gathered.kept.shape,
            width=call.width // devices,
        ),
        lambda x: own_part(x, position),
    )
