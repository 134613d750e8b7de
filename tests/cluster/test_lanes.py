"""What a single machine promises of its queues and its memory holds across Ray."""

import json

import numpy as np

from tests.api.test_async import ENDLESS
from tests.support.harness import eventually, npy, read_response, refused, succeeded

MiB = 1 << 20


def test_a_small_job_does_not_overtake_one_whose_body_is_still_on_its_way(gpu, background):
    large = background(gpu.http.post, "/jobs?op=sum&device=numpy:0", content=npy(np.ones(8 * MiB)))
    eventually(lambda: large.done() or gpu.http.get("/jobs?status=running").json()["jobs"])
    url = gpu.submit(ENDLESS)
    assert large.result().json()["outputs"][0]["data"] == 8 * MiB
    eventually(lambda: gpu.record(url, wait=0)["status"] == "running")
    gpu.http.post(f"{url}/cancel")
    assert gpu.record(url)["status"] == "cancelled"


def test_a_full_object_store_at_the_front_end_costs_only_that_job(site):
    site.add_node("only", object_store_memory=400 * MiB)
    with site.serve() as gpu:
        succeeded(gpu.post(op="arange", stop=3, keep="scratch"))
        refused(
            gpu.send({"op": "zeros", "shape": 160 * MiB, "dtype": "uint8"}), "queue_full", "object store", status=429
        )
        assert gpu.data(op="sum", inputs=[{"array": "scratch"}]) == 3


def test_a_job_does_not_run_until_there_is_memory_for_its_outputs(site):
    site.add_node("only")
    body = json.dumps({"op": "ones", "shape": 32 * MiB, "dtype": "uint8"}).encode()
    with site.serve("--request-memory-bytes", MiB, "--request-wait-s", 0.5) as gpu:
        with gpu.connect("POST /jobs", body, Content_Length=len(body), Accept="application/x-npy") as slow_reader:
            eventually(lambda: gpu.http.get("/jobs?status=succeeded").json()["jobs"])
            problem = refused(gpu.post(op="ones", shape=MiB), "queue_full", "request_memory_bytes", status=429)
            assert gpu.record(f"/jobs/{problem['job']}")["timing"]["run_ms"] == 0
            with slow_reader.makefile("rb") as stream:
                assert read_response(stream).status_code == 200
        assert gpu.run("ones", shape=MiB).sum() == MiB
