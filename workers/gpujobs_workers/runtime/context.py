"""One run of a graph, in a worker."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpujobs.core.dtypes import Array
from gpujobs.core.graph import FIRST_ARRAY
from gpujobs_workers.ipc.messages import KeepRef, Run, RunResult


@dataclass(slots=True)
class RunContext:
    run: Run
    blocks: Sequence[memoryview]
    """The body, the literals, each stored array's bytes on the host, if it has any, each build, and each model."""
    outputs: list[Array]
    """To be filled."""
    ran: RunResult
    exported: list[int]
    """Descriptors of what stays in shared device memory."""
    passes: list[int] = field(default_factory=list)
    """Which pass each enclosing `repeat` is in."""
    inferred: dict[str, Any] = field(default_factory=dict)
    """By its step's path, what each model gave the first time."""

    @property
    def staying(self) -> list[KeepRef]:
        return [each for each in self.run.keeping if each.copy is not None]

    def binary(self, build: str) -> memoryview:
        return self.blocks[FIRST_ARRAY + len(self.run.arrays) + [each.key for each in self.run.builds].index(build)]

    def model(self, position: int) -> memoryview:
        return self.blocks[position - len(self.run.models)]

    def entropy(self, seed: int | None) -> list[int]:
        """What a random step's generator starts from."""
        return [secrets.randbits(64) if seed is None else seed, *self.passes]
