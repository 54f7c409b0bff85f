"""Brings each device the rows of other devices that its edges read."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.checks import accumulator_dtype, is_floating
from jaxce._graph.prepared.regroup import Round
from jaxce._sharding.graph_rules import NODES
from jaxce._sharding.launch import launch, on_mesh
from jaxce._sharding.merge import Dims
from jaxce._sharding.placement import Placement


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def with_halo(
    placement: Placement, rounds: tuple[Round, ...], dims: Dims, sends: jax.Array, nodes: jax.Array
) -> jax.Array:
    """`nodes`, with what each device receives in the `rounds` after its own block.

    It is linear, and JAX's own transpose sends the halo's gradient back the way it came.
    """
    axes, ranks = _in_mesh_order(placement)
    starts = list(itertools.accumulate((rows for rows, _ in rounds), initial=0))

    def on_device(sends: jax.Array, block: jax.Array) -> jax.Array:
        # The cast makes a row's gradients add up in float32. The compiler removes the round trip.
        wide = block.astype(accumulator_dtype(block.dtype)) if is_floating(block) else block
        outgoing = wide.at[sends[0]].get(mode="promise_in_bounds").astype(block.dtype)
        messages = zip(jnp.split(outgoing, starts[1:-1]), rounds, strict=True)
        halo = [
            lax.ppermute(rows, axes, [(ranks[a], ranks[b]) for a, b in pairs])
            for rows, (_, pairs) in messages
        ]
        return jnp.concatenate([wide.astype(block.dtype), *halo])

    with on_mesh(placement):
        operands = jnp.asarray(sends), jnp.asarray(nodes)
        return launch(placement, on_device, (P(NODES), dims), dims)(*operands)


def _in_mesh_order(placement: Placement) -> tuple[tuple[str, ...], list[int]]:
    """The nodes' axes in the mesh's order, and the rank along them of each block's device.

    `ppermute` may count devices in that order, whichever order it is given the axes in.
    """
    given = placement.axes(NODES)
    axes = tuple(axis for axis in placement.mesh.axis_names if axis in given)
    ranks = np.arange(placement.size(axes)).reshape([placement.mesh.shape[a] for a in axes])
    return axes, ranks.transpose([axes.index(axis) for axis in given]).ravel().tolist()
