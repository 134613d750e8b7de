"""Puts the rows of a batch's jobs one after another, and shares out the rows of its outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpujobs.core.dtypes import Array
from gpujobs.core.graph import Input, TensorType, pack
from gpujobs.core.inference import TensorAt
from gpujobs_service.jobs.members import Share
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.ipc.messages import Piece
from gpujobs_workers.memory.buffers import Block, view_of


class SentRows(NamedTuple):
    """One job's rows of one input, where they lie in its request."""

    block: Block
    type: TensorType
    source: Input

    @property
    def array(self) -> Array:
        return self.source.array(view_of(self.block), self.type)


Layout = Sequence[tuple[TensorAt, Sequence[SentRows]]]
"""Where each input of a batch is in its body, and the rows that it begins with. Its last row fills it up."""


def with_rows(tensor: TensorType, rows: int) -> TensorType:
    return TensorType(tensor.dtype, (rows, *tensor.shape[1:]))


def join(layout: Layout, body: memoryview) -> None:
    for whole, sent in layout:
        parts = [rows.array for rows in sent]
        padding = [parts[-1][-1:]] * (whole.type.shape[0] - sum(map(len, parts)))
        np.concatenate(parts + padding, out=whole.type.array_at(body, whole.start))


def as_pieces(layout: Layout) -> list[tuple[Piece, Block]] | None:
    """Describe what `join` would copy, or return None if the rows are too short for that or are not in C order."""
    if sum(whole.type.nbytes for whole, _ in layout) <= INLINE_BYTES * sum(len(sent) for _, sent in layout):
        return None
    pieces = []
    for whole, sent in layout:
        at, row_bytes = whole.start, with_rows(whole.type, 1).nbytes
        for rows in sent:
            if rows.source.big_endian or not rows.array.flags.c_contiguous:
                return None
            pieces.append((Piece(at, rows.source.start, rows.type.nbytes), rows.block))
            at += rows.type.nbytes
        block, tensor, source = sent[-1]
        padding = range(at, whole.start + whole.type.nbytes, row_bytes or 1)
        pieces += [(Piece(place, source.start + tensor.nbytes - row_bytes, row_bytes), block) for place in padding]
    return pieces


def split(counts: Sequence[int], types: list[TensorType], outputs: memoryview) -> list[Share]:
    """Give each job so many rows of every output."""
    if len(counts) == 1:
        return [Share(types, bytearray(outputs))]
    wholes = [tensor.array_at(outputs, start) for tensor, start in zip(types, pack(types)[0], strict=True)]
    shares, first = [], 0
    for count in counts:
        own = [with_rows(tensor, count) for tensor in types]
        starts, nbytes = pack(own)
        shares.append(Share(own, bytearray(nbytes)))
        for tensor, start, whole in zip(own, starts, wholes, strict=True):
            np.copyto(tensor.array_at(memoryview(shares[-1].outputs), start), whole[first : first + count])
        first += count
    return shares
