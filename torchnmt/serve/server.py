"""The app behind waitress, a production WSGI server. It uses threads and never forks a loaded model."""

import gc
import ipaddress
import logging
import signal
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import waitress
from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.server import BaseWSGIServer

from nmtcore.errors import UserError
from torchnmt.serve.app import build_app
from torchnmt.serve.deployment import Deployment
from torchnmt.serve.metrics import Metrics
from torchnmt.serve.reloading import Reloader
from torchnmt.serve.schema import MAX_REQUEST_BYTES
from torchnmt.serve.service import Service, get_max_long_requests
from torchnmt.serve.stderr_log import log_to_stderr

SPARE_THREADS = 8  # These serve /health and 429 responses while the queue is full.
DRAIN_TIMEOUT_SECONDS = 10  # the time that clients get to read their responses at shutdown
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT
_LOGGER = logging.getLogger(__name__)


def _poll_sockets(sockets: dict[int, Any]) -> None:
    wasyncore.loop(timeout=0.2, use_poll=True, map=sockets, count=1)


def _drain_requests(sockets: dict[int, Any]) -> None:
    """Shut down gracefully. Waitress itself would cancel queued requests and drop unsent responses."""
    deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
    while channels := [channel for channel in sockets.values() if isinstance(channel, HTTPChannel)]:
        for channel in channels:
            if channel.requests:
                deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
            elif channel.request is None:  # A partly received request stays open to get its 503.
                channel.close_when_flushed = True
        if time.monotonic() > deadline:
            return
        _poll_sockets(sockets)


def _listen(app: Any, sockets: dict[int, Any], host: str, port: int, queue: int) -> list[BaseWSGIServer]:
    try:
        waitress.create_server(
            app,
            sockets,
            host=host,
            port=port,
            threads=queue + get_max_long_requests(queue) + SPARE_THREADS,
            connection_limit=max(900, 4 * queue),
            channel_request_lookahead=1,  # Keep reading, to notice a client that disconnects.
            # Up to this size the app returns a JSON error. Above it, waitress rejects the body unread.
            max_request_body_size=4 * MAX_REQUEST_BYTES,
        )
    except (OSError, ValueError) as error:
        raise UserError(f"cannot listen on {host}:{port}: {error}") from None
    return [dispatcher for dispatcher in sockets.values() if isinstance(dispatcher, BaseWSGIServer)]


def _log_addresses(listeners: list[BaseWSGIServer], has_api_keys: bool) -> None:
    for listener in listeners:
        address = listener.effective_host
        if not (has_api_keys or ipaddress.ip_address(address).is_loopback):
            _LOGGER.warning("Warning: other machines can use this server, and it asks for no API key")
        _LOGGER.info(
            "Serving on http://%s:%s", f"[{address}]" if ":" in address else address, listener.effective_port
        )


def serve(
    load_deployment: Callable[[], Deployment],
    host: str,
    port: int,
    queue: int,
    origins: Collection[str],
    search_options: Mapping[str, Any],
) -> None:
    """Serve until SIGTERM or SIGINT. `load_deployment` is called at the start and on each SIGHUP.

    Unlike `create_app`, this installs signal handlers, and configures logging and the interpreter.
    """
    stopping = threading.Event()
    sockets: dict[int, Any] = {}
    reloader = Reloader(load_deployment)
    if hasattr(signal, "SIGHUP"):  # Before loading, because its default action ends the process.
        signal.signal(signal.SIGHUP, lambda *_: reloader.request_reload())

    def handle_stop_signal(*_: object) -> None:
        stopping.set()
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)  # A second signal exits immediately.

    gc.freeze()  # A full collection would scan all of Torch's modules, and pause every request for 0.1 s.
    with log_to_stderr():
        # No local variable refers to the Deployment, so that a reload can release it.
        service = Service(load_deployment(), Metrics(), queue, search_options)
        service.deployment.warm_up()
        _LOGGER.info("\n".join(service.deployment.describe_routes()))
        listeners = _listen(build_app(service, origins, stopping), sockets, host, port, queue)
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, handle_stop_signal)
        _log_addresses(listeners, bool(service.deployment.api_keys))
        reloader.start(service)
        try:
            while not stopping.is_set():
                _poll_sockets(sockets)
            for listener in listeners:
                wasyncore.dispatcher.close(listener)  # `listener.close` would also close the loop's trigger.
            _LOGGER.info("Stopping once the requests in flight are answered")
            _drain_requests(sockets)
        finally:
            reloader.stop()
