"""The progress bar for long transfers."""

import sys
from typing import Any, Self

_WORTH_A_BAR_BYTES = 4 << 20
_BAR_AFTER_S = 1


class _HiddenBar:
    """A bar that draws nothing, which saves importing tqdm for a small body."""

    def update(self, nbytes: int) -> None:
        pass

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


HIDDEN_BAR = _HiddenBar()


def progress_bar(title: str, nbytes: int, progress: bool | None) -> Any:
    """Return a bar for one transfer. With `progress=None` it appears after a second, in a terminal or a notebook."""
    if nbytes < _WORTH_A_BAR_BYTES or progress is False:
        return HIDDEN_BAR
    from tqdm import tqdm

    # A notebook's standard error is not a terminal, but it can redraw a line.
    disable = None if progress is None and "ipykernel" not in type(sys.stderr).__module__ else False
    delay = 0 if progress else _BAR_AFTER_S
    return tqdm(desc=title, total=nbytes, unit="B", unit_scale=True, delay=delay, leave=False, disable=disable)
