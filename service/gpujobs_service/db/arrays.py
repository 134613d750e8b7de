"""Durable arrays: a row and a .npy file each."""

import json
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gpujobs.core.graph import TensorType
from gpujobs_service.db.database import Database, Key, Transaction
from gpujobs_workers.arrays.host import OnDisk

Row = tuple[TensorType, Path]


class ArrayTable:
    def __init__(self, database: Database, folder: Path) -> None:
        self.folder = folder
        self._database = database

    def load(self) -> dict[Key, Row]:
        return {
            (owner, array_id): (TensorType(dtype, tuple(json.loads(shape))), self.folder / file)
            for owner, array_id, dtype, shape, file in self._database.execute_now("SELECT * FROM arrays")
        }

    def files(self) -> set[Path]:
        return {path for _, path in self.load().values()}

    def undo_interrupted_appends(self, before_cutting: Callable[[Path], None]) -> None:
        for tensor, path in self.load().values():
            if (file := OnDisk(path)).has_more_than(tensor):
                before_cutting(path)
                file.cut_back(tensor)

    async def change(self, changes: Mapping[Key, Row | None], along: Sequence[Transaction] = ()) -> None:
        """In one transaction, with `along`. None makes an array no longer durable."""

        def write(connection: sqlite3.Connection) -> None:
            for key, stored in changes.items():
                if stored is None:
                    connection.execute("DELETE FROM arrays WHERE (owner, id) = (?, ?)", key)
                else:
                    tensor, path = stored
                    row = (*key, tensor.dtype, json.dumps(tensor.shape), path.name)
                    connection.execute("REPLACE INTO arrays VALUES (?, ?, ?, ?, ?)", row)
            for transaction in along:
                transaction(connection)

        if changes or along:
            await self._database.transact(write, frees_space=not along and not any(changes.values()))
