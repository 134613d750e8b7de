"""Starting and stopping the contenders, each on its own loopback port."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil

_GRACE_S = 3


class Server(NamedTuple):
    port: int
    process: psutil.Process

    def get(self, route: str, key: str = "") -> Any:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.addheaders = [("Authorization", f"Bearer {key}")] if key else []
        with opener.open(f"http://127.0.0.1:{self.port}{route}", timeout=60) as response:
            return json.load(response)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(module: str, *arguments: str, port: int = 0) -> Iterator[Server]:
    port = port or free_port()
    command = [sys.executable, "-m", module, *arguments, "--port", str(port)]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
    ) as process:
        try:
            _wait_for(port, process)
            yield Server(port, psutil.Process(process.pid))
        finally:
            process.terminate()  # Some would leave shared memory behind.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_S)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def gpujobs(*flags: str, key: str = "") -> Iterator[Server]:
    with (
        tempfile.TemporaryDirectory() as data,
        running("gpujobs", "serve", "--data-dir", data, *flags) as server,
    ):
        # A cluster's nodes join in their own time.
        if "--ray" not in flags and not (listing := server.get("/devices", key))["devices"]:
            reasons = (f"\n  {each['backend']}: {each['reason']}" for each in listing["unavailable"])
            raise SystemExit(f"this machine has no device for this benchmark{''.join(reasons)}")
        yield server


def _wait_for(port: int, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.01)
    raise RuntimeError(f"{process.args!r} did not start")
