"""The printing of text and tables. What a user or a kernel wrote is never markup, and never controls the terminal."""

import json
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpujobs import Error
from gpujobs.core.records import problem

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_COLUMNS = 1 << 20
_NARROWEST_FOLD = 10


def say(text: str) -> None:
    print(_escaped(text), flush=True)


def warn(text: str) -> None:
    print(_escaped(text), file=sys.stderr, flush=True)


def say_json(document: object) -> None:
    print(json.dumps(document), flush=True)


def is_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def as_problem(error: Error) -> dict[str, Any]:
    """Return an error as a problem document, which has a `status` only if the service gave one."""
    return {key: value for key, value in problem(error, error.job).items() if value != 0 or key != "status"}


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out a table. On a terminal, the widest column is folded to fit. In a pipe, each row is one whole line."""
    cells = [[Text(one_line("-" if cell in (None, "") else str(cell))) for cell in row] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(headings, *cells, strict=True)]
    width = shutil.get_terminal_size().columns if is_terminal() else _PIPE_COLUMNS
    do_others_fit = sum(widths) - max(widths) + _NARROWEST_FOLD <= width
    laid_out = Table(box=None, pad_edge=False)
    for heading, needed in zip(headings, widths, strict=True):
        laid_out.add_column(heading.upper(), overflow="fold", no_wrap=do_others_fit and needed < max(widths))
    for row in cells:
        laid_out.add_row(*row)
    console = Console(width=width, height=1, color_system=None, force_terminal=False, force_jupyter=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in console.render_lines(laid_out, pad=False))


def one_line(text: str) -> str:
    return _escaped(text).replace("\n", r"\n").replace("\t", r"\t")


def size_text(nbytes: int | None) -> str | None:
    if nbytes is None:
        return None
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes} B"


def type_text(tensor: Mapping[str, Any]) -> str:
    sizes = ["..."] if tensor["shape"] is None else ["?" if size is None else str(size) for size in tensor["shape"]]
    return f"{tensor['dtype']}[{', '.join(sizes)}]"


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
