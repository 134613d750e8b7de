"""The log: one JSON object a line, written by a thread, so that a slow reader never holds up a job."""

import contextlib
import json
import logging
import logging.handlers
import queue
import time
from datetime import UTC, datetime

_MOST_WAITING = 10_000
_LAST_WORDS_S = 1.0


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat("T", "milliseconds")
        line = {"time": moment, "level": record.levelname.lower(), "message": record.getMessage()}
        return json.dumps(line | getattr(record, "fields", {}))


class _Sender(logging.handlers.QueueHandler):
    def __init__(self) -> None:
        self._waiting: queue.Queue[logging.LogRecord] = queue.Queue(_MOST_WAITING)
        super().__init__(self._waiting)

    def enqueue(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._waiting.put_nowait(record)

    def flush(self) -> None:
        deadline = time.monotonic() + _LAST_WORDS_S
        while self._waiting.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)


def start_logging(level: str) -> None:
    sender, writer = _Sender(), logging.StreamHandler()
    writer.setFormatter(_Json())
    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[sender])
    logging.getLogger("gpujobs").setLevel(level.upper())
    logging.handlers.QueueListener(sender.queue, writer).start()


def flush_log() -> None:
    for handler in logging.getLogger().handlers:
        handler.flush()
