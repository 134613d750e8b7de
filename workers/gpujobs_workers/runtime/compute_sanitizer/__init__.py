"""Where NVIDIA's compute-sanitizer is, and how it is started. A worker imports this before it is confined."""

import json
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from gpujobs_workers.runtime.tool_runner import ToolRunner, settle_in

PADDING_BYTES = 1 << 20
"""The gap after each buffer. Without one, a read past a buffer's end is a valid read of the next."""
CHECKS = {
    "memcheck": ["--padding", str(PADDING_BYTES), "--check-tensor-ops", "yes"],
    "synccheck": [],
    "racecheck": ["--racecheck-report", "hazard"],  # Only this form names the threads.
    "initcheck": ["--initcheck-address-space", "all"],
}
"""Each is a run of its own. A bug that one finds can be the cause of what the later ones find."""

_OPTIONS = {
    "--target-processes": "application-only",  # Otherwise it starts a thread in the replay, ahead of Landlock.
    "--launch-timeout": "60",
    "--show-backtrace": "device",
    "--report-api-errors": "no",
    "--demangle": "no",
    "--destroy-on-device-error": "kernel",  # Ending the context would stall everyone on the card.
}
_IN_WHEEL = "cu13/compute-sanitizer/compute-sanitizer"
_OLDEST_CARD = (7, 5)
_OLDEST_DRIVER = 13_000

runner: ToolRunner | None = None
"""This worker's own, if its device has the tool."""


def is_usable(capability: tuple[int, int], driver_version: int) -> bool:
    return capability >= _OLDEST_CARD and driver_version >= _OLDEST_DRIVER and find_program() is not None


def find_program() -> Path | None:
    """Only the wheel's will do. A toolkit's may be too old for these options."""
    spec = find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or ()
    return next((program for folder in folders if (program := Path(folder, _IN_WHEEL)).exists()), None)


def prepare(card: str, driver_paths: Sequence[str], *, allow_unconfined: bool) -> None:
    """Start this worker's runner, and move the worker to a folder that holds none of the runner's files."""
    global runner
    if program := find_program():
        runner = start_runner(program, card, driver_paths, allow_unconfined=allow_unconfined)
        settle_in(tempfile.mkdtemp(dir="."))


def start_runner(program: Path, card: str, driver_paths: Sequence[str], *, allow_unconfined: bool) -> ToolRunner:
    """Return a runner whose commands make each check on the card with this UUID."""
    commands = []
    for check, options in CHECKS.items():
        tool = [str(program), "--tool", check, *options, *(word for pair in _OPTIONS.items() for word in pair)]
        settings = json.dumps([check, card, driver_paths, allow_unconfined])
        commands.append([*tool, sys.executable, "-P", "-m", f"{__name__}.replay", settings])
    return ToolRunner(commands, driver_paths, allow_unconfined=allow_unconfined)
