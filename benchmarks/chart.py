"""Put the results of `converted` and `compare` into docs/benchmarks.md, and draw the first."""

import json
import re
from operator import itemgetter
from pathlib import Path

from benchmarks.harness import RESULTS

DOCS = Path(__file__).parents[1] / "docs"
MARKS = {
    "dataprovider": ("#c2410c", "o"),
    "dataprovider, small window": ("#fb923c", "o"),
    ".npy map": ("#111827", "*"),
    "Lance": ("#1d4ed8", "s"),
    "tensorstore": ("#60a5fa", "D"),
    "tensorstore, cached": ("#0e7490", "D"),
    "ArrayRecord with Grain": ("#15803d", "^"),
    "annbatch": ("#7e22ce", "v"),
    "bare threads": ("#6b7280", "x"),
}
DETAILS = {
    "conversion seconds": "conversion, s",
    "stored megabytes": "stored, MB",
    "first batch": "first batch, s",
    "first epoch": "first epoch",
    "later epochs": "later epochs",
    "cpu microseconds": "CPU for a row, µs",
    "megabytes": "memory, MB",
    "behind a step": "behind a step",
    "megabytes behind a step": "its memory, MB",
}


def short(rate):
    scale, unit = next(
        (scale, unit)
        for scale, unit in [(1e6, " M"), (1e3, " k"), (1, "")]
        if rate >= scale or scale == 1
    )
    return f"{rate / scale:.3g}{unit}"


def as_table(head, rows):
    lines = [head, ["---"] + ["---:"] * (len(head) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def rates_table(rates):
    """`rates` has each contender's rate by workload. The highest of each row is bold."""
    names = list({name: None for of_workload in rates.values() for name in of_workload})
    if set(names) <= MARKS.keys():
        names.sort(key=list(MARKS).index)
    rows = []
    for workload, of_workload in rates.items():
        cells = {name: short(rate) for name, rate in of_workload.items()}
        best = max(of_workload, key=of_workload.get)
        cells[best] = f"**{cells[best]}**"
        rows.append([workload, *(cells.get(name, "") for name in names)])
    return as_table(["", *names], rows)


def details_table(converted):
    rows = []
    for workload, contenders in converted.items():
        for name, figures in contenders.items():
            cells = [short(figures[key]) if key in figures else "" for key in DETAILS]
            rows.append([f"{workload}: {name}", *cells])
    return as_table(["", *DETAILS.values()], rows)


def rates_of(results, rate_of):
    return {
        workload: {name: rate_of(figures) for name, figures in contenders.items()}
        for workload, contenders in results.items()
    }


def draw(converted, hardware):
    from matplotlib.figure import Figure

    figure = Figure((11, 4.6), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, epoch in zip(panels, ("later epochs", "first epoch"), strict=True):
        for name, (colour, marker) in MARKS.items():
            heights = []
            rates = []
            for height, contenders in enumerate(converted.values()):
                if name in contenders:
                    heights.append(height)
                    rates.append(contenders[name][epoch])
            size = 90 if name.startswith("dataprovider") else 32
            axes.scatter(rates, heights, size, colour, marker=marker, label=name, zorder=3)
        axes.set(xscale="log", title=epoch, xlabel="shuffled rows a second")
        axes.set_ylim(len(converted) - 0.5, -0.5)
        axes.set_yticks(range(len(converted)), converted)
        axes.grid(color="#e5e7eb")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    figure.suptitle(f"{hardware['cores']} cores ({hardware['cpu']}); further right is faster")
    figure.savefig(DOCS / "benchmarks.png", dpi=110)


def main():
    tables = {}
    if (path := RESULTS / "converted.json").exists():
        converted = json.loads(path.read_text())
        hardware = converted.pop("hardware")
        draw(converted, hardware)
        tables["converted"] = rates_table(rates_of(converted, itemgetter("later epochs")))
        tables["details"] = details_table(converted)
    if (path := RESULTS / "compare.json").exists():
        compared = json.loads(path.read_text())
        del compared["hardware"]
        contenders = {workload: result["contenders"] for workload, result in compared.items()}
        later = rates_of(contenders, lambda figures: figures["later"]["median"])
        tables["compare"] = rates_table(later)

    text = (DOCS / "benchmarks.md").read_text()
    for name, table in tables.items():
        text = re.sub(rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{table}\n\2", text)
    (DOCS / "benchmarks.md").write_text(text)


if __name__ == "__main__":
    main()
