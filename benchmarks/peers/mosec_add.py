"""mosec at its leanest: one worker that takes two float32 vectors as raw bytes, and does no checking at all."""

import importlib
import sys

import mosec
import numpy as np


class Add(mosec.Worker):
    def __init__(self) -> None:
        self.cupy = importlib.import_module("cupy") if "cuda" in sys.argv else None

    def deserialize(self, data: bytes) -> np.ndarray:
        return np.frombuffer(data, np.float32).reshape(2, -1)

    def forward(self, data: np.ndarray) -> np.ndarray:
        if self.cupy is None:
            return data[0] + data[1]
        on_device = self.cupy.asarray(data)
        return (on_device[0] + on_device[1]).get()

    def serialize(self, data: np.ndarray) -> bytes:
        return data.tobytes()


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Add)
    server.run()
