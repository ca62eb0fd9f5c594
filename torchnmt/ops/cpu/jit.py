"""The target CPU, and the decorators that compile kernels for it."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features

# NUMBA_CPU_FEATURES overrides the detected features, as it does for Numba's code generator.
CPU_FEATURES = frozenset((numba.config.CPU_FEATURES or get_host_cpu_features()).split(","))
IS_SUPPORTED = {"+avx2", "+fma", "+f16c"} <= CPU_FEATURES
HAS_AVX512 = {"+avx512f", "+avx512bw", "+avx512vl"} <= CPU_FEATURES
HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in CPU_FEATURES
HAS_BF16 = HAS_AVX512 and "+avx512bf16" in CPU_FEATURES
LANES = 16 if HAS_AVX512 else 8  # float32 values in a vector

# Kernels allocate nothing, so they need no reference counts, and no process compiles Numba's runtime.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
kernel: Any = numba.njit(no_cpython_wrapper=True, **_OPTIONS)  # for a function that only kernels call


class _PackageCache(FunctionCache):
    """Numba's cache notices changes to a function's own file. This one covers its callees' files too."""

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        return *super()._index_key(signature, codegen), hashlib.sha256(sources).hexdigest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Skip Numba's import of its whole compiler, 40 MiB that a cache hit never uses."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):  # A full disk only costs the next process a compilation.
            super().save_overload(signature, result)


def entry_point(function: Callable[..., Any]) -> Any:
    """Compile `function` on its first call from Python. It releases the GIL, and is cached on disk."""
    dispatcher: Any = numba.njit(nogil=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # No cache directory is writable.
        dispatcher._cache = _PackageCache(function)
    return dispatcher
