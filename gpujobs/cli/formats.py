"""The file formats that a result can be written in. The file's suffix chooses one."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gpujobs._client.tensors import npy_file
from gpujobs.cli.exits import Usage
from gpujobs.cli.output import warn
from gpujobs.core.dtypes import Array
from gpujobs.core.literals import to_lists
from gpujobs.core.wire.answer import Chunk

SUFFIXES = (".npy", ".csv", ".tsv", ".json")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def check_suffix(path: Path) -> None:
    """Refuse a name that promises another format. A name without a suffix, such as a pipe's, gets .npy."""
    if str(path) == "-":
        raise Usage("-o takes a file's name; leave it out to print the result")
    if path.suffix and path.suffix.lower() not in SUFFIXES:
        raise Usage(f"cannot write {path}: the formats are {', '.join(SUFFIXES)}")


def check_fits(path: Path, array: Array) -> None:
    """Refuse an array that the file's format cannot hold."""
    if path.suffix.lower() in _SEPARATORS and array.ndim > 2:
        raise Usage(f"cannot write {path}: a table has two axes, but the shape is {array.shape}; use .npy or .json")


def encode(path: Path, array: Array) -> Iterable[Chunk]:
    """Return the content of a file that holds an array's exact values."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        return [json.dumps(to_lists(array)).encode(), b"\n"]
    if suffix in _SEPARATORS:
        return _table_lines(array, _SEPARATORS[suffix])
    if array.dtype.name == "bfloat16":
        warn(f"gpujobs: .npy lacks bfloat16, so {path} has the same values as float32")
        array = array.astype(np.float32)
    return npy_file(array)


def _table_lines(array: Array, separator: str) -> Iterator[bytes]:
    """Yield a line for each row, where a vector is one column. Python's numbers hold every dtype's values exactly."""
    if array.dtype == bool:
        array = array.astype(np.uint8)
    for row in array if array.ndim == 2 else array.reshape(-1, 1):
        cells = [repr(value).strip("()") for value in row.tolist()]  # A complex number has parentheses.
        yield f"{separator.join(cells)}\n".encode()
