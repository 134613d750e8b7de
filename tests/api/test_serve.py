"""Starting the service, and its data directory."""

import contextlib
import sqlite3
import subprocess
import sys

import psutil
import pytest

from gpujobs_service.db import Store
from tests.support.harness import Server, start_service, succeeded


@pytest.fixture
def refusal(tmp_path):
    def refusal(*flags):
        process = start_service(log := tmp_path / "service.log", *flags)
        try:
            assert process.wait(60) == 1
        finally:
            process.kill()
        [line] = log.read_text().splitlines()
        return line

    return refusal


def test_the_start_message_has_the_devices_and_a_line_that_works(gpu):
    log = gpu.log.read_text()
    assert all(device["id"] in log for device in gpu.http.get("/devices").json()["devices"])
    line = gpu.wait_for_log(r"Try: +(.*)")[1]
    assert '"data":[4,6]' in subprocess.run(line, shell=True, capture_output=True, text=True, timeout=60).stdout


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--host", "gpus.test"], "loopback only"),
        (["--api-keys", "a:hunter2,b:hunter2"], "is not valid: a and b have the same secret"),
        (["--api-keys", "hunter2"], "is not valid: entry 1 is not name:secret"),
        (["--devices", "gpus"], "did you mean 'gpu'?"),
        (["--ray", "ray://head:10001"], "it takes the head's host:port"),
        (["--ray-nodes", "pool"], "it is not name=value"),
        (["--max-steps", "many"], "--max-steps or GPUJOBS_MAX_STEPS is 'many'"),
    ],
)
def test_a_wrong_setting(refusal, tmp_path, flags, phrase):
    assert phrase in refusal("--port", 0, "--data-dir", tmp_path, *flags)


def test_a_port_or_a_data_directory_in_use(gpu, refusal, tmp_path):
    assert "--port" in refusal("--port", gpu.port, "--data-dir", tmp_path)
    assert "another service is using" in refusal("--port", 0, "--data-dir", gpu.data_dir)


def test_without_a_cluster_ray_is_not_imported(gpu):
    libraries = " ".join(each.path for each in psutil.Process(gpu.process.pid).memory_maps())
    assert ("httptools" in libraries, "_raylet" in libraries) == (True, False)


def test_a_flag_beats_the_environment(tmp_path):
    env = {"GPUJOBS_DEVICES": "hip", "GPUJOBS_DEFAULT_DEVICE": "onnx"}
    with Server(tmp_path, "--devices", "numpy,onnx", env=env) as gpu:
        assert succeeded(gpu.post(op="add", inputs=[1, 2]))["device"] == "onnx:0"


def test_a_device_keeps_its_number_and_a_new_one_takes_an_absent_ones(tmp_path):
    for node, cards, numbers in [
        ("", "a", [0]),
        ("", "b", [0]),
        ("", "cb", [1, 0]),
        ("", "c", [1]),
        ("other", "d", [2]),
        ("", "cea", [1, 0, 3]),
    ]:
        with contextlib.closing(Store(tmp_path)) as store:
            assert store.device_numbers(node, [("cuda", card) for card in cards]) == numbers
    with contextlib.closing(Store(tmp_path)) as store:
        identities = ["NVIDIA CUDA/a", "Portable Computing Language/Zen/1", "NVIDIA CUDA/b"]
        assert [store.device_numbers("", [("opencl", identity)]) for identity in identities] == [[0], [1], [0]]


def test_a_data_directory_from_a_later_release_is_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "gpujobs.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    command = [sys.executable, "-m", "gpujobs", "serve", "--port", "0", "--data-dir", tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=60)
    [line] = finished.stderr.splitlines()
    assert (finished.returncode, "format 99" in line) == (1, True)
