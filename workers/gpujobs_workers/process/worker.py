"""A worker process, as the front end holds it. Nothing that it sends is trusted."""

import asyncio
import contextlib
import itertools
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpujobs.core.errors import Error, Timeout, WorkerLost
from gpujobs.core.records import Role
from gpujobs_workers.cancelling import to_the_end
from gpujobs_workers.ipc.framing import FDS_IN_MESSAGE, Adopt, CallFrame, Forget, ReplyFrame, Shared
from gpujobs_workers.ipc.link import Link
from gpujobs_workers.ipc.messages import LONGEST_BINARY, Failed, HoldDevice, Proceed, Request, Result, Run
from gpujobs_workers.ipc.transcript import new_transcript, noted_step, take_transcript
from gpujobs_workers.memory.buffers import Block, Buffer, Handle, Window, most_open_files, release
from gpujobs_workers.paths import without_paths
from gpujobs_workers.process.spawn import Site, Tether, spawn

_LONGEST_USER_REPLY = LONGEST_BINARY + (16 << 20)
_GRACE_S = 0.5
_REAP_S = 10


@dataclass
class WorkerExit(Exception):
    """How a worker ended."""

    returncode: int | None
    step: int | None
    """Whose kernel was running."""
    transcript: str
    cause: Error | None
    """Why the front end killed it, if it did."""
    call_unread: bool

    def __str__(self) -> str:
        if self.cause:
            return self.cause.reason
        if self.returncode is None or self.returncode >= 0:
            return f"the worker exited with status {self.returncode}"
        return f"the worker died of signal {-self.returncode} ({signal.strsignal(-self.returncode)})"

    @property
    def crashed(self) -> bool:
        """Whether it brought this on itself."""
        signalled = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
        return self.cause is None and self.returncode not in signalled

    @property
    def last_words(self) -> str:
        return "".join(f": {line}" for line in self.transcript.strip().splitlines()[-1:])


class Reply(NamedTuple):
    result: Result
    data: Block
    fds: Sequence[int]


Grant = Callable[[HoldDevice], Awaitable[Proceed]]


class Worker:
    """Must be created on the event loop's thread: the kernel kills a worker when the thread that started it ends."""

    def __init__(self, role: Role, site: Site) -> None:
        self.role = role
        self.protections: list[str] = []
        self.calls = 0
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[WorkerExit] = self._loop.create_future()
        self.on_exit: Callable[[WorkerExit], None] | None = None
        """Called before anything that waits on the worker wakes."""
        self._reaper: asyncio.Task[None] | None = None

        self._idle = asyncio.Event()
        self._idle.set()
        self._answer: Reply | None = None
        self._expected_fds = 0
        self._known: dict[int, Handle] = {}
        self._to_forget: list[int] = []

        with contextlib.ExitStack() as undo:
            self._scratch = tempfile.mkdtemp(prefix=f"{role}-", dir=site.scratch)
            undo.callback(os.rmdir, self._scratch)
            self._transcript = new_transcript()
            undo.callback(os.close, self._transcript)
            self._tether = Tether()
            undo.callback(self._tether.cut)
            ours, theirs = socket.socketpair()
            undo.enter_context(ours)
            with theirs:
                self._process = spawn(role, site, self._scratch, theirs.fileno(), self._transcript)
            undo.pop_all()
        self.pid = self._process.pid
        self._tether.tie(self.pid)
        longest_reply = _LONGEST_USER_REPLY if role == "user" else sys.maxsize
        self._link = Link(ours, longest_reply, self._accept, self._lose_link)

    @property
    def alive(self) -> bool:
        return self._reaper is None

    @property
    def is_in_call(self) -> bool:
        return not self._idle.is_set()

    async def call(
        self, request: Request, blocks: Sequence[Block] = (), handles: Sequence[Handle] = (), grant: Grant | None = None
    ) -> Reply:
        """Raises `WorkerExit` if the worker ends first. It has always finished with the blocks."""
        self._expected_fds = sum(each.shared for each in request.keeping) if isinstance(request, Run) else 0
        try:
            answer = await self._exchange(request, blocks, handles)
            while isinstance(answer.result, HoldDevice) and grant:
                answer = await self._exchange(await grant(answer.result), (), ())
        except asyncio.CancelledError:
            await to_the_end(self._abandon())
            raise
        self._answer = None
        return answer

    def kill(self, cause: Error | None, *, call_unread: bool = False) -> None:
        """A running kernel cannot be interrupted, so the process has to go, and anything that it started."""
        if self.alive:
            self._link.stop()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._reaper = self._loop.create_task(self._reap(cause, call_unread))

    async def _exchange(self, request: Request, blocks: Sequence[Block], handles: Sequence[Handle]) -> Reply:
        self._answer = None
        if self.alive:
            self._idle.clear()
            self.calls += 1
            files = [b.handle if isinstance(b, Window) else b for b in blocks if not isinstance(b, (bytes, bytearray))]
            if files or handles:
                self._introduce([*files, *handles])
            if self.alive:
                self._link.send(CallFrame(request, list(map(_describe, blocks))))
            await self._idle.wait()
        if self._answer is None:
            raise await asyncio.shield(self.exited)
        return self._answer

    async def _abandon(self) -> None:
        """Most calls are about to finish anyway, and a new worker would keep everybody waiting."""
        cause = WorkerLost("the worker was stopped because its job was cancelled")
        deadline = self._loop.call_later(_GRACE_S, self.kill, cause)
        await self._idle.wait()
        deadline.cancel()
        answer, self._answer = self._answer, None
        if answer:
            release(answer.data)
            for fd in answer.fds:
                os.close(fd)
        match answer and answer.result:
            case Failed(fatal=True) as failed:
                self.kill(failed.to_error())
            case None | HoldDevice():
                self.kill(cause)
            case _:
                return
        await asyncio.shield(self.exited)

    def _accept(self, reply: ReplyFrame, fds: list[int]) -> None:
        has_file = reply.data is None
        if self._idle.is_set() or (has_file and self.role != "converter"):
            raise ValueError("it was not asked for")
        if len(fds) != (0 if isinstance(reply.result, Failed | HoldDevice) else self._expected_fds + has_file):
            raise ValueError(f"it has {len(fds)} descriptors")
        self._answer = Reply(reply.result, Buffer(fds.pop()) if reply.data is None else reply.data, fds)
        self._idle.set()
        self._send_forgotten()

    def _lose_link(self, fault: str | None, unread: bool) -> None:
        self.kill(
            WorkerLost(f"the worker sent a reply that makes no sense: {fault}") if fault else None, call_unread=unread
        )

    async def _reap(self, cause: Error | None, call_unread: bool) -> None:
        give_up = self._loop.time() + _REAP_S  # A process can be stuck in a driver for good.
        while self._process.poll() is None and self._loop.time() < give_up:
            await asyncio.sleep(0.002)
        for handle in self._known.values():
            handle.on_close.discard(self._forget)
        self._known.clear()
        self._link.close()
        step, is_loading = noted_step(self._transcript)
        transcript = without_paths(take_transcript(self._transcript), self._scratch)
        if is_loading and isinstance(cause, Timeout):
            cause = Timeout(f"the model had to be loaded first, and there was {cause.reason}", phase="build")
        os.close(self._transcript)
        self._tether.cut()
        end = WorkerExit(self._process.returncode, step, transcript, cause, call_unread)
        if self.on_exit:
            self.on_exit(end)
        self.exited.set_result(end)
        self._idle.set()
        await asyncio.to_thread(shutil.rmtree, self._scratch, ignore_errors=True)

    def _introduce(self, handles: Sequence[Handle]) -> None:
        new = {handle.id: handle for handle in handles if handle.id not in self._known}
        self._known |= new
        in_use = {handle.id for handle in handles}
        for handle_id in in_use:  # The most recently used go last.
            self._known[handle_id] = self._known.pop(handle_id)
        if new and (excess := len(self._known) - max(most_open_files(), len(in_use))) > 0:
            for handle in list(itertools.islice(self._known.values(), excess)):
                handle.on_close.discard(self._forget)
                self._forget(handle.id)
            self._send_forgotten()
        for handle in new.values():
            handle.on_close.add(self._forget)
        pairs = [(handle.id, handle.fd) for handle in new.values() if handle.fd is not None]
        for start in range(0, len(pairs), FDS_IN_MESSAGE):
            batch = dict(pairs[start : start + FDS_IN_MESSAGE])
            if self.alive:
                self._link.send(Adopt(list(batch)), list(batch.values()))

    def _forget(self, handle: int) -> None:
        del self._known[handle]
        self._to_forget.append(handle)
        # Nothing may be sent behind a call: at a death, unread bytes have to mean that the call never started.
        if self._idle.is_set():
            self._send_forgotten()

    def _send_forgotten(self) -> None:
        if self._to_forget and self.alive:
            ids, self._to_forget = self._to_forget, []
            self._link.send(Forget(ids))


def _describe(block: Block) -> bytes | Shared:
    if isinstance(block, bytes):
        return block
    if isinstance(block, Buffer):
        return Shared(block.id, 0, block.size, writable=True, reused=block.pool is not None)
    if isinstance(block, Window):
        return Shared(block.handle.id, block.start, block.size, writable=False, reused=False)
    return bytes(block)
