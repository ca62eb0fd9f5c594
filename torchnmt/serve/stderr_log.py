"""Logging to stderr that never blocks the caller, even if stderr is a pipe that nobody reads."""

import collections
import contextlib
import datetime
import logging
import os
import threading
from collections.abc import Iterator

from torchnmt.serve import request_log

MAX_PENDING_RECORDS = 10_000
WRITE_INTERVAL_SECONDS = 0.1  # Waking the writer for each record would cost a thread switch per request.
CLOSE_TIMEOUT_SECONDS = 1


class BackgroundHandler(logging.Handler):
    """Writes to the file `descriptor` from a thread, and drops records while too many are pending."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._pending = collections.deque[tuple[float | None, str]]()  # a timestamp, if any, and a message
        self._dropped_count = self._reported_count = 0
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, name="torchnmt-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._pending) >= MAX_PENDING_RECORDS:
            self._dropped_count += 1
        elif record.name == request_log.LOGGER.name:
            self._pending.append((record.created, record.msg))
        else:
            try:
                self._pending.append((None, self.format(record)))
            except Exception:  # `handleError` would write to stderr from this thread.
                self._dropped_count += 1

    def _write_pending(self) -> None:
        lines = []
        for _ in range(len(self._pending)):
            timestamp, message = self._pending.popleft()
            if timestamp is not None:
                created = datetime.datetime.fromtimestamp(timestamp, datetime.UTC)
                message = f"{created.isoformat(timespec='milliseconds')} {message}"
            lines.append(f"{message}\n")
        if dropped_count := self._dropped_count - self._reported_count:
            self._reported_count += dropped_count
            lines.append(f"Warning: {dropped_count:,} log lines were dropped, because stderr was not read\n")
        remaining = memoryview("".join(lines).encode(errors="backslashreplace"))
        # Not `sys.stderr`: a thread that blocks there holds a lock, which the interpreter needs at exit.
        with contextlib.suppress(OSError):  # a closed pipe or a full disk
            while remaining:
                remaining = remaining[os.write(self._descriptor, remaining) :]

    def _write_until_closed(self) -> None:
        while not self._closing.wait(WRITE_INTERVAL_SECONDS):
            self._write_pending()
        self._write_pending()

    def close(self) -> None:
        if not self._closing.is_set():  # `logging` calls this again at exit.
            self._closing.set()
            self._writer.join(CLOSE_TIMEOUT_SECONDS)
        super().close()


@contextlib.contextmanager
def log_to_stderr() -> Iterator[None]:
    """Write the server's log, and every library's warnings, to stderr. The settings are process-wide."""
    handler = BackgroundHandler(2)
    logging.getLogger("torchnmt.serve").setLevel(logging.INFO)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It would log each request of a burst.
    logging.captureWarnings(True)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        logging.captureWarnings(False)
        handler.close()
