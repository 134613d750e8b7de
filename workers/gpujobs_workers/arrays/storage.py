"""These classes track one array's values, wherever they are."""

import asyncio
from collections.abc import Callable

from gpujobs.core.graph import TensorType
from gpujobs_workers.arrays.host import HostCopy
from gpujobs_workers.devices.local import LocalDevice
from gpujobs_workers.memory.buffers import Handle


class DeviceCopy(Handle):
    """The first `nbytes` of an array, on a device.

    A shared copy is a descriptor, outlives every worker, and may be the only one there is. Any other lives in the
    built-in worker, which makes it again from the host's if need be.
    """

    def __init__(self, device: LocalDevice, nbytes: int, *, shared: bool) -> None:
        super().__init__(None)
        self.device = device
        self.nbytes = nbytes
        self.shared = shared
        self.storage: Storage | None = None


class Storage:
    """One array's values, with all their copies.

    Appending makes `type` grow. A job reads the rows that there were when it was accepted.
    """

    def __init__(self, tensor: TensorType, host: HostCopy | None = None) -> None:
        self.type = tensor
        self.host = host
        self.copies: dict[LocalDevice, DeviceCopy] = {}
        self.holders = 1
        self.on_free: Callable[[], None] | None = None
        self.moving = asyncio.Lock()
        """This lock is held while the array's bytes are moved or added to."""
        self.lost_with: str | None = None
        """The node that had the only copy."""
        self.on_lost: Callable[[], None] | None = None

    def lose(self, node: str) -> None:
        self.lost_with = node
        if self.on_lost:
            self.on_lost()
