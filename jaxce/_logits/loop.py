"""The one loop over chunks of tokens, which runs an op's formula on one shard."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxce._core.checks import accumulator_dtype
from jaxce._core.rows import keep_rows
from jaxce._logits.arguments import Arguments, blanked, columns_of, weigh
from jaxce._logits.call import Call
from jaxce._logits.chunks import Chunks
from jaxce._logits.op import Op, TokenChunk
from jaxce._logits.projection import Projection
from jaxce._logits.pullback import add, any_of, overlay, select, value_and_gradients
from jaxce._logits.results import Cotangents, Results
from jaxce._logits.sources import RowGradient, Source
from jaxce._sharding.launch import constrain
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.varying import vary, varying

StoredLogits: TypeAlias = tuple[jax.Array | None, ...]
"""What `Source.stored` gave for each source, or None where it has yet to be formed."""


class Operands(NamedTuple):
    """An op's arrays, or something about each of them."""

    sources: tuple[Source, ...]
    arguments: Arguments

    def dims(self, call: Call) -> "Operands":
        sources = tuple(source.dims(call.token_dims) for source in self.sources)
        return Operands(sources, self.arguments.dims(call))

    def by_token(self, wanted: bool = True) -> "Operands":
        """None in place of each array that lacks the token axes, or if not `wanted` has them."""
        sources = tuple(source.by_token() for source in self.sources)
        flags = Operands(sources, self.arguments.map(lambda kind, _: kind.by_token))
        return select(self, jax.tree.map(lambda flag: flag == wanted, flags))

    def shared(self) -> "Operands":
        """None in place of each array that has the token axes."""
        return self.by_token(wanted=False)

    def ready(self, call: Call) -> "Operands":
        """Clears the kernels' padding, and types every array as varying, before any loop.

        The transpose of that cast is a sum over devices. Inside the loop it would run in every
        step, and only on those devices that do not skip the step.
        """
        columns, axes = columns_of(self.arguments, call), varying(self)
        sources = tuple(source.without_padding(columns) for source in self.sources)
        if call.placement.hinted:
            hint = functools.partial(constrain, call.placement)
            sources = jax.tree.map(hint, sources, self.dims(call).sources)
        # Arguments are not cast over the class axes, or the results would vary over them too.
        return Operands(vary(sources, axes), vary(self.arguments, axes - set(call.class_axes)))


_Inputs: TypeAlias = tuple[Operands, StoredLogits, Cotangents]
_Reads: TypeAlias = list[Callable[[], jax.Array]]


class Loop:
    """Runs an op over one shard's chunks, on one platform.

    Attributes:
      op: The op.
      call: Its shapes and options.
      chunks: The shard's tokens, in chunks.
      operands: The shard's arrays, made `ready`.
    """

    def __init__(self, op: Op, call: Call, chunks: Chunks, operands: Operands) -> None:
        self.op, self.call, self.chunks, self.operands = op, call, chunks, operands
        self._sources = [s.into_loop() for s in operands.sources] if chunks.count > 1 else []
        self._shortcut = op.shortcut(operands.arguments) if operands.sources[0].is_lazy else None
        self._token_axes = varying(operands.arguments.kept)

    def results(self, stored: StoredLogits) -> Results:
        """Each token's results: one product for each source whose logits are not `stored`."""

        def step(_: None, inputs: tuple[Operands, StoredLogits]) -> tuple[None, Results]:
            chunk, reads = self._chunk(*inputs)
            if self._shortcut:
                return None, self._by_shortcut(chunk.arguments, reads[0], None)[0]
            return None, self._formula(([read() for read in reads], chunk.arguments))

        inputs = self.operands.by_token(), stored
        return self.chunks.scan(step, None, inputs, self._no_results(*inputs))[1]

    def results_and_gradients(
        self, stored: StoredLogits, cotangents: Cotangents, wanted: Operands, unscaled: bool = False
    ) -> tuple[Results, Operands]:
        """Each token's results, and this shard's share of the `wanted` gradients.

        If they are `unscaled`, each row has yet to be multiplied by its own cotangent.
        """
        zeros = select(self._no_gradients(unscaled), wanted)

        def step(total: Operands, inputs: _Inputs) -> tuple[Operands, tuple[Results, Operands]]:
            results, gradients = self._differentiate(*inputs, wanted)
            gradients = jax.tree.map(lambda x, zero: x.astype(zero.dtype), gradients, zeros)
            # Gradients with a row for each token are written out, and the others are summed.
            kept = inputs[0].arguments.kept
            rows = jax.tree.map(functools.partial(keep_rows, kept), gradients.by_token())
            return add(total, gradients.shared()), (results, rows)

        rows = self.operands.by_token()
        inputs = rows, stored, vary(cotangents, self._token_axes)
        outputs = self._no_results(rows, stored), zeros.by_token()
        total, (results, rows) = self.chunks.scan(step, zeros.shared(), inputs, outputs)
        return results, jax.tree.map(lambda x: x.astype(self._wide(x)), overlay(total, rows))

    def _differentiate(
        self, rows: Operands, stored: StoredLogits, cotangents: Cotangents, wanted: Operands
    ) -> tuple[Results, Operands]:
        """One chunk's results and gradients."""
        (sources, arguments), reads = self._chunk(rows, stored)
        nonzero = {name: c for name, c in cotangents.items() if c is not None}
        d_logits: list[RowGradient | None]
        if self._shortcut and nonzero.keys() == {"value"} and not any_of(wanted.arguments):
            assert isinstance(sources[0], Projection)
            dtype = sources[0].row_dtype(wanted.sources[0], self.call.dtype)
            results, gradient = self._by_shortcut(arguments, reads[0], dtype)
            assert gradient is not None and gradient.scale is not None
            scale = weigh(gradient.scale, arguments) * nonzero["value"].ravel()
            d_logits, d_arguments = [RowGradient(gradient.rows, scale)], select(arguments, False)
        else:
            results, (derived, d_arguments) = value_and_gradients(
                self._formula,
                ([read() for read in reads], arguments),
                (list(map(any_of, wanted.sources)), wanted.arguments),
                cotangents,
            )
            d_logits = [None if d is None else RowGradient(d) for d in derived]
        d_sources = tuple(
            select(source, False)
            if d is None
            else source.gradients(d, flags, arguments.kept, self.call.dtype, self.chunks.count)
            for source, d, flags in zip(sources, d_logits, wanted.sources, strict=True)
        )
        return results, Operands(d_sources, d_arguments)

    def _chunk(self, rows: Operands, stored: StoredLogits) -> tuple[Operands, _Reads]:
        """A chunk's operands, and for each source a function that reads its logits."""
        sources = tuple(source() for source in self._sources) or self.operands.sources
        chunk = overlay(self.operands._replace(sources=sources), rows)
        kept, wide = chunk.arguments.kept, self.call.dtype
        return chunk, [
            functools.partial(
                source.read, source.stored(kept, wide) if x is None else x, kept, wide
            )
            for source, x in zip(chunk.sources, stored, strict=True)
        ]

    @jax.named_scope("formula")
    def _formula(self, operands: tuple[list[jax.Array], Arguments]) -> Results:
        logits, arguments = operands
        if self.op.whole_rows:
            hinted = (constrain(self.call.placement, x, P("tokens", CLASSES)) for x in logits)
            logits = [
                x[:, : s.num_classes] for x, s in zip(hinted, self.operands.sources, strict=True)
            ]
        return self._weighed(self.op.formula(self._for_op(logits, arguments)), arguments)

    def _by_shortcut(
        self, arguments: Arguments, read: Callable[[], jax.Array], dtype: np.dtype | None
    ) -> tuple[Results, RowGradient | None]:
        assert self._shortcut
        results, gradient = self._shortcut(self._for_op([read()], arguments), read, dtype)
        return self._weighed(results, arguments), gradient

    def _for_op(self, logits: list[jax.Array], arguments: Arguments) -> TokenChunk:
        columns, extras = columns_of(arguments, self.call), self.call.token_extras
        return TokenChunk(columns, tuple(logits), blanked(arguments), arguments.kept, extras)

    def _weighed(self, results: Results, arguments: Arguments) -> Results:
        return vary(results | {"value": weigh(results["value"], arguments)}, self._token_axes)

    def _no_results(self, rows: Operands, stored: StoredLogits) -> Results:
        """Zeros in place of every token's results."""

        def formula(rows: Operands, stored: StoredLogits) -> Results:
            chunk, reads = self._chunk(rows, stored)
            return self._formula(([read() for read in reads], chunk.arguments))

        types = jax.eval_shape(formula, *jax.tree.map(self.chunks.flatten, (rows, stored)))
        shape = self.chunks.kept.shape
        zeros = {name: jnp.zeros((*shape, *t.shape[1:]), t.dtype) for name, t in types.items()}
        return vary(zeros, self._token_axes)

    def _no_gradients(self, unscaled: bool) -> Operands:
        """Zeros in place of every gradient, in the dtype in which the loop holds it."""
        sources, wide = self.operands.sources, self.call.dtype
        dtypes = Operands(
            tuple(source.gradient_dtypes(wide, self.chunks, unscaled) for source in sources),
            jax.tree.map(self._wide, self.operands.arguments),
        )
        return jax.tree.map(
            lambda x, dtype: vary(jnp.zeros(x.shape, dtype), varying(x)), self.operands, dtypes
        )

    def _wide(self, x: jax.Array) -> np.dtype:
        return accumulator_dtype(x.dtype, self.call.dtype)
