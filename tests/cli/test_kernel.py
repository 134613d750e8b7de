"""`gpujobs kernel`."""

import re
from pathlib import Path

import numpy as np
import pytest

import gpujobs
from gpujobs.cli.expressions import holds
from gpujobs.cli.profiles import profile_text
from gpujobs.cli.source import Source
from gpujobs_workers.runtime.profiles import cuda_occupancy
from tests.support.harness import assert_same, sample

EXAMPLES = Path(__file__).parents[2] / "examples"
AXPY = "KERNEL axpy(float a, GLOBAL const float* x, GLOBAL float* y) { y[ID0] += a * x[ID0]; }"


@pytest.fixture
def suffix(dialect):
    return ".cu" if dialect.language == "cuda" else ".cl"


@pytest.fixture
def kernel(cli, dialect, suffix):
    """Runs the command on a source, which it saves in the folder `src`."""
    Path("src/lib").mkdir(parents=True)

    def kernel(source, line="", **rest):
        Path(f"src/mine{suffix}").write_text(dialect.translate(source))
        return cli(f"kernel src/mine{suffix} --device {dialect.device} {line}", **rest)

    return kernel


def test_without_a_launch_it_lists_the_signatures_and_stores_nothing(kernel, gpu):
    before = gpu.http.get("/programs").json()
    assert re.search(r"axpy +float a, const float\* x, float\* y", kernel(AXPY).out)
    assert gpu.http.get("/programs").json() == before


def test_what_is_not_const_is_a_result(kernel):
    x, y = sample((2, 3), "f4"), sample((2, 3), "f4", seed=1)
    kernel(AXPY, "-2 x.npy y.npy --size 6 --block 6 -o z.npy", x=x, y=y)
    assert_same(np.load("z.npy"), y - 2 * x)
    assert_same(np.load("y.npy"), y)
    assert kernel(AXPY, "float32:2 [1,2,3,4,5,6] out:6 --size 6 --block 6").out == "[ 2.,  4.,  6.,  8., 10., 12.]\n"


@pytest.mark.parametrize("blocks", ["--block 2", "--block 1 --block 2 --repeat 1"], ids=["one launch", "a sweep"])
def test_a_file_of_records_is_passed_to_a_pointer_to_a_struct(kernel, blocks):
    source = """typedef struct { char id; float mass; } Particle;
    KERNEL weigh(GLOBAL const Particle* p, GLOBAL float* y) { y[0] = p[1].id * p[1].mass; }"""
    particles = np.array([(1, 2), (3, 4)], np.dtype([("id", "i1"), ("mass", "f4")], align=True))
    kernel(source, f"p.npy out:1 --size 2 {blocks} -o y.npy", p=particles)
    assert_same(np.load("y.npy"), np.float32([12]))


def test_a_check_says_where_the_first_mismatch_is(kernel):
    x = sample((2, 3), "f4")
    off = 2 * x + np.float32([[0, 0, 0], [0, 0.5, 0.25]])
    line = "2 x.npy out:2,3 --size 6 --block 6 --expect off.npy"
    told = kernel(AXPY, line, x=x, off=off, code=1).out
    assert f"2 of its values, by up to 0.5; the first is y[1, 1] = {2 * x[1, 1]}, where {off[1, 1]} was" in told
    lenient = kernel(AXPY, f"{line} --atol 0.5 --repeat 3 --json").json
    assert (lenient["ok"], lenient["checks"][0]["max_abs_error"], lenient["benchmark"]["count"]) == (True, 0.5, 3)


def test_compiler_errors_have_the_users_own_file_names(kernel, suffix):
    Path("shared.h").write_text("#pragma once\n\nDEVICE int twice(int x) { return 2 * z; }")
    Path("src/lib/a.h").write_text('#include "b.h"')
    Path("src/lib/b.h").write_text('#include "../../shared.h"')
    source = '#include "lib/a.h"\nKERNEL k(GLOBAL int* x) {\n    x[0] = nothing;\n}'
    finished = kernel(source, f"-D DEVICE={'__device__' if suffix == '.cu' else ''} --json", code=3)
    assert re.search(rf"^src/mine{suffix}:3:12: error.*nothing", finished.err, re.MULTILINE)
    assert Path(re.search(r"^(\S+):3:\d+: error.*\bz\b", finished.err, re.MULTILINE)[1]).samefile("shared.h")
    assert finished.json["error"]["log"] in finished.err
    assert f"kernel{suffix}" not in finished.err + finished.out


def test_nvrtc_errors_get_a_column(tmp_path):
    (path := tmp_path / "mine.cu").touch()
    quoted = "\n      x[0] = nothing;\n             ^\n"
    log = f'kernel.cu(3): error: identifier "nothing" is undefined{quoted}\nkernel.cu(9): catastrophic error: no'
    expected = f'{path}:3:12: error: identifier "nothing" is undefined{quoted}\n{path}:9:1: error: no'
    assert Source(path, None, []).diagnostics(log) == expected


def test_a_sweep_ranks_the_right_variants_and_gives_reasons_for_the_rest(kernel, monkeypatch):
    uploads, upload = [], gpujobs.Client.array
    monkeypatch.setattr(gpujobs.Client, "array", lambda *args: uploads.append(1) or upload(*args))
    x, source = sample((2, 3), "f4"), AXPY.replace("a * x[ID0]", "a * x[ID0] * BY")
    line = "1 x.npy out:2,N/2 -D N=5 --size N --block 6 --sweep BY=3,2,oops,2.0f --expect y.npy -o z.npy --repeat 2"
    finished = kernel(source, f"{line} --json", x=x, y=2 * x)
    ranked, (wrong, broken) = finished.json["ranked"], finished.json["rejected"]
    assert sorted(each["macros"]["BY"] for each in ranked) == ["2", "2.0f"]
    assert ranked[0]["benchmark"]["median_ms"] <= ranked[1]["benchmark"]["median_ms"]
    assert (wrong["variant"], wrong["checks"][0]["mismatches"]) == ("BY=3 block=6", np.count_nonzero(x))
    assert (broken["error"]["code"], "oops" in broken["error"]["detail"]) == ("build_failed", True)
    assert len(uploads) == 2
    assert_same(np.load("z.npy"), 2 * x)
    assert "BY=3 block=6: wrong: y is wrong" in kernel(source, line.replace(",2,oops,2.0f", ""), code=1).out


def test_a_sweep_keeps_to_its_restrictions_and_its_budget(kernel):
    line = "1 [1] [1] --size 1 --block 1 --repeat 1 --sweep N=0,1,2,3 --sweep T=int,char --restrict N --restrict 6%N==0"
    found = kernel(AXPY, f'{line} --restrict T=="int"&&N>2 --profile --json').json
    assert ([trial["variant"] for trial in found["ranked"]], found["untried"]) == (["N=3 T=int block=1"], 0)
    assert found["ranked"][0]["profile"]["block_size"] == 1
    assert "1e-09 s were enough for 1 of the 6 variants" in kernel(AXPY, f"{line} --budget-s 1e-9").out


@pytest.mark.parametrize(
    ("restriction", "expected"),
    [
        (" X * Y <= 32", True),
        ("2 < X < 4", False),
        ("X % 3 == 1 && !(Y < X) || Z", True),
        ("not X or Y / 3 != 3", False),
        ("T != 'float' or -X > 0", False),
    ],
)
def test_a_restriction(restriction, expected):
    assert holds(restriction, {"X": "4", "Y": "2*X", "T": "float"}) is expected


def test_the_sanitizers_findings_have_the_users_own_file_names(cli, cpu):
    Path("mine.cl").write_text(f"\n{cpu.translate(AXPY)}")
    line = f"kernel mine.cl --device {cpu.device} --sanitize --profile 2 [1,2] out:3 --block 1 --size"
    told = cli(line, 3, code=3).err.splitlines()
    assert re.match(r"mine.cl:2:\d+: error: work-item 2 read element 2 of float\* x", told[0])
    assert told[-1].startswith("gpujobs: args[1]: mine.cl:2: work-item 2 read")
    told = cli(line, 2).out
    assert told.startswith("[2., 4., 0.]\nOclgrind found no bug in this launch\nblocks           2 of 1 threads\n")
    assert "counters were not read" in told


def test_occupancy_and_counters_are_printed_with_what_limits_them():
    card = {"major": 9, "minor": 0, "warpSize": 32, "regsPerMultiprocessor": 65536, "reservedSharedMemPerBlock": 1024}
    card |= {
        "maxThreadsPerMultiProcessor": 2048,
        "maxBlocksPerMultiProcessor": 32,
        "sharedMemPerMultiprocessor": 233472,
    }
    launch = {"block_size": 256, "registers": 128, "shared_bytes": 8192}
    profile = launch | {"blocks": 9, "max_block": 512, "warp_size": 32, "multiprocessors": 132, "private_bytes": 0}
    profile |= {"occupancy": cuda_occupancy(card, 2, **launch), "notes": []}
    told = profile_text(profile)
    assert "25%, limited by registers\n" in told
    assert told.endswith("registers 2, shared memory 25, block size 8, block count 32")
    counters = {"memory": 0.91, "dram": 0.8, "compute": 0.12, "occupancy": 0.23, "limited_by": "memory"}
    assert profile_text(profile | {"counters": counters}).splitlines()[-4:] == [
        "active warps     23%",
        "memory           91% of its peak; DRAM 80%",
        "compute          12% of its peak",
        "limited by       memory",
    ]


def test_the_example_is_swept_over_its_tile_size(cli, dialect, suffix):
    a, b = sample((10, 7), "f4"), sample((7, 13), "f4", seed=1)
    name = ["--name", "matmul<float, TILE>"] if suffix == ".cu" else []
    line = f"a.npy b.npy out:10,13 10 13 7 --size 13,10 --expect c.npy --repeat 2 --device {dialect.device}"
    sweep = "--sweep TILE=4,8 --block TILE,TILE --block 128,128"
    told = cli("kernel", EXAMPLES / f"matmul{suffix}", *name, *line.split(), *sweep.split(), a=a, b=b, c=a @ b).out
    assert sorted(re.findall(r"^[12] +(TILE=\d block=\d,\d)", told, re.MULTILINE)) == [
        "TILE=4 block=4,4",
        "TILE=8 block=8,8",
    ]
    assert "TILE=8 block=128,128: invalid_launch" in told


@pytest.mark.parametrize(
    ("line", "code", "phrase"),
    [
        ("1 [1] [1]", 2, "needs --size"),
        ("1 [1] [1] --size N --block 1", 2, "the macro N"),
        ("1 [1] [1] --size 1/0 --block 1", 2, "whole numbers"),
        ("1 [1] [1] --size 1 --block 0", 2, "above 0"),
        ("1 [1] [1] --size 1 --block 1 --sweep N", 2, "TILE=8,16,32"),
        ("1 [1] [1] --size 1 --block 1 --sweep N=1 --restrict N=1", 2, "a restriction compares"),
        ("1 [1] [1] --size 1 --block 1 --sweep N=1 --restrict M>1", 2, "the macro M"),
        ("1 [1] [1] --size 1 --block 1 --sweep N=0 --restrict 4%N", 2, "divides by zero"),
        ("1 [1] [1] --size 1 --block 1 --sweep N=1,2 --restrict N>2", 2, "no variant meets"),
        ("1 [1] [1] --size 1 --block 1 --budget-s 5", 2, "need --sweep"),
        ("--sanitize", 2, "needs --size"),
        ("1 [1] [1] --size 1 --block 1 -o x=x.npy", 2, "results (y)"),
        ("1 inout:[1] [1] --size 1 --block 1 --expect 2", 2, "results (x, y)"),
        ("1 [1] [1] --size 1 --block 1 --expect [1,2]", 3, "--expect: got shape (2,), but y has (1,)"),
        ("1 [1] --size 1 --block 1 -o y.npy", 3, "args"),
        ("1 [1] [1] --size 1 --block 1 --name saxpy", 3, "axpy"),
    ],
)
def test_a_mistake(kernel, line, code, phrase):
    assert phrase in kernel(AXPY, line, code=code).err
