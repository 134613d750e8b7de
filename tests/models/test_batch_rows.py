"""A batch's long rows are left in the buffers of its jobs' requests."""

import asyncio

import numpy as np

from gpujobs.core.graph import BODY, Input, TensorType, c_strides
from gpujobs.core.inference import TensorAt
from gpujobs_service.jobs.batch_rows import SentRows, as_pieces, join
from gpujobs_workers.memory.buffers import BufferPool, ResourceScope

HEAD = b"head!"


def layout_of(width, counts, padded):
    sent = []
    for seed, count in enumerate(counts):
        rows = np.random.default_rng(seed).standard_normal((count, width), "f4")
        source = Input(0, BODY, len(HEAD), rows.size, c_strides(rows.shape), big_endian=False)
        sent.append(SentRows(HEAD + rows.tobytes(), TensorType("float32", rows.shape), source))
    return [(TensorAt(TensorType("float32", (padded, width)), BODY, 0), sent)]


def test_the_pieces_of_long_rows_add_up_to_the_body_that_joining_them_gives():
    layout = layout_of(20_000, (2, 1, 3), padded=8)
    joined, gathered = bytearray(8 * 20_000 * 4), bytearray(8 * 20_000 * 4)
    join(layout, memoryview(joined))
    for piece, block in as_pieces(layout):
        gathered[piece.at : piece.at + piece.size] = block[piece.start : piece.start + piece.size]
    assert gathered == joined


def test_short_rows_are_not_worth_a_transfer_each():
    assert as_pieces(layout_of(128, (1, 1), padded=2)) is None


def test_a_buffer_that_a_batch_is_reading_is_not_reused_when_its_job_leaves():
    async def check():
        pool = BufferPool(1 << 20, admission=None)
        job, batch = ResourceScope(pool, "owner"), ResourceScope(pool, "owner")
        buffer = batch.pin(job.take(100_000))
        job.release()
        assert pool.take("owner", 100_000) is not buffer
        batch.release()
        assert pool.take("owner", 100_000) is buffer

    asyncio.run(check())
