"""A whole job, from its submission to its plan."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from gpujobs._check.outline import read_outline
from gpujobs._check.plan import Outline, Plan
from gpujobs._check.steps import StepChecker
from gpujobs._check.tensors import Scope, StoredTypes
from gpujobs._check.values import Values
from gpujobs._errors import Error, InvalidJob
from gpujobs._graph import Graph
from gpujobs._limits import Limits
from gpujobs._programs import Signature, Wanted
from gpujobs._wire.request import Submission


class Checked(NamedTuple):
    outline: Outline
    plan: Plan | None
    """None until the signatures of the outline's kernels are known: arguments take their types from them."""
    literals: bytes | bytearray
    decoded: Mapping[str, list[slice]] = {}
    """Where in the literals each piece of base64 went."""


def check_job(
    submission: Submission, limits: Limits, signatures: Mapping[Wanted, Signature], stored: StoredTypes
) -> Checked:
    job, written, outline = read_outline(submission, limits)
    if outline.kernels and not signatures:
        return Checked(outline, None, b"")

    values = Values(limits)
    scope = Scope(submission, values, stored)
    for name, raw in job.tensors.items():
        try:
            tensor = scope.read(raw)
        except Error as error:
            raise error.within(f"tensors.{name}") from None
        scope.bind(name, tensor, field="tensors")

    checker = StepChecker(scope, signatures)
    steps, results = checker.check(written)
    last = written[-1]
    inherited = last.body[-1].fields.outputs if last.body else []
    last_names = [*last.fields.outputs, *inherited[len(last.fields.outputs) :]]
    last_names += [f"out{position}" for position in range(len(last_names), len(results))]
    try:
        checker.bind(last_names, results)
    except Error as error:
        raise last.locate(error) from None

    if isinstance(job.keep, str) and not last_names:
        raise InvalidJob("the last step has no result to keep", field="keep")
    kept_names = last_names[:1] if isinstance(job.keep, str) else list(job.keep)
    names = [name for name in last_names if name not in kept_names] if job.outputs is None else job.outputs
    outputs = [_value_of(name, scope, f"outputs[{position}]") for position, name in enumerate(names)]
    kept = [_value_of(name, scope, "keep") for name in kept_names]
    plan = Plan(
        graph=msgspec.msgpack.encode(Graph(values.types, values.inputs, steps, outputs, kept)),
        array_ids=scope.array_ids,
        output_names=names,
        output_types=[values.types[value] for value in outputs],
        kept_names=kept_names,
        kept_types=[values.types[value] for value in kept],
        dtypes=frozenset(values.dtypes),
    )
    return Checked(outline, plan, values.literals, scope.decoded)


def _value_of(name: str, scope: Scope, field: str) -> int:
    try:
        tensor = scope.look_up(name)
        return scope.values.place(tensor, tensor.dtype)
    except Error as error:
        raise error.within(field) from None
