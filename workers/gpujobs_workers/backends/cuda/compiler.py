"""Compiles a user's CUDA C++ program, and finds the signature of each of its kernels. This needs no GPU."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from gpujobs.core.errors import BuildFailed
from gpujobs.core.programs import Constant, Contents, KernelInfo, Program, kernel_not_found
from gpujobs_kernels.codegen import read_source
from gpujobs_workers.backends.cuda import declarations, headers
from gpujobs_workers.backends.cuda.declarations import SizedType
from gpujobs_workers.backends.cuda.nvrtc import Compiled, compile_source, include_folders
from gpujobs_workers.backends.cuda.ptx import read_ptx
from gpujobs_workers.runtime.programs import compiling, element_type, undefining, without_comments

_ERROR = re.compile(r"^(.*?)(?:\(\d+\))?: (?:catastrophic )?error.*", re.MULTILINE)
_IN_NAMES = "__nv_name_map"
_NOT_THE_USERS = re.compile(r"gpujobs::|cub::(\w+::)*EmptyKernel")
_FOR_NVCC = re.compile(r"-O[1-3]|-arch=native")  # NVRTC does these anyway, and refuses them as options.


def compile_program(program: Program, names: Sequence[str], architecture: str) -> tuple[Compiled, Contents]:
    """Compile a program.

    Each of `names` is a C++ expression for a kernel, which instantiates it if it is a template.
    """
    with compiling(program):
        return _Compilation(program, architecture).run(names)


class _Compilation:
    def __init__(self, program: Program, architecture: str) -> None:
        self._program = program
        self._architecture = architecture
        self._options = [option for option in program.options if not _FOR_NVCC.fullmatch(option)]
        self._options += [f"-I{folder}" for folder in (".", *include_folders())]
        self._headers = {name: text for name, text in headers.stand_ins().items() if name not in dict(program.headers)}
        self._preamble = ""
        self._text = without_comments("\n".join([program.source, *(text for _, text in program.headers)]))

    def run(self, names: Sequence[str]) -> tuple[Compiled, Contents]:
        try:
            # The user's names may be written with macros, which stay defined.
            compiled = self._compile([*names, *map(_describing_kernel, names)], _describing_kernel(""))
        except BuildFailed as error:
            if set(_ERROR.findall(error.log or "")) != {_IN_NAMES}:
                raise
            wrong = next((name for name in names if f"name {name}\n" in f"{error.log}\n"), names[0])
            raise kernel_not_found(wrong, self.run(())[1].kernels, error.log) from None
        contents = read_ptx(compiled.ptx, compiled.log)
        entries = {each.symbol: each for each in contents.kernels}
        symbols, descriptions = compiled.lowered[: len(names)], compiled.lowered[len(names) :]
        for name, symbol in zip(names, symbols, strict=True):
            if symbol not in entries:
                raise kernel_not_found(name, self.run(())[1].kernels)

        kernels = list(map(self._described, names, map(entries.__getitem__, symbols), descriptions))
        others = [each for each in contents.kernels if each.symbol not in symbols]
        others = [each for each in others if not _NOT_THE_USERS.match(declarations.split_function(each.symbol)[0])]
        unasked, constants = self._describe(others, contents.constants)
        return compiled, replace(contents, kernels=(*unasked, *kernels), constants=tuple(constants))

    def _describe(
        self, kernels: list[KernelInfo], constants: Sequence[Constant]
    ) -> tuple[list[KernelInfo], list[Constant]]:
        """A plain C++ kernel's symbol spells out its types. A second compilation asks about the rest, and about the
        sizes of structs."""
        named = {each.symbol: declarations.split_function(each.symbol) for each in kernels}
        asking = {
            symbol: _describing_kernel(name)
            for symbol, (name, types) in named.items()
            if types is None or "<" in name or any(map(declarations.points_to_struct, types))
        }
        asking |= {each.symbol: _describing_variable(declarations.demangle(each.symbol)) for each in constants}
        answers = self._ask(asking)

        def constant(each: Constant) -> Constant:
            types = declarations.described_types(answers.get(each.symbol, ""))
            dtype = element_type(re.sub(r"\[\d*\]", "", types[0].name))[0] if types else each.dtype
            return replace(each, name=declarations.demangle(each.symbol), dtype=dtype)

        described = [self._described(named[each.symbol][0], each, answers.get(each.symbol)) for each in kernels]
        return described, list(map(constant, constants))

    def _ask(self, questions: dict[str, str]) -> dict[str, str]:
        """Map symbols to their descriptions. One that cannot be named from outside its scope is left out."""
        while questions:
            try:
                expressions = list(questions.values())
                return dict(zip(questions, self._compile(expressions, " ".join(expressions)).lowered, strict=True))
            except BuildFailed as error:
                others = {symbol: each for symbol, each in questions.items() if each not in (error.log or "")}
                questions = others if len(others) < len(questions) else {}
        return {}

    def _described(self, name: str, entry: KernelInfo, description: str | None) -> KernelInfo:
        types: Sequence[SizedType]
        if description:
            types = declarations.described_types(description)
        elif (spelt := declarations.split_function(entry.symbol)[1]) and len(spelt) == len(entry.parameters):
            types = [SizedType(c_type, each.nbytes) for c_type, each in zip(spelt, entry.parameters, strict=True)]
        else:
            return replace(entry, name=name)
        names = declarations.parameter_names(self._text, name, len(types))
        parameters = [declarations.parameter(each, sized) for each, sized in zip(names, types, strict=True)]
        return replace(entry, name=name, parameters=tuple(parameters))

    def _compile(self, expressions: Sequence[str], literal: str) -> Compiled:
        """The words in `literal` are kept from being expanded as macros in the expressions."""
        program = self._program
        source = f"{read_source('signature.cu')}{self._preamble}{program.macros}#line 1\n{program.source}\n\n"
        source += undefining(program, literal)
        try:
            return compile_source(source, self._architecture, self._options, expressions, self._headers)
        except BuildFailed as error:
            # The basics are added only on demand, since a source that was written for NVRTC declares its own.
            if self._preamble or not headers.misses_basics(error.log or ""):
                raise
        self._preamble = f"#include <{headers.BASICS}>\n"
        return self._compile(expressions, literal)


def _describing_kernel(name: str) -> str:
    return f"gpujobs::signature<decltype(gpujobs::describe(&{name}))>"


def _describing_variable(name: str) -> str:
    return f"gpujobs::signature<gpujobs::variable<decltype({name})>>"
