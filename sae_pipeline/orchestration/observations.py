"""A training's metrics, as observations that Dagster plots."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import dagster as dg

from sae_pipeline.engine.pipeline.stage import Node

_TIME_LEFT = re.compile(r"about ([\w. ]+) left$")
_SHORTEST_GAP_SECONDS = 2
_LONGEST_GAP_SECONDS = 600
_GAP_SHARE = 0.15
"""Of the time so far. Each observation is a table in the run's log, so they thin out as a training goes on."""


class Observer:
    def __init__(self, context: dg.OpExecutionContext, asset_key: Callable[[str], dg.AssetKey]) -> None:
        self._context = context
        self._asset_key = asset_key
        self._time_left: str | None = None
        self._first_at: dict[str, float] = {}
        self._due_at: dict[str, float] = {}
        self._held_back: dict[str, tuple[Node, Mapping[str, float]]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """At the end it gives each asset's last point."""
        self._context.log.addFilter(self._note_time_left)
        try:
            yield
        finally:
            self._context.log.removeFilter(self._note_time_left)
        self._time_left = None
        for node, point in self._held_back.values():
            self._emit(node, point)

    def _note_time_left(self, record: logging.LogRecord) -> bool:
        """From the log, since the progress may be that of another process."""
        found = _TIME_LEFT.search(record.getMessage())
        if found:
            self._time_left = found[1]
        return True

    def observe(self, node: Node, point: Mapping[str, float]) -> None:
        now = time.monotonic()
        if now < self._due_at.get(node.key, now):
            self._held_back[node.key] = (node, point)
            return
        gap = _GAP_SHARE * (now - self._first_at.setdefault(node.key, now))
        self._due_at[node.key] = now + min(max(gap, _SHORTEST_GAP_SECONDS), _LONGEST_GAP_SECONDS)
        self._held_back.pop(node.key, None)
        self._emit(node, point)

    def _emit(self, node: Node, point: Mapping[str, float]) -> None:
        progress = f"step {point['step']:,.0f}" + (f", about {self._time_left} left" if self._time_left else "")
        plotted = {name: float(f"{point[metric]:.4g}") for metric, name in node.plots.items() if metric in point}
        # The progress comes first, since the log cuts a table short.
        observation = dg.AssetObservation(self._asset_key(node.key), metadata={"progress": progress, **plotted})
        self._context.log_event(observation)
