"""The programs of the compile-only report: each op beside its plain JAX or optax counterpart."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

import jaxce
from bench import jobs, rivals

RIVALS = BASELINE, SCAN = "plain", "scan"
STORED = "fused, stored in bfloat16"
ONE_CHUNK = "fused, one chunk"
SCAN_TILE = 2048
"""The tokens in a tile of the `scan`, which is jaxce's default chunk at the Llama shape."""


class Operand(NamedTuple):
    """An argument. It is differentiated unless it is `frozen` or holds integers."""

    shape: tuple[int, ...]
    spec: P
    dtype: str = "bfloat16"
    frozen: bool = False


class Head(NamedTuple):
    tokens: int
    hidden: int
    classes: int


@dataclasses.dataclass(frozen=True)
class Case:
    """Functions of the same operands, each of which is compiled with its gradient.

    Attributes:
      mesh: The sizes of the axes "data" and "model".
      operands: The arguments, of which those to differentiate come first.
      contenders: The functions by name, with any spelling in brackets. A result that is no scalar
        gets a cotangent as an argument.
      head: The sizes of the output head, if the planner can be asked about this case.
    """

    mesh: tuple[int, int]
    operands: tuple[Operand, ...]
    contenders: Mapping[str, Callable[..., Any]]
    head: Head | None = None

    def spellings(self, name: str) -> list[str]:
        """The contenders that `name` stands for."""
        return [x for x in self.contenders if name in (x, family(x))]


def family(contender: str) -> str:
    """A contender's name without its spelling."""
    return contender.partition(" (")[0]


LLAMA = Head(16_384, 4_096, 128_256)
SMALL = Head(16_384, 1_024, 151_936)
STUDENT = LLAMA._replace(hidden=2_048)
TOP = 64
GEMMA = Head(1_048_576, 5_376, 262_144)
NODES, EDGES, FEATURES, HEADS = 100_000, 2_000_000, 128, 8


def _projection(sizes: Head, fsdp: bool = False, frozen: bool = False) -> tuple[Operand, Operand]:
    """The hidden states and the kernel."""
    tokens, features, classes = sizes
    return (
        Operand((tokens, features), P("data", None), frozen=frozen),
        Operand((features, classes), P("data" if fsdp else None, "model"), frozen=frozen),
    )


def _ids(*shape: int) -> Operand:
    return Operand(shape, P("data"), "int32")


def _spelled(name: str, functions: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    return {f"{name} ({spelling})": function for spelling, function in functions.items()}


def _contenders(job: jobs.Job, mesh: tuple[int, int]) -> dict[str, Callable[..., Any]]:
    # Tiles of a split batch would move it between devices, which no careful user would let happen.
    scan = _spelled(SCAN, job.rivals(SCAN_TILE)) if mesh[0] == 1 else {}
    fused = functools.partial(job.fused, None)
    stored = functools.partial(fused, storage_dtype=jnp.bfloat16)
    return {**_spelled(BASELINE, job.rivals(None)), **scan, "fused": fused, STORED: stored}


def _job(job: jobs.Job, mesh: tuple[int, int], *operands: Operand) -> Case:
    return Case(mesh, operands, _contenders(job, mesh))


def _head(sizes: Head, mesh: tuple[int, int], fsdp: bool = False, **options: Any) -> Case:
    def unfused(hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
        """The planner's unfused candidate."""
        logits = jnp.dot(hidden, kernel, preferred_element_type=jnp.float32)
        return jaxce.softmax_cross_entropy(logits, labels, reduction="mean", **options)

    operands = (*_projection(sizes, fsdp), _ids(sizes.tokens))
    contenders = _contenders(jobs.cross_entropy(**options), mesh) | {
        "fused, per token": functools.partial(jobs.cross_entropy("none", **options).fused, None)
    }
    if fsdp:
        return Case(mesh, operands, contenders)
    return Case(mesh, operands, contenders | {"unfused": unfused}, sizes)


def _fsdp(sizes: Head, tokens_per_device: int, devices: int) -> Case:
    return _head(sizes._replace(tokens=tokens_per_device * devices), (devices, 1), fsdp=True)


def _unreduced(tokens: int = LLAMA.tokens, frozen: bool = False) -> Case:
    job, (hidden, kernel) = jobs.cross_entropy("none"), _projection(LLAMA._replace(tokens=tokens))
    contenders = _contenders(job, (1, 1)) | {
        ONE_CHUNK: functools.partial(job.fused, tokens),
        "jaxce on whole logits": jobs.loss_of_whole_logits,
    }
    return Case((1, 1), (hidden, kernel._replace(frozen=frozen), _ids(tokens)), contenders)


def _lora(rank: int) -> Case:
    hidden, kernel = _projection(LLAMA)
    a, b = Operand((LLAMA.hidden, rank), P()), Operand((rank, LLAMA.classes), P(None, "model"))
    return _job(jobs.lora(), (1, 1), hidden, a, b, kernel._replace(frozen=True), _ids(LLAMA.tokens))


def _ppo(function: Callable[..., jax.Array], sizes: Head = LLAMA, devices: int = 1) -> Case:
    """On several devices, under FSDP."""
    sizes = sizes._replace(tokens=sizes.tokens * devices)
    number = Operand((sizes.tokens,), P("data"), "float32", frozen=True)
    rows = _ids(sizes.tokens), number, number
    return _job(jobs.mapped(function), (devices, 1), *_projection(sizes, devices > 1), *rows)


def _on_lazy_logits(mesh: tuple[int, int]) -> dict[str, Case]:
    student, teacher = _projection(STUDENT), _projection(LLAMA, frozen=True)
    cases = {
        "kl": _job(jobs.distillation("kl"), mesh, *student, *teacher),
        "jsd": _job(jobs.distillation("jsd"), mesh, *student, *teacher),
        "log_probs": _job(jobs.log_probs(), mesh, *_projection(LLAMA), _ids(LLAMA.tokens, TOP)),
        "top_k": _job(jobs.top_k(TOP), mesh, *teacher),
    }
    return {f"{name} {mesh[0]}x{mesh[1]}": case for name, case in cases.items()}


def _on_classes(mesh: tuple[int, int], plain: dict, ours: Any, labelled: bool = True) -> Case:
    scores = Operand((LLAMA.tokens, LLAMA.classes), P("data", "model"))
    labels = _ids(LLAMA.tokens)
    return Case(mesh, (scores, labels) if labelled else (scores,), plain | {"jaxce": ours})


def _logits(mesh: tuple[int, int], smoothing: float = 0.0) -> Case:
    def plain(spelling: str, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return rivals.cross_entropy(spelling, logits, labels, label_smoothing=smoothing).mean()

    def ours(*operands: jax.Array) -> jax.Array:
        return jaxce.softmax_cross_entropy(*operands, label_smoothing=smoothing, reduction="mean")

    spellings = {name: functools.partial(plain, name) for name in rivals.CROSS_ENTROPY}
    return _on_classes(mesh, _spelled(BASELINE, spellings), ours)


def _probabilities(mesh: tuple[int, int]) -> Case:
    def plain(probs: jax.Array, labels: jax.Array) -> jax.Array:
        return -jnp.log(jnp.take_along_axis(probs, labels[:, None], 1).astype(jnp.float32)).mean()

    return _on_classes(
        mesh, {BASELINE: plain}, lambda *x: jaxce.probability_cross_entropy(*x, reduction="mean")
    )


def _label_smooth(mesh: tuple[int, int]) -> Case:
    return _on_classes(
        mesh,
        {BASELINE: lambda x: optax.smooth_labels(x, 0.1)},
        lambda x: jaxce.label_smooth(x),
        labelled=False,
    )


def _sample(class_shards: int, top_p: float | None) -> Case:
    """It leaves out the sort, which our model of time cannot price."""
    *plain, ours = (x for x in jobs.samplers(top_p).items() if x[0] != "sort")
    logits = Operand((64, 147_456), P(None, "model"), "float32", frozen=True)
    return Case((1, class_shards), (logits,), _spelled(BASELINE, dict(plain)) | dict([ours]))


def _graphs(shards: int) -> dict[str, Case]:
    """The plain versions add up in float32, as ours do: in bfloat16 a long sum stalls."""
    nodes = Operand((NODES, FEATURES), P())
    edges = Operand((EDGES, FEATURES), P("data"))
    scores = Operand((EDGES, HEADS), P("data"))
    index = Operand((EDGES,), P("data"), "int32")

    def wide(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32)

    def mean(y: jax.Array, r: jax.Array) -> jax.Array:
        count = jax.ops.segment_sum(jnp.ones_like(r), r, NODES)
        return jax.ops.segment_sum(wide(y), r, NODES) / jnp.maximum(count, 1)[:, None]

    def softmax(scores: jax.Array, r: jax.Array) -> jax.Array:
        peak = jax.ops.segment_max(jax.lax.stop_gradient(scores), r, NODES)
        weights = jnp.exp(wide(scores) - peak[r])
        return weights / jax.ops.segment_sum(weights, r, NODES)[r]

    def case(operands: tuple[Operand, ...], plain: Any, op: str, **options: Any) -> Case:
        contenders = {
            BASELINE: lambda *x: plain(*x).astype(jnp.bfloat16),
            "jaxce": lambda *x: getattr(jaxce.graph, op)(*x, **options),
        }
        return Case((shards, 1), operands, contenders)

    cases = {
        "send_ue_recv mul sum": case(
            (nodes, edges, index, index),
            lambda x, y, s, r: jax.ops.segment_sum(wide(x)[s] * y, r, NODES),
            "send_ue_recv",
            message_op="mul",
        ),
        "send_u_recv max": case(
            (nodes, index, index),
            lambda x, s, r: jax.ops.segment_max(wide(x)[s], r, NODES),
            "send_u_recv",
            reduce_op="max",
        ),
        "segment_reduce mean": case(
            (edges, index), mean, "segment_reduce", out_size=NODES, reduce_op="mean"
        ),
        "send_uv dot": case(
            (nodes, nodes, index, index),
            lambda x, y, s, r: (wide(x)[s] * wide(y)[r]).sum(1, keepdims=True),
            "send_uv",
            message_op="dot",
        ),
        "edge_softmax": case((scores, index), softmax, "edge_softmax", out_size=NODES),
    }
    return {f"graph {name} {shards}x1": case for name, case in cases.items()}


CASES = {
    "llama 1x1": _head(LLAMA, (1, 1)),
    "llama 1x1 options": _job(
        jobs.cross_entropy(**jobs.OPTIONS), (1, 1), *_projection(LLAMA), _ids(LLAMA.tokens)
    ),
    "llama 1x1 unreduced": _unreduced(),
    "llama 1x1 unreduced frozen": _unreduced(frozen=True),
    "llama 1x1 4096 tokens": _head(LLAMA._replace(tokens=4_096), (1, 1)),
    **{f"llama 1x1 unreduced {n} tokens": _unreduced(n) for n in (4_096, 8_192, 65_536)},
    "small 1x1": _head(SMALL, (1, 1)),
    "llama 1x1 4x tokens": _head(LLAMA._replace(tokens=4 * LLAMA.tokens), (1, 1)),
    "llama 1x4": _head(LLAMA, (1, 4)),
    "llama 2x2": _head(LLAMA, (2, 2)),
    "llama 2x2 fsdp": _head(LLAMA, (2, 2), fsdp=True),
    "llama 8x1 fsdp": _fsdp(LLAMA, 8_192, 8),
    "llama 64x1 fsdp": _fsdp(LLAMA, 8_192, 64),
    "qwen 64x1 fsdp": _fsdp(SMALL._replace(hidden=2_048), 4_096, 64),
    "gemma 8x1 fsdp": _fsdp(GEMMA, 4_096, 8),
    "gemma 256x1 fsdp": _fsdp(GEMMA, 4_096, 256),
    "gemma 64x4": _head(GEMMA, (64, 4), soft_cap=30.0),
    "ppo 1x1": _ppo(rivals.ppo),
    "ppo 1x1 log_softmax": _ppo(rivals.log_softmax_ppo),
    "ppo 1x1 one-hot": _ppo(rivals.one_hot_ppo),
    **{f"ppo {n}x1 fsdp": _ppo(rivals.ppo, GEMMA._replace(tokens=4_096), n) for n in (8, 256)},
    "lora 1x1": _lora(rank=16),
    **_on_lazy_logits((1, 1)),
    **_on_lazy_logits((2, 2)),
    "logits 1x1": _logits((1, 1)),
    "logits 1x1 smoothing": _logits((1, 1), 0.1),
    "logits 2x2 smoothing": _logits((2, 2), 0.1),
    "probabilities 2x2": _probabilities((2, 2)),
    "label_smooth 2x2": _label_smooth((2, 2)),
    **{f"sample 1x{n} top-p": _sample(n, 0.9) for n in (1, 8)},
    **{f"sample 1x{n} no cut": _sample(n, None) for n in (1, 8)},
    **_graphs(1),
    **_graphs(4),
}
