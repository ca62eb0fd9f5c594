"""glibc malloc tuning that speeds up training and inference on a CPU."""

import ctypes
import os
import platform
import time

# mallopt parameters, from glibc's malloc.h
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_TRIM_INTERVAL_SECONDS = 60  # Trimmed pages cause page faults when they are reused.


def configure_allocator(one_arena: bool = True) -> None:
    """Make malloc retain freed memory, process-wide. Call this before the framework starts its threads.

    Each step reallocates its large arrays. By default glibc returns such blocks to the OS when they are
    freed, and the resulting page faults took up to a quarter of the run time.

    Use `one_arena=True` for training: only the main arena holds blocks above 64 MiB. Use False for
    decoding, whose threads allocate many small arrays and would contend for that arena's lock.
    The user's MALLOC_* or GLIBC_TUNABLES variables take precedence.
    """
    has_user_settings = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not has_user_settings:
        mallopt = ctypes.CDLL(None).mallopt
        if one_arena:
            mallopt(_M_ARENA_MAX, 1)
        else:
            mallopt(_M_TOP_PAD, 1 << 26)  # Non-main arenas then retain their empty heaps.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def trim_heap() -> None:
    """Return glibc's free memory to the OS."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class HeapTrimmer:
    """Calls malloc_trim periodically, because fragmentation keeps growing the heap of a long run."""

    def __init__(self) -> None:
        self._last_trim_time = time.monotonic()

    def trim_if_due(self) -> None:
        if time.monotonic() - self._last_trim_time > _TRIM_INTERVAL_SECONDS:
            trim_heap()
            self._last_trim_time = time.monotonic()
