"""Sharded losses, distillation and top-k over many classes, and graph message passing, for JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxce import graph, spmd
from jaxce._logits.lazy import LazyLogits
from jaxce._logits.run import Extras
from jaxce._ops.cross_entropy import linear_cross_entropy, softmax_cross_entropy
from jaxce._ops.distillation import distillation_loss
from jaxce._ops.log_probs import log_probs
from jaxce._ops.map_tokens import map_tokens
from jaxce._ops.probability import probability_cross_entropy
from jaxce._ops.sample import sample
from jaxce._ops.signatures import describe_shared_options as _describe_shared_options
from jaxce._ops.smoothing import label_smooth
from jaxce._ops.top_k import top_k

__version__ = "0.1.0"

__all__ = [
    "Extras",
    "LazyLogits",
    "distillation_loss",
    "graph",
    "label_smooth",
    "linear_cross_entropy",
    "log_probs",
    "map_tokens",
    "probability_cross_entropy",
    "sample",
    "softmax_cross_entropy",
    "spmd",
    "top_k",
]

for _name in set(__all__) - {"graph", "spmd"}:
    globals()[_name].__module__ = __name__
    if _name.islower():
        _describe_shared_options(globals()[_name], softmax_cross_entropy)

if TYPE_CHECKING:
    from jaxce import linen as linen
    from jaxce import nnx as nnx
else:

    def __getattr__(name: str) -> ModuleType:
        """Imports the Flax modules on first use, since Flax is slow to import."""
        if name in ("linen", "nnx"):
            return importlib.import_module(f"jaxce.{name}")
        raise AttributeError(f"module 'jaxce' has no attribute {name!r}")
