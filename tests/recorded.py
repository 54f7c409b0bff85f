"""Reads the values recorded from other frameworks, in `tests/data`."""

import json
from pathlib import Path

import numpy as np


def _decode(entry):
    if entry.keys() != {"shape", "dtype", "data"}:
        return entry
    return np.array(entry["data"], dtype=entry["dtype"]).reshape(entry["shape"])


def load(name):
    """The cases of one file, each a dict of `name`, `inputs`, `options` and `outputs`."""
    text = (Path(__file__).parent / "data" / f"{name}.json").read_text(encoding="utf-8")
    return json.loads(text, object_hook=_decode)["cases"]
