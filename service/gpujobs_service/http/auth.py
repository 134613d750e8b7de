"""Who is let in: whoever has a key, or, if there are none, anything but a web page from elsewhere."""

import re

from starlette.types import ASGIApp, Receive, Scope, Send

from gpujobs.core.errors import Forbidden, Unauthorized, brief
from gpujobs_service.http.errors import problem_response
from gpujobs_service.http.keys import identify, is_stranger
from gpujobs_service.settings import Settings, is_loopback

PUBLIC = ("/", "/health", "/health/live", "/v2/health/live", "/v2/health/ready", "/docs", "/openapi.json")
_PUBLIC_FOLDERS = ("/page/", "/static-offline-docs/")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+?)\.?)(?::\d*)?")
_ADDRESS = re.compile(r"[\d.]+|.*:.*")  # Only a name can be made to point here.


class RequireKey:
    """A browser adds no bearer token by itself, so with keys it does not matter where a request comes from."""

    def __init__(self, app: ASGIApp, keys: dict[bytes, str]) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, secret = dict(scope["headers"]).get(b"authorization", b"").strip().partition(b" ")
        identify(scope, self._keys, secret.strip() if scheme.lower() == b"bearer" else None)
        if not is_stranger(scope) or scope["path"] in PUBLIC or scope["path"].startswith(_PUBLIC_FOLDERS):
            await self._app(scope, receive, send)
        else:
            fault = "this key is not known" if scheme.lower() == b"bearer" else "the request has no key"
            await problem_response(Unauthorized(f"{fault}; send Authorization: Bearer SECRET"))(scope, receive, send)


class SameOrigin:
    """A page on any site can post to localhost, or rename itself to it, and this service runs code."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._allowed = {_name(host.lower()) for host in settings.allowed_hosts}
        self._is_open = not is_loopback(settings.host)
        self._last_good_host: bytes | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(dict(scope["headers"]))
        except Forbidden as error:
            await problem_response(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, headers: dict[bytes, bytes]) -> None:
        host = headers.get(b"host", b"localhost").lower()  # Only HTTP/1.0 omits it, and no browser does.
        if host != self._last_good_host:
            name = _name(host.decode("latin-1"))
            if not (is_loopback(name) or name in self._allowed or (self._is_open and _ADDRESS.fullmatch(name))):
                raise Forbidden(f"the Host is {brief(name)}; if that is this service's name, add it to --allowed-hosts")
            self._last_good_host = host
        origin = headers.get(b"origin")
        if origin is not None and origin.lower().partition(b"://")[2] != host:
            raise Forbidden(f"the request comes from a page at {brief(origin.decode('latin-1'))}, another origin")


def _name(host: str) -> str:
    found = _HOST.fullmatch(host)
    return found[1] or found[2] if found else host
