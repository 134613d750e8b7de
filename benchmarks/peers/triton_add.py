"""Starts the tritonserver in the wheel nvidia-pytriton, on a repository with one Python model."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from benchmarks.peers import read_flags

CONFIG = """
backend: "python"
max_batch_size: %d
input { name: "pair" data_type: TYPE_FP32 dims: [2, -1] }
output { name: "sum" data_type: TYPE_FP32 dims: [-1] }
instance_group { count: %d kind: KIND_CPU }
"""

if __name__ == "__main__":
    flags, scratch = read_flags(), Path(os.environ["TMPDIR"])
    models, backends = scratch / "models", scratch / "backends"
    home = Path(importlib.util.find_spec("pytriton").origin).with_name("tritonserver")
    (version := models / "add/1").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("triton_model.py"), version / "model.py")
    shutil.copytree(home / "backends", backends)
    stubs = home / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copytree(stubs, backends / "python", dirs_exist_ok=True)
    batching = "dynamic_batching {}" if flags.batch > 1 else ""
    (version.parent / "config.pbtxt").write_text(CONFIG % (flags.batch, flags.workers) + batching)

    libraries = sysconfig.get_config_var("LIBDIR"), home.parents[1] / "nvidia_pytriton.libs"
    os.environ["LD_LIBRARY_PATH"] = ":".join([*map(str, libraries), os.environ.get("LD_LIBRARY_PATH", "")])
    # Its interpreter is the first on the PATH, and ignores PYTHONPATH.
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["BENCHMARKS_PARENT"] = str(Path(__file__).parents[2])
    os.execl(
        home / "bin/tritonserver",
        "tritonserver",
        *(f"--model-repository={models}", f"--backend-directory={backends}"),
        *("--http-address=127.0.0.1", f"--http-port={flags.port}"),
        *("--allow-grpc=false", "--allow-metrics=false", "--log-info=false"),
        f"--backend-config=python,shm-region-prefix-name=benchmark_{os.getpid()}_",
    )
