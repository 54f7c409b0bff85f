"""Draws the rows of `python -m bench --json`: `python -m bench.plot rows.json plot.png`."""

import argparse
import itertools
import json
import re
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.plot", description=__doc__)
    parser.add_argument("rows", type=Path, help="the benchmark's JSON")
    parser.add_argument("image", type=Path, help="the file to write")
    args = parser.parse_args()
    run = json.loads(args.rows.read_text("utf-8"))
    # Where jaxce is the baseline, the case compares it with itself.
    cases = [list(rows) for _, rows in itertools.groupby(run["rows"], lambda row: row["case"])]
    rows = [row for _, *others in cases for row in others if row["contender"] == "jaxce"]

    figure, axes = plt.subplots(1, 2, sharey=True, figsize=(10, 0.3 * len(rows) + 1.2))
    labels = [re.sub(r"^(?!logits|head)", "graph, ", row["case"]) for row in rows]
    for ax, key, title in zip(
        axes, ("time_ratio", "temp_ratio"), ("Time", "Temporary memory"), strict=True
    ):
        ax.bar_label(ax.barh(labels, [row[key] or 0 for row in rows]), fmt="%.2f", padding=3)
        ax.axvline(1, color="black", linewidth=1, linestyle=":")
        ax.set(title=title, xlabel="jaxce / baseline", xlim=(0, 1.3))
    axes[0].invert_yaxis()
    figure.suptitle("Value and gradient, JAX {jax} on {device}".format(**run))
    figure.tight_layout()
    figure.savefig(args.image, dpi=100)


if __name__ == "__main__":
    main()
