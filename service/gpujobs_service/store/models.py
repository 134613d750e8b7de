"""Stored models: a row and an .onnx file each."""

import logging
from pathlib import Path

import msgspec

from gpujobs._models import Model
from gpujobs_service.store.database import Database, Key

log = logging.getLogger("gpujobs")


class ModelTable:
    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._folder = folder

    def path(self, version: str) -> Path:
        return self._folder / f"{version}.onnx"

    def load(self) -> dict[Key, Model]:
        """Any other file never came to be a model, or has been replaced, and is deleted."""
        rows = self._database.submit("SELECT owner, id, description FROM models").result()
        found = {(owner, model_id): msgspec.json.decode(text, type=Model) for owner, model_id, text in rows}
        for stray in set(self._folder.glob("*.onnx")) - {self.path(model.version) for model in found.values()}:
            stray.unlink()
        for key, model in list(found.items()):
            if not is_whole(path := self.path(model.version), model):
                log.error("the model %r is left out, because %s is missing or cut short", key[1], path)
                del found[key]
        return found

    async def put(self, key: Key, model: Model) -> None:
        await self._database.execute(
            "REPLACE INTO models VALUES (?, ?, ?)", (*key, msgspec.json.encode(model).decode())
        )

    async def delete(self, key: Key) -> None:
        await self._database.execute("DELETE FROM models WHERE (owner, id) = (?, ?)", key)


def is_whole(path: Path, model: Model) -> bool:
    return path.exists() and path.stat().st_size == model.nbytes
