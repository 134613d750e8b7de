"""The data directory, which one service holds at a time."""

import fcntl
import shutil
import sqlite3
from pathlib import Path

# Each entry takes the database one version further. Released entries never change.
_MIGRATIONS = (
    """
    CREATE TABLE devices (
        node TEXT NOT NULL, backend TEXT NOT NULL, identity TEXT NOT NULL, number INTEGER NOT NULL,
        PRIMARY KEY (node, backend, identity), UNIQUE (backend, number)
    );
    """,
)

_THIS_NODE = ""  # Not the host name, which a container changes at every start.


class StoreError(Exception):
    pass


class Store:
    def __init__(self, directory: Path) -> None:
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (directory / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._database = sqlite3.connect(directory / "gpujobs.sqlite")
            self._migrate(directory)
            self.scratch = directory / "worker-scratch"
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir(exist_ok=True)
        except BlockingIOError:
            raise StoreError(f"another service is using {directory}; give this one its own --data-dir") from None
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot use {directory} as the data directory: {error}") from None

    def close(self) -> None:
        self._database.close()
        self._lock.close()

    def device_number(self, backend: str, identity: str) -> int:
        """The index in a device's id: the same as last time, or else one that was never given out."""
        with self._database as database:
            key = _THIS_NODE, backend, identity
            database.execute(
                "INSERT OR IGNORE INTO devices SELECT ?, ?, ?, COALESCE(MAX(number) + 1, 0) "
                "FROM devices WHERE backend = ?",
                (*key, backend),
            )
            query = "SELECT number FROM devices WHERE (node, backend, identity) = (?, ?, ?)"
            return int(database.execute(query, key).fetchone()[0])

    def _migrate(self, directory: Path) -> None:
        self._database.execute("PRAGMA journal_mode = WAL")
        [version] = self._database.execute("PRAGMA user_version").fetchone()
        if version > len(_MIGRATIONS):
            raise StoreError(
                f"{directory} is in format {version}, from a later gpujobs; this one reads up to {len(_MIGRATIONS)}"
            )
        for number, migration in enumerate(_MIGRATIONS[version:], version + 1):
            self._database.executescript(f"BEGIN; {migration} PRAGMA user_version = {number}; COMMIT;")
