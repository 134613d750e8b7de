"""The Open Inference Protocol's requests and answers, with its binary tensor extension."""

from typing import Annotated, Any

import msgspec
from pydantic import ConfigDict, Field, SkipValidation

from gpujobs.core.dtypes import NUMPY
from gpujobs.core.inference import InferenceResult
from gpujobs.core.literals import to_lists
from gpujobs.core.models import MOST_PORTS
from gpujobs.core.schema import Schema, Seconds, Size
from gpujobs.core.schema import Values as Nested

VERSION = "1"
"""A model has only the one that was uploaded last."""
DATATYPES = {
    dtype: dtype.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP") for dtype in NUMPY if "complex" not in dtype
}
DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}

Text = Annotated[str, Field(max_length=1024)]


class _Open(Schema):
    """Clients add fields and parameters of their own."""

    model_config = ConfigDict(extra="ignore")


class TensorParameters(_Open):
    binary_data_size: Size | None = None
    """Of an input whose bytes follow the JSON."""
    binary_data: bool | None = None
    """Whether an output's bytes are to follow the JSON."""
    classification: int | None = Field(None, exclude=True)
    shared_memory_region: str | None = Field(None, exclude=True)


class InferenceInput(_Open):
    name: Text
    shape: list[Size]
    datatype: str = Field(json_schema_extra={"enum": [*DTYPES]})
    parameters: TensorParameters | None = None
    data: SkipValidation[Nested | None] = None
    """In C order, flat or nested."""


class InferenceOutput(_Open):
    name: Text
    parameters: TensorParameters | None = None


class InferenceParameters(_Open):
    binary_data_output: bool | None = None
    device: Text | None = None
    """A selector."""
    timeout_s: Seconds | None = None


class InferenceRequest(_Open):
    id: Text | None = None
    parameters: InferenceParameters | None = None
    inputs: list[InferenceInput] = Field(max_length=MOST_PORTS)
    outputs: Annotated[list[InferenceOutput], Field(max_length=MOST_PORTS)] | None = None
    """By default, all."""


def write_inference(answer: InferenceResult, block: memoryview) -> bytes:
    """The JSON. The bytes of the binary outputs follow it, in order."""
    outputs = []
    for name, tensor, start, is_binary in answer.outputs:
        output: dict[str, Any] = {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
        if is_binary:
            output["parameters"] = {"binary_data_size": tensor.nbytes}
        else:
            output["data"] = to_lists(tensor.array_at(block, start).reshape(-1))
        outputs.append(output)
    echoed = {} if answer.id is None else {"id": answer.id}
    return msgspec.json.encode({"model_name": answer.model, "model_version": VERSION, **echoed, "outputs": outputs})
