"""Graph networks with a learned function on each edge, in plain JAX and on jaxce.

`python -m bench.timed.graph_models` compiles each at a size that takes plain code up to 20 GiB,
and prints its temporaries. `python -m bench --suite graph` times them at a size that runs.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.experimental import topologies

from bench.compiled.targets import H100
from jaxce import graph

LAYERS, FEATURES, HEADS, RADIAL = 3, 128, 8, 32
WAYS = ("plain", "plain with checkpoint", "jaxce")


class Graph(NamedTuple):
    nodes: jax.Array
    edges: jax.Array
    positions: jax.Array
    senders: jax.Array
    receivers: jax.Array


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(FEATURES)(nn.silu(nn.Dense(FEATURES)(x)))


class Layer(nn.Module):
    """One round of messages. `way` is "jaxce", or anything else for `jax.ops`."""

    way: str

    def reduce(self, message: Callable[..., Any], g: Graph, *rows: Any, kind: str = "sum") -> Any:
        """Sums `message` at the receivers. `kind` may also be "with edges" or "attention"."""
        edges, sending, receiving = rows
        if self.way == "jaxce":
            op = functools.partial(graph.message_passing, with_edges=kind == "with edges")
            op = graph.edge_attention if kind == "attention" else op
            nodes = {"sender_nodes": sending, "receiver_nodes": receiving}
            return op(message, g.senders, g.receivers, edges=edges, **nodes)

        def total(x: jax.Array) -> jax.Array:
            return jax.ops.segment_sum(x, g.receivers, len(g.nodes))

        out = message(edges, jax.tree.map(lambda x: x[g.senders], sending), receiving[g.receivers])
        if kind == "attention":
            scores, values = out
            peak = jax.ops.segment_max(jax.lax.stop_gradient(scores), g.receivers, len(g.nodes))
            weights = jnp.exp(scores - peak[g.receivers])
            return total(weights / total(weights)[g.receivers] * values)
        return (total(out[0]), out[1]) if kind == "with edges" else total(out)


class Interaction(Layer):
    """An MLP on edge, sender and receiver, and one on each node and the mean of 20 messages."""

    updates_edges: bool = False

    @nn.compact
    def __call__(self, g: Graph) -> Graph:
        network = MLP()

        def message(edge: jax.Array, sender: jax.Array, receiver: jax.Array) -> Any:
            update = network(jnp.concatenate([edge, sender, receiver], axis=1))
            return (update, edge + update) if self.updates_edges else update

        kind = "with edges" if self.updates_edges else "sum"
        out = self.reduce(message, g, g.edges, g.nodes, g.nodes, kind=kind)
        received, edges = out if self.updates_edges else (out, g.edges)
        update = MLP()(jnp.concatenate([g.nodes, received / 20], axis=1))
        return g._replace(nodes=g.nodes + update, edges=edges)


class SchNet(Layer):
    """A filter, computed from each edge's length, multiplies the sender's features."""

    @nn.compact
    def __call__(self, g: Graph) -> Graph:
        network = MLP()

        def message(_: None, sender: tuple[jax.Array, jax.Array], position: jax.Array) -> jax.Array:
            length = jnp.sqrt(jnp.sum((position - sender[1]) ** 2, 1, keepdims=True) + 1e-6)
            return sender[0] * network(jnp.exp(-((length - jnp.linspace(0, 5, RADIAL)[None]) ** 2)))

        sending = nn.Dense(FEATURES)(g.nodes), g.positions
        received = self.reduce(message, g, None, sending, g.positions)
        return g._replace(nodes=g.nodes + MLP()(received / 20))


class GATv2(Layer):
    """Attention whose score is a nonlinear function of both ends."""

    @nn.compact
    def __call__(self, g: Graph) -> Graph:
        shape = (HEADS, FEATURES // HEADS)
        direction = self.param("direction", nn.initializers.normal(0.25), (1, *shape))

        def message(_: None, sender: jax.Array, receiver: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jnp.sum(direction * nn.leaky_relu(sender + receiver), 2, keepdims=True), sender

        ends = [nn.DenseGeneral(shape)(g.nodes) for _ in range(2)]
        received = self.reduce(message, g, None, *ends, kind="attention")
        return g._replace(nodes=g.nodes + nn.elu(received.reshape(g.nodes.shape)))


MODELS: dict[str, tuple[type[Layer], dict[str, bool]]] = {
    "MLP": (Interaction, {}),
    "MLP with updated edges": (Interaction, {"updates_edges": True}),
    "SchNet on forces": (SchNet, {}),
    "GATv2": (GATv2, {}),
}


class Network(nn.Module):
    """A stack of layers, and a scalar read from its nodes."""

    model: str
    way: str

    @nn.compact
    def __call__(self, g: Graph) -> jax.Array:
        layer, options = MODELS[self.model]
        layer = nn.remat(layer) if self.way == "plain with checkpoint" else layer
        for i in range(LAYERS):
            g = layer(self.way, **options, name=f"layer_{i}")(g)
        return jnp.sum(g.nodes**2) / FEATURES


def training_step(model: str, way: str) -> Callable[[Any, Graph], Any]:
    """Maps parameters and a graph to the loss and its gradient, as one vector."""
    network = Network(model, way)

    def loss(parameters: Any, g: Graph) -> jax.Array:
        if MODELS[model][0] is not SchNet:
            return network.apply(parameters, g) / len(g.nodes)
        forces = jax.grad(lambda x: network.apply(parameters, g._replace(positions=x)))(g.positions)
        return jnp.mean(forces**2)

    def step(parameters: Any, g: Graph) -> tuple[jax.Array, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(parameters, g)
        return value, jnp.concatenate([x.ravel() for x in jax.tree.leaves(gradients)])

    return step


def initial_parameters(model: str) -> Any:
    return jax.jit(Network(model, "plain").init)(jax.random.key(0), random_graph(2, 2))


def graph_types(nodes: int, edges: int) -> Graph:
    floats = [(nodes, FEATURES), (edges, FEATURES), (nodes, 3)]
    index = jax.ShapeDtypeStruct((edges,), "int32")
    return Graph(*(jax.ShapeDtypeStruct(shape, "float32") for shape in floats), index, index)


def random_graph(nodes: int, edges: int) -> Graph:
    rng = np.random.default_rng(0)
    floats = [rng.standard_normal(x.shape, np.float32) for x in graph_types(nodes, edges)[:3]]
    return Graph(
        *map(jnp.asarray, [*floats, *rng.integers(nodes, size=(2, edges), dtype=np.int32)])
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.timed.graph_models", description=__doc__)
    parser.add_argument("--nodes", type=int, default=50_000)
    parser.add_argument("--edges", type=int, default=2**20)
    parser.add_argument("--way", action="append", choices=WAYS, help="default: all")
    parser.add_argument("--h100", action="store_true", help="compile for an H100 instead")
    args = parser.parse_args()
    device, options = jax.devices()[0], None
    if args.h100:  # As in docs/compiled.md. Autotuning would run kernels.
        gpu = {
            "target_config": H100.read_text("utf-8"),
            "topology": "1x1x1",
        }
        device = topologies.get_topology_desc("h100", "cuda", **gpu).devices[0]
        options = {"xla_gpu_autotune_level": 0}
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())
    print(f"Temporaries in MiB, compiled by JAX {jax.__version__} for {device.platform}")
    for model in MODELS:
        parameters = jax.eval_shape(functools.partial(initial_parameters, model))
        for way in args.way or WAYS:
            step = jax.jit(training_step(model, way), in_shardings=sharding)
            compiled = step.lower(parameters, graph_types(args.nodes, args.edges)).compile(options)
            size = compiled.memory_analysis().temp_size_in_bytes
            print(f"{model:24}{way:24}{size / 2**20:8,.0f}", flush=True)


if __name__ == "__main__":
    main()
