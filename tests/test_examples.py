"""The examples, run as their readers would."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from tests.models import local_session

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


def test_sentences_are_embedded_and_searched_as_local_onnx_runtime_would(gpu):
    example, query = runpy.run_path(EXAMPLES / "embed.py"), "What should I cook tonight?"
    command = [sys.executable, EXAMPLES / "embed.py", query, "--url", gpu.url]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=150, check=True).stdout
    session = local_session(hf_hub_download(example["REPOSITORY"], "onnx/model.onnx"))

    def embed(sentences):
        ids, mask, types = map(np.array, example["tokenize"](sentences).values())
        [tokens] = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})
        means = (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    embeddings = embed(example["SENTENCES"])
    np.testing.assert_allclose(gpu.fetch("sentences"), embeddings, atol=1e-5)
    scores = embeddings @ embed([query])[0]
    best = np.argsort(-scores)[:3]
    assert set(best[:2]) == {0, 5}  # The two about cooking.
    found_scores, found = zip(*[line.split("  ") for line in printed.splitlines()], strict=True)
    assert list(found) == [example["SENTENCES"][row] for row in best]
    np.testing.assert_allclose(np.array(found_scores, float), scores[best], atol=2e-5)
