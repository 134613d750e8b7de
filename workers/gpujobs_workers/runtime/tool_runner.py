"""Runs NVIDIA's tools for a confined worker, each around a replay of a user's launch.

Such a tool cannot be the worker's child. It reaches its replay through a socket, and a driver that starts needs
sockets too, and its own files in /proc. So the worker starts this runner before it is confined. The commands are fixed
then, and all that the worker can do later is ask for them to be run.

A replay starts as a worker does: Landlock, a context, and seccomp. Only then does it read the user's launch. The tool
has Landlock too, but its rules must cover all of /proc, since the replay inherits them before it has a process id.
So every call that a worker is refused, and every opening of a file, goes through a gate. That shuts for good when the
replay loads its filter, and leaves the tool with only the descriptors that it has.
"""

import concurrent.futures
import contextlib
import errno
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from gpujobs_workers.runtime.confinement import Confinement
from gpujobs_workers.runtime.renames import LEAVE_TO_LINUX

_MOST_OUTPUT_BYTES = 1 << 20
_FOR_STARTING = (f"{sys.prefix}/pyvenv.cfg", "/sbin/ldconfig", "/sbin/ldconfig.real")
"""A replay needs these to start Python, and to find libseccomp. Ubuntu's `ldconfig` runs the last one."""


class Output(NamedTuple):
    stdout: str
    stderr: str


class ToolRunner:
    """Its runs get folders in the working directory, which the worker has to leave before it is confined."""

    def __init__(self, commands: Sequence[list[str]], driver_paths: Sequence[str], *, allow_unconfined: bool) -> None:
        self._count = len(commands)
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        settings = json.dumps([commands, driver_paths, allow_unconfined])
        with theirs:
            self._process = subprocess.Popen([sys.executable, "-P", "-m", __name__, settings], stdin=theirs.fileno())

    def run(self, given: bytes) -> Generator[Output, None, None]:
        """Start all the commands with this input, and yield their outputs in order.

        A replay ends when its input does, so closing the generator stops the rest, and waits for them.
        """
        self._link.send(b"?")
        runs = [socket.recv_fds(self._link, 1, 3)[1] for _ in range(self._count)]
        try:
            if not all(runs):
                raise ConnectionError("the runner has ended")
            for stdin, _, _ in runs:
                with contextlib.suppress(BrokenPipeError), open(stdin, "wb", closefd=False) as pipe:
                    pipe.write(given)
            for _, stdout, stderr in runs:
                with open(stdout, "rb", closefd=False) as pipe:
                    texts = pipe.read(_MOST_OUTPUT_BYTES), os.pread(stderr, _MOST_OUTPUT_BYTES, 0)
                yield Output(*(text.decode(errors="replace") for text in texts))
        finally:
            for run in runs:
                for fd in run:
                    os.close(fd)
            self._link.recv(1)

    def close(self) -> None:
        self._link.close()
        self._process.wait()


def settle_in(folder: str) -> None:
    """Make a folder the place for all of this process's files. It is the one that Landlock will leave writable."""
    os.chdir(folder)
    os.environ.update(dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(Path.cwd())))
    tempfile.tempdir = None


def _serve(link: socket.socket, commands: list[list[str]], driver_paths: list[str], allow_unconfined: bool) -> None:
    while link.recv(1):
        folders = {}
        for command in commands:
            folder = tempfile.mkdtemp(dir=".")  # A tool reads its settings from there, so no other run may write it.
            stdin, to_stdin = os.pipe()
            from_stdout, stdout = os.pipe()
            stderr = os.memfd_create("stderr")
            if not (pid := os.fork()):
                for standard, fd in enumerate((stdin, stdout, stderr)):
                    os.dup2(fd, standard)
                os.closerange(3, os.sysconf("SC_OPEN_MAX"))
                _run(command, folder, driver_paths, allow_unconfined)
            folders[pid] = folder
            socket.send_fds(link, [b"!"], [to_stdin, from_stdout, stderr])
            for fd in (stdin, to_stdin, from_stdout, stdout, stderr):
                os.close(fd)
        for pid, folder in folders.items():
            os.waitpid(pid, 0)
            shutil.rmtree(folder, ignore_errors=True)
        link.send(b".")


def _run(command: list[str], folder: str, driver_paths: list[str], allow_unconfined: bool) -> NoReturn:
    try:
        settle_in(folder)
        confinement = Confinement(
            [*driver_paths, *_FOR_STARTING],
            allow_unconfined=allow_unconfined,
            writable=[Path("/proc")],
            emulates_renames=False,
        )
        rules: concurrent.futures.Future[Any] = concurrent.futures.Future()
        # The thread comes before the filter, or else its own calls would wait for its answers.
        threading.Thread(target=lambda: _keep_gate(rules.result()), daemon=True).start()
        rules.set_result(confinement.refer_calls())
        os.waitpid(os.posix_spawn(command[0], command, os.environ), 0)
    except OSError as error:
        os.write(2, f"it could not be started in confinement: {error}\n".encode())
    finally:
        os._exit(0)


def _keep_gate(rules: Any) -> NoReturn:
    """Let every call through until a process loads a filter, and after that only those of that process, the replay.

    No answer depends on the caller's memory, which could change before Linux reads it.
    """
    import pyseccomp as seccomp

    load, kill = (seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) for name in ("seccomp", "kill"))
    replay_threads = None
    refused = set()
    while True:
        with contextlib.suppress(OSError):  # A signal interrupted the call, so nothing waits for the answer.
            call = rules.receive_notify()
            if replay_threads is None and call.syscall == load:
                # Unlike a process id, this never comes to mean another process.
                replay_threads = os.open(f"/proc/{call.pid}/task", os.O_PATH)
            is_allowed = (
                replay_threads is None
                or os.access(str(call.pid), os.F_OK, dir_fd=replay_threads)
                or (call.syscall == kill and not call.syscall_args[1])  # This only asks whether a process exists.
            )
            if not is_allowed and call.syscall not in refused:  # This may explain why a tool gave up.
                refused.add(call.syscall)
                os.write(2, f"\n@refused system call {call.syscall}\n".encode())
            error, flags = (0, LEAVE_TO_LINUX) if is_allowed else (-errno.EPERM, 0)
            rules.respond_notify(seccomp.NotificationResponse(error=error, flags=flags, id=call.id, val=0))


if __name__ == "__main__":
    _serve(socket.socket(fileno=os.dup(0)), *json.loads(sys.argv[1]))
