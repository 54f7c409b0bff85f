"""The primitive under JAX's transforms, and the faults to which a loop over chunks is prone."""

import gc
import logging
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import checkify
from jax.sharding import AxisType

import jaxce
from jaxce import graph
from jaxce._mesh.placement import place
from jaxce._mesh.rules import Rule
from jaxce._sweep.primitive import run_sweep
from jaxce._sweep.sweep import OWN, SHARED, Place
from tests.meshes import MODES, make_mesh, run
from tests.tables import diagonal

ITEMS, NODES = 16, 5
rng = np.random.default_rng(0)
ROWS, TABLE, SCALE = (rng.standard_normal(s, "float32") for s in [(ITEMS, 3), (NODES, 3), (3,)])
IDS = np.int32([*rng.integers(NODES, size=ITEMS - 2), -1, NODES])  # The last two are padding.
H, W = rng.standard_normal((8, 4), "float32"), rng.standard_normal((4, 16), "float32")
LABELS = rng.integers(16, size=8, dtype="int32")


def of_items(real, row, entry, scale):
    """A result for each item, one to add at its node, and one to add up over all items."""
    y = jnp.sin(row * entry + scale[None])
    return [y, y * y, jnp.where(real[:, None], jnp.cos(y), 0).sum()]


def swept(rows, table, scale, ids, axis_name=None):
    """A sweep that reads from each kind of place, and adds to each."""
    rule = Rule({"rows": (rows, P("items", None))}, ())
    placement = place(rule, {"axis_name": (axis_name, ["items"])}, None, communicates=["items"])
    own, node, shared = Place(OWN, P("items")), Place(0), Place(SHARED)
    shapes = [(own, rows.shape), (node, table.shape), (shared, ())]
    return run_sweep(
        lambda chunk, rows: of_items(chunk.real, *rows[1:]),
        [(own, ids), (own, rows), (node, table), (shared, scale)],
        [(at, jax.ShapeDtypeStruct(shape, "float32")) for at, shape in shapes],
        placement,
        chunk_size=lambda *_: 3,
        nodes=(NODES,),
    )


def plain(rows, table, scale, ids):
    real = (ids >= 0) & (ids < NODES)
    own, at_nodes, total = of_items(real, rows, table[ids], scale)
    return [own * real[:, None], jax.ops.segment_sum(at_nodes, ids, NODES), total]


def energy(f):
    return lambda *args: sum((x**2).sum() for x in jax.tree.leaves(f(*args)))


def grad(f):
    return jax.grad(energy(f), (0, 1, 2))


def jvp(f):
    return lambda *args: jax.jvp(lambda *x: f(*x, args[3]), args[:3], args[:3])[1]


def vmap(f):
    return lambda rows, *others: jax.vmap(lambda x: f(x, *others))(jnp.stack([rows, -rows]))


def scan(f):
    def layers(rows, table, scale, ids):
        def layer(table, _):
            return jnp.tanh(f(rows, table, scale, ids)[1]), None

        return lax.scan(jax.checkpoint(layer), table, length=2)[0]

    return layers


STACKS = {
    "third derivative": (grad, grad, grad),
    "jvp of jvp of grad": (jvp, jvp, grad),
    "grad of jvp of vmap": (grad, jvp, vmap),
    "vmap of grad of scan": (vmap, grad, scan),
}


@pytest.mark.parametrize(("name", "mode"), diagonal(STACKS, MODES[::-1]))
def test_a_sweep_has_the_transforms_of_plain_code(name, mode):
    def transform(f):
        for each in reversed(STACKS[name]):
            f = each(f)
        return jax.jit(f)

    args, specs = (ROWS, TABLE, SCALE, IDS), (P("data"), P(), P(), P("data"))
    results, names = [P("data"), P(), P()], {"axis_name": "data"}
    got = run(mode, swept, args, specs, results, names, transform=transform)
    for x, want in zip(got, transform(plain)(*args), strict=True):
        np.testing.assert_allclose(x, want, atol=1e-4 * np.abs(want).max())


def test_a_result_that_nothing_reads_is_not_computed():
    def lowered(result):
        one = jax.jit(lambda *args: swept(*args)[result])
        return one.lower(ROWS, TABLE, SCALE, IDS).as_text()

    assert "scatter" in lowered(1) and "scatter" not in lowered(2)


def test_a_third_derivative_of_the_fused_loss_in_a_partly_manual_shard_map():
    def third(f):
        def slope(f):
            return lambda h, *others: (jax.grad(f)(h, *others) ** 2).sum()

        return jax.jit(jax.grad(slope(slope(f)), 1))

    def ours(h, w, y, **names):
        return jaxce.linear_cross_entropy(h, w, y, reduction="sum", chunk_size=3, **names)

    def dense(h, w, y):
        return -(jax.nn.log_softmax(h @ w) * jax.nn.one_hot(y, 16)).sum()

    specs = P("data"), P(None, "model"), P("data")
    names = {"class_axis_name": "model", "batch_axis_name": "data"}
    got = run("nested", ours, (H, W, LABELS), specs, P(), names, transform=third)
    want = third(dense)(H, W, LABELS)
    np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())


@pytest.mark.parametrize("op", ["map_tokens", "message_passing"])
def test_a_second_eager_call_compiles_nothing_and_sees_a_changed_closure(op, caplog):
    scale = jnp.ones(1)

    def call():
        if op == "map_tokens":
            return jaxce.map_tokens(lambda x: (scale * x).sum(), H)
        ids = np.arange(8)
        message = lambda _, x, __: (scale[None] * x).sum(1)  # noqa: E731
        return graph.message_passing(message, ids, ids, sender_nodes=H, out_size=8)

    first, scale = call(), 3 * scale
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        second = call()
    assert "Compiling" not in caplog.text
    np.testing.assert_allclose([first, second], [H.sum(1), 3 * H.sum(1)], atol=1e-5)


def test_functions_that_differ_only_in_a_setting_of_jax_share_no_program():
    keys = jax.random.split(jax.random.key(0), 2)
    for partitionable in (False, True):

        def draw(keys, *_, partitionable=partitionable):
            with jax.threefry_partitionable(partitionable):
                return jax.vmap(lambda key: jax.random.uniform(key, (2,)))(keys)

        got = graph.message_passing(draw, [0, 1], [0, 1], edges=keys, out_size=2)
        np.testing.assert_array_equal(got, draw(keys))


def test_64_bits_that_are_enabled_only_around_the_op():
    @jax.jit
    def total(x):
        with jax.enable_x64():
            return graph.segment_reduce(x.astype(float), [0, 0, 0], out_size=1).astype(x.dtype)

    assert total(np.float32([1e9, 1, -1e9])).tolist() == [1]


@pytest.mark.parametrize("op", ["map_tokens", "message_passing"])
def test_a_function_that_calls_checkify_is_sent_to_the_reference(op):
    def function(x, *_):
        checkify.check((x > 0).all(), "not positive")
        return x.sum(-1)

    def call(x, **how):
        if op == "map_tokens":
            return jaxce.map_tokens(function, x, **how)
        return graph.message_passing(function, [0] * 8, [0] * 8, edges=x, out_size=1, **how)

    with pytest.raises(ValueError, match=r'checkify.*implementation="reference"'):
        checkify.checkify(call)(H)
    checked = checkify.checkify(lambda x: call(x, implementation="reference"))
    assert "not positive" in checked(H)[0].get() and checked(np.abs(H))[0].get() is None


def test_a_ref_in_a_function_is_refused():
    scale = jax.new_ref(1.0)
    for function in (lambda x: x.sum() * scale[...], lambda x: jax.new_ref(x)[0]):
        with pytest.raises(ValueError, match=r"jax\.Ref.*outside"):
            jaxce.map_tokens(function, H)


def test_a_users_rule_is_traced_with_the_settings_of_the_call():
    layer = jax.custom_vjp(lambda x: x)
    layer.defvjp(lambda x: (x, None), lambda _, g: (g @ jnp.eye(H.shape[1]) * H[0],))

    def step(x):
        with jax.default_matmul_precision("high"), jax.numpy_rank_promotion("allow"):
            send = lambda e, *_: layer(e)  # noqa: E731
            total = lambda x: graph.message_passing(send, [0] * 8, [0] * 8, edges=x, out_size=1)  # noqa: E731
            return jax.grad(lambda x: total(x).sum())(x)

    assert "precision = [HIGH, HIGH]" in jax.jit(step).lower(H).as_text()


def test_a_jvp_of_the_gradient_through_a_users_custom_vjp():
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))

    def curvature(each_row):
        gradient = jax.grad(lambda w: (each_row(w) ** 2).sum())
        return jax.jit(lambda w: jax.jvp(gradient, (w,), (w,))[1])(W)

    ours = curvature(lambda w: jaxce.map_tokens(lambda x: sine(x).sum(), jaxce.LazyLogits(H, w)))
    want = curvature(lambda w: jnp.sin(H @ w).sum(1))
    np.testing.assert_allclose(ours, want, atol=1e-5 * np.abs(want).max())


def test_eager_calls_of_a_function_that_keeps_changing_do_not_keep_every_program():
    def programs_after(scales):
        for scale in scales:
            jaxce.map_tokens(lambda x, scale=scale: x[0] * scale, H)
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    assert programs_after(range(2, 36)) >= programs_after(range(36, 40))


def test_each_examples_gradient_to_an_array_that_has_no_mesh():
    def total(weights, x):
        return graph.send_ue_recv(x, weights, [0, 1, 1], [1, 0, 1], message_op="mul").sum()

    weights, x = jnp.ones(3), np.float32([[1, 2], [3, 4]])
    with jax.set_mesh(make_mesh()):
        found = jax.jit(jax.vmap(jax.grad(total), (None, 0)))(weights, jax.device_put(x, P("data")))
    assert found.tolist() == [[1, 2, 2], [3, 4, 4]]


def test_a_function_may_name_the_axis_of_a_vmap_that_maps_none_of_its_operands():
    def example(_):
        return jaxce.map_tokens(lambda x: x.sum() * lax.axis_index("examples"), H)

    got = jax.vmap(example, axis_name="examples")(jnp.zeros(3))
    np.testing.assert_allclose(got, np.outer(range(3), H.sum(1)), atol=1e-5)


def test_vmap_over_an_explicit_axis_beside_a_partition():
    x, ring = rng.standard_normal((2, 8, 3), "float32"), np.arange(8)
    with jax.set_mesh(make_mesh()):
        part = graph.Partition(ring, np.roll(ring, -1), num_senders=8, axis_name="model")
        send = jax.vmap(lambda x: graph.send_u_recv(x, part))
        out, pull = jax.vjp(send, jax.device_put(x, P("data", "model")))
        np.testing.assert_array_equal([out, pull(out)[0]], [np.roll(x, 1, 1), x])


def test_a_tangent_of_padding_reaches_no_sum():
    def loss(bias):
        return jaxce.linear_cross_entropy(
            H, W, LABELS % 15, bias=bias, num_classes=15, reduction="sum"
        )

    # Moving all the real logits alike changes no loss.
    tangent = jax.jvp(loss, (np.zeros(16, np.float32),), (np.float32([1] * 15 + [np.nan]),))[1]
    np.testing.assert_allclose(tangent, 0, atol=1e-5)


@pytest.mark.optimized
@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("through", ["the value", "the gradient"])
def test_a_sum_at_a_hub_does_not_drift(through, on_cpu, request):
    """One float32 running sum of these is 1% off."""
    if not on_cpu:
        request.getfixturevalue("accelerator_code")
    tenths, hub = np.full(2**20, 0.1, np.float32), np.zeros(2**20, np.int32)
    if through == "the value":
        got = graph.segment_reduce(tenths, hub, out_size=1000)
    else:
        send = lambda x: graph.send_ue_recv(x, tenths, hub, hub, message_op="mul").sum()  # noqa: E731
        got = jax.jit(jax.grad(send))(np.ones(1000, np.float32))
    np.testing.assert_allclose(got[0], 0.1 * 2**20, rtol=1e-4)


def test_a_function_may_update_a_slice_of_classes_on_an_explicit_axis():
    def zero_the_first_two(x):
        return lax.dynamic_update_slice(x, jnp.zeros(2), (0,)).sum()

    with jax.set_mesh(make_mesh()):
        logits = jaxce.LazyLogits(H, jax.device_put(W, P(None, "model")))
        got = jaxce.map_tokens(zero_the_first_two, logits)
    np.testing.assert_allclose(got, (H @ W)[:, 2:].sum(1), atol=1e-5)


def test_vmap_over_the_labels_alone_inside_shard_map():
    def total(h, w, labels, **names):
        def loss(y):
            return jaxce.linear_cross_entropy(h, w, y, chunk_size=3, reduction="sum", **names)

        return jax.vmap(loss)(labels).sum()

    labels, specs = np.stack([LABELS, LABELS[::-1]]), (P("data"), P(None, "model"), P(None, "data"))
    names = {"class_axis_name": "model", "batch_axis_name": "data"}
    step = lambda f: jax.jit(jax.grad(f))  # noqa: E731
    got = run("manual", total, (H, W, labels), specs, P(), names, transform=step)
    want = (2 * jax.nn.softmax(H @ W) - np.eye(16)[labels].sum(0)) @ W.T
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_a_loop_over_split_classes_that_could_hang_is_refused():
    def rolls(x):
        return lax.while_loop(lambda x: x[0] < x.max(), lambda x: jnp.roll(x, 1), x)[1]

    def op(h, w, **names):
        return jaxce.map_tokens(rolls, jaxce.LazyLogits(h, w), **names)

    names = {"class_axis_name": "model", "batch_axis_name": "data"}
    with pytest.raises(ValueError, match=r"while_loop over the classes.*outside your shard_map"):
        run("nested", op, (H, W), (P("data"), P(None, "model")), P("data"), names)


def test_devices_that_keep_different_tokens_all_finish():
    """In a process of its own, which a hang cannot take the other tests down with."""
    program = """
    import jax, jax.numpy as jnp, numpy as np, optax, jaxce
    from jax import P, lax
    from tests.meshes import make_mesh
    jax.config.update("jax_num_cpu_devices", 8)
    rng = np.random.default_rng(0)
    h, w = rng.standard_normal((16, 8), "float32"), rng.standard_normal((8, 32), "float32")
    kept = np.arange(16) < 8  # The second half of the devices keeps no token.
    y = np.where(kept, rng.integers(32, size=16), -100)

    # Along Auto axes that nobody names, the compiler puts collectives in every chunk.
    with jax.set_mesh(make_mesh((2, 2, 2), jax.sharding.AxisType.Auto, ("data", "fsdp", "model"))):
        args = jax.device_put((h, w, y), (P("data", "model"), P("fsdp", "model"), P("data")))
        got = jaxce.linear_cross_entropy(*args, batch_axis_name="data", chunk_size=2)
    want = optax.softmax_cross_entropy_with_integer_labels(h @ w, y.clip(0))
    np.testing.assert_allclose(got, kept * want, atol=1e-5)

    def rolls(x):  # Its trips differ between tokens, and each trip moves classes between devices.
        return lax.while_loop(lambda x: x[0] < x.max(), lambda x: jnp.roll(x, 1), x)[0]

    def doubles(x):  # It never ends on a row of zeros.
        return lax.while_loop(lambda x: jnp.abs(x).max() < 64, lambda x: 2 * x, x).max() ** 0

    with jax.set_mesh(make_mesh()):
        specs = P("data"), P(None, "model"), P("data")
        hidden, kernel, mask = jax.device_put((h, w, kept), specs)
        for function, want in [(rolls, (h @ w).max(1)), (doubles, 1)]:
            got = jaxce.map_tokens(function, jaxce.LazyLogits(hidden, kernel), mask=mask)
            np.testing.assert_allclose(got, kept * want, atol=1e-5)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1], timeout=200)


def test_a_jvp_of_forces_takes_a_fifth_of_the_memory_of_plain_code():
    """Compiled for a CPU and not run, on a million edges."""

    def message(weights, edge, sender, receiver):
        distance = jnp.linalg.norm(sender - receiver, axis=1, keepdims=True)
        return jnp.tanh(jnp.tanh(distance @ weights[:1]) @ weights)

    def ours(x, weights, senders, receivers):
        function = lambda *rows: message(weights, *rows)  # noqa: E731
        return graph.message_passing(function, senders, receivers, sender_nodes=x, receiver_nodes=x)

    def dense(x, weights, senders, receivers):
        messages = message(weights, None, x[senders], x[receivers])
        return jax.ops.segment_sum(messages, receivers, len(x))

    def temporaries(layer):
        def change_of_forces(x, *others):
            return jax.jvp(lambda x: jax.grad(energy(layer))(x, *others), (x,), (x,))[1]

        cpu = jax.NamedSharding(make_mesh((1, 1), AxisType.Auto), P())
        shapes = [((20_000, 3), "float32"), ((64, 64), "float32"), *2 * [((10**6,), "int32")]]
        types = [jax.ShapeDtypeStruct(*shape, sharding=cpu) for shape in shapes]
        compiled = jax.jit(change_of_forces).lower(*types).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(ours) < temporaries(dense) / 5
