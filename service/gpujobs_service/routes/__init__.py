"""The routes, and what they share. Each finds the service in its application's state."""

import re
from collections.abc import AsyncIterator
from typing import Annotated, Any, cast

from fastapi import Depends, Path
from starlette.requests import Request

from gpujobs._errors import InvalidJob, brief, suggest
from gpujobs._schema import ID_PATTERN
from gpujobs._wire.answer import Media
from gpujobs_service.keys import owner_of
from gpujobs_service.problems import described
from gpujobs_service.service import Service
from gpujobs_service.spool import Spool
from gpujobs_service.store.database import Key
from gpujobs_workers.buffers import Holdings

BINARY = {"schema": {"type": "string", "format": "binary"}}
BAD_BODY = described(
    status_408="The body stopped arriving.",
    status_429="Other requests hold the memory.",
    status_400="The body cannot be parsed.",
    status_413="It is past a limit.",
    status_415="The body's type is not one of these.",
)


def service_of(request: Request) -> Service:
    return cast(Service, request.app.state.service)


def spool_of(request: Request) -> Spool:
    return cast(Spool, request.app.state.spool)


def check_id(text: str) -> None:
    if not re.fullmatch(ID_PATTERN, text):
        raise InvalidJob(f"got {brief(text)}, but an id matches {ID_PATTERN}", field="id")


def refuse_unknown(request: Request, known: set[str]) -> None:
    for name in request.query_params.keys() - known:
        raise InvalidJob(f"unknown parameter; {suggest(name, known)}", field=name[:128])


def tensor_responses() -> dict[int | str, dict[str, Any]]:
    as_json = {"schema": {"type": "object", "description": "With `dtype`, `shape`, and `data` or `base64`."}}
    content = {Media.NPY: BINARY, Media.JSON: as_json, Media.RAW: BINARY}
    return {200: {"description": "The values. `Accept` chooses the format.", "content": content}} | described(
        status_406=".npy lacks bfloat16.",
        status_413="Too many for lists.",
        status_422="No such encoding.",
        status_429="Other requests hold the memory.",
    )


def json_body(schema: str, example: Any, **others: Any) -> dict[str, Any]:
    """Routes read their own bodies, so FastAPI has to be told of them."""
    content = {Media.JSON: {"schema": {"$ref": f"#/components/schemas/{schema}"}, "example": example}, **others}
    return {"requestBody": {"required": True, "content": content}}


async def _owner(request: Request) -> str:
    return owner_of(request.scope)


Owner = Annotated[str, Depends(_owner)]


async def _key(owner: Owner, name: Annotated[str, Path(alias="id")]) -> Key:
    return owner, name


Owned = Annotated[Key, Depends(_key)]
"""The caller's thing that has the id in the path."""


async def _holdings(request: Request, owner: Owner) -> AsyncIterator[Holdings]:
    """They last until the answer has been sent."""
    with Holdings(service_of(request).pool, owner, is_for_jobs=False) as holdings:
        yield holdings


Held = Annotated[Holdings, Depends(_holdings)]
