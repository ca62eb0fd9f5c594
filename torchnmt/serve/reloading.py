"""Replacing the served Deployment from a background thread."""

import gc
import logging
import queue
import threading
import weakref
from collections.abc import Callable

from nmtcore.errors import describe_error
from nmtcore.system.allocator import trim_heap
from torchnmt.serve.deployment import Deployment
from torchnmt.serve.service import Service

RELEASE_INTERVAL_SECONDS = 1  # between checks of whether a replaced Deployment is still in use
_CHECKS_PER_COLLECTION = 10
_LOGGER = logging.getLogger(__name__)


class Reloader:
    """Runs one reload at a time. The reloads that are requested meanwhile are merged into one more."""

    def __init__(self, load_deployment: Callable[[], Deployment]) -> None:
        self._load_deployment = load_deployment
        self._commands = queue.SimpleQueue[None]()  # Its `put` is reentrant, as a signal handler requires.
        self._is_stopping = False
        self._replaced = weakref.WeakSet[Deployment]()
        self._thread: threading.Thread | None = None

    def request_reload(self) -> None:
        """May be called from a signal handler, and before `start`."""
        self._commands.put(None)

    def start(self, service: Service) -> None:
        self._thread = threading.Thread(target=self._run, args=[service], name="torchnmt-reload")
        self._thread.start()

    def stop(self) -> None:
        """Wait for a running reload, because exiting during a Torch call would abort the process."""
        self._is_stopping = True
        self._commands.put(None)
        if self._thread:
            self._thread.join()

    def _run(self, service: Service) -> None:
        needs_release, check_count = False, 0
        while not self._is_stopping:
            try:
                self._commands.get(timeout=RELEASE_INTERVAL_SECONDS if needs_release else None)
            except queue.Empty:
                # A full collection pauses every thread, so it is repeated only rarely. It is needed
                # because a failed request's traceback may hold the Deployment in a reference cycle.
                check_count += 1
                if not self._replaced or check_count % _CHECKS_PER_COLLECTION == 0:
                    gc.collect()
                    trim_heap()
                    needs_release = bool(self._replaced)
                continue
            while not self._commands.empty():
                self._commands.get()
            if not self._is_stopping:
                self._reload(service)
                needs_release = True

    def _reload(self, service: Service) -> None:
        try:
            deployment = self._load_deployment()
            deployment.warm_up()
        except Exception as error:
            cause = describe_error(error)
            _LOGGER.error(
                "Reload failed, so the previous models, glossaries and keys stay in use: %s",
                cause or type(error).__name__,
                exc_info=cause is None,
            )
            return
        self._replaced.add(service.deployment)
        service.deployment = deployment
        _LOGGER.info("Reloaded: %s", "; ".join(deployment.describe_routes()))
