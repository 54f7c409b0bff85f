"""A small word-level language model in Flax Linen, trained with its classes split over devices.

Copy this file to start your own. Everything in it runs under `jax.set_mesh(mesh)`, for a mesh with
the Auto axes "data" and "model", in one process or in many.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import jaxce
from jaxce.linen import SoftmaxHead

CONTEXT = 4  # The words from which the next one is predicted.
EMBEDDING = 32
HIDDEN = 96
BATCH = 1536  # The predictions in one step, over all devices.
OPTIMIZER = optax.adam(learning_rate=1e-2)

Variables: TypeAlias = Mapping[str, Any]  # Flax's nested dictionary of parameters.
Loss: TypeAlias = Callable[[SoftmaxHead, jax.Array, jax.Array], jax.Array]


class LanguageModel(nn.Module):
    """Embeds the last few words, mixes them in one layer, and scores every word as the next."""

    num_classes: int

    def setup(self) -> None:
        self.embed = nn.Embed(self.num_classes, EMBEDDING)
        self.mix = nn.Dense(HIDDEN)
        self.norm = nn.LayerNorm()
        self.head = SoftmaxHead(
            self.num_classes,
            use_bias=True,
            pad_to_multiple_of=jax.sharding.get_abstract_mesh().shape["model"],
            class_axis_name="model",
            batch_axis_name="data",
        )

    def __call__(self, context: jax.Array) -> jax.Array:
        """Maps word ids `[..., CONTEXT]` to the hidden states `[..., HIDDEN]` for the head."""
        embedded = self.embed(context).reshape(*context.shape[:-1], -1)
        return self.norm(nn.gelu(self.mix(embedded)))


class State(NamedTuple):
    """What training changes."""

    variables: Variables
    optimizer: optax.OptState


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


def create(model: LanguageModel, key: jax.Array) -> State:
    """Draws the parameters. The head's are created split, and so is the optimizer's state."""
    context = jnp.zeros((BATCH, CONTEXT), jnp.int32)
    init = functools.partial(model.init, method=lambda m, context: m.head.logits(m(context)))
    variables = jax.jit(init)(key, context)
    return State(variables, OPTIMIZER.init(variables))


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


@jax.jit(static_argnames=("model", "loss"))
def train_step(
    model: LanguageModel, state: State, batch: jax.Array, loss: Loss
) -> tuple[State, jax.Array]:
    """Returns the updated state, and the loss from before the update."""

    def objective(variables: Variables) -> jax.Array:
        bound = model.bind(variables)
        return loss(bound.head, bound(batch[:, :-1]), batch[:, -1])

    value, gradients = jax.value_and_grad(objective)(state.variables)
    updates, optimizer = OPTIMIZER.update(gradients, state.optimizer)
    return State(optax.apply_updates(state.variables, updates), optimizer), value


def train(
    model: LanguageModel,
    state: State,
    ids: np.ndarray,
    *,
    steps: int,
    seed: int,
    loss: Loss = fused_loss,
) -> Iterator[tuple[State, float]]:
    """Trains on the text `ids`, and yields the state after each step, with that step's loss."""
    for _, batch in zip(range(steps), batches(ids, seed), strict=False):
        state, value = train_step(model, state, batch, loss)
        yield state, float(value)


def sample(
    model: LanguageModel, variables: Variables, prompt: np.ndarray, *, length: int, seed: int
) -> list[int]:
    """Continues `prompt`, which is `CONTEXT` word ids, by `length` more."""

    @jax.jit(out_shardings=jax.P())  # Replicated, so that every process can read it.
    def generate(variables: Variables, keys: jax.Array) -> jax.Array:
        def step(context: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            bound = model.bind(variables)
            logits = bound.head.lazy_logits(bound(context))
            _, word = jaxce.sample(key, logits, temperature=0.8, top_p=0.95, batch_axis_name=())
            return jnp.append(context[1:], word), word

        return jax.lax.scan(step, jnp.asarray(prompt), keys)[1]

    return generate(variables, jax.random.split(jax.random.key(seed), length)).tolist()


def compile_loss(model: LanguageModel, variables: Variables, loss: Loss) -> jax.stages.Compiled:
    """Compiles the loss and its gradients without the rest of the model, to see what they cost."""
    head, head_variables = model.bind(variables).head.unbind()
    hidden = jax.ShapeDtypeStruct((BATCH, HIDDEN), jnp.float32, sharding=jax.P("data"))
    labels = jax.ShapeDtypeStruct((BATCH,), jnp.int32, sharding=jax.P("data"))

    def objective(variables: Variables, hidden: jax.Array, labels: jax.Array) -> jax.Array:
        return loss(head.bind(variables), hidden, labels)

    step = jax.jit(jax.value_and_grad(objective, argnums=(0, 1)))
    return step.lower(head_variables, hidden, labels).compile()
