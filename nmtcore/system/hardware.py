"""Hardware detection that needs neither JAX nor Torch."""

import os
import shutil
from pathlib import Path


def has_nvidia_gpu() -> bool:
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    return Path("/dev/dxg").exists() and shutil.which("nvidia-smi") is not None  # under WSL


def has_cpu_bf16() -> bool:
    cpuinfo_path = Path("/proc/cpuinfo")
    return cpuinfo_path.exists() and "bf16" in cpuinfo_path.read_text()


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
