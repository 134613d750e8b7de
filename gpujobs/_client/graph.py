"""Values that have not been computed yet, and the jobs that compute them."""

import json
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpujobs._client.jobs import Fields, to_json
from gpujobs._client.scratch import ScratchArray
from gpujobs.core.check.values import InputTensor
from gpujobs.core.dtypes import Array, Shape
from gpujobs.core.errors import InvalidJob
from gpujobs.core.graph import TensorType
from gpujobs.core.literals import parse_literal
from gpujobs.core.ops import find_op
from gpujobs.core.schema import validate

_MOST_VALUES = 1000
"""In one job, which keeps it within the service's default limits on steps and parts."""


class _Held:
    pass


@dataclass(eq=False)
class LazyValue:
    """It never changes, but its `source` gives way to a nearer one once it has been computed."""

    type: TensorType
    source: "Source"
    holder: Callable[[], object] = lambda: None
    """Gives None unless the caller still has an array of this value, and so may use it again."""
    was_fetched: bool = False

    def hold(self) -> object:
        """A token that all of this value's arrays share. `holder` gives None once the last of them is dropped."""
        held = self.holder() or _Held()
        self.holder = weakref.ref(held)
        return held


Operand = LazyValue | bool | int | float | None


@dataclass(eq=False)
class LazyStep:
    op: str
    inputs: Sequence[Operand]
    params: Fields
    results: int


class StepOutput(NamedTuple):
    step: LazyStep
    position: int


Source = ScratchArray | Array | StepOutput


class PlannedJob(NamedTuple):
    """One job, all but its `keep`."""

    job: dict[str, Any]
    outputs: list[LazyValue]
    kept: dict[str, LazyValue]
    sources: object
    """Keeps what it reads stored, whatever other threads compute meanwhile."""


class _Firm(NamedTuple):
    dtype: str
    shape: Shape
    weak: bool = False
    extremes: None = None


def apply(name: str, inputs: Sequence[Operand], params: Fields) -> list[LazyValue]:
    """The op's own rule gives the types, and refuses what the service would."""
    op = find_op(name)
    if "seed" in op.params and params.get("seed") is None:  # Computed twice, it has to come out the same.
        params = {**params, "seed": secrets.randbits(63)}
    params = json.loads(to_json(params))
    fields = validate(op.schema, {"op": name, "inputs": [0] * len(inputs), **params}, InvalidJob)
    op.gather_inputs(fields)
    operands = [_operand(each) for each in inputs]
    typing = op.rule(*operands, **{param: getattr(fields, param) for param in op.params})
    for each, dtype in zip(inputs, typing.dtypes, strict=False):
        if isinstance(each, int | float) and dtype:
            parse_literal(each).to_array(dtype, as_operand=True)
    step = LazyStep(name, inputs, params, len(typing.results))
    return [LazyValue(tensor, StepOutput(step, position)) for position, tensor in enumerate(typing.results)]


def next_stage(wanted: Sequence[LazyValue], *, are_kept: bool) -> PlannedJob | None:
    """A job that computes these values, or as much of the way to them as fits one. None if they have been computed.

    It also keeps whatever the caller holds on the way, so that a loop does not start again from its first pass.
    """
    roots = [each for each in wanted if isinstance(each.source, StepOutput)]
    if not roots:
        return None
    sources = _in_order(roots)
    values = list(sources)
    # At least one step has to fit, however many inputs it has.
    end = max(_MOST_VALUES, 1 + next(i for i, each in enumerate(values) if isinstance(sources[each], StepOutput)))
    now, later = values[:end], values[end:]
    needed = {each for value in later for each in _inputs(sources[value])} | set(roots if are_kept or later else ())
    outputs = [] if are_kept or later else list(dict.fromkeys(roots))
    # What is fetched is seldom used again, so it is only kept once that has been seen to happen.
    is_repeating = any(each.was_fetched and isinstance(sources[each], StepOutput) for each in now)

    names: dict[LazyValue, str] = {}
    tensors: dict[str, Any] = {}
    steps: dict[LazyStep, dict[str, Any]] = {}
    kept: dict[str, LazyValue] = {}
    for value in now:
        if not isinstance(source := sources[value], StepOutput):
            names[value] = name = f"t{len(tensors)}"
            tensors[name] = as_tensor(value.type, source)
            continue
        if (step := source.step) not in steps:
            inputs = [names[each] if isinstance(each, LazyValue) else each for each in step.inputs]
            results = [f"v{len(steps)}_{position}" for position in range(step.results)]
            steps[step] = {"op": step.op, "inputs": inputs, **step.params, "outputs": results}
        names[value] = name = steps[step]["outputs"][source.position]
        if value in needed or (value.holder() and (is_repeating or value not in outputs)):
            kept[name] = value
    job = {"tensors": tensors, "steps": list(steps.values()), "outputs": [names[each] for each in outputs]}
    return PlannedJob(job, outputs, kept, sources)


def as_tensor(tensor: TensorType, source: Source) -> object:
    """How a job has a computed value. A stored one has its type, so the job fails if somebody has changed that."""
    return (
        {"array": source.id, "dtype": tensor.dtype, "shape": tensor.shape}
        if isinstance(source, ScratchArray)
        else source
    )


def _operand(each: Operand) -> _Firm | InputTensor | None:
    if isinstance(each, int | float):
        literal = parse_literal(each)
        return InputTensor(literal.dtype, (), (), literal)
    return None if each is None else _Firm(each.type.dtype, each.type.shape)


def _inputs(source: Source) -> list[LazyValue]:
    return (
        [each for each in source.step.inputs if isinstance(each, LazyValue)] if isinstance(source, StepOutput) else []
    )


def _in_order(roots: Sequence[LazyValue]) -> Mapping[LazyValue, Source]:
    """Each value that they depend on, after its own inputs, with its source as it was just now."""
    ordered: dict[LazyValue, Any] = {}
    pending: list[tuple[LazyValue, Any]] = [(each, None) for each in reversed(roots)]
    while pending:
        value, source = pending.pop()
        if source is not None:
            ordered[value] = source
        elif value not in ordered:
            source = value.source
            pending += (value, source), *[(each, None) for each in reversed(_inputs(source))]
    return ordered
