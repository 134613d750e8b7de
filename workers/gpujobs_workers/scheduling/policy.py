"""The terms that lanes work on: the service's, and each job's."""

from collections.abc import Callable
from dataclasses import dataclass

from gpujobs_workers.ipc.messages import RunResult
from gpujobs_workers.process.spawn import Site


@dataclass(frozen=True)
class Policy:
    site: Site
    max_queued: int
    """Of one owner's."""
    start_timeout_s: float
    idle_s: float
    """How long a worker that is started on demand stays when it has nothing to do."""
    build_memory_bytes: int
    model_cache_bytes: int
    health_interval_s: float


@dataclass(slots=True)
class Budget:
    """A job's time, spent across all the calls made for it."""

    timeout_s: float
    queue_timeout_s: float | None = None
    owner: str = ""
    """Whose turns it takes. The service's own work has turns too."""
    on_work: Callable[[], None] | None = None
    queued_s: float = 0
    is_overdue: bool = False
    """It has been waiting elsewhere, while its owner's later jobs joined the queue."""
    worked_s: float = 0
    build_s: float = 0
    """The part of `worked_s` that went on building."""
    ran: RunResult | None = None
    """What a run that failed had reported by then."""

    def count_building(self, ran: RunResult | None) -> None:
        """As much as the worker says, if that can be true."""
        if ran and ran.build_s <= self.worked_s - self.build_s:
            self.build_s += ran.build_s
