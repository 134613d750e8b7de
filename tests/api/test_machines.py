"""Machines that are unlike this one, with stand-ins for what their drivers and kernels say."""

import fcntl
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import Discovered, ReadTelemetry
from gpujobs_workers.memory.limit import device_share, memory_limit
from gpujobs_workers.runtime import discovery
from gpujobs_workers.runtime.monitor import Monitor
from tests.support.harness import HAS_NVIDIA_GPU

ROOT = Path(__file__).parents[2]
EXTRAS = runpy.run_path(str(ROOT / "scripts" / "choose_extras.py"))


def card(uuid="a", **fields):
    known = {"backend": "cuda", "type": "gpu", "name": f"card {uuid}", "runtime_version": "", "total_bytes": 1 << 50}
    able = {"ops": frozenset({"add", "onnx"}), "dtypes": frozenset(), "languages": frozenset({"cuda"})}
    return DeviceSpec(identity=uuid, uuid=uuid, **known, **able, **fields)


@pytest.fixture
def nvml(monkeypatch):
    """NVML, refusing everything but what a test then sets. A dict stands for a function of one argument."""

    def refuse(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def answer(name, table):
        monkeypatch.setattr(pynvml, name, lambda key=None, *_: table[key] if key in table else refuse())

    for name in [name for name in dir(pynvml) if name.startswith("nvml") and callable(getattr(pynvml, name))]:
        monkeypatch.setattr(pynvml, name, refuse)
    for name in ("nvmlInit", "nvmlShutdown", "nvmlEventSetCreate"):
        answer(name, {None: None})
    return answer


def test_a_card_in_exclusive_process_mode_says_why_it_runs_no_kernels(nvml, monkeypatch):
    nvml("nvmlDeviceGetHandleByUUID", {"GPU-a": "a", "GPU-b": "b"})
    nvml("nvmlDeviceGetComputeMode", {"a": pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, "b": 0})
    monkeypatch.setattr(discovery, "discover", lambda _: Discovered([card("a"), card("b"), card("unknown")], []))
    monkeypatch.setattr(discovery, "_try_confinement", lambda: SimpleNamespace(protections=[], unreadable=[]))
    found = discovery.discover_devices("cuda", allow_unconfined=True)
    assert [device.runs_users_code for device in found.devices] == [False, True, True]
    assert "exclusive-process" in found.devices[0].properties["no_kernels"]
    assert ["--compute-mode=DEFAULT" in entry["hint"] for entry in found.unavailable] == [True]


def test_mig_instances_have_their_cards_telemetry(nvml, monkeypatch):
    nvml("nvmlDeviceGetHandleByUUID", {"MIG-a": "first", "MIG-b": "second"})
    nvml("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", {"first": "card", "second": "card"})
    nvml("nvmlDeviceGetUUID", {"card": "GPU-c"})
    nvml("nvmlDeviceRegisterEvents", {"card": None})
    nvml("nvmlDeviceGetTemperature", {"card": 55})
    monitor = Monitor()
    monitor(ReadTelemetry(["a", "b"]), [])
    events = [SimpleNamespace(device="card", eventData=31)]
    refuse = pynvml.nvmlEventSetWait_v2
    monkeypatch.setattr(pynvml, "nvmlEventSetWait_v2", lambda *_: events.pop() if events else refuse())
    [readings] = monitor(ReadTelemetry(["a", "b"]), [])
    found = [(each["temperature_c"], [xid["xid"] for xid in each["xid_errors"]]) for each in readings.cards.values()]
    assert found == [(55, [31])] * 2


@pytest.mark.parametrize(
    ("membership", "mount", "files"),
    [
        ("0::/system.slice/a.service", "/ {} rw - cgroup2", {"system.slice/a.service/memory.max": 4096}),
        ("0::/job/step", "/ {} rw - cgroup2", {"job/memory.max": 4096, "job/step/memory.max": "max"}),
        ("0::/", "/ {} rw shared:1 - cgroup2", {"memory.high": 4096, "memory.max": 8192}),
        ("4:memory:/slurm/job\n1:cpu:/", "/ {} rw - cgroup", {"slurm/job/memory.limit_in_bytes": 4096}),
        ("4:memory:/docker/a", "/docker/a {} rw - cgroup", {"memory.limit_in_bytes": 4096}),
    ],
    ids=["systemd", "Slurm", "a container", "Slurm on version 1", "a container on version 1"],
)
def test_memory_is_that_of_the_processs_own_cgroup(tmp_path, membership, mount, files):
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(f"1 1 0:1 / / rw - ext4 a rw\n2 1 0:2 {mount.format(tmp_path)} cgroup rw\n")
    for name, limit in {"neighbour/memory.max": 1, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    assert memory_limit(tmp_path) == 4096
    assert memory_limit(tmp_path / "absent") == psutil.virtual_memory().total


def test_unified_memory_is_not_given_out_twice():
    assert device_share(card()) == 3 << 48
    assert device_share(card(properties={"unified_memory": True})) == memory_limit() // 4


@pytest.mark.parametrize(
    ("driver", "cards", "machine", "extras"),
    [
        (13, [(9, 0)], "x86_64", "onnx-cuda13 cuda13"),
        (13, [(7, 0)], "x86_64", "onnx-cuda12 cuda12"),
        (13, [(8, 6), (6, 1)], "x86_64", "onnx-cuda12 cuda12"),
        (13, [], "x86_64", "onnx-cuda13 cuda13"),
        (14, [(13, 0)], "aarch64", "onnx-cuda13 cuda13"),
        (12, [(9, 0)], "aarch64", "onnx cuda12"),
        (12, [(3, 7)], "x86_64", "onnx"),
        (11, [(8, 0)], "x86_64", "onnx"),
        (0, [], "x86_64", "onnx"),
    ],
)
def test_setup_chooses_a_cuda_that_compiles_for_the_cards(driver, cards, machine, extras):
    assert EXTRAS["choose"](driver, cards, machine, (2, 35)) == extras.split()


@pytest.mark.skipif(not HAS_NVIDIA_GPU, reason="no GPU")
def test_setup_asks_the_real_card(gpu, cuda):
    program = "import choose_extras; print('%d.%d' % choose_extras.ask_driver()[1][0])"
    said = subprocess.check_output([sys.executable, "-B", "-c", program], cwd=ROOT / "scripts", text=True, timeout=60)
    assert said.strip() == gpu.device(cuda)["properties"]["compute_capability"]


@pytest.mark.parametrize("is_one_name", [False, True])
def test_nodes_that_share_a_home_keep_each_others_folders(tmp_path, monkeypatch, is_one_name):
    node_setup = pytest.importorskip("gpujobs_service.cluster.node_setup")
    flock = fcntl.flock

    def as_over_nfs(fd, how):
        """Another machine never sees a lock on a folder, nor, where NFS is mounted with `nolock`, one on a file."""
        if is_one_name and Path(f"/proc/self/fd/{fd}").is_file():
            flock(fd, how)

    monkeypatch.setattr(fcntl, "flock", as_over_nfs)
    monkeypatch.setattr(socket, "gethostname", lambda: "first")
    ended = tmp_path / "first" / "gpujobs-ended"
    ended.mkdir(parents=True)
    first = node_setup.claim_folder(tmp_path)
    monkeypatch.setattr(socket, "gethostname", lambda: "first" if is_one_name else "second")
    second = node_setup.claim_folder(tmp_path)
    assert [folder.exists() for folder in (first, second, ended)] == [True, True, False]
