"""The limit on requests in flight, and the priority at which a request's work is scheduled."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from werkzeug.exceptions import TooManyRequests

from nmtcore.inference.jobs import Job, JobItem
from torchnmt.runtime.scheduler import get_scheduler

# In tokens * rows: about five sentences in the default search. More would slow the batch's other sentences.
MAX_FOREGROUND_COST = 320


class RequestLimiter:
    """Admits up to `max_requests` at once. `retry_after` is the header of a rejection, in seconds."""

    def __init__(self, max_requests: int, retry_after: int) -> None:
        self._max_requests = max_requests
        self._retry_after = retry_after
        self._lock = threading.Lock()
        self.request_count = 0

    @contextlib.contextmanager
    def admit_request(self) -> Iterator[None]:
        """Count a request as in flight, or raise TooManyRequests (429)."""
        with self._lock:
            if self.request_count >= self._max_requests:
                raise TooManyRequests("the server is busy; try again", retry_after=self._retry_after)
            self.request_count += 1
        try:
            yield
        finally:
            with self._lock:
                self.request_count -= 1


@dataclasses.dataclass(frozen=True)
class RequestRunner:
    """The Runner of one request. Costly jobs go to background workers, which the OS preempts."""

    is_disconnected: Callable[[], bool] | None
    on_batch: Callable[[int], object]

    def __call__(self, job: Job, items: Sequence[JobItem]) -> list[Any]:
        if self.is_disconnected and self.is_disconnected():
            raise CancelledError
        cost = sum(map(job.get_length, items)) * job.rows_per_item
        scheduler = get_scheduler(job.engine.workers, is_background=cost > MAX_FOREGROUND_COST)
        return scheduler.run(job, items, is_cancelled=self.is_disconnected, on_batch=self.on_batch)
