"""Draws the files that `wire --figures` writes, a row of panels for each."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot, ticker

from benchmarks.contenders import BARE_SOCKET, GPUJOBS, NO_SHORTCUT
from benchmarks.wire import LATENCY, ONE_STREAM, THROUGHPUT, spread

PANELS = {
    LATENCY: "A 16-element add, µs (less is better)",
    THROUGHPUT: "The same, jobs a second on 16 connections",
    ONE_STREAM: "Two 64 MiB inputs, GB/s",
}
COLOURS = {GPUJOBS.name: "#1667c9", NO_SHORTCUT.name: "#9cc0ee", BARE_SOCKET.name: "#dddddd"}


def draw(panel: pyplot.Axes, names: list[str], rounds: dict[str, list[float]]) -> None:
    most = max(map(max, rounds.values()))
    for row, name in enumerate(names):
        if values := rounds.get(name):
            median = statistics.median(values)
            panel.barh(row, median, color=COLOURS.get(name, "#999999"))
            panel.plot([min(values), max(values)], [row, row], color="black", linewidth=1)
            panel.text(max(values) + most / 50, row, spread([median]), va="center")
    panel.set_yticks(range(len(names)), names)
    panel.set(xlim=(0, most * 1.2), ylim=(len(names) - 0.5, -0.5))
    panel.xaxis.set_major_locator(ticker.NullLocator())
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    options = parser.parse_args()

    pyplot.rcParams.update({"font.size": 9, "axes.titlesize": 9, "svg.fonttype": "none"})
    figure = pyplot.figure(figsize=(10, 2.4 * len(options.runs)), layout="constrained")
    for band, path in zip(figure.subfigures(len(options.runs), squeeze=False).flat, options.runs, strict=True):
        run = json.loads(path.read_text())
        band.suptitle(run["device"], fontweight="bold")
        for panel, (row, title) in zip(band.subplots(1, len(PANELS), sharey=True), PANELS.items(), strict=True):
            panel.set_title(title, loc="left")
            draw(panel, list(run["figures"][LATENCY]), run["figures"][row])
    figure.savefig(options.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
