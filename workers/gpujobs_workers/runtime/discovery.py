"""Lists a backend's devices, and disables kernels and models on those that cannot have a confined worker."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

import gpujobs
from gpujobs.core.records import Unavailable
from gpujobs_workers.backends import discover
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import Discovered
from gpujobs_workers.runtime.confinement import Confinement, why_unconfined


class _Obstacle(NamedTuple):
    reason: str
    remedy: str


class _Trial(NamedTuple):
    protections: list[str]
    unreadable: list[str]
    """The parts of the installation that Landlock hides although it was told to allow them."""


def discover_devices(backend: str, *, allow_unconfined: bool) -> Discovered:
    """Call this before any driver is loaded, since it forks."""
    trial = _try_confinement()
    found = discover(backend)
    devices = []
    unavailable = list(found.unavailable)
    for device in found.devices:
        obstacle = _host_obstacle(trial, allow_unconfined=allow_unconfined) or _card_obstacle(device)
        devices.append(_without_users_code(device, obstacle) if obstacle else device)
        if obstacle and device.languages:
            reason = f"no kernel runs on {device.name}, since {obstacle.reason}"
            unavailable.append(Unavailable(backend=backend, reason=reason, hint=obstacle.remedy))
    return Discovered(devices, unavailable, trial.protections)


def _host_obstacle(trial: _Trial, *, allow_unconfined: bool) -> _Obstacle | None:
    if trial.unreadable:
        return _Obstacle(
            f"Landlock's rules have no effect on the file system that holds {trial.unreadable[0]}, "
            "as with a Windows drive such as /mnt/c in WSL2",
            "install it on a Linux file system, such as in the home folder",
        )
    if not allow_unconfined and (reason := why_unconfined(trial.protections)):
        return _Obstacle(
            f"{reason}, and --allow-unconfined is not given",
            "add that, or pass --allow-unconfined if every caller may have the rights of the service's user",
        )
    return None


def _card_obstacle(device: DeviceSpec) -> _Obstacle | None:
    if device.is_nvidia and device.uuid:
        from gpujobs_workers.runtime.monitor import is_exclusive

        if is_exclusive(device.uuid):
            return _Obstacle(
                "the card is in exclusive-process mode, and users' code needs a process of its own",
                f"as root, run nvidia-smi --id=GPU-{device.uuid} --compute-mode=DEFAULT, and restart the service",
            )
    return None


def _without_users_code(device: DeviceSpec, obstacle: _Obstacle) -> DeviceSpec:
    explanation = f"{obstacle.reason}; {obstacle.remedy}"
    if device.languages:
        device = replace(device, languages=frozenset(), properties=device.properties | {"no_kernels": explanation})
    if "onnx" in device.ops:
        device = replace(device, ops=device.ops - {"onnx"}, no_models=explanation)
    return device


def _try_confinement() -> _Trial:
    """Confine a fork of this process, and report which protections worked."""
    installation = {"gpujobs": gpujobs.__file__, "Python": os.__file__, "Python's packages": msgspec.__file__}
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            confinement = Confinement((), allow_unconfined=True)
            confinement.restrict_calls()
            unreadable = [name for name, file in installation.items() if _is_hidden(Path(file))]
            os.write(writing, json.dumps([confinement.protections, unreadable]).encode())
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(pid, 0)
    with os.fdopen(reading) as report:
        return _Trial(*json.loads(report.read() or "[[], []]"))


def _is_hidden(file: Path) -> bool:
    try:
        file.open("rb").close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False
