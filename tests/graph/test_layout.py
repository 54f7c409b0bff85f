"""`NodeLayout`: its numbering, its arrays, and the halos that its partitioners leave."""

import ast
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType
from scipy.spatial.transform import Rotation

from bench.globe import globe, power_law, wedges
from jaxce import graph, spmd
from jaxce.graph import NodeLayout
from tests.graph import forecast
from tests.meshes import make_mesh
from tests.test_examples import BLOCK, ROOT

KINDS = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda k: k.name)
pytestmark = pytest.mark.filterwarnings("ignore:One of the")  # Many cases are uneven on purpose.
OWNERS = np.array([3, 0, 3, 1, 3])  # Of four devices, one gets no node.
NEW_IDS = [9, 0, 10, 3, 11]


def on(devices):
    return {"axis_name": "nodes", "mesh": AbstractMesh((devices,), ("nodes",))}


def partition(sending, receiving, ends, devices):
    ids = sending.renumber(ends[0]), receiving.renumber(ends[1])
    sizes = {"num_senders": sending.size, "num_receivers": receiving.size}
    return graph.Partition(*ids, **sizes, **on(devices))


@KINDS
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["on the host", "traced"])
def test_arrays_and_ids_move_together(kind, wrap):
    def use(layout, arrays, ids):
        arranged = layout.arrange(arrays)
        return arranged, layout.restore(arranged), layout.renumber(ids), layout.mask

    arrays = {"x": np.arange(1.0, 11).reshape(5, 2), "flags": np.ones(5, bool)}
    with jax.set_mesh(make_mesh(kind=kind)):
        layout = NodeLayout(OWNERS, axis_name="model")
        arranged, restored, ids, mask = wrap(use)(layout, arrays, np.int8([[4, -1], [-9, 0]]))
    want = np.zeros((12, 2))
    want[NEW_IDS] = arrays["x"]
    assert layout.size == 12 and np.array_equal(arranged["x"], want)
    assert arranged["x"].sharding.shard_shape((12, 2)) == (3, 2)
    assert mask.tolist() == arranged["flags"].tolist() == want.any(1).tolist()
    jax.tree.map(np.testing.assert_array_equal, restored, arrays)
    assert ids.tolist() == [[11, -1], [-1, 9]] and ids.dtype == np.int32


def test_arrays_move_inside_a_shard_map_over_another_axis():
    x, ids = np.arange(10.0).reshape(2, 5), np.arange(5)
    with jax.set_mesh(make_mesh()):
        layout = NodeLayout(OWNERS, axis_name="model")
        part = graph.Partition(ids, ids[::-1], num_senders=8, axis_name="model")

        @jax.jit
        @jax.shard_map(out_specs=P("data"), axis_names={"data"})
        def there_and_back(x):
            return part.restore(part.arrange(layout.restore(layout.arrange(x[0]))))[None]

        np.testing.assert_array_equal(there_and_back(jax.device_put(x, P("data"))), x)


def test_split_ids_keys_and_gradients_on_the_device():
    with jax.set_mesh(make_mesh()):
        layout, keys = NodeLayout(OWNERS, axis_name="model"), jax.random.split(jax.random.key(0), 5)
        ids = jax.device_put(np.array([0, 5, -1, 4]), P("data"))
        assert jax.jit(NodeLayout.renumber)(layout, ids).tolist() == [9, 12, -1, 11]
        assert (layout.restore(layout.arrange(keys)) == keys).all()
        gradient = jax.grad(lambda x: (layout.arrange(x) * jnp.arange(12.0)).sum())(jnp.ones(5))
    assert gradient.tolist() == NEW_IDS


@KINDS
def test_an_encoder_a_processor_and_a_decoder_agree_with_plain_jax(kind):
    with jax.set_mesh(make_mesh(kind=kind)):
        results = forecast.ours("model")
    for got, want in zip(results, forecast.plain(), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("devices", "turned"), [(8, False), (32, False), (32, True), (6, False)])
def test_by_position_does_as_well_as_wedges_of_longitude(devices, turned):
    world = globe(latitudes=181, refinements=5)

    def halos(grid, sphere):
        graphs = zip((grid, sphere, sphere), (sphere, sphere, grid), world[2:], strict=True)
        return np.array([partition(*each, devices).halo for each in graphs])

    turn = Rotation.from_rotvec([0.3, 1.0, -0.5] if turned else [0, 0, 0])
    layouts = NodeLayout.by_position(*map(turn.apply, world[:2]), **on(devices))
    rival = halos(*(NodeLayout(wedges(x, devices), **on(devices)) for x in world[:2]))
    assert (halos(*layouts) <= 1.25 * rival).all()
    assert [x.size for x in layouts] == [len(x) + -len(x) % devices for x in world[:2]]


@pytest.mark.parametrize(
    "points",
    [
        np.arange(11)[:, None],
        np.zeros((11, 3)),
        np.eye(11) * 1e300,
        np.ones((2, 2)),
        np.ones((0, 2)),
    ],
    ids=["a line of integers", "one place", "huge", "fewer than the devices", "none"],
)
def test_by_position_divides_any_points_evenly(points):
    layout, other = NodeLayout.by_position(points, points[:1], **on(3))
    assert (layout.size, other.size) == (3 * max(-(-len(points) // 3), 1), 3)
    assert len(set(layout.renumber(np.arange(len(points))))) == len(points)


@pytest.mark.parametrize("devices", [8, 32])
def test_by_edges_beats_wedges_on_a_sphere_and_the_given_order_on_a_power_law(devices):
    world, nodes = globe(latitudes=3, refinements=5), 10_000
    for ends, rival in [
        (world.on_sphere, wedges(world.sphere, devices)),
        (power_law(nodes, 8 * nodes), np.arange(nodes) * devices // nodes),
    ]:
        layouts = NodeLayout.by_edges(*ends, num_nodes=len(rival), **on(devices))
        layouts = layouts, NodeLayout(rival, **on(devices))
        ours, theirs = (partition(x, x, ends, devices) for x in layouts)
        assert ours.halo <= theirs.halo
        assert len(ours.senders) < max(len(theirs.senders), 1.15 * ends.shape[1])


@pytest.mark.parametrize(
    "ends", [([], []), ([1, 2], [1, 2]), ([0, 0, 99], [1, 1, -1])], ids=["none", "loops", "padded"]
)
def test_by_edges_with_hardly_any_edges(ends):
    assert NodeLayout.by_edges(*ends, num_nodes=8, **on(2)).size <= 10


def test_by_edges_without_metis_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    with pytest.raises(ImportError, match="pip install pymetis"):
        NodeLayout.by_edges([0], [1], num_nodes=2, **on(2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: NodeLayout([0, 2], **on(2)), ValueError, r"owners must be in \[0, 2\).*got 2"),
        (lambda: NodeLayout([0, -1], **on(2)), ValueError, "got -1"),
        (lambda: NodeLayout([0.0], **on(2)), TypeError, "owners must be integers"),
        (lambda: NodeLayout([[0]], **on(2)), ValueError, r"shape \[nodes\]"),
        (lambda: jax.jit(lambda x: NodeLayout(x, **on(2)))(OWNERS), TypeError, "on the host"),
        (lambda: NodeLayout.by_position([[0, 1], [1, np.nan]], **on(2)), ValueError, "node 1 is"),
        (lambda: NodeLayout.by_position([[0, 1]], [[0]], **on(2)), ValueError, "same dimensions"),
        (lambda: NodeLayout.by_position(**on(2)), ValueError, "one or more"),
        (lambda: NodeLayout.by_edges([5], [0], num_nodes=5, **on(2)), ValueError, "senders must"),
        (lambda: NodeLayout(OWNERS, **on(4)).renumber([5]), ValueError, "below 5.*got 5"),
        (lambda: NodeLayout(OWNERS, **on(4)).arrange(np.ones(12)), ValueError, "each of 5 nodes"),
        (lambda: NodeLayout(OWNERS, **on(4)).restore(np.ones(5)), ValueError, "each of 12 nodes"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_padding_that_more_than_doubles_the_nodes_or_the_edges_gets_a_warning():
    with pytest.warns(UserWarning, match="owns 3 of the 5 nodes"):
        NodeLayout(OWNERS, **on(4))
    with pytest.warns(UserWarning, match=r"has 16 of this Partition's 16 edges.*by_edges"):
        graph.Partition(np.arange(16), np.zeros(16, int), num_senders=16, **on(4))


@pytest.mark.parametrize("nodes", [4, 8, 1000])
def test_edges_that_were_arranged_for_the_reverse_graph_are_refused(nodes):
    ring = np.arange(nodes), np.roll(np.arange(nodes), 1)
    with jax.set_mesh(make_mesh()):
        forth, back = (
            graph.Partition(*ends, num_senders=nodes, axis_name="model")
            for ends in (ring, ring[::-1])
        )
        edges = forth.arrange(np.ones(nodes))
        for use in (jax.jit(graph.segment_reduce), lambda edges, part: part.restore(edges)):
            with pytest.raises(ValueError, match="must have a row for each of"):
                use(edges, back)


@KINDS
def test_the_manuals_sum_at_the_senders_sends_only_the_halo(kind):
    blocks = BLOCK.findall((ROOT / "docs" / "graphs.md").read_text("utf-8"))
    definition = ast.parse(next(x for x in blocks if "def sum_at_senders" in x)).body[0]
    names = {"jax": jax, "jnp": jnp, "graph": graph}
    exec(ast.unparse(definition), names)

    senders, receivers = forecast.GLOBE.on_sphere
    rows = np.stack([forecast.EDGES[1], -forecast.EDGES[1]], 1)  # [edges, batch, features]
    with jax.set_mesh(make_mesh(kind=kind)):
        part = graph.Partition(senders, receivers, num_senders=44, axis_name="model")
        arranged = jnp.where(part.senders[:, None, None] < 0, jnp.nan, part.arrange(rows))
        step = jax.jit(names["sum_at_senders"], static_argnums=(2, 3))
        from_whole_batch = step(arranged, part, 44, "data")
        arranged = jax.device_put(arranged, P("model", "data"))
        compiled = step.lower(arranged, part, 44, "data").compile()
        got = compiled(arranged, part)
    np.testing.assert_allclose(got, jax.ops.segment_sum(rows, senders, 44), atol=1e-5)
    np.testing.assert_allclose(from_whole_batch, got, atol=1e-5)
    assert {c.kind for c in spmd.collectives(compiled)} == {"collective-permute"}


def test_a_reverse_graph_has_another_length_in_any_order_of_its_edges():
    rng = np.random.default_rng(0)
    for _ in range(20):
        ends = np.stack([rng.permutation(400) % 40 for _ in range(2)])
        both = ends, rng.permutation(ends[::-1], axis=1)
        assert len({len(graph.Partition(*x, num_senders=40, **on(4)).senders) for x in both}) == 2


def test_a_hub_does_not_crowd_the_other_nodes_together():
    star = np.arange(4000), np.zeros(4000, int)
    assert NodeLayout.by_edges(*star, num_nodes=4000, **on(8)).size < 5000


def test_a_layout_that_was_replicated_still_splits_its_arrays():
    with jax.set_mesh(make_mesh()):
        layout = jax.device_put(NodeLayout(OWNERS, axis_name="model"), P())
        assert layout.arrange(np.ones(5)).sharding.spec == P("model")
