"""Compiles CUDA C++ to machine code with NVRTC, which needs no GPU."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cuda import pathfinder
from cuda.bindings import nvrtc

from gpujobs_workers.backends.cuda.architecture import compilable
from gpujobs_workers.runtime.programs import build_failed, tidy

MAIN_FILE = "kernel.cu"

_GENERATED_OPTIONS = ("--fmad=false", "--minimal")


class Compiled(NamedTuple):
    cubin: bytes
    """The machine code, which is empty for a virtual architecture."""
    ptx: str
    log: str
    lowered: list[str]
    """The mangled name of each expression that was asked for."""


def compile_source(
    source: str,
    architecture: str,
    options: Sequence[str] = (),
    names: Sequence[str] = (),
    headers: Mapping[str, str] = {},
) -> Compiled:
    with _compiled(source, architecture, options, names, headers) as (program, status, log):
        log = log and tidy(log, *include_folders())
        if status:
            raise build_failed(log or status.name)
        return Compiled(
            _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            _text(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)),
            log,
            [_checked(nvrtc.nvrtcGetLoweredName(program, name.encode()))[0].decode() for name in names],
        )


def diagnose(source: str, architecture: str, options: Sequence[str], headers: Mapping[str, str]) -> str:
    """Return the compiler's whole log, whether or not the source compiles."""
    with _compiled(source, architecture, options, (), headers) as (_, _, log):
        return log


@contextlib.contextmanager
def _compiled(
    source: str, architecture: str, options: Sequence[str], names: Sequence[str], headers: Mapping[str, str]
) -> Iterator[tuple[Any, Any, str]]:
    if not any(option.startswith("-arch") for option in options):
        options = [*options, f"-arch={compilable(architecture)}"]
    texts, files = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    [program] = _checked(nvrtc.nvrtcCreateProgram(source.encode(), MAIN_FILE.encode(), len(headers), texts, files))
    try:
        for name in names:
            _checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        yield program, status, _text(_fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_generated(source: str, architecture: str) -> Compiled:
    """Compile a generated kernel, in which no multiply and add are contracted unless the source calls `fma`.

    A fused value may be computed by several kernels, and it has to round the same way in each of them.
    """
    return compile_source(source, architecture, _GENERATED_OPTIONS)


@functools.cache
def generated_toolchain(architecture: str) -> str:
    """Describe what decides a generated kernel's code besides its source."""
    return repr((_checked(nvrtc.nvrtcVersion()), compilable(architecture), _GENERATED_OPTIONS))


@functools.cache
def include_folders() -> list[str]:
    # Asked for what is not installed, pathfinder starts another Python, which a confined worker cannot do.
    has_own_folders = _checked(nvrtc.nvrtcVersion())[0] < 13
    parts = ("cudart", "cccl", "nvcc", "curand") if has_own_folders else ("cudart", "cccl")
    found = map(pathfinder.find_nvidia_header_directory, parts)
    return list(dict.fromkeys(filter(None, found)))


def search_options() -> list[str]:
    """Return the options that find the user's headers, in the current folder, and then NVIDIA's."""
    return [f"-I{folder}" for folder in (".", *include_folders())]


def _text(content: bytes) -> str:
    return str(content.rstrip(b"\0"), "utf-8", "replace")


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    [size] = _checked(get_size(program))
    content = bytes(size)
    if size > 1:  # A single byte is only the NUL, and Python shares that bytes object, so it must not be written.
        _checked(get(program, content))
    return content


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise build_failed(f"error: {result[0].name}")
    return result[1:]
