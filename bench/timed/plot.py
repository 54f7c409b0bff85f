"""Draws the rows of `python -m bench --json`: `python -m bench.timed.plot rows.json plot.png`."""

import argparse
import itertools
import json
import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt


def _baseline_is_large(row: dict[str, Any]) -> bool:
    """Whether the baseline's temporaries exceed 1 MiB. A share of less says nothing."""
    return (row["temp_bytes"] or 0) >= 2**20 * (row["temp_ratio"] or 0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.timed.plot", description=__doc__)
    parser.add_argument("rows", type=Path, help="the benchmark's JSON")
    parser.add_argument("image", type=Path, help="the file to write")
    args = parser.parse_args()
    run = json.loads(args.rows.read_text("utf-8"))
    # A case whose baseline failed has no ratios to draw.
    ratios = [row for row in run["rows"] if row["time_ratio"] is not None]
    # Where jaxce is the baseline, the case compares it with itself.
    groups = [list(rows) for _, rows in itertools.groupby(ratios, lambda row: row["case"])]
    cases = {
        # A rival's name ends with its spelling, in brackets.
        first["case"]: {row["contender"].partition(" (")[0]: row for row in rest}
        for first, *rest in groups
    }
    cases = {name: rows for name, rows in cases.items() if "jaxce" in rows}

    figure, axes = plt.subplots(1, 2, sharey=True, figsize=(11, 0.42 * len(cases) + 1.2))
    for ax, key, title in zip(
        axes, ("time_ratio", "temp_ratio"), ("Time", "Temporary memory"), strict=True
    ):
        for contender, offset, color in (("jaxce", -0.2, "C0"), ("scan", 0.2, "silver")):
            bars = {
                place + offset: rows[contender][key] or 0
                for place, rows in enumerate(cases.values())
                if contender in rows
                and (key == "time_ratio" or _baseline_is_large(rows[contender]))
            }
            drawn = ax.barh(list(bars), list(bars.values()), 0.4, color=color, label=contender)
            ax.bar_label(drawn, fmt="%.2f", padding=3, fontsize=8)
        ax.axvline(1, color="black", linewidth=1, linestyle=":")
        ax.margins(x=0.12)
        ax.set(title=title, xlabel="share of the baseline's")
    labels = [re.sub(r"^(?!logits|head|sample)", "graph, ", name) for name in cases]
    axes[0].set_yticks(range(len(cases)), labels)
    axes[0].invert_yaxis()
    axes[1].legend(loc="lower right")
    figure.suptitle("Run with JAX {jax} on {device}".format(**run))
    figure.tight_layout()
    figure.savefig(args.image, dpi=100)


if __name__ == "__main__":
    main()
