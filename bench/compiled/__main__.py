"""Compiles each op's value and gradient for TPU and GPU, without the hardware, and prints costs.

The TPU targets need libtpu, and the GPU one JAX's CUDA plugin: see docs/compiled.md.
"""

import argparse
import collections
import dataclasses
import functools
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

TPUS, GPU = ("v5e", "v6e"), "h100"

# Left alone, libtpu asks a cloud metadata service what it runs on. The topology that we name, not
# this accelerator type, decides what is compiled for.
OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # Loading a program takes its device.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    os.environ.update(OFFLINE)
    if libtpu := importlib.util.find_spec("libtpu"):
        os.environ.setdefault("TPU_LIBRARY_PATH", str(Path(libtpu.origin).with_name("libtpu.so")))
    installed = dict.fromkeys(TPUS, "TPU_LIBRARY_PATH" in os.environ)
    installed[GPU] = importlib.util.find_spec("jax_cuda13_plugin") is not None
    names = args.target or [name for name in installed if installed[name]]
    if not names or not all(installed[name] for name in names):
        parser.error("a TPU needs libtpu, and the H100 jax-cuda13-plugin: see docs/compiled.md")

    # These import JAX, which must find the variables above already set.
    import jax

    from bench.compiled.bounds import bounds
    from bench.compiled.cases import CASES
    from bench.compiled.targets import Target, fastest

    targets = {name: Target(name) for name in names}
    rows: list[dict[str, Any]] = []

    @functools.cache
    def measure(target: str, case: str, contender: str) -> Any:
        print(f"{target}: {case}: {contender}", file=sys.stderr)
        row = targets[target].measure(case, contender, args.hlo)
        figures = dataclasses.asdict(row) if row else {}
        rows.append({"target": target, "case": case, "contender": contender, **figures})
        return row

    def best(target: str, case: str, name: str) -> Any:
        row = fastest(measure(target, case, x) for x in CASES[case].spellings(name))
        return row or sys.exit(f"{case}: {name} does not fit a {target}.")

    checked = []
    if args.check:
        checked = [
            {"target": name, "claim": b.claim, "value": b.value, "limit": b.limit, "holds": b.holds}
            for name in targets
            for b in bounds(name, functools.partial(best, name))
        ]
    else:
        chosen = [
            (case, contender)
            for case in CASES
            for contender in CASES[case].contenders
            if any(part in f"{case}: {contender}" for part in args.case or [""])
        ]
        if not chosen:
            parser.error(f"no case matches {args.case}; there are: {'; '.join(CASES)}")
        for name in targets:
            for case, contender in chosen:
                measure(name, case, contender)

    _add_time_ratios(rows)
    if args.json:
        print(json.dumps({"jax": jax.__version__, "rows": rows, "bounds": checked}, indent=1))
    else:
        title = f"JAX {jax.__version__}, compiled and not run. Per device; times are estimates."
        console = Console(width=None if sys.stdout.isatty() else 220)
        console.print(_table(rows, title))
        for bound in checked:
            line = "{target}: {claim} = {value:.4g} (limit {limit})".format(**bound)
            print("ok  " if bound["holds"] else "FAIL", line)
    return 0 if all(bound["holds"] for bound in checked) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.compiled", description=__doc__)
    parser.add_argument(
        "--target", action="append", choices=(*TPUS, GPU), help="default: all that can compile"
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--case", action="append", metavar="TEXT", help="only rows whose 'case: contender' has this"
    )
    which.add_argument("--check", action="store_true", help="assert the bounds")
    parser.add_argument("--hlo", type=Path, metavar="FOLDER", help="save each program's text there")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    return parser


def _add_time_ratios(rows: list[dict[str, Any]]) -> None:
    """Gives each row its time over the best plain code's, or None unless all of that compiled."""
    from bench.compiled.cases import BASELINE, CASES

    times = {(row["target"], row["case"], row["contender"]): row.get("seconds") for row in rows}
    for row in rows:
        if "seconds" in row:
            keys = [(row["target"], row["case"], x) for x in CASES[row["case"]].spellings(BASELINE)]
            plain = [times[key] for key in keys if times[key]] if times.keys() >= {*keys} else []
            row["time_ratio"] = row["seconds"] / min(plain) if plain else None


def _table(rows: list[dict[str, Any]], title: str) -> Table:
    table = Table("target", "case", "contender", title=title)
    sizes_in_gib = ("accessed GiB", "temp GiB", "memory GiB", "planned GiB", "sent GiB")
    for heading in ("estimated ms", "time ratio", "product TFLOP", *sizes_in_gib):
        table.add_column(heading, justify="right")
    table.add_column("collectives")
    for row in rows:
        cells = [""] * 8 + ["does not fit"]
        if "flops" in row:
            keys = "bytes_accessed", "temp_bytes", "memory_bytes", "planned_bytes", "bytes_sent"
            sizes = (row[key] for key in keys)
            cells = [
                f"{row['seconds'] * 1e3:.1f}",
                "" if row["time_ratio"] is None else f"{row['time_ratio']:.2f}",
                f"{row['flops'] / 1e12:.2f}",
                *("" if size is None else f"{size / 2**30:.3f}" for size in sizes),
                _summary(row["collectives"]),
            ]
        table.add_row(row["target"], row["case"], row["contender"], *cells)
    return table


def _summary(collectives: list[tuple[str, int, int]]) -> str:
    counts: collections.Counter[str] = collections.Counter()
    sizes: collections.Counter[str] = collections.Counter()
    for kind, size, runs in collectives:
        counts[kind] += runs
        sizes[kind] += runs * size
    return ", ".join(f"{counts[k]} {k} ({sizes[k] / 2**20:.1f} MiB)" for k in counts)


if __name__ == "__main__":
    sys.exit(main())
