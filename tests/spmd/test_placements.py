"""For every placement of its operands, a loss's result is split as its rule says, or both raise."""

import functools
import itertools

import jax
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxce
from jaxce import spmd

MESH = AbstractMesh((2, 4), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)


def placements(shape, dtype="float32"):
    """An operand in each way that the mesh can split it."""
    entries = [(), ("a",), ("b",), ("a", "b"), ("b", "a")]
    for spec in itertools.product(*(entries if n > 1 else [()] for n in shape)):
        if len(axes := sum(spec, ())) == len(set(axes)):
            sharding = NamedSharding(MESH, P(*(entry or None for entry in spec)))
            yield jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def loss_and_softmax(logits, labels, axis=-1):
    loss, extras = jaxce.softmax_cross_entropy(logits, labels, axis=axis, extras="softmax")
    return loss, extras.softmax


def label_smooth(labels, prior=None):
    return jaxce.label_smooth(labels, prior=prior)


def label_smooth_gradient(out_grad):
    return jax.vjp(jaxce.label_smooth, out_grad)[1](out_grad)


DENSE, IDS = ((8, 16),), ((8,), "int32")
OPS = {
    "hard": (loss_and_softmax, spmd.cross_entropy_rule, DENSE, IDS),
    "soft": (loss_and_softmax, spmd.cross_entropy_rule, DENSE, DENSE),
    "classes first": (
        functools.partial(loss_and_softmax, axis=0),
        functools.partial(spmd.cross_entropy_rule, axis=0),
        DENSE,
        ((1, 16), "int32"),
    ),
    "probabilities, hard": (jaxce.probability_cross_entropy, spmd.cross_entropy_rule, DENSE, IDS),
    "probabilities, soft": (jaxce.probability_cross_entropy, spmd.cross_entropy_rule, DENSE, DENSE),
    "linear": (jaxce.linear_cross_entropy, spmd.linear_cross_entropy_rule, DENSE, ((16, 24),), IDS),
    "label_smooth": (label_smooth, spmd.label_smooth_rule, DENSE),
    "label_smooth, prior": (label_smooth, spmd.label_smooth_rule, DENSE, ((16,),)),
    "label_smooth, prior row": (label_smooth, spmd.label_smooth_rule, DENSE, ((1, 16),)),
    "label_smooth, prior matrix": (label_smooth, spmd.label_smooth_rule, DENSE, DENSE),
    "label_smooth, gradient": (label_smooth_gradient, spmd.label_smooth_grad_rule, DENSE),
}


@pytest.mark.parametrize("name", OPS)
def test_results_are_split_as_the_rule_says(name):
    op, rule, *types = OPS[name]
    for operands in itertools.product(*(placements(*each) for each in types)):
        try:
            expected = rule(*operands).outputs
        except ValueError:
            with pytest.raises(ValueError, match="along the same dimension"):
                jax.eval_shape(op, *operands)
        else:
            found = tuple(x.sharding.spec for x in jax.tree.leaves(jax.eval_shape(op, *operands)))
            assert found == expected[: len(found)], [x.sharding.spec for x in operands]
