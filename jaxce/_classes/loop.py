"""The one loop over chunks of tokens, which runs an op's formula on one shard."""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from jaxce._classes import projection
from jaxce._classes.call import Call
from jaxce._classes.chunks import Chunks
from jaxce._classes.columns import Columns
from jaxce._classes.heads import Head, clear_hidden, form_logits, into_loop
from jaxce._classes.projection import Projection, RowGradient
from jaxce._classes.pullback import add, any_of, overlay, select, value_and_gradients
from jaxce._classes.results import Cotangents, Results
from jaxce._classes.targets import Targets, blanked, columns_of
from jaxce._sharding.varying import vary, varying

Leaf = TypeVar("Leaf")

Logits: TypeAlias = tuple[jax.Array | None, ...]
"""The logits of each head, or None where they have yet to be formed."""


class Op(NamedTuple):
    """What the loop needs to know of an op.

    Attributes:
      formula: `(columns, *logits, **arguments) -> Results` for one chunk, with an array of shape
        `[tokens, columns]` for each head. It is differentiated by `jax.vjp`. Ignored tokens reach
        it as harmless rows, whose results are discarded.
      outputs: The names of the formula's results other than `"value"`.
      choices: The names of integer results, such as top-k's ids, that the forward pass saves and
        the backward pass gives to `formula` as arguments. Recomputed logits may round differently,
        and would then choose other ids.
      shortcut: For one head, `(columns, logits, dtype, **arguments) -> (Results, RowGradient)`:
        the results, and a hand-written gradient of each token's value, with rows in `dtype`.
      cpu_footprint: Its memory on a CPU, which stores most intermediate arrays, as a multiple of
        cross-entropy's. The default chunk there shrinks to match.
    """

    formula: Callable[..., Results]
    outputs: frozenset[str]
    choices: tuple[str, ...] = ()
    shortcut: Callable[..., tuple[Results, RowGradient]] | None = None
    cpu_footprint: int = 1


class Operands(NamedTuple, Generic[Leaf]):
    """An op's arrays. A head is the logits themselves, or the projection that forms them."""

    heads: tuple[Leaf | Projection[Leaf], ...]
    targets: Targets[Leaf]


_Inputs: TypeAlias = tuple[Operands, Logits, Cotangents]


class Loop:
    """Runs an op over one shard's chunks, on one platform.

    Attributes:
      op: The op.
      call: Its shapes and options.
      chunks: The shard's tokens, in chunks.
      operands: The shard's arrays, from `ready`.
    """

    def __init__(self, op: Op, call: Call, chunks: Chunks, operands: Operands[jax.Array]) -> None:
        self.op, self.call, self.chunks, self.operands = op, call, chunks, operands
        self._read_heads = [into_loop(head, chunks.count) for head in operands.heads]

    def results(self, logits: Logits) -> Results:
        """Each token's results: one product for each head whose `logits` are not given."""

        def step(_: None, inputs: tuple[Operands, Logits]) -> tuple[None, Results]:
            return None, self._results(*inputs)

        inputs = self._by_token(self.operands), logits
        return self.chunks.scan(step, None, inputs, self._no_results(*inputs))[1]

    def results_and_gradients(
        self, logits: Logits, cotangents: Cotangents, wanted: Operands[bool]
    ) -> tuple[Results, Operands]:
        """Each token's results, and this shard's share of the `wanted` gradients."""

        def step(total: Operands, inputs: _Inputs) -> tuple[Operands, tuple[Results, Operands]]:
            results, gradients = self._differentiate(*inputs, wanted)
            # Gradients with a row for each token are stacked, and the others are summed.
            by_token = self._to_stack(gradients, inputs[0])
            return add(total, self._shared(gradients)), (results, by_token)

        rows, zeros = self._by_token(self.operands), select(self.operands, wanted)
        zeros = jax.tree.map(self._zeros, zeros)
        inputs = rows, logits, vary(cotangents, self._token_axes)
        outputs = self._no_results(rows, logits), self._to_stack(zeros, rows)
        total, outputs = self.chunks.scan(step, self._shared(zeros), inputs, outputs)
        results, stacked = outputs
        return results, overlay(total, jax.tree.map(lambda x: x.astype(self.call.dtype), stacked))

    def _results(self, rows: Operands, logits: Logits) -> Results:
        _, formed, targets = self._chunk(rows, logits)
        return self._formula((formed, targets))

    def _differentiate(
        self, rows: Operands, logits: Logits, cotangents: Cotangents, wanted: Operands[bool]
    ) -> tuple[Results, Operands]:
        """One chunk's results and gradients."""
        heads, formed, targets = self._chunk(rows, logits)
        d_logits: list[RowGradient | None]
        if (shortcut := self._shortcut(cotangents, wanted)) is not None:
            results, gradient = shortcut(*formed, **targets.by_name())
            d_logits = [gradient.times(cotangents["value"])]
            d_targets = select(targets, False)
        else:
            flags = tuple(map(any_of, wanted.heads)), wanted.targets
            results, (derived, d_targets) = value_and_gradients(
                self._formula, (formed, targets), flags, cotangents
            )
            d_logits = [None if d is None else RowGradient(d) for d in derived]
        d_heads = tuple(map(self._head_gradients, heads, d_logits, wanted.heads))
        return vary(results, self._token_axes), Operands(d_heads, d_targets)

    def _shortcut(
        self, cotangents: Cotangents, wanted: Operands[bool]
    ) -> Callable[..., tuple[Results, RowGradient]] | None:
        """The op's shortcut, or None if more is wanted than the value's gradient to the head."""
        (head, *_), (flags, *_) = self.operands.heads, wanted.heads
        of_value_alone = [name for name, c in cotangents.items() if c is not None] == ["value"]
        if self.op.shortcut is None or not of_value_alone or any_of(wanted.targets):
            return None
        assert isinstance(head, Projection) and isinstance(flags, Projection)
        dtype = projection.row_dtype(head, flags, self.call.dtype)
        return functools.partial(self.op.shortcut, self._columns, dtype=dtype)

    def _chunk(
        self, rows: Operands, logits: Logits
    ) -> tuple[tuple[Head, ...], tuple[jax.Array, ...], Targets[jax.Array]]:
        """A chunk's heads, logits and targets, with its ignored tokens made harmless."""
        whole = self.operands._replace(heads=tuple(read() for read in self._read_heads))
        heads, targets = overlay(whole, rows)
        heads = tuple(clear_hidden(head, targets.kept) for head in heads)
        formed = tuple(
            form_logits(head, targets.kept, self.call.dtype) if given is None else given
            for head, given in zip(heads, logits, strict=True)
        )
        return heads, formed, blanked(targets)

    def _formula(self, chunk: tuple[tuple[jax.Array, ...], Targets[jax.Array]]) -> Results:
        logits, targets = chunk
        with jax.named_scope("formula"):
            results = self.op.formula(self._columns, *logits, **targets.by_name())
        return vary(results, self._token_axes)

    def _head_gradients(
        self,
        head: Head,
        d_logits: RowGradient | None,
        wanted: bool | Projection[bool],
    ) -> jax.Array | Projection | None:
        if d_logits is None:
            return select(head, False)
        if isinstance(head, Projection) and isinstance(wanted, Projection):
            return projection.gradients(head, d_logits, wanted, self.call.dtype)
        return d_logits.multiplied()

    def _to_stack(self, gradients: Operands, rows: Operands) -> Operands:
        """The gradients with a row for each token, in the dtype in which they are stacked."""

        def store(x: jax.Array, gradient: jax.Array | None) -> jax.Array | None:
            narrow = x.dtype == jnp.bfloat16 and self.chunks.count > 1
            return gradient.astype(x.dtype) if gradient is not None and narrow else gradient

        def store_head(head: Head, gradient: Head) -> Head:
            # A CPU gains nothing from rounding an array as small as the hidden states.
            is_small = isinstance(head, Projection) and self.chunks.on_cpu
            return gradient if is_small else jax.tree.map(store, head, gradient)

        gradients = self._by_token(gradients)
        return gradients._replace(heads=tuple(map(store_head, rows.heads, gradients.heads)))

    def _no_results(self, rows: Operands, logits: Logits) -> Results:
        """Zeros in place of every token's results."""
        shape = self.chunks.kept.shape
        flat = jax.tree.map(self.chunks.flatten, (rows, logits))
        types = jax.eval_shape(self._results, *flat)
        zeros = {name: jnp.zeros((*shape, *t.shape[1:]), t.dtype) for name, t in types.items()}
        return vary(zeros, self._token_axes)

    def _zeros(self, like: jax.Array) -> jax.Array:
        return vary(jnp.zeros(like.shape, self.call.dtype), varying(like))

    def _by_token(self, tree: Operands) -> Operands:
        return select(tree, has_token_axes(self.operands))

    def _shared(self, tree: Operands) -> Operands:
        return select(tree, jax.tree.map(lambda flag: not flag, has_token_axes(self.operands)))

    @property
    def _columns(self) -> Columns:
        return columns_of(self.operands.targets, self.call)

    @property
    def _token_axes(self) -> frozenset[str]:
        return varying(self.operands.targets.kept)


def ready(operands: Operands[jax.Array], call: Call) -> Operands[jax.Array]:
    """Clears the kernels' padding, and types every array as varying, before any loop.

    The transpose of that cast is a sum over devices. Inside the loop it would run in every step,
    and only on those devices that do not skip the step.
    """
    columns, axes = columns_of(operands.targets, call), varying(operands)
    heads = tuple(
        projection.without_padding(head, columns) if isinstance(head, Projection) else head
        for head in operands.heads
    )
    # Targets are not cast over the class axes. Otherwise the results would be typed as varying over
    # them too.
    targets = vary(operands.targets, axes - set(call.class_axes))
    return Operands(vary(heads, axes), targets)


def has_token_axes(operands: Operands) -> Operands[bool]:
    """Whether each array has an entry, or a row, for each token."""
    heads = tuple(
        head.describe(hidden=True, matrix=False, bias=False, down=False)
        if isinstance(head, Projection)
        else True
        for head in operands.heads
    )
    targets = operands.targets.describe(tokens=True, logits=True, classes=False, scalar=False)
    return Operands(heads, targets)
