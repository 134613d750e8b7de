"""The model for Triton's Python backend. That needs NumPy 1, which CuPy refuses, so here PyTorch drives the GPU."""

import importlib
import os

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, _):
        self._torch = importlib.import_module("torch") if os.environ["PEER_BACKEND"] == "cuda" else None

    def execute(self, requests):
        each = [request.inputs()[0].as_numpy() for request in requests]
        pairs = np.concatenate(each) if len(each) > 1 else each[0]
        if self._torch is None:
            sums = pairs[:, 0] + pairs[:, 1]
        else:
            on_device = self._torch.from_numpy(pairs).cuda()
            sums = (on_device[:, 0] + on_device[:, 1]).cpu().numpy()
        return [triton.InferenceResponse([triton.Tensor("sum", row[None])]) for row in sums]
