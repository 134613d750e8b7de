"""A kernel as a callable."""

import base64
import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from gpujobs._client.graph import LazyValue
from gpujobs._client.jobs import Fields, Result, json_call
from gpujobs._client.remote import RemoteArray, with_values
from gpujobs._client.runner import Runner
from gpujobs._client.tensors import as_array
from gpujobs.core.errors import InvalidJob, InvalidLaunch, KernelNotFound
from gpujobs.core.programs import RUNTIME, records_named
from gpujobs.core.records import KernelRecord, ProgramRecord

Source = str | bytes | os.PathLike[str]
Sizes = int | Sequence[int]

LANGUAGES = {".cu": "cuda", ".cuh": "cuda", ".ptx": "ptx", ".cl": "opencl", ".spv": "spirv"}
"""By a file's suffix."""

_JOB_FIELDS = {"device", "label", "timeout_s", "queue_timeout_s"}


def program_fields(source: Source, language: str | None, fields: Fields) -> dict[str, Any]:
    if isinstance(source, os.PathLike):
        language, source = language or LANGUAGES.get(Path(source).suffix.lower()), Path(source).read_bytes()
    if language is None:
        raise InvalidJob(f"give one, or the Path of a file that ends in {', '.join(LANGUAGES)}", field="language")
    code = {"source": source} if isinstance(source, str) else {"base64": base64.b64encode(source).decode()}
    return {"language": language, **code, **fields}


async def post_program(runner: Runner, fields: Fields) -> ProgramRecord:
    call = json_call("POST", "/programs", {"device": runner.device, **fields})
    return cast(ProgramRecord, await runner.session.json(call))


class Kernel:
    """Call it as in CuPy: `kernel(grid, block, (a, b, out, n))`, or for OpenCL with the global and the local size."""

    def __init__(self, runner: Runner, fields: Fields, record: KernelRecord, log: str) -> None:
        self.record = record
        """Its name, parameters and use of registers."""
        self.log = log
        """The compiler's warnings."""
        self._runner = runner
        self._fields = fields

    def __call__(self, grid: Sizes, block: Sizes | None, args: Sequence[Any], **fields: Any) -> Any:
        """The arrays that it may write, local or remote, are changed in place, unless it fails.

        An argument can also be in a job's own form, such as `{"local": 1024}`. Returns a `Result`, with the outputs of
        such arguments; an `AsyncClient`'s kernel has to be awaited.
        """
        is_cuda = RUNTIME[self._fields["language"]] == "cuda"
        sizes = {"grid": grid, "block": block} if is_cuda else {"global_size": grid, "local_size": block}
        return self._runner.session.deliver(self._launch({**self._fields, **sizes, **fields}, args))

    async def _launch(self, step: dict[str, Any], args: Sequence[Any]) -> Result:
        constant = {position for position, each in enumerate(self.record["params"]) if each.get("const")}
        forms = [_form(each, is_const=position in constant) for position, each in enumerate(args)]
        results = {f"args[{i}]": args[i] for i, form in enumerate(forms) if _is_result(form)}
        _check_targets([each for each in results.values() if not isinstance(each, Mapping)])
        remote = {name: self._runner.scratch.new() for name, each in results.items() if isinstance(each, RemoteArray)}
        job = {key: step.pop(key) for key in step.keys() & _JOB_FIELDS}
        job["steps"] = [step | {"args": forms, "outputs": [*results]}]
        job["keep"] = {name: stored.id for name, stored in remote.items()}
        result = await self._runner.run(with_values(self._runner, job))
        for name, target in results.items():
            if name in remote:
                target._become(LazyValue(target._value.type, remote[name]))
            elif not isinstance(target, Mapping):
                np.copyto(as_array(target), result[name])
        sys.stdout.write("".join(report.get("stdout", "") for report in result.record["reports"]))
        returned = [each for each in result.record["outputs"] if isinstance(results[each["name"]], Mapping)]
        return Result(result.record | {"outputs": returned}, tuple(result[each["name"]] for each in returned))

    def __repr__(self) -> str:
        params = [" ".join(filter(None, (each["type"], each["name"]))) for each in self.record["params"]]
        return f"<Kernel {self.record['name']}({', '.join(params)})>"


async def build_kernel(runner: Runner, name: str | None, device: str | None, program: Fields) -> Kernel:
    names = [name] if name and "<" in name else []
    built = await post_program(runner, {**program, "names": names, "device": device, "store": False})
    found = records_named(name, built["kernels"])
    if names and not found:  # The compiler may spell a template's arguments another way.
        found = built["kernels"]
    if len(found) != 1:
        overloads = [each.get("symbol", each["name"]) for each in found] if name else []
        listed = ", ".join(overloads or [each["name"] for each in built["kernels"]]) or "none"
        raise KernelNotFound(f"{len(found)} kernels answer to {name!r}; the source has {listed}", field="name")
    return Kernel(runner, {"op": "kernel", **program, "name": name, "device": device}, found[0], built["log"])


def _form(argument: Any, *, is_const: bool) -> Any:
    if isinstance(argument, bytes):
        return {"bytes": base64.b64encode(argument).decode()}
    if isinstance(argument, np.generic | complex):
        return {"scalar": argument, "dtype": np.asarray(argument).dtype.name}
    if isinstance(argument, list | tuple):
        return {"in": argument} if is_const else {"scalar": argument}
    if not hasattr(argument, "__array__"):
        return argument
    is_writable = isinstance(argument, RemoteArray) or as_array(argument).flags.writeable
    return {"inout" if is_writable and not is_const else "in": argument}


def _check_targets(targets: Sequence[Any]) -> None:
    """The kernel gets a copy of each, so of two that share memory, one's changes would be lost."""
    for each in targets:
        if isinstance(each, RemoteArray):
            each._check_writable()
    for pair in itertools.combinations(targets, 2):
        is_local = not any(isinstance(each, RemoteArray) for each in pair)
        if pair[0] is pair[1] or (is_local and np.shares_memory(as_array(pair[0]), as_array(pair[1]))):
            raise InvalidLaunch("two arrays that it may write share memory; make one parameter const", field="args")


def _is_result(form: object) -> bool:
    return isinstance(form, Mapping) and ("inout" in form or "out" in form)
