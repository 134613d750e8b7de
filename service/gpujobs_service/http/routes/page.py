"""The page at `/`. Its files need no key: all that it shows comes from the API, which does."""

from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, Response

from gpujobs.core.errors import NotFound, brief

router = APIRouter(include_in_schema=False)

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    file.name: (file.read_bytes(), media_type)
    for file in (resources.files("gpujobs_service") / "page").iterdir()
    if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
}
# A script that got into this origin could read the key and submit kernels.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


@router.get("/")
async def get_page() -> Response:
    return await get_file("index.html")


@router.get("/page/{name}")
async def get_file(name: str) -> Response:
    if name not in _FILES:
        raise NotFound(f"the page has no file {brief(name)}")
    content, media_type = _FILES[name]
    return Response(content, headers=_HEADERS, media_type=media_type)
