"""For tables of tests: the ops to cover, and a sample unless JAXCE_EXHAUSTIVE=1 asks for all."""

import inspect
import itertools
import os

import jaxce

EXHAUSTIVE = bool(os.environ.get("JAXCE_EXHAUSTIVE"))
PUBLIC_OPS = {
    name
    for module in (jaxce, jaxce.graph)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}


def diagonal(*axes):
    """Combinations in which every entry of each of the `axes` appears, or else all of them."""
    if EXHAUSTIVE:
        return list(itertools.product(*axes))
    return list(
        itertools.islice(zip(*map(itertools.cycle, axes), strict=False), max(map(len, axes)))
    )
