"""These helpers let work end before a cancellation goes on, since the cancelled task frees what that work is using."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


async def to_the_end(work: Awaitable[T]) -> T:
    """Wait for the work. A cancellation, however often it comes, is raised only once the work has ended."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])


async def in_thread(function: Callable[..., T], *arguments: object) -> T:
    """Call a blocking function in a thread. A cancellation is raised only once the function has returned."""
    # This waits on a plain future, since a loop that is closing cancels every task.
    return await to_the_end(asyncio.get_running_loop().run_in_executor(None, function, *arguments))


async def uninterrupted(future: asyncio.Future[T]) -> T:
    """Wait for the future's outcome whatever happens. A cancellation takes effect at the task's next wait instead."""
    task = asyncio.current_task()
    assert task is not None
    is_cancelled = False
    while not future.done():
        try:
            with contextlib.suppress(Exception):  # It is raised below.
                await asyncio.shield(future)
        except asyncio.CancelledError:
            is_cancelled |= not future.cancelled()
    if is_cancelled:
        task.uncancel()
        task.cancel()
    return future.result()
