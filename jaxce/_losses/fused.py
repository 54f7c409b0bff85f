"""The per-shard code of the linear loss, which forms the logits a chunk of tokens at a time.

A summed loss has one cotangent for all tokens, so the forward pass can form the gradients while a
chunk's logits are at hand, and the backward pass only scales them: three products in all. Any other
cotangent is served by forming the logits again.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxce._losses import rows
from jaxce._losses.chunks import Chunks
from jaxce._losses.pullback import add, pullback, select
from jaxce._losses.results import Results, finish, finish_gradient, token_results
from jaxce._losses.rows import RowStats, Sums
from jaxce._losses.terms import Settings, Terms
from jaxce._losses.tiling import Tiling, default_tiling, sweep
from jaxce._sharding.loss_rules import CLASSES
from jaxce._sharding.varying import sum_to, vary, varying
from jaxce._slicing import loop_slice


class Operands(NamedTuple):
    """The linear loss's arrays. The same structure holds their dimensions and gradients."""

    hidden: Any
    kernel: Any
    bias: Any
    terms: Terms


class Saved(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    stats: Any
    gradients: Any  # Of the summed loss to (hidden, kernel, bias), with a leading axis of devices.


@dataclasses.dataclass(frozen=True)
class Fused:
    """The forward and backward passes of one call."""

    settings: Settings
    precision: Any
    chunk_size: int | None

    def forward(self, operands: Operands, wanted: Operands) -> tuple[Results, Saved]:
        settings, terms = self.settings, operands.terms
        needs_logits = jax.tree.leaves(_seen_by_rows(wanted.terms))
        if settings.reduction != "none" and any(wanted[:3]) and not any(needs_logits):
            stats, gradients = self._run(_Head.stats_and_gradients, operands, wanted)
            saved = Saved(stats, jax.tree.map(lambda x: x[None], gradients[:3]))
        else:
            local = self._run(_Head.stats, operands, wanted)
            saved = Saved(rows.merge(local, terms, settings), None)
        return finish(saved.stats, terms, settings), saved

    def backward(
        self, operands: Operands, wanted: Operands, saved: Saved, cotangents: Results
    ) -> Operands:
        terms, stats = operands.terms, saved.stats
        d_sums, d_terms = finish_gradient(stats, terms, wanted.terms, cotangents, self.settings)
        if saved.gradients and cotangents.logsumexp is None and cotangents.entropy is None:
            if cotangents.loss is None:
                return Operands(None, None, None, d_terms)
            hidden, kernel, bias = jax.tree.map(lambda x: x[0] * cotangents.loss, saved.gradients)
            hidden = None if hidden is None else rows.mask_rows(hidden, terms.kept)
            return Operands(hidden, kernel, bias, d_terms)
        gradients = self._run(_Head.gradients, operands, wanted, stats.peak, d_sums)
        through_rows = jax.tree.map(
            lambda g, x: sum_to(g, varying(x), x.dtype),
            gradients.terms,
            select(terms, _seen_by_rows(wanted.terms)),
        )
        return gradients._replace(terms=add(d_terms, through_rows))

    def _run(
        self, method: Callable[..., Any], operands: Operands, wanted: Operands, *args: Any
    ) -> Any:
        """Calls a method of `_Head`, tiled for the platform that is being compiled for."""
        placement = self.settings.placement
        tokens, classes = operands.terms.kept.size, operands.kernel.shape[1]
        # Sorting or slicing along an axis that the compiler has split would move data.
        whole = not placement.left_to_compiler
        pack = whole or bool(
            self.settings.batch_axes or placement.split_axes(*self.settings.tokens)
        )
        holds = method is _Head.stats_and_gradients

        def tiling(platform: str) -> Tiling:
            tiling = default_tiling(platform, tokens, classes, self.chunk_size, holds_rows=holds)
            return tiling if whole or placement.axes(CLASSES) else tiling._replace(classes=classes)

        @functools.cache
        def branch(tiling: Tiling) -> Callable[[], Any]:
            return lambda: method(_Head(self, tiling, pack, operands, wanted), *args)

        cpu, tpu, gpu = (branch(tiling(platform)) for platform in ("cpu", "tpu", "gpu"))
        return cpu() if cpu is tpu is gpu else lax.platform_dependent(cpu=cpu, tpu=tpu, default=gpu)


def _seen_by_rows(wanted: Terms) -> Terms:
    """Leaves wanted only the terms whose gradients depend on the logits, not just on their sums."""
    weights, z_loss = jax.tree.map(lambda _: False, (wanted.weights, wanted.z_loss))
    return wanted._replace(weights=weights, z_loss=z_loss)


class _Head:
    """The loops over chunks of tokens and, within a chunk, over tiles of classes."""

    def __init__(
        self, call: Fused, tiling: Tiling, pack: bool, operands: Operands, wanted: Operands
    ) -> None:
        self.settings, self.precision, self.tiling = call.settings, call.precision, tiling
        self.wanted = wanted._replace(terms=_seen_by_rows(wanted.terms))
        self.terms = terms = operands.terms
        self.axes = varying(operands)
        self.chunks = Chunks.of(terms.kept, tiling.tokens, pack)
        # Cast before the loops, whose transposes would otherwise sum over devices in every step.
        self.hidden, self.kernel, self.bias = vary(
            (
                rows.mask_rows(operands.hidden, terms.kept),
                rows.mask_padding(operands.kernel, 0, terms, self.settings),
                operands.bias,
            ),
            self.axes,
        )
        self.classes = self.kernel.shape[1]
        self.tiled = tiling.classes < self.classes

    def stats(self) -> RowStats:
        """This shard's row statistics: one product."""

        def chunk(_: None, inputs: Any) -> tuple[None, RowStats]:
            hidden, per_token = inputs
            return None, self._chunk_stats(hidden, self.terms.for_tokens(per_token))[0]

        inputs = self.hidden, self.terms.per_token()
        return self.chunks.scan(chunk, None, inputs, self._no_stats(self.axes))[1]

    def gradients(self, peak: jax.Array, cotangent: Sums) -> Operands:
        """This shard's share of the gradients, for any cotangent: up to three products."""

        def chunk(total: Operands, inputs: Any) -> tuple[Operands, jax.Array | None]:
            hidden, per_token, peak, cotangent = inputs
            terms = self.terms.for_tokens(per_token)
            return self._chunk_gradients(total, hidden, terms, peak, cotangent)

        inputs = self.hidden, self.terms.per_token(), peak, cotangent
        skipped = self._stored(self._no_hidden())
        total, hidden = self.chunks.scan(chunk, self._no_gradients(), inputs, skipped)
        return total._replace(hidden=self._widened(hidden))

    def stats_and_gradients(self) -> tuple[RowStats, Operands]:
        """The whole rows' statistics, and this shard's share of the summed loss's gradients."""
        settings = self.settings
        token_axes = self.axes - set(settings.class_axes)

        def chunk(total: Operands, inputs: Any) -> tuple[Operands, Any]:
            hidden, per_token = inputs
            terms = self.terms.for_tokens(per_token)
            local, logits = self._chunk_stats(hidden, terms)
            stats = rows.merge(local, terms, settings)
            (cotangent,) = pullback(
                lambda sums: token_results(stats._replace(sums=sums), terms, settings).loss,
                (stats.sums,),
                (True,),
                jnp.ones_like(stats.peak),
            )
            cotangent = cotangent._replace(entropy=None)
            total, hidden = self._chunk_gradients(
                total, hidden, terms, stats.peak, cotangent, logits
            )
            return total, (stats, hidden)

        inputs = self.hidden, self.terms.per_token()
        skipped = self._no_stats(token_axes), self._stored(self._no_hidden())
        total, (stats, hidden) = self.chunks.scan(chunk, self._no_gradients(), inputs, skipped)
        return stats, total._replace(hidden=self._widened(hidden))

    @jax.named_scope("row_stats")
    def _chunk_stats(self, hidden: jax.Array, terms: Terms) -> tuple[RowStats, Any]:
        def tile(stats: RowStats, start: Any, size: int, _: None) -> tuple[RowStats, jax.Array]:
            logits = self._logits(hidden, start, size)
            new = rows.row_stats(logits, terms.for_classes(start, size), self.settings)
            return rows.combine(stats, new, terms) if self.tiled else vary(new, self.axes), logits

        return sweep(tile, self._no_stats(self.axes), self.classes, self.tiling.classes)

    @jax.named_scope("gradients")
    def _chunk_gradients(
        self,
        total: Operands,
        hidden: jax.Array,
        terms: Terms,
        peak: jax.Array,
        cotangent: Sums,
        logits: Any = (None, None),
    ) -> tuple[Operands, jax.Array | None]:
        """Adds a chunk's share to `total`, and returns its own hidden gradient beside that."""
        settings, wanted = self.settings, self.wanted
        terms = vary(terms, self.axes)
        # CPU products are slower on a transposed left operand, so transpose it once for all tiles.
        transposed = lax.optimization_barrier(hidden.T) if self.tiled else hidden.T
        peak = jnp.where(terms.kept, peak, 0)
        live = None if self.bias is None else terms.kept  # An ignored row's logits are the bias.

        def tile(total: Operands, start: Any, size: int, logits: Any) -> tuple[Operands, None]:
            logits = self._logits(hidden, start, size) if logits is None else logits
            own = terms.for_classes(start, size)
            d_logits = rows.logits_gradient(logits, peak, cotangent, own, settings, live)
            narrow, unit = _narrow(d_logits, hidden.dtype)
            (d_terms,) = pullback(
                lambda terms: rows.row_sums(
                    logits, peak, terms.for_classes(start, size), settings, live
                ),
                (terms,),
                (wanted.terms,),
                cotangent,
            )
            d_hidden, d_kernel, d_bias = total[:3]
            if wanted.hidden:
                d_hidden += unit * self._dot(narrow, self._columns(start, size).T)
            if wanted.kernel:
                d_kernel = _add_columns(d_kernel, unit * self._dot(transposed, narrow), start)
            if wanted.bias:
                d_bias = _add_columns(d_bias, d_logits.sum(0), start)
            return Operands(d_hidden, d_kernel, d_bias, add(total.terms, d_terms)), None

        total = total._replace(hidden=self._no_hidden())
        total, _ = sweep(tile, total, self.classes, self.tiling.classes, logits)
        return total._replace(hidden=None), self._stored(total.hidden)

    def _stored(self, d_hidden: jax.Array | None) -> jax.Array | None:
        """Lets a finished hidden gradient wait out the loop in the bfloat16 that made it.

        Not where classes are tiled, on CPU, which would convert the whole stack in every step.
        """
        narrows = self.hidden.dtype == jnp.bfloat16 and self.chunks.count > 1 and not self.tiled
        return d_hidden.astype(jnp.bfloat16) if narrows and d_hidden is not None else d_hidden

    def _widened(self, d_hidden: jax.Array | None) -> jax.Array | None:
        return None if d_hidden is None else d_hidden.astype(self.settings.dtype)

    def _columns(self, start: Any, size: int) -> jax.Array:
        return loop_slice(self.kernel, start, size, 1) if self.tiled else self.kernel

    def _logits(self, hidden: jax.Array, start: Any, size: int) -> jax.Array:
        logits = self._dot(hidden, self._columns(start, size))
        if self.bias is None:
            return logits
        return logits + lax.dynamic_slice_in_dim(self.bias, start, size)[None]

    def _dot(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.dot(a, b, precision=self.precision, preferred_element_type=self.settings.dtype)

    def _zeros(self, shape: tuple[int, ...]) -> jax.Array:
        return vary(jnp.zeros(shape, self.settings.dtype), self.axes)

    def _no_stats(self, axes: frozenset[str]) -> RowStats:
        return vary(rows.empty_stats(self.tiling.tokens, self.terms, self.settings), axes)

    def _no_hidden(self) -> jax.Array | None:
        shape = self.tiling.tokens, self.kernel.shape[0]
        return self._zeros(shape) if self.wanted.hidden else None

    def _no_gradients(self) -> Operands:
        operands = Operands(self.hidden, self.kernel, self.bias, self.terms)
        chosen = select(operands, self.wanted._replace(hidden=False))
        return jax.tree.map(lambda x: self._zeros(x.shape), chosen)


def _narrow(gradient: jax.Array, dtype: Any) -> tuple[jax.Array, Any]:
    """`gradient` in `dtype`, and the unit that it is then measured in.

    A caller's loss scale arrives too late to keep it inside the short range of float16.
    """
    if jnp.finfo(dtype).minexp <= jnp.finfo(jnp.float32).minexp:
        return gradient.astype(dtype), 1
    largest = jnp.nanmax(jnp.abs(lax.stop_gradient(gradient)), initial=2.0**-64)
    unit = largest / 2.0 ** (jnp.finfo(dtype).maxexp - 2)
    return (gradient / unit).astype(dtype), unit


def _add_columns(total: jax.Array, part: jax.Array, start: Any) -> jax.Array:
    if part.shape == total.shape:
        return total + part
    axis = total.ndim - 1
    current = lax.dynamic_slice_in_dim(total, start, part.shape[axis], axis)
    return lax.dynamic_update_slice_in_dim(total, current + part, start, axis)
