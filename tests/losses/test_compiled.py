"""What the losses compile to: collectives, matrix products, memory and saved arrays."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxce
from tests.meshes import make_mesh

TOKENS, FEATURES, CLASSES = 512, 24, 4096
each_kind = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
NAMES = {"class_axis_name": "model", "batch_axis_name": "data"}


def compile_step(loss, mesh, *operands, dtype="float32"):
    """Value and gradient of `loss(*floats, labels)`. Each operand is a shape and a spec."""
    dtypes = [dtype] * (len(operands) - 1) + ["int32"]
    args = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))
        for (shape, spec), dtype in zip(operands, dtypes, strict=True)
    ]
    with jax.set_mesh(mesh):
        return jax.jit(jax.value_and_grad(loss, range(len(args) - 1))).lower(*args).compile()


def mapped_loss(hidden, kernel, labels, **options):
    """`linear_cross_entropy`, as a function of the caller's."""
    logits, nll = jaxce.LazyLogits(hidden, kernel), lambda x, label: jax.nn.logsumexp(x) - x[label]
    return jaxce.map_tokens(nll, logits, labels, mask=labels >= 0, **options)


each_spelling = pytest.mark.parametrize("op", [jaxce.linear_cross_entropy, mapped_loss])


def head(tokens=TOKENS, classes=CLASSES, kernel=P(None, "model")):  # noqa: B008
    return ((tokens, FEATURES), P("data")), ((FEATURES, classes), kernel), ((tokens,), P("data"))


@each_kind
@pytest.mark.parametrize("shape", [(1, 8), (2, 4)])
def test_the_logits_loss_makes_two_all_reduces_and_one_for_the_batch(kind, shape):
    options = {"label_smoothing": 0.1, "z_loss": 1e-4, "class_weights": np.ones(CLASSES)}
    loss = functools.partial(jaxce.softmax_cross_entropy, reduction="mean", **options, **NAMES)
    operands = ((TOKENS, CLASSES), P("data", "model")), ((TOKENS,), P("data"))
    found = jaxce.spmd.collectives(compile_step(loss, make_mesh(shape, kind), *operands))
    per_token = 4 * TOKENS // shape[0]
    assert {c.kind for c in found} == {"all-reduce"}
    *others, sums = sorted(c.bytes for c in found)
    assert others == [8] * (shape[0] > 1) + [per_token]
    assert sums in (3 * per_token, 4 * per_token)  # The label's class weight may be among them.


@each_spelling
@pytest.mark.parametrize(
    ("kind", "reduction", "fsdp"),
    [
        (AxisType.Explicit, "mean", None),
        (AxisType.Explicit, "none", "data"),
        (AxisType.Auto, "mean", "data"),
        (AxisType.Auto, "none", None),
    ],
)
def test_the_fused_loss_moves_no_logits_or_kernel_in_its_loops(op, kind, reduction, fsdp):
    def loss(*args):
        return op(*args, reduction=reduction, chunk_size=64, **NAMES).sum()

    compiled = compile_step(loss, make_mesh(kind=kind), *head(kernel=P(fsdp, "model")))
    found = jaxce.spmd.collectives(compiled)
    shard, hidden = 4 * FEATURES * CLASSES // 4, 4 * FEATURES * TOKENS // 2
    passes, in_loop = 1 if reduction == "mean" else 2, sum(c.bytes for c in found if c.in_loop)
    if op is mapped_loss:  # The compiler sums the hidden states' gradient a chunk at a time.
        assert in_loop <= (FEATURES + 6) * 4 * 64
    else:
        assert in_loop == passes * 3 * 4 * 64
    assert [c.bytes for c in found if c.kind == "all-gather"] == [shard] * bool(fsdp)
    summed = sum(c.bytes for c in found if c.kind != "all-gather")
    assert summed <= shard + hidden + 4 * 4 * TOKENS


@each_spelling
def test_tokens_stay_on_their_devices_when_the_batch_axis_is_not_named(op):
    loss = functools.partial(op, reduction="mean", chunk_size=64, class_axis_name="model")
    found = jaxce.spmd.collectives(compile_step(loss, make_mesh(kind=AxisType.Auto), *head()))
    # `map_tokens` gathers one position from each device, to find a token that is kept.
    assert {c.kind for c in found if c.bytes > 8 * (op is mapped_loss)} == {"all-reduce"}


@pytest.mark.parametrize(
    ("options", "argnums", "products"),
    [
        ({"reduction": "mean"}, (), 1),
        ({"reduction": "mean"}, (0,), 2),
        ({"reduction": "mean", "extras": ("entropy", "prediction"), "z_loss": 1e-4}, (0, 1, 2), 3),
        ({"reduction": "sum", "mask": True}, (0, 1, 2, 3), 3),
        ({"reduction": "sum"}, (0, 1, 2, 3), 4),  # One more finds which weights of 0 have a loss.
        ({"reduction": "none"}, (0,), 2),
        ({"reduction": "none"}, (0, 2), 3),
        ({"reduction": "none"}, (0, 1, 2), 4),
        ({"reduction": "none", "chunk_size": 32, "soft_cap": 9}, (0, 1, 2), 3),
    ],
)
def test_matrix_products(options, argnums, products):
    def loss(hidden, kernel, bias, weights, labels):
        result = jaxce.linear_cross_entropy(
            hidden, kernel, labels, bias=bias, weights=weights, **{"chunk_size": 8} | options
        )
        return (result[0].sum(), result[1]) if "extras" in options else (result.sum(), None)

    args = [jnp.ones(shape) for shape in [(32, 4), (4, 16), 16, 32]] + [jnp.ones(32, int)]
    function = jax.value_and_grad(loss, argnums, has_aux=True) if argnums else loss
    assert jax.jit(function).lower(*args).as_text().count("stablehlo.dot_general") == products


def test_chunks_of_ignored_tokens_are_skipped(monkeypatch):
    products, dot = [], jax.lax.dot

    def counted(*args, **kwargs):
        jax.debug.callback(lambda: products.append(1))
        return dot(*args, **kwargs)

    monkeypatch.setattr(jax.lax, "dot", counted)
    labels = np.where(np.arange(44) % 4, -100, 0)
    jaxce.linear_cross_entropy(np.ones((44, 5)), np.ones((5, 7)), labels, chunk_size=4)
    jax.effects_barrier()
    assert len(products) == 3  # For 11 kept tokens.


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_logits_loss_needs_no_array_of_their_size(dtype, smoothing):
    loss = functools.partial(
        jaxce.softmax_cross_entropy, label_smoothing=smoothing, reduction="mean"
    )
    operands = ((2048, 32_768), P()), ((2048,), P())
    memory = compile_step(loss, make_mesh((1, 1)), *operands, dtype=dtype).memory_analysis()
    assert memory.temp_size_in_bytes <= 0.02 * 4 * 2048 * 32_768


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_fused_loss_grows_with_the_hidden_states_not_the_logits(reduction):
    def temporaries(tokens):
        loss = lambda *a: jaxce.linear_cross_entropy(*a, reduction=reduction).sum()  # noqa: E731
        compiled = compile_step(loss, make_mesh((1, 1)), *head(tokens, 32_768))
        return compiled.memory_analysis().temp_size_in_bytes

    small = temporaries(4096)
    assert small <= 136 * 2**20  # The logits take 512 MiB.
    assert temporaries(40_960) - small <= 4 * 4 * 40_960 * FEATURES


@pytest.mark.parametrize(
    ("loss", "allowed"), [(jaxce.softmax_cross_entropy, 1), (jaxce.probability_cross_entropy, 0)]
)
def test_nothing_of_the_scores_size_is_saved_but_the_logits(loss, allowed):
    _, pull = jax.vjp(lambda x: loss(x, np.zeros(8, int)), jnp.ones((8, 64)))
    assert sum(x.size >= 8 * 64 for x in jax.tree.leaves(pull)) == allowed


@pytest.mark.parametrize(("chunk_size", "saved"), [(None, 0), (7, 0), (8, 1)])
def test_the_fused_loss_saves_its_logits_only_if_the_caller_allows_one_chunk(chunk_size, saved):
    loss = functools.partial(jaxce.linear_cross_entropy, labels=[0] * 8, chunk_size=chunk_size)
    residuals = jax.eval_shape(lambda *a: jax.vjp(loss, *a)[1], np.ones((8, 2)), np.ones((2, 64)))
    assert sum(x.size >= 8 * 64 for x in jax.tree.leaves(residuals)) == saved


def test_with_very_many_classes_the_default_chunk_shrinks():
    loss = functools.partial(jaxce.linear_cross_entropy, reduction="mean")
    memory = compile_step(loss, make_mesh((1, 1)), *head(4096, 2**20)).memory_analysis()
    assert memory.temp_size_in_bytes <= 4 * 2**20 * 128  # The logits of 128 tokens.


def test_distillation_from_a_frozen_teacher_takes_four_products():
    def loss(student, teacher):
        options = {"hard_weight": 0.5, "temperature": 2, "reduction": "mean", "chunk_size": 8}
        return jaxce.distillation_loss(student, teacher, np.zeros(32, int), **options)

    lazy = jaxce.LazyLogits(np.ones((32, 4)), np.ones((4, 16)))
    text = jax.jit(jax.value_and_grad(loss)).lower(lazy, lazy).as_text()
    assert text.count("stablehlo.dot_general") == 4


def test_a_frozen_kernel_under_an_adapter_has_no_gradient_or_sum():
    def loss(a, b, hidden, kernel, labels):
        frozen = jax.lax.stop_gradient((hidden, kernel))
        logits = jaxce.LazyLogits(*frozen, low_rank=(a, b))
        return jaxce.softmax_cross_entropy(logits, labels, reduction="mean", chunk_size=8)

    adapter = ((FEATURES, 2), P()), ((2, CLASSES), P(None, "model"))
    compiled, shard = compile_step(loss, make_mesh(), *adapter, *head(32)), FEATURES * CLASSES
    assert sum(c.bytes for c in jaxce.spmd.collectives(compiled)) < shard / 8
    assert compiled.memory_analysis().temp_size_in_bytes < shard


OTHER_OPS = {
    "jsd": lambda student, teacher, _: jaxce.distillation_loss(
        student, jax.lax.stop_gradient(teacher), divergence="jsd", reduction="mean"
    ),
    "log_probs": lambda student, _, ids: jaxce.log_probs(student, ids).sum(),
    "top_k": lambda student, *_: jaxce.top_k(student, 64)[0].sum(),
}


@pytest.mark.parametrize("name", OTHER_OPS)
def test_the_other_ops_hold_a_chunk_and_gather_no_classes(name):
    def loss(hidden, kernel, teacher_hidden, teacher_kernel, ids):
        teacher = jaxce.LazyLogits(teacher_hidden, teacher_kernel)
        return OTHER_OPS[name](jaxce.LazyLogits(hidden, kernel), teacher, ids)

    operands = ((16_384, 256), P("data")), ((256, 131_072), P(None, "model"))
    compiled = compile_step(loss, make_mesh(), *operands, *operands, ((16_384, 64), P("data")))
    assert compiled.memory_analysis().temp_size_in_bytes <= 384 * 2**20  # The logits take 1,024.
    found = jaxce.spmd.collectives(compiled)
    assert {c.kind for c in found} == {"all-reduce"}
    assert max(c.bytes for c in found if c.in_loop) <= 2**21  # A chunk's logits take 2**25 or more.


@pytest.mark.parametrize(("tokens", "dtype"), [(16_001, "float32"), (32_768, "bfloat16")])
@pytest.mark.parametrize("name", OTHER_OPS)
def test_the_gradient_to_an_array_of_logits_needs_no_second_array(name, tokens, dtype):
    logits = (tokens, 32_768), P()
    operands = logits, logits, ((tokens, 8), P())
    compiled = compile_step(OTHER_OPS[name], make_mesh((1, 1)), *operands, dtype=dtype)
    # The logits take 2 GiB. A CPU must form a bfloat16 gradient as integers, and then copy it.
    allowed = 2**29 + 2**31 * (dtype == "bfloat16")
    assert compiled.memory_analysis().temp_size_in_bytes <= allowed


@each_kind
def test_materialize_splits_the_logits_as_the_ops_do(kind):
    mesh, lazy = make_mesh(kind=kind), jaxce.LazyLogits(np.ones((8, 4)), np.ones((4, 16)), **NAMES)
    with jax.set_mesh(mesh):
        assert jax.jit(jaxce.LazyLogits.materialize)(lazy).sharding.spec == P("data", "model")
        single = dataclasses.replace(lazy, hidden=np.ones(4))
        assert jax.jit(jaxce.LazyLogits.materialize)(single).sharding.spec == P("model")
