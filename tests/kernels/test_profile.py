"""`"profile": true` reports occupancy where the driver tells it, and says what it does not know."""

import itertools
import subprocess
from importlib.metadata import files

import pytest

from gpujobs_workers.runtime.profiles import cuda_occupancy
from tests.support.harness import refused, succeeded

# The capability, and a multiprocessor's most threads, most blocks and KiB of shared memory.
CARDS = [
    (6, 0, 2048, 32, 64),
    (7, 0, 2048, 32, 96),
    (7, 5, 1024, 16, 64),
    (8, 0, 2048, 32, 164),
    (8, 6, 1536, 16, 100),
    (8, 9, 1536, 24, 100),
    (9, 0, 2048, 32, 228),
    (10, 0, 2048, 32, 228),
    (12, 0, 1536, 24, 100),
]
CALCULATOR = r"""
#include <cstdio>
#include <cuda_occupancy.h>
int main() {
    cudaOccDeviceProp card;
    cudaOccFuncAttributes kernel;
    cudaOccDeviceState state;
    cudaOccResult found;
    card.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
    card.regsPerBlock = card.regsPerMultiprocessor = 65536;
    card.warpSize = card.numSms = 32;
    card.sharedMemPerBlock = card.sharedMemPerBlockOptin = 49152;
    int block;
    while (scanf("%d %d %d %zu %zu %d %d %zu", &card.computeMajor, &card.computeMinor,
                 &card.maxThreadsPerMultiprocessor, &card.sharedMemPerMultiprocessor, &card.reservedSharedMemPerBlock,
                 &block, &kernel.numRegs, &kernel.sharedSizeBytes) == 8) {
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&found, &card, &kernel, &state, block, 0)) return 1;
        printf("%d %d %d %d %d\n", found.activeBlocksPerMultiprocessor, found.blockLimitRegs, found.blockLimitSharedMem,
               found.blockLimitWarps, found.blockLimitBlocks);
    }
}"""


def test_the_limits_are_those_of_nvidias_own_calculator(tmp_path):
    [header] = [file.locate() for file in files("nvidia-cuda-runtime") if file.name == "cuda_occupancy.h"]
    compiler = ["g++", "-xc++", "-", f"-I{header.parent}", "-o", tmp_path / "calculator"]
    subprocess.run(compiler, input=CALCULATOR, text=True, check=True)
    cases = list(itertools.product(CARDS, [1, 33, 96, 256, 700, 1024], [8, 33, 64, 100, 255], [0, 1, 3300, 49152]))
    lines = [
        f"{major} {minor} {threads} {kib << 10} {1024 * (major >= 8)} {block} {registers} {shared}"
        for (major, minor, threads, _, kib), block, registers, shared in cases
    ]
    answers = subprocess.check_output([tmp_path / "calculator"], input="\n".join(lines), text=True).splitlines()
    seen = set()
    for ((major, minor, threads, most_blocks, kib), block, registers, shared), line in zip(cases, answers, strict=True):
        blocks, *limits = map(int, line.split())
        if not blocks:  # Such a launch is refused.
            continue
        card = {"major": major, "minor": minor, "warpSize": 32, "regsPerMultiprocessor": 65536}
        card |= {"maxThreadsPerMultiProcessor": threads, "maxBlocksPerMultiProcessor": most_blocks}
        card |= {"sharedMemPerMultiprocessor": kib << 10, "reservedSharedMemPerBlock": 1024 * (major >= 8)}
        ours = cuda_occupancy(card, blocks, block_size=block, registers=registers, shared_bytes=shared)
        theirs = dict(zip(["registers", "shared_memory", "block_size", "block_count"], limits, strict=True))
        assert ours["limits"] == {name: limit for name, limit in theirs.items() if limit < 2**31 - 1}
        assert ours["limited_by"] == [name for name, limit in theirs.items() if limit == blocks]
        assert 0 < ours["fraction"] <= 1
        seen.update(ours["limited_by"])
    assert len(seen) == 4


def profiled(gpu, job, **fields):
    """Return the record. Other tests crash and debug kernels on the card, which can spoil a reading of its counters."""
    for _ in range(5):
        if "try again" not in (response := gpu.post(job, **fields)).text:
            break
    return succeeded(response)


def test_cuda_says_what_limits_occupancy(gpu, cuda):
    job = {"op": "kernel", "language": "cuda", "source": "__global__ void k() {}", "grid": 1, "profile": True}

    def occupancy(**fields):
        return profiled(gpu, job, device=cuda, **fields)["reports"][0]["profile"]["occupancy"]

    assert (occupancy(block=256)["fraction"], occupancy(block=256)["limited_by"]) == (1, ["block_size"])
    assert occupancy(block=32)["limited_by"] == ["block_count"]
    assert occupancy(block=64, shared_bytes=40_000)["limited_by"] == ["shared_memory"]


def test_counters_tell_memory_from_compute_and_from_waiting(gpu, cuda):
    source = """__global__ void k(const float4* x, float4* y, int rounds) {
        float4 v = x[blockIdx.x * blockDim.x + threadIdx.x];
        for (int i = 0; i < rounds; i++) v = {v.x * v.x + 1, v.y * v.y + 2, v.z * v.z + 3, v.w * v.w + 4};
        y[blockIdx.x * blockDim.x + threadIdx.x] = v;
    }"""

    def counters(blocks, rounds):
        make = {"op": "random_uniform", "shape": [blocks * 256, 4], "dtype": "float32", "outputs": ["x"]}
        args = [{"in": "x"}, {"out": {"shape": make["shape"]}}, rounds]
        step = {"op": "kernel", "language": "cuda", "source": source, "args": args, "grid": blocks, "block": 256}
        [report] = profiled(gpu, {"steps": [make, step | {"profile": True}]}, outputs=[], device=cuda)["reports"]
        if "for administrators" in " ".join(report["profile"]["notes"]):
            pytest.skip("the driver does not let counters be read")
        assert "counters" in report["profile"], report["profile"]["notes"]
        return report["profile"]["counters"]

    copy, arithmetic, lone_block = counters(1 << 16, 0), counters(1 << 13, 4000), counters(1, 4000)
    assert [each["limited_by"] for each in (copy, arithmetic, lone_block)] == ["memory", "compute", "latency"]
    assert 1 >= copy["memory"] >= copy["dram"] > 0.6 > copy["compute"]
    assert arithmetic["occupancy"] > 0.5 > lone_block["occupancy"]


def test_replays_change_no_result_and_print_nothing(gpu, dialect):
    step = dialect.step('KERNEL k(GLOBAL int* x) { x[0] += 1; printf("once"); }', {"inout": [5]}, profile=True)
    answer = profiled(gpu, step, device=dialect.device)
    assert (answer["outputs"][0]["data"], answer["reports"][0]["stdout"]) == ([6], "once")


def test_opencl_tells_its_sizes_and_what_it_does_not_know(gpu, opencl):
    source = "kernel void k(global int* x, local int* tile) { x[0] = tile[0] = 1; }"
    job = {"op": "kernel", "language": "opencl", "source": source, "args": [{"inout": [0]}, {"local": 1024}]}
    [report] = succeeded(gpu.post(job, global_size=3, local_size=3, profile=True, device=opencl))["reports"]
    profile = report["profile"]
    assert (profile["block_size"], profile["blocks"], profile["shared_bytes"] // 1024) == (3, 1, 1)
    assert profile["multiprocessors"] == gpu.device(opencl)["properties"]["compute_units"]
    assert (profile["occupancy"], profile["registers"]) == (None, None)
    for phrase in ("does not tell a kernel's registers", "3, is not a multiple of", "counters were not read"):
        assert phrase in " ".join(profile["notes"])


def test_a_job_is_listed_with_a_profile_that_has_no_counters(gpu, cpu):
    answer = succeeded(gpu.post(cpu.step("KERNEL k() {}", profile=True), device=cpu.device))
    [listed] = [job for job in gpu.http.get("/jobs").json()["jobs"] if job["id"] == answer["id"]]
    assert listed["reports"] == answer["reports"]
    assert "counters" not in listed["reports"][0]["profile"]


def test_a_step_in_a_loop_is_not_profiled(gpu, cpu):
    step = cpu.step("KERNEL k() {}", profile=True)
    refused(gpu.post(op="repeat", count=2, steps=[step]), "invalid_job", "steps[0].profile")
