"""What a loss needs beside the scores: the arrays in `Terms`, and the static `Settings`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._arguments import is_floating
from jaxce._sharding.launch import distribute
from jaxce._sharding.loss_rules import CLASSES, token_dims
from jaxce._sharding.merge import Axes
from jaxce._sharding.placement import Placement
from jaxce._sharding.varying import varying

# What a hard label becomes if it is no class.
IGNORED = -1
OUT_OF_RANGE = -2


class Terms(NamedTuple):
    """The arrays in the definition of the loss. An option that has no effect is None.

    The same structure holds their dimensions, their gradients, and which gradients are wanted.
    """

    labels: Any = None  # int32 [...], or soft [..., V]
    weights: Any = None  # [...]
    class_weights: Any = None  # [V]
    prior: Any = None  # [V]
    label_smoothing: Any = None
    z_loss: Any = None
    soft_cap: Any = None
    temperature: Any = None
    kept: Any = None  # bool [...]
    first_class: Any = None  # int32 [1]: the global index of the first column at hand

    @property
    def soft(self) -> bool:
        return is_floating(self.labels)

    def per_token(self) -> tuple[Any, Any, Any]:
        return self.labels, self.weights, self.kept

    def for_tokens(self, per_token: tuple[Any, Any, Any]) -> "Terms":
        labels, weights, kept = per_token
        return self._replace(labels=labels, weights=weights, kept=kept)

    def for_classes(self, start: jax.Array | int, size: int) -> "Terms":
        """The terms of `size` columns. For hard labels only."""
        class_weights, prior = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, start, size), (self.class_weights, self.prior)
        )
        return self._replace(
            class_weights=class_weights, prior=prior, first_class=self.first_class + start
        )


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything about one call that is static.

    Attributes:
      placement: Where the call runs.
      token_shape: The token axes, as the caller holds them.
      loss_shape: The shape of the unreduced loss, which may have a 1 for the class axis.
      columns: The length of the class axis, as the caller holds it.
      num_classes: How many columns are real, over all devices.
      dtype: The dtype of statistics and of the loss.
    """

    placement: Placement
    token_shape: tuple[int, ...]
    loss_shape: tuple[int, ...]
    columns: int
    num_classes: int
    dtype: np.dtype
    reduction: str
    extras: frozenset[str]

    @property
    def tokens(self) -> tuple[str, ...]:
        return token_dims(len(self.token_shape))

    @property
    def class_axes(self) -> Axes:
        return self.placement.axes(CLASSES)

    @property
    def batch_axes(self) -> Axes:
        return self.placement.axes(*self.tokens)

    @property
    def padded(self) -> bool:
        return self.num_classes < self.placement.global_length(CLASSES, self.columns)

    @property
    def needs_total_weight(self) -> bool:
        return self.reduction == "mean" or "total_weight" in self.extras


def term_dims(terms: Terms, settings: Settings) -> Terms:
    """The dimensions of each term."""
    tokens, classes = P(*settings.tokens), P(CLASSES)
    return Terms(*[P()] * len(terms))._replace(
        labels=P(*tokens, CLASSES) if terms.soft else tokens,
        weights=tokens,
        kept=tokens,
        class_weights=classes,
        prior=classes,
        first_class=classes,
    )


def prepare(terms: Terms, settings: Settings, axis: int = -1) -> Terms:
    """Turns checked arguments into arrays of the shapes and dtypes that `Terms` lists."""
    placement, shape = settings.placement, settings.token_shape
    dims = term_dims(terms, settings)
    labels = jnp.moveaxis(terms.labels, axis, -1) if terms.soft else terms.labels.reshape(shape)
    terms = jax.tree.map(lambda x: x.astype(settings.dtype), terms._replace(labels=None))
    weights = terms.weights
    if weights is not None:
        weights = jnp.squeeze(weights, axis) if weights.ndim > len(shape) else weights
        weights = jnp.broadcast_to(weights, shape)
    class_weights, prior = jax.tree.map(
        lambda x: local_columns(x.reshape(-1), placement, settings.columns),
        (terms.class_weights, terms.prior),
    )
    terms = terms._replace(labels=labels, weights=weights, class_weights=class_weights, prior=prior)
    terms = distribute(placement, terms, dims)
    kept = jnp.ones(shape, bool) if terms.soft else terms.labels != IGNORED
    terms = terms._replace(
        kept=kept if weights is None else kept & (terms.weights != 0),
        first_class=placement.shard_offsets(CLASSES, settings.columns),
    )
    return terms.for_tokens(jax.tree.map(lambda x: placement.pad(x, dims.kept), terms.per_token()))


def is_local(per_class: Any, placement: Placement) -> bool:
    """Whether an array with a class axis is already one shard of it."""
    return bool(varying(per_class) & set(placement.manual_axes(CLASSES)))


def local_columns(per_class: jax.Array, placement: Placement, columns: int) -> jax.Array:
    """Lines the last axis of `per_class` up with the `columns` that the caller holds."""
    if is_local(per_class, placement):
        return per_class
    if missing := placement.global_length(CLASSES, columns) - per_class.shape[-1]:
        whole = distribute(placement, per_class, P())
        per_class = jnp.pad(whole, [(0, 0)] * (per_class.ndim - 1) + [(0, missing)])
    if not placement.manual_axes(CLASSES):
        return per_class
    return lax.dynamic_slice_in_dim(per_class, placement.offset(CLASSES, columns), columns, -1)
