"""Bad input is refused with a message that says what to change."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from jaxce import graph
from tests.meshes import make_mesh

GOOD = {"x": np.ones((4, 2)), "y": np.ones((3, 2)), "senders": [0, 1, 2], "receivers": [1, 1, 0]}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"senders": [0, 4, 2]}, ValueError, r"senders must be in \[0, 4\).*got 4"),
        ({"senders": [0, -1, 2]}, ValueError, r"senders must be in \[0, 4\).*got -1"),
        ({"senders": [0, 2**32, 2]}, ValueError, "got 4294967296"),
        ({"x": np.ones((0, 2)), "out_size": 2}, ValueError, r"senders must be in \[0, 0\)"),
        ({"senders": [0.0, 1.0, 2.0]}, TypeError, "senders must hold integer node ids"),
        ({"receivers": [True, True, False]}, TypeError, "receivers must hold integer node ids"),
        ({"senders": [0, 1]}, ValueError, "senders must have a row for each of the 3 edges"),
        ({"receivers": [[1, 1, 0]]}, ValueError, r"receivers must have shape \[edges\]"),
        ({"y": np.ones((1, 2))}, ValueError, "y must have a row for each of the 3 edges"),
        ({"y": 2.0}, ValueError, "y must have a row for each of the 3 edges"),
        ({"y": None}, TypeError, "y must be an array"),
        ({"x": 1.0}, ValueError, r"x must have shape \[nodes, \.\.\.\]"),
        ({"y": np.ones((3, 5))}, ValueError, r"x of shape \(4, 2\) and y of shape \(3, 5\)"),
        ({"message_op": "dot"}, ValueError, "message_op must be one of 'add'"),
        ({"reduce_op": None}, ValueError, "reduce_op must be one of 'sum'"),
        ({"ties": "first"}, ValueError, "ties must be one of 'split', 'all'"),
        ({"implementation": "fast"}, ValueError, "implementation must be one of"),
        ({"out_size": -1}, ValueError, "out_size must be at least 0"),
        ({"out_size": 2.0}, TypeError, "out_size must be an integer"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be at least 1"),
        ({"edge_axis_name": "data"}, ValueError, "there is no mesh"),
    ],
)
def test_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        graph.send_ue_recv(**GOOD | change)


def test_a_junk_sender_on_padding_is_accepted():
    assert graph.send_u_recv([1.0, 2.0], [1, 99, -7], [0, -1, 2], out_size=2).tolist() == [2, 0]


def test_out_size_is_static_and_required_without_node_features():
    with pytest.raises(TypeError, match="out_size must be a Python integer"):
        jax.jit(lambda n: graph.send_ue_recv(**GOOD, out_size=n))(3)
    with pytest.raises(TypeError, match="out_size must be an integer, got None"):
        graph.segment_reduce([1.0], [0], out_size=None)


def test_dot_needs_a_feature_axis():
    with pytest.raises(ValueError, match="needs a feature axis"):
        graph.send_uv([1.0], [1.0], [0], [0], message_op="dot")


def test_edges_that_the_axis_does_not_divide():
    with pytest.raises(ValueError, match=r"3 edges.*'model'.*to 4 rows, with receiver -1"):
        graph.send_ue_recv(**GOOD, edge_axis_name="model", mesh=make_mesh(kind=AxisType.Auto))


@pytest.mark.parametrize(
    ("specs", "check_vma", "implementation", "message"),
    [
        ((P(), P("data")), False, None, "check_vma=False"),
        ((P(), P()), True, None, "none of senders, receivers varies"),
        ((P("data"), P("data")), True, None, "x varies over mesh axis 'data'"),
        ((P(), P("data")), True, "reference", "works on whole arrays"),
    ],
)
def test_calls_inside_shard_map_that_cannot_be_right(specs, check_vma, implementation, message):
    def op(x, index):
        how = {"edge_axis_name": "data", "implementation": implementation}
        return graph.send_u_recv(x, index, index, **how)

    mesh = make_mesh(kind=AxisType.Auto)
    mapped = jax.shard_map(op, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=check_vma)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(mapped, np.ones(4), np.zeros(4, int))


@pytest.mark.parametrize("implementation", ["xla", "reference"])
def test_more_edges_or_nodes_than_int32_counts(implementation):
    op = functools.partial(graph.send_u_recv, np.ones(2), implementation=implementation)
    index = jax.ShapeDtypeStruct((2**31,), "uint8")
    with jax.enable_x64(), pytest.raises(ValueError, match="2147483648 edges on a device"):
        jax.eval_shape(op, index, index)
    with pytest.raises(ValueError, match=r"out_size is 2147483648.*at most 2\*\*31 - 1 nodes"):
        op([0], [0], out_size=2**31)


def test_the_limit_on_edges_is_for_each_device():
    index = jax.ShapeDtypeStruct((2**31,), "uint8")
    how = {"edge_axis_name": "data", "mesh": make_mesh(kind=AxisType.Auto)}
    op = functools.partial(graph.send_u_recv, np.ones(2), **how)
    assert jax.eval_shape(op, index, index).shape == (2,)
