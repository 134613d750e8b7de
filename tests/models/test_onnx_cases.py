"""The onnx package's own cases for each operator. Every one that ONNX Runtime passes here has to pass over HTTP.

A seeded sample is run. For all of them: ONNX_CASES=all scripts/test tests/models/test_onnx_cases.py -n 0 -s
"""

import ctypes
import os
import random
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import gpujobs
from gpujobs_workers.runtime.models.rewrites.cuda import rewrite_for_cuda
from tests.support.harness import DTYPES
from tests.support.models import local_session, onnxruntime, upload

_SAMPLE = 200
_DEVICE = os.environ.get("ONNX_CASES_DEVICE", "cpu")
_ONLY_ON_A_CPU = re.compile(r"batchnorm_\w+_training_mode|attention_4d_\w*fp16|logsoftmax_\w+_float16_\S+_expanded")
"""The CUDA provider refuses the first. The others allow for less rounding than float16 has between two nodes."""


def as_arrays(values):
    """None unless all are tensors of our dtypes or of strings."""
    arrays = [onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in values]
    if all(isinstance(each, np.ndarray | np.generic) and each.dtype.name in (*DTYPES, "object") for each in arrays):
        return list(map(np.asarray, arrays))
    return None


def assert_passes(case, actual, expected):
    """By the rule of the package's own runner."""
    assert [(each.dtype, each.shape) for each in actual] == [(each.dtype, each.shape) for each in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        rtol = case.rtol
        if ours.dtype == object:
            assert ours.tolist() == theirs.tolist()
            continue
        if ours.dtype.name == "bfloat16":
            ours, theirs, rtol = ours.astype("f4"), theirs.astype("f4"), max(rtol, 2**-6)
        np.testing.assert_allclose(ours, theirs, rtol, case.atol)


def run_locally(model, inputs):
    """Through OrtValues, since `run` does not know bfloat16."""
    session, wrap = local_session(model), onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    if any(each.dtype == object for each in inputs):
        return session.run(None, dict(zip([each.name for each in session.get_inputs()], inputs, strict=True)))
    inputs = [np.array(each, order="C") for each in inputs]
    values = [wrap(each, onnx.helper.np_dtype_to_tensor_dtype(each.dtype)) for each in inputs]
    feed = dict(zip([each.name for each in session.get_inputs()], values, strict=True))
    return [
        np.frombuffer(ctypes.string_at(each.data_ptr(), each.tensor_size_in_bytes()), "bfloat16").reshape(each.shape())
        if each.element_type() == onnx.TensorProto.BFLOAT16
        else each.numpy().copy()
        for each in session.run_with_ort_values(None, feed)
    ]


@pytest.fixture
def client(gpu):
    with gpujobs.Client(gpu.url, device=_DEVICE) as client:
        yield client


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def passing_locally(cases):
    """Yield the cases that have only our dtypes, and that ONNX Runtime passes on the CPU."""
    for case in cases:
        [(inputs, expected)] = [map(as_arrays, each) for each in case.data_sets]
        if inputs is None or expected is None:
            continue
        model = case.model.SerializeToString()
        try:
            assert_passes(case, run_locally(model, inputs), expected)
        except Exception:
            continue
        yield case, model, inputs, expected


@pytest.mark.timeout(1200)
def test_what_onnx_runtime_passes_passes_over_http(gpu, client, cases):
    chosen = cases if os.environ.get("ONNX_CASES") == "all" else random.Random(0).sample(cases, _SAMPLE)
    eligible = list(passing_locally(chosen))
    failures = {}
    for case, model, inputs, expected in eligible:
        try:
            assert (response := upload(gpu, model, "case", device=_DEVICE)).is_success, response.text
            assert_passes(case, list(client.infer("case", inputs).values()), expected)
        except (AssertionError, gpujobs.Error) as error:
            failures[case.name] = str(error)[:300]
    print(f"{len(chosen)} cases, {len(eligible)} pass locally, {len(failures)} of those fail here: {list(failures)}")
    assert not {name: why for name, why in failures.items() if _DEVICE == "cpu" or not _ONLY_ON_A_CPU.search(name)}
    assert len(eligible) > len(chosen) // 2


def test_the_nodes_that_replace_faulty_ones_on_a_gpu_pass_the_same_cases(cases):
    changed = set()
    suspects = [case for case in cases if re.search("attention|reduce_m", case.name) and "expanded" not in case.name]
    for case, model, inputs, expected in passing_locally(suspects):
        if (rewritten := rewrite_for_cuda(model).proto) != model:
            changed.add(case.model.graph.node[0].op_type)
            assert_passes(case, run_locally(rewritten, inputs), expected)
    assert changed == {"Attention", "ReduceMax", "ReduceMin"}
