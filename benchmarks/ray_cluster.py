"""A Ray cluster on this machine, whose nodes can be killed and frozen. It only starts under `scripts/offline`."""

import contextlib
import multiprocessing
import os
import secrets
import signal
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self
from unittest import mock

import psutil

_cluster: Any = None


class RayNode:
    def __init__(self, pids: dict[str, int]) -> None:
        self.raylet = psutil.Process(pids["raylet"])
        self._roots = list(map(psutil.Process, pids.values()))

    def processes(self) -> list[psutil.Process]:
        found = []
        for root in self._roots:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += root, *root.children(recursive=True)
        return found

    def signal(self, number: int) -> None:
        """To all of its processes, as if it happened to the machine."""
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class RayCluster:
    """Ray's own helper runs in another process, which spares this one its threads and hooks."""

    def __init__(self, everywhere: dict[str, str] | None = None, **head: Any) -> None:
        """`everywhere` is added to each node's environment."""
        require_offline()
        self.env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        """What a front end needs."""
        self.folder = Path(tempfile.mkdtemp(dir=Path.home()))
        """Where nodes keep their files."""
        self._nodes: list[RayNode] = []
        spawn = multiprocessing.get_context("spawn")
        self._host = ProcessPoolExecutor(
            1, spawn, _prepare, (self.env | {"GPUJOBS_DATA_DIR": str(self.folder)} | (everywhere or {}),)
        )
        self.head = self.add_node(**{"node_name": "head", "num_cpus": 0, **head})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for node in reversed(self._nodes):
            node.signal(signal.SIGKILL)
        self._host.submit(os._exit, 0)  # Ray would wait for the nodes to say goodbye.
        self._host.shutdown()

    def add_node(self, env: dict[str, str] | None = None, **options: Any) -> RayNode:
        self.address, pids = self._host.submit(_add_node, env or {}, options).result(120)
        self._nodes.append(RayNode(pids))
        return self._nodes[-1]

    def run(self, function: Any, *arguments: Any) -> Any:
        """As another of the cluster's users."""
        return self._host.submit(_as_driver, function, *arguments).result(120)


def require_offline() -> None:
    is_cut_off = [name for name, interface in psutil.net_if_stats().items() if interface.isup] == ["lo"]
    if not (is_cut_off and Path("~/ray_bootstrap_config.yaml").expanduser().exists()):
        raise RuntimeError("Ray reaches out by default, so run this under scripts/offline")


def _prepare(env: dict[str, str]) -> None:
    warnings.simplefilter("ignore")
    os.environ.update(env, RAY_worker_niceness="0", RAY_memory_monitor_refresh_ms="0")


def _add_node(env: dict[str, str], options: dict[str, Any]) -> tuple[str, dict[str, int]]:
    from ray.cluster_utils import Cluster

    global _cluster
    _cluster = _cluster or Cluster()
    lean = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
    with mock.patch.dict(os.environ, env):
        node = _cluster.add_node(node_ip_address="127.0.0.1", **lean, **options)
    return _cluster.address, {
        kind: each[0].process.pid for kind, each in node.all_processes.items() if kind != "reaper"
    }


def _as_driver(function: Any, *arguments: Any) -> Any:
    import ray

    ray.init(_cluster.address, ignore_reinit_error=True, logging_level="ERROR")
    return function(*arguments)
