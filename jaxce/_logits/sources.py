"""A source is where an op gets logits from: an array of them, or the projection that forms them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxce._core.checks import AnyArray
from jaxce._core.rows import keep_rows
from jaxce._logits.call import Call
from jaxce._logits.chunks import Chunks
from jaxce._logits.columns import Columns
from jaxce._sharding.launch import distribute
from jaxce._sharding.loss_rules import CLASSES, token_dims
from jaxce._sharding.placement import Placement

Leaf = TypeVar("Leaf")

STATIC = {"static": True}


class RowGradient(NamedTuple):
    """A gradient of shape `[tokens, n]`, which is `rows` times a `scale` for each row.

    `rows` is as large as the logits. Keeping the scale apart lets it multiply the `[tokens, D]`
    operand or result of a product instead.
    """

    rows: jax.Array
    scale: jax.Array | None = None

    def multiplied(self, dtype: np.dtype) -> jax.Array:
        rows = self.rows.astype(dtype)
        return rows if self.scale is None else rows * self.scale[:, None]


class Source(abc.ABC):
    """A pytree of checked arrays, or of something about each: its gradient, its dims, or a flag.

    `wide` is always the dtype of the statistics.
    """

    is_lazy: ClassVar[bool]
    num_classes: int | None

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the logits."""

    @abc.abstractmethod
    def rule_inputs(self, name: str, axis: int) -> dict[str, tuple[AnyArray, P]]:
        """The arrays that say how the logits are split, if their classes are on `axis`."""

    @abc.abstractmethod
    def dims(self, tokens: tuple[str, ...]) -> Self:
        """The dimensions of each array."""

    @abc.abstractmethod
    def by_token(self) -> Self:
        """Whether each array has a row for each token."""

    @abc.abstractmethod
    def stored(self, kept: jax.Array, wide: np.dtype) -> jax.Array:
        """The one large array from which `read` takes the logits, entry by entry."""

    @abc.abstractmethod
    def read(self, stored: jax.Array, kept: jax.Array, wide: np.dtype) -> jax.Array:
        """The logits, which are 0 for ignored tokens."""

    @abc.abstractmethod
    def gradients(
        self, d_logits: RowGradient, wanted: Self, kept: jax.Array, wide: np.dtype, chunks: int
    ) -> Self:
        """The logits' transpose for one of several `chunks`, with None for what is not `wanted`."""

    def placed(self, name: str, placement: Placement, num_classes: int) -> Self:
        """Checks the arrays against the mesh, and records what the call has settled."""
        return dataclasses.replace(self, num_classes=num_classes)  # type: ignore[type-var]

    def with_all_rows(self, placement: Placement) -> Self:
        """Gathers a kernel's rows along the caller's manual axes."""
        return self

    def narrowed(self) -> Self:
        """Casts ahead of an op those arrays whose gradients may be rounded as well."""
        return self

    def cast(self, wide: np.dtype) -> Self:
        """Gives the arrays the dtypes in which they are used."""
        return self

    def without_padding(self, columns: Columns) -> Self:
        """Zeroes padding whose NaN could reach a gradient."""
        return self

    def into_loop(self) -> Callable[[], Self]:
        """Call this before a loop. Inside it, the function that it returns gives the source."""
        return lambda: self

    def gradient_dtypes(self, wide: np.dtype, chunks: Chunks, unscaled: bool) -> Self:
        """The dtype in which the loop holds each array's gradient."""
        return jax.tree.map(lambda x: x.dtype if x.dtype == jnp.bfloat16 else wide, self)

    def fit(self, call: Call, width: int) -> Self:
        """Cuts or pads the columns to `width`, and pads the tokens to fit their mesh axes."""

        def fit_array(by_token: bool, given: jax.Array | None, dims: P) -> jax.Array | None:
            if given is None:
                return None
            x = jnp.asarray(given)
            if CLASSES in dims and (missing := width - x.shape[-1]):
                # If the shards do not divide the columns, make them whole before resizing them.
                if x.shape[-1] % call.placement.shards(CLASSES):
                    x = distribute(call.placement, x, P(*dims[:-1]))
                widths = [(0, 0)] * (x.ndim - 1) + [(0, missing)]
                x = x[..., :width] if missing < 0 else jnp.pad(x, widths)
            return call.pad_tokens(x) if by_token else x

        return jax.tree.map(fit_array, self.by_token(), self, self.dims(call.token_dims))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogitArray(Source, Generic[Leaf]):
    """Logits that exist."""

    logits: Leaf
    num_classes: int | None = dataclasses.field(default=None, metadata=STATIC)
    is_lazy: ClassVar[bool] = False

    @property
    def shape(self: "LogitArray") -> tuple[int, ...]:
        return self.logits.shape

    def rule_inputs(self: "LogitArray", name: str, axis: int) -> dict[str, tuple[AnyArray, P]]:
        tokens = token_dims(self.logits.ndim - 1)
        return {name: (self.logits, P(*tokens[:axis], CLASSES, *tokens[axis:]))}

    def dims(self, tokens: tuple[str, ...]) -> "LogitArray":
        return LogitArray(P(*tokens, CLASSES), self.num_classes)

    def by_token(self) -> "LogitArray":
        return LogitArray(True, self.num_classes)

    def stored(self: "LogitArray", kept: jax.Array, wide: np.dtype) -> jax.Array:
        return self.logits

    def read(self, stored: jax.Array, kept: jax.Array, wide: np.dtype) -> jax.Array:
        return keep_rows(kept, stored.astype(wide))

    def gradients(
        self, d_logits: RowGradient, wanted: Source, kept: jax.Array, wide: np.dtype, chunks: int
    ) -> "LogitArray":
        return LogitArray(d_logits.multiplied(wide), self.num_classes)


def field_prefix(name: str) -> str:
    """What starts the names of the fields of the argument `name` in an error."""
    return "" if name == "logits" else f"{name}."
