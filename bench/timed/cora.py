"""Trains a GCN and a graph attention network on Cora: `python -m bench.timed.cora cora.npz`.

The file holds `senders`, `receivers`, `feature_rows`, `feature_cols` (the ones of the binary
features), `labels`, and the node ids `train` and `test`. Cora is by McCallum, Nigam, Rennie and
Seymore (2000), and the split by Yang, Cohen and Salakhutdinov (2016).
"""

import argparse
import functools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from jaxce import graph

EPOCHS = 200
SHARDS = 4
REQUIRED_ACCURACY = {"GCN": 0.805, "attention": 0.78}


class Sparse(NamedTuple):
    """A sparse matrix as weighted edges from columns to rows, padded for `SHARDS` devices."""

    values: jax.Array
    senders: jax.Array | graph.Partition
    receivers: jax.Array | None

    @classmethod
    def padded(cls, values: np.ndarray, senders: np.ndarray, receivers: np.ndarray) -> "Sparse":
        pad = functools.partial(np.pad, pad_width=(0, -len(values) % SHARDS), constant_values=-1)
        return cls(*(jnp.asarray(pad(np.asarray(a))) for a in (values, senders, receivers)))

    def partitioned(self, senders: np.ndarray, columns: int, rows: graph.NodeLayout) -> "Sparse":
        """The same matrix split over the mesh, with new `senders` among that many `columns`."""
        sizes = {"num_senders": columns, "num_receivers": rows.size}
        part = graph.Partition(senders, rows.renumber(self.receivers), **sizes, axis_name="devices")
        return Sparse(part.arrange(self.values), part, None)


class Cora(NamedTuple):
    features: Sparse
    adjacency: Sparse
    labels: jax.Array
    train: jax.Array
    test: jax.Array


class Network(nn.Module):
    """What both models share. The word counts are sparse, so the first layer is a graph op too."""

    words: int
    classes: int
    edge_axis_name: str | None

    def multiply(self, matrix: Sparse, x: jax.Array, rows: int) -> jax.Array:
        return graph.send_ue_recv(
            x, *matrix, message_op="mul", out_size=rows, edge_axis_name=self.edge_axis_name
        )

    def embed(self, cora: Cora, width: int, dropout: nn.Dropout) -> jax.Array:
        kernel = self.param("first", nn.initializers.glorot_uniform(), (self.words, width))
        features = cora.features._replace(values=dropout(cora.features.values))
        if isinstance(features.senders, graph.Partition):
            kernel = jnp.pad(kernel, [(0, -self.words % SHARDS), (0, 0)])
        return self.multiply(features, kernel, len(cora.labels))


class GCN(Network):
    """Kipf and Welling's model: two layers, 16 hidden units, dropout 0.5."""

    @nn.compact
    def __call__(self, cora: Cora, training: bool) -> jax.Array:
        dropout = nn.Dropout(0.5, deterministic=not training)
        x = self.embed(cora, 16, dropout)
        x = nn.relu(self.multiply(cora.adjacency, x, len(x)))
        return self.multiply(cora.adjacency, _dense(self.classes)(dropout(x)), len(x))


class Attention(Network):
    """Two layers of graph attention: eight heads of 8 features, then one over the classes."""

    @nn.compact
    def __call__(self, cora: Cora, training: bool) -> jax.Array:
        dropout = nn.Dropout(0.6, deterministic=not training)
        x = self.embed(cora, 64, dropout)
        x = nn.elu(self.attend(cora.adjacency, x.reshape(-1, 8, 8), dropout)).reshape(x.shape)
        return self.attend(cora.adjacency, _dense(self.classes)(dropout(x))[:, None], dropout)[:, 0]

    def attend(self, edges: Sparse, x: jax.Array, dropout: nn.Dropout) -> jax.Array:
        how = {"edge_axis_name": self.edge_axis_name}
        scores = graph.send_uv(_dense(1)(x), _dense(1)(x), edges.senders, edges.receivers, **how)
        scores = nn.leaky_relu(scores, 0.2)
        weights = graph.edge_softmax(scores, edges.receivers, out_size=len(x), **how)
        return self.multiply(edges._replace(values=dropout(weights)), x, len(x))


def _dense(width: int) -> nn.Dense:
    return nn.Dense(width, use_bias=False, kernel_init=nn.initializers.glorot_uniform())


def load(path: str) -> Cora:
    """Normalises the features by row, and the adjacency symmetrically after adding self loops."""
    with np.load(path) as file:
        data = {name: array.astype(np.int32) for name, array in file.items()}
    rows, loops = data["feature_rows"], np.arange(len(data["labels"]), dtype=np.int32)
    senders, receivers = (np.concatenate([data[end], loops]) for end in ("senders", "receivers"))
    degree = np.bincount(receivers)
    return Cora(
        Sparse.padded(1 / np.bincount(rows)[rows], data["feature_cols"], rows),
        Sparse.padded((degree[senders] * degree[receivers]) ** -0.5, senders, receivers),
        *(jnp.asarray(data[name]) for name in ("labels", "train", "test")),
    )


@functools.partial(jax.jit, static_argnums=0)
def train(model: Network, cora: Cora, seed: int) -> tuple[jax.Array, jax.Array]:
    """Returns each epoch's loss, and the test accuracy after the last."""
    init_key, dropout_key = jax.random.split(jax.random.key(seed))
    optimizer = optax.adam(0.01)

    def loss(params: dict, key: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, cora, True, rngs={"dropout": key})
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, cora.labels)
        return losses[cora.train].mean() + 5e-4 * optax.l2_loss(params["first"]).sum()

    def epoch(carry: tuple, key: jax.Array) -> tuple[tuple, jax.Array]:
        params, state = carry
        value, gradients = jax.value_and_grad(loss)(params, key)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(params, updates), state), value

    params = model.init(init_key, cora, False)["params"]
    keys = jax.random.split(dropout_key, EPOCHS)
    (params, _), losses = jax.lax.scan(epoch, (params, optimizer.init(params)), keys)
    right = model.apply({"params": params}, cora, False).argmax(-1) == cora.labels
    return losses, right[cora.test].mean()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.timed.cora", description=__doc__)
    parser.add_argument("path", help="the data, as an .npz file")
    path = parser.parse_args().path
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", SHARDS)
    mesh = jax.make_mesh((SHARDS,), ("devices",), axis_types=(jax.sharding.AxisType.Auto,))
    cora = load(path)
    sizes = (int(cora.features.senders.max()) + 1, int(cora.labels.max()) + 1)

    failed = False
    for name, network, seeds in (("GCN", GCN, 5), ("attention", Attention, 1)):
        whole = [jax.device_get(train(network(*sizes, None), cora, s)) for s in range(seeds)]
        with jax.set_mesh(mesh):
            split_losses, split_accuracy = jax.device_get(
                train(network(*sizes, "devices"), cora, 0)
            )
        accuracies = [accuracy for _, accuracy in whole]
        losses = whole[0][0]
        drift = np.abs(split_losses - losses).max()
        print(
            f"{name}: test accuracy {np.mean(accuracies):.1%} "
            f"({', '.join(f'{a:.1%}' for a in accuracies)}), loss {losses[0]:.2f} to "
            f"{losses[-1]:.2f}\n  first seed with edges split {SHARDS} ways: {split_accuracy:.1%}, "
            f"every epoch's loss within {drift:.1g}",
            flush=True,
        )
        failed |= not (np.mean(accuracies) >= REQUIRED_ACCURACY[name] and drift < 0.02)

    # The edges are in another order, so dropout differs and only the accuracy can be compared.
    nodes, words = len(cora.labels), sizes[0] + -sizes[0] % SHARDS
    with jax.set_mesh(mesh):
        _, senders, receivers = cora.adjacency
        layout = graph.NodeLayout.by_edges(senders, receivers, num_nodes=nodes, axis_name="devices")
        split = Cora(
            cora.features.partitioned(cora.features.senders, words, layout),
            cora.adjacency.partitioned(layout.renumber(senders), layout.size, layout),
            layout.arrange(cora.labels),
            layout.renumber(cora.train),
            layout.renumber(cora.test),
        )
        accuracies = [float(train(GCN(*sizes, None), split, seed)[1]) for seed in range(5)]
    print(
        f"GCN with nodes split {SHARDS} ways by their edges, halo {split.adjacency.senders.halo}: "
        f"test accuracy {np.mean(accuracies):.1%} ({', '.join(f'{a:.1%}' for a in accuracies)})"
    )
    failed |= np.mean(accuracies) < REQUIRED_ACCURACY["GCN"]
    sys.exit("Below the required accuracy, or the split run drifted." if failed else 0)


if __name__ == "__main__":
    main()
