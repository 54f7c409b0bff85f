"""Prints time and temporary memory beside each baseline: `python -m bench`."""

import argparse
import dataclasses
import importlib
import json
import os

import jax
from rich.console import Console
from rich.table import Table

from bench.harness import Row, measure

SUITES = ("logits", "linear", "graph")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: all")
    parser.add_argument("--case", default="", help="only cases whose name contains this")
    parser.add_argument("--rounds", type=int, default=7, help="timed runs of each contender")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    # PyTorch shares the GPU in some cases.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    builders = {
        f"{suite}: {name}": build
        for suite in args.suite or SUITES
        for name, build in importlib.import_module(f"bench.{suite}").cases().items()
    }
    chosen = [name for name in builders if args.case in name]
    if not chosen:
        parser.error(f"no case's name contains {args.case!r}; there are: {'; '.join(builders)}")
    rows: list[Row] = []
    for name in chosen:
        Console(stderr=True).print(name, style="dim", highlight=False)
        rows += measure(builders[name](), args.rounds)

    machine = {"jax": jax.__version__, "device": jax.devices()[0].device_kind}
    if args.json:
        print(json.dumps(machine | {"rows": [dataclasses.asdict(row) for row in rows]}, indent=1))
    else:
        Console().print(_table(rows, "JAX {jax} on {device}".format(**machine)))


def _table(rows: list[Row], title: str) -> Table:
    table = Table("case", "contender", title=title)
    for heading in ("ms", "time ratio", "temp MiB", "temp ratio"):
        table.add_column(heading, justify="right")
    for i, row in enumerate(rows):
        first = i == 0 or rows[i - 1].case != row.case
        if first:
            table.add_section()
        table.add_row(
            row.case if first else "",
            row.contender,
            f"{row.seconds * 1e3:.2f}",
            f"{row.time_ratio:.2f}",
            "" if row.temp_bytes is None else f"{row.temp_bytes / 2**20:.1f}",
            "" if row.temp_ratio is None else f"{row.temp_ratio:.3f}",
        )
    return table


if __name__ == "__main__":
    main()
