"""Prints time and temporary memory beside each baseline: `python -m bench`."""

import argparse
import dataclasses
import gc
import importlib
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import jax

from bench.timed import harness
from bench.timed.harness import Case, Gap, Row

SUITES = ("linear", "logits", "lazy", "sample", "graph")
"""Modules of `bench.timed`. Their `cases()` map names to functions that build cases."""

_LINE = "  {:<36}{:>11}{:>12}{:>11}{:>12}"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the chosen cases. The exit status is 1 if a case or a contender failed."""
    parser = _parser()
    args = parser.parse_args(argv)
    # PyTorch shares the GPU in some cases.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    builders = {
        f"{suite}: {name}": build
        for suite in args.suite or SUITES
        for name, build in importlib.import_module(f"bench.timed.{suite}").cases().items()
    }
    chosen = {name: build for name, build in builders.items() if args.case in name}
    if not chosen:
        parser.error(f"no case's name contains {args.case!r}; there are: {'; '.join(builders)}")
    if args.output and (args.output.is_dir() or not args.output.parent.is_dir()):
        parser.error(f"--output must name a file in a folder that exists, got {args.output}")
    rounds, minutes = (3, 8) if harness.on_accelerator() else (7, math.inf)

    def say(text: str) -> None:
        print(text, file=sys.stderr if args.json else sys.stdout, flush=True)

    absent = [peer for peer in harness.PEERS if not harness.is_installed(peer)]
    device = jax.devices()[0].device_kind
    say(f"JAX {jax.__version__} on {device}. Peers not installed: {', '.join(absent) or 'none'}.")
    say(_LINE.format("", "ms", "time ratio", "temp MiB", "temp ratio"))
    run = {"jax": jax.__version__, "device": device, "absent": absent, "rows": [], "gaps": []}
    results = _measure_all(chosen, args.rounds or rounds, args.chunk_size, args.minutes or minutes)
    for name, rows, gaps in results:
        say("\n".join([name, *map(_row_line, rows), *map(_gap_line, gaps)]))
        run["rows"] += map(dataclasses.asdict, rows)
        run["gaps"] += map(dataclasses.asdict, gaps)
        if args.output:
            args.output.write_text(json.dumps(run, indent=1), "utf-8")
    if args.json:
        print(json.dumps(run, indent=1))
    return int(any(gap["failed"] for gap in run["gaps"]))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--suite", action="append", choices=SUITES, help="default: all")
    add("--case", default="", help="only cases whose name contains this")
    add(
        "--rounds",
        type=positive_integer,
        help="timings of each contender (default: 7 on a CPU, 3 on an accelerator)",
    )
    add(
        "--chunk-size",
        type=positive_integer,
        nargs="+",
        default=(),
        metavar="N",
        help="also time jaxce with each of these chunk sizes",
    )
    add(
        "--minutes",
        type=positive_integer,
        help="start no case that is likely to end later (default: 8 on an accelerator, else none)",
    )
    add("--json", action="store_true", help="print one JSON object, and the table on stderr")
    add("--output", type=Path, metavar="FILE", help="rewrite that object here after every case")
    return parser


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, got {text!r}")
    return int(text)


def _measure_all(
    builders: Mapping[str, Callable[[], Case]],
    rounds: int,
    chunk_sizes: Sequence[int],
    minutes: float,
) -> Iterator[tuple[str, list[Row], list[Gap]]]:
    """Yields each case's name, rows and gaps as soon as it has been measured."""

    def measure(build: Callable[[], Case]) -> tuple[str, list[Row], list[Gap]]:
        case = harness.with_sweep(build(), chunk_sizes)
        return case.name, *harness.measure(case, rounds)

    deadline, longest = time.monotonic() + 60 * minutes, 0.0
    for name, build in builders.items():
        start = time.monotonic()
        if start + longest > deadline:
            yield name, [], [Gap(name, None, "out of time; raise --minutes", failed=False)]
            continue
        try:
            result = measure(build)
        except Exception as error:  # Such as operands that do not fit in memory.
            result = name, [], [Gap.from_error(name, None, error)]
        gc.collect()  # Frees this case's arrays before the next one makes its own.
        longest = max(longest, time.monotonic() - start)
        yield result


def _row_line(row: Row) -> str:
    return _LINE.format(
        row.contender,
        f"{row.seconds * 1e3:.2f}",
        "" if row.time_ratio is None else f"{row.time_ratio:.2f}",
        "" if row.temp_bytes is None else f"{row.temp_bytes / 2**20:.1f}",
        "" if row.temp_ratio is None else f"{row.temp_ratio:.3f}",
    ).rstrip()


def _gap_line(gap: Gap) -> str:
    return f"  {gap.contender or 'The case'} {'FAILED' if gap.failed else 'not run'}: {gap.reason}"


if __name__ == "__main__":
    sys.exit(main())
