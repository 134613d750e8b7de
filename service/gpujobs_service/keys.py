"""API keys. A key's name is the owner of whatever is made with it."""

import hashlib
import os
import secrets

from starlette.types import ASGIApp, Receive, Scope, Send

from gpujobs._errors import Unauthorized
from gpujobs_service.problems import problem_response
from gpujobs_service.settings import Settings

SOLE_OWNER = "default"
"""Without keys, everything is this one's. So is a key of this name."""

_OWNER = "gpujobs.owner"
PUBLIC = ("/", "/health", "/health/live", "/v2/health/live", "/v2/health/ready", "/docs", "/openapi.json")
_PUBLIC_FOLDERS = ("/page/", "/static-offline-docs/")


def owner_of(scope: Scope) -> str:
    owner: str = scope.get(_OWNER, SOLE_OWNER)
    return owner


def is_stranger(scope: Scope) -> bool:
    """Whether there are keys, and the request has none. It can only be on a public route."""
    return not owner_of(scope)


def load_keys(settings: Settings) -> dict[bytes, str]:
    """Names by the digests of their secrets. Of a key that is made here, only the digest is kept."""
    if settings.api_keys or not settings.make_key:
        return {_digest(secret.encode()): name for secret, name in settings.api_keys.items()}
    file = settings.data_dir / "key.sha256"
    if not file.exists():
        secret = secrets.token_urlsafe(24)
        with (draft := file.with_suffix(".new")).open("wb") as written:
            written.write(_digest(secret.encode()))
            written.flush()
            os.fsync(written.fileno())
        print(f"Your API key, which is not shown again: {secret}", flush=True)
        draft.rename(file)
    return {file.read_bytes(): SOLE_OWNER}


class RequireKey:
    """A browser adds no bearer token by itself, so with keys it does not matter where a request comes from."""

    def __init__(self, app: ASGIApp, keys: dict[bytes, str]) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, secret = dict(scope["headers"]).get(b"authorization", b"").strip().partition(b" ")
        scope[_OWNER] = self._keys.get(_digest(secret.strip()), "") if scheme.lower() == b"bearer" else ""
        if scope[_OWNER] or scope["path"] in PUBLIC or scope["path"].startswith(_PUBLIC_FOLDERS):
            await self._app(scope, receive, send)
        else:
            fault = "this key is not known" if scheme.lower() == b"bearer" else "the request has no key"
            await problem_response(Unauthorized(f"{fault}; send Authorization: Bearer SECRET"))(scope, receive, send)


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).hexdigest().encode()
