"""The data directory, which one service holds at a time."""

import fcntl
import shutil
import sqlite3
from pathlib import Path

from gpujobs_service.store.arrays import ArrayTable
from gpujobs_service.store.database import MIGRATIONS, Database
from gpujobs_service.store.jobs import JobTable
from gpujobs_service.store.models import ModelTable
from gpujobs_service.store.programs import ProgramTable


class StoreError(Exception):
    pass


class Store:
    def __init__(self, directory: Path) -> None:
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (directory / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            database = self._database = Database(directory / "gpujobs.sqlite")
            if database.version > len(MIGRATIONS):
                later = f"{directory} is in format {database.version}, from a later gpujobs"
                raise StoreError(f"{later}; this one reads up to {len(MIGRATIONS)}")
            database.migrate()
            shutil.rmtree(directory / "worker-scratch", ignore_errors=True)
            folders = [directory / name for name in ("arrays", "jobs", "models", "builds", "worker-scratch")]
            for folder in folders:
                folder.mkdir(exist_ok=True)
        except BlockingIOError:
            raise StoreError(f"another service is using {directory}; give this one its own --data-dir") from None
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot use {directory} as the data directory: {error}") from None
        arrays, jobs, models, self.builds, self.scratch = folders
        self.arrays = ArrayTable(database, arrays)
        self.programs = ProgramTable(database)
        self.models = ModelTable(database, models)
        self.jobs = JobTable(database, jobs)

    def close(self) -> None:
        self._database.close()
        self._lock.close()

    def device_number(self, node: str, backend: str, identity: str) -> int:
        """The index in a device's id: the same as last time, or else one that was never given out."""
        key = node, backend, identity
        adding = (
            "INSERT OR IGNORE INTO devices SELECT ?, ?, ?, COALESCE(MAX(number) + 1, 0) FROM devices WHERE backend = ?"
        )
        self._database.submit(adding, (*key, backend)).result()
        [[number]] = self._database.submit(
            "SELECT number FROM devices WHERE (node, backend, identity) = (?, ?, ?)", key
        ).result()
        return int(number)
