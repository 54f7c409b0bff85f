"""A kernel whose rows are split (FSDP), over devices that also split the tokens.

Those devices form groups of neighbours. A group pools its tokens and divides the classes, and each
device gathers only its own columns, from the other groups. So a group of one gathers the whole
kernel, and a group of all the devices gathers none of it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._logits.call import Call
from jaxce._logits.sources import Pass, Projection, RowGradient, Source
from jaxce._mesh.collectives import vary, varying
from jaxce._mesh.loss_rules import CLASSES, FEATURES, split_rows
from jaxce._mesh.placement import Placement, is_typed
from jaxce._mesh.rules import Axes
from jaxce._sweep.sweep import STATIC, Move


def group_size(tokens: int, widths: Sequence[int], devices: int) -> int:
    """The size of group with which `devices` send least, if each has kernels of these `widths`."""
    classes, common = max(widths), math.gcd(devices, *widths)

    def rows_sent(size: int) -> float:
        """In vectors of the hidden size: its tokens, its part of the kernel, and its columns."""
        traded = classes / devices * (size - 1) / size
        return (size - 1) * tokens + traded + classes / size * (1 - size / devices)

    return min((n for n in range(1, common + 1) if common % n == 0), key=rows_sent)


@dataclasses.dataclass(frozen=True)
class Groups:
    """The `devices` along some mesh `axes`, in groups of `size`.

    If the compiler splits the classes into `class_shards` along `class_axes`, a group divides each
    of those.
    """

    axes: Axes
    devices: int
    size: int = 1
    class_shards: int = 1
    class_axes: Axes = ()

    @property
    def kernel(self) -> Move:
        """From a device's rows of all columns to all rows of its columns."""

        def there(x: jax.Array) -> jax.Array:
            return self._across(lax.all_gather, self._trade(x, split=-1, concat=-2))

        def back(x: jax.Array) -> jax.Array:
            return self._trade(self._across(lax.psum_scatter, x), split=-2, concat=-1)

        return Move(*(functools.partial(self._on_each_shard, move) for move in (there, back)))

    @property
    def tokens(self) -> Move:
        """From a device's tokens to its group's. On the way back, the group's shares are summed."""

        def back(x: jax.Array) -> jax.Array:
            return self._within(lax.psum_scatter, x.astype(jnp.int32) if x.dtype == bool else x)

        return Move(functools.partial(self._within, lax.all_gather), back)

    def columns(self, x: jax.Array, member: jax.Array) -> jax.Array:
        """The columns of `x` on which that `member` of a group works."""
        pieces = x.reshape(*x.shape[:-1], self.class_shards, self.size, -1)
        return lax.collapse(lax.dynamic_index_in_dim(pieces, member, x.ndim, False), x.ndim - 1)

    def of_members(self, x: jax.Array) -> jax.Array:
        """`x` of each device in the group, stacked. JAX has no `psum` over groups."""
        return self._within(lax.all_gather, x[None])

    def _on_each_shard(self, move: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        """`move(x)`. Around a collective of ours, the compiler would make the classes whole."""
        if not self.class_axes:
            return move(x)
        spec, axes, typed = P(None, self.class_axes), frozenset(self.class_axes), bool(varying(x))
        each = jax.shard_map(move, in_specs=spec, out_specs=spec, axis_names=axes, check_vma=typed)
        return each(x)

    def _trade(self, x: jax.Array, split: int, concat: int) -> jax.Array:
        """An `all_to_all` within each group, which JAX 0.10 cannot `vmap`."""

        @jax.custom_batching.custom_vmap
        def trade(x: jax.Array) -> jax.Array:
            axes = {"split_axis": x.ndim + split, "concat_axis": x.ndim + concat}
            return self._within(lax.all_to_all, x, **axes)

        trade.def_vmap(lambda size, mapped, x: (trade(x), True))
        return trade(x) if self.size > 1 else x

    def _within(self, collective: Callable[..., Any], x: jax.Array, **axes: int) -> jax.Array:
        return self._among(np.arange(self.devices).reshape(-1, self.size), collective, x, **axes)

    def _across(self, collective: Callable[..., Any], x: jax.Array) -> jax.Array:
        return self._among(np.arange(self.devices).reshape(-1, self.size).T, collective, x)

    def _among(
        self, groups: np.ndarray, collective: Callable[..., Any], x: jax.Array, **axes: int
    ) -> jax.Array:
        if groups.shape[1] == 1:
            return x
        listed = groups.tolist() if len(groups) > 1 else None
        x = vary(x, self.axes)
        return collective(x, self.axes, axis_index_groups=listed, tiled=True, **axes)


class Share(NamedTuple):
    """What one device works on.

    Attributes:
      placement: That of the call, with the axes along which the kernel's rows stay split.
      gathers: For each source, how we gather its kernel's rows, or None if we do not.
      groups: The groups, if they have more than one device.
      tokens: The tokens that it sweeps over.
      width: Its columns of the widest logits.
      class_shards: Into how many pieces we cut the classes before a group divides them.
    """

    placement: Placement
    gathers: Sequence[Groups | None]
    groups: Groups | None
    tokens: int
    width: int
    class_shards: int

    @property
    def size(self) -> int:
        return self.groups.size if self.groups else 1

    def first_columns(self, callers_width: int) -> jax.Array:
        """The global id of each device's first column, as an operand.

        Our `shard_map` cannot ask `lax.axis_index`, which fails to lower inside the caller's.
        """
        members = jnp.arange(self.placement.shards(FEATURES), dtype=jnp.int32)
        if self.groups and not self.placement.split_axes(FEATURES):
            members += lax.axis_index(self.groups.axes)
        shards = jnp.arange(self.class_shards, dtype=jnp.int32)
        pieces = (shards[:, None] * self.size + members[None] % self.size).ravel()
        return self.placement.offset(CLASSES, callers_width) + pieces * self.width


def share(
    call: Call, sources: Sequence[Source], given: Mapping[str, Any], tokens: int, whole_rows: bool
) -> Share:
    """Divides the work on that many `tokens`. A caller's function needs `whole_rows`."""
    placement, manual = call.placement, call.placement.mesh.manual_axes
    splits = dataclasses.replace(placement, split=()) if call.reference else placement
    token_axes, class_shards = splits.split_axes(*call.dims()), splits.shards(CLASSES)
    tokens //= placement.size(token_axes)
    widths = [x.shape[-1] // class_shards for x in sources]

    def staying_split(source: Source) -> Axes:
        """The axes of the kernel's rows along which we gather them, and not the compiler."""
        if not isinstance(source, Projection):
            return ()
        ours = split_rows(source.row_axes, token_axes)
        ours = () if source.kernel.shape[0] % placement.size(ours) else ours
        return tuple(axis for axis in source.row_axes if axis in manual) or ours

    rows = list(map(staying_split, sources))
    ours = next((axes for axes in rows if set(axes).isdisjoint(manual) and axes), ())
    rows = [axes if axes == ours or set(axes) <= set(manual) else () for axes in rows]
    axes, size = rows[0], 1
    if axes and len(set(rows)) == 1 and not call.reference:
        by_token = [x for name, x in given.items() if call.kind(name).by_token]
        row_entries = sum(math.prod(x.shape[len(call.token_shape) :]) for x in by_token)
        shared = [x for name, x in given.items() if not call.kind(name).by_token]
        shared += [(x.bias, x.down, x.up) for x in sources if isinstance(x, Projection)]
        # In the caller's `shard_map`, the devices may differ only in their tokens and their rows.
        alike = set(axes) <= set(placement.manual_axes(*call.dims())) - varying(shared)
        if ours or (alike and is_typed(axes) and not whole_rows):
            weight = 1 + row_entries // sources[0].hidden.shape[-1]  # type: ignore[union-attr]
            size = group_size(tokens * weight, widths, placement.size(axes))
    inner = (class_shards, splits.split_axes(CLASSES)) if whole_rows else (1, ())
    gathers = [Groups(axes, placement.size(axes), size, *inner) if axes else None for axes in rows]
    groups, placement = gathers[0] if size > 1 else None, placement.with_split(FEATURES, ours)
    return Share(placement, gathers, groups, tokens * size, max(widths) // size, class_shards)


def of_member(source: Projection, groups: Groups, member: jax.Array) -> Projection:
    """Cuts the bias and the adapter down to the columns that `member` has of the kernel."""
    return source.map_columns(lambda x: groups.columns(x, member), "bias", "up")


def whole_rows(logits: jax.Array, class_shards: int) -> jax.Array:
    """`[tokens, classes]`, from the logits of `Members`. No device's entries have to move."""
    by_shard = logits.reshape(*logits.shape[:-1], class_shards, -1)
    return lax.collapse(by_shard.swapaxes(1, 2), 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Members:
    """The source of a whole group, for a function of the caller's. Each device forms its columns.

    Every array has an axis for the members: the second of `hidden` and of the logits, and else the
    first.
    """

    stacked: Projection
    groups: Groups = dataclasses.field(metadata=STATIC)

    def form(self, how: Pass) -> jax.Array:
        def form(source: Projection, member: jax.Array) -> jax.Array:
            return of_member(source, self.groups, member).form(how)

        return jax.vmap(form, (self._axes, 0), 1)(self.stacked, jnp.arange(self.groups.size))

    def row_dtype(self, how: Pass) -> np.dtype:
        return self.stacked.row_dtype(how)

    def gradient(self, d_logits: RowGradient, how: Pass) -> "Members":
        def gradient(source: Projection, member: jax.Array, rows: jax.Array) -> Projection:
            own, pull = jax.vjp(lambda x: of_member(x, self.groups, member), source)
            return pull(own.gradient(d_logits._replace(rows=rows), how))[0]

        each = jax.vmap(gradient, (self._axes, 0, 1), self._axes)
        return Members(each(self.stacked, jnp.arange(self.groups.size), d_logits.rows), self.groups)

    @property
    def _axes(self) -> Projection:
        return dataclasses.replace(jax.tree.map(lambda _: 0, self.stacked), hidden=1)
