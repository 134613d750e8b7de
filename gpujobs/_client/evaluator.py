"""Computes recorded values: when they are asked for, and ahead of that while a long program is still being recorded."""

import contextlib
import os
import threading
import weakref
from collections.abc import Coroutine, Sequence, Set
from typing import TYPE_CHECKING, Any

import numpy as np

from gpujobs._client.batches import MOST_STEPS, Batch, batches, pending_steps, with_companions
from gpujobs._client.callers import as_numpys, calling_site
from gpujobs._client.graph import Handle, LazyStep, LazyValue
from gpujobs._client.keeping import SMALL_BYTES, KeepPolicy
from gpujobs._client.scratch import StoredArray
from gpujobs._client.session import BlockingSession
from gpujobs._client.stages import Stage, plan_stage
from gpujobs.core.dtypes import Array
from gpujobs.core.errors import Error, RunFailed
from gpujobs.core.ops import OPS, Op

if TYPE_CHECKING:
    from gpujobs._client.runner import Runner

_NONE: Set[LazyValue] = frozenset()
_STEPS_AHEAD = MOST_STEPS // 2
_MOST_HELD, _LONGEST_BACKLOG = 16, 4096
"""Sending ahead waits while it would have to keep more large values than this, though not for more steps than that."""

Outcome = tuple[Sequence[Array], dict[str, StoredArray]]
"""A job's outputs, and where it has kept the other values."""


class _JobAhead(threading.Thread):
    """A job that runs while the caller goes on. If it fails, its values stay pending, and fail again when asked for."""

    def __init__(self, stage: Stage, runner: "Runner") -> None:
        super().__init__(name="gpujobs-ahead", daemon=True)
        self.stage = stage
        self.outcome: Outcome | None = None
        self.pid = os.getpid()
        self._runner = runner
        self.is_sent = threading.Event()

    def run(self) -> None:
        try:
            with contextlib.suppress(Error):
                self.outcome = self._runner.session.deliver(self._runner.run_stage(self.stage, self.is_sent.set))
        finally:
            self.is_sent.set()


class Evaluator:
    def __init__(self, runner: "Runner") -> None:
        self._runner: Runner = weakref.proxy(runner)
        self._session = runner.session
        self._recent: list[weakref.ref[LazyValue]] = []
        """The results of recent steps, which the caller may still hold."""
        self._writes: weakref.WeakValueDictionary[int, LazyValue] = weakref.WeakValueDictionary()
        """The values that were written to arrays. A failed step undoes all that depend on it, asked for or not."""
        self._backlog = 0
        """About how many of those steps have not been sent."""
        self._due = _STEPS_AHEAD
        self.is_due = False
        """Whether enough steps have gathered to be sent ahead."""
        self._site: object = None
        """Where in the program the last job was sent ahead."""
        self._policy = KeepPolicy()
        self._ahead: _JobAhead | None = None
        self._may_send_ahead = self.can_block

    @property
    def can_block(self) -> bool:
        return isinstance(self._session, BlockingSession)

    def block_on(self, work: Coroutine[Any, Any, Any]) -> Any:
        if not self.can_block:
            work.close()
            raise TypeError("this needs values, which would block the event loop; use `await client.fetch(x)`")
        return self._session.deliver(work)

    def note(self, result: Handle) -> None:
        """Count a recorded step."""
        if self._may_send_ahead:
            self._recent.append(weakref.ref(result.value))
            self._backlog += 1
            self.is_due = self._backlog >= self._due

    def note_write(self, value: LazyValue, previous: LazyValue) -> None:
        value.previous = previous
        self._writes[value.number] = value

    def offer_cut(self, op: Op) -> None:
        """Send the gathered steps ahead, if this is where the last were. A loop's jobs then share one plan."""
        self.is_due = False
        site = calling_site(), op
        if self._may_send_ahead and (self._site in (None, site) or self._backlog >= self._due + _STEPS_AHEAD):
            self._site = site
            self._send_ahead()

    async def fetch(self, values: Sequence[LazyValue]) -> list[Array]:
        """Download values, computing together those that need it."""
        fetched = await self.compute(values, fetched=set(values))
        return [fetched.pop(value) if value in fetched else await self._download(value) for value in values]

    async def compute(
        self, values: Sequence[LazyValue], *, fetched: Set[LazyValue] = _NONE, stored: Set[LazyValue] = _NONE
    ) -> dict[LazyValue, Array]:
        """Run the jobs that compute these values, and return those that were sent back."""
        arrays: dict[LazyValue, Array] = {}
        if any(type(value.source) is LazyStep for value in values):
            self._catch_up()
            for batch in batches(with_companions(pending_steps(values), self._held())):
                stage = await self._plan(batch, fetched, stored)
                try:
                    if stage.steps:  # Another thread may have computed them meanwhile.
                        arrays |= _apply(stage, await self._runner.run_stage(stage))
                except RunFailed as error:
                    writes = [value for reference in self._writes.valuerefs() if (value := reference())]
                    raise _blamed(error, stage, [*values, *writes]) from None
                self._backlog -= len(batch.steps)
            if self._backlog < 0 or not self._held():
                self._restart_count()
                self._site = None
            self._may_send_ahead = self.can_block
        return arrays

    def _held(self) -> list[LazyValue]:
        """Return the recent values that the caller holds and that no job has computed, and forget the others."""
        values = [value for reference in self._recent if (value := reference()) and value.handle()]
        held = [value for value in values if type(value.source) is LazyStep and not value.habit]
        self._recent = list(map(weakref.ref, held))
        return held

    def _restart_count(self) -> None:
        self._recent.clear()
        self._backlog = 0
        self._due = _STEPS_AHEAD
        self.is_due = False

    def _send_ahead(self) -> None:
        values = self._held()
        if sum(value.nbytes > SMALL_BYTES for value in values) > _MOST_HELD and self._backlog < _LONGEST_BACKLOG:
            self._due = self._backlog + _STEPS_AHEAD
            return
        self._restart_count()
        try:
            self._catch_up()
            steps = pending_steps(values)
            for batch in batches(steps, may_leave_some=True):
                self._catch_up()
                if self._may_send_ahead:
                    self._start(self.block_on(self._plan(batch, _NONE, _NONE)))
            self._recent = [reference for step in steps for reference in step.results]
        except Error:
            self._may_send_ahead = False

    def _start(self, stage: Stage) -> None:
        if stage.outputs or stage.kept or stage.writes:
            ahead = _JobAhead(stage, self._runner)
            ahead.start()
            self._ahead = ahead
            ahead.is_sent.wait()  # Beside a busy caller, the thread would wait 5 ms after each of its system calls.

    def _catch_up(self) -> None:
        """Wait for the job that was sent ahead. Only this applies its results, so a program's jobs never vary."""
        ahead, self._ahead = self._ahead, None
        if ahead and ahead.pid == os.getpid():
            ahead.join()
            if ahead.outcome:
                _apply(ahead.stage, ahead.outcome)
            else:
                self._may_send_ahead = False

    async def _plan(self, batch: Batch, fetched: Set[LazyValue], stored: Set[LazyValue]) -> Stage:
        for value in batch.local_inputs:
            if isinstance(value.source, np.ndarray) and value.nbytes > SMALL_BYTES:
                value.source = await self._runner.upload_scratch(value.source)
        return plan_stage(batch, self._policy, fetched, stored)

    async def _download(self, value: LazyValue) -> Array:
        source = value.source
        assert not isinstance(source, LazyStep)
        if not isinstance(source, StoredArray):
            return source.copy()
        array = await self._runner.read_stored(source, value.type)
        if source.version is None and array.nbytes <= SMALL_BYTES:
            value.source = array.copy()
        return array


def _apply(stage: Stage, outcome: Outcome) -> dict[LazyValue, Array]:
    """Give the values that a job has computed their new sources, and return those that it sent back."""
    outputs, places = outcome
    arrays = dict(zip(stage.outputs, outputs, strict=True))
    sources: dict[LazyValue, Any] = {
        value: array.copy() for value, array in arrays.items() if array.nbytes <= SMALL_BYTES
    }
    for value, source in (sources | {value: places[name] for name, value in stage.kept.items()}).items():
        value.source = source
        value.previous = None
    for value in stage.writes:
        value.previous = None
    return arrays


def _blamed(error: RunFailed, stage: Stage, wanted: Sequence[LazyValue]) -> Error:
    """Undo the writes that a failed step spoils, and return the error with the line that recorded the step."""
    if error.step is None:
        return error
    culprit = stage.steps[error.step]
    spoiled = {culprit}
    for step in pending_steps(wanted):
        if not spoiled.isdisjoint(step.awaited):
            spoiled.add(step)
        for value in step.live_results if step in spoiled else ():
            if value.previous:
                undo = LazyStep(OPS["reshape"], [value.previous], {"shape": value.type.shape})
                if spoiled.isdisjoint(undo.awaited):  # In `x[i] += 1`, the array that is added to is itself spoiled.
                    undo.number = step.number
                    undo.results.append(weakref.ref(value))
                    value.source = undo
    error.like = culprit.op.raises or ValueError
    if culprit.line:
        error.reason += f", at {culprit.line}"
    return as_numpys(error)
