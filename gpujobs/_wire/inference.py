"""The Open Inference Protocol's requests and answers, with its binary tensor extension."""

from typing import Annotated, Any

import msgspec
from pydantic import ConfigDict, Field, SkipValidation

from gpujobs._check.values import Values
from gpujobs._dtypes import NUMPY
from gpujobs._errors import Error, InvalidJob, InvalidTensor, MalformedRequest, Unsupported, brief, suggest
from gpujobs._graph import BODY, Type
from gpujobs._limits import Limits
from gpujobs._literals import parse_literal, to_json
from gpujobs._models import MOST_PORTS, Answered, Asked, Inference, Laid
from gpujobs._schema import Model, Seconds, Size, validate
from gpujobs._schema import Values as Nested
from gpujobs._wire.request import read_json

VERSION = "1"
"""A model has only the one that was uploaded last."""
DATATYPES = {
    dtype: dtype.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP") for dtype in NUMPY if "complex" not in dtype
}
_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}

Text = Annotated[str, Field(max_length=1024)]


class _Open(Model):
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
    datatype: str = Field(json_schema_extra={"enum": [*_DTYPES]})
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


_NONE = TensorParameters.model_construct()


def read_inference(model: str, body: memoryview, json_bytes: int, limits: Limits) -> tuple[Asked, bytearray]:
    """Binary tensors stay where they are. The others are in the literals, which come second."""
    raw = read_json(body[:json_bytes], limits, advice="send large tensors in binary")
    request = validate(InferenceRequest, raw, InvalidJob)
    values, inputs, end = Values(limits), dict[str, Laid](), json_bytes
    for position, each in enumerate(request.inputs):
        try:
            if each.name in inputs:
                raise InvalidJob(f"{brief(each.name)} is given twice", field="name")
            laid = inputs[each.name] = _read_input(each, end, values)
        except Error as error:
            raise error.within(f"inputs[{position}]") from None
        end += laid.type.nbytes if laid.block == BODY else 0
    if end != len(body):
        sizes = f"the inputs' binary_data_size adds up to {end - json_bytes:,} bytes"
        raise MalformedRequest(f"{sizes}, but {len(body) - json_bytes:,} follow the JSON")

    settings = request.parameters or InferenceParameters.model_construct()
    is_binary = bool(settings.binary_data_output)
    wishes = {each.name: _offered(each.parameters).binary_data for each in request.outputs or ()}
    outputs = {name: is_binary if wish is None else wish for name, wish in wishes.items()}
    inference = Inference(model, tuple(inputs.items()), settings.device, settings.timeout_s)
    return Asked(inference, request.id, outputs, is_binary), values.literals


def _read_input(sent: InferenceInput, start: int, values: Values) -> Laid:
    if sent.datatype not in _DTYPES:
        raise InvalidTensor(
            f"{brief(sent.datatype)} is not offered; {suggest(sent.datatype, _DTYPES)}", field="datatype"
        )
    values.check_shape(tuple(sent.shape))
    tensor, nbytes = Type(_DTYPES[sent.datatype], tuple(sent.shape)), _offered(sent.parameters).binary_data_size
    if (nbytes is None) == (sent.data is None):
        raise InvalidTensor("an input needs either data or the parameter binary_data_size")
    if nbytes is None:
        literal = parse_literal(sent.data)
        if len(literal.values) != tensor.size:
            raise InvalidTensor(f"got {len(literal.values):,} values, but the shape {sent.shape} holds {tensor.size:,}")
        return Laid(tensor, *values.store(literal.to_array(tensor.dtype)))
    if nbytes != tensor.nbytes:
        raise InvalidTensor(f"got {nbytes:,} bytes, but {sent.datatype} of shape {sent.shape} takes {tensor.nbytes:,}")
    return Laid(tensor, BODY, start)


def _offered(parameters: TensorParameters | None) -> TensorParameters:
    """Ignoring either of these would give the caller something other than what it asked for."""
    if parameters and parameters.shared_memory_region:
        raise Unsupported("shared memory is not offered; send the tensors in the body")
    if parameters and parameters.classification:
        raise Unsupported("classification is not offered; ask for the scores, or add a top_k step in POST /jobs")
    return parameters or _NONE


def write_inference(answer: Answered, block: memoryview) -> bytes:
    """The JSON. The bytes of the binary outputs follow it, in order."""
    outputs = []
    for name, tensor, start, is_binary in answer.outputs:
        output: dict[str, Any] = {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
        if is_binary:
            output["parameters"] = {"binary_data_size": tensor.nbytes}
        else:
            output["data"] = to_json(tensor.array_at(block, start).reshape(-1))
        outputs.append(output)
    echoed = {} if answer.id is None else {"id": answer.id}
    return msgspec.json.encode({"model_name": answer.model, "model_version": VERSION, **echoed, "outputs": outputs})
