"""How much memory a job may take."""

import contextlib
from pathlib import Path

import psutil


def available_memory() -> int:
    """In bytes. A container's limit counts, which the operating system's own figure leaves out."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # not Linux, or no limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available
