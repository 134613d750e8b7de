"""One run of a graph, in a worker."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpujobs.core.dtypes import Array
from gpujobs.core.graph import BODY, FIRST_ARRAY, LITERALS, TensorType
from gpujobs_workers.ipc.messages import KeepRef, Run, RunResult


class Layout(NamedTuple):
    """Where a graph's outputs go in their block."""

    types: list[TensorType]
    starts: list[int]
    sizes: list[int]
    nbytes: int


class RunContext:
    def __init__(self, run: Run, blocks: Sequence[memoryview], layout: Layout, outputs: memoryview | None) -> None:
        """If `outputs` is None, the outputs are written to `inline`."""
        self.run = run
        self.blocks = blocks
        """The call's blocks, from the body on."""
        self.layout = layout
        self.inline = bytearray(layout.nbytes if outputs is None else 0)
        self.output_block = self.inline if outputs is None else outputs
        self.ran = RunResult(0, [], [])
        self.exported: list[int] = []
        """The descriptors of the kept values that stay in shared device memory."""
        self.passes: list[int] = []
        """Which pass each enclosing `repeat` is in."""
        self.is_rerun = False
        """Whether a timed step is being run again, on the same values."""

    @property
    def outputs(self) -> list[Array]:
        """The outputs, as views of the block that the job fills."""
        block = memoryview(self.output_block)
        return [
            tensor.array_at(block, start) for tensor, start in zip(self.layout.types, self.layout.starts, strict=True)
        ]

    @property
    def staying(self) -> list[KeepRef]:
        return [kept for kept in self.run.keeping if kept.copy is not None]

    @property
    def _first_piece(self) -> int:
        return FIRST_ARRAY + len(self.run.arrays)

    def pieces(self, block: int, start: int, size: int) -> list[tuple[int, memoryview]]:
        """Return the bytes of an input, in one piece or several, each with its offset in the input."""
        if block != BODY or not self.run.pieces:
            return [(0, self.blocks[block][start : start + size])]
        return [
            (piece.at - start, lent[piece.start : piece.start + piece.size])
            for piece, lent in zip(self.run.pieces, self.blocks[self._first_piece :], strict=False)
            if start <= piece.at < start + size
        ]

    def join_pieces(self) -> None:
        """Make the body one block."""
        size = max(piece.at + piece.size for piece in self.run.pieces)
        body = np.empty(size, np.uint8).data
        for at, piece in self.pieces(BODY, 0, size):
            body[at : at + len(piece)] = piece
        self.blocks = [body, *self.blocks[BODY + 1 :]]

    def binary(self, build: str) -> memoryview:
        first = self._first_piece + len(self.run.pieces)
        return self.blocks[first + [ref.key for ref in self.run.builds].index(build)]

    def model(self, position: int) -> memoryview:
        return self.blocks[position - len(self.run.models)]

    def entropy(self, seed_at: int | None) -> list[int]:
        """Return the entropy for a random step's generator. `seed_at` is the offset of its seed in the literals."""
        if seed_at is None:
            return [secrets.randbits(64), *self.passes]
        return [int.from_bytes(self.blocks[LITERALS][seed_at : seed_at + 8], "little"), *self.passes]
