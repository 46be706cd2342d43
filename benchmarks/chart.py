"""Draws the README's chart from the AdamW table of docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
PICTURE = DOCS / "pictures/speed-ups.png"
HEADING = "## AdamW with a global-norm clip\n"
NAMES = {"tensorflow": "TensorFlow", "paddle": "Paddle", "mindspore": "MindSpore", "jax": "JAX"}
COLOURS = ("#8fbfe0", "#3d85c0", "#123f66")


def read():
    """Each size's description, and each case's speed-up with its quartiles, by backend and size."""
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    sizes = re.findall(r"^\| (small|many|large) \| ([\d,]+) \| ([\d.]+M) \|$", page, re.MULTILINE)
    table = re.search(r"(?:^\|.*\n)+", page[page.index(HEADING) :], re.MULTILINE)[0]
    cases = {}
    for row in table.splitlines()[2:]:
        if not (found := re.match(r"\| (\w+), (\w+) \|.*? ([\d.]+)× \(([\d.]+)–([\d.]+)\)", row)):
            raise ValueError(f"This row has no case, or no speed-up with quartiles: {row}")
        cases.setdefault(found[1], {})[found[2]] = [float(figure) for figure in found.groups()[2:]]
    return {size: f"{tensors} tensors, {weights} weights" for size, tensors, weights in sizes}, cases


def description():
    """The picture holds this, so that a test can tell when it is out of date."""
    return repr(read())


def draw():
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    sizes, cases = read()
    colours = dict(zip(sizes, COLOURS, strict=True))
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, by_size in enumerate(cases.values()):
        for size, (ratio, low, high) in by_size.items():
            x = place + 0.28 * (list(sizes).index(size) - 1)
            axes.bar(x, ratio - 1, 0.25, bottom=1, color=colours[size])
            axes.vlines(x, low, high, color="#999", linewidth=1.2)
            label = f"{ratio:.{0 if ratio >= 100 else 1 if ratio >= 10 else 2}f}×"
            axes.text(x, max(high, 1) * 1.05, label, ha="center", va="bottom", fontsize=9)
    figures = [figure for by_size in cases.values() for three in by_size.values() for figure in three]
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500]
    axes.set_yscale("log")
    axes.set_yticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_ylim(min(1, *figures) / 1.2, max(figures) * 1.6)
    axes.set_xticks(range(len(cases)), [NAMES.get(name, name) for name in cases], fontsize=11)
    axes.minorticks_off()
    axes.tick_params(axis="x", length=0)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title("AdamW with a global-norm clip: speed-up over the framework's fastest own setting", fontsize=11)
    handles = [Patch(color=colours[size], label=label) for size, label in sizes.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(sizes), frameon=False)
    figure.savefig(PICTURE, dpi=130, metadata={"Description": description(), "Software": None})


if __name__ == "__main__":
    draw()
