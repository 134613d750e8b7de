"""API keys. A key's name is the owner of whatever is made with it."""

from starlette.types import Scope

from gpujobs_service.http.exchange import Exchange
from gpujobs_service.made_key import digest, load_made_key
from gpujobs_service.settings import Settings

SOLE_OWNER = "default"
"""Without keys, everything is this one's. A key with this name owns the same things."""


def owner_of(scope: Scope) -> str:
    return Exchange.of(scope).owner


def is_stranger(scope: Scope) -> bool:
    """Whether there are keys, and the request has none. It can only be on a public route."""
    return not owner_of(scope)


def load_keys(settings: Settings) -> dict[bytes, str]:
    """Names by the digests of their secrets."""
    if settings.api_keys or not settings.make_key:
        return {digest(secret.encode()): name for secret, name in settings.api_keys.items()}
    return {load_made_key(settings.data_dir): SOLE_OWNER}
