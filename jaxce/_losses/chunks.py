"""Deals one device's tokens into chunks, and loops over those that hold a kept token."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


@dataclasses.dataclass(frozen=True)
class Chunks:
    """An assignment of tokens to `count` chunks of `size`, the last filled up with zeros.

    Attributes:
      kept: The mask of kept tokens, whose shape is that of the token axes.
      order: The tokens in the order that packs the ignored ones last. If None, chunks are strided,
        which leaves each token on its device however the compiler has split them.
    """

    kept: jax.Array
    size: int
    order: jax.Array | None

    @classmethod
    def of(cls, kept: jax.Array, size: int, pack: bool) -> "Chunks":
        packs = pack and size < kept.size
        return cls(kept, size, jnp.argsort(~kept.ravel(), stable=True) if packs else None)

    @property
    def count(self) -> int:
        return -(-self.kept.size // self.size) if self.size else 1

    def scan(
        self, body: Callable[[Any, Any], tuple[Any, Any]], carry: Any, inputs: Any, skipped: Any
    ) -> tuple[Any, Any]:
        """Like `lax.scan`, with inputs and outputs that have the token axes, not chunks.

        A packed chunk of ignored tokens alone costs nothing, and its output is `skipped`.
        """
        inputs = jax.tree.map(self._split, inputs)
        if self.count == 1:
            carry, outputs = body(carry, jax.tree.map(lambda x: x[0], inputs))
            return carry, jax.tree.map(lambda x: self._join(x[None]), outputs)

        def step(carry: Any, chunk: Any) -> tuple[Any, Any]:
            kept, inputs = chunk
            if self.order is None:
                return body(carry, inputs)
            return lax.cond(kept[0], body, lambda carry, _: (carry, skipped), carry, inputs)

        # A trip count that depends on the data would have no second derivative, and without the
        # checkpoint a second derivative would save every chunk's logits.
        checkpointed = jax.checkpoint(step, prevent_cse=False)
        carry, outputs = lax.scan(checkpointed, carry, (self._split(self.kept), inputs))
        return carry, jax.tree.map(self._join, outputs)

    def _split(self, x: jax.Array) -> jax.Array:
        tokens, rest = self.kept.size, x.shape[self.kept.ndim :]
        x = x.reshape(tokens, *rest)
        spare = self.count * self.size - tokens
        if self.order is None:
            x = jnp.pad(x, [(0, spare)] + [(0, 0)] * len(rest))
            return x.reshape(self.size, self.count, *rest).swapaxes(0, 1)
        order = jnp.pad(self.order, (0, spare), constant_values=tokens)
        return x.at[order.reshape(self.count, self.size)].get(mode="fill", fill_value=0)

    def _join(self, x: jax.Array) -> jax.Array:
        slots, rest = self.count * self.size, x.shape[2:]
        if self.order is None:
            x = x.swapaxes(0, 1).reshape(slots, *rest)[: self.kept.size]
        else:
            x = x.reshape(slots, *rest).at[jnp.argsort(self.order)].get(mode="promise_in_bounds")
        return x.reshape(*self.kept.shape, *rest)
