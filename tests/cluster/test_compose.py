"""The head's command in the Compose file, run without a container."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil
import yaml

from benchmarks.ray_cluster import require_offline
from tests.support.harness import Server


def test_the_head_serves_and_stops_when_ray_does(tmp_path):
    require_offline()
    compose = yaml.load((Path(__file__).parents[2] / "docker-compose.ray.yml").read_text(), yaml.BaseLoader)
    *shell, script = compose["services"]["head"]["command"]
    script = script.replace("--head", "--head --node-ip-address=127.0.0.1 --temp-dir=$RAY_TMPDIR/ray")
    env = compose["x-node"]["environment"] | {
        "GPUJOBS_HOST": "127.0.0.1",
        "GPUJOBS_PORT": "0",
        "GPUJOBS_DATA_DIR": str(tmp_path / "data"),
        "GPUJOBS_DEVICES": "numpy",
        "RAY_AUTH_TOKEN": "0123456789abcdef",
        "RAY_TMPDIR": f"{Path.home()}/compose",  # So that `auto` finds this cluster, and no other test's.
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    gpu = Server(tmp_path, env=env, command=["setsid", *shell, script])
    try:
        with gpu:
            assert gpu.data(op="add", inputs=[1, 2]) == 3
            for process in psutil.process_iter(["name"]):
                if process.info["name"] == "raylet" and os.getsid(process.pid) == gpu.process.pid:
                    process.terminate()
            assert gpu.process.wait(60) == 0
            assert gpu.log_lines("stopping, because Ray has ended on this machine")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(gpu.process.pid, signal.SIGKILL)
