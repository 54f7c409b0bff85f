"""What an op on logits has to say about itself. `run` does the rest."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxce._logits.arguments import Arguments
from jaxce._logits.call import Call
from jaxce._logits.columns import NO_CLASS, Columns
from jaxce._logits.reference import Whole
from jaxce._logits.results import Results
from jaxce._logits.sources import RowGradient, Source


class TokenChunk(NamedTuple):
    """One shard of one chunk of tokens.

    Attributes:
      columns: The shard's classes, and the collectives that span all shards.
      logits: An array `[tokens, columns]` for each of the op's logits, in at least float32. Its
        padding may hold NaN: `Softmax` masks it, and so does `columns.mask`.
      given: The options by name, without those that have no effect.
      kept: Which tokens count. The others are harmless rows, whose results are discarded.
      extras: The extras for each token that the caller asked for.
    """

    columns: Columns
    logits: tuple[jax.Array, ...]
    given: Mapping[str, jax.Array]
    kept: jax.Array
    extras: frozenset[str]


Shortcut: TypeAlias = Callable[
    [TokenChunk, Callable[[], jax.Array], np.dtype | None], tuple[Results, RowGradient | None]
]
"""A faster way than the formula for one `LazyLogits`: `(chunk, read, dtype)`.

`read()` gives the logits anew. It returns the results, and unless `dtype` is None a hand-written
gradient of each token's one value, with rows in that dtype.
"""

Passes: TypeAlias = Callable[[Source, Arguments[jax.Array], Call], Results]
"""A forward and a backward pass of an op's own, which weigh, clear and sum its results."""


@dataclasses.dataclass(frozen=True)
class Op:
    """An op. Its fields are whatever `jit` must know while tracing.

    A subclass defines `formula` and `reference`, and overrides the rest only if it needs to.

    Attributes:
      extras: The fields of `Extras` that a caller may ask for.
      choices: The names of integer results, such as top-k's ids, that the forward pass saves and
        the backward pass gives to `formula` as options. Recomputed logits may round differently,
        and would then choose other ids.
      ignored_integer: What an ignored token gets for an integer result.
      whole_rows: Whether `formula` takes just the real classes, all of them, and leaves their
        split to the compiler.
      splits_tokens: Whether it runs on each device's own tokens. If not, the compiler splits them.
      gathers_unnamed: Whether the compiler gathers an array's classes if their axis is not named.
      is_reusable: Whether an equal op may come again, so that `jit` should keep this one's trace.
    """

    extras: ClassVar[tuple[str, ...]] = ()
    choices: ClassVar[tuple[str, ...]] = ()
    ignored_integer: ClassVar[int] = NO_CLASS
    whole_rows: ClassVar[bool] = False
    splits_tokens: ClassVar[bool] = True
    gathers_unnamed: ClassVar[bool] = False
    is_reusable: ClassVar[bool] = True

    def formula(self, chunk: TokenChunk) -> Results:
        """Each token's `"value"`, before its weight, and `outputs`. `jax.vjp` differentiates it."""
        raise NotImplementedError

    def reference(self, whole: Whole) -> Any:
        """What the op returns, in plain `jax.numpy` that shares no code with `formula`."""
        raise NotImplementedError

    def check(self, sources: Sequence[Source], arguments: Arguments, call: Call) -> None:
        """Raises if options that are each valid do not go together."""

    def outputs(self, call: Call) -> frozenset[str]:
        """The names of the formula's results other than `"value"`."""
        return call.token_extras | set(self.choices)

    def value_shape(self, arguments: Arguments) -> tuple[int, ...]:
        """The shape of one token's value."""
        return ()

    def deliver(self, results: Results) -> Any:
        """What the op returns, beside any extras."""
        return results["value"]

    def counts(self, columns: Columns, arguments: Arguments[jax.Array]) -> jax.Array | None:
        """A factor on each token's weight in the mean's denominator, if there is one."""
        return None

    def cpu_footprint(self) -> int:
        """Its memory on a CPU, as a multiple of cross-entropy's. The chunk shrinks to match."""
        return 1

    def shortcut(self, arguments: Arguments) -> Shortcut | None:
        return None

    def own_passes(self) -> Passes | None:
        """Passes to take in place of the loop over chunks."""
        return None
