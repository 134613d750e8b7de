"""How an op is declared: as its typing rule, whose signature and docstring also give its schema and documentation."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import Field, create_model

from gpujobs._errors import InvalidJob, brief, suggest
from gpujobs._graph import Type
from gpujobs._schema import Step, Tensor


class Typing(NamedTuple):
    """What a rule concludes."""

    results: tuple[Type, ...]
    dtypes: tuple[str, ...] = ()
    """What each input is converted to."""
    params: Mapping[str, Any] = {}
    """What the backend needs to know, normalised."""


Rule = Callable[..., Typing]
R = TypeVar("R", bound=Rule)


@dataclass(frozen=True)
class Op:
    name: str
    summary: str
    inputs: tuple[str, ...]
    params: tuple[str, ...]
    schema: type[Step]
    rule: Rule

    def check_arity(self, count: int) -> None:
        if count != len(self.inputs):
            wanted = f"{len(self.inputs)} ({', '.join(self.inputs)})" if self.inputs else "none"
            raise InvalidJob(f"got {count}, but {self.name} takes {wanted}", field="inputs")


OPS: dict[str, Op] = {}


def declare(name: str, summary: str, rule: Rule) -> None:
    """The rule's positional parameters are the op's inputs, and its keyword-only ones sit beside `op` in a step."""
    parameters = inspect.signature(rule).parameters.values()
    inputs = tuple(each.name for each in parameters if each.kind is not each.KEYWORD_ONLY)
    params: dict[str, Any] = {
        each.name: (each.annotation, ... if each.default is each.empty else each.default)
        for each in parameters
        if each.kind is each.KEYWORD_ONLY
    }
    schema = create_model(
        f"{name.title().replace('_', '')}Step",
        __base__=Step,
        __doc__=summary,
        op=(Literal[name], ...),  # type: ignore[arg-type]
        inputs=(list[Tensor], Field(default_factory=list, description=", ".join(inputs) or "None.")),
        **params,
    )
    OPS[name] = Op(name, summary, inputs, tuple(params), schema, rule)


def op(rule: R) -> R:
    declare(rule.__name__, inspect.getdoc(rule) or "", rule)
    return rule


def find_op(name: object) -> Op:
    if isinstance(name, str) and name in OPS:
        return OPS[name]
    raise InvalidJob(f"{brief(name)} is not an op; {suggest(name, [*OPS, 'kernel'])}", field="op")
