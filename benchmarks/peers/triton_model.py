"""The model for Triton's Python backend. That was built for NumPy 1, so tensors cross by DLPack, without a copy."""

import ctypes
import os
import sys

import numpy as np
import triton_python_backend_utils as triton

sys.path.append(os.environ["BENCHMARKS_PARENT"])

from benchmarks.peers import Adder


class TritonPythonModel:
    def initialize(self, _):
        self._adder = Adder()

    def execute(self, requests):
        pairs = [np.from_dlpack(request.inputs()[0]) for request in requests]
        sums = self._adder.many(pairs) if len(pairs) > 1 else [self._adder.one(pairs[0])]
        return [triton.InferenceResponse([_as_tensor(each[None])]) for each in sums]


def _as_tensor(array):
    capsule = array.__dlpack__()
    # Triton frees it, but marks it as taken under a name that NumPy's destructor complains of.
    ctypes.pythonapi.PyCapsule_SetDestructor(ctypes.py_object(capsule), None)
    return triton.Tensor.from_dlpack("sum", capsule)
