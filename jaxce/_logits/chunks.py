"""An op on logits as a sweep over tokens: its chunks, and in which pass it forms its gradients.

There are three schedules, and `schedule` chooses among them:

- At once. The forward pass forms the gradients while a chunk's logits are at hand, and the backward
  pass only scales them. That takes a sum, or one value a token with only that token's rows trained.
- Kept rows. The forward pass keeps each token's gradient to its logits, and the backward pass
  multiplies all of those at once. That takes one value a token.
- Again. The backward pass forms the logits a second time.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.arrays import is_symbolic, keep_rows
from jaxce._logits import fsdp
from jaxce._logits.call import Call, Kind
from jaxce._logits.cross_entropy import pull_back
from jaxce._logits.lazy import without_padding
from jaxce._logits.options import placed
from jaxce._logits.softmax import Columns
from jaxce._logits.sources import LogitArray, Pass, Projection, RowGradient, Source
from jaxce._logits.tokens import Op, Results, Tokens
from jaxce._mesh.loss_rules import CLASSES, FEATURES
from jaxce._sweep.primitive import result_types, run_sweep
from jaxce._sweep.sweep import IN_ORDER, OWN, SHARED, Chunk, Foreign, Place, Rows, Sweep
from jaxce._sweep.tracing import Steps

_CPU_BLOCK = 2**19  # The logits of an array that a CPU sums at a time, in its cache.
_FROM_TOTAL = frozenset({"logsumexp", "total_weight"})  # The extras that need no other sum.


def chunk_tokens(
    platform: str, tokens: int, row: int, chunk_size: int | None = None, keeps: bool = False
) -> int:
    """How many of one device's `tokens` a chunk takes on "cpu", "gpu" or "tpu".

    Each chunk reads the kernel twice and rewrites its float32 gradient, and only the products of
    enough tokens hide that traffic. So a chunk has `enough` tokens, or more if their logits are
    fewer than `usual`, or fewer if their logits would exceed `most`. A token has `row` logits.
    A pass that `keeps` rows has no gradient to rewrite, and needs half as many.
    """
    if platform == "cpu":
        enough, usual, most, multiple = 512, 2**23, 2**25, 8
    else:
        enough, usual, most, multiple = 2048, 2**27, 2**29, 256
    limit = max(1, min(max(enough // (1 + keeps), usual // row), most // row))
    # Below one `multiple` it is still even, which a CPU sums up to twice as fast.
    limit = chunk_size or limit // multiple * multiple or limit // 2 * 2 or 1
    if tokens <= limit:
        return tokens
    # Even out the chunks, so that the last is not nearly empty: keep their number, and round the
    # size up to a `multiple`.
    chunks = -(-tokens // limit)
    return min(limit, -(-tokens // (chunks * multiple)) * multiple)


def keeps_rows(
    tokens: int,
    row_bytes: int,
    features: int,
    sum_bytes: int,
    reduced: bool,
    chunk_size: int | None = None,
) -> bool:
    """Whether a device keeps a row for each of its `tokens`, and no running sum of `features` rows.

    By default no call's memory may grow. A sum has its gradient at once as it is, so for that the
    rows must be much smaller. Bytes are for one entry.
    """
    if chunk_size:
        return chunk_size >= tokens
    return (1 + reduced) * tokens * row_bytes <= features * sum_bytes


class _Operands(NamedTuple):
    """The operands of the sweep, or something about each.

    Attributes:
      kept: Which tokens count.
      first: The global id of each device's first column.
      factor: What each token's value is multiplied by, if the sweep sums them.
      sources: The logits.
      given: The options.
    """

    kept: Any
    first: Any
    factor: Any
    sources: tuple[Any, ...]
    given: dict[str, Any]


def over_chunks(
    op: Op,
    call: Call,
    sources: Sequence[Source],
    given: Results,
    kept: jax.Array,
    factor: jax.Array | None,
) -> Results:
    """Runs the op's formula on the `kept` tokens. With a `factor` for each, it sums the values."""
    if op.in_chunks and not call.reference and is_symbolic(*call.token_shape, call.width):
        raise ValueError(
            f"The logits have the symbolic shape {(*call.token_shape, call.width)}, but chunks "
            'need fixed numbers of tokens and classes. Pass implementation="reference".'
        )
    if "softmax" in call.extras:  # It is given for every token.
        given, kept = given | {"counted": kept}, jnp.ones_like(kept)
    sources = [_fitted(x, call, x.shape[-1] if op.steps else call.width) for x in sources]
    share = fsdp.share(call, sources, given, math.prod(kept.shape), whole_rows=bool(op.steps))
    sources = [x.narrowed(share.width) if isinstance(x, Projection) else x for x in sources]
    operands = _Operands(kept, share.first_columns(call.width), factor, tuple(sources), given)
    plan = _Plan(op, call, share, operands)
    found = run_sweep(
        plan.on_chunk,
        list(zip(jax.tree.leaves(plan.places), jax.tree.leaves(operands), strict=True)),
        list(plan.results.values()),
        share.placement,
        reference=call.reference,
        **plan.fields,
    )
    named = zip(plan.results, found, strict=True)
    return {name: x for name, x in named if name not in ("peak", "sums")}


def _fitted(source: Source, call: Call, width: int) -> Source:
    """Cuts or pads the columns to `width`, pads the tokens, and clears the matrices' padding."""
    placement = call.placement

    def columns(x: jax.Array, dims: P) -> jax.Array:
        if not (missing := width - x.shape[-1]):
            return x
        # If the shards do not divide the columns, make them whole before resizing them.
        x = placement.distribute(x, dims) if x.shape[-1] % placement.shards(CLASSES) else x
        return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(0, missing, 0)])

    source = jax.tree.map(jnp.asarray, source)
    if isinstance(source, LogitArray):
        logits = columns(jnp.moveaxis(source.logits, call.axis, -1), call.dims())
        return dataclasses.replace(source, logits=placed(logits, call.dims(Kind.LOGIT), placement))
    source = source.map_columns(lambda x: columns(x, P()), "kernel", "bias", "up")
    hidden = placed(source.hidden, call.dims(), placement)
    return without_padding(dataclasses.replace(source, hidden=hidden), placement)


def _places(call: Call, share: fsdp.Share, operands: _Operands, is_ours: bool) -> _Operands:
    """Where the sweep reads each operand, for a formula that `is_ours` or the caller's."""
    own = Place(OWN, call.dims(), move=share.groups.tokens if share.groups else None)
    rows = dataclasses.replace(own, stand_in=not is_ours)
    # Each shard of the classes finds its share of the gradient to what they all read.
    copies = (CLASSES, FEATURES) if is_ours else (FEATURES,)

    def of_source(source: Source, groups: fsdp.Groups | None) -> Source:
        if isinstance(source, LogitArray):
            logits = dataclasses.replace(rows, dims=call.dims(Kind.LOGIT))
            return dataclasses.replace(source, logits=logits)
        dtype, is_stored = source.dtype, source.storage is not None
        is_split = groups and groups.axes == share.placement.split_axes(FEATURES)
        matrix, move = P(FEATURES if is_split else None, CLASSES), groups.kernel if groups else None
        places: dict[str, Any] = {
            "hidden": dataclasses.replace(
                rows, copies=copies, dtype=dtype, narrow_chunks=is_stored
            ),
            "kernel": Place(SHARED, matrix, (), dtype, move, narrow_chunks=source.narrow_chunks),
            "bias": Place(SHARED, P(CLASSES), (FEATURES,)),
            "down": Place(SHARED, P(), copies, dtype),
            "up": Place(SHARED, P(None, CLASSES), (FEATURES,), dtype),
        }
        present = {name: x for name, x in places.items() if getattr(source, name) is not None}
        return dataclasses.replace(source, **present)

    def of_option(kind: Kind) -> Place:
        if kind.by_token:
            return dataclasses.replace(rows, dims=call.dims(kind))
        return Place(SHARED, call.dims(kind), as_typed=kind is Kind.CONSTANT)

    return _Operands(
        own,
        Place(SHARED, P((CLASSES, FEATURES))),
        None if operands.factor is None else own,
        tuple(map(of_source, operands.sources, share.gathers)),
        {name: of_option(call.kind(name)) for name in operands.given},
    )


class _Plan:
    """How one call is swept. It holds no traced value.

    Attributes:
      places: Where each operand is read.
      results: Where each result goes, and its type. The value is the first.
      fields: The other fields of the `Sweep`.
    """

    def __init__(self, op: Op, call: Call, share: fsdp.Share, operands: _Operands) -> None:
        self._op, self._call, self._share = op, call, share
        self._types = jax.tree.map(jax.typeof, operands)
        self.places = _places(call, share, operands, is_ours=not op.steps)

        types = op.results(call, operands.given)
        self._value_shape, self._sums = types["value"].shape, operands.factor is not None
        for name in sorted(call.extras - {"total_weight"}):
            dtype = jnp.int32 if name == "prediction" else call.dtype
            types[name] = jax.ShapeDtypeStruct((call.width,) * (name == "softmax"), dtype)
        self.results = {}
        for name, t in types.items():
            dims = call.dims(Kind.LOGIT if name == "softmax" else Kind.TOKEN)
            place = dataclasses.replace(self.places.kept, dims=dims, saved=name in op.saved)
            self.results[name] = place, t.update(shape=(*operands.kept.shape, *t.shape))
        if self._sums:
            self.results["value"] = Place(SHARED), jax.ShapeDtypeStruct((), call.dtype)

        if op.in_chunks:
            self.fields: dict[str, Any] = {
                "chunk_size": self._chunk_size,
                "skips": call.may_ignore,
                "for_gradient": self._for_gradient,
                "foreign": op.steps and self._foreign(op.steps),
            }
        else:  # Slicing rows that the compiler has split would gather them.
            whole = share.placement.left_to_compiler or is_symbolic(share.tokens, share.width)
            self.fields = {
                "chunk_size": None if whole or op.linear else self._block_size,
                "whole_pullback": tuple(range(len(types))),
                "linear": op.linear,
            }

    def _foreign(self, steps: Steps) -> Foreign:
        tokens, reference = tuple(self._call.dims()), self._call.reference
        foreign = steps.foreign(tokens, on_auto_axes=not reference, reference=reference)
        return foreign._replace(group=(FEATURES, self._share.size))

    def _block_size(self, platform: str, tokens: int, examples: int) -> int:
        """A CPU stores what it sums after a select or a cast, and a block stays in its cache."""
        call, (logits,) = self._call, jax.tree.leaves(self._types.sources)
        is_bare = logits.dtype == call.dtype and self._types.given.keys() == {"labels"}
        is_padded = call.num_classes != call.placement.global_length(CLASSES, call.width)
        if platform != "cpu" or (is_bare and not is_padded and call.extras <= _FROM_TOTAL):
            return tokens
        return max(2, _CPU_BLOCK // (self._share.width * examples))

    def _chunk_size(self, platform: str, tokens: int, examples: int, keeps: bool = False) -> int:
        copies = len(self.places.sources)
        copies = self._op.cpu_footprint(copies) if platform == "cpu" else copies
        limit = None if keeps else self._call.chunk_size
        return chunk_tokens(platform, tokens, self._share.width * copies * examples, limit, keeps)

    def schedule(self, trained: _Operands) -> Literal["at once", "kept rows", "again"]:
        """When to form the gradients of the operands that are flagged as `trained`."""
        if self._op.steps and self._op.steps.need_true_cotangent:
            return "again"
        first, tokens = self._types.sources[0], self._share.tokens
        how, one_value = self._pass(trained.sources[0]), math.prod(self._value_shape) == 1
        others = any(jax.tree.leaves((trained.sources[1:], trained.given)))
        if "kernel" in how.trained and one_value and not (others or self._op.saved):
            is_narrow = self._chunk_size("gpu", tokens, 1) * first.narrow_chunks >= tokens
            running_sum = first.dtype if is_narrow and first.storage else how.wide
            sizes = first.row_dtype(how).itemsize, first.hidden.shape[-1], running_sum.itemsize
            if keeps_rows(tokens, *sizes, self._sums, self._call.chunk_size):
                return "kept rows"
        pairs = zip(jax.tree.leaves(self.places), jax.tree.leaves(trained), strict=True)
        by_row = one_value and all(place.at == OWN for place, flag in pairs if flag)
        lazy = any(jax.tree.leaves([x for x in trained.sources if isinstance(x, Projection)]))
        return "at once" if lazy and (self._sums or by_row) else "again"

    def _for_gradient(self, sweep: Sweep, moving: tuple[int, ...]) -> Sweep:
        trained = self._flags(moving)
        schedule = self.schedule(trained)
        if schedule != "kept rows" or sweep.vmaps:
            at_once = schedule == "at once" or (schedule == "kept rows" and self._sums)
            return dataclasses.replace(sweep, at_once=at_once)

        placement, first, tokens = sweep.placement, self._types.sources[0], tuple(self._call.dims())
        count = self._share.tokens * placement.shards(*tokens)
        shape = count, first.kernel.shape[1] // self._share.size
        number = Place(IN_ORDER, P(tokens or None), saved=True)
        rows = Place(IN_ORDER, P(tokens or None, CLASSES), (FEATURES,), saved=True)
        kept = [
            (rows, jax.ShapeDtypeStruct(shape, first.row_dtype(self._pass(trained.sources[0]))))
        ]
        kept += 2 * [(number, jax.ShapeDtypeStruct((count,), self._call.dtype))]
        types = result_types(placement, kept, sweep.types[0].manual_axis_type.varying)
        return sweep.derived(
            function=functools.partial(self.on_chunk, keeping=trained),
            targets=(*sweep.targets, rows, number, number),
            types=(*sweep.types, *types),
            chunk_size=functools.partial(self._chunk_size, keeps=True),
            whole_pullback=(0,),
        )

    def _flags(self, positions: Sequence[int]) -> _Operands:
        """Whether each operand is at one of these positions."""
        leaves, structure = jax.tree.flatten(self.places)
        return jax.tree.unflatten(structure, [i in positions for i in range(len(leaves))])

    def _pass(self, flags: Source, *facts: Any) -> Pass:
        trained = frozenset(name for name, flag in vars(flags).items() if flag is True)
        return Pass(self._call.dtype, trained, *facts)

    def on_chunk(self, chunk: Chunk, rows: Rows, keeping: _Operands | None = None) -> Rows:
        """The sweep's function. If it is `keeping` rows, those are for these trained operands."""
        operands: _Operands = jax.tree.unflatten(jax.tree.structure(self.places), rows)
        results, trained = chunk.wanted or ((), ())
        pulled = [name for j, name in enumerate(self.results) if j in results]
        tokens = self._tokens(chunk, operands, keeping or self._flags(trained), pulled)
        kept_rows: Rows = []
        if keeping and not chunk.wanted:
            found, (gradient, scale) = self._op.with_gradient(tokens)
            dtype = tokens.sources[0].row_dtype(tokens.passes[0])
            kept_rows = [gradient.astype(dtype), scale, found["value"].ravel()]
        elif keeping and chunk.saved and chunk.tuned and pulled == ["value"]:
            gradient, scale, value = chunk.saved
            scale, value = scale[: len(chunk.real)], value[: len(chunk.real)]
            value = _from_kept_rows(tokens.sources[0], tokens, gradient, scale, value)
            found = {"value": value.reshape(-1, *self._value_shape)}
        else:
            found = self._op.formula(tokens)
        if self._sums:
            found["value"] = (keep_rows(chunk.real, found["value"]) * operands.factor).sum()
        if tokens.columns.groups:
            found = jax.tree.map(tokens.columns.share, found)
        return [found.get(name, found["value"]) for name in self.results] + kept_rows

    def _tokens(
        self, chunk: Chunk, operands: _Operands, flags: _Operands, pulled: list[str]
    ) -> Tokens:
        call, share, given, sources = self._call, self._share, operands.given, operands.sources
        axes, groups = call.axes(CLASSES), None if self._op.steps else share.groups
        shards = call.placement.size(axes) * share.size
        columns = Columns(operands.first[0], share.width, call.num_classes, shards, axes, groups)
        if groups:
            member = operands.first[0] // share.width % share.size
            sources = tuple(fsdp.of_member(x, groups, member) for x in sources)
            by_class = (name for name in given if call.kind(name) is Kind.CLASS)
            given = given | {name: groups.columns(given[name], member) for name in by_class}
        elif share.groups:
            sources = tuple(fsdp.Members(x, share.groups) for x in sources)
        if "temperature" in given:
            given = given | {"temperature": keep_rows(chunk.real, given["temperature"], 1)}
        saved = zip(self._op.saved, chunk.saved, strict=False)
        return Tokens(
            columns,
            sources,
            given,
            chunk.real,
            {name: keep_rows(chunk.real, x, 1) for name, x in saved},
            tuple(self._pass(x, chunk.platform, chunk.count, chunk.tuned) for x in flags.sources),
            call.extras - {"total_weight"},
            frozenset([*pulled, *(name for name, flag in flags.given.items() if flag)]),
        )


@jax.custom_vjp
def _from_kept_rows(source: Source, tokens: Tokens, *kept: jax.Array) -> jax.Array:
    """The value that the forward pass `kept`, after the rows of its gradient and their scale."""
    return kept[2]


_from_kept_rows.defvjp(
    lambda source, tokens, rows, scale, value: (value, (tokens, RowGradient(rows, scale))),
    lambda saved, cotangent: (pull_back(saved[0], saved[1], cotangent), *[None] * 4),
)
