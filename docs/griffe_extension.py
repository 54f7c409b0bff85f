"""Gives the API reference each op's docstring as `help` shows it, with the shared options."""

from typing import Any

import griffe

import jaxce


class SharedOptions(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if func.path.startswith("jaxce._ops.") and func.name in jaxce.__all__ and func.docstring:
            documented = griffe.Docstring(getattr(jaxce, func.name).__doc__)
            func.docstring.value = documented.value
