"""The largest sizes that can be planned, which are those that the ops accept."""

import decimal

from jaxce._core.checks import MAX_COUNT, as_int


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
