"""The losses' definition in NumPy float64, and its derivatives by finite differences."""

import numpy as np


def softmax_loss(
    logits,
    labels,
    *,
    ignore_index=-100,
    weights=1.0,
    class_weights=None,
    label_smoothing=0.0,
    prior=None,
    z_loss=0.0,
    soft_cap=None,
    temperature=1.0,
    num_classes=None,
    reduction="none",
):
    """The loss and every extra, for finite logits with the classes last."""
    columns = logits.shape[-1]
    real = num_classes or columns
    x = np.asarray(logits, np.float64)[..., :real]
    x = (x if soft_cap is None else soft_cap * np.tanh(x / soft_cap)) / temperature
    logsumexp = np.logaddexp.reduce(x, axis=-1)
    log_p = x - logsumexp[..., None]
    class_weights = np.ones(real) if class_weights is None else class_weights[:real]
    prior = np.full(real, 1 / real) if prior is None else prior[:real]
    weights = np.broadcast_to(weights, logsumexp.shape).astype(np.float64)
    if labels.shape == logits.shape:
        target, kept, label_weight = labels[..., :real], weights != 0, 1
    else:
        target = labels[..., None] == np.arange(real)
        kept = (weights != 0) & (labels.astype(np.int64) != ignore_index)
        label_weight = target @ class_weights
    t = (1 - label_smoothing) * target + label_smoothing * prior
    loss = kept * weights * (-(class_weights * t * log_p).sum(-1) + z_loss * logsumexp**2)
    total_weight = (kept * weights * label_weight).sum()
    mean = loss.sum() / total_weight if total_weight else 0.0
    return {
        "loss": {"none": loss, "sum": loss.sum(), "mean": mean}[reduction],
        "softmax": np.pad(np.exp(log_p), [(0, 0)] * kept.ndim + [(0, columns - real)]),
        "logsumexp": kept * logsumexp,
        "entropy": kept * -(np.exp(log_p) * log_p).sum(-1),
        "prediction": np.where(kept, x.argmax(-1), np.iinfo(np.int32).min),
        "total_weight": total_weight,
    }


def linear_loss(hidden, kernel, labels, *, bias=0.0, **options):
    return softmax_loss(hidden @ kernel + bias, labels, **options)


def gradient(function, arrays, name, step=1e-5):
    """Central differences of the scalar `function(arrays)` in each entry of `arrays[name]`."""
    point = np.asarray(arrays[name], np.float64)
    result = np.zeros(point.shape)
    for index in np.ndindex(point.shape):
        offset = np.zeros(point.shape)
        offset[index] = step
        up, down = (function(arrays | {name: point + sign * offset}) for sign in (1, -1))
        result[index] = (up - down) / (2 * step)
    return result
