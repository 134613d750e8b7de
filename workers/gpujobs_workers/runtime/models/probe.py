"""Tests whether ONNX Runtime computes on a GPU. The test runs in a subprocess, so a crash only disables models."""

import contextlib
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from gpujobs.core.errors import Error
from gpujobs_workers.paths import without_paths
from gpujobs_workers.runtime.models import LoadedModels

_PATIENCE_S = 40
_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
probe (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] by_cublas) {
    by_cudnn = Conv(x, x)
    root = Sqrt(by_cudnn)
    by_its_own_kernel = Div(by_cudnn, root)
    by_cublas = MatMul(by_its_own_kernel, by_cudnn)
}"""
_EXPECTED = 27.0
_NO_HANDLE = -1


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


def warm_up(models: LoadedModels, gpu: int | None) -> None:
    """Load and run a model, since a process's first takes many times as long as a small one does after that."""
    with contextlib.suppress(Error):  # The worker may be needed for kernels, and a model's job will hear for itself.
        models.load(_NO_HANDLE, memoryview(_encoded_model()), is_batched=False, tf32=False)
    models.forget([_NO_HANDLE])
    try_out(gpu)


def try_out(gpu: int | None) -> str | None:
    """Run a model that needs each of the provider's three sources of kernels, and say what went wrong, if anything."""
    import numpy as np

    from gpujobs_workers.runtime.models.session import ModelSession
    from gpujobs_workers.runtime.models.source import ModelSource

    try:
        session = ModelSession(ModelSource(_encoded_model()), gpu)
        session.check_placement()
        [result] = session.run_arrays({"x": np.full((1, 1, 2, 2), 1.5, np.float32)}).values()
    except Error as error:
        return f"ONNX Runtime's CUDA provider does not work: {error}"
    # A kernel that the build lacks for this card may leave its result unwritten, and report nothing.
    is_right = np.allclose(result, _EXPECTED, rtol=1e-3)
    return None if is_right else f"ONNX Runtime's CUDA provider gave {result.item()} for {_EXPECTED}"


def _encoded_model() -> bytes:
    import onnx.parser

    return bytes(onnx.parser.parse_model(_MODEL).SerializeToString())


if __name__ == "__main__":
    sys.exit(try_out(int(sys.argv[1])))
