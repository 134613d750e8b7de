"""Turns a stored model into what ONNX Runtime is given."""

from collections.abc import Mapping
from typing import NamedTuple

from google.protobuf.message import DecodeError
from onnx import ModelProto

from gpujobs.core.errors import BuildFailed, brief
from gpujobs.core.model_files import MODEL_FILE, is_archive, labels_file, list_files
from gpujobs.core.models import LARGEST_MODEL_BYTES, Labels, ModelPart
from gpujobs_workers.runtime.models.external_data import bind_external_data
from gpujobs_workers.runtime.models.interface import Declared
from gpujobs_workers.runtime.models.rewrites.scikit_learn import may_need_rewrites, remove_zipmaps, use_builtin_locale


class ModelSource(NamedTuple):
    proto: bytes
    """The encoded model."""
    archive: memoryview | None = None
    """The stored file, if the model's weights lie in that."""
    is_read_in_place: bool = False
    """Whether the weights have to be used where they lie, because ONNX Runtime copies none that is past 2 GiB."""


def check_source(stored: memoryview) -> tuple[ModelSource, Declared]:
    """Check that an uploaded model is whole, and return it with what it declares."""
    files = list_files(stored)
    model = _parse(_content(stored, files[MODEL_FILE]))
    has_huge_weight = bind_external_data(model, stored, files) > LARGEST_MODEL_BYTES
    use_builtin_locale(model)
    labels = remove_zipmaps(model.graph) | _read_labels(model, stored, files)
    ports = (*model.graph.input, *model.graph.output)
    declared = Declared({port.name for port in ports if port.type.tensor_type.HasField("shape")}, labels)
    archive = stored if is_archive(stored) else None
    return _unchanged(stored) or ModelSource(model.SerializeToString(), archive, has_huge_weight), declared


def read_source(stored: memoryview) -> ModelSource:
    """Return a model that has been checked before. Most need no change, and are not parsed here."""
    return _unchanged(stored) or check_source(stored)[0]


def _unchanged(stored: memoryview) -> ModelSource | None:
    if is_archive(stored):
        return None
    proto = bytes(stored)
    return None if may_need_rewrites(proto) else ModelSource(proto)


def _parse(file: memoryview) -> ModelProto:
    try:
        model: ModelProto = ModelProto.FromString(file)
    except DecodeError:
        model = ModelProto()
    if not model.HasField("graph"):
        raise BuildFailed(
            f"the model is not a whole .onnx file: it has {len(file):,} bytes, and starts with "
            f"{brief(bytes(file[:40]))} (with curl, use -T FILE, since -d drops bytes)",
            phase="build",
        )
    return model


def _read_labels(model: ModelProto, stored: memoryview, files: Mapping[str, ModelPart]) -> dict[str, Labels]:
    labels: dict[str, Labels] = {}
    for output in model.graph.output:
        if file := files.get(labels_file(output.name)):
            lines = bytes(_content(stored, file)).splitlines()
            try:
                labels[output.name] = tuple(line.decode("utf-8-sig") for line in lines)
            except UnicodeDecodeError:
                raise BuildFailed(f"{brief(file.name)} is not text in UTF-8", phase="build") from None
    return labels


def _content(stored: memoryview, file: ModelPart) -> memoryview:
    return stored[file.start : file.start + file.nbytes]
