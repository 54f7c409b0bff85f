"""The loop over one device's items. JAX never differentiates it, unless it is a single chunk."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import partial_eval as pe

from jaxce._core.arrays import accumulator_dtype, in_range, is_floating, keep_rows
from jaxce._mesh.collectives import pmax, vary, varying
from jaxce._sweep.segments import SegmentSum
from jaxce._sweep.sweep import (
    IN_ORDER,
    OWN,
    SHARED,
    Chunk,
    Place,
    Rows,
    Sweep,
    example_dim,
    for_each_example,
)

Carry = TypeVar("Carry")

_FEWEST_TO_CUT = 1024  # Fewer items are not worth compiling for several sizes.


class Loop:
    """Runs a sweep's function on each chunk of one device's `arrays`.

    Attributes:
      axis: The axis of the items, which comes after those of any examples.
      count: The number of items.
      size: The items in a chunk.
      chunks: The number of chunks.
      order: The items with the real ones first, if the loop stops after those.
      strided: Whether chunk `i` takes the items `i`, `i + chunks` and so on. Every chunk then has
        items of every device, so none has to move if the compiler has split them.
    """

    def __init__(self, sweep: Sweep, platform: str | None, arrays: Rows) -> None:
        self.sweep, self.platform, self.arrays, self.axis = sweep, platform, arrays, sweep.vmaps
        self.count = self.size = math.prod(arrays[0].shape[self.axis :])
        self.chunks, self.order, self.strided = 1, None, False
        saved = [x for place, x in zip(sweep.origins, arrays, strict=True) if place.at == IN_ORDER]
        widens = platform == "cpu" and any(x.dtype.itemsize < 4 for x in saved)
        self._whole = sweep.whole and not widens  # To multiply narrow rows, a CPU copies them wide.
        if sweep.chunk_size and platform and not self._whole:
            examples = max(math.prod(_known(n) for n in x.shape[: self.axis]) for x in arrays)
            if sweep.foreign:  # Outside a `shard_map`, the arrays hold every device's examples.
                devices = sweep.placement.shards(*map(example_dim, range(self.axis)))
                examples = examples * sweep.foreign.group[1] // devices
            self.size = min(self.count, sweep.chunk_size(platform, self.count, max(examples, 1)))
            self.chunks = -(-self.count // self.size)

        mesh, placement = jax.sharding.get_abstract_mesh(), sweep.placement
        self.needs_real_rows = bool(sweep.foreign and sweep.foreign.needs_real_rows)
        # Along an Auto axis, the compiler may put a collective of all devices in any chunk.
        in_step = self.needs_real_rows or placement.nontrivial(mesh.auto_axes)
        self._peers = placement.nontrivial(mesh.manual_axes if in_step else ())
        in_order = any(place.at == IN_ORDER for place in (*sweep.origins, *sweep.targets))
        if (self.chunks > 1 or in_order) and not sweep.nodes:
            tokens = placement.axes(*sweep.origins[0].dims[self.axis :])
            may_move = bool(tokens) or not placement.left_to_compiler
            self.strided = self.chunks > 1 and not may_move
            if self.strided:
                pairs = zip(sweep.origins, arrays, strict=True)
                self.arrays = [self._in_strides(x) if p.at != SHARED else x for p, x in pairs]
            elif sweep.skips and may_move:
                self.order = jnp.argsort(~arrays[0], self.axis, stable=True).astype(jnp.int32)
        self._real = self.is_real(arrays[0])
        self._fallback = self._some_real_rows(arrays) if self.needs_real_rows else {}
        # XLA's CPU back end copies a transposed table twice on its way into a loop, but only once
        # if it is also reshaped. A barrier in the loop keeps the reshapes from cancelling.
        tables = (i for i, place in enumerate(sweep.origins) if place.at == SHARED and place.dtype)
        self._tables = {i: arrays[i][None] for i in tables if platform == "cpu" and self.chunks > 1}
        self._trace_function()

    @property
    def scatters_rows(self) -> bool:
        """Whether to write each edge's row by a scatter, and not a chunk's as one slice.

        A CPU fuses a built-in message into the update of a slice, and does not vectorise it there.
        """
        is_built_in = bool(self.sweep.nodes) and not self.sweep.foreign
        return self.platform == "cpu" and is_built_in and self.chunks > 1

    def totals(self) -> Rows:
        """Adds each result at its target, over all chunks."""
        if not (self._whole and self.order is not None and self.count >= _FEWEST_TO_CUT):
            return self._totals()
        # One chunk has a fixed size, so take the smallest of a few that holds the real items.
        sizes = [-(-self.count // parts) for parts in (4, 2, 1)]
        real = self._most(self._real.sum(self.axis, dtype=jnp.int32))
        branches = [functools.partial(self._totals_of_first, size) for size in sizes]
        return lax.switch((real > jnp.array(sizes)).sum(), branches)

    def _totals_of_first(self, size: int) -> Rows:
        first = copy.copy(self)
        first.size = size
        first._trace_function()
        return first._totals()

    def _totals(self) -> Rows:
        sweep = self.sweep
        ids = {place.at for place in sweep.targets if isinstance(place.at, int)}
        on_cpu = self.platform == "cpu"
        sums = {at: SegmentSum(self.arrays[at], sweep.nodes[at], self.axis, on_cpu) for at in ids}

        def zeros(place: Place, rows: jax.core.ShapedArray, result: Any) -> Any:
            dtype = accumulator_dtype(rows.dtype) if is_floating(rows) else rows.dtype
            if place.at in (OWN, IN_ORDER):
                # A share stays wide for the sum over devices, unless it travels narrow.
                others = set(sweep.placement.axes(*place.copies)) - set(
                    sweep.placement.axes(*place.dims)
                )
                is_narrow = place.dtype and self.platform != "cpu"
                dtype = dtype if (others or place.move) and not is_narrow else result.dtype
            elif place.dtype and self.chunks <= place.narrow_chunks:
                dtype = place.dtype
            full = functools.partial(self.full, place, rows, 0, dtype)
            return sums[place.at].start(full) if isinstance(place.at, int) else full(self.count)

        def add(items: Items, place: Place, total: Any, rows: jax.Array) -> Any:
            if isinstance(place.at, int):
                return sums[place.at].add(total, items.ids(place.at), items.positions(), rows)
            rows = rows.astype(total.dtype)
            if place.at != SHARED:
                return items.write(total, rows, in_order=place.at == IN_ORDER)
            return rows if self.chunks == 1 else total + rows

        def step(items: Items, totals: Rows) -> Rows:
            results = self.results(items)
            return list(map(functools.partial(add, items), sweep.targets, totals, results))

        def finish(place: Place, total: Any) -> jax.Array:
            if isinstance(place.at, int):
                return sums[place.at].finish(total)
            return self._from_strides(total) if self.strided and place.at != SHARED else total

        totals = self.fold(step, list(map(zeros, sweep.targets, self.types, sweep.types)))
        return list(map(finish, sweep.targets, totals))

    def fold(self, step: Callable[["Items", Carry], Carry], carry: Carry) -> Carry:
        """Passes `carry` through `step` for each chunk that has to run, from the last to the first.

        The last chunk ends at the last item, and writes zeros for the items that it shares with
        the chunk before it. That one runs later, and replaces them with the right rows.
        """
        trips: Any = self.chunks
        if self.order is not None and self.chunks > 1:
            trips = self._most(-(-self._real.sum(self.axis, dtype=jnp.int32) // self.size))
        elif self.needs_real_rows:
            trips = self.chunks * self._most(self._real.astype(jnp.int32))
        if self.chunks == 1:
            run = functools.partial(step, Items(self, 0))
            if self.needs_real_rows:
                return lax.cond(trips > 0, run, lambda x: x, carry)
            return run(carry)

        def body(trip: jax.Array, carry: Carry) -> Carry:
            return step(Items(self, self._on_all_cores(trips - 1 - trip)), carry)

        with jax.named_scope(f"up_to_{self.chunks}_chunks"):
            return lax.fori_loop(jnp.int32(0 * trips), jnp.int32(trips), body, carry)

    def results(self, items: "Items") -> Rows:
        """The function's results for a chunk."""
        jaxpr, constants = self._function
        return jax.core.eval_jaxpr(jaxpr, constants, *self._read(items))

    def full(self, place: Place, rows: Any, fill: Any, dtype: Any, length: int) -> jax.Array:
        """An array of `length` rows of `fill`, into which results of the type `rows` can go."""
        shape, spec = list(rows.shape), rows.sharding.spec
        if place.at != SHARED and (self.sweep.chunk_size or place.at != OWN):
            shape[self.axis] = length
        total = jnp.full(shape, fill, dtype)
        total = jax.sharding.reshard(total, spec) if any(spec) else total
        if place.at == OWN and self.sweep.nodes and self.chunks > 1:
            total = jnp.where(self._never(total.ndim), jnp.ones((), dtype), total)
        total = self._in_strides(total) if self.strided and place.at != SHARED else total
        axes = rows.manual_axis_type.varying
        return vary(total, axes if place.as_typed else axes | varying(self._real))

    def is_real(self, first_operand: jax.Array) -> jax.Array:
        nodes = self.sweep.nodes
        return jnp.asarray(in_range(first_operand, nodes[0])) if nodes else first_operand

    def _read(self, items: "Items") -> Rows:
        """Which of a chunk's items are real, and then its rows of each operand."""

        sweep = self.sweep
        # The rows of other items do no harm where they reach only their own results.
        clears = not self.platform or any(place.at == SHARED for place in sweep.targets)
        clears = clears or any(place.dtype for place in sweep.origins)

        def read(position: int, place: Place, x: jax.Array) -> jax.Array:
            if place.at == SHARED:
                tables = self._tables
                return lax.optimization_barrier(tables[position])[0] if position in tables else x
            if place.stand_in:  # By the chunk's own first real item, so no two chunks share a key.
                first = jnp.argmax(items.real, self.axis, keepdims=True)
                found = items.real.any(self.axis, keepdims=True)
                return keep_rows(
                    found, items.read(place, x, first), self._fallback.get(position, 0)
                )
            rows = items.read(place, x)
            return keep_rows(items.real, rows) if clears and place.at != IN_ORDER else rows

        return [items.real, *map(read, range(len(self.arrays)), sweep.origins, self.arrays)]

    def _trace_function(self) -> None:
        """Traces the function for one chunk, and drops whatever its results do not need."""

        def call(real: jax.Array, *rows: jax.Array) -> Rows:
            chunk = Chunk(real, (), self.platform or "any", self.chunks, bool(self.platform))
            return self.sweep.function(chunk, list(rows))

        types = jax.make_jaxpr(lambda: self._read(Items(self, 0)))().out_avals
        closed = jax.make_jaxpr(call)(*types)
        self._function = pe.dce_jaxpr(closed.jaxpr, True, instantiate=True)[0], closed.consts
        self.types = closed.out_avals

    def _some_real_rows(self, arrays: Rows) -> dict[int, jax.Array]:
        """The rows of one real item, of any example and any device that runs in step with this."""
        first = jnp.argmax(self._real, self.axis, keepdims=True)
        items, origins = Items(self, 0, ids=first), enumerate(self.sweep.origins)
        rows = {i: items.read(place, arrays[i]) for i, place in origins if place.stand_in}
        found, own_axes = self._real.any(self.axis, keepdims=True), varying(self._real)
        for axis in (axis for axis in range(self.axis) if found.shape[axis] != 1):
            found, rows = _first_found(found, rows, axis)
        for peer in self._peers:
            found, rows = lax.all_gather(vary((found, rows), own_axes), peer)
            found, rows = jax.tree.map(lambda x: x[0], _first_found(found, rows, 0))
        return rows

    def _most(self, x: jax.Array) -> jax.Array:
        """The greatest of `x`, over all examples and all devices that run in step with this."""
        return pmax(vary(x.max(), self._peers), self._peers)

    def take(self, x: jax.Array, ids: jax.Array, mode: str = "clip") -> jax.Array:
        """The rows of `x` at `ids`."""

        def take(x: jax.Array, ids: jax.Array) -> jax.Array:
            if x.shape[0] == 0:  # JAX refuses to index an empty axis.
                x = jnp.pad(x, [(0, 1)] + [(0, 0)] * (x.ndim - 1))
            return x.at[ids].get(mode=mode, wrap_negative_indices=False)

        return for_each_example(take, self.axis)(*self.in_loop(x, ids))

    def in_loop(self, x: jax.Array, index: Any) -> tuple[jax.Array, Any]:
        """`x`, and the `index` at which to read it.

        XLA's CPU back end reads part of a bfloat16 array by widening all of it, and moves that out
        of the loop as a float32 copy. A barrier keeps it in the loop, where it fuses into the read.
        """
        narrow = self.platform == "cpu" and self.chunks > 1 and x.dtype == jnp.bfloat16
        return lax.optimization_barrier((x, index)) if narrow else (x, index)

    def _never(self, rank: int) -> jax.Array:
        """False, as XLA cannot foresee, and for each sweep in another way.

        If all sweeps began from one constant, XLA would keep that array alive for each to copy.
        """
        last = self.arrays[-1]
        corner = last[(..., *[slice(1)] * (last.ndim - self.axis))].real.astype(jnp.float32)
        never = (corner > corner).any(range(self.axis, last.ndim))
        return lax.expand_dims(never, range(self.axis, rank))

    def _on_all_cores(self, number: jax.Array) -> jax.Array:
        """Returns `number`, in a way that keeps a loop over edges on every CPU core.

        The CPU back end of JAX 0.12.1 compiles a loop of gathers and scatters into one function,
        which runs on a single core. It leaves a loop alone if that holds a sort.
        """
        applies = self.platform == "cpu" and self.sweep.nodes and jax.__version_info__ == (0, 12, 1)
        return lax.sort(jnp.stack([number, number]))[0] if applies else number

    def _in_strides(self, x: jax.Array) -> jax.Array:
        widths = [(0, 0)] * x.ndim
        widths[self.axis] = 0, self.size * self.chunks - self.count
        shape = (*x.shape[: self.axis], self.size, self.chunks, *x.shape[self.axis + 1 :])
        return jnp.pad(x, widths).reshape(shape)

    def _from_strides(self, x: jax.Array) -> jax.Array:
        flat = lax.collapse(x, self.axis, self.axis + 2)
        return lax.slice_in_dim(flat, 0, self.count, axis=self.axis)


class Items:
    """The items of one chunk, and how they read and write their rows.

    Attributes:
      start: The chunk's first position in the loop's order.
      real: False on padding, and on the items that the last chunk shares with the one before it.
    """

    def __init__(self, loop: Loop, number: Any, ids: Any = None) -> None:
        self._loop, self._number, self._ids = loop, number, ids
        first, last = number * loop.size, loop.count - loop.size
        self.start = jnp.minimum(first, last).astype(jnp.int32) if loop.chunks > 1 else 0
        if ids is None and loop.order is not None:
            self._ids = self._slice(loop.order)
        if ids is not None:
            self.real = jnp.ones(ids.shape, bool)
            return
        self.real = loop.is_real(self._own(loop.arrays[0]))
        if loop.chunks > 1 and loop.count % loop.size and not loop.strided:
            self.real &= self.positions() >= first

    def positions(self) -> jax.Array:
        """Each item's position in the loop's order."""
        positions = self.start + jnp.arange(self._loop.size, dtype=jnp.int32)
        return lax.expand_dims(positions, range(self._loop.axis))

    def ids(self, at: int) -> jax.Array:
        """Each item's node in operand `at`, or -1 if the item is not real or the id is no node."""
        ids = self._own(self._loop.arrays[at])
        known = self.real & in_range(ids, self._loop.sweep.nodes[at])
        return jnp.where(known, ids.astype(jnp.int32), -1)

    def read(self, place: Place, x: jax.Array, stand_in: jax.Array | None = None) -> jax.Array:
        """Each item's row of `x`. One that is not real may read that of the item `stand_in`."""

        def of_real(rows: jax.Array) -> jax.Array:
            if stand_in is None:
                return rows
            return keep_rows(self.real, rows, self._loop.take(rows, stand_in))

        if not isinstance(place.at, int):
            return of_real(self._own(x, in_order=place.at == IN_ORDER))
        # Any other id can be out of range on a real item, and then reads NaN.
        return self._loop.take(x, of_real(self.ids(place.at)), "fill" if place.at else "clip")

    def write(self, total: jax.Array, rows: jax.Array, in_order: bool = False) -> jax.Array:
        """`total` with the chunk's own rows replaced, by zeros where they are not real."""
        loop, ids = self._loop, None if in_order else self._ids
        width = math.prod(total.shape[loop.axis + 1 :])
        if loop.scatters_rows and total.dtype == jnp.float32 and width > 1:
            ids = self.positions()
        rows = rows if in_order or ids is not None else keep_rows(self.real, rows)
        if loop.chunks == 1 and ids is None:
            return rows
        if loop.platform == "cpu" and total.dtype == jnp.bfloat16:
            # To update a bfloat16 array, a CPU would convert all of it to float32 and back.
            total, rows = (lax.bitcast_convert_type(x, jnp.uint16) for x in (total, rows))
            return lax.bitcast_convert_type(self.write(total, rows, in_order), jnp.bfloat16)
        if ids is not None:
            return for_each_example(_put, loop.axis)(total, keep_rows(self.real, ids, -1), rows)
        at = (self._number, loop.axis + 1) if loop.strided else (self.start, loop.axis)
        return lax.dynamic_update_index_in_dim(total, rows, *at, allow_negative_indices=False)

    def _own(self, x: jax.Array, in_order: bool = False) -> jax.Array:
        loop = self._loop
        if self._ids is not None and not in_order:
            return loop.take(x, self._ids)
        if loop.strided:
            return lax.dynamic_index_in_dim(*loop.in_loop(x, self._number), loop.axis + 1, False)
        return x if loop.chunks == 1 else self._slice(x)

    def _slice(self, x: jax.Array) -> jax.Array:
        loop = self._loop
        return lax.dynamic_slice_in_dim(
            *loop.in_loop(x, self.start), loop.size, loop.axis, allow_negative_indices=False
        )


def _put(total: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return total.at[ids].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)


def _first_found(found: jax.Array, rows: Any, axis: int) -> tuple[jax.Array, Any]:
    """Whether any entry along `axis` has found a real item, and the first such one's `rows`."""
    positions = lax.broadcasted_iota(jnp.int32, found.shape, axis)
    first = jnp.where(found, positions, found.shape[axis]).min(axis, keepdims=True)

    def pick(x: jax.Array) -> jax.Array:
        return keep_rows(positions == first, x).sum(axis, keepdims=True).astype(x.dtype)

    return found.any(axis, keepdims=True), jax.tree.map(pick, rows)


def _known(size: Any) -> int:
    """`size`, or 1 if it is symbolic."""
    return size if isinstance(size, int) else 1
