"""The terms that lanes work on: the service's, and each job's."""

from dataclasses import dataclass

from gpujobs_workers.spawn import Site


@dataclass(frozen=True)
class Policy:
    site: Site
    max_queued: int
    start_timeout_s: float
    idle_s: float
    """How long a worker that is started on demand stays when it has nothing to do."""
    build_memory_bytes: int


@dataclass(slots=True)
class Budget:
    """A job's time, spent across all the calls made for it."""

    timeout_s: float
    queue_timeout_s: float | None = None
    queued_s: float = 0
    worked_s: float = 0
    build_s: float = 0
    """The part of `worked_s` that went on building."""
