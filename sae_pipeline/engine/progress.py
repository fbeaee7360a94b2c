"""Progress lines that suit both a terminal and a run's log, and amounts as people read them."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rich import filesize
from tqdm import tqdm

_SHARE_DONE = "{desc}: {percentage:.0f}% of {total_fmt}{unit}"
_TIME_LEFT = ", {rate_noinv_fmt}, about {remaining} left"
_LEAST_SECONDS_TO_ESTIMATE = 5
_STEADY = 1.5
"""Two rates agree if they are within this factor."""


class _Mark(NamedTuple):
    time: float
    done: int


class Progress:
    """Logs the share done, and the time left once the rate is steady."""

    def __init__(self, log: logging.Logger, task: str, total: int, noun: str, done: int = 0, every: float = 10) -> None:
        self._log = log
        self._task = task
        self._total = max(total, 1)
        self._noun = noun
        self._every = every
        self._done = done
        self._next_report = time.monotonic() + min(every, 2)
        self._marks: list[_Mark] = []
        """When how much was done, ever more thinly. What comes before the first is loading and compiling."""

    def track(self, things: Iterable[Any]) -> Iterator[Any]:
        for thing in things:
            yield thing
            self.advance()

    def advance(self, amount: int = 1) -> None:
        if not amount:
            return
        self._done += amount
        now = time.monotonic()
        marks = self._marks
        if not marks or now - marks[-1].time >= max((now - marks[0].time) / 16, 0.1):
            marks.append(_Mark(now, self._done))
        if now >= self._next_report:
            self._next_report = now + self._every
            self._log.info(progress_line(self._task, self._done, self._total, self._noun, self._steady_rate(now)))

    def _steady_rate(self, now: float) -> float | None:
        """The rate in the last two thirds of the time, if the two agree.

        tqdm's own running mean is far off after a model has loaded, or the kernels have compiled.
        """
        span = now - self._marks[0].time
        if span < _LEAST_SECONDS_TO_ESTIMATE:
            return None
        first = max(mark for mark in self._marks if mark.time <= now - span * 2 / 3)
        second = max(mark for mark in self._marks if mark.time <= now - span / 3)
        if first == second:
            return None
        earlier_rate = (second.done - first.done) / (second.time - first.time)
        later_rate = (self._done - second.done) / (now - second.time)
        if max(earlier_rate, later_rate) > _STEADY * min(earlier_rate, later_rate):
            return None
        return (self._done - first.done) / (now - first.time)


def progress_line(task: str, done: float, total: int, noun: str, rate: float | None) -> str:
    line = tqdm.format_meter(
        min(done, total),
        total,
        elapsed=0,
        prefix=task,
        unit="B" if noun == "bytes" else f" {noun}",
        unit_scale=total >= 10_000,
        rate=rate,
        bar_format=_SHARE_DONE + _TIME_LEFT if rate else _SHARE_DONE,
    )
    return " ".join(line.split())  # tqdm pads its figures


def format_duration(seconds: float) -> str:
    """For an estimate, which is no better than its first two digits."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def format_bytes(size: float) -> str:
    return filesize.decimal(round(size))
