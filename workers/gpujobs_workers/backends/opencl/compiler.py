"""Building OpenCL programs, and reading their kernels' signatures."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from msgspec.structs import replace

from gpujobs.core.errors import BuildFailed
from gpujobs.core.programs import LONGEST_LOG, Contents, KernelInfo, Parameter, Program
from gpujobs_workers.backends.opencl import spirv
from gpujobs_workers.backends.opencl.discovery import has_float64
from gpujobs_workers.runtime.programs import build_failed, compiling, element_type, tidy, value_bytes

# What NVIDIA, PoCL and Intel call the source.
_SOURCE_FILE = re.compile(r"(?:<kernel>|\btempfile[-_]\w[\w-]*\.cl|^\d+|(?<=from )\d+):(\d+):", re.MULTILINE)
_CHATTER = re.compile(
    r"^((Compilation|Linking|Device build|Build Program) (started|done|completed).*|Kernel \S+ was .*vectorized.*"
    r"|remark: <unknown>:0:0: .*"
    r"|Options used by backend.*|Done\.|\(\): Warning: Function \S+ is a kernel, so overriding.*)$\n?",
    re.MULTILINE,
)
_SCALARS = ["char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "float"]


def status_name(error: Any) -> str:
    return str(cl.status_code.to_string(error.code, "%d"))


def build(context: Any, source: str | bytes, options: Sequence[str], *, lines_added: int = 0) -> tuple[Any, str]:
    """The program and its log. Bytes are SPIR-V."""
    program, failure = cl.Program(context, source), None
    try:
        program.build(list(options))
    except cl.Error as error:
        if error.code == cl.status_code.OUT_OF_HOST_MEMORY:
            raise
        failure = status_name(error)
    log = program.get_build_info(context.devices[0], cl.program_build_info.LOG)
    log = _SOURCE_FILE.sub(lambda found: f"kernel.cl:{int(found[1]) - lines_added}:", tidy(log))
    log = _CHATTER.sub("", log).strip()[:LONGEST_LOG]
    if failure:
        raise build_failed(log or f"error: {failure} with the options {' '.join(options)}"[:LONGEST_LOG])
    return program, log


def build_program(context: Any, program: Program) -> tuple[Any, str]:
    if program.language == "spirv":
        return build(context, program.code, program.options)
    with compiling(program):
        # NVIDIA's driver ignores #line, so it is the log that is corrected for the macros.
        options = [*program.options, "-I.", "-cl-kernel-arg-info"]
        return build(context, _source(program), options, lines_added=len(program.defines))


def build_and_read(context: Any, program: Program) -> tuple[Any, Contents]:
    declared = spirv.read_kernels(program.code) if program.language == "spirv" else None
    built, log = build_program(context, program)
    with compiling(program):
        kernels = declared or _resolve_typedefs(
            context, _source(program), [*program.options, "-I."], _read_kernels(built)
        )
    return built, Contents(
        tuple(_measured(each, cl.Kernel(built, each.symbol), context.devices[0]) for each in kernels), log
    )


def _source(program: Program) -> str:
    return f"{program.macros}{program.source}\n\n"


def largest_group(kernel: Any, device: Any) -> int:
    if "NVIDIA" in device.vendor:  # Its driver answers 256 for every kernel, and runs larger groups all the same.
        return int(device.max_work_group_size)
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))


def _measured(described: KernelInfo, kernel: Any, device: Any) -> KernelInfo:
    local_bytes = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device)
    return replace(described, shared_bytes=local_bytes, max_block=largest_group(kernel, device))


def _read_kernels(built: Any) -> list[KernelInfo]:
    if not built.get_info(cl.program_info.NUM_KERNELS):  # Asking NVIDIA's driver for the names of none crashes it.
        return []
    kernels = {name: cl.Kernel(built, name) for name in built.get_info(cl.program_info.KERNEL_NAMES).split(";")}
    return [
        KernelInfo(name, name, tuple(_parameter(kernel, index) for index in range(kernel.num_args)))
        for name, kernel in kernels.items()
    ]


def _parameter(kernel: Any, index: int) -> Parameter:
    name = kernel.get_arg_info(index, cl.kernel_arg_info.NAME)
    c_type = kernel.get_arg_info(index, cl.kernel_arg_info.TYPE_NAME).rstrip("\0")
    dtype, lanes = element_type(c_type.removesuffix("*"))
    if not c_type.endswith("*"):
        return Parameter(name, c_type, "value", dtype, lanes, value_bytes(dtype, lanes))
    is_local = kernel.get_arg_info(index, cl.kernel_arg_info.ADDRESS_QUALIFIER) == cl.kernel_arg_address_qualifier.LOCAL
    is_const = kernel.get_arg_info(index, cl.kernel_arg_info.TYPE_QUALIFIER) & cl.kernel_arg_type_qualifier.CONST
    return Parameter(name, c_type, "local" if is_local else "pointer", dtype, lanes, is_const=bool(is_const))


def _resolve_typedefs(context: Any, source: str, options: list[str], kernels: list[KernelInfo]) -> list[KernelInfo]:
    """Drivers give a typedef's name and no more, so the compiler is asked what it is, and how large, by a kernel."""
    parameters = {each for kernel in kernels for each in kernel.parameters}
    if not (unknown := [each for each in parameters if each.dtype is None and each.type != "void*"]):
        return kernels
    scalars = [*_SCALARS, "double"] if has_float64(context.devices[0]) else _SCALARS
    known = [f"{scalar}{lanes}" for scalar in scalars for lanes in ("", 2, 3, 4, 8, 16)]
    answers: list[str] = []
    for each in unknown:
        c_type = each.type.removesuffix("*")
        tests = (f"__builtin_types_compatible_p({c_type}, {other}) ? {i} : " for i, other in enumerate(known))
        answers += f"{''.join(tests)}-1", f"sizeof({c_type})" if each.kind == "value" else "0"
    body = "".join(f"gpujobs_answers[{i}] = {answer};\n" for i, answer in enumerate(answers))
    try:
        built, _ = build(context, f"{source}kernel void gpujobs_ask(global int* gpujobs_answers) {{\n{body}}}", options)
    except BuildFailed:
        return kernels  # The compiler is not Clang, or a type is opaque.
    queue, found = cl.CommandQueue(context), np.empty((len(unknown), 2), np.int32)
    buffer = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, found.nbytes)
    cl.Kernel(built, "gpujobs_ask")(queue, (1,), None, buffer)
    cl.enqueue_copy(queue, found, buffer)
    resolved = {}
    for each, (which, nbytes) in zip(unknown, found.tolist(), strict=True):
        dtype, lanes = element_type(known[which]) if 0 <= which < len(known) else (None, 1)
        resolved[each] = replace(each, dtype=dtype, lanes=lanes, nbytes=nbytes or None)
    return [replace(each, parameters=tuple(resolved.get(p, p) for p in each.parameters)) for each in kernels]
