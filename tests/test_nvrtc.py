"""Every CUDA source compiles, and signatures are read rightly. NVRTC needs no GPU for either."""

import json
from importlib import resources

import msgspec
import pytest

from gpujobs._check.job import check_job
from gpujobs._errors import BuildFailed, KernelNotFound
from gpujobs._graph import Graph, Program
from gpujobs._limits import Limits
from gpujobs._wire.request import read_submission
from gpujobs_kernels.codegen import read_source
from gpujobs_kernels.lower import lower
from gpujobs_kernels.schedule import Launch, Target
from gpujobs_workers.backends.cuda.compiler import compile_program, compile_source
from tests.harness import DTYPES

OLDEST, HOPPER = "sm_75", "sm_90"


def generated(job):
    submission = read_submission("application/json", "", memoryview(json.dumps(job).encode()), Limits())
    schedule = lower(msgspec.msgpack.decode(check_job(submission, Limits(), {}).plan.graph, type=Graph), Target("cuda"))
    return {stage.instruction.source for stage in schedule.stages if isinstance(stage.instruction, Launch)}


def job_of(dtype):
    steps = [
        {"op": "ones", "shape": [3, 3], "dtype": dtype, "outputs": ["x"]},
        {"op": "add", "inputs": ["x", {"data": [True] * 3, "dtype": "bool"}], "outputs": ["y"]},
        {"op": "matmul", "inputs": ["x", "y"]},
    ]
    return {"steps": steps}


@pytest.mark.parametrize("dtype", DTYPES)
def test_generated_kernels_compile(dtype):
    for source in generated(job_of(dtype)):
        assert compile_source(source, OLDEST).entries == ["run"]


def test_that_covers_every_source_file():
    compiled = "".join(generated(job_of("float32")))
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


def test_a_fault_inside_a_template_is_a_failed_build():
    with pytest.raises(BuildFailed, match=r"kernel\.cu\(2\)"):
        signature_of("template <class T> __global__ void k(T* x) {\n x->absent = 1; }", "k<float>")


def test_host_code_is_a_failed_build_that_says_so():
    with pytest.raises(BuildFailed, match="host function"):
        signature_of("__global__ void k() {} int main() {}", "k")
