"""Process-wide settings, which only the `jaxnmt` command applies. Importing the library changes none.

JAX environment variables that the user has set take precedence.
"""

import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable

from nmtcore.system.hardware import count_usable_cores, has_nvidia_gpu

# With fewer tokens, matrix products at _REFERENCE_WIDTH or below are too small to saturate a core.
_MIN_TOKENS_PER_DEVICE = 1024
_REFERENCE_WIDTH = 256
_MAX_CPU_DEVICES = 4  # Each holds a copy of the weights and of their gradients.


def enable_compilation_cache() -> None:
    import platformdirs

    # JAX reads these when it is imported.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(platformdirs.user_cache_path("jaxnmt") / "compiled")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")


def configure_cpu_devices(batch_tokens: int, width: int) -> None:
    """Split the CPU into 1, 2 or 4 JAX devices: data parallelism synchronises less than a thread pool."""
    import jax

    xla_flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] >= 0 or "host_platform_device" in xla_flags:
        return
    saturated_device_count = batch_tokens * max(1, width // _REFERENCE_WIDTH) // _MIN_TOKENS_PER_DEVICE
    max_device_count = max(1, min(count_usable_cores(), saturated_device_count, _MAX_CPU_DEVICES))
    jax.config.update("jax_num_cpu_devices", 1 << (max_device_count.bit_length() - 1))


def configure_training_allocator() -> None:
    from nmtcore.system.allocator import configure_allocator

    # GPU training gains nothing, and the tokenizer's threads would contend for the single arena.
    if not has_nvidia_gpu():
        configure_allocator()


def create_heap_trimmer() -> Callable[[], None]:
    """Return a function that releases the C heap's free memory, at most once a minute."""
    from nmtcore.system.allocator import HeapTrimmer

    return HeapTrimmer().trim_if_due


@functools.cache  # The hook must be installed only once.
def silence_orbax_errors() -> None:
    """Hide Orbax's tracebacks; `Checkpoints` reports each failure in one message.

    After one read or write fails, Orbax abandons the pending ones, and each would print a traceback.
    """
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", message="coroutine .* was never awaited")
    previous_hook = sys.unraisablehook

    def report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if "Event loop is closed" not in str(unraisable.exc_value):
            previous_hook(unraisable)

    sys.unraisablehook = report_unraisable


def silence_optuna_info() -> None:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
