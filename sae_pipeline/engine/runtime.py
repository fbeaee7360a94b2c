"""What a stage needs from whoever runs it. Nothing here can change a stage's result."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

Lease = Callable[[int], AbstractContextManager[list[str]]]
"""Holds that many devices, or all for 0, and gives their torch names."""
_CGROUP = Path("/sys/fs/cgroup")
_LEAST_SECONDS_TO_ESTIMATE, _STEADY = 5, 1.5


def _cgroup_limits(name: str) -> Iterator[list[int]]:
    """That file's numbers in this process's control group and in each above it, where they set a limit."""
    with suppress(OSError):
        own = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        for folder in {Path(own), *Path(own).parents}:
            with suppress(OSError, ValueError):
                yield list(map(int, (_CGROUP / folder / name).read_text().split()))


def available_cores() -> int:
    """Within a container's CPU quota, which the affinity does not show."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    older = zip(_cgroup_limits("cpu/cpu.cfs_quota_us"), _cgroup_limits("cpu/cpu.cfs_period_us"), strict=False)
    quotas = [*_cgroup_limits("cpu.max"), *(quota + period for quota, period in older)]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def host_memory() -> int:
    """Within a container's or a Slurm job's limit."""
    limits = [*_cgroup_limits("memory.max"), *_cgroup_limits("memory/memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for (limit,) in limits)])


@dataclass(frozen=True)
class Runtime:
    log: logging.Logger = field(default_factory=lambda: logging.getLogger("sae_pipeline"))
    workers: int = field(default_factory=available_cores)
    force: bool = False
    """Build again from nothing, even when up to date."""
    lease: Lease = lambda count: nullcontext(["cpu"] * max(count, 1))
    observe: Callable[[Mapping[str, float]], None] = lambda values: None
    """Receives training metrics while a run lasts."""
    observe_asset: Callable[[str, Mapping[str, float]], None] | None = None
    """The same by asset key, for a step that trains several."""

    def about(self, key: str) -> "Runtime":
        return replace(self, observe=partial(self.observe_asset, key)) if self.observe_asset else self


class Progress:
    """Logs the share done, and the time left once the rate is steady, in lines that suit a terminal and a run log."""

    def __init__(self, log: logging.Logger, task: str, total: int, noun: str, done: int = 0, every: float = 10) -> None:
        self._log, self._task, self._total, self._noun, self._every = log, task, total, noun, every
        self._done, self._next_report = done, time.monotonic() + min(every, 2)
        self._marks: list[tuple[float, int]] = []
        """When how much was done, ever more thinly. What comes before the first is loading and compiling."""

    def track(self, things: Iterable[Any]) -> Iterator[Any]:
        for thing in things:
            yield thing
            self.advance()

    def advance(self, amount: int = 1) -> None:
        if not amount:
            return
        self._done += amount
        now, marks = time.monotonic(), self._marks
        if not marks or now - marks[-1][0] >= max((now - marks[0][0]) / 16, 0.1):
            marks.append((now, self._done))
        if now < self._next_report:
            return
        self._next_report = now + self._every
        line = f"{self._task}: {min(self._done / max(self._total, 1), 1):.0%} of {self._counted(self._total)}"
        if rate := self._steady_rate(now):
            left = format_duration(max(self._total - self._done, 0) / rate)
            line += f", {self._counted(rate)}/s, about {left} left"
        self._log.info(line)

    def _counted(self, amount: float) -> str:
        if self._noun == "bytes":
            return format_bytes(amount)
        return f"{amount:.2g} {self._noun}" if amount < 10 else f"{amount:,.0f} {self._noun}"

    def _steady_rate(self, now: float) -> float | None:
        """Of the last two thirds of the time, if the two agree."""
        span = now - self._marks[0][0]
        if span < _LEAST_SECONDS_TO_ESTIMATE:
            return None
        (first, at_first), (second, at_second) = (
            max(mark for mark in self._marks if mark[0] <= now - share * span) for share in (2 / 3, 1 / 3)
        )
        if first == second:
            return None
        rates = (at_second - at_first) / (second - first), (self._done - at_second) / (now - second)
        return (self._done - at_first) / (now - first) if max(rates) <= _STEADY * min(rates) else None


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
