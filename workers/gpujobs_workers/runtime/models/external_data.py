"""Gives a model the tensors that it keeps in other files, out of the files that were uploaded with it.

ONNX Runtime would look for them among the server's files, or even at an address in memory. So it never sees a
location that the model's author wrote.
"""

import math
import re
from collections.abc import Mapping

from onnx import ModelProto, TensorProto

from gpujobs.core.errors import BuildFailed, Unsupported, brief
from gpujobs.core.model_files import FORM_EXAMPLE, MODEL_FILE, file_name
from gpujobs.core.models import LARGEST_MODEL_BYTES, ModelPart
from gpujobs_workers.runtime.models.graphs import find_all

ARCHIVE = "archive"
"""The one location that is left in a model. It stands for the stored file, which ONNX Runtime is given in memory."""

_LARGEST_SHAPE_BYTES = 1024
"""Shape inference reads small tensors, and only finds those that are in the model itself."""
_BITS = {"BOOL": 8, "FLOAT": 32, "DOUBLE": 64}
"""The other numeric types have their width in their names."""


def bind_external_data(model: ModelProto, stored: memoryview, files: Mapping[str, ModelPart]) -> int:
    """Change the model in place. The main graph's weights stay in `stored`, and other tensors are copied in.

    Returns the size of the largest that stays.
    """
    weights = list(model.graph.initializer)  # Holding these keeps their identities.
    identities = set(map(id, weights))
    copies, largest = [], 0
    for tensor in find_all(model, TensorProto):
        if tensor.data_location != TensorProto.EXTERNAL:
            tensor.ClearField("external_data")
            continue
        start, nbytes = _locate(tensor, files)
        tensor.ClearField("external_data")
        if id(tensor) in identities and nbytes > _LARGEST_SHAPE_BYTES:
            largest = max(largest, nbytes)
            for key, value in {"location": ARCHIVE, "offset": start, "length": nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
        else:
            copies.append((tensor, stored[start : start + nbytes]))
    if files[MODEL_FILE].nbytes + sum(len(data) for _, data in copies) > LARGEST_MODEL_BYTES:
        raise Unsupported("past 2 GiB, a model's weights have to be initializers of its main graph")
    for tensor, data in copies:
        tensor.ClearField("data_location")
        tensor.raw_data = bytes(data)
    return largest


def _locate(tensor: TensorProto, files: Mapping[str, ModelPart]) -> tuple[int, int]:
    """Return where a tensor's bytes start in the stored file, and how many there are."""
    entries = {entry.key: str(entry.value) for entry in tensor.external_data}
    name, what = file_name(entries.get("location", "")), brief(tensor.name)
    if name == MODEL_FILE or name not in files:
        others = [other for other in files if other != MODEL_FILE]
        advice = f"the files beside it are {brief(others)}" if others else f"send both, as in {FORM_EXAMPLE}"
        raise _refusal(f"the model keeps {what} in the file {brief(name)}, which did not come with it; {advice}")
    offset, length = entries.get("offset") or "0", entries.get("length") or "0"
    nbytes = _size(tensor)
    if nbytes is None or not re.fullmatch(r"[0-9]{1,19}", offset) or length not in ("0", str(nbytes)):
        raise _refusal(f"the model is damaged: the type, offset and length of {what} in {brief(name)} do not agree")
    if (end := int(offset) + nbytes) > files[name].nbytes:
        sizes = f"it has {files[name].nbytes:,} bytes, but {what} ends at byte {end:,}"
        raise _refusal(f"{brief(name)} is cut short, or is another model's: {sizes}")
    return files[name].start + int(offset), nbytes


def _size(tensor: TensorProto) -> int | None:
    """Return how many bytes a tensor takes, or None if its type or its shape could not be stored as bytes."""
    kind = TensorProto.DataType.Name(tensor.data_type) if tensor.data_type in TensorProto.DataType.values() else ""
    bits = int(width[0]) if (width := re.search(r"\d+", kind)) else _BITS.get(kind)
    return None if bits is None or min(tensor.dims, default=0) < 0 else (math.prod(tensor.dims) * bits + 7) // 8


def _refusal(reason: str) -> BuildFailed:
    return BuildFailed(reason, phase="build")
