"""Reads a loaded model's inputs and outputs."""

import re
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import msgspec

from gpujobs.core.dtypes import KIND, NUMPY, STRING
from gpujobs.core.errors import BuildFailed, Unsupported, brief
from gpujobs.core.models import Interface, Labels

_TENSOR = re.compile(r"(optional\()?tensor\((\w+)\)\)?")
_DTYPES = {"float": "float32", "double": "float64", "string": STRING} | {
    name: name for name in NUMPY if KIND[name] != "c"
}


class Declared(NamedTuple):
    """What a model's files say of its inputs and outputs, and ONNX Runtime does not."""

    shaped: Set[str]
    """The names of those that declare a shape. ONNX Runtime reports an undeclared one as it does a scalar's."""
    labels: Mapping[str, Labels]


def read_interface(declared: Declared, runtime: Any) -> Interface:
    try:
        inputs = [_port(each, "input", declared) for each in runtime.get_inputs()]
        outputs = {each.name: _port(each, "output", declared) for each in runtime.get_outputs()}
        # Weights such as int4 cannot be given, and a vocabulary must not make the model one of strings.
        defaulted = [
            _port(each, "input", declared) | {"is_optional": True}
            for each in runtime.get_overridable_initializers()
            if _dtype(each) not in (None, STRING)
        ]
    except UnicodeDecodeError as error:
        raise BuildFailed(f"the model is damaged: the name {brief(error.object)} is not UTF-8", phase="build") from None
    if not outputs:
        raise Unsupported("the model has no outputs")
    try:
        return msgspec.convert({"inputs": inputs, "outputs": list(outputs.values()), "defaulted": defaulted}, Interface)
    except msgspec.ValidationError as error:
        raise Unsupported(f"the model's inputs or outputs are past a limit: {error}") from None


def _dtype(found: Any) -> str | None:
    kind = _TENSOR.fullmatch(found.type)
    return _DTYPES.get(kind[2]) if kind else None


def _port(found: Any, side: str, declared: Declared) -> dict[str, Any]:
    dtype, is_optional = _dtype(found), found.type.startswith("optional")
    if dtype is None or (is_optional and side == "output"):
        raise Unsupported(
            f"the model's {side} {brief(found.name)} is {found.type[:200]}, but only tensors of bool, of strings, of "
            "integers of 8 to 64 bits and of floats of 16 to 64 can go in and out"
        )
    sizes = [None if isinstance(size, int) and size < 0 else size for size in found.shape]
    return {
        "name": found.name,
        "dtype": dtype,
        "shape": sizes if sizes or found.name in declared.shaped else None,
        "is_optional": is_optional,
        "labels": declared.labels.get(found.name, ()),
    }
