"""The first look at a job: its schema, and everything that does not depend on types."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpujobs.core import kernel_schema, schema
from gpujobs.core.check.kernels import read_geometry
from gpujobs.core.check.parts import are_ordered, bind_files
from gpujobs.core.check.plan import JobSpec
from gpujobs.core.check.programs import read_program
from gpujobs.core.errors import Error, InvalidJob, brief
from gpujobs.core.limits import Limits
from gpujobs.core.ops import OPS, find_op
from gpujobs.core.programs import KernelRef, Program
from gpujobs.core.wire.request import Submission

_JOB_FIELDS = frozenset(schema.JobFields.model_fields)
_DEEPEST_REPEAT = 4
SPECIAL_STEPS: dict[str, type[schema.StepSchema]] = {
    "kernel": kernel_schema.KernelSchema,
    "onnx": schema.OnnxSchema,
    "repeat": schema.RepeatSchema,
}


class ParsedStep(NamedTuple):
    """A step that fits its schema."""

    fields: Any
    index: int  # type: ignore[assignment]
    """Its position among the job's steps; inside a `repeat`, that of the outermost one."""
    path: str
    kernel: KernelRef | None = None
    program: Program | None = None
    body: tuple["ParsedStep", ...] = ()

    def locate(self, error: Error) -> Error:
        """Say that an error is this step's, unless a step inside it has already claimed it."""
        if error.step is None:
            error.step = self.index
            error.within(self.path)
        return error

    def walk(self) -> Iterator["ParsedStep"]:
        yield self
        for step in self.body:
            yield from step.walk()


def parse_job(submission: Submission, limits: Limits) -> tuple[schema.JobSchema, list[ParsedStep], JobSpec]:
    job, one_step = _read_job(submission)
    limits.check("max_steps", len(job.steps), "steps", field="steps")
    steps = [_read_step(raw, i, "" if one_step else f"steps[{i}]", limits, 0) for i, raw in enumerate(job.steps)]
    every = [each for step in steps for each in step.walk()]
    limits.check("max_steps", len(every), "steps", field="steps")

    inferring = [step for step in every if step.fields.op == "onnx"]
    spec = JobSpec(
        device=job.device,
        encoding=job.encoding,
        ops=frozenset([step.fields.op for step in every]),
        kernels={step.kernel: step.index for step in reversed(every) if step.kernel},
        programs={step.kernel.program_id: step.program for step in every if step.kernel and step.program},
        models={step.fields.model: step.index for step in reversed(inferring)},
        durable=job.durable,
        is_timed=any(step.fields.benchmark or (step.kernel and step.fields.profile) for step in steps),
        is_sanitized=any(step.kernel and step.fields.sanitize for step in every),
        analyzed=frozenset(
            step.index for step in every if step.kernel and (step.fields.sanitize or step.fields.profile)
        ),
    )
    return job, steps, spec


def _read_job(submission: Submission) -> tuple[schema.JobSchema, bool]:
    """The job as a list of steps, and whether it was written as a single one."""
    raw = submission.template.job
    if one_step := "op" in raw:
        step = {key: value for key, value in raw.items() if key not in _JOB_FIELDS}
        raw = {key: value for key, value in raw.items() if key in _JOB_FIELDS} | {"steps": [step]}
    elif "steps" not in raw:
        files = f", and its files {brief([each.name for each in submission.files])}" if submission.files else ""
        raise InvalidJob(f'a job needs "op" or "steps", or a part named job; its fields are {brief(list(raw))}{files}')
    job = schema.validate(schema.JobSchema, raw, InvalidJob)

    first = job.steps[0]
    if submission.files and isinstance(first, dict) and "inputs" not in first:
        op = OPS.get(str(first.get("op")))
        if first.get("op") == "onnx":  # The names of a model's inputs are not known yet.
            parts = list(submission.files)
            job.steps[0] = {**first, "inputs": parts if are_ordered(parts) else {part.name: part for part in parts}}
        elif op is not None and (op.inputs or one_step):
            try:
                job.steps[0] = first | bind_files(op, first, submission.files)
            except Error as error:
                raise ParsedStep(None, 0, "" if one_step else "steps[0]").locate(error) from None
    return job, one_step


def _read_step(raw: object, index: int, path: str, limits: Limits, depth: int) -> ParsedStep:
    try:
        if not isinstance(raw, dict) or "op" not in raw:
            raise InvalidJob(f'got {brief(raw)}, but a step is an object with "op"')
        model = SPECIAL_STEPS.get(str(raw["op"])) or find_op(raw["op"]).schema
        fields = schema.validate(model, raw, InvalidJob, also=schema.Schema if path else schema.JobFields)
        if fields.benchmark and depth:
            raise InvalidJob("a step inside repeat cannot be timed; put benchmark on the repeat", field="benchmark")
        if isinstance(fields, kernel_schema.KernelSchema):
            if fields.profile and depth:
                raise InvalidJob("a step inside repeat cannot be profiled; launch it once by itself", field="profile")
            return ParsedStep(fields, index, path, *_read_kernel(fields, limits))
        if isinstance(fields, schema.RepeatSchema):
            if depth == _DEEPEST_REPEAT:
                raise InvalidJob(f"repeat can be nested {_DEEPEST_REPEAT} deep at most", field="op")
            paths = (f"{path}.steps[{position}]".removeprefix(".") for position in range(len(fields.steps)))
            body = [
                _read_step(each, index, at, limits, depth + 1) for each, at in zip(fields.steps, paths, strict=True)
            ]
            return ParsedStep(fields, index, path, body=tuple(body))
        return ParsedStep(fields, index, path)
    except Error as error:
        raise ParsedStep(None, index, path).locate(error) from None


def _read_kernel(step: kernel_schema.KernelSchema, limits: Limits) -> tuple[KernelRef, Program | None]:
    if step.program is not None:
        for field in kernel_schema.ProgramFields.model_fields:
            if getattr(step, field):
                raise InvalidJob("a stored program has its own; send either this or program", field=field)
        return KernelRef(step.program, step.name), None
    program = read_program(step, limits)
    read_geometry(step, program.language)  # So that a mistake there is not only found after the build.
    return KernelRef(program.identify(), step.name), program
