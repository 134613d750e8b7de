"""Which nodes and GPUs a front end takes, and what their devices are called."""

import socket

from tests.cluster.conftest import joined
from tests.support.harness import Server, eventually, kill, start_service


def reserve_a_gpu():
    import ray

    @ray.remote(num_cpus=0, num_gpus=1, resources={"reserving": 1})
    class Neighbour:
        def gpus(self):
            return ray.get_gpu_ids()

    return ray.get(Neighbour.options(name="neighbour", lifetime="detached").remote().gpus.remote())


def free_gpus():
    from ray._private.state import available_resources_per_node

    return [each.get("GPU", 0) for each in available_resources_per_node().values() if "reserving" in each]


def test_gpus_are_reserved_and_workers_see_no_others(site):
    """Ray only counts GPUs, so these need not exist."""
    site.add_node("cards", num_gpus=3, resources={"reserving": 2})
    site.add_node("plain")
    [theirs] = site.cluster.run(reserve_a_gpu)
    with site.serve(devices="cuda,numpy") as gpu:
        ids = joined(gpu, "cards", "plain")
        cards, plain = (gpu.worker(ids[name]).environ() for name in ("cards", "plain"))
        assert sorted([*cards["CUDA_VISIBLE_DEVICES"].split(","), str(theirs)]) == ["0", "1", "2"]
        assert plain["CUDA_VISIBLE_DEVICES"] == ""
        assert not [name for name in cards if name.startswith(("RAY_", "OMP_"))]
        eventually(lambda: site.cluster.run(free_gpus) == [0])
        reasons = [each["reason"] for each in gpu.http.get("/devices").json()["unavailable"]]
        assert "on cards, others have reserved 1 of the node's 3 GPUs" in reasons
    with site.serve("--ray-gpus", 1, devices="cuda,numpy") as gpu:
        assert joined(gpu, "cards", "plain") == ids
        eventually(lambda: site.cluster.run(free_gpus) == [1])


def test_nodes_without_names_one_that_cannot_start_and_one_that_is_to_do_no_work(site, tmp_path):
    site.add_node(), site.add_node(), site.add_node("idle", num_cpus=0)
    (tmp_path / "file").touch()
    site.add_node("broken", env={"GPUJOBS_DATA_DIR": str(tmp_path / "file")})
    with site.serve() as gpu:
        host = socket.gethostname()
        ids = joined(gpu, host, f"{host}-2")
        [trouble] = eventually(lambda: gpu.http.get("/devices").json()["unavailable"])
        assert trouble["reason"].startswith(f"on broken, cannot use {tmp_path}/file")

        kill(gpu.worker(ids[host]))
        [line] = eventually(lambda: gpu.log_lines("replacing a worker"))
        assert (line["node"], line["device"], gpu.device(ids[host])["restarts"]) == (host, ids[host], 1)


def test_a_machine_that_becomes_the_head_keeps_its_ids_and_arrays(ray_cluster, tmp_path):
    with Server(tmp_path, "--devices", "numpy") as gpu:
        gpu.http.put("/arrays/x", json=[1, 2])
    flags = "--devices", "numpy", "--ray", ray_cluster.address, "--ray-nodes", "test=head"
    with Server(tmp_path, *flags, env=ray_cluster.env) as gpu:
        assert joined(gpu, "head") == {"head": "numpy:0"}
        assert gpu.data(op="sum", inputs=[{"array": "x"}], device="numpy:0") == 3


def test_a_wrong_token_or_address_is_one_line(ray_cluster, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address, phrase in {
            ray_cluster.address: "token",
            f"127.0.0.1:{unused.getsockname()[1]}": "refused",
        }.items():
            flags = "--port", 0, "--data-dir", tmp_path / "data", "--ray", address
            process = start_service(log := tmp_path / "log", *flags, env=ray_cluster.env | {"RAY_AUTH_TOKEN": "wrong"})
            try:
                assert process.wait(60) == 1
            finally:
                process.kill()
            said = log.read_text().splitlines()[-1]
            assert phrase in said.removeprefix(f"gpujobs: cannot use the Ray cluster at {address}").split("; this")[0]


def test_the_table_of_devices_names_their_nodes(cli):
    heading, *rows = [line.split()[:2] for line in cli("devices --device numpy").out.splitlines()[:3]]
    assert (heading, {node for _, node in rows}) == (["ID", "NODE"], {"first", "second"})
