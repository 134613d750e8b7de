"""Stops the service at each step of every write, on a slow or failing disk, and checks what a restart finds.

    python -m tests.recovery.crashes [--sample SEED | --commits] [--fault FAULT] [WRITE ...]

Without an option it runs every case. It prints a line for each, and exits with 1 if any went wrong.
"""

import argparse
import contextlib
import ctypes
import mmap
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import httpx

from tests.recovery.writes import WRITES, delete_everything, read_state
from tests.support.harness import Server, eventually

FAULTS = ("slow", "failing", "failing once")
STOPS = {
    "SIGINT": ([signal.SIGINT], 0.3),
    "SIGINT twice": ([signal.SIGINT] * 2, 0.6),
    "SIGTERM": ([signal.SIGTERM], 3.5),
    "SIGKILL": ([signal.SIGKILL], 0),
}
"""The signals, and how long a slow disk then stalls. The two longer stalls last until the request is cancelled."""
COMMIT = "sync gpujobs.sqlite-wal"


class Case(NamedTuple):
    step: int
    fault: str
    stop: str


class Control(ctypes.Structure):
    """This is the structure that faulty_disk.c maps."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("pid", "fault", "target", "count")),
        ("steps", ctypes.c_char * 96 * 256),
    )

    def watch(self, pid, fault="slow", target=-1):
        self.count = 0
        self.fault = FAULTS.index(fault)
        self.target = target
        self.pid = pid


class Trial:
    """Runs the cases of one write. The service that checks a case is the one that the next case stops."""

    def __init__(self, folder, control, write):
        self._folder = folder
        self._control = control
        self._write = write
        self._start()

    def close(self):
        self._gpu.__exit__()

    def trace(self):
        """Make the write on a healthy disk, and return its steps."""
        gpu, control = self._gpu, self._control
        self._write.prepare(gpu)
        control.watch(gpu.process.pid)
        promises = self._act()
        time.sleep(0.2)  # Files that are no longer needed are deleted after the answer.
        control.pid = 0
        assert promises, "the write was refused"
        self._clear()
        steps = [step.value.decode() for step in control.steps[: control.count]]
        _check_syncs(steps)
        return steps

    def run(self, case):
        """Return the state that the restart found."""
        try:
            promises, log = self._interrupt(case)
        finally:
            self._gpu.process.kill()
            self._gpu.process.wait(60)
            self._gpu.http.close()
            self._control.pid = 0
            self._start()
        try:
            state = read_state(self._gpu)
            assert state in self._write.states + (self._write.failures if case.fault != "slow" else []), state
            assert all(holds(state) for holds in promises), f"{state} is not what was acknowledged"
            assert not (self._gpu.data_dir / "orphaned").exists()
            assert not [line for line in log.splitlines() if "Traceback" in line and "CancelledError" not in line], log
        finally:
            self._clear()
        return state

    def _start(self):
        self._gpu = Server(self._folder, "--devices", self._write.devices, "--shutdown-grace-s", 0.2)

    def _interrupt(self, case):
        gpu, control = self._gpu, self._control
        signals, stall_s = STOPS[case.stop]
        self._write.prepare(gpu)
        control.watch(gpu.process.pid, case.fault, case.step)
        with ThreadPoolExecutor(1) as pool:
            acting = pool.submit(self._act)
            # Commits that wait together share their steps, so a run can have fewer than the trace had.
            eventually(lambda: control.count > case.step or acting.done())
            wait([acting], 0 if case.fault == "slow" else 0.3)
            time.sleep(0.05)
            for number in signals:
                gpu.process.send_signal(number)
                time.sleep(0.03)
            if case.fault == "slow":
                with contextlib.suppress(subprocess.TimeoutExpired):
                    gpu.process.wait(stall_s)
                control.target = -1
            try:
                code = gpu.process.wait(30)
            finally:
                gpu.process.kill()
        assert code == (-signal.SIGKILL if case.stop == "SIGKILL" else 0), gpu.log.read_text()
        return acting.result(), gpu.log.read_text()

    def _act(self):
        promises = []
        with contextlib.suppress(httpx.TransportError):
            for promise in self._write.act(self._gpu):
                promises.append(promise)
        return promises

    def _clear(self):
        delete_everything(self._gpu)
        folders = [self._gpu.data_dir / name for name in ("arrays", "jobs", "models")]
        eventually(lambda: not any(file for folder in folders for file in folder.iterdir()), timeout_s=10)


def _check_syncs(steps):
    """A killed process loses nothing that it has not synced, but a power cut would."""
    last_commit = len(steps) - steps[::-1].index(COMMIT)
    for index, step in enumerate(steps):
        call, name = step.split()
        if call in ("write", "link") and "/" in name:
            needed = {f"sync {Path(name).parent}", *([f"sync {name}"] if call == "write" else [])}
            assert needed <= set(steps[index:last_commit]), steps


def _choose_cases(name, steps, options):
    if options.commits:
        last_commit = max(index for index, step in enumerate(steps) if step == COMMIT)
        return [Case(last_commit, "failing", "SIGKILL"), Case(last_commit, "slow", "SIGINT twice")]
    kinds = [(fault, stop) for fault in ("slow", "failing") for stop in STOPS] + [("failing once", "SIGKILL")]
    cases = [
        Case(step, fault, stop) for step in range(len(steps)) for fault, stop in kinds if options.fault in (None, fault)
    ]
    return cases if options.sample is None else [random.Random(f"{options.sample} {name}").choice(cases)]


def _run(folder, options):
    with (folder / "control").open("r+b") as file:
        control = Control.from_buffer(mmap.mmap(file.fileno(), 0))
    failures = 0
    for name in options.writes or WRITES:
        with contextlib.closing(Trial(folder, control, WRITES[name])) as trial:
            steps = trial.trace()
            for case in _choose_cases(name, steps, options):
                title = f"{name}, step {case.step} ({steps[case.step]}), {case.fault}, {case.stop}"
                try:
                    print(f"ok     {title}: {trial.run(case)}", flush=True)
                except (AssertionError, subprocess.TimeoutExpired):
                    failures += 1
                    print(f"FAILED {title}\n{traceback.format_exc()}", flush=True)
    return int(failures > 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sample", metavar="SEED", help="run one random case of each write")
    parser.add_argument("--commits", action="store_true", help="run two cases at each write's last commit")
    parser.add_argument("--fault", choices=FAULTS, help="run only the cases that have this fault")
    parser.add_argument("writes", nargs="*", metavar="WRITE", help=", ".join(WRITES))
    options = parser.parse_args()
    if "FAULTY_DISK" in os.environ:
        return _run(Path(os.environ["FAULTY_DISK"]), options)
    # The services are forked from a process that has done their imports, so the library is loaded before all that.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        library = folder / "faulty_disk.so"
        source = Path(__file__).with_name("faulty_disk.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", library, source, "-ldl"], check=True)
        (folder / "control").write_bytes(bytes(ctypes.sizeof(Control)))
        env = os.environ | {"FAULTY_DISK": str(folder), "LD_PRELOAD": str(library)}
        return subprocess.call([sys.executable, "-m", __spec__.name, *sys.argv[1:]], env=env)


if __name__ == "__main__":
    sys.exit(main())
