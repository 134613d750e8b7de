"""SPIR-V, on the CPU device that the extra `spirv` brings."""

import base64
import platform
import struct
from pathlib import Path

import pytest

from gpujobs.core.errors import BuildFailed
from gpujobs_workers.backends.opencl.spirv import has_variables, read_kernels
from tests.support.harness import HAS_NVIDIA_GPU, Server, refused, succeeded
from tests.support.kernels import Dialect

MODULE = (Path(__file__).parents[1] / "data" / "arithmetic.spv").read_bytes()
SHADER = struct.pack(
    "<29I",
    *(0x07230203, 0x10000, 0, 5, 0),
    *(2 << 16 | 17, 1),  # OpCapability Shader
    *(3 << 16 | 14, 0, 1),  # OpMemoryModel Logical GLSL450
    *(5 << 16 | 15, 0, 1, int.from_bytes(b"main", "little"), 0),  # OpEntryPoint Vertex
    *(2 << 16 | 19, 2, 3 << 16 | 33, 3, 2),  # void, and a function that returns it
    *(5 << 16 | 54, 2, 1, 0, 3, 2 << 16 | 248, 4, 1 << 16 | 253, 1 << 16 | 56),  # whose body is empty
)


@pytest.fixture
def intel(gpu):
    if not any("spirv" in each["languages"] for each in gpu.http.get("/devices").json()["devices"]):
        assert HAS_NVIDIA_GPU or platform.machine() != "x86_64", "the tests' extra brings a device for it"
        pytest.skip("no device runs SPIR-V")
    return gpu


def job(name, *args, module=MODULE, **fields):
    code = base64.b64encode(module).decode()
    return {"op": "kernel", "language": "spirv", "base64": code, "name": name, "args": args, "global_size": 3, **fields}


def test_add_and_axpy_run_on_the_device_that_has_spirv(intel):
    devices = intel.http.get("/devices").json()["devices"]
    [able] = [each["id"] for each in devices if "spirv" in each["languages"]]
    [unable, *_] = [each["id"] for each in devices if each["id"] != able]
    add = job("add", {"in": [1, 2, -3]}, {"in": {"data": [10, 20, 30], "dtype": "uint32"}}, {"out": {"shape": 3}})
    record = succeeded(intel.post(add))
    assert (record["device"], record["outputs"][0]["data"]) == (able, [11, 22, 27])
    assert intel.data(job("axpy", 0.5, {"in": [1, 2, 3]}, {"inout": [10, 20, 30]})) == [10.5, 21, 31.5]
    refused(intel.post(add, device=unable), "unsupported", "runs no spirv", able)


def test_where_no_device_has_it_the_way_to_get_one_is_given(tmp_path):
    with Server(tmp_path, "--devices", "numpy") as gpu:
        refused(gpu.post(job("add")), "unsupported", "runs no spirv", ".[spirv]")


def test_a_module_is_stored_from_a_file_with_its_signatures(intel):
    record = intel.http.post("/programs", data={"language": "spirv"}, files={"source": MODULE}).json()
    kernels = {each["name"]: [(p["type"], p["name"]) for p in each["params"]] for each in record["kernels"]}
    assert kernels["axpy"] == [("float", "a"), ("float*", "x"), ("float*", "y")]
    interval = {"bytes": base64.b64encode(struct.pack("2i", 2, 9)).decode()}
    args = [{"inout": [0, 3, 20]}, {"local": 12}, interval, {"scalar": [-1, -2]}]
    step = {"op": "kernel", "program": record["id"], "name": "clamp_reversed", "global_size": 3, "local_size": 3}
    assert intel.data(step, args=args) == [9, 4, 2]


def test_arguments_are_checked_and_guarded(intel):
    doubles = {"in": {"data": [1, 2, 3], "dtype": "float64"}}
    refused(intel.post(job("axpy", 2, doubles, {"inout": [1, 2, 3]})), "invalid_launch", "float* x points to float32")
    refused(intel.post(job("axpy", 2, {"in": [1, 2, 3]}, {"inout": [1, 2]})), "kernel_fault", "element 2 of float* y")


@pytest.mark.parametrize(
    ("module", "phrase"),
    [(b"", "empty"), (MODULE[:20], "no kernel"), (MODULE[:-4], "cut short"), (SHADER, "shader"), (b"text", "magic")],
    ids=["empty", "header", "truncated", "graphics", "text"],
)
def test_a_module_that_cannot_be_built(intel, module, phrase):
    refused(intel.post(job("add", module=module)), "build_failed", phrase)


def test_a_truncated_spirv_module_is_refused():
    assert len(read_kernels(MODULE)) == 3
    for length in range(len(MODULE)):
        with pytest.raises(BuildFailed):
            read_kernels(MODULE[:length])


def test_global_variables_and_images_are_found_in_a_module():
    variable = struct.pack("<4I", 4 << 16 | 59, 1, 900, 5)
    assert [has_variables(MODULE), has_variables(MODULE + variable)] == [False, True]
    with_image = MODULE + struct.pack(
        "<22I",
        *(4 << 16 | 15, 6, 901, ord("k")),  # OpEntryPoint Kernel
        *(9 << 16 | 25, 902, 1, 1, 0, 0, 0, 0, 0),  # OpTypeImage
        *(5 << 16 | 54, 1, 901, 0, 2, 3 << 16 | 55, 902, 903, 1 << 16 | 56),  # a function that takes one
    )
    assert read_kernels(with_image)[-1].parameters[0].kind == "opaque"


def test_opencl_c_on_that_device_has_clean_logs_and_guards(intel):
    [able] = [each["id"] for each in intel.http.get("/devices").json()["devices"] if "spirv" in each["languages"]]
    dialect = Dialect(able, is_cpu=True)
    assert intel.data(dialect.good()) == [43]
    log = refused(intel.post(dialect.job("\n\nKERNEL k(GLOBAL flaot* x) {}", defines={"A": 1})), "build_failed")["log"]
    assert log.startswith("kernel.cl:3:")
    writing = dialect.job("KERNEL k(GLOBAL int* x) { x[1] = 7; }", {"in": [7, 7]})
    refused(intel.post(writing), "kernel_fault", "element 1 of int* x, which is read-only")
