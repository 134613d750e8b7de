"""A whole job, checked step by step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from gpujobs import _schema as schema
from gpujobs._check.kernels import check_kernel, read_geometry, read_program
from gpujobs._check.plan import Outline, Plan
from gpujobs._check.tensors import Scope
from gpujobs._check.values import Value, Values
from gpujobs._errors import Error, InvalidJob, brief
from gpujobs._graph import Graph, OpStep, Program, Signature, Step, pack
from gpujobs._limits import Limits
from gpujobs._ops import OPS, find_op
from gpujobs._wire.request import Submission

_JOB_FIELDS = frozenset(schema.JobFields.model_fields)


class Checked(NamedTuple):
    outline: Outline
    plan: Plan | None
    """None until the signatures of the outline's programs are known: a kernel's arguments take their types from it."""
    literals: bytes | bytearray


def check_job(submission: Submission, limits: Limits, signatures: dict[int, Signature]) -> Checked:
    job, one_step = _read_job(submission, limits)

    def located(error: Error, index: int) -> Error:
        error.step = index
        return error if one_step else error.within(f"steps[{index}]")

    steps: list[schema.Step] = []
    programs: dict[int, Program] = {}
    for index, raw in enumerate(job.steps):
        try:
            steps.append(step := _read_step(raw, one_step))
            if isinstance(step, schema.Kernel):
                read_geometry(step)
                programs[index] = read_program(step, limits)
        except Error as error:
            raise located(error, index) from None

    timeout_s = job.timeout_s or min(schema.DEFAULT_TIMEOUT_S, limits.max_timeout_s)
    limits.check("max_timeout_s", timeout_s, "seconds", field="timeout_s")
    ops = frozenset([raw["op"] for raw in job.steps])
    outline = Outline(job.device, job.label, job.encoding, timeout_s, job.queue_timeout_s, ops, programs)
    if programs and not signatures:
        return Checked(outline, None, b"")

    values = Values(limits)
    scope = Scope(submission, values)
    for name, raw in job.tensors.items():
        try:
            tensor = scope.read(raw)
        except Error as error:
            raise error.within(f"tensors.{name}") from None
        scope.bind(name, tensor, field="tensors")

    checked: list[Step] = []
    last: list[tuple[str, int]] = []
    for index, step in enumerate(steps):
        try:
            node: Step
            if isinstance(step, schema.Kernel):
                node, results = check_kernel(step, index, programs[index], signatures[index], scope)
            else:
                node, results = _check_op(step, index, scope)
            checked.append(node)
            last = _name_results(step.outputs, results, scope, is_last=index == len(steps) - 1)
        except Error as error:
            raise located(error, index) from None

    outputs = last if job.outputs is None else _select_outputs(job.outputs, scope)
    graph = Graph(values.types, values.inputs, checked, [value for _, value in outputs])
    dtypes = {each.dtype for each in values.types}.union(*[s.dtypes for s in checked if isinstance(s, OpStep)])
    names, types = [name for name, _ in outputs], graph.output_types
    plan = Plan(msgspec.msgpack.encode(graph), names, types, pack(types)[1], frozenset(dtypes))
    return Checked(outline, plan, values.literals)


def _read_job(submission: Submission, limits: Limits) -> tuple[schema.Job, bool]:
    """The job as a list of steps, and whether it was written as a single one."""
    raw = submission.job
    if one_step := "op" in raw:
        step = {key: value for key, value in raw.items() if key not in _JOB_FIELDS}
        raw = {key: value for key, value in raw.items() if key in _JOB_FIELDS} | {"steps": [step]}
    elif "steps" not in raw:
        raise InvalidJob(f'a job needs "op" or "steps", but its fields are {brief(list(raw))}; GET /ops lists the ops')
    job = schema.validate(schema.Job, raw, InvalidJob)
    limits.check("max_steps", len(job.steps), "steps", field="steps")

    first = job.steps[0]
    if submission.files and isinstance(first, dict) and "inputs" not in first:
        op = OPS.get(str(first.get("op")))
        if op is not None and (op.inputs or one_step):
            job.steps[0] = {**first, "inputs": submission.files}
    return job, one_step


def _read_step(raw: object, one_step: bool) -> schema.Step:
    if not isinstance(raw, dict) or "op" not in raw:
        raise InvalidJob(f'got {brief(raw)}, but a step is an object with "op"')
    model = schema.Kernel if raw["op"] == "kernel" else find_op(raw["op"]).schema
    return schema.validate(model, raw, InvalidJob, also=schema.JobFields if one_step else schema.Model)


def _check_op(step: Any, index: int, scope: Scope) -> tuple[OpStep, list[Value]]:
    op = OPS[step.op]
    op.check_arity(len(step.inputs))
    operands, inputs = [], []
    try:
        for raw in step.inputs:
            operands.append(scope.read(raw))
    except Error as error:
        raise error.within(f"inputs[{len(operands)}]") from None

    typing = op.rule(*operands, **{name: getattr(step, name) for name in op.params})
    try:
        for operand, dtype in zip(operands, typing.dtypes, strict=True):
            inputs.append(scope.values.place(operand, dtype, overflow_to_inf=True))
    except Error as error:
        raise error.within(f"inputs[{len(inputs)}]") from None

    results = [scope.values.new(each) for each in typing.results]
    outputs = tuple([result.id for result in results])
    return OpStep(index, op.name, tuple(inputs), typing.dtypes, outputs, dict(typing.params)), results


def _name_results(names: list[str], results: Sequence[Value], scope: Scope, *, is_last: bool) -> list[tuple[str, int]]:
    if len(names) > len(results):
        raise InvalidJob(f"got {len(names)} names, but the step has {len(results)} to name", field="outputs")
    if is_last:
        names = names + [f"out{position}" for position in range(len(names), len(results))]
    if len(set(names)) < len(names):
        raise InvalidJob(f"{brief(names)} gives two results the same name", field="outputs")
    named = list(zip(names, results, strict=False))
    for name, result in named:
        scope.bind(name, result, field="outputs")
    return [(name, result.id) for name, result in named]


def _select_outputs(names: list[str], scope: Scope) -> list[tuple[str, int]]:
    outputs = []
    for position, name in enumerate(names):
        try:
            tensor = scope.look_up(name)
            outputs.append((name, scope.values.place(tensor, tensor.dtype)))
        except Error as error:
            raise error.within(f"outputs[{position}]") from None
    return outputs
