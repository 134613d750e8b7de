"""Who is measured, and how each is asked to add two vectors."""

import contextlib
import importlib.metadata
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks import servers
from benchmarks.client import Client, npy, request

_START_S = 120


class Contender(NamedTuple):
    name: str
    distribution: str
    module: str
    encode: Callable[[np.ndarray], bytes]
    """The request for the sum of an array's two rows. Every answer ends with the sum's bytes."""
    crowded: tuple[str, ...] = ()
    """Flags that serve many small requests better, though one alone worse."""
    computes: bool = True

    @property
    def version(self) -> str | None:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(self.distribution)
        return None

    @contextlib.contextmanager
    def running(self, backend: str, *flags: str) -> Iterator[servers.Server]:
        """Once it has answered a job."""
        with (
            tempfile.TemporaryDirectory() as scratch,
            mock.patch.dict(os.environ, PEER_BACKEND=backend, TMPDIR=scratch, GPUJOBS_DATA_DIR=scratch),
            servers.running(*self.module.split(), *flags) as server,
        ):
            self.wait_for_result(server)
            yield server

    def wait_for_result(self, server: servers.Server) -> None:
        prepared, deadline = self.encode(np.ones((2, 16), np.float32)), time.monotonic() + _START_S
        while True:
            try:
                with contextlib.closing(Client(server.port)) as client:
                    client.exchange(prepared)
                return
            except (RuntimeError, ConnectionError):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


def _as_npy(target: str) -> Callable[[np.ndarray], bytes]:
    return lambda pair: request(target, npy(*pair), Content_Type="application/x-npy", Accept="application/x-npy")


def _for_triton(pair: np.ndarray) -> bytes:
    tensor = {"name": "pair", "datatype": "FP32", "shape": [1, *pair.shape]}
    tensor["parameters"] = {"binary_data_size": pair.nbytes}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return request("/v2/models/add/infer", head + pair.tobytes(), Inference_Header_Content_Length=str(len(head)))


def _raw(target: str) -> Callable[[np.ndarray], bytes]:
    return lambda pair: request(target, pair.tobytes(), Content_Type="application/octet-stream")


def _peer(name: str, distribution: str, module: str, encode: Callable[[np.ndarray], bytes], crowded: str) -> Contender:
    return Contender(name, distribution, f"benchmarks.peers.{module}", encode, tuple(crowded.split()))


GPUJOBS = Contender("gpujobs", "gpujobs", "gpujobs serve", _as_npy("/jobs?op=add"))
PEERS = [
    _peer("mosec", "mosec", "mosec_add", _raw("/inference"), "--workers 4 --batch 4"),
    _peer("Triton", "nvidia-pytriton", "triton_add", _for_triton, "--workers 4 --batch 16"),
    _peer("LitServe", "litserve", "litserve_add", _raw("/predict"), "--workers 4"),
    _peer("FastAPI and a pool", "fastapi", "pool_add", _raw("/add"), "--workers 2"),
]
BARE_SOCKET = Contender("a bare socket", "numpy", "benchmarks.peers.bare_socket", _raw("/"), computes=False)
