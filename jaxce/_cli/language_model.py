"""A small word-level language model, trained with its classes split over devices.

Copy this file to start your own. Everything in it runs under `jax.set_mesh(mesh)`, for a mesh with
the Auto axes "data" and "model", in one process or in many.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxce
from jaxce.nnx import SoftmaxHead

CONTEXT = 4  # The words from which the next one is predicted.
EMBEDDING = 32
HIDDEN = 96
BATCH = 1536  # The predictions in one step, over all devices.
LEARNING_RATE = 1e-2

Loss: TypeAlias = Callable[[SoftmaxHead, jax.Array, jax.Array], jax.Array]


class LanguageModel(nnx.Module):
    """Embeds the last few words, mixes them in one layer, and scores every word as the next."""

    def __init__(self, num_classes: int, *, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(num_classes, EMBEDDING, rngs=rngs)
        self.mix = nnx.Linear(CONTEXT * EMBEDDING, HIDDEN, rngs=rngs)
        self.norm = nnx.LayerNorm(HIDDEN, rngs=rngs)
        self.head = SoftmaxHead(
            HIDDEN,
            num_classes,
            use_bias=True,
            pad_to_multiple_of=jax.sharding.get_abstract_mesh().shape["model"],
            class_axis_name="model",
            batch_axis_name="data",
            rngs=rngs,
        )

    def __call__(self, context: jax.Array) -> jax.Array:
        """Maps word ids `[..., CONTEXT]` to the hidden states `[..., HIDDEN]` for the head."""
        embedded = self.embed(context).reshape(*context.shape[:-1], -1)
        return self.norm(nnx.gelu(self.mix(embedded)))


def fused_loss(head: SoftmaxHead, hidden: jax.Array, labels: jax.Array) -> jax.Array:
    """The one to use: it never holds the logits."""
    # A real model leaves chunk_size out. This batch is so small that it could be one chunk.
    return head(hidden, labels, reduction="mean", chunk_size=128)


def logits_loss(head: SoftmaxHead, hidden: jax.Array, labels: jax.Array) -> jax.Array:
    """The same loss, for a model that has its logits already."""
    return jaxce.softmax_cross_entropy(
        head.logits(hidden),
        labels,
        reduction="mean",
        class_axis_name="model",
        batch_axis_name="data",
    )


def optax_loss(head: SoftmaxHead, hidden: jax.Array, labels: jax.Array) -> jax.Array:
    """The same loss, with the splitting left to the compiler."""
    return optax.softmax_cross_entropy_with_integer_labels(head.logits(hidden), labels).mean()


LOSSES: dict[str, Loss] = {"fused": fused_loss, "logits": logits_loss, "optax": optax_loss}


@nnx.jit(static_argnames="num_classes")
def create(num_classes: int, key: jax.Array) -> tuple[LanguageModel, nnx.Optimizer]:
    """Makes a model and its optimizer."""
    model = LanguageModel(num_classes, rngs=nnx.Rngs(key))
    return model, nnx.Optimizer(model, optax.adam(LEARNING_RATE), wrt=nnx.Param)


def batches(ids: np.ndarray, seed: int) -> Iterator[jax.Array]:
    """Yields random windows `[BATCH, CONTEXT + 1]` of the text, split over "data"."""
    windows = np.lib.stride_tricks.sliding_window_view(ids, CONTEXT + 1)
    sharding = jax.NamedSharding(jax.sharding.get_mesh(), jax.P("data"))
    rng = np.random.default_rng(seed)
    while True:
        # Every process draws the whole batch and keeps its part, so that the run is the same on
        # any mesh. A real job loads only its own rows.
        batch = windows[rng.integers(len(windows), size=BATCH)]
        yield jax.make_array_from_process_local_data(sharding, batch, batch.shape)


@nnx.jit(static_argnames="loss")
def train_step(
    model: LanguageModel, optimizer: nnx.Optimizer, batch: jax.Array, loss: Loss
) -> jax.Array:
    """Updates the model, and returns the loss from before the update."""

    def objective(model: LanguageModel) -> jax.Array:
        return loss(model.head, model(batch[:, :-1]), batch[:, -1])

    value, gradients = nnx.value_and_grad(objective)(model)
    optimizer.update(model, gradients)
    return value


def train(
    model: LanguageModel,
    optimizer: nnx.Optimizer,
    ids: np.ndarray,
    *,
    steps: int,
    seed: int,
    loss: Loss = fused_loss,
) -> Iterator[float]:
    """Trains on the text `ids`, and yields each step's loss."""
    for _, batch in zip(range(steps), batches(ids, seed), strict=False):
        yield float(train_step(model, optimizer, batch, loss))


def sample(model: LanguageModel, prompt: np.ndarray, *, length: int, seed: int) -> list[int]:
    """Continues `prompt`, which is `CONTEXT` word ids, by `length` more."""

    @jax.jit(out_shardings=jax.P())  # Replicated, so that every process can read it.
    def generate(model: LanguageModel, keys: jax.Array) -> jax.Array:
        def step(context: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            word = jax.random.categorical(key, model.head.logits(model(context), temperature=0.8))
            return jnp.append(context[1:], word), word

        return jax.lax.scan(step, jnp.asarray(prompt), keys)[1]

    return generate(model, jax.random.split(jax.random.key(seed), length)).tolist()


def compile_loss(head: SoftmaxHead, loss: Loss) -> jax.stages.Compiled:
    """Compiles the loss and its gradients without the rest of the model, to see what they cost."""
    hidden = jax.ShapeDtypeStruct((BATCH, HIDDEN), jnp.float32, sharding=jax.P("data"))
    labels = jax.ShapeDtypeStruct((BATCH,), jnp.int32, sharding=jax.P("data"))
    return jax.jit(jax.value_and_grad(loss, argnums=(0, 1))).lower(head, hidden, labels).compile()
