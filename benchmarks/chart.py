"""Draw the comparison's results, and put their tables into docs/benchmarks.md."""

import json
import re
from pathlib import Path

from benchmarks.harness import RESULTS

DOCS = Path(__file__).parents[1] / "docs"
STYLES = {
    "dataprovider": ("#c2410c", "o"),
    "all in memory": ("#111827", "*"),
    "DataLoader, by row": ("#6b7280", "x"),
    "DataLoader, memory map": ("#1d4ed8", "s"),
    "DataLoader, slabs": ("#60a5fa", "D"),
    "Grain": ("#15803d", "^"),
    "SPDL": ("#7e22ce", "v"),
}
EPOCHS = {"later": "Later epochs", "first": "First epoch, with start-up"}


def short(rate):
    scale, unit = next(
        (scale, unit)
        for scale, unit in [(1e6, " M"), (1e3, " k"), (1, "")]
        if rate >= scale or scale == 1
    )
    return f"{rate / scale:.3g}{unit}"


def cell(figures, best=False):
    spread = (figures["most"] - figures["least"]) / 2 / figures["median"]
    return f"{'**' * best}{short(figures['median'])}{'**' * best} ±{spread:.0%}"


def table(results, epoch):
    lines = [["workload", *STYLES, *(["bare limit"] if epoch == "first" else [])]]
    lines.append(["---"] + ["---:"] * (len(lines[0]) - 1))
    for name, result in results.items():
        own = {contender: figures[epoch] for contender, figures in result["contenders"].items()}
        best = max(figures["median"] for figures in own.values())
        cells = [
            cell(own[each], own[each]["median"] == best) if each in own else "" for each in STYLES
        ]
        lines.append([name, *cells, *([cell(result["limit"])] if epoch == "first" else [])])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(results, hardware):
    from matplotlib.figure import Figure

    figure = Figure((11, 5.6), layout="constrained")
    for axes, (epoch, title) in zip(
        figure.subplots(1, 2, sharex=True, sharey=True), EPOCHS.items(), strict=True
    ):
        for name, (colour, marker) in reversed(STYLES.items()):
            rows = [
                (y, r["contenders"][name][epoch]["median"])
                for y, r in enumerate(results.values())
                if name in r["contenders"]
            ]
            size = 80 if name == "dataprovider" else 32
            axes.scatter(
                [x for _, x in rows],
                [y for y, _ in rows],
                size,
                colour,
                marker=marker,
                label=name,
                zorder=3,
            )
        axes.set(
            xscale="log",
            title=title,
            xlabel="shuffled rows a second",
            ylim=(len(results) - 0.5, -0.5),
        )
        axes.set_yticks(range(len(results)), results)
        axes.grid(color="#e5e7eb")
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(
        handles[::-1],
        labels[::-1],
        loc="outside lower center",
        ncols=7,
        frameon=False,
        fontsize=9,
        columnspacing=1,
    )
    figure.suptitle(
        f"Medians on {hardware['cores']} cores ({hardware['cpu']}); further right is faster"
    )
    figure.savefig(DOCS / "benchmarks.png", dpi=110)


def main():
    results = json.loads((RESULTS / "compare.json").read_text())
    hardware = results.pop("hardware")
    draw(results, hardware)
    text = (DOCS / "benchmarks.md").read_text()
    for epoch in EPOCHS:
        text = re.sub(
            rf"(?s)(<!-- {epoch} -->\n).*?(<!-- end -->)",
            rf"\g<1>{table(results, epoch)}\n\2",
            text,
        )
    (DOCS / "benchmarks.md").write_text(text)


if __name__ == "__main__":
    main()
