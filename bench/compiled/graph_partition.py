"""What a device holds and sends when a graph's nodes are split.

The command is `python -m bench.compiled.graph_partition`.

It compiles a training step of four layers for simulated CPU devices, and runs nothing but the
building of the layouts and partitions. It needs SciPy and pymetis.
"""

import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from bench.compiled.traffic import bytes_sent, collective_counts
from bench.globe import Globe, globe, icosphere, power_law, wedges
from jaxce import graph
from jaxce._spmd.hlo import Program

LAYERS, FEATURES, EDGE_FEATURES, MIB = 4, 512, 4, 2**20


class Graph(NamedTuple):
    senders: np.ndarray
    receivers: np.ndarray
    nodes: int


def along(devices: int) -> dict[str, Any]:
    """The arguments that split nodes over that many devices, which need not exist."""
    return {"axis_name": "nodes", "mesh": AbstractMesh((devices,), ("nodes",))}


def renumbered(edges: np.ndarray, layout: graph.NodeLayout) -> Graph:
    return Graph(*layout.renumber(edges), layout.size)


def sphere(refinements: int, devices: int) -> Graph:
    points, edges = icosphere(refinements)
    return renumbered(edges, *graph.NodeLayout.by_position(points, **along(devices)))


def needs(g: Graph, devices: int) -> np.ndarray:
    """How many rows of other devices each device's edges read."""
    owners = g.receivers // (g.nodes // devices)
    remote = g.senders // (g.nodes // devices) != owners
    return np.array([len(np.unique(g.senders[remote & (owners == d)])) for d in range(devices)])


def mlp(weights: list[jax.Array], *inputs: jax.Array) -> jax.Array:
    return jax.nn.silu(jnp.concatenate(inputs, 1) @ weights[0]) @ weights[1]


def message(layer: dict, edge: jax.Array, sender: jax.Array, receiver: jax.Array) -> jax.Array:
    return mlp(layer["edge"], edge @ layer["embedding"], sender, receiver)


def loss(layers: list[dict], x: jax.Array, edges: jax.Array, ends: tuple) -> jax.Array:
    for layer in layers:
        rows = {"edges": edges, "sender_nodes": x, "receiver_nodes": x}
        total = graph.message_passing(functools.partial(message, layer), *ends, **rows)
        total = jax.sharding.reshard(total, jax.P("nodes"))
        x += mlp(layer["node"], x, total) if "node" in layer else total
    return jnp.mean(x**2)


def measure(
    name: str, g: Graph, devices: int, partitioned: bool = True, node_mlp: bool = False
) -> None:
    """Prints a row of the table."""
    mesh = Mesh(jax.devices()[:devices], ("nodes",), (AxisType.Explicit,))

    def array(*shape: int, split: str | None = None, dtype: str = "float32") -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(split)))

    widths = {"edge": 3 * FEATURES} | ({"node": 2 * FEATURES} if node_mlp else {})
    layer = {key: [array(n, FEATURES), array(FEATURES, FEATURES)] for key, n in widths.items()}
    layer["embedding"] = array(EDGE_FEATURES, FEATURES)
    with jax.set_mesh(mesh):
        if partitioned:
            part = graph.Partition(g.senders, g.receivers, num_senders=g.nodes, axis_name="nodes")
            count, ends = len(part.receivers), (part,)
        else:
            count = len(g.senders) + -len(g.senders) % devices
            ends = (array(count, split="nodes", dtype="int32"),) * 2
        rows = array(g.nodes, FEATURES, split="nodes"), array(count, EDGE_FEATURES, split="nodes")
        step = jax.jit(jax.value_and_grad(loss, (0, 1)))
        compiled = step.lower([layer] * LAYERS, *rows, ends).compile()

    memory, program = compiled.memory_analysis(), Program(compiled.as_text())
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    counts, need = collective_counts(program), needs(g, devices)
    permuted = sum(size * n for (kind, size), n in counts.items() if kind == "collective-permute")
    gathers = sum(n for (kind, _), n in counts.items() if kind == "all-gather")
    cells = [
        name,
        devices,
        f"{held / MIB:,.0f}",
        f"{memory.temp_size_in_bytes / MIB:,.0f}",
        f"{bytes_sent(program, devices) / MIB:,.0f}",
        f"{permuted // (2 * LAYERS * FEATURES * 4):,}",
        f"{need.max():,}",
        f"{need.mean():,.0f}",
        f"{g.nodes - g.nodes // devices:,}",
        gathers,
    ]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_halos(world: Globe, devices: int) -> None:
    """Prints the halos of a weather model's three graphs, for each way to lay out its nodes."""
    how, layout = along(devices), graph.NodeLayout
    sets = world.grid, world.sphere
    ways = {
        "As given": [layout(np.arange(len(x)) * devices // len(x), **how) for x in sets],
        "Wedges of longitude": [layout(wedges(x, devices), **how) for x in sets],
        "by_position": layout.by_position(*sets, **how),
    }

    def halo(sending: graph.NodeLayout, receiving: graph.NodeLayout, edges: np.ndarray) -> str:
        ids = sending.renumber(edges[0]), receiving.renumber(edges[1])
        sizes = {"num_senders": sending.size, "num_receivers": receiving.size}
        return f"{graph.Partition(*ids, **sizes, **how).halo:,}"

    for name, (grid, ball) in ways.items():
        cells = map(halo, (grid, ball, ball), (ball, ball, grid), world[2:])
        print(f"| {name} | {devices} |", " | ".join(cells), "|")
    ball = layout.by_edges(*world.on_sphere, num_nodes=len(world.sphere), **how)
    print(f"| by_edges | {devices} | | {halo(ball, ball, world.on_sphere)} | |", flush=True)


def print_seconds(refinements: int, devices: int) -> None:
    """Prints how long it takes to lay out a sphere in a scrambled order, and to partition it."""
    how, (points, edges) = along(devices), icosphere(refinements)
    order = np.random.default_rng(0).permutation(len(points))
    points, edges, times = points[order], order.argsort()[edges], [time.perf_counter()]
    graph.NodeLayout.by_position(points, **how)
    times.append(time.perf_counter())
    g = renumbered(edges, graph.NodeLayout.by_edges(*edges, num_nodes=len(points), **how))
    times.append(time.perf_counter())
    graph.Partition(g.senders, g.receivers, num_senders=g.nodes, **how)
    cells = (f"{x:.1f}" for x in np.diff([*times, time.perf_counter()]))
    print(
        f"| {len(points):,} | {edges.shape[1]:,} | {devices} |", " | ".join(cells), "|", flush=True
    )


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 32)
    print(f"JAX {jax.__version__}. Each figure is one device's. Rows are for one layer and pass.")
    print(
        "| Graph | Devices | MiB held | Temporary | MiB sent | Rows sent | Most needed "
        "| Mean needed | Rows to gather | All-gathers |"
    )
    measure("Sphere, index arrays", sphere(7, 8), 8, partitioned=False)
    measure("Sphere", sphere(7, 8), 8)
    measure("Sphere, with an MLP on the nodes", sphere(7, 8), 8, node_mlp=True)
    measure("Sphere, four times as large", sphere(8, 32), 32)
    edges = power_law(163_840, 1_310_720)
    measure("Power law, as given", Graph(*edges, 163_840), 8)
    layout = graph.NodeLayout.by_edges(*edges, num_nodes=163_840, **along(8))
    measure("Power law, by_edges", renumbered(edges, layout), 8)

    print("| Halo | Devices | Grid to sphere | On the sphere | Sphere to grid |")
    world = globe(latitudes=721, refinements=6)
    for devices in (8, 32):
        print_halos(world, devices)
    print("| Nodes | Edges | Devices | by_position, s | by_edges, s | Partition, s |")
    for refinements, devices in ((8, 8), (8, 256), (9, 8)):
        print_seconds(refinements, devices)


if __name__ == "__main__":
    main()
