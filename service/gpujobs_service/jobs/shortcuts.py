"""Small jobs that come again and again with other values.

Such a job is quicker to run than to parse, let in, check and queue. So once one has gone the usual way, requests that
differ from it only in the values of their .npy files skip all that, and those that wait together reach the worker
together. They change nothing, so at any trouble or delay they are simply handed over to the usual way, which alone has
errors, deadlines and cancelling.
"""

import asyncio
import functools
import math
import time
from collections import deque
from typing import Any

from msgspec.structs import replace

from gpujobs.core.graph import aligned, pack
from gpujobs.core.wire.answer import Media
from gpujobs.core.wire.npy import split_npy
from gpujobs.core.wire.request import body_format, is_npy
from gpujobs_service.http.body import RequestBody
from gpujobs_service.http.protocol import Repeat
from gpujobs_service.http.responses import rendering_bytes, write_here
from gpujobs_service.jobs.job import Ticket, as_error
from gpujobs_service.jobs.runner import Finished, Job
from gpujobs_service.service import Service
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.memory.buffers import view_of
from gpujobs_workers.scheduling.policy import Budget

_MOST_HEADS, _MOST_WITH_ONE_HEAD = 256, 4
_MOST_FILES = 8
_TURN_S = 0.002
"""The longest job that gets a shortcut, and about how long those that go together may hold the worker."""
_PATIENCE_S = 0.2
_SHORTEST_TIMEOUT_S = 1.0

_Headers = tuple[tuple[int, bytes], ...]
"""Those of a request's .npy files, each with its place in the request."""


class Shortcuts:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.takers: dict[bytes, _Fork] = {}

    def learn(self, head: bytes, upload: RequestBody, job: Job, finished: Finished, media: Media) -> None:
        if not (isinstance(body := upload.body, bytes) and _deserves_one(job, finished, media)):
            return
        if not is_npy(body_format(upload.content_type), view := memoryview(body)):
            return
        if len(files := split_npy(view, self._service.settings)) > _MOST_FILES:
            return
        starts = [0, *[each.end for each in files]]
        headers = tuple((len(head) + at, body[at : each.start]) for at, each in zip(starts, files, strict=False))
        ways = self.takers.setdefault(head, _Fork(len(body))).ways
        if headers not in ways or ways[headers].is_closed:
            ways[headers] = _Shortcut(self._service, job, finished, media)
            _bound(ways, _MOST_WITH_ONE_HEAD)
            _bound(self.takers, _MOST_HEADS)


class _Fork:
    """Requests with one head can still differ in their dtypes and shapes."""

    def __init__(self, body_bytes: int) -> None:
        self.body_bytes = body_bytes
        self.ways: dict[_Headers, _Shortcut] = {}

    def take(self, repeat: Repeat) -> bool:
        for headers, shortcut in self.ways.items():
            for start, header in headers:
                if not repeat.sent.startswith(header, start):
                    break
            else:
                return shortcut.take(repeat)
        return False


def _bound(known: dict[Any, Any], most: int) -> None:
    if len(known) > most:
        del known[next(iter(known))]


def _deserves_one(job: Job, finished: Finished, media: Media) -> bool:
    spec, plan, ticket = finished.spec, finished.plan, job.ticket
    return (
        ticket.budget.worked_s <= _TURN_S
        and not (job.arrays or spec.kept_ids or spec.kernels or spec.models or (ticket.ran and ticket.ran.timed))
        and any(each.id == ticket.device for each in (job.choice.favourites if job.choice else ()))
        and spec.timeout_s >= _SHORTEST_TIMEOUT_S
        and spec.queue_timeout_s is None
        and len(finished.outputs) <= INLINE_BYTES
        and not rendering_bytes(plan.output_types, media, spec.encoding)
    )


class _Shortcut:
    def __init__(self, service: Service, first: Job, finished: Finished, media: Media) -> None:
        assert first.choice is not None
        self.is_closed = False
        self._service = service
        self._choice, self._literals, self._like = first.choice, first.literals, first.ticket
        self._outline, self._plan = finished.spec, finished.plan
        self._media = media
        self._step = aligned(pack(self._plan.output_types)[1])
        self._most_that_fit = INLINE_BYTES // max(self._step, len(first.body), 1)
        self._pace_s = first.ticket.budget.worked_s
        self._waiting: deque[Repeat] = deque()
        self._runners: set[asyncio.Task[None]] = set()
        """One for each device that is equally good."""

    def take(self, repeat: Repeat) -> bool:
        if self.is_closed or len(self._waiting) >= self._service.settings.max_queued_jobs:
            return False
        self._waiting.append(repeat)
        if len(self._runners) < len(self._choice.favourites):
            self._runners.add(asyncio.create_task(self._keep_running()))
        return True

    async def _keep_running(self) -> None:
        loop, waiting = asyncio.get_running_loop(), self._waiting
        while waiting:
            share = math.ceil(len(waiting) / len(self._runners))
            count = max(1, min(share, self._most_that_fit, int(_TURN_S / self._pace_s)))
            group = [waiting.popleft() for _ in range(count)]
            late = loop.call_later(group[0].since + _PATIENCE_S - time.monotonic(), self._close, group)
            # With turns of their own. Behind their owner's other jobs they would be late, and become more of those.
            budget = Budget(self._outline.timeout_s, None, f"{self._like.owner} shortcuts")
            plan = replace(self._plan, output_types=self._plan.output_types * count, count=count)
            bodies = b"".join([each.sent[each.start : each.end] for each in group])
            try:
                device = self._choice.best()
                outputs = await device.run_plain(plan, bodies, self._literals, budget)
            except Exception as exception:
                as_error(exception)  # Which logs any that is a fault of the service's own.
                self._close(group)
            else:
                self._pace_s = budget.worked_s = budget.worked_s / count
                # After the next group has been sent, so that the worker does not wait for this.
                loop.call_soon(self._answer, group, device.id, budget, view_of(outputs))
            late.cancel()
        self._runners.discard(asyncio.current_task())

    def _answer(self, group: list[Repeat], device: str, budget: Budget, outputs: memoryview) -> None:
        """They share a ticket, under ids of their own."""
        like = self._like
        ticket = Ticket(like.owner)
        ticket.op, ticket.label, ticket.outputs, ticket.device = like.op, like.label, like.outputs, device
        ticket.since, ticket.budget, ticket.is_running = group[0].since, budget, True
        budget.queued_s = time.monotonic() - ticket.since - budget.worked_s
        ticket.settle(None)
        ticket.end()
        types, media, encoding, ids = self._plan.output_types, self._media, self._outline.encoding, []
        for number, repeat in enumerate(group):
            if repeat.is_waiting:
                ids.append(job_id := ticket.sibling_id(number))
                record = functools.partial(ticket.record, job_id)
                chunks, content_type = write_here(record, types, outputs[number * self._step :], media, encoding)
                fields = f"content-type: {content_type}\r\ngpujobs-job: {job_id}\r\ngpujobs-device: {device}\r\n"
                repeat.answer(fields.encode(), b"".join(chunks))
        self._service.tickets.remember(ticket, ids)
        self._service.metrics.shortcut_jobs += len(ids)

    def _close(self, group: list[Repeat]) -> None:
        self.is_closed = True
        late = [*group, *self._waiting]
        self._waiting.clear()
        for repeat in late:
            repeat.hand_over(is_overdue=True)
