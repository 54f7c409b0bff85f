"""What an op returns beside its value."""

import dataclasses

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Extras:
    """What an op computes along the way. A field that was not asked for is None.

    All are of the logits after `soft_cap` and `temperature`, and in distillation of the student's.
    The per-token ones have the shape of the unreduced loss, and are 0 for an ignored token.

    Attributes:
      softmax: The probabilities, in the logits' shape, for ignored tokens too.
      logsumexp: The log of the softmax's denominator.
      entropy: The entropy of the softmax, in nats.
      prediction: The int32 class of the largest logit, the lowest on a tie. For an ignored token
        or a row without a softmax (NaN, or only `-inf`) it is the smallest int32, which equals no
        label.
      total_weight: The scalar that `reduction="mean"` divides by.
      divergence: Distillation's divergence for each token, without any weight.
      cross_entropy: Distillation's hard loss for each token, at temperature 1, without any weight.
    """

    softmax: jax.Array | None = None
    logsumexp: jax.Array | None = None
    entropy: jax.Array | None = None
    prediction: jax.Array | None = None
    total_weight: jax.Array | None = None
    divergence: jax.Array | None = None
    cross_entropy: jax.Array | None = None


ROW_EXTRAS = ("logsumexp", "entropy", "prediction")
"""The extras that every op on logits offers."""
