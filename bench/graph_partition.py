"""What a device holds and sends when a graph's nodes are split: `python -m bench.graph_partition`.

It compiles a training step of four layers for simulated CPU devices, and runs nothing but the
building of the partitions.
"""

import functools
import itertools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from bench.compile_traffic import bytes_sent, collective_counts
from jaxce import graph
from jaxce._planning.hlo import Program

LAYERS, FEATURES, EDGE_FEATURES, MIB = 4, 512, 4, 2**20


class Graph(NamedTuple):
    senders: np.ndarray
    receivers: np.ndarray
    nodes: int


@functools.cache
def sphere(refinements: int) -> tuple[np.ndarray, np.ndarray]:
    """The points of a refined icosahedron, and the edges `[2, E]` of all its levels."""
    corners = [(0, a, b * (1 + 5**0.5) / 2) for a in (-1, 1) for b in (-1, 1)]
    points = np.concatenate([np.roll(corners, shift, 1) for shift in range(3)])
    near = np.isclose(np.linalg.norm(points[:, None] - points, axis=2), 2)
    triples = itertools.combinations(range(12), 3)
    faces = np.array([(a, b, c) for a, b, c in triples if near[a, b] & near[b, c] & near[a, c]])
    points, edges = points / np.linalg.norm(points[0]), []
    for level in range(refinements + 1):
        ends = np.sort([faces, np.roll(faces, -1, 1)], axis=0)
        keys, side = np.unique(ends[0] * len(points) + ends[1], return_inverse=True)
        sides = np.stack(np.divmod(keys, len(points)))
        edges += [sides, sides[::-1]]
        if level < refinements:
            (a, b, c), (ab, bc, ca) = faces.T, len(points) + side.reshape(faces.shape).T
            faces = np.concatenate([(a, ab, ca), (b, bc, ab), (c, ca, bc), (ab, bc, ca)], 1).T
            middles = points[sides].sum(0)
            points = np.vstack([points, middles / np.linalg.norm(middles, axis=1, keepdims=True)])
    return points, np.concatenate(edges, 1)


def cut_sphere(refinements: int, devices: int, compact: bool) -> Graph:
    """Numbers the nodes by latitude, or by halving each block along its longest side."""
    points, edges = sphere(refinements)
    points = np.pad(points, [(0, -len(points) % devices), (0, 0)], mode="edge")

    def halved(ids: np.ndarray, blocks: int) -> np.ndarray:
        if blocks == 1:
            return ids
        ids = ids[np.argsort(points[ids, np.ptp(points[ids], axis=0).argmax()], kind="stable")]
        return np.concatenate([halved(half, blocks // 2) for half in np.split(ids, 2)])

    ids = np.arange(len(points))
    order = halved(ids, devices) if compact else np.argsort(points[:, 2], kind="stable")
    return Graph(*np.argsort(order)[edges], len(points))


def power_law(nodes: int, edges: int) -> Graph:
    """Degrees fall off with exponent 2.25, and ids say nothing about neighbours."""
    rng = np.random.default_rng(0)
    weights = rng.permutation(np.arange(1, nodes + 1) ** -0.8)
    return Graph(*rng.choice(nodes, (2, edges), p=weights / weights.sum()), nodes)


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


def seconds_to_build(g: Graph, devices: int) -> float:
    mesh, start = AbstractMesh((devices,), ("nodes",)), time.process_time()
    graph.Partition(g.senders, g.receivers, num_senders=g.nodes, axis_name="nodes", mesh=mesh)
    return time.process_time() - start


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 32)
    print(f"JAX {jax.__version__}. Each figure is one device's. Rows are for one layer and pass.")
    print(
        "| Graph | Devices | MiB held | Temporary | MiB sent | Rows sent | Most needed "
        "| Mean needed | Rows to gather | All-gathers |"
    )
    for name, compact in (("Sphere in strips", False), ("Sphere in compact blocks", True)):
        measure(name, cut_sphere(7, 8, compact), 8)
        measure(f"{name}, four times as large", cut_sphere(8, 32, compact), 32)
    measure("Power law", power_law(163_840, 1_310_720), 8)
    measure("Sphere in strips, with an MLP on the nodes", cut_sphere(7, 8, False), 8, node_mlp=True)
    measure("Sphere, index arrays", cut_sphere(7, 8, False), 8, partitioned=False)

    for devices, refinements in itertools.product((8, 256), (7, 8)):
        ball = cut_sphere(refinements, devices, True)
        tangle = power_law(ball.nodes, len(ball.senders))
        print(
            f"Building for {devices} devices and {len(ball.senders):,} edges: sphere "
            f"{seconds_to_build(ball, devices):.2f} s, power law "
            f"{seconds_to_build(tangle, devices):.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
