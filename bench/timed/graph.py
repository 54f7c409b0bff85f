"""Message passing, value and gradients, against the one-line `jax.ops` version and PyTorch."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.globe import power_law
from bench.timed import graph_models
from bench.timed.harness import (
    Case,
    Contender,
    Unavailable,
    attempt,
    from_torch,
    is_installed,
    jitted,
    on_accelerator,
)
from jaxce import graph

NODES, EDGES, FEATURES = 100_000, 2_000_000, 64
LEARNED_NODES, LEARNED_EDGES = 6_250, 2**17
CORA_NODES, CORA_EDGES = 2_708, 10_556
PREPARED, CSR = "jaxce, Adjacency", "PyTorch CSR, presorted"


@dataclasses.dataclass(frozen=True)
class Problem:
    """A graph with a weight on each edge."""

    x: np.ndarray
    y: np.ndarray
    senders: np.ndarray
    receivers: np.ndarray

    @functools.cached_property
    def arrays(self) -> list[jax.Array]:
        return [jnp.asarray(getattr(self, field.name)) for field in dataclasses.fields(self)]

    @functools.cached_property
    def prepared(self) -> list[Any]:
        """The arrays, with an `Adjacency` for the indices. Building it is not timed."""
        adjacency = graph.Adjacency(self.senders, self.receivers, num_senders=len(self.x))
        return [*self.arrays[:2], adjacency, None]


def cases() -> dict[str, Callable[[], Case]]:
    path = os.environ.get("JAXCE_CORA")
    small = "sum on Cora" if path else "sum on a random graph of Cora's size"
    builders: dict[str, Callable[[str], Case]] = {
        "sum": lambda name: _compare(name, _problem(_uniform(EDGES)), "sum"),
        "mean": lambda name: _compare(name, _problem(_uniform(EDGES)), "mean"),
        "max": lambda name: _compare(name, _problem(_uniform(EDGES)), "max"),
        "max of the senders' rows": _max_of_rows,
        "sum on a power-law graph": lambda name: _compare(
            name, _problem(power_law(NODES, EDGES)), "sum"
        ),
        small: lambda name: _compare(name, _cora(path), "sum"),
        "sum, 10 times the edges": _scaling,
        "sum, gradient of a gradient": _second_order,
        "sum, gradient to x alone": lambda name: _to_nodes(name, _problem(_uniform(EDGES))),
        "sum on a power-law graph, gradient to x alone": lambda name: _to_nodes(
            name, _problem(power_law(NODES, EDGES))
        ),
        "preparing an Adjacency": _preparing,
        **{f"learned {model}": functools.partial(_learned, model) for model in graph_models.MODELS},
    }
    return {name: functools.partial(build, name) for name, build in builders.items()}


def _uniform(edges: int, nodes: int = NODES) -> np.ndarray:
    return np.random.default_rng(0).integers(nodes, size=(2, edges))


def _cora(path: str | None) -> Problem:
    if not path:
        return _problem(_uniform(CORA_EDGES, CORA_NODES), CORA_NODES, 16)
    with np.load(path) as cora:
        return _problem(np.stack([cora["senders"], cora["receivers"]]), CORA_NODES, 16)


def _problem(ends: np.ndarray, nodes: int = NODES, features: int = FEATURES) -> Problem:
    normal = functools.partial(np.random.default_rng(1).standard_normal, dtype=np.float32)
    senders, receivers = ends.astype(np.int32)
    return Problem(normal((nodes, features)), normal((len(senders), 1)), senders, receivers)


def _segment_max(messages: Any, receivers: Any, nodes: int) -> jax.Array:
    peak = jax.ops.segment_max(messages, receivers, nodes)
    return jnp.where(jnp.isneginf(peak), 0, peak)


def _baseline(x: Any, y: Any, senders: Any, receivers: Any, reduce_op: str) -> jax.Array:
    if reduce_op == "max":
        return _segment_max(x[senders] * y, receivers, len(x))
    total = jax.ops.segment_sum(x[senders] * y, receivers, len(x))
    if reduce_op == "sum":
        return total
    return total / jnp.maximum(jax.ops.segment_sum(jnp.ones_like(y), receivers, len(x)), 1)


def _ours(x: Any, y: Any, senders: Any, receivers: Any, reduce_op: str, **how: Any) -> jax.Array:
    return graph.send_ue_recv(
        x, y, senders, receivers, message_op="mul", reduce_op=reduce_op, **how
    )


def _with_gradients(op: Callable[..., jax.Array], reduce_op: str) -> Callable[..., Any]:
    def run(x: Any, y: Any, senders: Any, receivers: Any) -> Any:
        result, transpose = jax.vjp(lambda x, y: op(x, y, senders, receivers, reduce_op), x, y)
        # As in training, the cotangent depends on the result, so the passes cannot overlap.
        return result, *transpose(result)

    return run


def _compare(name: str, problem: Problem, reduce_op: str) -> Case:
    def with_chunk_size(size: int | None) -> Contender:
        op = functools.partial(_ours, chunk_size=size)
        return jitted("jaxce", _with_gradients(op, reduce_op), *problem.arrays)

    baseline = jitted("jax.ops", _with_gradients(_baseline, reduce_op), *problem.arrays)
    contenders = [baseline, with_chunk_size(None)]
    if reduce_op != "max":
        contenders.append(jitted(PREPARED, _with_gradients(_ours, reduce_op), *problem.prepared))
    if reduce_op == "sum" and is_installed("torch"):
        contenders.append(attempt(CSR, lambda: _torch_csr(problem, to_weights=True)))
    return Case(name, contenders, with_chunk_size=with_chunk_size)


def _with_gradient_to_x(op: Callable[..., jax.Array], reduce_op: str) -> Callable[..., Any]:
    def run(x: Any, *others: Any) -> Any:
        result, transpose = jax.vjp(lambda x: op(x, *others, reduce_op), x)
        return result, *transpose(result)

    return run


def _max_of_rows(name: str) -> Case:
    """There are no weights, as in GraphSAGE's pooling."""

    def baseline(x: Any, senders: Any, receivers: Any, _: str) -> jax.Array:
        return _segment_max(x[senders], receivers, len(x))

    def ours(x: Any, senders: Any, receivers: Any, reduce_op: str) -> jax.Array:
        return graph.send_u_recv(x, senders, receivers, reduce_op=reduce_op)

    x, _, *ends = _problem(_uniform(EDGES)).arrays
    ops: dict[str, Callable[..., jax.Array]] = {"jax.ops": baseline, "jaxce": ours}
    return Case(
        name, [jitted(label, _with_gradient_to_x(op, "max"), x, *ends) for label, op in ops.items()]
    )


def _to_nodes(name: str, problem: Problem) -> Case:
    """The weights are fixed, as in a GCN."""
    with_gradient = functools.partial(_with_gradient_to_x, reduce_op="sum")
    contenders = [
        jitted("jax.ops", with_gradient(_baseline), *problem.arrays),
        jitted("jaxce", with_gradient(_ours), *problem.arrays),
        jitted(PREPARED, with_gradient(_ours), *problem.prepared),
    ]
    if is_installed("torch"):
        contenders.append(attempt(CSR, lambda: _torch_csr(problem, to_weights=False)))
    return Case(name, contenders)


def _preparing(name: str) -> Case:
    def contender(edges: int) -> Contender:
        ends = _uniform(edges).astype(np.int32)

        def run() -> tuple[()]:
            jax.block_until_ready(graph.Adjacency(*ends, num_senders=NODES))
            return ()

        return Contender(f"{edges // 10**6}M edges", run)

    return Case(name, [contender(EDGES), contender(10 * EDGES)])


def _learned(model: str, name: str) -> Case:
    scale = 8 if on_accelerator() else 1
    data = graph_models.random_graph(scale * LEARNED_NODES, scale * LEARNED_EDGES)
    parameters = graph_models.initial_parameters(model)
    contenders = [
        jitted(way, graph_models.training_step(model, way), parameters, data)
        for way in ("plain", "jaxce")
    ]
    # An accelerator's default products keep three decimal digits, through three layers.
    return Case(name, contenders, tolerance=2e-2 if on_accelerator() else 1e-4)


def _scaling(name: str) -> Case:
    """Against ourselves on the smaller graph: `jax.ops` would need 24 GiB."""
    run = _with_gradients(_ours, "sum")
    small = jitted("jaxce, 2M edges", run, *_problem(_uniform(EDGES)).arrays)
    large = jitted("jaxce, 20M edges", run, *_problem(_uniform(10 * EDGES)).arrays, compared=False)
    return Case(name, [small, large])


def _second_order(name: str) -> Case:
    """A loss on forces, which are the gradient of an energy, at half the edges to fit memory."""

    def training(op: Callable[..., jax.Array]) -> Callable[..., Any]:
        def loss(x: Any, y: Any, senders: Any, receivers: Any) -> jax.Array:
            forces = jax.grad(lambda y: jnp.sum(op(x, y, senders, receivers, "sum") ** 2))(y)
            return jnp.mean(forces**2)

        return jax.grad(loss, (0, 1))

    arrays = _problem(_uniform(EDGES // 2)).arrays
    ops = {"jax.ops": _baseline, "jaxce": _ours}
    return Case(name, [jitted(label, training(op), *arrays) for label, op in ops.items()])


def _torch_csr(problem: Problem, *, to_weights: bool) -> Contender:
    """Two or three sparse products. Sorting the edges, both ways, is left out of the time."""
    import torch

    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    if on_accelerator() and not torch.cuda.is_available():
        raise Unavailable("this PyTorch cannot use the accelerator")
    device = "cuda" if on_accelerator() else "cpu"
    tensor = functools.partial(torch.as_tensor, device=device)
    nodes = len(problem.x)

    def matrix(rows: np.ndarray, columns: np.ndarray) -> tuple[Any, np.ndarray]:
        order = np.lexsort((columns, rows))
        starts = np.searchsorted(rows[order], np.arange(nodes + 1)).astype(np.int32)
        parts = map(tensor, (starts, columns[order], problem.y[order, 0]))
        return torch.sparse_csr_tensor(*parts, size=(nodes, nodes)), order

    forward, order = matrix(problem.receivers, problem.senders)
    backward, _ = matrix(problem.senders, problem.receivers)
    x = tensor(problem.x)

    def run() -> Any:
        result = forward @ x
        if not to_weights:
            return result, backward @ result
        sampled = torch.sparse.sampled_addmm(forward, result, x.T, beta=0)
        return result, backward @ result, sampled.values()

    def to_numpy(result: Any) -> np.ndarray:
        array = result.cpu().numpy()
        return array[np.argsort(order), None] if array.ndim == 1 else array

    contender = from_torch(CSR, run)
    return dataclasses.replace(contender, to_numpy=to_numpy)
