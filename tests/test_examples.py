"""The examples, run as their readers would."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def matmul(gpu, dialect, tmp_path, mistake=("", "")):
    name = {"cuda": "matmul.cu", "opencl": "matmul.cl"}[dialect.language]
    (tmp_path / name).write_text((EXAMPLES / name).read_text().replace(*mistake))
    flags = ["--size", "100", "--device", dialect.device, "--url", gpu.url]
    command = [sys.executable, EXAMPLES / "matmul.py", tmp_path / name, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=150, check=False)


def test_the_tiled_matmul_is_checked_and_timed(gpu, dialect, tmp_path):
    done = matmul(gpu, dialect, tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(r"takes [\d.]+ ms, and the built-in matmul [\d.]+ ms\nthey agree", done.stdout)


def test_a_matmul_that_leaves_out_its_last_column_is_found_out(gpu, dialect, tmp_path):
    done = matmul(gpu, dialect, tmp_path, ("column < columns) c", "column < columns - 1) c"))
    assert done.returncode == 1
    assert re.match(r"(99|100) values are wrong, .* the first is at \([01], 99\)", done.stderr)
