"""A request to `/v2`, or a batch, once it has been checked; and its answer."""

from msgspec import Struct

from gpujobs.core.graph import TensorType


class TensorAt(Struct, frozen=True, array_like=True):
    """A tensor in C order, at byte `start` of the body or the literals."""

    type: TensorType
    block: int
    start: int


class Inference(Struct, frozen=True, array_like=True):
    """A job that the service writes itself: one model, on tensors that it has laid out."""

    model: str
    inputs: tuple[tuple[str, TensorAt], ...]
    device: str | None

    def as_job(self) -> dict[str, object]:
        return {"op": "onnx", "model": self.model, "inputs": dict(self.inputs), "device": self.device}


class InferenceCall(Struct, frozen=True, array_like=True):
    """A request to `/v2`."""

    inference: Inference
    timeout_s: float | None
    id: str | None
    outputs: dict[str, bool]
    """Those that are wanted, and whether in binary. With none, all are."""
    is_binary: bool


class InferenceResult(Struct, frozen=True, array_like=True):
    """Its answer: each output's name, type and start in the job's outputs, and whether it goes in binary."""

    model: str
    id: str | None
    outputs: list[tuple[str, TensorType, int, bool]]
