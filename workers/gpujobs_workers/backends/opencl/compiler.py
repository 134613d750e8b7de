"""Building OpenCL C, and reading a kernel's signature."""

import re
from pathlib import Path
from typing import Any

import pyopencl as cl

from gpujobs._dtypes import ITEMSIZE
from gpujobs._graph import Parameter, Program, Signature
from gpujobs_workers.backends.programs import build_failed, element_type, kernel_not_found


def build(context: Any, source: str, options: list[str], *, lines_added: int = 0) -> Any:
    program = cl.Program(context, source)
    try:
        return program.build(options)
    except cl.Error as error:
        if error.code == cl.status_code.OUT_OF_HOST_MEMORY:
            raise
        log = program.get_build_info(context.devices[0], cl.program_build_info.LOG).strip()
        log = log or f"error: {cl.status_code.to_string(error.code, '%d')} with the options {' '.join(options)}"
        # A driver compiles a temporary file, and names it in the log.
        log = re.sub(rf"{re.escape(str(Path.cwd()))}[^\s:]*|<kernel>", "kernel.cl", log)
        raise build_failed(re.sub(r"(?<=kernel\.cl:)\d+", lambda line: str(int(line[0]) - lines_added), log)) from None


def build_program(context: Any, program: Program) -> tuple[Any, Signature]:
    options = [f'"{option}"' if " " in option else option for option in program.options]
    # No two drivers unquote options alike, so macros go in the source. NVIDIA's ignores #line, so the log is corrected.
    macros = "".join(f"#define {name} {value}\n" for name, value in program.defines)
    built = build(
        context, f"{macros}{program.source}\n", [*options, "-cl-kernel-arg-info"], lines_added=len(program.defines)
    )
    # Asking NVIDIA's driver for the names of no kernels crashes it.
    has_kernels = built.get_info(cl.program_info.NUM_KERNELS)
    present = built.get_info(cl.program_info.KERNEL_NAMES).split(";") if has_kernels else []
    name = program.name or (present[0] if len(present) == 1 else None)
    if name is None or name not in present:
        raise kernel_not_found(name, present)
    kernel = cl.Kernel(built, name)
    return kernel, Signature(name, tuple(_parameter(kernel, index) for index in range(kernel.num_args)))


def _parameter(kernel: Any, index: int) -> Parameter:
    name = kernel.get_arg_info(index, cl.kernel_arg_info.NAME)
    c_type = kernel.get_arg_info(index, cl.kernel_arg_info.TYPE_NAME).rstrip("\0")
    dtype, lanes = element_type(c_type.removesuffix("*"))
    if not c_type.endswith("*"):
        nbytes = ITEMSIZE[dtype] * (4 if lanes == 3 else lanes) if dtype else None
        return Parameter(name, c_type, "value", dtype, lanes, nbytes)
    space = kernel.get_arg_info(index, cl.kernel_arg_info.ADDRESS_QUALIFIER)
    return Parameter(
        name, c_type, "local" if space == cl.kernel_arg_address_qualifier.LOCAL else "pointer", dtype, lanes
    )
