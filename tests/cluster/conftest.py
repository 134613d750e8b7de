import signal
import uuid

import pytest

from tests.support.harness import Server, eventually


class Site:
    """One test's own nodes, and front ends that serve only those."""

    def __init__(self, cluster, directory):
        self.cluster = cluster
        self.nodes = []
        self._directory = directory
        self._label = uuid.uuid4().hex

    def add_node(self, name=None, **options):
        self.nodes.append(self.cluster.add_node(node_name=name, labels={"test": self._label}, **options))
        return self.nodes[-1]

    def serve(self, *flags, devices="numpy"):
        flags = "--ray", self.cluster.address, "--ray-nodes", f"test={self._label}", "--devices", devices, *flags
        return Server(self._directory, *flags, env=self.cluster.env)


@pytest.fixture
def site(ray_cluster, tmp_path):
    yield (site := Site(ray_cluster, tmp_path))
    for node in site.nodes:
        node.signal(signal.SIGKILL)


def ready(gpu):
    """By node, the id of its device."""
    return {each["node"]: each["id"] for each in gpu.http.get("/devices").json()["devices"] if each["state"] == "ready"}


def joined(gpu, *names):
    return eventually(lambda: (found := ready(gpu)).keys() == set(names) and found, timeout_s=120)
