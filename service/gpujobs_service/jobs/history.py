"""The jobs that are known in memory: all that are unfinished, and each key's latest that were simply waited for."""

from collections import defaultdict, deque
from collections.abc import Callable

from gpujobs_service.jobs.job import Job

_REMEMBERED = 1000


class History:
    def __init__(self, on_end: Callable[[Job], None]) -> None:
        self._on_end = on_end
        self._jobs: defaultdict[str, dict[str, Job]] = defaultdict(dict)
        self._finished: defaultdict[str, deque[str]] = defaultdict(deque)

    def find(self, owner: str, job_id: str) -> Job | None:
        return self._jobs[owner].get(job_id)

    def of(self, owner: str) -> list[Job]:
        return list(self._jobs[owner].values())

    def open(self, job: Job) -> None:
        self._jobs[job.owner][job.id] = job

    def close(self, job: Job) -> None:
        """End the job. A durable one is known from the database from here on."""
        job.end()
        self._on_end(job)
        if job.is_durable:
            self.forget(job)
            return
        finished = self._finished[job.owner]
        finished.append(job.id)
        if len(finished) > _REMEMBERED:
            self._jobs[job.owner].pop(finished.popleft(), None)

    def forget(self, job: Job) -> None:
        self._jobs[job.owner].pop(job.id, None)
