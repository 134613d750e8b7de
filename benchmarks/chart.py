"""Draws the files that `small --figures` and `wire --figures` write."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot, ticker

from benchmarks.contenders import BARE_SOCKET, PEERS
from benchmarks.small import LATENCY, RATE
from benchmarks.wire import ONE_STREAM, spread

COLOURS = {peer.name: "#999999" for peer in PEERS} | {BARE_SOCKET.name: "#dddddd"}
OWN_COLOUR = "#1667c9"


def draw(panel: pyplot.Axes, title: str, rounds: dict[str, list[float]]) -> None:
    most = max(map(max, rounds.values()))
    for row, (name, values) in enumerate(rounds.items()):
        median = statistics.median(values)
        panel.barh(row, median, color=COLOURS.get(name, OWN_COLOUR))
        panel.plot([min(values), max(values)], [row, row], color="black", linewidth=1)
        panel.text(max(values) + most / 50, row, spread([median]), va="center")
    panel.set_title(title, loc="left")
    panel.set_yticks(range(len(rounds)), [name.replace("`", "") for name in rounds])
    panel.set(xlim=(0, most * 1.2), ylim=(len(rounds) - 0.5, -0.5))
    panel.xaxis.set_major_locator(ticker.NullLocator())
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("picture", "small", "wire"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    small, wire = (json.loads(path.read_text()) for path in (options.small, options.wire))

    pyplot.rcParams.update({"font.size": 9, "axes.titlesize": 9, "svg.fonttype": "none"})
    figure = pyplot.figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(small["device"], fontweight="bold")
    panels = figure.subplot_mosaic([[LATENCY, RATE], [ONE_STREAM, ONE_STREAM]], height_ratios=(3, 2))
    for title, panel in panels.items():
        draw(panel, title, (small["figures"] | wire["figures"])[title])
    panels[RATE].set_yticks([])
    figure.savefig(options.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
