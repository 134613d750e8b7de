"""Data directories that earlier releases wrote open whole."""

import shutil
from pathlib import Path

import numpy as np

from tests.support.harness import Server, assert_same, eventually, succeeded
from tests.support.models import step

TABLE = np.arange(9, dtype="f4").reshape(3, 3)


def serve_copy(tmp_path, name):
    shutil.copytree(Path(__file__).parents[1] / "data" / name, tmp_path / "data")
    return Server(tmp_path, "--devices", "numpy,opencl:cpu", "--result-keep-s", 10**9)


def run_stored_program(gpu):
    [program] = succeeded(gpu.http.get("/programs"))["programs"]
    args = [{"inout": {"data": [1, 2], "dtype": "int32"}}]
    return gpu.data(op="kernel", program=program["id"], args=args, global_size=2)


def test_format_3_opens_with_its_array_and_program(tmp_path, cpu):
    with serve_copy(tmp_path, "format-3") as gpu:
        assert_same(gpu.fetch("table"), TABLE)
        assert run_stored_program(gpu) == [3, 6]


def test_format_5_opens_with_its_arrays_program_model_and_jobs(tmp_path, cpu):
    """That service was killed with four jobs unfinished. Before that, `x` was replaced and one model was deleted."""
    with serve_copy(tmp_path, "format-5") as gpu:
        jobs = {job["label"]: gpu.record(f"/jobs/{job['id']}") for job in succeeded(gpu.http.get("/jobs"))["jobs"]}
        assert jobs.pop("failed")["error"]["code"] == "run_failed"
        keeping = jobs.pop("arrays")
        assert {label: job["outputs"][0]["data"] for label, job in jobs.items()} == {
            "small output": 36,
            "large output": [1] * 8200,
            "large request": 8200,
            "model": [-1, -2, -3],
            "program": [3, 6],
        }
        repeat = gpu.http.post("/jobs", json={"op": "zeros", "shape": 1}, headers={"Idempotency-Key": "once"})
        assert keeping["id"] in repeat.json()["detail"]

        arrays = {array["id"]: gpu.fetch(array["id"]).tolist() for array in gpu.http.get("/arrays").json()["arrays"]}
        assert arrays == {"sum": [11, 22, 33], "table": TABLE.tolist(), "x": [4, 5, 6]}
        [model] = succeeded(gpu.http.get("/models"))["models"]
        assert (model["id"], model["max_batch"]) == ("square", 4)
        assert gpu.data(step("square", {"array": "x"})) == [16, 25, 36]
        assert run_stored_program(gpu) == [3, 6]
        eventually(lambda: [file.suffix for file in (gpu.data_dir / "jobs").iterdir()] == [".outputs"])
        assert not (gpu.data_dir / "orphaned").exists()
