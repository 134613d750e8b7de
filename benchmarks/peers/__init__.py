"""What gpujobs is measured beside. Each takes two float32 vectors as raw bytes, and checks nothing."""

import argparse
import importlib
import os
from collections.abc import Sequence

import numpy as np


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--batch", type=int, default=1, help="the most requests that are joined")
    return parser.parse_known_args()[0]


class Adder:
    """The work itself, with one copy to the device and one back, however many requests there are."""

    def __init__(self) -> None:
        self._cupy = importlib.import_module("cupy") if os.environ["PEER_BACKEND"] == "cuda" else None

    def one(self, body: bytes | np.ndarray) -> np.ndarray:
        return self._add(np.frombuffer(body, np.float32).reshape(2, -1))

    def many(self, bodies: Sequence[bytes | np.ndarray]) -> np.ndarray:
        return self._add(np.frombuffer(b"".join(bodies), np.float32).reshape(len(bodies), 2, -1))

    def _add(self, pairs: np.ndarray) -> np.ndarray:
        if self._cupy is None:
            return pairs[..., 0, :] + pairs[..., 1, :]
        on_device = self._cupy.asarray(pairs)
        return (on_device[..., 0, :] + on_device[..., 1, :]).get()
