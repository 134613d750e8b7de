"""The memory that response bodies are received into."""

import weakref
from collections import deque

import numpy as np

from gpujobs.core.dtypes import Array

_SMALLEST_SPARE_BYTES = 1 << 20
_LARGEST_SPARE_BYTES = 256 << 20


class BodyAllocator:
    """Allocates response bodies, and reuses one large buffer once all the arrays in it have been dropped.

    Touching new memory takes about as long as receiving into it.
    """

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=1)

    def take(self, nbytes: int) -> memoryview:
        if not _SMALLEST_SPARE_BYTES <= nbytes <= _LARGEST_SPARE_BYTES:
            return np.empty(nbytes, np.uint8).data
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        if not nbytes <= len(memory) <= 2 * nbytes:
            memory = np.empty(nbytes + 4096, np.uint8)  # The next response's record may be a little longer.
        lent = np.frombuffer(memory.data, np.uint8, nbytes)
        weakref.finalize(lent, self._spare.append, memory)
        return lent.data
