"""Holding back Ctrl-C and a cancel until a step has ended, when the trainer's state is whole and can be saved."""

import signal
import threading
import time
from types import FrameType, TracebackType
from typing import Any, Self

_GRACE_SECONDS = 30
"""A terminal, Dagster and torchrun may each send the same stop. Only one that comes later than this is not held."""


class HeldInterrupts:
    """A signal that arrives in the `with` block reaches its own handler at `release`, or at the block's end."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._held: tuple[int, float] | None = None

    @property
    def pending(self) -> bool:
        return self._held is not None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        if self._held:
            number, _ = self._held
            self._held = None
            signal.raise_signal(number)

    def release(self) -> None:
        """Returns only if the signal's handler lets the program go on."""
        self.__exit__(None, None, None)
        self.__enter__()

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._held = self._held or (number, time.monotonic())
        if time.monotonic() - self._held[1] > _GRACE_SECONDS:
            self.release()
