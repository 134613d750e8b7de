"""The reading of tensors that the command line names, and the writing of results to files."""

import contextlib
import io
import json
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.cli.exits import BadFile, Usage
from gpujobs.cli.formats import check_suffix, encode
from gpujobs.core.dtypes import NUMPY, Array
from gpujobs.core.wire.npy import MAGIC


def read_bytes(path: Path) -> bytes:
    with explain_failure("read", path):
        return path.read_bytes()


def read_array(path: Path) -> Array:
    with explain_failure("read", path), path.open("rb") as file:
        if not file.peek().startswith(MAGIC):
            raise BadFile(f"cannot read {path}: it is not a .npy file, such as numpy.save writes")
        source = file if file.seekable() else io.BytesIO(file.read())
        try:
            with warnings.catch_warnings(action="ignore"):
                array: Array = np.lib.format.read_array(source, allow_pickle=False)
        except Exception as error:  # NumPy evaluates the header as a Python literal, which can fail in many ways.
            raise BadFile(f"cannot read {path}: {error}") from None
    if array.dtype.name not in NUMPY and not array.dtype.names:
        raise BadFile(f"cannot read {path}: it holds {array.dtype}, but the dtypes are {', '.join(NUMPY)}")
    return array


def read_tensor(word: str) -> Any:
    """Read a word as `@ID` of a stored array, as JSON, or else as the name of a .npy file."""
    if word.startswith("@"):
        return {"array": word[1:]}
    try:
        return json.loads(word)
    except (ValueError, RecursionError) as error:
        if word.startswith(("[", "{")) and not exists(word):
            raise Usage(f"{word[:100]} is not JSON: {error}") from None
    return read_array(Path(word))


def exists(path: str | Path) -> bool:
    try:
        return Path(path).exists()
    except OSError:
        return False


def check_writable(paths: Sequence[Path]) -> None:
    """Refuse, before any job is sent, paths that results could not be written to."""
    targets: list[Path] = []
    for path in paths:
        with explain_failure("write", path):
            if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
                raise BadFile(f"cannot write {path}: it is {'a directory' if path.is_dir() else 'read-only'}")
            check_suffix(path)
            if _is_stream(path):
                continue
            target = path.resolve()
            if target in targets:
                raise Usage(f"-o {path} is given twice")
            targets.append(target)
            draft = _draft_of(target)
            draft.touch(exist_ok=False)
            draft.unlink()


def write_array(path: Path, array: Array) -> None:
    """Write an array in the format that the path's suffix names. If that fails, the file stays as it was."""
    content = encode(path, array)
    with explain_failure("write", path):
        if _is_stream(path):
            with path.open("wb") as stream:
                stream.writelines(content)
            return
        target = path.resolve()
        draft = _draft_of(target)
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.writelines(content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """Whether a path is something like /dev/null or a pipe, which must be written to and not replaced."""
    return path.exists() and not path.is_file()


def _draft_of(target: Path) -> Path:
    return target.with_name(f".gpujobs-{secrets.token_hex(8)}")


@contextlib.contextmanager
def explain_failure(verb: str, path: Path) -> Iterator[None]:
    """Turn the system's error about a file into a `BadFile`."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # pathlib raises RuntimeError for a loop of links.
        raise BadFile(f"cannot {verb} {path}: {getattr(error, 'strerror', None) or error}") from None
