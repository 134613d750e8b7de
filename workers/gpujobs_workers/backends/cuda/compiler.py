"""CUDA C++ to machine code with NVRTC, which needs no GPU."""

import ctypes
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from cuda import pathfinder
from cuda.bindings import nvrtc

from gpujobs._errors import BuildFailed
from gpujobs._graph import Parameter, Program, Signature
from gpujobs_kernels.codegen import read_source
from gpujobs_workers.backends.programs import build_failed, element_type, kernel_not_found

_PARAMETER = re.compile(r"gpujobs::parameter<(.*?), gpujobs::size<(\d+)> ?>")
_ERROR_IN_SOURCE = re.compile(r"^kernel\.cu\(\d+\): error", re.MULTILINE)
_ENTRY = re.compile(rb"^(?:\.\w+ )*\.entry ([\w$]+)", re.MULTILINE)


class Compiled(NamedTuple):
    cubin: bytes
    entries: list[str]
    """The mangled name of every kernel."""
    lowered: list[str]
    """The mangled name of each expression that was asked for."""


def compile_source(source: str, architecture: str, options: Sequence[str] = (), names: Sequence[str] = ()) -> Compiled:
    if not any(option.startswith(("-arch", "--gpu-architecture")) for option in options):
        options = [*options, f"-arch={architecture}"]
    [program] = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        for name in names:
            _checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise build_failed(str(log.rstrip(b"\0"), "utf-8", "replace") or status.name)
        ptx = _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        return Compiled(
            # For a virtual architecture there is only PTX, which the driver loads just as well.
            _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN) or ptx,
            [entry.decode() for entry in _ENTRY.findall(ptx)],
            [_checked(nvrtc.nvrtcGetLoweredName(program, name.encode()))[0].decode() for name in names],
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_program(program: Program, architecture: str) -> tuple[bytes, str, Signature]:
    """The machine code, the kernel's symbol in it, and its signature."""
    options = [*program.options, *_include_options()]
    source = f"{program.macros}#line 1\n{program.source}\n"

    def kernels_present() -> list[str]:
        return [_kernel_name(entry) for entry in compile_source(source, architecture, options).entries]

    name = program.name
    if name is None:
        if len(present := kernels_present()) != 1:
            raise kernel_not_found(None, present)
        [name] = present
    names = [name, f"gpujobs::signature<decltype(gpujobs::describe(&{name}))>"]
    try:
        compiled = compile_source(read_source("signature.cu") + source, architecture, options, names)
    except BuildFailed as error:
        if _ERROR_IN_SOURCE.search(error.log or ""):
            raise
        # If the source builds by itself too, then the name was at fault.
        raise kernel_not_found(name, kernels_present(), error.log or "") from None
    symbol, description = compiled.lowered
    if symbol not in compiled.entries:
        raise kernel_not_found(name, kernels_present())
    parameters = [_parameter(c_type, int(size)) for c_type, size in _PARAMETER.findall(_demangle(description))]
    return compiled.cubin, symbol, Signature(name, tuple(parameters))


def _parameter(c_type: str, nbytes: int) -> Parameter:
    dtype, lanes = element_type(c_type.removesuffix("*"))
    if c_type.endswith("*"):
        return Parameter(None, c_type, "pointer", dtype, lanes)
    return Parameter(None, c_type, "value", dtype, lanes, nbytes)


def _kernel_name(symbol: str) -> str:
    """`void ns::gemm<float, 32>(float*)` is written `ns::gemm<float, 32>`."""
    declaration = re.sub(r"\(anonymous namespace\)::|_NV_ANON_NAMESPACE::", "", _demangle(symbol))
    return re.sub(r"\((?:[^()]|\([^()]*\))*\)$", "", declaration).removeprefix("void ")


def _demangle(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return symbol
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    if not (address := demangle(symbol.encode(), None, None, None)):
        raise build_failed(f"error: the kernel's signature is too intricate to read: {symbol}")
    text = ctypes.string_at(address).decode()
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return text


@functools.cache
def _include_options() -> list[str]:
    found = pathfinder.find_nvidia_header_directory("cudart")
    return [f"-I{found}"] if found else []


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    [size] = _checked(get_size(program))
    content = bytes(size)
    if size:
        _checked(get(program, content))
    return content


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise build_failed(f"error: {result[0].name}")
    return result[1:]
