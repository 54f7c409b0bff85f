"""The arrays that an op takes beside its logits: how they are declared, checked and prepared."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxce._core.arrays import AnyArray, in_range, nan_unless
from jaxce._core.checks import ArrayLike, as_array, as_indices, as_int, concrete, culprit
from jaxce._logits.call import Call, Checked, Kind, class_lengths, is_local
from jaxce._logits.softmax import IGNORED, NO_CLASS, OUT_OF_RANGE, largest_cap
from jaxce._mesh.loss_rules import CLASSES
from jaxce._mesh.placement import Placement
from jaxce._mesh.rules import as_axes

FRACTION = "in [0, 1]", lambda x: (x >= 0) & (x <= 1)


@dataclasses.dataclass(frozen=True)
class Option:
    """An argument that an op takes beside its logits.

    Attributes:
      name: Its name, in errors and in `Tokens.given`.
      value: What the caller passed. It is an array already if it has a say in the placement, as
        labels, ids, rows and entries for each logit do.
      kind: Which axes it has.
      check: Gives the checked array once the call is placed, or None if that has no effect.
      check_kept: `(checked, kept, call) -> kept` raises for a concrete bad value of a kept token.
        It returns which tokens remain kept, or None if that depends on a traced value.
      may_ignore: Whether it can make tokens ignored.
    """

    name: str
    value: Any
    kind: Kind
    check: Callable[[Call], AnyArray | None] | None = None
    check_kept: Callable[[AnyArray, Any, Call], Any] | None = None
    may_ignore: bool = False


def check_options(options: Sequence[Option], call: Call) -> tuple[Call, dict[str, AnyArray]]:
    """Checks the options. It returns those that have an effect, and the call with their kinds."""
    checked: dict[str, Any] = {o.name: o.check(call) if o.check else o.value for o in options}
    options = [option for option in options if checked[option.name] is not None]
    given = {option.name: checked[option.name] for option in options}
    whole = {o.name: given[o.name] for o in options if o.kind not in (Kind.CLASS, Kind.LOGIT)}
    call.placement.check_replicated(CLASSES, **whole)

    # If a traced value decides which tokens are kept, `prepare` stands in for the checks.
    kept: Any = np.True_
    weights = known(given.get("weights"), call)
    if "mask" in given:
        kept = known(given["mask"], call)
    elif "weights" in given:
        kept = None if weights is None else weights != 0
    for option in options:
        if option.check_kept and kept is not None:
            kept = option.check_kept(given[option.name], kept, call)
    if call.reduction == "mean" and weights is not None and kept is not None:
        check_summable("weights", weights, kept)
    kinds, may_ignore = tuple((o.name, o.kind) for o in options), any(o.may_ignore for o in options)
    return dataclasses.replace(call, kinds=kinds, may_ignore=may_ignore), given


def prepare(checked: Mapping[str, AnyArray], call: Call) -> dict[str, jax.Array]:
    """Gives checked options the shapes, dtypes and shardings that a sweep expects.

    A temperature that is out of range becomes NaN, and so does a negative weight of a mean.
    """
    placement, rank, given = call.placement, len(call.token_shape), {}
    for name, kind in call.kinds:
        is_number = kind in (Kind.TOKEN, Kind.CLASS, Kind.NUMBER)
        x = jnp.asarray(checked[name], call.dtype if is_number else None)
        if name == "temperature" or (name == "weights" and call.reduction == "mean"):
            good = x >= 0 if name == "weights" else _can_divide(x, call.dtype)
            # A sum, since a product would make the gradient of an ignored token's value NaN.
            x += jnp.where(good, 0, jnp.nan).astype(call.dtype)
        if kind in (Kind.LABEL, Kind.FLAG, Kind.TOKEN):
            x = jnp.broadcast_to(on_token_axes(x, call), call.token_shape)
        elif kind is Kind.ROW:
            x = jnp.broadcast_to(x, (*call.token_shape, *x.shape[rank:]))
        elif kind is Kind.LOGIT:
            x = jnp.moveaxis(x, call.axis, -1)
        elif kind is Kind.CLASS:
            x = local_columns(x.reshape(-1), placement, call.width)
        given[name] = placed(x, call.dims(kind), placement)
    return given


def placed(x: jax.Array, dims: P, placement: Placement) -> jax.Array:
    """`x` split as its `dims` say, with tokens of zeros until every device has as many, and one."""
    tokens = P(*(dim for dim in dims if dim != CLASSES))
    # A later axis that splits as the classes do is most likely an axis of classes.
    classes, rest = placement.split_axes(CLASSES), tuple(jax.typeof(x).sharding.spec)[len(dims) :]
    dims = P(*dims, *(CLASSES if classes and as_axes(axes) == classes else None for axes in rest))
    return placement.pad(placement.distribute(x, dims), tokens, nonempty=True)


def on_token_axes(x: AnyArray, call: Call) -> AnyArray:
    """Drops the 1 that an option with an entry for each token may have for the class axis."""
    return x.squeeze(call.axis) if x.ndim > len(call.token_shape) else x


def local_columns(per_class: jax.Array, placement: Placement, width: int) -> jax.Array:
    """Pads `per_class` to all columns. Inside the caller's `shard_map`, takes this shard's."""
    if is_local(per_class, placement):
        return per_class
    if missing := placement.global_length(CLASSES, width) - per_class.shape[-1]:
        whole = placement.distribute(per_class, P())
        per_class = jnp.pad(whole, [(0, 0)] * (per_class.ndim - 1) + [(0, missing)])
    if not placement.manual_axes(CLASSES):
        return per_class
    return lax.dynamic_slice_in_dim(per_class, placement.offset(CLASSES, width), width, -1)


def number_option(
    name: str,
    value: ArrayLike | None,
    expected: str,
    holds: Callable[[Any], Any],
    neutral: float | None = None,
) -> Option:
    """A single number, which may be traced. A concrete one that is `neutral` costs nothing."""

    def check(call: Call) -> AnyArray | None:
        number = representable(name, scalar(name, value, expected, holds), call.dtype)
        return _unless(neutral, number)

    return Option(name, value, Kind.NUMBER, check)


def per_token_option(name: str, value: ArrayLike | None, hint: str = "") -> Option:
    """A number for each token. The `hint` ends the error for a wrong shape."""

    def check(call: Call) -> AnyArray:
        return _cast_on_host(check_per_token(name, value, call, hint), call.dtype)

    return Option(name, value, Kind.TOKEN, check)


def per_class_option(name: str, value: Any) -> Option:
    """A number for each class."""

    def check(call: Call) -> AnyArray:
        array = as_array(name, value)
        lengths = class_lengths(array, call.placement, call.width, call.num_classes)
        if array.shape not in [shape for n in lengths for shape in ((n,), (1, n))]:
            expected = " or ".join(f"({n},)" for n in sorted(lengths))
            raise ValueError(
                f"{name} must have one entry for each class, in shape {expected}, got "
                f"{array.shape}."
            )
        return array

    return Option(name, value, Kind.CLASS, check)


def ids_option(name: str, value: ArrayLike | None, kind: Kind, ignore_index: int | None) -> Option:
    """A `LABEL` or `IDS`, as int32. A token that has only `ignore_index` is ignored."""
    ids: Any = None if value is None else as_indices(name, value)
    index = None if ignore_index is None else as_int("ignore_index", ignore_index)
    ignored = (index,) if kind is Kind.LABEL else (index, NO_CLASS)

    def check_kept(_: AnyArray, kept: Any, call: Call) -> Any:
        values = known(ids, call) if kind is Kind.LABEL else concrete(ids)
        if values is None or not isinstance(call.num_classes, int):
            return None
        encoded = _encode(values, ignored, call.num_classes)
        if (
            bad := (encoded == OUT_OF_RANGE) & (kept if kind is Kind.LABEL else kept[..., None])
        ).any():
            raise ValueError(
                f"{name} must be in [0, {call.num_classes}) or equal ignore_index={index}, got "
                f"{culprit(values, bad)}. To skip such tokens, pass that value as ignore_index or "
                "mask them."
            )
        return kept & (encoded != IGNORED).any(tuple(range(len(call.token_shape), values.ndim)))

    def check(call: Call) -> AnyArray:
        return _encode(ids, ignored, call.num_classes)

    return Option(name, ids, kind, check, check_kept, may_ignore=index is not None)


def weights_option(value: ArrayLike | None) -> Option:
    hint = "; for a weight on each class, pass class_weights"
    return dataclasses.replace(per_token_option("weights", value, hint), may_ignore=True)


def mask_option(value: ArrayLike | None) -> Option:
    def check(call: Call) -> AnyArray:
        hint = "; to mask a class, give it a logit or a bias of -inf"
        mask = check_per_token("mask", value, call, hint)
        if mask.dtype != bool:
            raise TypeError(
                f"mask must be boolean, got dtype {mask.dtype}. Pass mask != 0, or pass it as "
                "weights."
            )
        return mask

    return Option("mask", value, Kind.FLAG, check, may_ignore=True)


def soft_cap_option(logits: Checked, value: Any, name: str = "soft_cap") -> Option:
    """The cap that the op's argument `name` asks for, or else that of a `LazyLogits`."""
    own = logits.lazy.soft_cap if logits.lazy else None
    if own is not None and value is not None:
        raise ValueError(
            f"{logits.name} is a LazyLogits that has a soft_cap, so {name} would cap it twice. "
            f"Leave {name} out, or change the field with dataclasses.replace."
        )
    cap, called = (value, name) if own is None else (own, f"{logits.name}.soft_cap")
    return Option(name, cap, Kind.NUMBER, lambda call: check_soft_cap(called, cap, call.dtype))


def temperature_option(value: Any) -> Option:
    name = "temperature"

    def check(call: Call) -> AnyArray | None:
        array = check_per_token(name, value, call)
        if (array.ndim or concrete(array) is None) and array.dtype != bool:
            return _cast_on_host(array, call.dtype)
        return _unless(1, representable(name, positive(name, value), call.dtype, divides=True))

    def check_kept(checked: AnyArray, kept: Any, call: Call) -> Any:
        x = known(checked, call)
        if x is not None and (kept & ~_can_divide(x, call.dtype)).any():
            raise ValueError(
                "temperature must be finite and positive for every kept token. For a greedy "
                "rollout's temperature of 0, pass 1 or ignore its tokens."
            )
        return kept

    return Option(name, value, Kind.TOKEN, check, check_kept)


def known(x: AnyArray | None, call: Call) -> AnyArray | None:
    """The values on the token axes, or None if they are absent or traced."""
    values = None if x is None else concrete(x)
    return None if values is None else on_token_axes(values, call)


def check_summable(name: str, weights: AnyArray, counted: AnyArray | bool = True) -> None:
    """Raises if a concrete weight is negative where `counted` is true.

    The mean divides by the sum of those.
    """
    known = concrete(weights)
    if known is not None and ((known < 0) & counted).any():
        raise ValueError(
            f"{name} must not be negative under reduction='mean', which divides by their sum, "
            f"got {known.min()}. For signed weights, such as advantages, use reduction='sum'."
        )


def fraction(name: str, value: ArrayLike) -> AnyArray:
    return scalar(name, value, *FRACTION)


def positive(name: str, value: ArrayLike) -> AnyArray:
    return scalar(name, value, "positive", lambda x: x > 0)


def check_soft_cap(name: str, value: ArrayLike, dtype: np.dtype) -> AnyArray | None:
    """Returns None for a cap too large to have an effect in `dtype`."""
    if isinstance(value, jax.core.Tracer):  # A traced `inf` turns the cap off.
        value = jnp.where(value == np.inf, largest_cap(dtype), value.astype(dtype))
    cap = positive(name, value)
    if isinstance(cap, np.ndarray) and cap >= largest_cap(dtype):
        return None
    return representable(name, cap, dtype, divides=True)


def representable(name: str, number: AnyArray, dtype: np.dtype, divides: bool = False) -> AnyArray:
    """Raises if a concrete number is too large for `dtype`, or `divides` and is too small."""
    if not isinstance(number, np.ndarray):
        return number
    limits = jnp.finfo(dtype)
    lowest = float(limits.tiny) if divides else 0.0
    if not lowest <= abs(float(number)) <= float(limits.max):
        raise ValueError(
            f"{name} is {number}, which {dtype} cannot hold. Pass a value between {lowest:.3g} and "
            f"{float(limits.max):.3g} in size."
        )
    return number


def scalar(name: str, value: Any, expected: str, holds: Callable[[Any], Any]) -> AnyArray:
    """Checks a single number. A concrete one comes back in NumPy, and a bad traced one as NaN."""
    array = as_array(name, value)
    if array.ndim or array.dtype == bool:
        got = f"shape {array.shape}" if array.ndim else "a bool"
        raise TypeError(f"{name} must be a single number, {expected}, got {got}.")
    if isinstance(array, jax.core.Tracer):
        return nan_unless(jnp.isfinite(array) & holds(array), array)
    number = float(array)
    if not (math.isfinite(number) and holds(number)):
        raise ValueError(f"{name} must be finite and {expected}, got {number}.")
    return np.asarray(number)


def _cast_on_host(array: AnyArray, dtype: np.dtype) -> AnyArray:
    """Casts a NumPy array, so that the checks see the values that will be used."""
    return array.astype(dtype, copy=False) if isinstance(array, np.ndarray) else array


def _can_divide(x: AnyArray, dtype: np.dtype) -> AnyArray:
    return (x >= jnp.finfo(dtype).tiny) & (x < np.inf)


def _unless(neutral: float | None, number: AnyArray) -> AnyArray | None:
    """None for a concrete number that has no effect, so that it costs nothing."""
    return None if isinstance(number, np.ndarray) and number == neutral else number


def check_per_token(name: str, value: Any, call: Call, hint: str = "") -> AnyArray:
    """Checks a scalar, or an array that has every token axis or a 1 in its place."""
    array, shape = as_array(name, value), call.token_shape
    full = shape if array.ndim == len(shape) else call.loss_shape
    fits = array.ndim == len(full) and all(
        n in (1, m) for n, m in zip(array.shape, full, strict=True)
    )
    if array.ndim and not fits:
        raise ValueError(
            f"{name} must be a scalar or have shape {shape}, with 1 for any axis, got "
            f"{array.shape}. Keep every token axis, as in {name}[:, None]{hint}."
        )
    return array


def _encode(indices: AnyArray, ignored: tuple[int | None, ...], classes: int) -> AnyArray:
    """Returns int32 indices in which whatever is no class is `IGNORED` or `OUT_OF_RANGE`."""
    is_static = isinstance(classes, int)  # It is symbolic under `jax.export`.
    xp: Any = np if isinstance(indices, np.ndarray) and is_static else jnp
    encoded = xp.where(in_range(indices, classes), indices.astype(np.int32), OUT_OF_RANGE)
    # A Python integer beyond the dtype's range would wrap: -100 equals uint8 156.
    limits = jnp.iinfo(indices.dtype)
    for value in ignored:
        if value is not None and limits.min <= value <= limits.max:
            encoded = xp.where(indices == indices.dtype.type(value), IGNORED, encoded)
    return encoded
