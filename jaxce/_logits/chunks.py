"""Divides one device's tokens into chunks, and loops over the chunks that hold a kept token."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._core.autodiff import with_derivative_of
from jaxce._core.platforms import loop_slice, read_in_loop
from jaxce._sharding.merge import Axes
from jaxce._sharding.varying import pmax, vary

Carry = TypeVar("Carry")
Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")


def chunk_tokens(platform: str, tokens: int, row: int, chunk_size: int | None = None) -> int:
    """How many of one device's `tokens` a chunk takes on "cpu", "gpu" or "tpu".

    Each chunk reads the kernel twice and rewrites its float32 gradient, and only the products of
    enough tokens hide that traffic. So a chunk has `enough` tokens, or more if their logits are
    fewer than `usual`, or fewer if their logits would exceed `most`. A token has `row` logits.
    """
    if platform == "cpu":
        enough, usual, most, multiple = 512, 2**23, 2**25, 8
    else:
        enough, usual, most, multiple = 2048, 2**27, 2**29, 256
    limit = max(1, min(max(enough, usual // row), most // row))
    limit = chunk_size or limit // multiple * multiple or limit
    if tokens <= limit:
        return tokens
    # Even out the chunks, so that the last is not nearly empty: keep their number, and round the
    # size up to a `multiple`.
    chunks = -(-tokens // limit)
    return min(limit, -(-tokens // (chunks * multiple)) * multiple)


@dataclasses.dataclass(frozen=True)
class Chunks:
    """An assignment of tokens to `count` chunks of `size`.

    The slots left over in the last chunk count as ignored tokens.

    Attributes:
      kept: The mask of kept tokens, whose shape is that of the token axes.
      size: The tokens in a chunk.
      order: The tokens in the order of their slots. If None, chunk `i` takes the tokens `i`,
        `i + count` and so on. Every chunk then has tokens of every device, so none has to move if
        the compiler has split them.
      needed: Whether each chunk has to run, if any may be skipped.
      on_cpu: Whether the loop is compiled for a CPU.
    """

    kept: jax.Array
    size: int
    order: jax.Array | None
    needed: jax.Array | None
    on_cpu: bool

    @classmethod
    def of(
        cls, kept: jax.Array, size: int, may_move: bool, may_ignore: bool, on_cpu: bool
    ) -> "Chunks":
        if size >= kept.size or not may_move:
            return cls(kept, size, None, None, on_cpu)
        if not may_ignore:
            return cls(kept, size, jnp.arange(kept.size), None, on_cpu)
        # Kept tokens come first, so a chunk's first token tells whether it has any.
        order = jnp.argsort(~kept.ravel(), stable=True)
        return cls(kept, size, order, kept.ravel()[order[::size]], on_cpu)

    def in_step(self, axes: Axes) -> "Chunks":
        """Skips a chunk only if every device along these manual `axes` does."""
        if self.needed is None:
            return self
        needed = pmax(vary(self.needed.astype(jnp.int32), axes), axes) > 0
        return dataclasses.replace(self, needed=needed)

    @property
    def count(self) -> int:
        return -(-self.kept.size // self.size)

    def scan(
        self,
        body: Callable[[Carry, Inputs], tuple[Carry, Outputs]],
        carry: Carry,
        inputs: Inputs,
        zeros: Outputs,
    ) -> tuple[Carry, Outputs]:
        """Runs `body` on each chunk.

        Unlike in `lax.scan`, inputs and outputs start with the token axes. This method reads each
        chunk's rows from the inputs, and writes its outputs over `zeros`, so that no second array
        as large as either exists.

        A spare slot's inputs are zeros. A skipped chunk leaves its outputs at zero.
        """
        if self.count == 1:
            carry, outputs = body(carry, jax.tree.map(self.flatten, inputs))
            return carry, jax.tree.map(self._unflatten, outputs)
        rows, arranged = jax.tree.map(self._arrange, (inputs, zeros))

        def run(state: tuple[Carry, tuple], where: jax.Array) -> tuple[Carry, tuple]:
            carry, outputs = state
            carry, new = body(carry, jax.tree.map(lambda x: self._read(x, where), rows))
            pair = new, self._bits(new)
            return carry, jax.tree.map(lambda x, y: self._write(x, where, y), outputs, pair)

        def step(state: tuple[Carry, tuple], chunk: tuple) -> tuple[tuple[Carry, tuple], None]:
            where, is_needed = chunk
            if is_needed is None:
                return run(state, where), None
            return lax.cond(is_needed, run, lambda state, _: state, state, where), None

        # A trip count that depends on the data would have no second derivative, and without the
        # checkpoint a second derivative would save every chunk's logits.
        checkpointed = jax.checkpoint(step, prevent_cse=False)
        bits = self._bits(arranged)
        # Through a `cond`, JAX 0.10 would keep the array that only derivatives need.
        start, needed = (carry, (arranged, bits)), None if jax.tree.leaves(bits) else self.needed
        (carry, written), _ = lax.scan(checkpointed, start, (self._positions(), needed))
        return carry, jax.tree.map(self._restore, jax.tree.map(_from_bits, *written))

    def _bits(self, outputs: Outputs) -> Outputs:
        """On a CPU, each bfloat16 array as integers, and None for any other.

        To update a bfloat16 array, a CPU converts all of it to float32 and back. So the values are
        written as integers, and the compiler drops the array that is kept for derivatives.
        """

        def bits(x: jax.Array) -> jax.Array | None:
            narrow = self.on_cpu and x.dtype == jnp.bfloat16
            return lax.bitcast_convert_type(x, jnp.uint16) if narrow else None

        return jax.tree.map(bits, outputs)

    def _positions(self) -> jax.Array:
        """For `_read` and `_write`, each chunk's number, or its tokens if they have an order."""
        if self.order is None:
            return jnp.arange(self.count, dtype=jnp.int32)
        spare = jnp.arange(self.kept.size, self.count * self.size, dtype=self.order.dtype)
        return jnp.concatenate([self.order, spare]).reshape(self.count, self.size)

    def _arrange(self, x: jax.Array) -> jax.Array:
        """`x` as `[tokens, ...]` if the tokens have an order, and else as `[size, count, ...]`."""
        x = self.flatten(x)
        if self.order is not None:
            return x
        x = jnp.pad(x, [(0, self.count * self.size - len(x))] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(self.size, self.count, *x.shape[1:])

    def _restore(self, x: jax.Array) -> jax.Array:
        if self.order is None:
            x = x.reshape(self.count * self.size, *x.shape[2:])[: self.kept.size]
        return self._unflatten(x)

    def _read(self, x: jax.Array, where: jax.Array) -> jax.Array:
        if self.order is None:
            return loop_slice(x, where, 1, axis=1)[:, 0]

        def take(x: jax.Array, where: jax.Array) -> jax.Array:
            return x.at[where].get(mode="fill", fill_value=0, wrap_negative_indices=False)

        return read_in_loop(take, x, where)

    def _write(self, x: jax.Array, where: jax.Array, rows: jax.Array) -> jax.Array:
        if self.order is None:
            return lax.dynamic_update_index_in_dim(x, rows, where, 1, allow_negative_indices=False)
        return x.at[where].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)

    def flatten(self, x: jax.Array) -> jax.Array:
        """`x` with one axis in place of the token axes."""
        return x.reshape(self.kept.size, *x.shape[self.kept.ndim :])

    def _unflatten(self, x: jax.Array) -> jax.Array:
        return x.reshape((*self.kept.shape, *x.shape[1:]))


def _from_bits(x: jax.Array, bits: jax.Array | None) -> jax.Array:
    return x if bits is None else with_derivative_of(lax.bitcast_convert_type(bits, x.dtype), x)
