"""A small job with a known answer, for testing a new worker and for health checks."""

import msgspec
import numpy as np

from gpujobs.core.graph import BODY, Graph, Input, OpStep, TensorType
from gpujobs_workers.ipc.messages import Run

_COUNT = 64
_VECTOR = TensorType("float32", (_COUNT,))
_GRAPH = Graph(
    types=[_VECTOR] * 3,
    inputs=[Input(value, BODY, value * _VECTOR.nbytes, _COUNT, (1,), big_endian=False) for value in (0, 1)],
    steps=[OpStep(0, "add", (0, 1), ("float32", "float32"), (2,), {})],
    outputs=[2],
)

SUM = Run(msgspec.msgpack.encode(_GRAPH))


def draw_sum() -> tuple[bytes, bytes]:
    """Return a body for `SUM` and its exact result. The numbers are new each time, so stale memory cannot pass."""
    operands = np.random.default_rng().integers(1 << 20, size=(2, _COUNT)).astype(np.float32)
    return operands.tobytes(), (operands[0] + operands[1]).tobytes()
