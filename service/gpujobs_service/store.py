"""The data directory, which one service holds at a time."""

import asyncio
import fcntl
import json
import shutil
import sqlite3
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gpujobs._errors import StorageFull
from gpujobs._graph import Type
from gpujobs._programs import Language, Program
from gpujobs._records import ProgramRecord, ProgramSummary

# Each entry takes the database one version further. Released entries never change.
_MIGRATIONS = (
    """
    CREATE TABLE devices (
        node TEXT NOT NULL, backend TEXT NOT NULL, identity TEXT NOT NULL, number INTEGER NOT NULL,
        PRIMARY KEY (node, backend, identity), UNIQUE (backend, number)
    );
    """,
    """
    CREATE TABLE arrays (
        owner TEXT NOT NULL, id TEXT NOT NULL, dtype TEXT NOT NULL, shape TEXT NOT NULL, file TEXT NOT NULL,
        PRIMARY KEY (owner, id)
    );
    """,
    """
    CREATE TABLE programs (
        owner TEXT NOT NULL, id TEXT NOT NULL, language TEXT NOT NULL, names TEXT NOT NULL,
        device TEXT NOT NULL, kernels TEXT NOT NULL, log TEXT NOT NULL, settings TEXT NOT NULL, code BLOB NOT NULL,
        PRIMARY KEY (owner, id)
    );
    """,
)

Key = tuple[str, str]
"""An owner, and one of its ids."""
Stored = tuple[Type, Path]

_THIS_NODE = ""  # Not the host name, which a container changes at every start.


class StoreError(Exception):
    pass


class Store:
    def __init__(self, directory: Path) -> None:
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (directory / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._database = sqlite3.connect(directory / "gpujobs.sqlite", check_same_thread=False)
            self._writer = ThreadPoolExecutor(1, "gpujobs-store")
            self.arrays = directory / "arrays"
            self.arrays.mkdir(exist_ok=True)
            self.builds = directory / "builds"
            self.builds.mkdir(exist_ok=True)
            self._migrate(directory)
            self.scratch = directory / "worker-scratch"
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir(exist_ok=True)
        except BlockingIOError:
            raise StoreError(f"another service is using {directory}; give this one its own --data-dir") from None
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot use {directory} as the data directory: {error}") from None

    def close(self) -> None:
        self._writer.shutdown()
        self._database.close()
        self._lock.close()

    def device_number(self, backend: str, identity: str) -> int:
        """The index in a device's id: the same as last time, or else one that was never given out."""
        return self._writer.submit(self._device_number, backend, identity).result()

    def load_arrays(self) -> dict[Key, Stored]:
        """The durable arrays. Any other file was a scratch array's, or never came to be an array, and is deleted."""
        found = {
            (owner, array_id): (Type(dtype, tuple(json.loads(shape))), self.arrays / file)
            for owner, array_id, dtype, shape, file in self._database.execute("SELECT * FROM arrays")
        }
        for stray in set(self.arrays.glob("*.npy")) - {path for _, path in found.values()}:
            stray.unlink()
        return found

    async def change_arrays(self, changes: Mapping[Key, Stored | None]) -> None:
        """In one transaction, which is on disk when this returns. None makes an array no longer durable."""
        if changes:
            try:
                await asyncio.wrap_future(self._writer.submit(self._change_arrays, changes))
            except sqlite3.OperationalError as error:
                raise StorageFull(f"the array could not be recorded: {error}") from None

    def load_programs(self) -> dict[Key, tuple[Language, tuple[str, ...]]]:
        """Each one's language, and the names that it is built with."""
        rows = self._database.execute("SELECT owner, id, language, names FROM programs")
        return {(owner, name): (language, tuple(json.loads(names))) for owner, name, language, names in rows}

    async def put_program(self, key: Key, program: Program, names: Sequence[str], record: ProgramRecord) -> None:
        settings = json.dumps([program.options, program.defines, program.headers])
        built = json.dumps(names), record["device"], json.dumps(record["kernels"]), record["log"]
        row = (*key, program.language, *built, settings, program.code)
        await self._execute("REPLACE INTO programs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    async def delete_program(self, key: Key) -> None:
        await self._execute("DELETE FROM programs WHERE (owner, id) = (?, ?)", key)

    async def program(self, key: Key) -> Program | None:
        query = "SELECT language, code, settings FROM programs WHERE (owner, id) = (?, ?)"
        for language, code, settings in await self._execute(query, key):
            options, defines, headers = json.loads(settings)
            return Program(language, code, tuple(options), tuple(map(tuple, defines)), tuple(map(tuple, headers)))
        return None

    async def program_record(self, key: Key) -> ProgramRecord | None:
        query = "SELECT language, device, kernels, log FROM programs WHERE (owner, id) = (?, ?)"
        for language, device, kernels, log in await self._execute(query, key):
            return ProgramRecord(id=key[1], language=language, device=device, kernels=json.loads(kernels), log=log)
        return None

    async def program_summaries(self, owner: str) -> list[ProgramSummary]:
        query = "SELECT id, language, device, kernels FROM programs WHERE owner = ? ORDER BY rowid"
        return [
            ProgramSummary(id=program_id, language=language, device=device, kernels=json.loads(kernels))
            for program_id, language, device, kernels in await self._execute(query, (owner,))
        ]

    async def _execute(self, statement: str, values: Sequence[object]) -> list[Any]:
        def execute() -> list[Any]:
            with self._database as database:
                return database.execute(statement, values).fetchall()

        try:
            return await asyncio.wrap_future(self._writer.submit(execute))
        except sqlite3.OperationalError as error:
            raise StorageFull(f"the database cannot be used: {error}") from None

    def _change_arrays(self, changes: Mapping[Key, Stored | None]) -> None:
        with self._database as database:
            for key, stored in changes.items():
                if stored is None:
                    database.execute("DELETE FROM arrays WHERE (owner, id) = (?, ?)", key)
                else:
                    tensor, path = stored
                    row = (*key, tensor.dtype, json.dumps(tensor.shape), path.name)
                    database.execute("REPLACE INTO arrays VALUES (?, ?, ?, ?, ?)", row)

    def _device_number(self, backend: str, identity: str) -> int:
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
        self._database.execute("PRAGMA synchronous = FULL")
        [version] = self._database.execute("PRAGMA user_version").fetchone()
        if version > len(_MIGRATIONS):
            raise StoreError(
                f"{directory} is in format {version}, from a later gpujobs; this one reads up to {len(_MIGRATIONS)}"
            )
        for number, migration in enumerate(_MIGRATIONS[version:], version + 1):
            self._database.executescript(f"BEGIN; {migration} PRAGMA user_version = {number}; COMMIT;")
