"""What a stage needs from whoever runs it. Nothing here can change a stage's result."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from sae_pipeline.engine.limits import available_cores

Lease = Callable[[int], AbstractContextManager[list[str]]]
"""Holds that many devices, or all for 0, and gives their torch names."""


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
        if not self.observe_asset:
            return self
        return replace(self, observe=partial(self.observe_asset, key))
