"""An encoder, a processor and a decoder between a grid and a sphere: ours, and in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from bench.globe import globe
from jaxce import graph

GLOBE = globe(latitudes=7, refinements=1)
GRID = GLOBE.grid[:-1]  # 83 points and 42 nodes, neither of which four devices divide.
ENDS = (
    GLOBE.to_sphere[:, GLOBE.to_sphere[0] < len(GRID)],
    GLOBE.on_sphere,
    GLOBE.to_grid[:, GLOBE.to_grid[1] < len(GRID)],
)
_rng = np.random.default_rng(0)
WEIGHTS = _rng.standard_normal((3, 2, 2), "float32") / 2
FIELDS = _rng.standard_normal((len(GRID), 2), "float32")
EDGES = [_rng.standard_normal((ends.shape[1], 2), "float32") for ends in ENDS]


def message(weights, edge, sender):
    return jnp.tanh((edge * sender) @ weights)


def with_gradients(model):
    def objective(weights, fields):
        forecast = model(weights, fields)
        return jnp.sin(forecast).sum(), forecast

    gradients, forecast = jax.grad(objective, (0, 1), has_aux=True)(WEIGHTS, FIELDS)
    return forecast, *gradients


def plain():
    def model(weights, x):
        sizes = len(GLOBE.sphere), len(GLOBE.sphere), len(GRID)
        for w, (senders, receivers), edges, size in zip(weights, ENDS, EDGES, sizes, strict=True):
            x = jax.ops.segment_sum(message(w, edges, x[senders]), receivers, size)
        return x

    return jax.jit(lambda: with_gradients(model))()


def ours(axis_name):
    grid, sphere = graph.NodeLayout.by_position(GRID, GLOBE.sphere, axis_name=axis_name)
    parts = [
        graph.Partition(
            sending.renumber(senders),
            receiving.renumber(receivers),
            num_senders=sending.size,
            num_receivers=receiving.size,
            axis_name=axis_name,
        )
        for (senders, receivers), sending, receiving in zip(
            ENDS, (grid, sphere, sphere), (sphere, sphere, grid), strict=True
        )
    ]

    @jax.jit
    def step(grid, parts, edge_rows):
        def model(weights, fields):
            x = grid.arrange(fields)
            for w, part, edges in zip(weights, parts, edge_rows, strict=True):
                layer = lambda edge, sender, _, w=w: message(w, edge, sender)  # noqa: E731
                x = graph.message_passing(layer, part, edges=edges, sender_nodes=x)
            return grid.restore(x)

        return with_gradients(model)

    return step(grid, parts, [part.arrange(x) for part, x in zip(parts, EDGES, strict=True)])
