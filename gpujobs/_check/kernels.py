"""A `kernel` step, checked against the signature that the compiler found."""

import re
import shlex
from typing import Any

from gpujobs import _schema as schema
from gpujobs._check.tensors import Scope, decode_base64
from gpujobs._check.values import Value
from gpujobs._dtypes import ITEMSIZE, KIND
from gpujobs._errors import Error, InvalidJob, InvalidLaunch, InvalidTensor, brief, suggest
from gpujobs._graph import Argument, Geometry, KernelStep, Parameter, Program, Signature, Type
from gpujobs._limits import Limits
from gpujobs._literals import NON_FINITE, parse_literal

_FORMS: dict[str, type[schema.Model]] = {
    "in": schema.In,
    "inout": schema.InOut,
    "out": schema.Out,
    "scalar": schema.Scalar,
    "bytes": schema.Bytes,
    "local": schema.Local,
}
_LAUNCH_FIELDS = {"cuda": ("grid", "block", "shared_bytes"), "opencl": ("global_size", "local_size", "global_offset")}
_WANTED = {
    "pointer": 'a buffer: {"in": …}, {"inout": …}, {"out": …} or null',
    "local": 'local memory: {"local": NBYTES}',
    "value": 'a value: a number, {"scalar": …} or {"bytes": …}',
}


def read_program(step: schema.Kernel, limits: Limits) -> Program:
    limits.check("max_source_bytes", len(step.source.encode()), "bytes of source", field="source")
    try:
        options = shlex.split(step.options) if isinstance(step.options, str) else step.options
    except ValueError as error:
        raise InvalidJob(f"cannot split {brief(step.options)} into words: {error}", field="options") from None
    options, macros = _take_macros(options)
    defines = tuple((name, _macro_value(value)) for name, value in (macros | step.defines).items())
    texts = {"source": step.source, "options": "".join(options), "name": step.name or ""}
    for field, text in (*texts.items(), *(("defines", value) for _, value in defines)):
        if "\0" in text:
            raise InvalidJob("the text holds a NUL character; if it was saved as UTF-16, use UTF-8", field=field)
    return Program(step.language, step.source.removeprefix("\ufeff"), tuple(options), step.name, defines)


def _take_macros(options: list[str]) -> tuple[list[str], dict[str, str | float | None]]:
    """The options other than `-DNAME=VALUE`, and those."""
    rest: list[str] = []
    macros: dict[str, str | float | None] = {}
    for option in options:
        if rest[-1:] == ["-D"]:
            option = rest.pop() + option
        if found := re.fullmatch(r"-D\s*(\w+)=(.*)", option):
            macros[found[1]] = found[2]
        else:
            rest.append(re.sub(r"^-D\s+", "-D", option))
    return rest, macros


def _macro_value(value: str | float | None) -> str:
    return "" if value is None else " ".join(str(int(value) if isinstance(value, bool) else value).splitlines())


def read_geometry(step: schema.Kernel) -> Geometry:
    ours = _LAUNCH_FIELDS[step.language]
    for fields in _LAUNCH_FIELDS.values():
        for field in fields:
            if field not in ours and getattr(step, field) is not None:
                raise InvalidLaunch(f"a launch in {step.language} takes {', '.join(ours)} instead", field=field)
    if step.language == "cuda":
        if step.grid is None or step.block is None:
            raise InvalidLaunch("a CUDA launch needs grid and block", field="block" if step.grid else "grid")
        return Geometry(step.grid, step.block, shared_bytes=step.shared_bytes or 0)

    if step.global_size is None:
        raise InvalidLaunch("an OpenCL launch needs global_size", field="global_size")
    for field, sizes in {"local_size": step.local_size, "global_offset": step.global_offset}.items():
        if sizes is not None and len(sizes) != len(step.global_size):
            raise InvalidLaunch(f"got {len(sizes)} sizes, but global_size has {len(step.global_size)}", field=field)
    return Geometry(step.global_size, step.local_size, step.global_offset)


def check_kernel(
    step: schema.Kernel, index: int, program: Program, signature: Signature, scope: Scope
) -> tuple[KernelStep, list[Value]]:
    if len(step.args) != len(signature.parameters):
        declared = ", ".join(map(_declaration, signature.parameters))
        raise InvalidLaunch(
            f"got {len(step.args)}, but {signature.name}({declared}) takes {len(signature.parameters)}", field="args"
        )
    arguments = []
    for position, (raw, parameter) in enumerate(zip(step.args, signature.parameters, strict=True)):
        try:
            arguments.append(_argument(_parse_form(raw), parameter, scope, step.check_types))
        except Error as error:
            raise error.within(f"args[{position}]") from None
    checked = KernelStep(index, program, read_geometry(step), tuple(arguments))
    return checked, [scope.values.get(value) for value in checked.outputs]


def _parse_form(raw: Any) -> schema.Model | None:
    if raw is None:
        return None
    if isinstance(raw, int | float) or (isinstance(raw, str) and raw in NON_FINITE):
        return schema.Scalar(scalar=raw)
    if not isinstance(raw, dict) or not raw:
        raise InvalidJob(f'got {brief(raw)}, but an argument is a number, null or an object such as {{"in": TENSOR}}')
    for key, form in _FORMS.items():
        if key in raw:
            return schema.validate(form, raw, InvalidJob)
    key = next(iter(raw))
    raise InvalidJob(f"{brief(key)} is not a kind of argument; {suggest(key, _FORMS)}")


def _argument(form: schema.Model | None, parameter: Parameter, scope: Scope, check_types: bool) -> Argument:
    values = scope.values
    match parameter.kind, form:
        case "pointer", None:
            return Argument()
        case "pointer", schema.In(tensor=raw) | schema.InOut(tensor=raw):
            tensor = scope.read(raw)
            dtype = _buffer_dtype(None if tensor.weak else tensor.dtype, parameter, check_types)
            source = values.place(tensor, dtype)
            return Argument(source, values.new(values.types[source]).id if isinstance(form, schema.InOut) else None)
        case "pointer", schema.Out(out=out):
            return Argument(result=values.new(Type(_buffer_dtype(out.dtype, parameter, check_types), out.shape)).id)
        case "local", schema.Local(local=nbytes):
            return Argument(local_bytes=nbytes)
        case "value", schema.Scalar() as scalar:
            return _by_value(_scalar_bytes(scalar, parameter), parameter)
        case "value", schema.Bytes(bytes=text):
            return _by_value(decode_base64(text, InvalidJob), parameter)
    raise InvalidLaunch(f"the parameter {_declaration(parameter)} takes {_WANTED[parameter.kind]}")


def _buffer_dtype(stated: str | None, parameter: Parameter, check_types: bool) -> str:
    pointee = parameter.dtype
    if stated is None:
        if pointee is None:
            raise InvalidLaunch(f"state a dtype: none follows from the parameter {_declaration(parameter)}")
        return pointee
    if check_types and pointee is not None and not _can_point_to(pointee, stated):
        raise InvalidLaunch(
            f"got {stated}, but the parameter {_declaration(parameter)} points to {pointee}; "
            'convert the tensor, or set "check_types": false'
        )
    return stated


def _can_point_to(pointee: str, dtype: str) -> bool:
    if pointee in ("int8", "uint8"):  # Whether `char` has a sign is the platform's choice, and OpenCL has no `bool*`.
        return ITEMSIZE[dtype] == 1
    if KIND[dtype] == "c" and KIND[pointee] == "f":
        return ITEMSIZE[dtype] == 2 * ITEMSIZE[pointee]
    return pointee == dtype


def _scalar_bytes(scalar: schema.Scalar, parameter: Parameter) -> bytes:
    dtype = parameter.dtype or scalar.dtype
    if dtype is None:
        raise InvalidLaunch(f'the parameter {_declaration(parameter)} has no known dtype; send {{"scalar", "dtype"}}')
    lanes = parameter.lanes
    if KIND[dtype] == "c":
        dtype, lanes = f"float{4 * ITEMSIZE[dtype]}", 2
    try:
        literal = parse_literal(scalar.scalar)
        if scalar.dtype is not None:
            literal.to_array(scalar.dtype)
        data = literal.to_array(dtype).tobytes()
    except InvalidTensor as error:
        raise InvalidLaunch(f"for the parameter {_declaration(parameter)}, {error}") from None
    if len(literal.values) != lanes:
        raise InvalidLaunch(f"got {len(literal.values)} values, but {_declaration(parameter)} takes {lanes}")
    # OpenCL's vectors of three are as large as those of four.
    return data.ljust(parameter.nbytes, b"\0") if lanes == 3 and parameter.nbytes else data


def _by_value(data: bytes, parameter: Parameter) -> Argument:
    if not data or parameter.nbytes not in (None, len(data)):
        size = parameter.nbytes or "at least 1"
        raise InvalidLaunch(f"got {len(data)} bytes, but the parameter {_declaration(parameter)} takes {size}")
    return Argument(by_value=data)


def _declaration(parameter: Parameter) -> str:
    return f"{parameter.type} {parameter.name}" if parameter.name else parameter.type
