"""Each of the three kinds of request body, reduced to one thing: a job's JSON and the files that came with it."""

import base64
import enum
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from gpujobs.core.errors import InvalidJob, MalformedRequest, UnsupportedMediaType, brief
from gpujobs.core.limits import Limits
from gpujobs.core.programs import SPIRV_MAGIC
from gpujobs.core.wire.multipart import split_form
from gpujobs.core.wire.npy import MAGIC, split_npy

_TEXT_FIELDS = frozenset(
    {
        "op",
        "device",
        "label",
        "dtype",
        "encoding",
        "language",
        "source",
        "name",
        "options",
        "subscripts",
        "program",
        "model",
        "base64",
    }
)
_TEXT_FILES = frozenset({"job", "op", "source", "args", "steps", "defines"})
_NAME_LISTS = frozenset({"inputs", "outputs", "index"})
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


class Format(enum.Enum):
    JSON = enum.auto()
    NPY = enum.auto()
    FORM = enum.auto()
    UNSTATED = enum.auto()
    """No type, or the one that `curl -d` sends whatever its data."""


class FilePart(NamedTuple):
    name: str
    start: int
    end: int
    is_named: bool = True
    """By the caller."""


class Submission(NamedTuple):
    job: dict[str, Any]
    files: list[FilePart]
    body: memoryview
    array_ids: frozenset[str]
    """Every id that might be a stored array's, so that their types can be looked up before the job is checked."""


_FORMATS = {
    "application/json": Format.JSON,
    "application/x-npy": Format.NPY,
    "application/octet-stream": Format.NPY,
    "multipart/form-data": Format.FORM,
    "application/x-www-form-urlencoded": Format.UNSTATED,
    "": Format.UNSTATED,
}


def body_format(content_type: str) -> Format:
    if found := _FORMATS.get(content_type.partition(";")[0].strip().lower()):
        return found
    raise UnsupportedMediaType(
        f"the Content-Type is {brief(content_type)}; send application/json, application/x-npy or multipart/form-data"
    )


def is_npy(stated: Format, body: memoryview) -> bool:
    return stated is Format.NPY or (stated is Format.UNSTATED and body[: len(MAGIC)] == MAGIC)


def read_submission(content_type: str, query: str, body: memoryview, limits: Limits) -> Submission:
    stated = body_format(content_type)
    fields = parse_qsl(query, keep_blank_values=True) if query else []
    job: dict[str, Any] = {}
    files: list[FilePart] = []
    if stated is Format.FORM:
        job = _read_form(content_type, body, limits, fields, files)
    elif is_npy(stated, body):
        extents = itertools.pairwise([0, *[file.end for file in split_npy(body, limits)]])
        files = [FilePart(f"in{index}", *extent, is_named=False) for index, extent in enumerate(extents)]
    elif body or not fields:
        job = _read_job(body, limits)

    for text in (text for name, text in fields if name == "job" and text):
        if job:
            raise InvalidJob("the request holds two jobs; send one", field="job")
        job = _read_job(memoryview(text.encode()), limits)
    fields = [field for field in fields if field[0] != "job"]
    for name, value in _read_fields(fields).items():
        if name in job:
            raise InvalidJob("given both in the JSON and beside it; keep one", field=name[:128])
        job[name] = value
    return Submission(job, files, body, frozenset(_array_ids(job)))


def _array_ids(job: dict[str, Any]) -> Iterator[str]:
    pending: list[Any] = [job]
    while pending:
        node = pending.pop()
        if isinstance(node.get("array"), str):
            yield node["array"]
        for key, value in node.items():
            if type(value) is dict:
                pending.append(value)
            elif key in ("steps", "inputs", "args") and type(value) is list:
                pending += [item for item in value if type(item) is dict]


def _read_form(
    content_type: str, body: memoryview, limits: Limits, fields: list[tuple[str, str]], files: list[FilePart]
) -> dict[str, Any]:
    """Add the form's plain fields and files to those lists, and return its `job`."""
    job: dict[str, Any] | None = None
    text_bytes = 0
    for count, part in enumerate(split_form(body, content_type), 1):
        limits.check("max_parts", count, "parts or more")
        content = body[part.start : part.end]
        # Some parts are text even when they come from a file, as with `curl -F source=@saxpy.cu`.
        if content[: len(MAGIC)] == MAGIC or (part.is_file and part.name not in _TEXT_FILES):
            files.append(FilePart(part.name, part.start, part.end))
            continue
        text_bytes += len(content)
        limits.check("max_json_bytes", text_bytes, "bytes of text in the form")
        if part.name == "source" and content[: len(SPIRV_MAGIC)] == SPIRV_MAGIC:
            fields.append(("base64", base64.b64encode(content).decode()))
        elif part.name != "job":
            fields.append((part.name, str(content, "utf-8-sig", "replace")))
        elif job is not None:
            raise InvalidJob("the form has two parts named job; send one")
        elif content:
            job = _read_job(content, limits)
    return job or {}


def _read_job(text: memoryview, limits: Limits) -> dict[str, Any]:
    if not text:
        raise MalformedRequest('the job is empty; send one such as {"op": "add", "inputs": [[1, 2], [3, 4]]}')
    if not isinstance(job := read_json(text, limits), dict):
        raise InvalidJob(f'got {brief(job)}, but need an object: a job is one with "op" or "steps"')
    return job


def read_json(text: memoryview, limits: Limits, *, advice: str = "send large tensors as .npy") -> Any:
    limits.check("max_json_bytes", len(text), "bytes of JSON", advice=advice)
    try:
        return json.loads(bytes(text))
    except RecursionError:
        raise MalformedRequest("the JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        nearby = error.doc[max(0, error.pos - 20) : error.pos + 20]
        raise MalformedRequest(f"the text is not JSON: {error}, near {nearby!r}") from None
    except ValueError as error:
        raise MalformedRequest(f"the text is not JSON in UTF-8: {error}") from None


def read_fields(query: str) -> dict[str, Any]:
    return _read_fields(parse_qsl(query, keep_blank_values=True))


def _read_fields(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Fields from a query or a form. A list is `[2, 3]`, `2,3` or the same field repeated."""
    texts: dict[str, list[str]] = {}
    for name, text in pairs:
        if text or name == "shape":  # A form sends the boxes that were left empty too.
            texts.setdefault(name, []).append(text)
    return {name: _read_field(name, each) for name, each in texts.items()}


def _read_field(name: str, texts: list[str]) -> Any:
    if (name == "options" and len(texts) > 1) or (name == "names" and not texts[0].startswith("[")):
        return texts
    if name in _TEXT_FIELDS:
        if len(texts) > 1:
            raise InvalidJob(f"given {len(texts)} times; keep one", field=name)
        return texts[0]
    if len(texts) > 1:
        return [_json_or_text(text) for text in texts]
    text = texts[0].strip()
    if text.startswith(("[", "{")):
        return _json_or_text(text)
    if name == "keep":
        return text
    items = [item.strip() for item in text.removeprefix("(").removesuffix(")").split(",") if item.strip()]
    values = items if name == "outputs" else [_json_or_text(item) for item in items]
    return values[0] if len(values) == 1 and "," not in text and name not in _NAME_LISTS else values


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _PYTHON_WORDS.get(text, text)
