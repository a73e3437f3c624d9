"""Draw the README's chart from the tables in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[2] / "docs"

if __name__ == "__main__":
    page = (DOCS / "performance.md").read_text().replace("`", "")
    rows = re.findall(r"(?m)^\| (.+?) \| (Zen \d) \|.* ([\d.]+)x \|", page)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "packtune"})
    figure, axes = plt.subplots(figsize=(8, 0.9 + 0.28 * len(rows)), layout="constrained")
    bars = axes.barh([f"{name} ({cpu})" for name, cpu, _ in rows], [float(ratio) for *_, ratio in rows])
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("Speed as a multiple of Unsloth's, on two CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images/speed.svg", metadata={"Date": None})
