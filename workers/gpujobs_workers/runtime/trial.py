"""A small kernel with a known answer, which a confined worker builds and runs as it would a user's."""

import msgspec

from gpujobs.core.errors import DeviceUnavailable
from gpujobs.core.graph import Argument, Geometry, Graph, KernelStep, TensorType
from gpujobs.core.programs import Program
from gpujobs_workers.ipc.messages import BuildRef, Run
from gpujobs_workers.runtime.engine import Engine

_PROGRAMS = (
    Program("cuda", b"__global__ void trial(int* answer) { *answer = 42; }"),
    Program("opencl", b"kernel void trial(global int* answer) { *answer = 42; }"),
)


def try_kernel(engine: Engine) -> None:
    """Raise unless the kernel gives its answer. A device that has no compiler has nothing to try."""
    program = next((program for program in _PROGRAMS if program.language in engine.device.languages), None)
    if program is None:
        return
    built = engine.build(program, ())
    [kernel] = built.contents.kernels
    step = KernelStep(0, "trial", kernel.symbol, Geometry((1,), (1,)), (Argument("int* answer", result=0),))
    graph = Graph([TensorType("int32", (1,))], inputs=[], steps=[step], outputs=[0])
    run = Run(msgspec.msgpack.encode(graph), builds=[BuildRef("trial", built.contents.has_variables)])
    _, answer, _ = engine.run(run, [memoryview(b""), memoryview(b""), memoryview(built.binary)], None)
    if int.from_bytes(answer, "little") != 42:
        raise DeviceUnavailable("a kernel gave the wrong answer")
