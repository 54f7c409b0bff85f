"""The counts that can be planned for, the ways to lay devices out, and their meshes."""

import decimal
import math

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxce._core.arrays import MAX_COUNT
from jaxce._core.checks import as_int


def as_count(name: str, value: object, maximum: int = MAX_COUNT) -> int:
    """Checks that `value` is an integer from 1 to `maximum`."""
    count = as_int(name, value, minimum=1)
    if count > maximum:
        got = f"{count:,}" if count < 10**21 else f"{decimal.Decimal(count):.1e}"
        raise ValueError(
            f"{name} must be at most {maximum:,}, got {got}. jaxce counts in int32, up to "
            "2**31 - 1 classes, features, devices, and tokens on each device."
        )
    return count


def divisors(n: int) -> list[int]:
    """The divisors of `n`, in rising order."""
    low = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*low, *(n // d for d in low)})


def explicit_mesh(shape: tuple[int, ...], names: tuple[str, ...]) -> Mesh:
    """A mesh with Explicit axes on the first devices of the default back end."""
    needed = math.prod(shape)
    if needed > jax.device_count():
        raise ValueError(
            f"A mesh of shape {shape} needs {needed} devices, but JAX has {jax.device_count()}. "
            f"To simulate them, set JAX_PLATFORMS=cpu and JAX_NUM_CPU_DEVICES={needed}."
        )
    # jax.make_mesh lays devices out the same way, but refuses GPUs that are on several nodes.
    devices = jax.devices()[:needed]
    grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, names, (AxisType.Explicit,) * len(shape))
