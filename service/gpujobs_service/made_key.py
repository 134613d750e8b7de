"""The key that `--make-key` makes, and `gpujobs key`, which shows it.

The service never prints the secret, since its output is usually a log. The secret waits in a private file until the
command has shown it once. From then on only its digest is kept.
"""

import hashlib
import os
import secrets
import shlex
import sys
from pathlib import Path

_DIGEST_FILE = "key.sha256"
_SECRET_FILE = "key.unread"


def digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).hexdigest().encode()


def load_made_key(data_dir: Path) -> bytes:
    """Return the key's digest, making the key if there is none, and say which command shows or replaces it."""
    if not (data_dir / _DIGEST_FILE).exists():
        secret = _new_secret()
        _write(data_dir / _SECRET_FILE, secret, 0o600)
        _write(data_dir / _DIGEST_FILE, digest(secret), 0o644)
    command = f"gpujobs key --data-dir {shlex.quote(str(data_dir))}"
    is_unread = (data_dir / _SECRET_FILE).exists()
    advice = f"To see the API key, run: {command}" if is_unread else f"To replace the API key, run: {command} --new"
    print(f"{advice} (with Compose, after docker compose exec SERVICE)", flush=True)
    return (data_dir / _DIGEST_FILE).read_bytes()


def show_key(data_dir: Path, *, new: bool) -> None:
    """Print the key, or make a new one and print that."""
    try:
        if not (data_dir / _DIGEST_FILE).exists():
            sys.exit(f"gpujobs: {data_dir} has no key; start the service with --make-key, or give its --data-dir")
        if new:
            secret = _new_secret()
            _write(data_dir / _DIGEST_FILE, digest(secret), 0o644)
            print("gpujobs: this key takes the old one's place when the service restarts", file=sys.stderr)
        elif (data_dir / _SECRET_FILE).exists():
            secret = (data_dir / _SECRET_FILE).read_bytes()
        else:
            sys.exit("gpujobs: the key has been shown, and only its digest is kept; --new makes another")
        print(secret.decode(), flush=True)
        (data_dir / _SECRET_FILE).unlink(missing_ok=True)
    except OSError as error:
        sys.exit(f"gpujobs: cannot use {data_dir}: {error.strerror}; run this as the service's user")


def _new_secret() -> bytes:
    return secrets.token_urlsafe(24).encode()


def _write(file: Path, content: bytes, mode: int) -> None:
    """Replace the file in one step, so that a crash leaves the old content or the new."""
    draft = file.with_name(f"{file.name}.new")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    draft.rename(file)
