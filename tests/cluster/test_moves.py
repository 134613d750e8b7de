"""Where a cluster's arrays, programs and models are, and how they get to a job."""

import subprocess

import numpy as np
import pytest

from tests.cluster.conftest import joined
from tests.support.harness import assert_same, eventually, npy, refused, succeeded

MiB = 1 << 20


def total(gpu, array_id, **fields):
    record = succeeded(gpu.post(op="sum", inputs=[{"array": array_id}], **fields))
    return record["outputs"][0]["data"], record["device"]


def test_jobs_follow_their_arrays_which_move_between_nodes_and_not_through_the_front_end(site):
    site.add_node("a"), site.add_node("b")
    with site.serve("--host-memory-bytes", 0) as gpu:  # So whatever the front end holds is a file.
        files, x = gpu.data_dir / "arrays", np.arange(9 * MiB)  # It moves in three pieces.
        succeeded(gpu.post(op="arange", stop=len(x), keep="x", device="numpy:1"))
        assert total(gpu, "x") == (x.sum(), "numpy:1")
        assert total(gpu, "x", device="numpy:0") == (x.sum(), "numpy:0")
        assert sorted(gpu.http.get("/arrays/x").json()["devices"]) == ["numpy:0", "numpy:1"]
        assert not list(files.iterdir())

        gpu.put("durable", x[:MiB], device="numpy:0")
        [file] = files.iterdir()
        np.load(file, "r+")[:] = 0  # The answer is only right if the other node is the source.
        assert total(gpu, "durable", device="numpy:1") == (x[:MiB].sum(), "numpy:1")
        gpu.http.post("/arrays/durable/append", content=npy(x[:5]))  # And now, only if just the new rows are sent.
        for device in ("numpy:1", "numpy:0"):
            assert total(gpu, "durable", device=device) == (x[:MiB].sum() + 10, device)

        assert_same(gpu.fetch("x"), x)
        for array_id in ("x", "durable"):
            gpu.http.delete(f"/arrays/{array_id}")
        eventually(lambda: not list(site.cluster.folder.glob("**/*.npy")))


def test_a_program_that_one_node_built_runs_on_another(gpu, cpu):
    first = gpu.device(cpu.device)
    devices = gpu.http.get("/devices").json()["devices"]
    [twin] = [each["id"] for each in devices if each["name"] == first["name"] and each["node"] != first["node"]]
    source = "kernel void far(global int* x) { x[0] += 7; }"
    program = gpu.http.post("/programs", json={"language": "opencl", "source": source, "device": first["id"]}).json()
    job = {"op": "kernel", "program": program["id"], "args": [{"inout": [1]}], "global_size": 1}
    assert gpu.data(job, device=twin) == [8]


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "none", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_node_gives_up_only_arrays_that_are_also_elsewhere(site, small_disk):
    site.add_node("small", env={"GPUJOBS_DATA_DIR": str(small_disk), "GPUJOBS_HOST_MEMORY_BYTES": "0"})
    with site.serve() as gpu:
        joined(gpu, "small")
        ones = {"op": "ones", "shape": 8 * MiB, "dtype": "uint8"}
        succeeded(gpu.post(ones, keep="first"))
        gpu.put("uploaded", np.ones(8 * MiB, "u1"), device="numpy")
        succeeded(gpu.post(ones, keep="second"))
        refused(gpu.post(ones, keep="third"), "storage_full", "on the node small", status=507)
        refused(gpu.post(op="sum", inputs=[{"array": "uploaded"}]), "storage_full", status=507)
        assert [total(gpu, each)[0] for each in ("first", "second")] == [8 * MiB] * 2
        assert gpu.fetch("uploaded").sum() == 8 * MiB
