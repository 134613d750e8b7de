"""A job with arrays in it as the quickest request that can carry it, and its answer as arrays."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote_plus

import numpy as np

from gpujobs._client.session import Answer, ApiCall
from gpujobs._client.tensors import as_array, as_file, dtype_name, is_raw
from gpujobs.core.dtypes import Array
from gpujobs.core.ops import OPS
from gpujobs.core.ops.table import OLDER_NAMES
from gpujobs.core.records import JobRecord
from gpujobs.core.wire.answer import Chunk, Media, output_types

Fields = Mapping[str, Any]

_LONGEST_QUERY = 4000  # Proxies commonly allow 8 KiB.
_HOLDS_TENSORS = ("inputs", "tensors", "constants")
_IS_TENSOR = {"in", "inout", *OLDER_NAMES, *[name for op in OPS.values() for name in op.nameable]}
_PART_HEAD = re.compile(rb"(?:\r\n)?--.+?\r\nContent-Length: (\d+)\r\n.*?\r\n\r\n", re.DOTALL)


@dataclass(frozen=True)
class Result:
    """A job that has succeeded. It unpacks as its outputs do, and is indexed by their names or positions."""

    record: JobRecord
    outputs: tuple[Array, ...]

    def __iter__(self) -> Iterator[Array]:
        return iter(self.outputs)

    def __len__(self) -> int:
        return len(self.outputs)

    def __getitem__(self, key: str | int) -> Array:
        positions = {each["name"]: position for position, each in enumerate(self.record["outputs"])}
        return self.outputs[positions[key] if isinstance(key, str) else key]


def map_tensors(fields: Any, change: Callable[[Any], Any]) -> Any:
    """A job, a step or an argument, with everything that stands where a tensor does changed."""
    if not isinstance(fields, Mapping):
        return fields
    changed = dict(fields)
    for name, value in fields.items():
        if name in _IS_TENSOR:
            changed[name] = change(value)
        elif name in _HOLDS_TENSORS and isinstance(value, Mapping):
            changed[name] = {key: change(each) for key, each in value.items()}
        elif name in _HOLDS_TENSORS and isinstance(value, list | tuple):
            changed[name] = list(map(change, value))
        elif name in ("steps", "args") and isinstance(value, list | tuple):
            changed[name] = [map_tensors(each, change) for each in value]
    return changed


def tensors_in(job: Fields) -> list[Any]:
    found: list[Any] = []
    map_tensors(job, found.append)
    return found


def job_call(job: Fields, headers: Mapping[str, str]) -> ApiCall:
    arrays: dict[int, tuple[str, Array, object]] = {}

    def refer(tensor: object) -> object:
        if not (hasattr(tensor, "__array__") or isinstance(tensor, complex)):
            return tensor
        if id(tensor) not in arrays:
            arrays[id(tensor)] = f"in{len(arrays)}", as_array(tensor), tensor
        name, array, _ = arrays[id(tensor)]
        return {"part": name} | ({"dtype": "bfloat16", "shape": array.shape} if is_raw(array) else {})

    text = to_json(map_tensors(job, refer))
    files = {name: as_file(array) for name, array, _ in arrays.values()}
    query: dict[str, str] = {}
    body: list[Chunk]
    if not files:
        content_type, body = str(Media.JSON), [text.encode()]
    elif len(quote_plus(text)) <= _LONGEST_QUERY and not any(is_raw(array) for _, array, _ in arrays.values()):
        content_type, body, query = Media.NPY, [chunk for file in files.values() for chunk in file], {"job": text}
    else:
        content_type, body = _form(text, files)
    return ApiCall("POST", "/jobs", query, {"Content-Type": content_type, "Accept": Media.MULTIPART, **headers}, body)


def json_call(method: str, path: str, document: object) -> ApiCall:
    return ApiCall(method, path, {}, {"Content-Type": Media.JSON}, [to_json(document).encode()])


def read_result(answer: Answer) -> Result:
    """The arrays are views of the answer."""
    starts, end = [], 0
    while head := _PART_HEAD.match(answer.body, end):
        starts.append(slice(head.end(), end := head.end() + int(head[1])))
    if not starts:
        raise answer.unexpected()
    record = json.loads(bytes(answer.body[starts[0]]))
    pairs = zip(output_types(record["outputs"]), starts[1:], strict=True)
    return Result(record, tuple(tensor.array_at(answer.body[part], 0) for tensor, part in pairs))


def to_json(fields: object) -> str:
    return json.dumps(fields, default=_plain, separators=(",", ":"))


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, np.dtype | type):
        return dtype_name(value)
    if isinstance(value, complex):
        return value.real, value.imag
    raise TypeError(f"a {type(value).__name__} cannot stand there in a job")


def _form(job: str, files: Mapping[str, list[Any]]) -> tuple[str, list[Chunk]]:
    boundary = secrets.token_hex(16)
    head = f'--{boundary}\r\nContent-Disposition: form-data; name="{{0}}"; filename="{{0}}"\r\n\r\n'
    body: list[Chunk] = []
    for name, chunks in {"job": [job.encode()], **files}.items():
        body += head.format(name).encode(), *chunks, b"\r\n"
    return f"multipart/form-data; boundary={boundary}", [*body, f"--{boundary}--\r\n".encode()]
