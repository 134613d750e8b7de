"""The routes, and what they share. Each finds the service in its application's state."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, cast

from fastapi import Depends
from starlette.requests import Request

from gpujobs._wire.answer import Media
from gpujobs_service.keys import owner_of
from gpujobs_service.problems import described
from gpujobs_service.service import Service
from gpujobs_workers.buffers import Holdings

BAD_BODY = described(
    status_400="The body cannot be parsed.",
    status_413="It is past a limit.",
    status_415="The body's type is not one of these.",
)


def service_of(request: Request) -> Service:
    return cast(Service, request.app.state.service)


def json_body(schema: str, example: Any, **others: Any) -> dict[str, Any]:
    """Routes read their own bodies, so FastAPI has to be told of them."""
    content = {Media.JSON: {"schema": {"$ref": f"#/components/schemas/{schema}"}, "example": example}, **others}
    return {"requestBody": {"required": True, "content": content}}


async def _owner(request: Request) -> str:
    return owner_of(request.scope)


Owner = Annotated[str, Depends(_owner)]


async def _holdings(request: Request, owner: Owner) -> AsyncIterator[Holdings]:
    """They last until the answer has been sent."""
    with Holdings(service_of(request).pool, owner, is_for_jobs=False) as holdings:
        yield holdings


Held = Annotated[Holdings, Depends(_holdings)]
