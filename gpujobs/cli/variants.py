"""The variants of a kernel that a command line asks for, each with its own macros and launch sizes."""

import ast
import itertools
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpujobs.cli.command import Options
from gpujobs.cli.exits import Usage
from gpujobs.core.errors import suggest


def _divide_up(count: int, by: int) -> int:
    return -(-count // by)


_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide_up,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class Variant:
    label: str
    macros: Mapping[str, str]
    defines: Mapping[str, str]
    """The macros to define. Those that went into `name` are left out, since a template's parameter cannot be one."""
    name: str | None
    launch: Mapping[str, Any]


def read_variants(options: Options, *, is_cuda: bool) -> list[Variant]:
    fixed = dict(_macro(text, "1") for text in options.define)
    swept = {name: values.split(",") for name, values in (_macro(text, "") for text in options.sweep)}
    if len(swept) < len(options.sweep) or any("" in values for values in swept.values()):
        raise Usage("--sweep takes each macro once, with its values, as in TILE=8,16,32")
    variants = {}
    for *values, block in itertools.product(*swept.values(), options.block or [None]):
        chosen = dict(zip(swept, map(str, values), strict=True))
        macros = fixed | chosen
        label = [f"{name}={value}" for name, value in chosen.items()]
        sizes = None if block is None else evaluate(block, macros)
        label += [f"block={','.join(map(str, sizes))}"] if sizes else []
        name, defines = _instance(options.name, macros)
        title = " ".join(label)
        variants[title] = Variant(title, macros, defines, name, _launch(options, sizes, macros, is_cuda))
    return list(variants.values())


def evaluate(text: str, macros: Mapping[str, str]) -> list[int]:
    """Evaluate sizes with commas between them. Each is arithmetic on whole numbers and macros, where `/` rounds up."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return int(number)
            case ast.Name(id=name):
                if name not in macros:
                    raise Usage(
                        f"the size {text!r} needs the macro {name}, from -D or --sweep; {suggest(name, macros)}"
                    )
                return value(ast.parse(macros[name].strip(), mode="eval").body)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
        raise ValueError

    try:
        whole = ast.parse(text.strip(), mode="eval").body
        sizes = [value(node) for node in (whole.elts if isinstance(whole, ast.Tuple) else [whole])]
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        sizes = []
    if not sizes or not all(0 <= size < 2**63 for size in sizes):
        raise Usage(f"got {text!r}, but sizes are whole numbers and macros with + - * /, as in 256 or N/TILE,TILE")
    return sizes


def _macro(text: str, default: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.isidentifier() and name.isascii()):
        raise Usage(f"got {text!r}, but a macro is NAME=VALUE")
    return name, value if equals else default


def _instance(name: str | None, macros: Mapping[str, str]) -> tuple[str | None, dict[str, str]]:
    """Put macros into a template's arguments. Return the instance's name, and the macros that were not used."""
    template, bracket, arguments = (name or "").partition("<")
    words = re.split(r"(\w+)", arguments)
    instance = template + bracket + "".join(macros.get(word, word) for word in words)
    return instance or None, {macro: value for macro, value in macros.items() if macro not in words}


def _launch(options: Options, block: list[int] | None, macros: Mapping[str, str], is_cuda: bool) -> dict[str, Any]:
    """Return the fields of a kernel step that give its launch sizes."""
    launch: dict[str, Any] = {"block" if is_cuda else "local_size": block} if block else {}
    for field in ("grid", "global_size"):
        if (text := getattr(options, field)) is not None:
            launch[field] = evaluate(text, macros)
    if options.shared_bytes is not None:
        launch["shared_bytes"] = evaluate(options.shared_bytes, macros)[0]
    if options.size is None:
        return launch
    size = evaluate(options.size, macros)
    if block is None and not is_cuda:
        return launch | {"global_size": size}
    if block is None or len(block) > len(size) or 0 in block:
        raise Usage("--size needs a --block of sizes above 0, and no more of them than it has itself")
    block = block + [1] * (len(size) - len(block))
    grid = list(map(_divide_up, size, block))
    whole = list(map(operator.mul, grid, block))
    return launch | ({"grid": grid} if is_cuda else {"global_size": whole, "local_size": block})
