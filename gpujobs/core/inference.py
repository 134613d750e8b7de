"""The checked form of a `/v2` request or a batch, and the description of its answer."""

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
    """The requested outputs, and whether each is to be binary. If this is empty, all outputs are sent."""
    is_binary: bool


class InferenceResult(Struct, frozen=True, array_like=True):
    """The answer to a `/v2` request. Each output has its name, type and offset, and whether it is sent in binary."""

    model: str
    id: str | None
    outputs: list[tuple[str, TensorType, int, bool]]
