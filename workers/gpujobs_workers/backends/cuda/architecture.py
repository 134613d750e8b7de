"""Chooses what NVRTC compiles for. Each release drops old cards, and does not know those that came after it."""

import functools

from cuda.bindings import nvrtc


@functools.cache
def _supported() -> list[int]:
    return list(nvrtc.nvrtcGetSupportedArchs()[1])


def is_too_old(major: int, minor: int) -> bool:
    """Say whether NVRTC has dropped cards of this compute capability."""
    return 10 * major + minor < min(_supported())


def compilable(architecture: str) -> str:
    """Return an architecture such as `sm_90` if NVRTC knows it. For a newer one, return the nearest virtual
    architecture, whose PTX the driver then compiles."""
    number = architecture.removeprefix("sm_")
    if not number.isdigit() or int(number) in _supported():
        return architecture
    older = [known for known in _supported() if known < int(number)]
    return f"compute_{max(older)}" if older else architecture
