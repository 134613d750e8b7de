"""API keys. A key's name is the owner of whatever is made with it."""

import hashlib
import os
import secrets

from starlette.types import Scope

from gpujobs_service.http.exchange import Exchange
from gpujobs_service.settings import Settings

SOLE_OWNER = "default"
"""Without keys, everything is this one's. A key with this name owns the same things."""


def owner_of(scope: Scope) -> str:
    return Exchange.of(scope).owner


def is_stranger(scope: Scope) -> bool:
    """Whether there are keys, and the request has none. It can only be on a public route."""
    return not owner_of(scope)


def load_keys(settings: Settings) -> dict[bytes, str]:
    """Names by the digests of their secrets. Of a key that is made here, only the digest is kept."""
    if settings.api_keys or not settings.make_key:
        return {digest(secret.encode()): name for secret, name in settings.api_keys.items()}
    file = settings.data_dir / "key.sha256"
    if not file.exists():
        secret = secrets.token_urlsafe(24)
        with (draft := file.with_suffix(".new")).open("wb") as written:
            written.write(digest(secret.encode()))
            written.flush()
            os.fsync(written.fileno())
        print(f"Your API key, which is not shown again: {secret}", flush=True)
        draft.rename(file)
    return {file.read_bytes(): SOLE_OWNER}


def digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).hexdigest().encode()
