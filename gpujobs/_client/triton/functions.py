"""Writes a jitted function as Python files, with the present values of what it refers to.

Its own file would not do: that may be a script or a notebook, and its names may have got their values in any way.
Each function becomes a module in which it keeps its line numbers. The first line gives it the names that it uses.
"""

import ast
import builtins
import dis
import functools
import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from gpujobs.core.errors import InvalidJob, brief
from gpujobs.core.python_names import used_names

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "triton"}
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook")


def is_jitted(value: object) -> bool:
    return "triton" in sys.modules and isinstance(value, sys.modules["triton"].runtime.KernelInterface)


class FunctionWriter:
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        """Two writers whose modules go into one program need different prefixes."""
        self.modules: dict[str, str] = {}
        """The text of each module that has been written, by its file's name."""
        self._written: dict[int, str] = {}

    def module(self, value: Any) -> str:
        """Return the text of a module that has this function, with its decorators, under its own name."""
        *decorators, function = _layers(value)
        name, lines = _name_of(function), [self._definition(function, is_jitted=bool(decorators))]
        if parameters := decorators and getattr(decorators[-1], "params", None):  # These are as Triton has read them.
            annotations = {parameter.name: parameter.annotation for parameter in parameters}
            lines.append(f"{name}.__annotations__ = {annotations!r}")
        return "\n".join([*lines, f"{name} = {self._decorated(value, name)}", ""])

    def expression(self, value: Any) -> str:
        """Return Python that gives this value on the service, which has `modules`."""
        if isinstance(value, np.generic):
            value = value.item()
        match value:
            case None | bool() | int() | str() | bytes() if type(value).__module__ == "builtins":
                return repr(value)
            case float():
                return f"float('{value}')"
            case list() | tuple() | set() | frozenset() if type(value).__module__ == "builtins":
                return f"{type(value).__name__}([{', '.join(map(self.expression, value))}])"
            case dict():
                items = (f"{self.expression(key)}: {self.expression(item)}" for key, item in value.items())
                return f"{{{', '.join(items)}}}"
            case functools.partial():
                return self._call(functools.partial, value.func, *value.args, **value.keywords)
            case ModuleType() if _is_library(value.__name__):
                return _imported(value.__name__)
        if _is_library(getattr(value, "__module__", None)) and hasattr(value, "__qualname__"):
            return f"{_imported(value.__module__)}.{value.__qualname__}"
        if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
            return f"{_imported('torch')}.{str(value).removeprefix('torch.')}"
        return self._triton_value(value) or self._function(value)

    def _triton_value(self, value: Any) -> str | None:
        if (triton := sys.modules.get("triton")) is None:
            return None
        if isinstance(value, triton.language.constexpr):
            return self._call(type(value), value.value)
        if isinstance(value, triton.language.dtype) and value.is_dtype(value.name):
            return f"{_imported('triton.language')}.{value.codegen_name()}"
        if isinstance(value, triton.Config):
            return self._call(triton.Config, value.kwargs, **{name: getattr(value, name) for name in _CONFIG_OPTIONS})
        return None

    def _function(self, value: Any) -> str:
        if id(value) not in self._written:
            name = _name_of(_layers(value)[-1])
            module = f"{self._prefix}{name}_{len(self._written)}"
            self._written[id(value)] = f"{_imported(module)}.{name}"
            self.modules[f"{module}.py"] = self.module(value)
        return self._written[id(value)]

    def _decorated(self, value: Any, name: str) -> str:
        """Return Python that puts a function's decorators on the function of this name."""
        if isinstance(value, FunctionType):
            return name
        triton, inner = sys.modules["triton"], self._decorated(value.fn, name)
        if isinstance(value, triton.runtime.Autotuner):
            pruning = {"early_config_prune": value.early_config_prune, "perf_model": value.perf_model}
            tuner = self._call(triton.autotune, value.configs, value.keys, pruning | {"top_k": value.configs_top_k})
            return f"{tuner}({inner})"
        if isinstance(value, triton.runtime.Heuristics):
            return f"{self._call(triton.heuristics, value.values)}({inner})"
        if isinstance(value, triton.runtime.JITFunction):
            options = {option: getattr(value, option) for option in _JIT_OPTIONS}
            return f"{self.expression(type(value))}({inner}, **{self.expression(options)})"
        return inner if is_jitted(value) else f"{self.expression(type(value))}({inner})"

    def _definition(self, function: FunctionType, *, is_jitted: bool) -> str:
        node, text = _source_of(function)
        name, code = _name_of(function), function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells.items()}
        annotations = [getattr(inner, "annotation", None) for inner in ast.walk(node)] if is_jitted else []
        defaults = set[str]().union(*map(used_names, filter(None, [*node.args.defaults, *node.args.kw_defaults])))
        names = {*_global_names(code), *cells, *defaults}.union(*map(used_names, filter(None, annotations)))

        preamble = ["from __future__ import annotations"]
        attributes = sorted({inner.attr for inner in ast.walk(node) if isinstance(inner, ast.Attribute)})
        for used in sorted(names & scope.keys() - {name}):
            preamble.append(f"{used} = {self._referred(scope[used], attributes)}")
        # A default may have come from a variable that is gone, or has changed since.
        preamble += [f"{gone} = None" for gone in sorted(defaults - scope.keys() - vars(builtins).keys())]
        settings = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        ending = [f"{name}.{setting} = {self.expression(value)}" for setting, value in settings.items() if value]
        return "\n".join(["; ".join(preamble) + "\n" * (node.lineno - 2), text, *ending])

    def _referred(self, value: Any, attributes: list[str]) -> str:
        """Of a user's own module, only the members with these names are sent."""
        if not isinstance(value, ModuleType) or _is_library(value.__name__):
            return self.expression(value)
        members = [
            f"{name} = {self._referred(vars(value)[name], [other for other in attributes if other != name])}"
            for name in attributes
            if name in vars(value)
        ]
        module = f"{self._prefix}{value.__name__.replace('.', '_')}_module_{len(self.modules)}"
        self.modules[f"{module}.py"] = "\n".join(members)
        return _imported(module)

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> str:
        keywords = [f"{name}={self.expression(value)}" for name, value in kwargs.items()]
        return f"{self.expression(function)}({', '.join([*map(self.expression, args), *keywords])})"


def _layers(value: Any) -> list[Any]:
    """List Triton's decorators on a function from the outside in, and last the function itself."""
    triton, layers = sys.modules.get("triton"), [value]
    while triton and isinstance(layers[-1], triton.runtime.KernelInterface | triton.runtime.jit.JITCallable):
        layers.append(layers[-1].fn)
    if not isinstance(layers[-1], FunctionType):
        sendable = "numbers, text, collections of those, dtypes, functions and modules"
        raise InvalidJob(f"{brief(value)} cannot be sent as a constant, or with a jitted function; only {sendable} can")
    return layers


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _imported(module: str) -> str:
    return f"__import__({module!r}, fromlist='_')"


def _name_of(function: FunctionType) -> str:
    return function.__code__.co_name.replace("<lambda>", "anonymous")


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _source_of(function: FunctionType) -> tuple[ast.FunctionDef | ast.Lambda, str]:
    """Return a function's syntax, and text that defines it without its decorators."""
    code = function.__code__
    try:
        lines, _ = inspect.findsource(function)
    except OSError:
        lines = []
    spans = [span for span in code.co_positions() if span[3]]
    lambdas = []
    for node in ast.walk(_parse("".join(lines))):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if code.co_firstlineno == min([node.lineno, *(each.lineno for each in node.decorator_list)]):
                return node, textwrap.dedent("".join(lines[node.lineno - 1 : node.end_lineno]))
        elif isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno and code.co_name == "<lambda>":
            start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
            if any(start <= (line, column) and (last, after) <= end for line, last, column, after in spans):
                lambdas.append(node)
            elif not spans and _constants(node) == code.co_consts:
                lambdas.append(node)  # Early releases of Python 3.12 give no position to a constant that is returned.
    # A line may have several lambdas. Of those around the code, a nested one has other parameters.
    parameters = list(code.co_varnames[: code.co_argcount])
    for node in lambdas:
        if [argument.arg for argument in node.args.args] == parameters:
            return node, f"{_name_of(function)} = {ast.unparse(node)}"
    raise InvalidJob(f"the source of {function.__qualname__} cannot be found; define it in a file")


def _constants(node: ast.Lambda) -> tuple[object, ...]:
    *_, code = (each for each in compile(ast.Expression(node), "", "eval").co_consts if isinstance(each, CodeType))
    return code.co_consts


_parse = functools.lru_cache(8)(ast.parse)
