"""The one loop over chunks of tokens, which runs an op's formula on one shard."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from jaxce._core.rows import keep_rows
from jaxce._logits import projection
from jaxce._logits.call import Call
from jaxce._logits.chunks import Chunks
from jaxce._logits.columns import Columns
from jaxce._logits.heads import Head, clear_hidden, into_loop, read_logits, stored_logits
from jaxce._logits.projection import Projection, RowGradient
from jaxce._logits.pullback import add, any_of, overlay, select, value_and_gradients
from jaxce._logits.results import Cotangents, Results
from jaxce._logits.targets import Targets, blanked, columns_of
from jaxce._sharding.varying import vary, varying

Leaf = TypeVar("Leaf")

Logits: TypeAlias = tuple[jax.Array | None, ...]
"""The stored logits of each head, or None where they have yet to be formed."""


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
      value_shape: The shape of one token's value.
      shortcut: A faster way for one projection, `(columns, read, dtype, **arguments)`, where
        `read()` gives the logits. It returns the results, and unless `dtype` is None a hand-written
        `RowGradient` of each token's one value, with rows in that dtype.
      cpu_footprint: Its memory on a CPU, which stores most intermediate arrays, as a multiple of
        cross-entropy's. The default chunk there shrinks to match.
    """

    formula: Callable[..., Results]
    outputs: frozenset[str]
    choices: tuple[str, ...] = ()
    value_shape: tuple[int, ...] = ()
    shortcut: Callable[..., tuple[Results, RowGradient | None]] | None = None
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
        self, logits: Logits, cotangents: Cotangents, wanted: Operands[bool], unscaled: bool = False
    ) -> tuple[Results, Operands]:
        """Each token's results, and this shard's share of the `wanted` gradients.

        If they are `unscaled`, each row has yet to be multiplied by its own cotangent.
        """

        def step(total: Operands, inputs: _Inputs) -> tuple[Operands, tuple[Results, Operands]]:
            results, gradients = self._differentiate(*inputs, wanted)
            # Gradients with a row for each token are stacked, and the others are summed.
            by_token = self._to_stack(gradients, inputs[0], unscaled)
            total = add(total, shared(gradients))
            return total, (results, by_token)

        rows, zeros = self._by_token(self.operands), select(self.operands, wanted)
        zeros = jax.tree.map(self._zeros, zeros)
        inputs = rows, logits, vary(cotangents, self._token_axes)
        outputs = self._no_results(rows, logits), self._to_stack(zeros, rows, unscaled)
        total, (results, stacked) = self.chunks.scan(step, self._no_sums(zeros), inputs, outputs)
        return results, jax.tree.map(lambda x: x.astype(self.call.dtype), overlay(total, stacked))

    def _results(self, rows: Operands, logits: Logits) -> Results:
        heads, reads, targets = self._chunk(rows, logits)
        if self.op.shortcut is None or not isinstance(heads[0], Projection):
            return self._formula((tuple(read() for read in reads), targets))
        results, _ = self.op.shortcut(self._columns, *reads, None, **targets.by_name())
        return vary(results, self._token_axes)

    def _differentiate(
        self, rows: Operands, logits: Logits, cotangents: Cotangents, wanted: Operands[bool]
    ) -> tuple[Results, Operands]:
        """One chunk's results and gradients."""
        heads, reads, targets = self._chunk(rows, logits)
        head, flags, of_value = heads[0], wanted.heads[0], cotangents["value"]
        of_value_alone = [name for name, c in cotangents.items() if c is not None] == ["value"]
        is_simple = of_value_alone and isinstance(head, Projection) and not any_of(wanted.targets)
        d_logits: list[RowGradient | None]
        if self.op.shortcut is not None and is_simple:
            assert isinstance(head, Projection) and isinstance(flags, Projection)
            dtype = projection.row_dtype(head, flags, self.call.dtype)
            results, gradient = self.op.shortcut(self._columns, *reads, dtype, **targets.by_name())
            assert gradient is not None and of_value is not None
            d_logits, d_targets = [gradient.times(of_value.ravel())], select(targets, False)
        else:
            results, (derived, d_targets) = value_and_gradients(
                self._formula,
                (tuple(read() for read in reads), targets),
                (tuple(map(any_of, wanted.heads)), wanted.targets),
                cotangents,
            )
            d_logits = [None if d is None else RowGradient(d) for d in derived]
        d_heads = tuple(map(self._head_gradients, heads, d_logits, wanted.heads))
        return vary(results, self._token_axes), Operands(d_heads, d_targets)

    def _chunk(
        self, rows: Operands, logits: Logits
    ) -> tuple[tuple[Head, ...], list[Callable[[], jax.Array]], Targets[jax.Array]]:
        """A chunk's heads, what reads their logits, and its targets.

        Its ignored tokens are made harmless.
        """
        whole = self.operands._replace(heads=tuple(read() for read in self._read_heads))
        heads, targets = overlay(whole, rows)
        heads, dtype = tuple(clear_hidden(head, targets.kept) for head in heads), self.call.dtype
        reads: list[Callable[[], jax.Array]] = []
        for head, given in zip(heads, logits, strict=True):
            stored = stored_logits(head, dtype) if given is None else given
            reads.append(functools.partial(read_logits, head, stored, targets.kept, dtype))
        return heads, reads, blanked(targets)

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
            return projection.gradients(head, d_logits, wanted, self.call.dtype, self.chunks.count)
        return d_logits.multiplied()

    def _to_stack(self, gradients: Operands, rows: Operands, unscaled: bool) -> Operands:
        """The gradients with a row for each token, in the dtype in which they are stacked."""

        def store(x: jax.Array, gradient: jax.Array | None) -> jax.Array | None:
            narrow = x.dtype == jnp.bfloat16 and self.chunks.count > 1
            return gradient.astype(x.dtype) if gradient is not None and narrow else gradient

        def store_head(head: Head, gradient: Head) -> Head:
            # The hidden states are small. Rounding their gradient gains a CPU nothing, and if it is
            # unscaled it would be rounded twice.
            stays_wide = isinstance(head, Projection) and (
                self.chunks.on_cpu or (unscaled and not head.has_narrow_gradients)
            )
            return gradient if stays_wide else jax.tree.map(store, head, gradient)

        gradients = jax.tree.map(
            lambda x: keep_rows(rows.targets.kept, x), self._by_token(gradients)
        )
        return gradients._replace(heads=tuple(map(store_head, rows.heads, gradients.heads)))

    def _no_results(self, rows: Operands, logits: Logits) -> Results:
        """Zeros in place of every token's results."""
        shape = self.chunks.kept.shape
        flat = jax.tree.map(self.chunks.flatten, (rows, logits))
        types = jax.eval_shape(self._results, *flat)
        zeros = {name: jnp.zeros((*shape, *t.shape[1:]), t.dtype) for name, t in types.items()}
        return vary(zeros, self._token_axes)

    def _no_sums(self, zeros: Operands) -> Operands:
        """The start of the running sums, from `zeros` in place of the wanted gradients."""

        def start(head: Head) -> Head:
            if not isinstance(head, Projection) or head.kernel is None:
                return head
            dtype = projection.sum_dtype(head, self.chunks.count, self.call.dtype)
            return dataclasses.replace(head, kernel=head.kernel.astype(dtype))

        return shared(zeros._replace(heads=tuple(map(start, zeros.heads))))

    def _zeros(self, like: jax.Array) -> jax.Array:
        return vary(jnp.zeros(like.shape, self.call.dtype), varying(like))

    def _by_token(self, tree: Operands) -> Operands:
        return select(tree, has_token_axes(self.operands))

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


def shared(tree: Operands) -> Operands:
    """`tree` with None for each array that has the token axes."""
    return select(tree, jax.tree.map(lambda flag: not flag, has_token_axes(tree)))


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
