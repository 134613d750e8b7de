"""A kernel's file with the headers that it includes, and what the compiler says of them."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from gpujobs import BuildFailed, Error, KernelNotFound
from gpujobs._client.sources import LANGUAGES
from gpujobs.cli.exits import Usage
from gpujobs.cli.files import exists, read_bytes
from gpujobs.core.programs import Language

_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)["<]([^">\n\0]+)[">]', re.MULTILINE)
_MAIN_FILES = ("kernel.cl", "kernel.cu")
_POCL = re.compile(r"^((?:fatal )?error|warning|note): (.+?:\d+:\d+):? ", re.MULTILINE)
_NVRTC = re.compile(
    r"^(?P<file>\S.*?)\((?P<line>\d+)\): (?:catastrophic )?(?P<message>.*)"
    r"(?=(?:\n.*\n  (?P<indent>[ \t]*)\^$)?)",
    re.MULTILINE,
)
_PTXAS = re.compile(r"^ptxas .*, line (\d+); (?:fatal|error) *:", re.MULTILINE)
_PLACE = re.compile(r"^(In file included from )?(\S[^:\n]*)(?=:\d+:)", re.MULTILINE)
# The service's reason for a failed build has the compiler's errors between these, of which the second is optional.
_FAILED, _ADVICE = "the source did not compile", ". The source has"


class Source:
    def __init__(self, path: Path, language: str | None, folders: Sequence[Path]) -> None:
        self.path = path
        if not (language := language or LANGUAGES.get(path.suffix.lower())):
            raise Usage(f"{path} does not end in {', '.join(LANGUAGES)}, so it needs --language")
        self.language = cast(Language, language)
        self.headers: dict[str, str] = {}
        self._folders = [path.parent, *folders]
        self._paths = dict.fromkeys(_MAIN_FILES, path)
        self.code = read_bytes(path) if self.language in ("ptx", "spirv") else self._read(path)

    def diagnostics(self, log: str) -> str:
        """Each compiler's own form, as `FILE:LINE:COLUMN: error: …` with the files' names here."""
        log = log.replace('compilation of "kernel.cu"', f'compilation of "{self.path}"')
        log = _POCL.sub(r"\2: \1: ", log)
        log = _PTXAS.sub(r"kernel.cu:\1:1: error:", log)
        log = _NVRTC.sub(lambda at: f"{at['file']}:{at['line']}:{len(at['indent'] or '') + 1}: {at['message']}", log)
        return _PLACE.sub(lambda at: f"{at[1] or ''}{self._paths.get(at[2], at[2])}", log)

    @contextlib.contextmanager
    def naming_files(self) -> Iterator[None]:
        """A failed build gets the files' names here, in its log and its reason."""
        try:
            yield
        except (BuildFailed, KernelNotFound) as error:
            error.log = error.log and self.diagnostics(error.log)
            errors = [line for line in (error.log or "").splitlines() if ": error" in line or ": fatal error" in line]
            if isinstance(error, BuildFailed) and errors:
                _, advice, rest = error.reason.partition(_ADVICE)
                error.reason = f"{_FAILED}: {errors[0]}{advice}{rest}"
            raise

    def _read(self, path: Path) -> str:
        """The service has one folder of headers, so each `#include` is rewritten to its file's name in that."""

        def include(found: re.Match[str]) -> str:
            places = [] if Path(found[2]).is_absolute() else [each / found[2] for each in (path.parent, *self._folders)]
            if not (header := next((each for each in places if exists(each) and each.is_file()), None)):
                return found[0]
            parts = Path(os.path.relpath(header.resolve(), self.path.parent.resolve())).parts
            name = "/".join("__" if part == ".." else part for part in parts)
            if name not in self.headers:
                self._paths[name], self.headers[name] = header, ""  # First, since headers can include each other.
                self.headers[name] = self._read(header)
            return f'{found[1]}"{name}"'

        return _INCLUDE.sub(include, read_bytes(path).decode("utf-8-sig", "replace"))


def beside_its_log(error: Error) -> str:
    """Its message less the compiler's errors, which would be there twice."""
    return re.sub(rf"({_FAILED}): .*?(?={re.escape(_ADVICE)}|$)", r"\1", str(error)) if error.log else str(error)
