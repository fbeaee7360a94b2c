"""The progress of a pass, in which the model and the SAEs take long turns.

A count of trained rows would stand still for a whole round and then jump. So the time of one item in the model and of
one step of each SAE are measured apart, and the share done is that of the whole time that they give.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from logging import Logger

from sae_pipeline.dictionary.training.loop import Run
from sae_pipeline.engine.progress import progress_line

_FIRST_SECONDS = 3
_EVERY_SECONDS = 10


@dataclass
class _Work:
    """Items for one model, or steps of one SAE."""

    total: float
    done: float
    _timed: int = 0
    _seconds: float = 0.0
    _is_warm: bool = False

    def add(self, count: int, seconds: float) -> None:
        """The first time is too long, since it loads kernels, so it stands only until there is a second."""
        self.done += count
        if self._timed and not self._is_warm:
            self._timed, self._seconds, self._is_warm = 0, 0.0, True
        self._timed += count
        self._seconds += seconds

    @property
    def seconds_each(self) -> float | None:
        return self._seconds / self._timed if self._timed else None


class PassProgress:
    def __init__(self, log: Logger, runs: Mapping[str, Run]) -> None:
        """`runs` is the pass's own, from which those that end are removed."""
        self._log = log
        self._runs = runs
        self._rows = max([1, *(run.rows for run in runs.values())])
        self._steps = {key: _Work(run.steps, run.steps_done) for key, run in runs.items()}
        self._items: dict[str, _Work] = {}
        for run in runs.values():
            for name, items in run.streamed_items().items():
                if items > self._items.get(name, _Work(0, 0)).total:
                    self._items[name] = _Work(items, items * run.steps_done / run.steps)
        self._rehearsed: dict[object, float | None] = {}
        self._marked_at = time.monotonic()
        self._next_report = self._marked_at + _FIRST_SECONDS

    def begin_turn(self) -> None:
        """Whatever has happened since the last count, such as loading the model, is not part of any rate."""
        self._marked_at = time.monotonic()

    def computed(self, set_name: str, items: int) -> None:
        self._count(self._items.get(set_name, _Work(0, 0)), items)

    def stepped(self, key: str) -> None:
        self._count(self._steps[key], 1)

    def _count(self, work: _Work, amount: int) -> None:
        now = time.monotonic()
        work.add(amount, now - self._marked_at)
        if now >= self._next_report:
            self._next_report = now + _EVERY_SECONDS
            self._log.info(self._line())
        self.begin_turn()

    def _line(self) -> str:
        paces = [(work, work.seconds_each) for work in self._items.values()]
        paces += [
            (work, self._step_seconds(key))
            for key, work in self._steps.items()
            if key in self._runs or work.seconds_each
        ]
        known = [(work, seconds) for work, seconds in paces if seconds is not None]
        whole = max(sum(work.total * seconds for work, seconds in known), 1e-9)
        spent = sum(min(work.done, work.total) * seconds for work, seconds in known)
        rate = self._rows / whole if len(known) == len(paces) else None
        return progress_line("Training", self._rows * spent / whole, self._rows, "rows", rate)

    def _step_seconds(self, key: str) -> float | None:
        """Until an SAE has had rows, that of a step which it or one like it takes back again."""
        if self._steps[key].seconds_each is not None:
            return self._steps[key].seconds_each
        run = self._runs[key]
        if run.shape not in self._rehearsed:
            self._rehearsed[run.shape] = run.rehearse()
        return self._rehearsed[run.shape]
