"""Who is let in: whoever has a key, or, if there are none, the service's own user, except through a web page."""

import os
import re
from typing import Protocol

from gpujobs.core.errors import Forbidden, Unauthorized, brief
from gpujobs_service.http.exchange import Exchange
from gpujobs_service.http.keys import SOLE_OWNER
from gpujobs_service.made_key import digest
from gpujobs_service.settings import Settings, is_loopback

PUBLIC = ("/", "/health", "/health/live", "/v2/health/live", "/v2/health/ready", "/docs", "/openapi.json")
_PUBLIC_FOLDERS = ("/page/", "/static-offline-docs/")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+?)\.?)(?::\d*)?")
_ADDRESS = re.compile(r"[\d.]+|.*:.*")  # Only a name can be made to point here.


class Authenticator(Protocol):
    def __call__(self, exchange: Exchange) -> str:
        """Return the owner that the request acts for, or raise `Error`."""


class RequireKey:
    """A browser adds no bearer token by itself, so with keys it does not matter where a request comes from."""

    def __init__(self, keys: dict[bytes, str]) -> None:
        self._keys = keys

    def __call__(self, exchange: Exchange) -> str:
        scheme, _, secret = exchange.headers.get(b"authorization", b"").strip().partition(b" ")
        has_key = scheme.lower() == b"bearer"
        if has_key and (owner := self._keys.get(digest(secret.strip()))):
            return owner
        if _is_public(exchange.path):
            return ""
        fault = "this key is not known" if has_key else "the request has no key"
        raise Unauthorized(f"{fault}; send Authorization: Bearer SECRET")


class Keyless:
    """Another local user could read and delete everything.

    A page on any site can post to localhost, or rename itself to it, and this service runs code.
    """

    def __init__(self, settings: Settings) -> None:
        self._allowed = {_name(host.lower()) for host in settings.allowed_hosts}
        self._is_open = not is_loopback(settings.host)
        self._users = None if settings.allow_keyless else {0, os.geteuid()}
        self._last_good_host: bytes | None = None

    def __call__(self, exchange: Exchange) -> str:
        headers = exchange.headers
        host = headers.get(b"host", b"localhost").lower()  # Only HTTP/1.0 omits it, and no browser does.
        if host != self._last_good_host:
            name = _name(host.decode("latin-1"))
            if not (is_loopback(name) or name in self._allowed or (self._is_open and _ADDRESS.fullmatch(name))):
                raise Forbidden(f"the Host is {brief(name)}; if that is this service's name, add it to --allowed-hosts")
            self._last_good_host = host
        origin = headers.get(b"origin")
        if origin is not None and origin.lower().partition(b"://")[2] != host:
            raise Forbidden(f"the request comes from a page at {brief(origin.decode('latin-1'))}, another origin")
        if self._users is None or exchange.connection.user in self._users:
            return SOLE_OWNER
        if _is_public(exchange.path):
            return ""
        user = exchange.connection.user
        who = (
            "this system does not say whose connection this is" if user is None else f"this connection is user {user}'s"
        )
        advice = "give the service GPUJOBS_API_KEYS, or --allow-keyless to let everyone in"
        raise Forbidden(f"without keys, only the service's own user is let in, and {who}; {advice}")


def _is_public(path: str) -> bool:
    return path in PUBLIC or path.startswith(_PUBLIC_FOLDERS)


def _name(host: str) -> str:
    found = _HOST.fullmatch(host)
    return found[1] or found[2] if found else host
