"""Draws temporary memory against tokens, from `python -m bench.compiled --target h100 --json`."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from bench.compiled.cases import BASELINE, CASES, LLAMA, family

MEAN = ("llama 1x1 4096 tokens", "llama 1x1", "llama 1x1 4x tokens")
EACH_TOKEN = (
    "llama 1x1 unreduced 4096 tokens",
    "llama 1x1 unreduced 8192 tokens",
    "llama 1x1 unreduced",
    "llama 1x1 unreduced 65536 tokens",
)
LINES = {"dense code": (BASELINE, "dimgray"), "jaxce": ("fused", "C0")}


def temporary_gib(rows: list[dict[str, Any]], case: str, contender: str) -> float:
    """That of the contender's fastest spelling, which is the one that the manual's tables show."""
    found = [row for row in rows if (row["case"], family(row["contender"])) == (case, contender)]
    if not found:
        raise SystemExit(f"The report has no H100 row for '{case}: {contender}'.")
    return min((row["seconds"], row["temp_bytes"]) for row in found)[1] / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.compiled.plot", description=__doc__)
    parser.add_argument("rows", type=Path, help="the report's JSON")
    parser.add_argument("image", type=Path, help="the file to write")
    args = parser.parse_args()
    report = json.loads(args.rows.read_text("utf-8"))
    # A program that does not fit has no figures.
    rows = [row for row in report["rows"] if row["target"] == "h100" and "seconds" in row]

    figure, axes = plt.subplots(1, 2, sharey=True, figsize=(9, 3.6))
    panels = {"Mean cross-entropy": MEAN, "Each token's cross-entropy": EACH_TOKEN}
    for ax, (title, cases) in zip(axes, panels.items(), strict=True):
        tokens = [CASES[case].operands[0].shape[0] for case in cases]
        for label, (contender, color) in LINES.items():
            sizes = [temporary_gib(rows, case, contender) for case in cases]
            ax.plot(tokens, sizes, "o-", color=color, label=label)
            ax.annotate(
                f"{sizes[-1]:.1f}", (tokens[-1], sizes[-1]), (7, -3), textcoords="offset points"
            )
        ticks = range(0, tokens[-1] + 1, LLAMA.tokens)
        ax.set_xticks(ticks, [f"{n:,}" for n in ticks])
        ax.set(title=title, xlabel="Tokens", xlim=(0, 1.12 * tokens[-1]))
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set(ylabel="Temporary memory, GiB", ylim=(0, None))
    axes[0].legend(frameon=False)
    figure.suptitle(
        f"Llama-3-8B's head, value and gradients, compiled for one H100 by JAX {report['jax']}"
    )
    figure.tight_layout()
    figure.savefig(args.image, dpi=100)


if __name__ == "__main__":
    main()
