"""What an op on logits says about itself, and the chunk of tokens that its formula is given."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp

from jaxce._core.arrays import keep_rows
from jaxce._logits.call import Call
from jaxce._logits.softmax import Columns
from jaxce._logits.sources import LogitArray, Pass, Projection, RowGradient
from jaxce._mesh.collectives import vary, varying
from jaxce._sweep.sweep import STATIC
from jaxce._sweep.tracing import Steps

Results: TypeAlias = dict[str, jax.Array]
"""An op's main result under `"value"`, and its others under their names, all for each token."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """One shard of one chunk of tokens.

    Attributes:
      columns: The shard's classes, and the collectives that span all shards.
      sources: Where each of the op's logits come from.
      given: The options by name, without those that have no effect.
      kept: Which tokens count. The others are harmless rows, whose results are discarded.
      saved: The op's saved results by name, if this pass is for a derivative.
      passes: What each source needs to know of this pass.
      extras: The extras for each token that the caller asked for.
      differentiated: The results and the options, by name, that this pass differentiates.
    """

    columns: Columns
    sources: tuple[Any, ...]
    given: dict[str, jax.Array]
    kept: jax.Array
    saved: Results
    passes: tuple[Pass, ...] = dataclasses.field(metadata=STATIC)
    extras: frozenset[str] = dataclasses.field(metadata=STATIC)
    differentiated: frozenset[str] = dataclasses.field(metadata=STATIC)

    def logits(self, index: int = 0, stored: jax.Array | None = None) -> jax.Array:
        """`[tokens, columns]` in at least float32, or as read from what the source has `stored`.

        The padding may hold NaN: `Softmax` masks it, and so does `columns.mask`.
        """
        source, how = self.sources[index], self.passes[index]
        logits = source.form(how) if stored is None else source.read(stored, how)
        has_bias = isinstance(source, Projection) and source.bias is not None
        return keep_rows(self.kept, logits) if has_bias else logits


@dataclasses.dataclass(frozen=True)
class Op:
    """An op. Its fields are whatever `jit` must know while tracing.

    A subclass defines `formula`, and overrides the rest only if it needs to.

    Attributes:
      extras: The fields of `Extras` that a caller may ask for.
      saved: The results that have no derivative, and come back in `Tokens.saved`. Ids that the
        formula chose must be among them, since recomputed logits may round differently.
      in_chunks: Whether the logits need chunks to fit. If not, they are taken all at once.
      linear: Whether the formula is linear in the logits, so that they need not be saved.
      steps: The caller's function, if the formula runs one. It sees whole rows.
    """

    extras: ClassVar[tuple[str, ...]] = ()
    saved: ClassVar[tuple[str, ...]] = ()
    in_chunks: ClassVar[bool] = True
    linear: ClassVar[bool] = False
    steps: ClassVar[Steps | None] = None

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def formula(self, tokens: Tokens) -> Results:
        """Each token's `"value"`, before its weight, its extras, and the other `results`."""
        raise NotImplementedError

    def with_gradient(self, tokens: Tokens) -> tuple[Results, RowGradient]:
        """The `formula`, and the gradient of each token's one value to the first logits."""

        def formula(logits: jax.Array) -> tuple[jax.Array, Results]:
            sources = LogitArray(logits), *tokens.sources[1:]
            results = self.formula(dataclasses.replace(tokens, sources=sources))
            return results["value"], results

        value, pull, results = jax.vjp(formula, tokens.logits(), has_aux=True)
        # Each device of a group has the whole value, of which its share counts.
        share = 1 / tokens.columns.groups.size if tokens.columns.groups else 1
        ones = keep_rows(tokens.kept, jnp.full(value.shape, share, value.dtype))
        (rows,) = pull(vary(ones, varying(value)))
        return results, RowGradient(rows, jnp.ones(tokens.kept.shape, value.dtype))

    def results(self, call: Call, given: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
        """The type of one token's value, and of its other results that are no extras."""
        return {"value": jax.ShapeDtypeStruct((), call.dtype)}

    def finish(self, value: jax.Array) -> jax.Array:
        """Each token's value before its weight, from what the formula gave."""
        return value

    def counts(self, call: Call, given: Mapping[str, jax.Array]) -> jax.Array | None:
        """A factor on each token's weight in the mean's denominator, if there is one."""
        return None

    def cpu_footprint(self, sources: int) -> int:
        """Its memory on a CPU, as a multiple of cross-entropy's. The chunk shrinks to match."""
        return sources
