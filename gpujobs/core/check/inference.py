"""Checks a request to `/v2`."""

from gpujobs.core.check.values import Values
from gpujobs.core.errors import Error, InvalidJob, InvalidTensor, MalformedRequest, Unsupported, brief, suggest
from gpujobs.core.graph import BODY, TensorType
from gpujobs.core.inference import Inference, InferenceCall, TensorAt
from gpujobs.core.limits import Limits
from gpujobs.core.literals import parse_literal
from gpujobs.core.schema import validate
from gpujobs.core.wire.inference import DTYPES, InferenceInput, InferenceParameters, InferenceRequest, TensorParameters
from gpujobs.core.wire.request import read_json

_NONE = TensorParameters.model_construct()


def check_inference(model: str, body: memoryview, json_bytes: int, limits: Limits) -> tuple[InferenceCall, bytearray]:
    """Return the checked request and its block of literals.

    Binary tensors stay in the body, and the others are decoded into the literals.
    """
    raw = read_json(body[:json_bytes], limits, advice="send large tensors in binary")
    request = validate(InferenceRequest, raw, InvalidJob)
    values, inputs, end = Values(limits), dict[str, TensorAt](), json_bytes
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
    inference = Inference(model, tuple(inputs.items()), settings.device)
    return InferenceCall(inference, settings.timeout_s, request.id, outputs, is_binary), values.literals


def _read_input(sent: InferenceInput, start: int, values: Values) -> TensorAt:
    if sent.datatype not in DTYPES:
        raise InvalidTensor(
            f"{brief(sent.datatype)} is not offered; {suggest(sent.datatype, DTYPES)}", field="datatype"
        )
    values.check_shape(tuple(sent.shape))
    tensor, nbytes = TensorType(DTYPES[sent.datatype], tuple(sent.shape)), _offered(sent.parameters).binary_data_size
    if (nbytes is None) == (sent.data is None):
        raise InvalidTensor("an input needs either data or the parameter binary_data_size")
    if nbytes is None:
        literal = parse_literal(sent.data)
        if len(literal.values) != tensor.size:
            raise InvalidTensor(f"got {len(literal.values):,} values, but the shape {sent.shape} holds {tensor.size:,}")
        return TensorAt(tensor, *values.store_as(literal, tensor.dtype, None))
    if nbytes != tensor.nbytes:
        raise InvalidTensor(f"got {nbytes:,} bytes, but {sent.datatype} of shape {sent.shape} takes {tensor.nbytes:,}")
    return TensorAt(tensor, BODY, start)


def _offered(parameters: TensorParameters | None) -> TensorParameters:
    """Refuse unsupported parameters, since ignoring them would give the caller something that it did not ask for."""
    if parameters and parameters.shared_memory_region:
        raise Unsupported("shared memory is not offered; send the tensors in the body")
    if parameters and parameters.classification:
        raise Unsupported("classification is not offered; ask for the scores, or add a top_k step in POST /jobs")
    return parameters or _NONE
