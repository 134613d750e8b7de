"""Which files a confined worker may open: the system's libraries, Python's, and those of the compute drivers."""

import contextlib
import glob
import os
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

_SYSTEM = (
    "bin", "lib*", "usr/bin", "usr/lib*", "usr/include", "usr/local/lib*", "usr/local/cuda*", "usr/local/nvidia",
    "usr/share/pocl", "usr/share/libdrm", "opt/rocm*", "opt/amdgpu*", "opt/intel", "opt/cuda", "etc/ld.so.*",
    "etc/OpenCL", "etc/alternatives", "sys", "proc/cpuinfo", "proc/meminfo", "proc/stat", "proc/devices",
    "proc/modules", "proc/driver", "proc/sys/vm", "proc/self", "dev/urandom",
)  # fmt: skip
_DEVICES = ("dev/null", "dev/zero", "dev/nvidia*", "dev/dri", "dev/kfd", "dev/dxg", "proc/self/task")
_SEARCH_PATHS = ("LD_LIBRARY_PATH", "LIBRARY_PATH", "CUDA_PATH", "CUDA_HOME", "ROCM_PATH")
_VENDOR_PATHS = ("OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH", "OCL_ICD_FILENAMES")
_PACKAGES = ("gpujobs", "gpujobs_kernels", "gpujobs_workers")
_LIBRARY_FOLDERS = ("lib", "lib64")
_RUNTIME_PARTS = (*_LIBRARY_FOLDERS, "bin", "share/pocl", "*-linux-gnu")
"""What an OpenCL runtime uses under its prefix: libraries, a compiler and a linker, headers, and conda's sysroot."""


def readable_paths() -> Iterator[Path]:
    """Yield the files and folders to allow. Some may not exist."""
    yield from _matches(Path("/"), _SYSTEM)
    yield from _python_paths()
    yield from set(_opencl_runtimes())
    for folder in _listed_in(_SEARCH_PATHS):
        # A search path such as the home folder holds the data directory too, which the worker must not see.
        holds_data = Path.cwd().is_relative_to(os.path.realpath(folder))
        yield from _matches(folder, ["*.so*"]) if holds_data else [folder]


def listable_paths() -> list[Path]:
    """List the other folders whose files' names may be seen: the system's, and those that are searched for code."""
    if any(_matches(Path(entry), ["pocl_binary_distribution-*"]) for entry in sys.path):
        return [Path("/")]  # The old hwloc in that wheel opens `/`, and a rule always covers all that lies beneath.
    return [*_matches(Path("/"), ["dev", "etc", "opt", "proc", "usr"]), *map(Path, sys.path), *_vendor_places()]


def device_paths() -> list[Path]:
    """List the device nodes, which may also be written."""
    return _matches(Path("/"), _DEVICES)


def _python_paths() -> Iterator[Path]:
    """Yield Python's libraries and this project's packages, but not a checkout around them, which may hold anything."""
    for prefix in (sys.prefix, sys.base_prefix):
        yield from _matches(Path(prefix), ["lib*", "bin"])
    yield from (entry for entry in map(Path, sys.path) if _matches(entry, ["*.dist-info"]))
    for package in _PACKAGES:
        if spec := find_spec(package):
            yield from map(Path, spec.submodule_search_locations or ())


def _vendor_places() -> list[Path]:
    """List where the OpenCL loader looks. Each place is a folder of .icd files, one such file, or a library."""
    defaults = [Path(prefix, "etc/OpenCL/vendors") for prefix in ("/", sys.prefix, sys.base_prefix)]
    return [*_listed_in(_VENDOR_PATHS), *defaults]


def _opencl_runtimes() -> Iterator[Path]:
    for place in _vendor_places():
        for file in _matches(place, ["*.icd"]) or [place]:
            if file.suffix == ".icd":
                yield file
                with contextlib.suppress(OSError, ValueError):
                    library = file.read_text().strip()  # This is a whole path, or a name to search for.
                    for folder in (file.parent, *_listed_in(["LD_LIBRARY_PATH"])):
                        yield from _runtime_around(folder / library)
            else:
                yield from _runtime_around(file)


def _runtime_around(library: Path) -> Iterator[Path]:
    """Yield the parts of the installation that a library belongs to. Its folder may be any, such as a user's home."""
    if not os.path.isfile(library):  # noqa: PTH113
        return
    for folder in {library.parent, library.resolve().parent}:
        libraries = folder.parent if folder.name.endswith("-linux-gnu") else folder
        if libraries.name in _LIBRARY_FOLDERS:
            yield from _matches(libraries.parent, _RUNTIME_PARTS)
        else:
            yield from _matches(folder, ["*.so*"])


def _listed_in(variables: Iterable[str]) -> list[Path]:
    entries = (entry for name in variables for entry in os.environ.get(name, "").split(os.pathsep))
    return [Path(entry) for entry in entries if entry.startswith("/")]


def _matches(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Unlike `Path.glob`, this passes over whatever cannot be read."""
    return [folder / name for pattern in patterns for name in glob.glob(pattern, root_dir=folder)]  # noqa: PTH207
