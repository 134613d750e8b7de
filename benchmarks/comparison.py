"""What the benchmarks that run gpujobs beside its peers share: their options, their heading and their saved figures."""

import argparse
import json
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.contenders import PEERS, Contender

Figures = dict[str, dict[str, list[float]]]
"""Each round's figure, by what was measured and by whose it is."""


class Options(NamedTuple):
    peers: list[Contender]
    rounds: int
    seconds: float
    figures: Path | None


def parse_options(description: str | None) -> Options:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peers", nargs="*", choices=[peer.name for peer in PEERS], help="by default, all installed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="about how long a row takes in each round")
    parser.add_argument("--figures", type=Path, help="a file for them all, as JSON, which `chart` can draw")
    given = parser.parse_args()
    peers = [peer for peer in PEERS if peer.version and (given.peers is None or peer.name in given.peers)]
    return Options(peers, given.rounds, given.seconds, given.figures)


def heading(device: Mapping[str, Any], peers: Sequence[Contender]) -> str:
    versions = ", ".join(f"{peer.distribution} {peer.version}" for peer in peers)
    hardware = f"{device['id']}: {device['name']}, {device['runtime_version']}"
    return f"{hardware}; Python {platform.python_version()}, {versions}"


def save_figures(path: Path, device: Mapping[str, Any], figures: Figures) -> None:
    path.write_text(json.dumps({"device": device["name"], "figures": figures}))
