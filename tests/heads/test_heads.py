"""The NNX and Linen heads, against Flax's dense layers and optax."""

import contextlib
import functools
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax import P
from jax.sharding import AxisType, Mesh

import jaxce
from tests.flax_nnx import needs_nnx, nnx
from tests.meshes import MODES, make_mesh, put, run

# Many tests here create or call a split head without a mesh, on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:SoftmaxHead ignores")

FEATURES, CLASSES, PADDED = 6, 10, 12
SPLIT = {"class_axis_name": "model", "batch_axis_name": "data", "pad_to_multiple_of": 4}
UNIFORM = jax.nn.initializers.uniform(1.0)  # Far quicker to compile than the default.
BIAS = {"use_bias": True, "bias_init": UNIFORM}

rng = np.random.default_rng(0)
HIDDEN = rng.normal(size=(4, 3, FEATURES)).astype("float32")
LABELS = np.array([[0, 9, -100], [3, 4, 5], [-100, -100, 8], [9, 1, 2]], "int32")
PARAMS = {
    "kernel": rng.normal(size=(FEATURES, PADDED)).astype("float32"),
    "bias": rng.normal(size=PADDED).astype("float32"),
}


class NNX:
    """Either head as two functions of a dict of arrays."""

    def __init__(self, num_classes=CLASSES, features=FEATURES, **fields):
        self.make = lambda: jaxce.nnx.SoftmaxHead(features, num_classes, rngs=nnx.Rngs(0), **fields)

    def init(self):
        return nnx.to_pure_dict(nnx.state(self.make()))

    def specs(self):
        return nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(jax.eval_shape(self.make))))

    @functools.cached_property
    def abstract(self):
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return jax.eval_shape(self.make)

    def apply(self, params, *args, method="__call__", **options):
        head = jax.tree.map_with_path(lambda path, _: params[path[0].name], self.abstract)
        return getattr(head, method)(*args, **options)


class Linen:
    def __init__(self, num_classes=CLASSES, features=FEATURES, **fields):
        self.head, self.features = jaxce.linen.SoftmaxHead(num_classes, **fields), features

    def variables(self):
        return self.head.init(jax.random.key(0), np.ones((2, self.features)), method="logits")

    def init(self):
        return {name: jax.tree.leaves(x)[0] for name, x in self.variables()["params"].items()}

    def specs(self):
        return nn.get_partition_spec(jax.eval_shape(self.variables))["params"]

    def apply(self, params, *args, **options):
        boxed = {"kernel": nn.Partitioned(params["kernel"], (None, "model"))}
        return self.head.apply({"params": params | boxed}, *args, **options)


def with_nnx(*values):
    return pytest.param(NNX, *values, marks=needs_nnx)


@pytest.fixture(params=[with_nnx(), Linen])
def Head(request):
    return request.param


def mesh_of(kinds):
    """A 2 x 4 mesh with axis types such as "Explicit Auto"."""
    plain = make_mesh()
    return Mesh(plain.devices, plain.axis_names, tuple(AxisType[k] for k in kinds.split()))


def dense_logits(params, hidden):
    return (hidden @ params["kernel"] + params["bias"][None, None])[..., :CLASSES]


@jax.jit
def optax_mean(logits):
    kept = LABELS != -100
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, LABELS * kept)
    return losses.mean(where=kept)


@jax.jit
def optax_value_and_gradients(*args):
    return jax.value_and_grad(lambda *args: optax_mean(dense_logits(*args)), (0, 1))(*args)


def assert_close(actual, expected):
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), actual, expected
    )


def test_a_head_with_a_cap_applies_it_everywhere_unless_a_call_overrides_it(Head):
    head, logits = (
        Head(use_bias=True, pad_to_multiple_of=4, soft_cap=2.0),
        dense_logits(PARAMS, HIDDEN),
    )
    assert head.init().keys() == PARAMS.keys()
    overrides = [({}, 2 * np.tanh(logits / 2)), ({"soft_cap": 1.0}, np.tanh(logits))]
    for options, want in [*overrides, ({"soft_cap": None}, logits)]:
        loss = head.apply(PARAMS, HIDDEN, LABELS, reduction="mean", **options)
        formed = head.apply(PARAMS, HIDDEN, method="logits", **options)
        assert_close((loss, formed[..., :CLASSES]), (optax_mean(want), want))
    lazy = head.apply(PARAMS, HIDDEN, method="lazy_logits")
    assert_close(lazy.materialize()[..., :CLASSES], overrides[0][1])


@pytest.mark.parametrize(("Head", "fsdp"), [with_nnx(None), (Linen, "data")])
@pytest.mark.parametrize("mode", MODES)
def test_loss_gradients_and_logits_in_every_mode(mode, Head, fsdp):
    head = Head(use_bias=True, hidden_axis_name=fsdp, **SPLIT)

    def op(params, hidden, labels):
        logits = head.apply(params, hidden, method="logits", soft_cap=2.0, temperature=0.5)
        return head.apply(params, hidden, labels, reduction="mean"), logits

    (loss, logits), gradients = run(
        mode,
        op,
        (PARAMS, HIDDEN, LABELS),
        ({"kernel": P(fsdp, "model"), "bias": P("model")}, P("data"), P("data")),
        (P(), P("data", None, "model")),
        {},
        transform=lambda f: jax.jit(jax.value_and_grad(f, (0, 1), has_aux=True)),
    )
    assert_close((loss, gradients), optax_value_and_gradients(PARAMS, HIDDEN))
    assert_close(logits[..., :CLASSES], 2 * np.tanh(dense_logits(PARAMS, HIDDEN) / 2) / 0.5)
    assert logits.shape[-1] == PADDED and np.isneginf(logits[..., CLASSES:]).all()


@pytest.mark.parametrize(
    ("Head", "mode"), [with_nnx("auto"), (Linen, "explicit"), (Linen, "manual")]
)
def test_lazy_logits_carry_the_heads_fields(Head, mode):
    head = Head(use_bias=True, **SPLIT)

    def op(params, hidden, labels):
        logits = head.apply(params, hidden, method="lazy_logits")
        return jaxce.softmax_cross_entropy(logits, labels, reduction="mean")

    specs = {"kernel": P(None, "model"), "bias": P("model")}, P("data"), P("data")
    step = lambda f: jax.jit(jax.value_and_grad(f, (0, 1)))  # noqa: E731
    got = run(mode, op, (PARAMS, HIDDEN, LABELS), specs, P(), {}, transform=step)
    assert_close(got, optax_value_and_gradients(PARAMS, HIDDEN))


def test_parameter_names_shapes_and_metadata(Head):
    assert jax.tree.map(jnp.shape, jax.eval_shape(Head().init)) == {"kernel": (FEATURES, CLASSES)}
    head = Head(use_bias=True, hidden_axis_name="data", param_dtype=jnp.bfloat16, **SPLIT)
    params = jax.eval_shape(head.init)
    assert jax.tree.map(jnp.shape, params) == {"kernel": (FEATURES, PADDED), "bias": (PADDED,)}
    assert {x.dtype.name for x in params.values()} == {"bfloat16"}
    assert head.specs() == {"kernel": P("data", "model"), "bias": P("model")}


@pytest.mark.parametrize(
    ("Head", "kinds"),
    [with_nnx("Explicit Auto"), with_nnx("Auto Auto"), (Linen, "Explicit Explicit")],
)
def test_parameters_are_created_split_and_do_not_depend_on_the_mesh(Head, kinds):
    head = Head(hidden_axis_name="data", kernel_init=UNIFORM, **SPLIT, **BIAS)
    with jax.set_mesh(mesh_of(kinds)):
        params = head.init()
    shards = {name: x.addressable_shards[0].data.shape for name, x in params.items()}
    assert shards == {"kernel": (FEATURES // 2, PADDED // 4), "bias": (PADDED // 4,)}
    for name, unpadded in Head(kernel_init=UNIFORM, **BIAS).init().items():
        np.testing.assert_array_equal(np.asarray(params[name])[..., :CLASSES], unpadded)
        assert not np.asarray(params[name])[..., CLASSES:].any()


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_no_device_draws_the_whole_kernel(Head, kind):
    head = Head(4093, 256, pad_to_multiple_of=8, class_axis_name="model")
    with jax.set_mesh(make_mesh((1, 8), kind)):
        memory = jax.jit(head.init).lower().compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 4096 * 256 * 4


@needs_nnx
def test_an_nnx_linear_checkpoint_loads():
    linear = nnx.Linear(FEATURES, CLASSES, rngs=nnx.Rngs(1), **BIAS)
    twin = jaxce.nnx.SoftmaxHead(FEATURES, CLASSES, rngs=nnx.Rngs(1), **BIAS)
    assert jax.tree.structure(nnx.state(twin)) == jax.tree.structure(nnx.state(linear))
    assert_close(nnx.state(twin), nnx.state(linear))
    head = NNX(use_bias=True).abstract
    nnx.update(head, nnx.state(linear))
    assert_close(head.logits(HIDDEN), linear(HIDDEN))
    assert_close(head(HIDDEN, LABELS, reduction="mean"), optax_mean(linear(HIDDEN)))


def test_a_linen_dense_checkpoint_loads():
    dense, head = nn.Dense(CLASSES, use_bias=True), jaxce.linen.SoftmaxHead(CLASSES, use_bias=True)
    variables = dense.init(jax.random.key(1), HIDDEN)
    assert_close(head.init(jax.random.key(1), HIDDEN, LABELS), variables)
    logits = dense.apply(variables, HIDDEN)
    assert_close(head.apply(variables, HIDDEN, method="logits"), logits)
    assert_close(head.apply(variables, HIDDEN, LABELS, reduction="mean"), optax_mean(logits))


def test_a_linen_model_may_call_both_methods():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, hidden):
            head = jaxce.linen.SoftmaxHead(CLASSES, kernel_init=UNIFORM, name="out")
            return head(hidden, LABELS, reduction="mean"), head.logits(hidden)

    (loss, logits), variables = Model().init_with_output(jax.random.key(0), HIDDEN)
    assert jax.tree.map(jnp.shape, variables) == {"params": {"out": {"kernel": (6, CLASSES)}}}
    assert_close(loss, optax_mean(logits))


def test_a_linen_initializer_keeps_its_own_partitioning():
    ones = jax.nn.initializers.ones
    linen = Linen(kernel_init=nn.with_logical_partitioning(ones, ("embed", "vocab")), **SPLIT)
    assert linen.specs() == {"kernel": P("embed", "vocab")}


@needs_nnx
def test_an_nnx_initializer_keeps_its_own_partitioning():
    ones = jax.nn.initializers.ones
    head = NNX(kernel_init=nnx.with_partitioning(ones, ("data", "model")), **SPLIT)
    with jax.set_mesh(make_mesh()):
        assert head.specs() == {"kernel": P("data", "model")}
        assert head.init()["kernel"].sum() == FEATURES * CLASSES


def test_dtype_rounds_the_operands_and_not_the_logits(Head):
    head = Head(use_bias=True, pad_to_multiple_of=4, dtype=jnp.bfloat16)
    kernel, hidden = (x.astype(jnp.bfloat16).astype("float32") for x in (PARAMS["kernel"], HIDDEN))
    expected = dense_logits(PARAMS | {"kernel": kernel}, hidden)
    assert_close(head.apply(PARAMS, HIDDEN, method="logits")[..., :CLASSES], expected)
    assert_close(head.apply(PARAMS, HIDDEN, LABELS, reduction="mean"), optax_mean(expected))


def test_options_reach_the_loss_and_smoothing_skips_the_padding():
    head, labels = Linen(use_bias=True, **SPLIT), np.maximum(LABELS, 0)
    options = {
        "label_smoothing": 0.2,
        "extras": "prediction",
        "mesh": make_mesh(kind=AxisType.Auto),
    }
    loss, extras = head.apply(PARAMS, HIDDEN, labels, **options)
    logits = dense_logits(PARAMS, HIDDEN)
    assert_close(loss, optax.softmax_cross_entropy(logits, 0.8 * np.eye(CLASSES)[labels] + 0.02))
    np.testing.assert_array_equal(extras.prediction, logits.argmax(-1))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@needs_nnx
def test_training_keeps_the_parameters_split_and_the_padding_zero(kind):
    @nnx.jit
    def step(head, optimizer, hidden, labels):
        loss, gradients = nnx.value_and_grad(lambda h: h(hidden, labels, reduction="mean"))(head)
        optimizer.update(head, gradients)
        return loss

    with jax.set_mesh(mesh := make_mesh(kind=kind)):
        head = NNX(hidden_axis_name="data", kernel_init=UNIFORM, **SPLIT).make()
        optimizer = nnx.Optimizer(head, optax.adamw(0.1), wrt=nnx.Param)
        batch = put(mesh, (HIDDEN, LABELS), (P("data"), P("data")))
        first, second = (float(step(head, optimizer, *batch)) for _ in range(2))
    assert second < first
    assert head.kernel[...].sharding.spec == P("data", "model")
    assert not np.asarray(head.kernel[...])[:, CLASSES:].any()


@needs_nnx
@pytest.mark.parametrize("kinds", [None, "Explicit Auto", "Auto Explicit"])
def test_adam_runs_where_flax_cannot_split_its_state(kinds):
    with jax.set_mesh(mesh_of(kinds)) if kinds else contextlib.nullcontext():
        head = NNX(kernel_init=UNIFORM, **SPLIT, **BIAS).make()
        before = np.asarray(head.kernel[...])
        optimizer = nnx.Optimizer(head, optax.adam(0.1), wrt=nnx.Param)
        optimizer.update(head, jax.tree.map(jnp.ones_like, nnx.state(head)))
    # Adam's first step is the learning rate, against the gradient's sign.
    assert_close(np.asarray(head.kernel[...]), before - 0.1)


@needs_nnx
def test_adam_state_made_under_jit_is_split():
    @nnx.jit
    def create():
        head = NNX(kernel_init=UNIFORM, **SPLIT).make()
        return nnx.Optimizer(head, optax.adam(0.1), wrt=nnx.Param)

    with jax.set_mesh(make_mesh(kind=AxisType.Auto)):
        moments = [x for x in jax.tree.leaves(nnx.state(create())) if x.ndim]
    assert [x.addressable_shards[0].data.shape for x in moments] == [(FEATURES, PADDED // 4)] * 2


@pytest.mark.parametrize(("method", "labels"), [("__call__", [LABELS]), ("logits", [])])
@pytest.mark.parametrize("name", ["class_axis_name", "batch_axis_name"])
def test_dropping_an_axis_name_warns_if_there_are_several_devices(Head, name, method, labels):
    head = Head(PADDED, **{name: "model"})

    def trace():
        jax.eval_shape(lambda: head.apply(PARAMS, HIDDEN, *labels, method=method))

    with mock.patch("jax.device_count", return_value=2):
        with pytest.warns(UserWarning, match=f"{name}='model'.*set_mesh"):
            trace()
        with warnings.catch_warnings(action="error"), jax.set_mesh(make_mesh()):
            trace()
    with mock.patch("jax.device_count", return_value=1), warnings.catch_warnings(action="error"):
        trace()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"class_axis_name": "model"}, r"10 classes.*'model' \(size 4\).*pad_to_multiple_of.* 4"),
        ({"class_axis_name": "vocab"}, "class_axis_name names mesh axis 'vocab'"),
        ({"hidden_axis_name": "model"}, r"6 features.*'model' \(size 4\)"),
        ({"hidden_axis_name": "data", "class_axis_name": "data"}, "both name mesh axis 'data'"),
        ({"num_classes": 0}, "num_classes must be at least 1"),
        ({"pad_to_multiple_of": 0}, "pad_to_multiple_of must be at least 1"),
    ],
)
def test_bad_fields_are_refused(Head, fields, message):
    with jax.set_mesh(make_mesh()), pytest.raises(ValueError, match=message):
        Head(**fields).init()


def test_bad_calls_are_refused(Head):
    head = Head(use_bias=True, pad_to_multiple_of=4)
    with pytest.raises(ValueError, match=r"12 columns.*num_classes=10.*has 10"):
        Head(use_bias=True).apply(PARAMS, HIDDEN, LABELS)
    with pytest.raises(ValueError, match=r"hidden must have shape \[\.\.\., 6\]"):
        head.apply(PARAMS, HIDDEN[..., :5], method="logits")
    with pytest.raises(ValueError, match="temperature"):
        head.apply(PARAMS, HIDDEN, method="logits", temperature=0.0)
    with pytest.raises(ValueError, match="labels"):
        head.apply(PARAMS, HIDDEN, np.full_like(LABELS, CLASSES))  # A padding column.


@needs_nnx
def test_a_call_overrides_the_axis_name_in_every_check():
    head = jaxce.nnx.SoftmaxHead(FEATURES, PADDED, class_axis_name="model", rngs=nnx.Rngs(0))
    losses = optax.softmax_cross_entropy_with_integer_labels(HIDDEN @ head.kernel[...], LABELS % 4)
    with jax.set_mesh(make_mesh((2,), AxisType.Auto, ("x",))):
        got = jax.jit(lambda hidden: head(hidden, LABELS % 4, class_axis_name="x"))(HIDDEN)
    np.testing.assert_allclose(got, losses, rtol=1e-5)
    with pytest.raises(TypeError, match="num_classes belongs to the head"):
        head(HIDDEN, LABELS, num_classes=3)


@pytest.mark.usefixtures("x64")
@needs_nnx
def test_logits_take_their_dtype_from_the_operands():
    head = jaxce.nnx.SoftmaxHead(FEATURES, CLASSES, kernel_init=UNIFORM, rngs=nnx.Rngs(0))
    assert jax.eval_shape(head.logits, HIDDEN).dtype == jnp.float32
    head.dtype = jnp.int32
    with pytest.raises(TypeError, match="dtype must be floating"):
        head.logits(HIDDEN)
