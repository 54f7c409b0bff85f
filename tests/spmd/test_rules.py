"""The sharding rules against Paddle's, and where they differ on purpose."""

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxce import spmd
from tests import meshes, recorded

MESH = AbstractMesh((2, 3), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)


def operand(shape, *spec, dtype="float32", mesh=MESH):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def as_spec(mapping):
    return P(*(None if dim == -1 else "ab"[dim] for dim in mapping))


def is_ours(case):
    """Leaves out inputs inferred from outputs, and partial sums."""
    options = case["options"]
    forward = options["method"] == "infer_forward" or options["rule"] == "label_smooth"
    return forward and not any(case["inputs"]["given_partial"])


def apply_rule(case, mappings):
    """Our layout for one recorded row, with the outputs in Paddle's order."""
    options, shapes = case["options"], case["inputs"]["shapes"]
    hard = "cross_entropy" in options["rule"] and not options.get("soft_label")
    operands = [
        operand(shapes[name], *as_spec(m), dtype="int32" if hard and name == "label" else "float32")
        for name, m in zip(case["inputs"]["given"], mappings, strict=True)
    ]
    if "cross_entropy" in options["rule"]:
        layout = spmd.cross_entropy_rule(*operands, axis=options.get("axis", -1))
        loss, softmax = layout.outputs
        # With soft labels Paddle's loss keeps a last axis of length 1.
        return layout.inputs, (softmax, loss if hard else P(*loss, None))
    rule = {
        ("label_smooth", "infer_forward"): spmd.label_smooth_rule,
        ("label_smooth", "infer_backward"): spmd.label_smooth_grad_rule,
    }.get((options["rule"], options["method"]), spmd.elementwise_rule)
    layout = rule(*operands)
    return layout.inputs, layout.outputs


@pytest.mark.parametrize(
    "case", list(filter(is_ours, recorded.load("spmd_rules"))), ids=lambda case: case["name"]
)
def test_rules_match_paddle(case):
    rows = [
        row
        for row in case["outputs"]["rows"]
        if not row.get("shards_size_one_axis")
        and row.get("error") in (None, "axis_on_two_mesh_dims")
    ]
    assert rows
    for row in rows:
        if "error" in row:
            with pytest.raises(ValueError, match="along the same dimension"):
                apply_rule(case, row["given"])
        else:
            inputs = tuple(as_spec(mapping) for mapping in row["inputs"] if mapping)
            assert apply_rule(case, row["given"]) == (inputs, tuple(map(as_spec, row["outputs"])))


def test_classes_stay_split_with_soft_labels_and_on_any_axis():
    soft = spmd.cross_entropy_rule(operand((6, 12), "a", "b"), operand((6, 12)))
    assert soft == spmd.Layout((P("a", "b"), P("a", "b")), (P("a"), P("a", "b")))
    labels = operand((12,), "b", dtype="int32")
    first = spmd.cross_entropy_rule(operand((6, 12), "a"), labels, axis=0)
    assert first == spmd.Layout((P("a", "b"), P("b")), (P("b"), P("a", "b")))


def test_a_mesh_axis_stays_where_it_first_appears():
    layout = spmd.elementwise_rule(operand((6, 6), None, "a"), operand((6, 6), "a", None))
    assert layout == spmd.Layout((P(None, "a"),) * 2, (P(None, "a"),))


def test_a_dimension_keeps_those_of_its_mesh_axes_that_are_free():
    layout = spmd.elementwise_rule(operand((6, 6), "b"), operand((6, 6), None, ("a", "b")))
    assert layout.outputs == (P("b", "a"),)


def test_the_prior_gives_way_where_an_elementwise_operand_conflicts():
    labels, prior = operand((6, 12), "a", "b"), operand((12,), "a")
    assert spmd.label_smooth_rule(labels, prior).inputs == (P("a", "b"), P("b"))
    with pytest.raises(ValueError, match="operand 0 is split over mesh axis 'b' and operand 1"):
        spmd.elementwise_rule(labels, prior)


def test_the_linear_rule_gathers_features_and_favours_classes():
    labels = operand((6,), dtype="int32")
    layout = spmd.linear_cross_entropy_rule(
        operand((6, 6), "a", "b"), operand((6, 12), "b", "a"), labels
    )
    assert layout == spmd.Layout((P(None, None), P(None, "a"), P(None)), (P(None),))


def test_operands_may_be_arrays_tracers_lists_or_scalars():
    x = meshes.put(meshes.make_mesh(), np.ones((2, 4), "float32"), P("data"))
    seen = [spmd.elementwise_rule(x, [1, 2, 3, 4], np.ones((1, 1)), 2.0)]
    jax.eval_shape(lambda x: seen.append(spmd.elementwise_rule(x, [1] * 4, [[1]], 2.0)), x)
    rows = P("data", None)
    assert seen == [spmd.Layout((rows, P(None), P(None, None), P()), (rows,))] * 2


OTHER_MESH = AbstractMesh((3, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)


@pytest.mark.parametrize(
    ("rule", "operands", "error", "message"),
    [
        (spmd.elementwise_rule, [], TypeError, "at least one operand"),
        (spmd.elementwise_rule, [P("a")], TypeError, "operand 0 must be an array"),
        (spmd.elementwise_rule, [operand((2,)), operand((3,))], ValueError, r"\(2,\), \(3,\)"),
        (
            spmd.elementwise_rule,
            [operand((6,), "a"), operand((6,), "a", mesh=OTHER_MESH)],
            ValueError,
            "share one mesh",
        ),
        (spmd.label_smooth_rule, [operand(())], ValueError, "labels must have shape"),
        (spmd.label_smooth_rule, [operand((6,)), operand((1, 6))], ValueError, "prior must"),
        (spmd.label_smooth_rule, [operand((1, 6)), operand((2, 6))], ValueError, "prior must"),
    ],
)
def test_bad_operands_are_refused(rule, operands, error, message):
    with pytest.raises(error, match=message):
        rule(*operands)
