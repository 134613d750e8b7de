"""Which local user is at the other end of a loopback connection. Linux tells, as it does `ss`."""

import socket
import struct
from typing import Any

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_TCP_LISTEN = 10
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBxxI2s2s16s16sI8s")
_REPLY = struct.Struct("=xB62xII")
"""The socket's state, its user, and its inode."""


def peer_user(peer: tuple[str, Any], own: tuple[str, Any]) -> int | None:
    """The id of the user whose open socket this is; or None if it is not on this machine, or Linux will not say."""
    family = socket.AF_INET6 if ":" in peer[0] else socket.AF_INET
    try:
        ports = peer[1].to_bytes(2), own[1].to_bytes(2)
        addresses = socket.inet_pton(family, peer[0]), socket.inet_pton(family, own[0])
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, 2**32 - 1, *ports, *addresses, 0, b"\xff" * 8)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + request)
            reply = kernel.recv(4096)
    except OSError:
        return None
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, user, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # A socket that has been closed has no inode, and is reported as root's.
    return int(user) if inode and state != _TCP_LISTEN else None
