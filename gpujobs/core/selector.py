"""Which devices a job may run on: `cuda`, `gpu`, `opencl:cpu`, `opencl:gpu:0`, `cuda:1`, `cuda,cpu`."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar, get_args

from gpujobs.core.errors import InvalidSelector, brief, suggest

Backend = Literal["cuda", "opencl", "numpy", "onnx"]
DeviceType = Literal["gpu", "accelerator", "cpu"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)
TYPES: tuple[DeviceType, ...] = get_args(DeviceType)
REACHED_BY_OPENCL = ("hip", "level_zero")

_WORDS = (*BACKENDS, *REACHED_BY_OPENCL, *TYPES, "auto")
_LONGEST = 1024
_FILTER = re.compile(
    rf"(?:(?:({'|'.join(BACKENDS + REACHED_BY_OPENCL)})|auto)?:)?(?:({'|'.join(TYPES)})?:)?(?:([0-9]{{1,9}})?:)?"
)


class Selectable(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def backend(self) -> str: ...

    @property
    def type(self) -> str: ...


D = TypeVar("D", bound=Selectable)


@dataclass(frozen=True)
class Filter:
    backend: str | None
    type: str | None
    index: int | None

    def select(self, devices: Sequence[D]) -> list[D]:
        matches = [d for d in devices if self.backend in (None, d.backend) and self.type in (None, d.type)]
        if self.index is None:
            return matches
        if self.backend and not self.type:
            return [device for device in matches if device.id == f"{self.backend}:{self.index}"]
        return matches[self.index : self.index + 1]


@dataclass(frozen=True)
class Selector:
    text: str
    filters: tuple[Filter, ...]

    def __str__(self) -> str:
        return self.text

    def select(self, devices: Sequence[D]) -> list[D]:
        """Return the devices that any filter matches, in the order given."""
        ids = {device.id for each in self.filters for device in each.select(devices)}
        return [device for device in devices if device.id in ids]

    def admits(self, backend: str) -> bool:
        """Whether a device of this backend could match."""
        return any(each.backend in (None, backend) for each in self.filters)

    @property
    def admits_gpus(self) -> bool:
        return any(each.backend in (None, "cuda", "opencl") and each.type != "cpu" for each in self.filters)


@functools.lru_cache(maxsize=256)
def parse_selector(text: str, field: str | None = None) -> Selector:
    """Parse a selector. `field` is the request field that the text came from, for error messages."""
    if len(text) > _LONGEST:
        raise InvalidSelector(
            f"a selector has at most {_LONGEST} characters, and this one has {len(text)}", field=field
        )
    return Selector(text, tuple(_parse_filter(each, field) for each in text.lower().split(",")))


def _parse_filter(text: str, field: str | None) -> Filter:
    words = [word.strip() for word in text.split(":")]
    if any(words) and (match := _FILTER.fullmatch(":".join(words) + ":")):
        backend, device_type, index = match.groups()
        return Filter(backend, device_type, None if index is None else int(index))
    form = "a filter is backend:type:index with each part optional, such as cuda, gpu, cuda:1 or opencl:cpu"
    for word in words:
        if word and word not in _WORDS and not word.isdigit():
            reason = f"{brief(word)} is no backend, type or index ({suggest(word, _WORDS)}); {form}"
            raise InvalidSelector(reason, field=field)
    raise InvalidSelector(f"{brief(text)} is not a filter; {form}", field=field)
