"""A worker process, as the front end holds it. Nothing that it sends is trusted."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpujobs._errors import Error, WorkerLost
from gpujobs._records import Role
from gpujobs_workers.buffers import Block, Buffer
from gpujobs_workers.messages import INLINE_BYTES, LENGTH, Call, Forget, Reply, Request, Result, Shared, frame
from gpujobs_workers.transcript import new_transcript, take_transcript

_LONGEST_USER_REPLY = 4 << 20
_GRACE_S = 0.5
_REAP_S = 10

# A worker inherits only what drivers and interpreters read: the rest of the environment may hold secrets.
_INHERITED = (
    "PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "PYTHONHOME", "CONDA_PREFIX",
    "CUDA_", "NVIDIA_", "OCL_ICD_", "OPENCL_", "POCL_", "RUSTICL_", "ROCR_", "ZE_", "OMP_", "OPENBLAS_", "MKL_",
)  # fmt: skip

_decoder = msgspec.msgpack.Decoder(Reply)


@dataclass(frozen=True)
class Site:
    """Where workers may work."""

    scratch: Path
    readable: Sequence[Path] = ()
    """What a confined worker may read besides the system's and Python's libraries."""


@dataclass
class Exit(Exception):
    """How a worker ended."""

    returncode: int | None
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


class Worker:
    """Must be created on the event loop's thread: the kernel kills a worker when the thread that started it ends."""

    def __init__(self, role: Role, site: Site) -> None:
        self.role = role
        self.protections: list[str] = []
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[Exit] = self._loop.create_future()
        self.on_exit: Callable[[Exit], None] | None = None
        """Called before anything that waits on the worker wakes."""
        self._reaper: asyncio.Task[None] | None = None

        self._idle = asyncio.Event()
        self._idle.set()
        self._reply: tuple[Result, Block] | None = None
        self._mapped: dict[int, Buffer] = {}
        self._to_forget: list[int] = []
        self._unsent = bytearray()
        self._unsent_fds: list[int] = []
        self._received = bytearray()
        self._received_fd: int | None = None
        self._landing = memoryview(bytearray(2 * INLINE_BYTES))

        with contextlib.ExitStack() as undo:
            self._scratch = tempfile.mkdtemp(prefix=f"{role}-", dir=site.scratch)
            undo.callback(os.rmdir, self._scratch)
            self._transcript = new_transcript()
            undo.callback(os.close, self._transcript)
            self._socket, theirs = socket.socketpair()
            undo.enter_context(self._socket)
            with theirs:
                self._process = self._spawn(theirs.fileno(), site)
            undo.pop_all()
        self.pid = self._process.pid
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket.fileno(), self._receive)

    def _spawn(self, channel: int, site: Site) -> subprocess.Popen[bytes]:
        start = {
            "role": self.role,
            "parent": os.getpid(),
            "channel": channel,
            "readable": list(map(str, site.readable)),
        }
        environment = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
        environment |= dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), self._scratch)
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        return subprocess.Popen(
            [sys.executable, "-P", "-Wignore", "-Xutf8", "-m", "gpujobs_workers.child", json.dumps(start)],
            stdin=subprocess.DEVNULL,
            stdout=self._transcript,
            stderr=self._transcript,
            pass_fds=[channel],
            cwd=self._scratch,
            env=environment,
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        return self._reaper is None

    async def call(self, request: Request, blocks: Sequence[Block] = ()) -> tuple[Result, Block]:
        """Raises `Exit` if the worker ends first. However this returns, the worker has finished with the blocks."""
        if not self.alive:
            raise await asyncio.shield(self.exited)
        self._idle.clear()
        self._send(Call(request, [self._describe(block) for block in blocks]))
        try:
            await self._idle.wait()
        except asyncio.CancelledError:
            # Most calls are about to finish anyway, and a new worker would keep everybody waiting.
            cause = WorkerLost("the worker was stopped because its job's caller hung up")
            deadline = self._loop.call_later(_GRACE_S, self.kill, cause)
            await self._idle.wait()
            deadline.cancel()
            if self._reply and isinstance(self._reply[1], Buffer):
                self._reply[1].release()
            self._reply = None
            raise
        reply, self._reply = self._reply, None
        if reply is None:
            raise self.exited.result()
        return reply

    def kill(self, cause: Error | None, *, call_unread: bool = False) -> None:
        """A running kernel cannot be interrupted, so the process has to go, and anything that it started."""
        if self.alive:
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._reaper = self._loop.create_task(self._reap(cause, call_unread))

    async def _reap(self, cause: Error | None, call_unread: bool) -> None:
        give_up = self._loop.time() + _REAP_S  # A process can be stuck in a driver for good.
        while self._process.poll() is None and self._loop.time() < give_up:
            await asyncio.sleep(0.002)
        for buffer in self._mapped.values():
            buffer.on_close.discard(self._forget)
        self._mapped.clear()
        self._socket.close()
        transcript = take_transcript(self._transcript).replace(self._scratch, "")
        os.close(self._transcript)
        end = Exit(self._process.returncode, transcript, cause, call_unread)
        if self.on_exit:
            self.on_exit(end)
        self.exited.set_result(end)
        self._idle.set()
        await asyncio.to_thread(shutil.rmtree, self._scratch, ignore_errors=True)

    def _describe(self, block: Block) -> bytes | Shared:
        if not isinstance(block, Buffer):
            return bytes(block)
        if block.id not in self._mapped:
            self._mapped[block.id] = block
            self._unsent_fds.append(block.fd)
            block.on_close.add(self._forget)
        return Shared(block.id, block.size, reused=block.pool is not None)

    def _forget(self, buffer_id: int) -> None:
        del self._mapped[buffer_id]
        self._to_forget.append(buffer_id)
        # Nothing may be sent behind a call: at a death, unread bytes have to mean that the call never started.
        if self._idle.is_set():
            self._send_forgotten()

    def _send_forgotten(self) -> None:
        if self._to_forget and self.alive:
            ids, self._to_forget = self._to_forget, []
            self._send(Forget(ids))

    def _send(self, message: Call | Forget) -> None:
        self._unsent += frame(message)
        self._flush()
        if self._unsent and self.alive:
            self._loop.add_writer(self._socket.fileno(), self._writable)

    def _writable(self) -> None:
        self._flush()
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())

    def _flush(self) -> None:
        try:
            if self._unsent_fds:
                sent = socket.send_fds(self._socket, [self._unsent], self._unsent_fds)
                self._unsent_fds = []
            else:
                sent = self._socket.send(self._unsent)
            del self._unsent[:sent]
        except BlockingIOError:
            pass
        except OSError:
            self.kill(None, call_unread=True)

    def _receive(self) -> None:
        try:
            # Descriptors that there is no room for are closed by the kernel.
            room = socket.CMSG_LEN(4) if self.role == "converter" else 0
            size, ancillary, _, _ = self._socket.recvmsg_into([self._landing], room, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return
        except ConnectionResetError:  # Linux's way of saying that the peer left data unread.
            self.kill(None, call_unread=True)
            return
        if not size:
            self.kill(None)
            return
        for _, _, descriptor in ancillary:
            self._received_fd = int.from_bytes(descriptor, sys.byteorder)
        self._received += self._landing[:size]
        try:
            self._parse()
        except (ValueError, msgspec.DecodeError, OSError) as error:
            self.kill(WorkerLost(f"the worker sent a reply that makes no sense: {error}"))

    def _parse(self) -> None:
        if len(self._received) < LENGTH.size:
            return
        [length] = LENGTH.unpack_from(self._received)
        if self._idle.is_set() or (self.role == "user" and length > _LONGEST_USER_REPLY):
            raise ValueError(f"{length:,} bytes were not expected")
        if len(self._received) < LENGTH.size + length:
            return
        received, self._received = self._received, bytearray()
        fd, self._received_fd = self._received_fd, None
        reply = _decoder.decode(memoryview(received)[LENGTH.size :])
        self._reply = reply.result, reply.data if fd is None else Buffer(fd)
        self._idle.set()
        self._send_forgotten()
