"""A job's results, written to files or printed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs import Result
from gpujobs.cli.command import Options, Parser, report
from gpujobs.cli.exits import Usage
from gpujobs.cli.files import write_array
from gpujobs.cli.output import one_line, type_text
from gpujobs.core.dtypes import Array
from gpujobs.core.literals import to_lists
from gpujobs.core.records import JobRecord, Timings


def add_output_option(parser: Parser) -> None:
    text = "write the next result to this .npy file, in place of printing it"
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, action="append", default=[], help=text)


def deliver(options: Options, result: Result, paths: Sequence[Path]) -> None:
    names = [each["name"] for each in result.record["outputs"]]
    if len(paths) > len(names):
        raise Usage(f"-o is given {len(paths)} times, but the job's results are: {', '.join(names) or 'none'}")
    outputs, lines = place(options, dict(zip(names, result, strict=True)), dict(zip(names, paths, strict=False)))
    kept = [f"{one_line(each['name'])}: {type_text(each)} -> @{each['id']}" for each in result.record["kept"]]
    report(options, {**result.record, "outputs": outputs}, "\n".join([*remarks(result.record), *lines, *kept]))


def place(
    options: Options, arrays: Mapping[str, Array], paths: Mapping[str, Path]
) -> tuple[list[dict[str, Any]], list[str]]:
    """Write those that have a path. Returns what to say of them all, as JSON and as text."""
    records, lines = [], []
    for name, array in arrays.items():
        record: dict[str, Any] = {"name": name, "dtype": array.dtype.name, "shape": array.shape}
        heading = f"{one_line(name)}: {type_text(record)}"
        if path := paths.get(name):
            write_array(path, array)
            record["file"] = str(path)
            lines.append(f"{heading} -> {path}")
        elif options.json:
            record["data"] = to_lists(array)
        else:
            lines.append(f"{heading}\n{_values(array)}" if len(arrays) > 1 else _values(array))
        records.append(record)
    return records, lines


def remarks(record: JobRecord) -> list[str]:
    """What its kernels printed, and how long its benchmarks took."""
    lines = []
    for each in record["reports"]:
        if printed := each.get("stdout"):
            lines.append(printed.removesuffix("\n"))
        if timings := each.get("benchmark"):
            lines.append(f"step {each['step']}: {timings_text(timings)}")
    return lines


def timings_text(timings: Timings) -> str:
    spread = f"{timings['min_ms']:.4f} to {timings['max_ms']:.4f} in {timings['count']} runs"
    return f"median {timings['median_ms']:.4f} ms ({spread}{'' if timings['alone'] else ', beside other work'})"


def _values(array: Array) -> str:
    """NumPy leaves out the middle of a large one."""
    shown = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    return np.array2string(shown, separator=", ", max_line_width=120, floatmode="unique")
