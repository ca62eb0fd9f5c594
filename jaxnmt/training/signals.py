"""Defers SIGTERM and SIGINT (Ctrl-C), so that training can save a checkpoint before it exits."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def defer_signals() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the received signal's number, or 0. A second Ctrl-C exits at once."""
    received_signal = 0

    def record_signal(signal_number: int, _frame: object) -> None:
        nonlocal received_signal
        received_signal = signal_number
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with contextlib.suppress(OSError):  # Not `log_message`, which is not reentrant.
            os.write(2, b"Stopping once this step is saved\n")

    previous_handlers = {
        signal_number: signal.signal(signal_number, record_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield lambda: received_signal
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
