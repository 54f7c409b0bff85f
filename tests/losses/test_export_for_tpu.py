"""Every op on logits lowers for a TPU, with its gradients. That takes no TPU and no libtpu."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P

import jaxce
from tests.meshes import make_mesh

OPS = {
    "mean": functools.partial(jaxce.softmax_cross_entropy, reduction="mean"),
    "each token": functools.partial(jaxce.softmax_cross_entropy, soft_cap=5.0, label_smoothing=0.1),
    "distillation": lambda x, labels, **options: jaxce.distillation_loss(
        x, jax.lax.stop_gradient(x), labels, hard_weight=0.5, **options
    ),
    "log_probs": lambda x, labels, **options: jaxce.log_probs(x, labels[:, None], **options),
    "map_tokens": lambda x, labels, **options: jaxce.map_tokens(
        lambda row, label: jax.nn.log_softmax(row)[label], x, labels, mask=labels >= 0, **options
    ),
    "sample": lambda x, labels, **options: jaxce.sample(jax.random.key(0), x, top_p=0.9, **options)[
        0
    ],
    "top_k": lambda x, labels, **options: jaxce.top_k(x, 3, **options)[0],
}


def lowered_for_tpu(function, *operands):
    """The text of the value and gradients. An operand is a shape and a spec; labels are last."""
    mesh = make_mesh((2, 2))
    dtypes = [*["bfloat16"] * (len(operands) - 1), "int32"]
    types = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))
        for (shape, spec), dtype in zip(operands, dtypes, strict=True)
    ]
    step = jax.value_and_grad(lambda *x: function(*x).sum(), range(len(types) - 1))
    with jax.set_mesh(mesh):
        exported = jax.export.export(jax.jit(step), platforms=["tpu"])(*types)
    assert [x.shape for x in exported.out_avals] == [(), *(x.shape for x in types[:-1])]
    return exported.mlir_module()


@pytest.mark.parametrize(
    ("rows", "classes", "storage_dtype"),
    [(None, 256, None), ("data", 256, jnp.bfloat16), ("data", 6, None)],
    ids=["tensor", "FSDP, many classes, stored", "FSDP, few classes"],
)
@pytest.mark.parametrize("op", OPS)
def test_on_lazy_logits(op, rows, classes, storage_dtype):
    def function(hidden, kernel, labels):
        logits = jaxce.LazyLogits(hidden, kernel, storage_dtype=storage_dtype)
        return OPS[op](logits, labels, chunk_size=4)

    text = lowered_for_tpu(
        function, ((16, 8), P("data")), ((8, classes), P(rows, "model")), ((16,), P("data"))
    )
    assert "stablehlo.while" in text  # The loop over chunks.


ON_ARRAYS = OPS | {
    "probabilities": jaxce.probability_cross_entropy,
    "label_smooth": lambda x, labels: jaxce.label_smooth(x),
}


@pytest.mark.parametrize("op", ON_ARRAYS)
def test_on_an_array(op):
    lowered_for_tpu(ON_ARRAYS[op], ((16, 32), P("data", "model")), ((16,), P("data")))
