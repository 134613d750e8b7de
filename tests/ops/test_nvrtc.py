"""Every CUDA source compiles. NVRTC needs no GPU."""

import contextlib
import functools
import json
import re
from importlib import resources
from unittest.mock import Mock

import msgspec
import pytest

from gpujobs.core.check.job import check_job
from gpujobs.core.check.plan import Resolved
from gpujobs.core.dtypes import KIND
from gpujobs.core.elementwise import ELEMENTWISE
from gpujobs.core.errors import InvalidJob
from gpujobs.core.graph import Graph
from gpujobs.core.limits import Limits
from gpujobs.core.wire.request import read_submission
from gpujobs_kernels.codegen import read_source
from gpujobs_kernels.guard import guard_source
from gpujobs_kernels.instructions import Launch
from gpujobs_kernels.lowering import lower
from gpujobs_kernels.schedule import Target
from gpujobs_kernels.settle import settle
from gpujobs_workers.backends.cuda.kernel_cache import KernelCache
from gpujobs_workers.backends.cuda.nvrtc import compile_generated, compile_source
from tests.support.harness import DTYPES

OLDEST, HOPPER = "sm_75", "sm_90"
CUDA = Target("cuda")


def generated(job):
    submission = read_submission("application/json", "", memoryview(json.dumps(job).encode()), Limits())
    graph = msgspec.msgpack.decode(check_job(submission, Limits(), Resolved(), {}).plan.graph, type=Graph)
    return {stage.instruction.source for stage in lower(graph, CUDA).stages if isinstance(stage.instruction, Launch)}


def templates(dtype):
    """A job for each template."""
    x = {"data": [[0, 0]] if "complex" in dtype else [0], "dtype": dtype, "shape": [4096, 4096], "strides": [0, 0]}
    steps = [("transpose", {}), ("max", {"axis": 0}), ("sum", {"axis": 1}), ("matmul", {"inputs": ["x", "x"]})]
    if "complex" not in dtype:
        steps += [("std", {"axis": -1}), ("roll", {"shift": 1, "axis": 0})]
        steps += ("softmax", {}), ("layer_norm", {"weight": [1] * 4096, "bias": [0] * 4096}), ("top_k", {"k": 999})
    if dtype in ("float16", "complex128"):
        steps += ("cumprod", {"axis": 0}), ("sort", {"axis": None}), ("searchsorted", {"inputs": [[0], "x"]})
        for count, combine in [(1, "add"), (99, "set"), (99, "multiply")]:
            values = {**x, "data": x["data"] * count, "shape": [count, 1], "strides": [1, 0]}
            steps.append(("scatter", {"inputs": ["x", [0] * count, values], "combine": combine}))
    stored = {"op": "astype", "inputs": [x], "dtype": dtype, "outputs": ["x"]}
    made = {"op": "concatenate", "inputs": ["x"], "outputs": ["x"]}
    return [{"steps": [stored, made, {"op": op, "inputs": ["x"], **params}]} for op, params in steps]


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint64", "float16", "bfloat16", "float64", "complex128"])
def test_every_template_compiles(dtype):
    for source in set().union(*map(generated, templates(dtype))):
        assert ".entry run(" in compile_generated(source, OLDEST).ptx


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float64", "complex64"])
def test_every_formula_compiles(dtype):
    x = {"data": [[1, 0]] if "complex" in dtype else [1], "dtype": dtype}
    entries = {name: entry for name, entry in ELEMENTWISE.items() if entry.takes(KIND[dtype])}
    steps = [{"op": name, "inputs": [x] * entry.ufunc.nin} for name, entry in entries.items()]
    steps += [{"op": "astype", "inputs": [x], "dtype": other} for other in DTYPES]
    steps += [{"op": "gelu", "inputs": [x]}, {"op": "round", "inputs": [x]}, {"op": "ldexp", "inputs": [x, 1]}]
    chain = [{"op": "astype", "inputs": [x], "dtype": "complex128", "outputs": ["all"]}]
    for step in steps:  # Each result feeds one value, so that many formulas share a kernel, of one lane.
        with contextlib.suppress(InvalidJob):
            generated(step)
            chain += step | {"outputs": ["one"]}, {"op": "add", "inputs": ["all", "one"], "outputs": ["all"]}
    assert len(chain) > 60
    sources = generated({"steps": chain})
    jobs = [{"op": op, "inputs": [x]} for op in ("argmax", "std")]
    jobs += [{"op": "compare", "inputs": [x, x], "rtol": 0.1}]
    jobs += [{"op": op, "shape": 1, "dtype": dtype} for op in ("random_uniform", "random_normal")]
    jobs += [{"op": op, "inputs": [x]} for op in ("random_gamma", "random_poisson") if dtype == "float64"]
    jobs += [{"op": op, "inputs": [x, x]} for op in ("random_integers", "random_binomial") if dtype == "int8"]
    for job in jobs:
        with contextlib.suppress(InvalidJob):
            sources |= generated(job)
    for source in sources:
        assert ".entry run(" in compile_generated(source, HOPPER).ptx


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_a_product_is_not_contracted_into_a_sum(dtype):
    x = {"data": [[1, 0]] if "complex" in dtype else [1], "dtype": dtype}
    steps = [{"op": "multiply", "inputs": [x, x], "outputs": ["p"]}, {"op": "add", "inputs": ["p", x]}]
    [source] = generated({"steps": steps})
    # The assembler may still contract an instruction that names no rounding mode.
    arithmetic = set(re.findall(r"\b((?:fma|mul|add)[.a-z]*)\.f(?:32|64)", compile_generated(source, HOPPER).ptx))
    assert arithmetic == {"mul.rn", "add.rn"}


def test_the_solver_of_small_systems_keeps_its_rows_in_registers():
    compiled = compile_source(read_source("solve.cu"), OLDEST, names=["solve<float, 8>", "solve<double, 4>"])
    assert compiled.ptx.count(".entry") == 2
    assert ".local" not in compiled.ptx


def test_that_covers_every_source_file():
    [settling] = {launch.source for launch in settle(CUDA, cold_cache=True)}
    guarding = guard_source(CUDA)
    for source in (settling, guarding):
        assert ".entry run(" in compile_generated(source, OLDEST).ptx
    compiled = "".join(set().union(*map(generated, templates("float16")), [settling, guarding]))
    files = {file.name for file in (resources.files("gpujobs_kernels") / "sources").iterdir() if file.is_file()}
    others = {"opencl.cl", "signature.cu", "basics.cu", "hosted.cu", "hip.cu", "solve.cu"}
    assert {name for name in files if read_source(name) not in compiled} == others


def test_compiled_kernels_outlast_their_worker_within_a_limit(tmp_path, monkeypatch):
    sources = [f'extern "C" __global__ void run(int* x) {{ *x = {n}; }}' for n in range(9)]
    cache = functools.partial(KernelCache, HOPPER, tmp_path / "kernels", 8 * 64 * 1024)
    binaries = cache().binaries(sources[:3])
    assert binaries == [compile_generated(source, HOPPER).cubin for source in sources[:3]]

    damaged, *_ = (tmp_path / "kernels").iterdir()
    damaged.write_bytes(damaged.read_bytes()[:-9])
    compiler = Mock(wraps=compile_generated)
    monkeypatch.setattr("gpujobs_workers.backends.cuda.kernel_cache.compile_generated", compiler)
    assert (cache().binaries(sources[:3]), compiler.call_count) == (binaries, 1)
    assert KernelCache(OLDEST, tmp_path / "kernels").binaries(sources[:1]) != binaries[:1]

    cache().binaries(sources)
    assert len(list((tmp_path / "kernels").iterdir())) == 7
