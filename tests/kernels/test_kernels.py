"""Users' kernels, in CUDA C++ and OpenCL C."""

import base64
import json
import struct

import numpy as np
import pytest

from tests.support.harness import assert_same, kill, npy, refused, sample, succeeded

TWO_KERNELS = """
KERNEL add(const GLOBAL int* a, const GLOBAL int* b, GLOBAL int* c) { c[ID0] = a[ID0] + b[ID0]; }
KERNEL axpy(const GLOBAL int* x, const GLOBAL int* y, GLOBAL int* z, int a) { z[ID0] = a * x[ID0] + y[ID0]; }
"""
COPY = "KERNEL copy(const GLOBAL float* from, GLOBAL float* to) { to[ID0] = from[ID0]; }"
OUT3 = {"out": {"shape": [3]}}


def test_a_program_with_add_and_axpy(gpu, dialect):
    options = {"cuda": "--use_fast_math", "opencl": "-cl-fast-relaxed-math"}[dialect.language]
    buffers = {"in": [1, 2, 3]}, {"in": {"data": [10, 20, 30], "dtype": "int32"}}, OUT3
    record = succeeded(gpu.post(dialect.job(TWO_KERNELS, *buffers, name="add", options=options, size=3)))
    assert record["outputs"] == [{"name": "out0", "dtype": "int32", "shape": [3], "data": [11, 22, 33]}]
    assert record["device"] == dialect.device
    assert gpu.data(dialect.job(TWO_KERNELS, *buffers, 2, name="axpy", options=[options], size=3)) == [12, 24, 36]


def test_a_scalar_is_added(gpu, dialect):
    assert gpu.data(dialect.good()) == [43]


def test_a_launch_in_two_dimensions(gpu, dialect):
    source = "KERNEL table(GLOBAL int* out) { int i = ID0, j = ID1; out[i * 3 + j] = i * j; }"
    assert gpu.data(dialect.job(source, {"out": {"shape": [3, 3]}}, size=[3, 3])) == [[0, 0, 0], [0, 1, 2], [0, 2, 4]]


@pytest.mark.parametrize("save", [np.asarray, np.asfortranarray, lambda a: a.astype(">f4")])
def test_a_transpose_sees_c_order_however_its_input_was_saved(gpu, dialect, save):
    source = "KERNEL transpose(const GLOBAL float* a, GLOBAL float* t) { t[ID1 * 4 + ID0] = a[ID0 * 3 + ID1]; }"
    a = np.arange(12, dtype="f4").reshape(4, 3)
    job = dialect.job(source, {"in": "a"}, {"out": {"shape": [3, 4]}}, size=[4, 3])
    assert_same(*gpu.run_all(job, a=save(a)), a.T)


def test_kernels_mix_with_ops_and_inout_is_a_copy(gpu, dialect):
    source = "KERNEL twice(GLOBAL float* x, GLOBAL float* untouched) { x[ID0] *= 2; }"
    steps = [
        {"op": "matmul", "inputs": ["a", "a"], "outputs": ["square"]},
        dialect.step(source, {"inout": "square"}, OUT3, size=4, outputs=["doubled", "zeros"]),
        {"op": "add", "inputs": ["doubled", "square"], "outputs": ["tripled"]},
    ]
    a = sample((2, 2), "float32")
    tripled, zeros = gpu.run_all({"steps": steps, "outputs": ["tripled", "zeros"], "device": dialect.device}, a=a)
    assert_same(tripled, 3 * a @ a)
    assert_same(zeros, np.zeros(3, "f4"))


def test_a_kernel_in_a_large_request(gpu, dialect):
    source = "KERNEL last(const GLOBAL short* x, GLOBAL short* y) { y[ID0] = x[49997 + ID0]; }"
    assert gpu.data(dialect.job(source, {"in": [0] * 49_997 + [7, 8, 9]}, OUT3, size=3)) == [7, 8, 9]


def test_numbers_are_converted_by_the_signature(gpu, dialect):
    source = """KERNEL gather(GLOBAL double* out, float a, float b, long c, unsigned char d, double e, short f) {
        out[0] = a; out[1] = b; out[2] = c; out[3] = d; out[4] = e; out[5] = f; }"""
    args = {"out": {"shape": 6}}, 5.0, 5, 42, 200.0, "-Infinity", {"scalar": -2, "dtype": "int32"}
    assert gpu.data(dialect.job(source, *args)) == [5, 5, 42, 200, "-Infinity", -2]


def test_structs_vectors_and_null(gpu, dialect):
    source = """typedef struct { int n; float x; } pair;
    KERNEL gather(GLOBAL float* out, pair p, float2 v, const GLOBAL int* nothing) {
        out[0] = p.n + p.x; out[1] = v.x - v.y; out[2] = nothing == 0; }"""
    pair = {"bytes": base64.b64encode(struct.pack("if", 2, 0.5)).decode()}
    assert gpu.data(dialect.job(source, OUT3, pair, {"scalar": [7, 3]}, None)) == [2.5, 4, 1]


def test_defines_and_options_reach_the_compiler(gpu, dialect):
    source = "KERNEL fill(GLOBAL T* out) { out[ID0] = SUM + EXTRA; }"
    job = dialect.job(
        source, {"out": {"shape": 1}}, defines={"T": "short", "SUM": "(1 + 2)"}, options="-DX -D 'EXTRA=(X + 3)'"
    )
    assert succeeded(gpu.post(job))["outputs"] == [{"name": "out0", "dtype": "int16", "shape": [1], "data": [7]}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_source_as_editors_save_it(gpu, dialect, encoding):
    job = dialect.job(f"// déjà vu\r\n#define N \\\r\n 3\r\n{COPY} // fin", {"in": "x"}, OUT3, size=3)
    x = np.arange(3, dtype="f4")
    assert_same(*gpu.run_all({**job, "source": "\ufeff" + job["source"]}, x=x), x)
    files = {"source": ("copy.txt", job.pop("source").encode(encoding)), "x": npy(x)}
    fields = {name: value if isinstance(value, str) else json.dumps(value) for name, value in job.items()}
    assert succeeded(gpu.http.post("/jobs", data=fields, files=files))["outputs"][0]["data"] == [0, 1, 2]


def test_what_a_kernel_prints_is_reported(gpu, dialect):
    job = dialect.job('KERNEL hello(int n) { printf("n is %d\\n", n); }', 7)
    assert succeeded(gpu.post(job))["reports"] == [{"step": 0, "stdout": "n is 7\n"}]


def test_long_output_is_cut_and_says_so(gpu, dialect):
    job = dialect.job(
        'KERNEL chatter(int n) { for (int i = 0; i < n; i++) printf("this is line number %d\\n", i); }', 3000
    )
    [report] = succeeded(gpu.post(job))["reports"]
    assert report["stdout"].startswith("this is line number 0\nthis is line number 1\n")
    assert (len(report["stdout"]), report["stdout"][-20:]) == (65536, "\n[the rest was cut]\n")


def test_typedefs_and_structs_are_checked_too(gpu, dialect):
    source = """typedef float real; typedef struct { int n[3]; } triple;
    KERNEL scale(GLOBAL real* x, real by, triple t) { x[0] = x[0] * by + t.n[2]; }"""
    triple = {"bytes": base64.b64encode(struct.pack("3i", 0, 0, 7)).decode()}
    assert gpu.data(dialect.job(source, {"inout": [1.5]}, {"scalar": 2, "dtype": "float64"}, triple)) == [10]
    doubles = {"inout": {"data": [1.5], "dtype": "float64"}}
    refused(gpu.post(dialect.job(source, doubles, 2, triple)), "invalid_launch", "points to float32")
    refused(gpu.post(dialect.job(source, {"inout": [1.5]}, 2, {"bytes": "AQAAAA=="})), "invalid_launch", "takes 12")


def test_a_kernel_is_built_once(gpu, dialect):
    job = dialect.job(COPY + " // once", {"in": [1, 2, 3]}, OUT3)
    assert [succeeded(gpu.post(job))["timing"]["build_ms"] > 0 for _ in range(2)] == [True, False]


def test_an_unknown_type_fails_the_build_with_the_log(gpu, dialect):
    job = dialect.job("\n\nKERNEL broken(GLOBAL flaot* x) {}", OUT3, defines={"UNUSED": 1})
    problem = refused(gpu.post(job), "build_failed", "flaot")
    assert (problem["phase"], problem["step"]) == ("build", 0)
    assert "kernel.cu(3)" in problem["log"] or "kernel.cl:3:" in problem["log"]
    assert str(gpu.data_dir) not in problem["log"]
    timing = gpu.record(f"/jobs/{problem['job']}")["timing"]
    assert timing["build_ms"] > timing["run_ms"] == 0


def test_an_unknown_option_fails_the_build(gpu, dialect):
    assert "--nonsense" in refused(gpu.post(dialect.good(options="--nonsense")), "build_failed")["log"]


@pytest.mark.parametrize("name", ["saxpy", None])
def test_an_absent_name_is_told_the_names_present(gpu, dialect, name):
    refused(gpu.post(dialect.job(TWO_KERNELS, name=name)), "kernel_not_found", "add, axpy")


def test_source_without_a_kernel(gpu, dialect):
    refused(gpu.post(dialect.job("// nothing")), "kernel_not_found", "defines no kernel")


@pytest.mark.parametrize("device", ["numpy", "onnx"])
def test_a_kernel_sent_to_a_device_without_a_compiler(gpu, dialect, device):
    refused(gpu.post(dialect.good(), device=device), "unsupported", f"{device}:0 runs no", dialect.device)


def test_without_a_selector_a_kernel_finds_a_device_of_its_language(gpu, dialect):
    assert succeeded(gpu.post(dialect.good(), device=None))["device"].startswith(dialect.language)


@pytest.mark.parametrize(
    ("args", "field", "phrase"),
    [
        ([{"inout": [1]}], "args", "takes 2"),
        ([1, 1], "args[0]", "takes a buffer"),
        ([{"inout": [1]}, {"in": [1]}], "args[1]", "takes a value"),
        ([{"inout": {"data": [1], "dtype": "int64"}}, 1], "args[0]", "got int64, but the parameter int* x"),
        ([{"inout": [1]}, 1.5], "args[1]", "not a whole number"),
        ([{"inout": [1]}, 2**31], "args[1]", "does not fit int32"),
        ([{"inout": [1]}, {"bytes": "AAAAAAAA"}], "args[1]", "got 6 bytes"),
    ],
)
def test_arguments_that_do_not_suit_the_signature(gpu, dialect, args, field, phrase):
    assert refused(gpu.post(dialect.good(), args=args), "invalid_launch", phrase)["field"] == field


def test_pointers_take_what_they_can_point_to(gpu, dialect):
    source = """KERNEL k(const GLOBAL float4* v, const GLOBAL char* c, const GLOBAL void* any, GLOBAL long* sum) {
        *sum = v[0].w + c[0] + *(const GLOBAL long*)any; }"""
    tensors = {"v": np.arange(4, dtype="f4"), "any": np.array([100])}
    job = dialect.job(source, {"in": "v"}, {"in": "c"}, {"in": "any"}, {"out": {"shape": []}})
    for dtype in ("int8", "uint8"):
        assert gpu.run_all(job, c=np.array([20], dtype), **tensors) == [123]
    refused(gpu.send(job, c=np.array([20], "i2"), **tensors), "invalid_launch", "char* c points to int8")


def test_type_checks_can_be_turned_off(gpu, dialect):
    args = [{"inout": {"data": [0, 0], "dtype": "int16"}}, 0x20001]
    assert gpu.data(dialect.good(), args=args, check_types=False) == [1, 2]


def test_a_group_that_is_too_large(gpu, dialect):
    sizes = (
        {"block": [128, 128]} if dialect.language == "cuda" else dict.fromkeys(["global_size", "local_size"], [128] * 2)
    )
    refused(gpu.post(dialect.good(), **sizes), "invalid_launch", "16,384 threads")


def test_launch_fields_of_the_other_language(gpu, dialect):
    field = "global_size" if dialect.language == "cuda" else "grid"
    assert refused(gpu.post(dialect.good(), **{field: 1}), "invalid_launch", "instead")["field"] == field


def test_opencl_local_memory_and_offset(gpu, opencl):
    source = """kernel void mirror(global int* x, local int* tile) {
        int i = get_local_id(0);
        tile[i] = x[get_global_id(0)];
        barrier(CLK_LOCAL_MEM_FENCE);
        x[get_global_id(0)] = tile[2 - i]; }"""
    job = {"op": "kernel", "language": "opencl", "source": source, "device": opencl, "global_size": 6, "local_size": 3}
    job |= {"global_offset": [1], "args": [{"inout": list(range(7))}, {"local": 12}]}
    assert gpu.data(job) == [0, 3, 2, 1, 6, 5, 4]
    refused(gpu.post(job, local_size=4), "invalid_launch", "does not divide")
    refused(gpu.post(job, args=[job["args"][0], {"local": 2**30}]), "invalid_launch", "local memory")
    refused(gpu.post(job, global_size=2**32, local_size=1), "invalid_launch", "groups at most")


def test_opencl_options_hold_in_a_new_worker_too(gpu, opencl):
    source = "kernel void k(global float* x) { x[0] *= x[1]; }"
    job = {"op": "kernel", "language": "opencl", "source": source, "device": opencl, "global_size": 1}
    for _ in range(2):
        assert gpu.data(job, args=[{"inout": [1e-30, 1e-10]}], options="-cl-denorms-are-zero")[0] == 0
        kill(gpu.worker(opencl, "user"))


def test_opencl_groups_of_a_required_size(gpu, opencl):
    source = """__attribute__((reqd_work_group_size(2, 1, 1)))
    kernel void k(global int* x) { x[get_global_id(0)] = get_local_id(0); }"""
    job = {"op": "kernel", "language": "opencl", "source": source, "device": opencl, "global_size": 4}
    assert gpu.data(job, args=[{"out": {"shape": 4}}]) == [0, 1, 0, 1]
    refused(gpu.post(job, args=[None], local_size=4), "invalid_launch", "reqd_work_group_size is (2, 1, 1)")


def test_cuda_templates_headers_and_large_shared_memory(gpu, cuda):
    source = """#include <cuda_fp16.h>
    namespace ns { template <class T, int N> __global__ void mirror(T* x) {
        extern __shared__ T tile[];
        tile[30000 + threadIdx.x] = x[blockIdx.x * N + threadIdx.x];
        __syncthreads();
        x[blockIdx.x * N + threadIdx.x] = tile[30000 + N - 1 - threadIdx.x]; } }"""
    job = {"op": "kernel", "language": "cuda", "source": source, "name": "ns::mirror<__half, 2>", "device": cuda}
    job |= {"args": [{"inout": [1, 2, 3, 4.5]}], "grid": 2, "block": 2, "shared_bytes": 60_004}
    assert succeeded(gpu.post(job))["outputs"] == [
        {"name": "out0", "dtype": "float16", "shape": [4], "data": [2, 1, 4.5, 3]}
    ]
    refused(gpu.post(job, shared_bytes=2**20), "invalid_launch", "shared_bytes")
