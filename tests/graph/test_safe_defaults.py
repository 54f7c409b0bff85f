"""Graph calls that could give a plausible wrong number are right, or else refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from jaxce import graph
from tests.graph.oracle import assert_close
from tests.meshes import MODES, make_mesh, run

USERS, SENDERS, ITEMS = np.float32([1, 2]), np.int32([0, 1]), np.int32([0, 3])
X = np.random.default_rng(0).uniform(1, 2, size=(8, 8)).astype(np.float32)


def test_a_concrete_receiver_beyond_an_assumed_number_of_nodes_raises():
    with pytest.raises(ValueError, match=r"receivers holds 3.*Pass out_size"):
        graph.send_ue_recv(USERS, USERS, SENDERS, ITEMS)
    with pytest.raises(ValueError, match="receivers holds 4294967296"):
        jax.jit(lambda senders: graph.send_u_recv(USERS, senders, [0, 2**32]))(SENDERS)
    split = functools.partial(graph.Partition, axis_name="data", mesh=make_mesh())
    for prepared in (graph.Adjacency, split):
        with pytest.raises(ValueError, match="Pass num_receivers"):
            prepared(SENDERS, ITEMS, num_senders=2)


@pytest.mark.parametrize("mode", MODES)
def test_a_traced_one_makes_the_whole_result_nan(mode):
    def with_gradient(op):
        return jax.jit(lambda x, *ends: (op(x, *ends), jax.grad(lambda x: op(x, *ends).sum())(x)))

    specs, names = (P(), P("data"), P("data")), {"edge_axis_name": "data"}
    call = functools.partial(run, mode, graph.send_u_recv, transform=with_gradient)
    out, gradient = call((USERS, SENDERS, ITEMS), specs, P(), names)
    assert np.isnan(out).all() and np.isnan(gradient[0])
    assert call((USERS, SENDERS, np.int32([1, -1])), specs, P(), names)[0].tolist() == [0, 1]


def test_integer_features_with_traced_receivers_need_out_size():
    with pytest.raises(ValueError, match="Pass out_size"):
        jax.jit(graph.send_u_recv)(SENDERS, SENDERS, SENDERS)
    assert graph.send_u_recv(SENDERS, SENDERS, SENDERS).tolist() == [0, 1]


def test_a_receiver_equal_to_a_stated_number_of_nodes_is_padding():
    """That is how jax-md pads a list of neighbours."""

    def calls(*ends):
        copy = functools.partial(graph.message_passing, lambda e, s, r: s, sender_nodes=USERS)
        return graph.send_u_recv(USERS, *ends, out_size=2), copy(*ends, receiver_nodes=USERS)

    ends = np.int32([[1, 2], [0, 2]])
    assert np.array([calls(*ends), jax.jit(calls)(*ends)]).tolist() == [[[2, 0]] * 2] * 2


def test_a_sum_at_the_senders_of_a_partition():
    part = graph.Partition(
        [1, 2, 3, 3], [3, 3, 2, 0], num_senders=4, axis_name="data", mesh=make_mesh()
    )
    ones = part.arrange(np.ones(4))
    assert graph.segment_reduce(ones, part.senders, out_size=4).tolist() == [0, 1, 1, 2]
    assert jax.ops.segment_sum(*jax.device_get((ones, part.senders)), 4).tolist() == [0, 1, 1, 2]


def each_edge(function, edges=X, **how):
    ends = np.arange(len(edges))
    how |= {"edges": edges, "out_size": len(edges)}
    return graph.message_passing(lambda e, s, r: function(e), ends, ends, **how)


def halve_until(done):
    return lambda x: lax.while_loop(lambda x: ~done(x), lambda x: jnp.where(x > 1, x / 2, x), x)


MIXING = {
    "reduce_sum|div": lambda x: x - x.mean(0, keepdims=True),
    "reduce_max": lambda x: x - x.T.max(1)[None],
    "reduce_prod": lambda x: x * x.ravel().prod(),
    "dot_general": lambda x: x @ (x.T @ x),
    "cumsum": jax.checkpoint(lambda x: x.cumsum(0)),
    "sort": lambda x: x[x[:, 0].argsort()],
    "argmax": lambda x: x - x[x[:, 0].argmax()][None],
    "scatter-add": lambda x: x - jax.ops.segment_sum(x, (x[:, 0] > 1).astype(int), 2)[:1],
    "scatter-max": lambda x: (
        x - jnp.zeros((2, 2)).at[*(x.T[:2] > 1).astype(int)].max(x[:, 0])[0, 0]
    ),
    "scan": lambda x: lax.scan(lambda total, row: (total + row,) * 2, x[0], x)[1],
    "reduce_min": lambda x: lax.cond(x.min() > 0, jnp.sin, jnp.cos, x),
    "reduce_sum": halve_until(lambda x: x.sum() < 10),
    "div": jax.grad(lambda x: jnp.sin(x).mean()),
}
MIXING_FROM_SEVERAL = {  # One edge alone gives these steps nothing to combine.
    "pad": lambda x: lax.associative_scan(jnp.add, x),
    "reduce_window": lambda x: lax.reduce_window(x, 0.0, lax.add, (len(x), 1), (1, 1), "SAME"),
    "fft": lambda x: jnp.fft.fft(x.T).real.T,
    "approx_top_k": lambda x: x / lax.approx_max_k(x, 1, reduction_dimension=0)[0],
    "conv_general_dilated": lambda x: x + jnp.convolve(x[:, 0], jnp.ones(3), "same")[:, None],
}


@pytest.mark.parametrize("step", MIXING_FROM_SEVERAL)
def test_a_scan_a_window_or_a_transform_along_the_edges_is_refused(step):
    with pytest.raises(ValueError, match=f"combines its edges with {step}"):
        each_edge(MIXING_FROM_SEVERAL[step], chunk_size=4)


@pytest.mark.parametrize("step", MIXING)
@pytest.mark.parametrize(
    ("edges", "how"), [(1, {}), (8, {"chunk_size": 4}), (8, {"implementation": "reference"})]
)
def test_a_message_function_that_mixes_its_edges_is_refused(step, edges, how):
    with pytest.raises(ValueError, match=f"combines its edges with ({step}).*outside"):
        each_edge(MIXING[step], X[:edges], **how)


def logged(x):
    jax.debug.callback(lambda mean: None, x.mean())
    return x


APART = {
    "features": lambda x: jax.nn.standardize(x) @ X + jnp.sort(x).cumsum(1),
    "a wide layer": lambda x: x @ jnp.ones((8, 1009)) @ jnp.ones((1009, 1)),
    "grad of a sum": lambda x: jax.jit(jax.value_and_grad(lambda x: jnp.sin(x @ X).sum()))(x)[1],
    "grad of a gather": jax.grad(lambda x: (x[jnp.arange(len(x)), x.argmax(1)] ** 2).sum()),
    "a loop for each edge": jax.vmap(halve_until(lambda x: x.sum() < 8)),
    "a loop until all are done": halve_until(lambda x: x.max() <= 1),
    "a branch": jax.vmap(lambda x: lax.cond(x.sum() > 12, jnp.sin, jnp.cos, x)),
    "a filter for each edge": jax.vmap(lambda x: jnp.convolve(x, x[:3], "same")),
    "a scatter into columns": lambda x: x.T.at[x.argmax(1), jnp.arange(len(x))].add(1.0).T,
    "a map": lambda x: lax.map(jnp.cumsum, x),
    "a print": logged,
}


@pytest.mark.parametrize("name", APART)
def test_a_message_function_may_loop_branch_and_normalise_over_features(name):
    assert_close(each_edge(APART[name], chunk_size=4), np.asarray(jax.jit(APART[name])(X)), 1e-4)


def test_a_message_function_that_mixes_a_split_batch_is_refused():
    how = {"batch_axis_name": "data", "mesh": make_mesh()}
    with pytest.raises(ValueError, match="combines its examples"):
        each_edge(lambda x: x - x.mean(1, keepdims=True), X[..., None], **how)


def test_a_draw_for_a_batch_that_is_split_without_check_vma_is_refused():
    def noisy(x):
        noise = lambda x: x * jax.random.normal(jax.random.key(0), (1, *x.shape[1:]))  # noqa: E731
        return each_edge(noise, x, batch_axis_name="data")

    mesh, spec = make_mesh(kind=jax.sharding.AxisType.Auto), P(None, "data")
    with pytest.raises(ValueError, match="many examples from one key"):
        jax.shard_map(noisy, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(
            X[..., None]
        )


def test_a_layer_makes_its_parameters_once_in_the_callers_trace():
    def init(key):
        parameters = []

        def layer(x):
            if not parameters:
                parameters.append(jax.random.normal(key, (x.shape[1], 3)))
            return x @ parameters[0]

        return each_edge(layer, chunk_size=3), *parameters

    for out, kernel in init(jax.random.key(0)), jax.jit(init)(jax.random.key(0)):
        assert_close(out, X @ np.asarray(kernel))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_haiku_module_is_built_outside_the_message_function(wrap):
    hk = pytest.importorskip("haiku", exc_type=ImportError)

    def models(build):
        plain, ours = (lambda x: build()(x)), (lambda x: each_edge(build(), x, chunk_size=3))
        return [hk.without_apply_rng(hk.transform(f)) for f in (plain, ours)]

    class Layer(hk.Module):
        def __call__(self, x):
            return hk.LayerNorm(-1, True, True)(hk.nets.MLP([4, 3])(x))

    with jax.numpy_rank_promotion("allow"):
        key, (plain, ours) = jax.random.key(0), models(Layer)
        parameters = wrap(ours.init)(key, X)
        assert_close(parameters, jax.device_get(plain.init(key, X)))
        assert_close(wrap(ours.apply)(parameters, X), np.asarray(plain.apply(parameters, X)), 1e-4)

        plain, ours = models(lambda: lambda x: hk.Linear(3)(x))
        for call, first in (ours.init, key), (ours.apply, plain.init(key, X)):
            with pytest.raises(ValueError, match="Build the module outside"):
                wrap(call)(first, X)
