"""Tests whether ONNX Runtime computes on a GPU. The test runs in a subprocess, so a crash only disables models."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from gpujobs.core.errors import Error
from gpujobs_workers.paths import without_paths

_PATIENCE_S = 40


def why_no_models(gpu: int) -> str | None:
    package = find_spec("onnxruntime")
    if not (package and package.origin and any(Path(package.origin).parent.glob("capi/*providers_cuda*"))):
        return "onnxruntime-gpu is not installed: use the extra onnx-cuda13 or onnx-cuda12, in place of onnx"
    command = [sys.executable, "-P", "-m", __name__, str(gpu)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_S)
    except subprocess.TimeoutExpired:
        return f"ONNX Runtime's CUDA provider did not start within {_PATIENCE_S} s"
    if not done.returncode:
        return None
    said = " ".join(without_paths(re.sub(r"\x1b\[[\d;]*m", "", done.stderr)).split())
    return said[-1000:] or f"ONNX Runtime's CUDA provider crashed, with status {done.returncode}"


if __name__ == "__main__":
    from gpujobs_workers.runtime.models.session import try_out

    try:
        try_out(int(sys.argv[1]))
    except Error as error:
        sys.exit(error.reason)
