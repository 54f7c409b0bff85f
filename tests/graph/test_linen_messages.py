"""Linen layers in a message function, against the same model with `jax.ops`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import P

from jaxce import graph
from tests.graph.oracle import assert_close
from tests.meshes import make_mesh, put, run

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)


class Edge(nn.Module):
    @nn.compact
    def __call__(self, edge, sender, receiver):
        return nn.Dense(2)(sender)


class Scaled(nn.Module):
    def setup(self):
        self.scale = 1 + self.param("offset", nn.initializers.normal(1), (1, 2))

    def __call__(self, x):
        return self.scale * x


class Model(nn.Module):
    """Makes layers before, in and after the message function, and takes a key in it and after."""

    how: dict | None
    dropout: float = 0

    @nn.compact
    def __call__(self, x, senders, receivers):
        x, scaled, edge = nn.Dense(2)(x), Scaled(), Edge()

        def message(*rows):
            hidden = nn.remat(nn.Dense)(2, name="named")(nn.Dense(2)(scaled(edge(*rows))))
            hidden *= self.param("inside", nn.initializers.normal(1), (1, 2))
            hidden += jax.random.normal(self.make_rng("dropout"), (1, 2))
            return nn.Dropout(self.dropout, deterministic=False)(hidden)

        if self.how is None:
            out = jax.ops.segment_sum(message(None, x[senders], None), receivers, 3)
        else:
            how = {"sender_nodes": x, "out_size": 3, **self.how}
            out = graph.message_passing(message, senders, receivers, **how)
        out *= self.param("after", nn.initializers.normal(1), (1, 2)) / max(len(senders), 1)
        return nn.Dense(2)(out) + jax.random.normal(self.make_rng("dropout"), (1, 2))


def init_and_apply(model):
    def both(key, *args):
        variables = model.init(key, *args)
        return variables, model.apply(variables, *args, rngs={"dropout": key})

    return both


def index(count):
    return np.arange(count, dtype=np.int32) % 3, np.arange(count, dtype=np.int32) % 2


@pytest.mark.parametrize(
    ("count", "how", "dropout"),
    [
        (0, {}, 0),
        (1025, {}, 0.5),
        (20_000, {}, 0),
        (6, {"chunk_size": 2}, 0),
        (6, {"implementation": "reference"}, 0.5),
    ],
    ids=str,
)
def test_parameters_and_results_are_those_of_one_plain_call(count, how, dropout):
    got, want = (
        jax.jit(init_and_apply(Model(h, dropout)))(KEY, X, *index(count)) for h in (how, None)
    )
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_close(got, jax.device_get(want), 1e-3)  # jax.ops adds 10,000 float32 rows in one sum.


@pytest.mark.parametrize("mode", ["explicit", "manual"])
def test_layers_are_made_on_a_mesh(mode):
    def op(x, *ends, **names):
        class Layer(nn.Module):
            @nn.compact
            def __call__(self):
                return graph.message_passing(Edge(), *ends, sender_nodes=x, out_size=3, **names)

        return Layer().init_with_output(KEY)

    args, specs = (X, *index(4)), (P(), P("data"), P("data"))
    out, variables = run(mode, op, args, specs, P(), {"edge_axis_name": "data"}, shape=(2, 1))
    messages = X[args[1]] @ variables["params"]["Edge_0"]["Dense_0"]["kernel"]
    assert_close(out, np.stack([messages[::2].sum(0), messages[1::2].sum(0), [0, 0]]))


def test_layers_are_made_without_jit_or_an_ambient_mesh():
    args = put(make_mesh((2, 1)), (X, *index(4)), (P(), P("data"), P("data")))
    op = nn.init(
        lambda m, x, *ends: graph.message_passing(m, *ends, sender_nodes=x, out_size=2), Edge()
    )
    assert_close(op(KEY, *args), jax.device_get(Edge().init(KEY, None, X, None)))


def test_attention_makes_layers_without_jit_and_sees_only_real_rows():
    seen = []

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, edges):
            def message(edge, sender, receiver):
                jax.debug.callback(lambda rows: seen.extend(rows.ravel().tolist()), edge)
                return nn.Dense(1)(edge), edge

            return graph.edge_attention(message, [0] * 3, [-1, 0, 0], edges=edges, out_size=1)

    edges = np.float32([[7], [1], [2]])
    out, variables = Layer().init_with_output(KEY, edges)
    weights = jax.nn.softmax(edges[1:] @ variables["params"]["Dense_0"]["kernel"], axis=0)
    assert_close(out, np.asarray(jnp.sum(weights * edges[1:], 0, keepdims=True)))
    jax.effects_barrier()
    assert set(seen) == {1, 2}


def test_a_bound_module_is_a_message_function_outside_any_method():
    def op(edge):
        return graph.message_passing(edge, *index(2), sender_nodes=X, out_size=2)

    out, variables = jax.jit(nn.init_with_output(op, Edge()))(KEY)
    assert_close(out, X[:2] @ np.asarray(variables["params"]["Dense_0"]["kernel"]))


def test_a_layer_may_be_made_in_a_branch():
    class Gated(nn.Module):
        @nn.compact
        def __call__(self, edge, sender, receiver):
            return nn.cond(True, lambda m: m(sender), lambda m: -m(sender), nn.Dense(2))

    def op(gated):
        return graph.message_passing(gated, *index(2), sender_nodes=X, out_size=2)

    out, variables = nn.init_with_output(op, Gated())(KEY)
    assert_close(out, X[:2] @ np.asarray(variables["params"]["Dense_0"]["kernel"]))
