"""Checks that an uploaded model's file is complete, and reads its inputs and outputs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto

from gpujobs.core.dtypes import KIND, NUMPY
from gpujobs.core.errors import BuildFailed, Unsupported, brief
from gpujobs.core.models import Interface

M = TypeVar("M", bound=Message)

_TENSOR = re.compile(r"(optional\()?tensor\((\w+)\)\)?")
_DTYPES = {"float": "float32", "double": "float64"} | {name: name for name in NUMPY if KIND[name] != "c"}


def check_file(file: memoryview) -> dict[str, bool]:
    """Check the file, and return whether each input and output declares a shape.

    ONNX Runtime reports an undeclared shape in the same way as a scalar's.
    """
    try:
        model = ModelProto.FromString(file)
    except DecodeError:
        model = ModelProto()
    if not model.HasField("graph"):
        raise BuildFailed(
            f"the body is not a whole .onnx file: it has {len(file):,} bytes, and starts with {brief(bytes(file[:40]))}"
            " (with curl, use -T FILE, since -d drops bytes)",
            phase="build",
        )
    for tensor in find_all(model, TensorProto):
        # ONNX Runtime would look for it among the server's files, or even at an address in memory.
        if tensor.data_location == TensorProto.EXTERNAL or tensor.external_data:
            raise Unsupported(
                f"the model keeps {brief(tensor.name)} in another file; "
                "put it all in one with onnx.save(onnx.load(PATH), NEW_PATH)"
            )
    return {each.name: each.type.tensor_type.HasField("shape") for each in (*model.graph.input, *model.graph.output)}


def read_interface(has_shape: Mapping[str, bool], runtime: Any) -> Interface:
    try:
        inputs = [_port(each, "input", has_shape) for each in runtime.get_inputs()]
        outputs = {each.name: _port(each, "output", has_shape) for each in runtime.get_outputs()}
    except UnicodeDecodeError as error:
        raise BuildFailed(f"the model is damaged: the name {brief(error.object)} is not UTF-8", phase="build") from None
    if not outputs:
        raise Unsupported("the model has no outputs")
    try:
        return msgspec.convert({"inputs": inputs, "outputs": list(outputs.values())}, Interface)
    except msgspec.ValidationError as error:
        raise Unsupported(f"the model's inputs or outputs are past a limit: {error}") from None


def _port(found: Any, side: str, has_shape: Mapping[str, bool]) -> dict[str, Any]:
    kind = _TENSOR.fullmatch(found.type)
    if not kind or kind[2] not in _DTYPES or (kind[1] and side == "output"):
        advice = "; from scikit-learn, convert it with zipmap=False" if "map(" in found.type else ""
        raise Unsupported(
            f"the model's {side} {brief(found.name)} is {found.type[:200]}, but only tensors of bool, of integers of 8 "
            f"to 64 bits and of floats of 16 to 64 can go in and out{advice}"
        )
    sizes = [None if isinstance(size, int) and size < 0 else size for size in found.shape]
    shape = sizes if sizes or has_shape.get(found.name) else None
    return {"name": found.name, "dtype": _DTYPES[kind[2]], "shape": shape, "is_optional": bool(kind[1])}


def find_all(message: Message, kind: type[M]) -> Iterator[M]:
    """Yield the messages of one kind wherever they are: in initializers, attributes, branches or functions."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, TensorProto):  # Listing its fields would copy its data.
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                yield from find_all(each, kind)
