"""How an op is declared: as its typing rule, whose signature and docstring also give its schema and documentation."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import AliasChoices, ConfigDict, Field, create_model

from gpujobs.core.errors import InvalidJob, brief, suggest
from gpujobs.core.graph import TensorType
from gpujobs.core.schema import StepSchema, Tensor

OLDER_NAMES = {"a_min": "min", "a_max": "max"}
"""NumPy still takes these, so jobs and the client do too."""


class Typing(NamedTuple):
    """The result of a typing rule."""

    results: tuple[TensorType, ...]
    dtypes: tuple[str | None, ...]
    """The dtype that each input is converted to, or None for an input that is absent or has no effect."""
    params: Mapping[str, Any] = {}
    """The normalised parameters that the backend needs."""


Rule = Callable[..., Typing]
R = TypeVar("R", bound=Rule)


@dataclass(frozen=True)
class Op:
    name: str
    summary: str
    inputs: tuple[str, ...]
    required: int
    """The number of inputs that must be given."""
    nameable: tuple[str, ...]
    """The inputs that can also be given as fields."""
    variadic: bool
    params: tuple[str, ...]
    schema: type[StepSchema]
    rule: Rule

    def gather_inputs(self, step: Any) -> list[tuple[str, Any]]:
        """Return each input as written, with the field that it is in. An omitted optional input is None."""
        inputs = [(f"inputs[{position}]", raw) for position, raw in enumerate(step.inputs)]
        for name in self.nameable:
            position, raw = self.inputs.index(name), getattr(step, name)
            if position == len(inputs) and (raw is not None or position >= self.required):
                inputs.append((name, raw))
            elif raw is not None and position < len(inputs):
                raise InvalidJob(f"this is inputs[{position}] already; keep one", field=name)
        if len(inputs) < self.required or (len(inputs) > len(self.inputs) and not self.variadic):
            most = " or more" if self.variadic else f" to {len(self.inputs)}" * (len(self.inputs) > self.required)
            wanted = f"{self.required}{most} ({', '.join(self.inputs)})" if self.inputs else "none"
            raise InvalidJob(f"got {len(step.inputs)}, but {self.name} takes {wanted}", field="inputs")
        return inputs


OPS: dict[str, Op] = {}


class _GeneratedSchema(StepSchema):
    # There is no source to find docstrings in, and searching for it takes most of this package's import.
    model_config = ConfigDict(use_attribute_docstrings=False)


def declare(name: str, summary: str, rule: Rule) -> None:
    """The rule's positional parameters are the op's inputs, and its keyword-only ones sit beside `op` in a step.

    An input that comes after `/` can sit there too, as `take`'s `indices` does.
    """
    parameters = inspect.signature(rule).parameters.values()
    inputs = [each for each in parameters if each.kind is not each.KEYWORD_ONLY]
    names = tuple(each.name for each in inputs)
    nameable = tuple(each.name for each in inputs if each.kind is each.POSITIONAL_OR_KEYWORD)
    params: dict[str, Any] = {
        each.name: (each.annotation, ... if each.default is each.empty else each.default)
        for each in parameters
        if each.kind is each.KEYWORD_ONLY
    }
    fields: dict[str, Any] = {
        "op": (Literal[name], ...),
        "inputs": (list[Tensor | None if nameable else Tensor], Field([], description=", ".join(names) or "None.")),  # type: ignore[misc]
    }
    for each in nameable:
        older = [old for old, new in OLDER_NAMES.items() if new == each]
        fields[each] = Tensor | None, Field(None, validation_alias=AliasChoices(each, *older))
    schema = create_model(
        f"{name.title().replace('_', '')}Step", __base__=_GeneratedSchema, __doc__=summary, **fields, **params
    )
    required = sum(each.default is each.empty for each in inputs)
    variadic = any(each.kind is each.VAR_POSITIONAL for each in inputs)
    OPS[name] = Op(name, summary, names, required, nameable, variadic, tuple(params), schema, rule)


def op(rule: R) -> R:
    declare(rule.__name__.rstrip("_"), inspect.getdoc(rule) or "", rule)
    return rule


def find_op(name: object) -> Op:
    if isinstance(name, str) and name in OPS:
        return OPS[name]
    raise InvalidJob(f"{brief(name)} is not an op; {suggest(name, [*OPS, 'kernel', 'onnx', 'repeat'])}", field="op")
