"""Prints the extra for ONNX Runtime that suits this machine, and the one for CUDA if it has an NVIDIA card.

`scripts/setup` runs this before anything is installed, so it uses only the standard library.
"""

import ctypes
import platform
import sys

_OLDEST_CARD = {13: (7, 5), 12: (5, 0)}
"""The lowest compute capability that each major version of CUDA compiles for, newest first."""
_CAPABILITY_ATTRIBUTES = (75, 76)


def ask_driver() -> tuple[int, list[tuple[int, ...]]]:
    """Return the newest major version of CUDA that the driver runs, or 0, and each card's compute capability."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, []

    def query(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    driver.cuInit(0)
    cards = [query("cuDeviceGet", ordinal) for ordinal in range(query("cuDeviceGetCount"))]
    capabilities = [
        tuple(query("cuDeviceGetAttribute", attribute, card) for attribute in _CAPABILITY_ATTRIBUTES) for card in cards
    ]
    return query("cuDriverGetVersion") // 1000, capabilities


def choose(driver: int, cards: list[tuple[int, ...]], machine: str, glibc: tuple[int, ...]) -> list[str]:
    """Take the CUDA version that serves the most cards, and the newer one if they tie."""
    served = {cuda: sum(card >= oldest for card in cards) for cuda, oldest in _OLDEST_CARD.items() if cuda <= driver}
    cuda = max(served, key=served.__getitem__, default=None)
    if cuda is None or (cards and not served[cuda]):
        return ["onnx"]
    has_gpu_wheel = machine == "x86_64" or (machine == "aarch64" and cuda == 13 and glibc >= (2, 34))
    return [f"onnx-cuda{cuda}" if has_gpu_wheel else "onnx", f"cuda{cuda}"]


def main() -> None:
    driver, cards = ask_driver()
    glibc = tuple(int(part) for part in platform.libc_ver()[1].split(".") if part.isdigit())
    extras = choose(driver, cards, platform.machine(), glibc)
    if driver and len(extras) == 1:
        print("gpujobs: the NVIDIA driver or card is too old for CUDA 12, so only OpenCL reaches it", file=sys.stderr)
    print(*extras)


if __name__ == "__main__":
    main()
