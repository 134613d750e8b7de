"""Jobs that have to survive a crash. A job's payload is its request's body, and once it has ended, its outputs.

A small payload is in the job's row. A large one is a file, as is a hard link to each array and model that the job uses.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from gpujobs.core.errors import StorageFull
from gpujobs.core.graph import TensorType
from gpujobs.core.models import Model
from gpujobs.core.records import Encoding, JobRecord, Status
from gpujobs_service.db.database import Database, Key, Work
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.memory import disk
from gpujobs_workers.memory.buffers import Block, ResourceScope, Window, view_of
from gpujobs_workers.memory.files import File

_WHERE = "WHERE (owner, id) = (?, ?)"
_EXPIRED_AT_ONCE = 500


class Request(Struct, frozen=True, rename={"is_users": "has_kernels"}):
    """What it takes to run a job again, besides the body. It is stored as JSON, so a new field needs a default."""

    content_type: str
    query: str
    arrays: dict[str, TensorType]
    kept_ids: list[str]
    device: str
    """The one whose queue it waits in."""
    is_users: bool
    """Whether it has kernels or models, and so waits for its owner's confined worker."""
    label: str | None
    encoding: Encoding
    queue_timeout_s: float | None
    models: dict[str, Model] = {}


class Idempotency(NamedTuple):
    key: str
    fingerprint: str


class Unfinished(NamedTuple):
    key: Key
    request: Request
    nbytes: int
    starts: int


class JobTable:
    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._folder = folder

    def unfinished(self) -> list[Unfinished]:
        """The jobs that have not ended, oldest first."""
        query = "SELECT owner, id, request, nbytes, starts FROM jobs WHERE ended_at IS NULL ORDER BY id"
        return [
            Unfinished((owner, job_id), msgspec.json.decode(request, type=Request), nbytes, starts)
            for owner, job_id, request, nbytes, starts in self._database.execute_now(query)
        ]

    def bytes_by_owner(self) -> dict[str, int]:
        return dict(self._database.execute_now("SELECT owner, SUM(nbytes) FROM jobs GROUP BY owner"))

    def files(self) -> set[Path]:
        query = "SELECT id FROM jobs WHERE ended_at IS NOT NULL AND payload IS NULL"
        outputs = {self._outputs(job_id) for [job_id] in self._database.execute_now(query)}
        return outputs.union(*(self._inputs(job.key[1], job.request) for job in self.unfinished()))

    def array_file(self, job_id: str, position: int) -> Path:
        return self._folder / f"{job_id}.{position}.npy"

    def model_file(self, job_id: str, position: int) -> Path:
        return self._folder / f"{job_id}.{position}.onnx"

    async def add(
        self, key: Key, request: Request, body: Block, used: Sequence[Path], once: Idempotency | None, nbytes: int
    ) -> None:
        """`used` are the files of its arrays, and then those of its models."""
        files = file, *links = self._inputs(key[1], request)

        def write() -> None:
            disk.require_space(self._folder, nbytes)
            for target, link in zip(used, links, strict=True):
                link.hardlink_to(target)
            if not self._write(file, body) and links:
                disk.sync(self._folder)

        with _undoing(lambda: _unlink(files)):
            await asyncio.to_thread(write)
            row = (*key, nbytes, *(once or (None, None)), msgspec.json.encode(request).decode(), _inline(body))
            await self._database.execute("INSERT INTO jobs VALUES (?, ?, 'queued', NULL, 0, ?, ?, ?, ?, NULL, ?)", row)

    def note_starts(self, key: Key, starts: int) -> asyncio.Future[Any]:
        statement = f"UPDATE jobs SET starts = ? {_WHERE}"
        noting = self._database.submit(lambda connection: connection.execute(statement, (starts, *key)).rowcount)
        noting.add_done_callback(asyncio.Future.exception)  # If the disk is full, the job merely gets more tries.
        return noting

    async def save_outputs(self, key: Key, outputs: Block) -> None:
        """Ahead of its end, so that a job with no room for them keeps nothing either."""
        if _inline(outputs) is None:
            with _undoing(lambda: _unlink([self._outputs(key[1])])):
                await asyncio.to_thread(self._write, self._outputs(key[1]), outputs)

    def ending(self, key: Key, record: JobRecord, outputs: Block, nbytes: int, *, is_released: bool) -> Work:
        """For `commit`, or for the transaction of what the job keeps. `is_released` frees its idempotency key."""
        row = record["status"], time.time(), nbytes, msgspec.json.encode(record).decode(), _inline(outputs), is_released
        statement = (
            "UPDATE jobs SET status = ?, ended_at = ?, nbytes = ?, record = ?, payload = ?, "
            f"idempotency_key = CASE WHEN ? THEN NULL ELSE idempotency_key END {_WHERE}"
        )
        return lambda connection: connection.execute(statement, (*row, *key)).rowcount

    async def commit(self, work: Work, *, frees_space: bool = False) -> None:
        await self._database.transact(work, frees_space=frees_space)

    async def clean_up(self, job_id: str, request: Request, *, has_failed: bool) -> None:
        await asyncio.to_thread(_unlink, self._inputs(job_id, request) + [self._outputs(job_id)] * has_failed)

    async def payload(self, key: Key, nbytes: int, resources: ResourceScope) -> Block | None:
        """The job's payload, which should have `nbytes`; or None if the job is gone."""
        for payload, ended_at in await self._database.execute(f"SELECT payload, ended_at FROM jobs {_WHERE}", key):
            if payload is not None:
                return bytes(payload)
            file = resources.pin(File(self._body(key[1]) if ended_at is None else self._outputs(key[1]), is_link=True))
            file.label = f"the {'request' if ended_at is None else 'output'} of job {key[1]}"
            resources.defer(File.close, file).open(nbytes)
            return Window(file, 0, nbytes)
        return None

    async def record(self, key: Key) -> tuple[JobRecord, Encoding] | None:
        """Of a job that has ended."""
        query = f"SELECT record, request FROM jobs {_WHERE} AND ended_at IS NOT NULL"
        for record, request in await self._database.execute(query, key):
            return msgspec.json.decode(record), msgspec.json.decode(request, type=Request).encoding
        return None

    async def records(self, owner: str, status: Status | None, before: str, limit: int) -> list[JobRecord]:
        query = (
            f"SELECT record FROM jobs WHERE owner = ? AND id < ? AND {'status = ?' if status else '? IS NULL'} "
            "AND ended_at IS NOT NULL ORDER BY id DESC LIMIT ?"
        )
        return [
            msgspec.json.decode(each) for [each] in await self._database.execute(query, (owner, before, status, limit))
        ]

    async def find(self, owner: str, idempotency_key: str) -> tuple[str, str] | None:
        """The id and the fingerprint of the job that has it."""
        query = "SELECT id, fingerprint FROM jobs WHERE (owner, idempotency_key) = (?, ?)"
        return next(iter(await self._database.execute(query, (owner, idempotency_key))), None)

    async def delete(self, key: Key) -> list[tuple[str, int]]:
        """The owner and the bytes of what was deleted. It has to have ended."""
        return await self._delete("(owner, id) = (?, ?) AND ended_at IS NOT NULL", key)

    async def expire(self, ended_before: float) -> list[tuple[str, int]]:
        """Some of the jobs, so that others' turns at the database come between."""
        return await self._delete(f"ended_at < ? LIMIT {_EXPIRED_AT_ONCE}", (ended_before,))

    async def _delete(self, condition: str, values: Sequence[object]) -> list[tuple[str, int]]:
        statement = (
            f"DELETE FROM jobs WHERE rowid IN (SELECT rowid FROM jobs WHERE {condition}) RETURNING id, owner, nbytes"
        )
        rows = await self._database.execute(statement, values, frees_space=True)
        await asyncio.to_thread(_unlink, [self._outputs(job_id) for job_id, _, _ in rows])
        return [(owner, nbytes) for _, owner, nbytes in rows]

    def _write(self, file: Path, payload: Block) -> bool:
        if is_large := _inline(payload) is None:
            disk.require_space(self._folder, len(payload))
            file.write_bytes(view_of(payload))
            disk.sync(file, self._folder)
        return is_large

    def _body(self, job_id: str) -> Path:
        return self._folder / f"{job_id}.request"

    def _outputs(self, job_id: str) -> Path:
        return self._folder / f"{job_id}.outputs"

    def _inputs(self, job_id: str, request: Request) -> list[Path]:
        arrays = [self.array_file(job_id, position) for position in range(len(request.arrays))]
        return [self._body(job_id), *arrays, *(self.model_file(job_id, each) for each in range(len(request.models)))]


def _inline(payload: Block) -> bytes | None:
    return bytes(view_of(payload)) if len(payload) <= INLINE_BYTES else None


def _unlink(files: Sequence[Path] | set[Path]) -> None:
    for file in files:
        with contextlib.suppress(OSError):  # What is left over goes at the next start.
            file.unlink()


@contextlib.contextmanager
def _undoing(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        undo()
        raise StorageFull(f"the job could not be stored: {error.strerror}; delete what is not needed") from None
    except StorageFull:
        undo()
        raise
