"""How much memory this process may use, which a container, systemd or Slurm can set below what the machine has."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from gpujobs_workers.devices.spec import DeviceSpec

_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


@functools.cache
def memory_limit(proc: Path = Path("/proc/self")) -> int:
    """Return the smallest of the machine's memory and the limits of the process's cgroup and of those above it."""
    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError):
        for folder in _cgroup_folders(proc):
            for name in _LIMIT_FILES:
                with contextlib.suppress(OSError, ValueError):  # A file holds "max" where there is no limit.
                    limits.append(int((folder / name).read_text()))
    return min(limits)


def device_share(device: DeviceSpec) -> int:
    """Return how many bytes of stored arrays a card may hold by default.

    An integrated GPU's memory is the host's, of which requests and scratch arrays already take a quarter each.
    """
    share = device.total_bytes * 3 // 4
    is_integrated = device.type != "cpu" and device.properties.get("unified_memory")
    return min(share, memory_limit() // 4) if is_integrated else share


def _cgroup_folders(proc: Path) -> Iterator[Path]:
    """Yield the folder of the process's cgroup and those above it, in both versions of cgroups."""
    groups = {}
    for line in (proc / "cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in (proc / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, file_system = line.partition(" - ")
        if own := groups.get(file_system.partition(" ")[0]):
            root, mount_point = mount.split()[3:5]  # A container sees only a part of the hierarchy.
            visible = [group for group in (own, *own.parents) if group.is_relative_to(root)]
            yield from (Path(mount_point, group.relative_to(root)) for group in visible)
