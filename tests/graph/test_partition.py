"""Every op on a `Partition`, against plain JAX on the caller's own edges."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import P
from jax.sharding import AbstractMesh, AxisType

from jaxce import graph, spmd
from tests.meshes import make_mesh, put

pytestmark = pytest.mark.filterwarnings("ignore:One of the")  # The graph is uneven on purpose.

SENDERS, RECEIVERS, EDGES, REAL = 24, 16, 40, 37
KINDS = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda k: k.name)

# The graph is bipartite, its last three edges are padding, and nodes 4 to 7 receive nothing. So of
# four devices, the second has no edges.
rng = np.random.default_rng(0)
S = np.append(rng.integers(SENDERS, size=REAL), [999, -5, 0])
R = np.append(rng.choice([*range(4), *range(8, 16)], REAL), [-1, RECEIVERS, -1])
X, Z, Y, W = (rng.standard_normal((n, 2), "float32") for n in (SENDERS, RECEIVERS, EDGES, 2))
Y[REAL:] = np.nan
s, r = S[:REAL], R[:REAL]
DEGREE = np.bincount(r, minlength=RECEIVERS)[:, None]


def partition(axis_name="model", **options):
    sizes = {"num_senders": SENDERS, "num_receivers": RECEIVERS}
    return graph.Partition(S, R, **sizes | options, axis_name=axis_name)


def total(values):
    return jax.ops.segment_sum(values, r, RECEIVERS)


def peak(values):
    return jnp.where(DEGREE > 0, jax.ops.segment_max(values, r, RECEIVERS), 0)


def softmax(scores):
    return jnp.exp(scores) / total(jnp.exp(scores))[r]


def padded(values):
    return jnp.pad(values, [(0, EDGES - REAL), (0, 0)])


def layer(w, edge, sender, receiver):
    return jnp.tanh((edge * sender + receiver) @ w)


def learned(op, finish, part, x, z, y, w, **options):
    rows = {"edges": y, "sender_nodes": x, "receiver_nodes": z}
    return op(lambda *rows: finish(layer(w, *rows)), part, **rows, **options)


def twice(values):
    return values, values


def fixed_ops(part, x, z, y, w, **options):
    y = part.arrange(y)
    return [
        graph.send_ue_recv(x, y, part, message_op="mul", reduce_op="max", **options),
        graph.send_u_recv(x, part, **options),
        graph.segment_reduce(y, part, reduce_op="mean", **options),
        part.restore(graph.send_uv(x, z, part, message_op="dot", **options)),
        part.restore(graph.edge_softmax(y, part, **options)),
    ]


def plain_fixed_ops(x, z, y, w):
    y, dots = y[:REAL], (x[s] * z[r]).sum(1, keepdims=True)
    mean = total(y) / np.maximum(DEGREE, 1)
    return [peak(x[s] * y), total(x[s]), mean, padded(dots), padded(softmax(y))]


def learned_ops(part, x, z, y, w, **options):
    operands = part, x, z, part.arrange(y), w
    mean, new = learned(
        graph.message_passing, twice, *operands, reduce_op="mean", with_edges=True, **options
    )
    most = learned(graph.message_passing, lambda m: m, *operands, reduce_op="max", **options)
    attended = learned(graph.edge_attention, twice, *operands, **options)
    return [mean, part.restore(new), most, attended]


def plain_learned_ops(x, z, y, w):
    m = layer(w, y[:REAL], x[s], z[r])
    return [total(m) / np.maximum(DEGREE, 1), padded(m), peak(m), total(softmax(m) * m)]


def derivatives(order, function, *operands):
    """The results, and the gradients of a function of them, and then of a function of those."""
    if not order:
        return [function(*operands)]

    def objective(operands):
        lower = derivatives(order - 1, function, *operands)
        return sum(jnp.sin(x).sum() for x in lower[-1]), lower

    gradients, lower = jax.grad(objective, has_aux=True)(operands)
    return [*lower, list(gradients)]


@functools.cache
def expected(order, plain):
    return jax.device_get(jax.jit(functools.partial(derivatives, order, plain))(X, Z, Y, W))


def assert_close(got, want):
    # Second derivatives of about 100 are sums of terms that cancel.
    check = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4, equal_nan=False)
    jax.tree.map(check, jax.device_get(got), want)


FAMILIES = pytest.mark.parametrize(
    ("ops", "plain"),
    [(fixed_ops, plain_fixed_ops), (learned_ops, plain_learned_ops)],
    ids=["fixed", "learned"],
)


@FAMILIES
@pytest.mark.parametrize(
    ("kind", "axis_name", "order", "options"),
    [
        (AxisType.Explicit, "model", 2, {}),
        (AxisType.Auto, ("model", "data"), 1, {"chunk_size": 3}),
        (AxisType.Explicit, "model", 0, {"implementation": "reference"}),
    ],
    ids=["explicit", "auto", "reference"],
)
def test_values_and_derivatives(ops, plain, kind, axis_name, order, options):
    @jax.jit
    def run(part, *operands):
        return derivatives(order, functools.partial(ops, part, **options), *operands)

    want, mesh = expected(order, plain), make_mesh(kind=kind)
    with jax.set_mesh(mesh):
        assert_close(run(partition(axis_name), *put(mesh, (X, Z), P(axis_name)), Y, W), want)


@KINDS
def test_only_the_halo_travels_and_a_batch_stays_split(kind):
    def loss(part, x, z, y, w):
        sums = graph.send_u_recv(x, part)
        products = graph.send_uv(x, sums, part, message_op="mul")
        attended = learned(graph.edge_attention, twice, part, x, z, products + y, w, **batch)
        return jnp.sin(attended).sum(), attended

    def plain(x, z, y, w):
        values = layer(w, x[s] * total(x[s])[r] + y[:REAL], x[s], z[r])
        attended = total(softmax(values) * values)
        return jnp.sin(attended).sum(), attended

    batch = {"batch_axis_name": "data", "chunk_size": 5}
    x, z, y = (np.stack([a, a[:, ::-1] / 2], 1) for a in (X, Z, Y))
    want = jax.device_get(jax.jit(jax.grad(plain, (0, 3), has_aux=True))(x, z, y, W))
    mesh = make_mesh(kind=kind)
    with jax.set_mesh(mesh):
        part = partition()
        operands = part, *put(mesh, (x, z, part.arrange(y)), P("model", "data")), W
        step = jax.jit(jax.grad(loss, (1, 4), has_aux=True)).lower(*operands).compile()
        got = step(*operands)
    assert_close(got, want)
    assert got[1].sharding.shard_shape(z.shape) == (4, 1, 2)
    moved = spmd.collectives(step)
    assert not any(c.in_loop for c in moved)
    assert {(c.kind, c.bytes) for c in moved if c.kind != "collective-permute"} == {
        ("all-reduce", W.nbytes)
    }


@KINDS
def test_edges_are_regrouped_and_restored_eagerly(kind):
    part = partition(mesh=make_mesh(kind=kind))
    senders, receivers = np.asarray(part.senders), np.asarray(part.receivers)
    real = receivers >= 0
    assert (receivers // 4 == np.arange(4).repeat(len(real) // 4))[real].all()
    assert set(receivers[~real]) == set(senders[~real]) == {-1}

    keys = jax.random.split(jax.random.key(0), EDGES)
    tree = part.arrange({"on host": S, "on device": jnp.asarray(R), "keys": keys})
    assert (np.asarray(tree["on host"]) == senders)[real].all()
    assert (np.asarray(tree["on device"]) == receivers)[real].all()
    for array in (part.senders, *tree.values()):
        assert array.sharding.shard_shape(array.shape) == (len(real) // 4,)
    back = part.restore(tree)
    assert back["on host"].tolist() == [*s, 0, 0, 0]
    assert (
        jax.random.key_data(back["keys"]).tolist()[:REAL]
        == jax.random.key_data(keys)[:REAL].tolist()
    )
    assert_close(graph.send_u_recv(X, part), np.asarray(total(X[s])))


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_each_edge_draws_from_its_own_key(generator):
    def draw(keys, *_):
        return jax.vmap(jax.random.uniform)(keys)

    keys = jax.random.split(jax.random.key(0, impl=generator), EDGES)
    want = graph.message_passing(draw, S, R, edges=keys, out_size=RECEIVERS, chunk_size=8)
    if generator == "threefry2x32":
        assert_close(want, np.asarray(total(draw(keys)[:REAL])))
    part = partition(mesh=make_mesh())
    assert_close(graph.message_passing(draw, part, edges=part.arrange(keys)), np.asarray(want))
    with pytest.raises(ValueError, match="would repeat on each device"):
        graph.message_passing(
            lambda e, x, _: jax.random.uniform(keys[0], x.shape), part, sender_nodes=X
        )


def test_a_linen_layer():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, part):
            dense = nn.Dense(3, use_bias=False, name="dense")
            return graph.message_passing(lambda e, x, _: dense(x), part, sender_nodes=x)

    with jax.set_mesh(make_mesh()):
        out, variables = jax.jit(Layer().init_with_output)(jax.random.key(0), X, partition())
    kernel = np.asarray(variables["params"]["dense"]["kernel"])
    assert_close(out, np.asarray(total(X[s] @ kernel)))


def test_inside_a_shard_map_over_another_axis():
    def run(part, x):
        return jax.grad(lambda x: (graph.send_u_recv(x, part) ** 2).sum() / 2)(x)

    want, columns = np.zeros_like(X), P(None, "data")
    np.add.at(want, s, np.asarray(total(X[s]))[r])
    with jax.set_mesh(make_mesh(kind=AxisType.Auto)):
        run = jax.shard_map(run, in_specs=(P(), columns), out_specs=columns, axis_names={"data"})
        assert_close(jax.jit(run)(partition(), X), want)


def test_built_under_jit_and_without_edges():
    @jax.jit
    def run(x):
        part = graph.Partition([], [], num_senders=SENDERS, axis_name="model")
        y = part.arrange(np.zeros((0, 2)))
        return graph.send_ue_recv(x, y, part), part.restore(y)

    with jax.set_mesh(make_mesh()):
        assert_close(run(X), (np.zeros_like(X), np.zeros((0, 2))))
        no_nodes = graph.Partition([], [], num_senders=0, axis_name="model")
        assert graph.send_u_recv(X[:0], no_nodes).shape == (0, 2)


def test_a_narrow_gradient_is_added_up_in_float32():
    # Node 0 gets a gradient of 256 from its own device, and of 1 from each of six others.
    part = graph.Partition(
        [0] * 7, range(7), num_senders=8, axis_name=("data", "model"), mesh=make_mesh()
    )
    weights = np.array([256, 1, 1, 1, 1, 1, 1, 0], jnp.bfloat16)
    gradient = jax.grad(lambda x: (graph.send_u_recv(x, part) * weights).sum())
    assert jax.jit(gradient)(np.ones(8, jnp.bfloat16)).tolist()[0] == 262


@pytest.mark.parametrize("devices", [8, 256])
def test_the_halo(devices):
    options = {"num_senders": 4096, "axis_name": "n", "mesh": AbstractMesh((devices,), ("n",))}
    nodes = np.arange(4096)
    ends = np.concatenate([(nodes + step) % 4096 for step in (-2, -1, 1, 2)]), np.tile(nodes, 4)
    assert graph.Partition(*ends, **options).halo == 4
    dense = graph.Partition(*np.random.default_rng(0).integers(4096, size=(2, 100_000)), **options)
    assert dense.halo <= 4096 - 4096 // devices


def test_an_adjacency_has_its_indices():
    adjacency = graph.Adjacency(S, R, num_senders=SENDERS, num_receivers=RECEIVERS)
    assert (adjacency.senders.tolist(), adjacency.receivers.tolist()) == (S.tolist(), R.tolist())


def test_errors():
    with pytest.raises(ValueError, match="Build it again for that mesh"):
        graph.send_u_recv(X, partition(mesh=make_mesh()), mesh=make_mesh((4, 2)))
    with pytest.raises(ValueError, match="there is no mesh"):
        partition()
    with jax.set_mesh(make_mesh(kind=AxisType.Auto)):
        part = partition()
        even = graph.Partition(range(4), range(4), num_senders=4, axis_name="model")
        manual = jax.shard_map(graph.send_u_recv, in_specs=P("model"), out_specs=P("model"))
        for message, call in {
            r"senders must be in \[0, 4\)": lambda: partition(num_senders=4),
            "pad the node arrays to 28 rows": lambda: partition(num_senders=25),
            "num_receivers is 15": lambda: partition(num_receivers=15),
            "the mesh has only": lambda: partition("nodes"),
            "must name the mesh axes": lambda: partition(None),
            "its arrange method": lambda: graph.segment_reduce(np.ones(4), even),
            "arrange takes them in the order": lambda: part.arrange(part.senders),
            "restore takes what arrange": lambda: part.restore(Y),
            "Leave edge_axis_name out": lambda: graph.send_u_recv(X, part, edge_axis_name="data"),
            "the Partition and batch_axis_name": lambda: graph.message_passing(
                lambda e, x, _: x, part, sender_nodes=X[..., None], batch_axis_name="model"
            ),
            "disagrees with the rows of x": lambda: graph.send_u_recv(Z, part),
            "inside a shard_map over that axis": lambda: manual(X, part),
        }.items():
            with pytest.raises(ValueError, match=message):
                call()
        with pytest.raises(TypeError, match="A Partition is built on the host"):
            jax.jit(lambda s: graph.Partition(s, R, num_senders=24, axis_name="model"))(S)


def test_nodes_on_an_auto_axis_beside_a_batch_on_an_explicit_one():
    devices = np.reshape(jax.devices("cpu"), (4, 2))
    mesh = jax.sharding.Mesh(devices, ("model", "data"), (AxisType.Auto, AxisType.Explicit))

    def step(part, x):
        options = {"sender_nodes": x, "batch_axis_name": "data"}
        return graph.message_passing(lambda e, s, r: jnp.sin(s), part, **options)

    x = np.stack([X, X / 2], 1)
    with jax.set_mesh(mesh):
        operands = partition(), put(mesh, x, P("model", "data"))
        compiled = jax.jit(step).lower(*operands).compile()
        got = compiled(*operands)
    assert_close(got, np.asarray(total(np.sin(x)[s])))
    assert {c.kind for c in spmd.collectives(compiled)} == {"collective-permute"}
