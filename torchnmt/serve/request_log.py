"""One log line for each request. It has no client-supplied value except a validated request id."""

import http
import logging
import os
import random
import re
import time
from collections.abc import Sequence

from nmtcore.languages import Direction

LOGGER = logging.getLogger("torchnmt.serve.requests")
REQUEST_ID_HEADER = "X-Request-ID"

_REQUEST_ID = re.compile(r"[A-Za-z0-9._:+/=-]{1,128}")
_METHODS = frozenset(method.value for method in http.HTTPMethod)
_RNG = random.Random()  # Unlike `os.urandom`, it does not release the GIL.


class RequestRecord:
    """The log line's fields. The handler sets `directions` and `character_count` once it knows them."""

    __slots__ = ("_start_time", "character_count", "directions", "request_id")

    def __init__(self, requested_id: str | None) -> None:
        self._start_time = time.perf_counter()
        # Forked processes share the state of `_RNG`, so the process id makes their ids differ.
        self.request_id = (
            requested_id
            if requested_id and _REQUEST_ID.fullmatch(requested_id)
            else f"{_RNG.getrandbits(64) ^ os.getpid():016x}"
        )
        self.directions: Sequence[Direction] = ()
        self.character_count = 0

    def get_elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def write(self, method: str, route: str, status: int, seconds: float) -> None:
        if not LOGGER.isEnabledFor(logging.INFO):
            return
        directions = ",".join([f"{source}:{target}" for source, target in self.directions])
        message = (
            f"id={self.request_id} method={method if method in _METHODS else 'other'} route={route} "
            f"status={status} duration_ms={1000 * seconds:.1f} direction={directions or '-'} "
            f"characters={self.character_count}"
        )
        # `LOGGER.info` would also walk the stack to find its caller.
        LOGGER.handle(LOGGER.makeRecord(LOGGER.name, logging.INFO, "", 0, message, (), None))
