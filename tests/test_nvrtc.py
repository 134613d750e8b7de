"""Every CUDA source compiles, and signatures are read rightly. NVRTC needs no GPU for either."""

import contextlib
import json
from importlib import resources

import msgspec
import pytest

from gpujobs._check.job import check_job
from gpujobs._elementwise import ELEMENTWISE
from gpujobs._errors import BuildFailed, InvalidJob, KernelNotFound
from gpujobs._graph import Graph, Program
from gpujobs._limits import Limits
from gpujobs._wire.request import read_submission
from gpujobs_kernels.codegen import read_source
from gpujobs_kernels.instructions import Launch
from gpujobs_kernels.lower import lower
from gpujobs_kernels.schedule import Target
from gpujobs_kernels.settle import settle
from gpujobs_workers.backends.cuda.compiler import compile_program, compile_source
from tests.harness import DTYPES

OLDEST, HOPPER = "sm_75", "sm_90"
CUDA = Target("cuda")


def generated(job):
    submission = read_submission("application/json", "", memoryview(json.dumps(job).encode()), Limits())
    graph = msgspec.msgpack.decode(check_job(submission, Limits(), {}, {}).plan.graph, type=Graph)
    return {stage.instruction.source for stage in lower(graph, CUDA).stages if isinstance(stage.instruction, Launch)}


def templates(dtype):
    """A job for each template."""
    x = {"data": [[0, 0]] if "complex" in dtype else [0], "dtype": dtype, "shape": [4096, 4096], "strides": [0, 0]}
    steps = [("transpose", {}), ("max", {"axis": 0}), ("sum", {"axis": 1}), ("matmul", {"inputs": ["x", "x"]})]
    if "complex" not in dtype:
        steps += ("softmax", {}), ("layer_norm", {"weight": [1] * 4096, "bias": [0] * 4096}), ("top_k", {"k": 999})
    stored = {"op": "astype", "inputs": [x], "dtype": dtype, "outputs": ["x"]}
    made = {"op": "concatenate", "inputs": ["x"], "outputs": ["x"]}
    return [{"steps": [stored, made, {"op": op, "inputs": ["x"], **params}]} for op, params in steps]


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint64", "float16", "bfloat16", "float64", "complex128"])
def test_every_template_compiles(dtype):
    for source in set().union(*map(generated, templates(dtype))):
        assert compile_source(source, OLDEST).entries == ["run"]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float64", "complex64"])
def test_every_formula_compiles(dtype):
    x = {"data": [[1, 0]] if "complex" in dtype else [1], "dtype": dtype}
    jobs = [{"op": name, "inputs": [x] * entry.ufunc.nin} for name, entry in ELEMENTWISE.items()]
    jobs += [{"op": "astype", "inputs": [x], "dtype": other} for other in DTYPES]
    jobs += [{"op": op, "inputs": [x]} for op in ("gelu", "round", "argmax", "std")]
    jobs += [{"op": op, "shape": 1, "dtype": dtype} for op in ("random_uniform", "random_normal")]
    sources = set()
    for job in jobs:
        with contextlib.suppress(InvalidJob):
            sources |= generated(job)
    assert len(sources) > 30
    for source in sources:
        assert compile_source(source, HOPPER).entries == ["run"]


def test_that_covers_every_source_file():
    [settling] = {launch.source for launch in settle(CUDA, cold_cache=True)}
    assert compile_source(settling, OLDEST).entries == ["run"]
    compiled = "".join(set().union(*map(generated, templates("float16")), [settling]))
    files = {file.name for file in (resources.files("gpujobs_kernels") / "sources").iterdir()}
    assert {name for name in files if read_source(name) not in compiled} == {"opencl.cl", "signature.cu"}


def signature_of(source, name=None):
    return compile_program(Program("cuda", source, (), name), HOPPER)[2]


def test_a_signature_has_typedefs_and_templates_resolved():
    source = """#include <cuda_bf16.h>
    typedef unsigned short index; template <class A, int N> struct pair { A a[N]; };
    namespace ns { template <class T> __global__ void k(
        const T* __restrict__, index, size_t, float4*, pair<float, 3>, void*, __nv_bfloat16*, bool) {} }"""
    assert [(p.kind, p.dtype, p.lanes, p.nbytes) for p in signature_of(source, "ns::k<double>").parameters] == [
        ("pointer", "float64", 1, None),
        ("value", "uint16", 1, 2),
        ("value", "uint64", 1, 8),
        ("pointer", "float32", 4, None),
        ("value", None, 1, 12),
        ("pointer", None, 1, None),
        ("pointer", "bfloat16", 1, None),
        ("value", "bool", 1, 1),
    ]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ('extern "C" __global__ void k() {}', "k"),
        ("namespace a { __global__ void k(int (*)(int)) {} }", "a::k"),
        ("namespace { __global__ void k(int*) {} }", "k"),
        ("static __global__ void k(int*) {}", "k"),
        ("template <int N> __global__ void k() {} template __global__ void k<3>();", "k<3>"),
    ],
)
def test_a_lone_kernel_needs_no_name(source, name):
    assert signature_of(source).name == name


@pytest.mark.parametrize("name", ["absent", "helper", "a; b"])
def test_a_wrong_name_is_not_a_wrong_source(name):
    with pytest.raises(KernelNotFound, match="its kernels are present"):
        signature_of("__device__ void helper() {} __global__ void present() {}", name)


def test_a_macro_may_have_a_name_that_nvrtcs_own_header_uses():
    program = Program("cuda", "__global__ void k(T (*x)[size], T y) {}", (), None, (("T", "short"), ("size", "3")))
    assert compile_program(program, HOPPER)[2].parameters[1].dtype == "int16"


def test_a_fault_inside_a_template_is_a_failed_build():
    with pytest.raises(BuildFailed, match=r"kernel\.cu\(2\)"):
        signature_of("template <class T> __global__ void k(T* x) {\n x->absent = 1; }", "k<float>")


def test_host_code_is_a_failed_build_that_says_so():
    with pytest.raises(BuildFailed, match="host function"):
        signature_of("__global__ void k() {} int main() {}", "k")
