"""The softmax of rows whose classes are split, and all that the ops read from it."""

import dataclasses
import functools
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxce._core.autodiff import with_derivative_of
from jaxce._logits.arguments import nan_if_out_of_range
from jaxce._logits.columns import NO_CLASS, Columns, Peak
from jaxce._logits.shaping import apply_cap, apply_temperature, floored
from jaxce._sharding.varying import psum

_GROUP = 128


class Moments(NamedTuple):
    """Sums over classes of a row's shifted logits, `s`."""

    exp: jax.Array  # Of exp(s).
    weighted: jax.Array | None  # Of exp(s) * s, if the entropy is asked for.


class Normalizer(NamedTuple):
    """The few numbers for each token that sum up its whole row."""

    peak: Peak
    moments: Moments

    @property
    def log_total(self) -> jax.Array:
        """Subtracting this from a shifted logit gives its log-probability."""
        return jnp.log(self.moments.exp)

    def logsumexp(self, temperature: jax.Array | None) -> jax.Array:
        return apply_temperature(self.peak.value, temperature) + self.log_total

    def or_no_class(self, ids: jax.Array) -> jax.Array:
        """`ids` of shape `[..., K]`, with `NO_CLASS` in rows that hold NaN or only `-inf`."""
        return jnp.where(self.moments.exp[..., None] > 0, ids, NO_CLASS)

    def extras(self, names: Collection[str], temperature: jax.Array | None) -> dict[str, jax.Array]:
        """Those of `"logsumexp"`, `"entropy"` and `"prediction"` that are among `names`."""
        extras = {"logsumexp": self.logsumexp(temperature)} if "logsumexp" in names else {}
        if self.moments.weighted is not None:
            extras["entropy"] = self.log_total - self.moments.weighted / self.moments.exp
        if self.peak.best is not None:
            extras["prediction"] = self.or_no_class(self.peak.best[..., None])[..., 0]
        return extras


@dataclasses.dataclass(frozen=True)
class Shifted:
    """One shard's `(cap(logits) - peak) / temperature`.

    No method needs a collective.

    Attributes:
      columns: The shard's columns.
      logits: The logits, in the dtype of the statistics.
      peak: The largest capped logit of each whole row. It cancels in every result.
      soft_cap: A scalar, or None.
      temperature: One for each row, or None.
    """

    columns: Columns
    logits: jax.Array
    peak: jax.Array
    soft_cap: jax.Array | None
    temperature: jax.Array | None

    @functools.cached_property
    def values(self) -> jax.Array:
        return self.shift(capped(self.columns, self.logits, self.soft_cap))

    @functools.cached_property
    def exp(self) -> jax.Array:
        return jnp.exp(floored(self.values))

    def moments(self, extras: Collection[str]) -> Moments:
        """This shard's share of the moments."""
        weighted = (self.exp * floored(self.values)).sum(-1) if "entropy" in extras else None
        return Moments(self.exp.sum(-1), weighted)

    def stored_exp(self, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        """`exp` in `dtype`, and this shard's sum of it, from one pass over the logits."""
        rows = self.exp.astype(dtype)
        # The barrier makes the kernel that sums the exponentials also store them in `dtype`.
        rows = rows if dtype == self.exp.dtype else lax.optimization_barrier(rows)
        return rows, _row_sums(self.exp)

    def at(self, ids: jax.Array, picked: jax.Array | None = None) -> jax.Array:
        """This shard's share of the values at `ids` of shape `[..., K]`.

        `picked` holds this shard's share of the logits at those ids, if the caller has read them.
        """
        columns = self.columns
        if picked is not None:
            return jnp.where(columns.holds(ids), self.shift(apply_cap(picked, self.soft_cap)), 0)
        value = self.at(ids, columns.take_here(self.logits, ids))
        if ids.shape[-1] != 1:
            return with_derivative_of(value, columns.take_here(self.values, ids))
        # For one id, take the derivative from a masked sum, whose transpose is a select that XLA
        # fuses. A gather's would be a scatter into an array of zeros.
        is_picked = columns.ids(ids.ndim) == ids
        return with_derivative_of(
            value, jnp.where(is_picked, self.values, 0).sum(-1, keepdims=True)
        )

    def shift(self, x: jax.Array) -> jax.Array:
        """`(x - peak) / temperature`, for some entries `[..., K]` of each row."""
        # Subtracting before dividing keeps the peak at exactly 0, even in a fused multiply-add.
        peak = jnp.where(self.peak == -jnp.inf, 0, self.peak)[..., None]
        temperature = None if self.temperature is None else self.temperature[..., None]
        return apply_temperature(x - peak, temperature)


@dataclasses.dataclass(frozen=True)
class Softmax:
    """The softmax of a chunk's rows, over the classes of all shards."""

    shifted: Shifted
    normalizer: Normalizer

    @classmethod
    def of(
        cls,
        columns: Columns,
        logits: jax.Array,
        soft_cap: jax.Array | None,
        temperature: jax.Array | None,
        extras: Collection[str] = (),
    ) -> "Softmax":
        """Takes one maximum and one sum over the shards. `extras` names what else is wanted."""
        peak, shifted = shift(columns, logits, soft_cap, temperature, extras)
        return cls(shifted, Normalizer(peak, psum(shifted.moments(extras), columns.axes)))

    @property
    def probs(self) -> jax.Array:
        return self.shifted.exp / self.normalizer.moments.exp[..., None]

    @property
    def log_probs(self) -> jax.Array:
        return self.shifted.values - self.normalizer.log_total[..., None]

    def log_probs_at(self, ids: jax.Array) -> jax.Array:
        """The log-probabilities of `ids` of shape `[..., K]`, whichever shards hold them."""
        picked = psum(self.shifted.at(ids), self.shifted.columns.axes)
        return nan_if_out_of_range(picked - self.normalizer.log_total[..., None], ids)

    def extras(self, names: Collection[str]) -> dict[str, jax.Array]:
        return self.normalizer.extras(names, self.shifted.temperature)


def capped(
    columns: Columns, logits: jax.Array, soft_cap: jax.Array | None, store: bool = False
) -> jax.Array:
    """The logits by which classes rank: after the cap, with the padding at `-inf`."""
    return apply_cap(columns.mask(logits, -np.inf), soft_cap, store)


def shift(
    columns: Columns,
    logits: jax.Array,
    soft_cap: jax.Array | None,
    temperature: jax.Array | None,
    extras: Collection[str],
) -> tuple[Peak, Shifted]:
    """Finds each whole row's peak, and shifts the logits by it."""
    if soft_cap is not None:  # Stored, so that every later pass reads this one array.
        logits = capped(columns, logits, soft_cap, store=True)
    peak = columns.highest(columns.peak_here(capped(columns, logits, None), "prediction" in extras))
    return peak, Shifted(columns, logits, peak.value, None, temperature)


def _row_sums(x: jax.Array) -> jax.Array:
    """`x.sum(-1)`, in a form that a GPU can take in the kernel that also stores `x`.

    XLA sums a long row in groups. If it finds no group size that divides the row, it pads the row,
    and then needs a pass of its own.
    """

    def in_groups(x: jax.Array) -> jax.Array:
        return lax.optimization_barrier(x.reshape(*x.shape[:-1], -1, _GROUP).sum(-1)).sum(-1)

    if x.shape[-1] % (2 * _GROUP) != _GROUP:
        return x.sum(-1)
    return lax.platform_dependent(x, cuda=in_groups, default=lambda x: x.sum(-1))
