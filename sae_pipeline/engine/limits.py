"""The cores and the memory that this process may use."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_MEMORY_LIMIT_FILES = ("memory.max", "memory/memory.limit_in_bytes")


def available_cores() -> int:
    """Within the process's affinity and a container's CPU quota."""
    import joblib

    return int(joblib.cpu_count())


def host_memory() -> int:
    """Within a container's or a Slurm job's limit, which psutil does not see."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        own_group = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for group in (own_group, *own_group.parents):
            for name in _MEMORY_LIMIT_FILES:
                with suppress(OSError, ValueError):  # a group with no limit has no such file, or says "max"
                    limits.append(int((_CGROUP / group / name).read_text()))
    return int(min(limits))
