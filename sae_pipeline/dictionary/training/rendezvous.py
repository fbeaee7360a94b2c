"""Where the ranks meet, and how the step learns that one of them is lost.

A cut link makes the ranks wait, and a dead rank makes all the others fail with errors that name no machine. So each
rank counts up in the rendezvous's store, also after it has failed, and the step names those whose count stands still.
"""

import os
import socket
import threading
import time
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from sae_pipeline.engine.cluster.addresses import listening_at

SILENCE_SECONDS = 30
GRACE_SECONDS = 15
"""For ranks that still work to write their checkpoints, once the run has ended."""
_BEAT_SECONDS = 0.5
_SILENCE_AFTER_A_FAULT = 5
_JOINING_SECONDS = 900
_REFUSAL, _FAULT, _END = "refusal", "fault", "end"


def serve_store(address: str) -> TCPStore:
    """Left to itself, torch would listen on every interface."""
    listener = listening_at(address)
    host, port = listener.getsockname()[:2]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def connect(host: str, port: int) -> TCPStore:
    return TCPStore(host, port, timeout=timedelta(seconds=SILENCE_SECONDS))


def report_fault(store: TCPStore, message: str, *, is_explained: bool = False) -> None:
    """Only the first report counts. One that is explained says all that a user needs, and cannot be a lost rank's."""
    store.compare_set(_REFUSAL if is_explained else _FAULT, "", message)


class Rendezvous:
    """The step's side."""

    def __init__(self, address: str, nodes: int, devices: int) -> None:
        self.store = serve_store(address)
        self._devices = devices
        self._beats = [0] * (nodes * devices)
        self._heard_at: dict[int, float] = {}
        self._opened_at = time.monotonic()
        self._fault_at: float | None = None

    def problem(self) -> str | None:
        """Why the run cannot go on, once that is known."""
        if self.store.check([_REFUSAL]):
            return self.store.get(_REFUSAL).decode()
        now = time.monotonic()
        if self._fault_at is None and self.store.check([_FAULT]):
            self._fault_at = now
        if self._fault_at is not None:
            if now - self._fault_at < _SILENCE_AFTER_A_FAULT:
                self._listen()
                return None
            return self._lost(_SILENCE_AFTER_A_FAULT - 2 * _BEAT_SECONDS) or self.store.get(_FAULT).decode()
        absent = sorted({rank // self._devices for rank, beats in enumerate(self._beats) if not beats})
        if absent and now - self._opened_at > _JOINING_SECONDS:
            return (
                f"Node {absent[0]} has not joined in {_JOINING_SECONDS // 60} minutes. Run `sae-pipeline join` there."
            )
        return self._lost(SILENCE_SECONDS)

    def end(self) -> None:
        """Returns when every rank that can be heard has left."""
        self.store.set(_END, "")
        while len(self._silent(3 * _BEAT_SECONDS)) < len(self._heard_at):
            time.sleep(_BEAT_SECONDS / 2)

    def _listen(self) -> None:
        for rank, before in enumerate(self._beats):
            self._beats[rank] = self.store.add(f"beats/{rank}", 0)
            if self._beats[rank] != before:
                self._heard_at[rank] = time.monotonic()

    def _silent(self, seconds: float) -> list[int]:
        self._listen()
        return sorted(rank for rank, heard_at in self._heard_at.items() if time.monotonic() - heard_at > seconds)

    def _lost(self, seconds: float) -> str | None:
        if not self._silent(seconds):
            return None
        by_host = defaultdict(list)
        for rank in self._silent(seconds - 4 * _BEAT_SECONDS):  # those that went together did not beat together
            by_host[self.store.get(f"hosts/{rank}").decode()].append(str(rank))
        hosts = " and ".join(f"{host} (rank {', '.join(ranks)})" for host, ranks in by_host.items())
        return (
            f"{hosts} stopped answering {socket.gethostname()}. A process there was killed, perhaps for lack of "
            "memory, or the machine or the link to it is down. Run again to resume from the last checkpoint."
        )


class Heartbeat:
    """A rank's side. It ends the process when the run has ended, or when the step cannot be reached."""

    def __init__(self, host: str, port: int, rank: int) -> None:
        self._store = connect(host, port)
        self._rank = rank
        self._deadline = time.monotonic() + SILENCE_SECONDS
        self._has_ended = threading.Event()
        self.is_finished = False
        self._store.set(f"hosts/{rank}", socket.gethostname())
        for work in (self._beat, self._leave_when_due):  # apart, since a beat waits for as long as a link is cut
            threading.Thread(target=work, daemon=True).start()

    def fail(self, message: str, *, is_explained: bool) -> NoReturn:
        """It goes on beating until the step has found the cause."""
        with suppress(RuntimeError):  # the step is gone
            report_fault(self._store, message, is_explained=is_explained)
            self._has_ended.wait()
        os._exit(1)

    def _beat(self) -> None:
        with suppress(RuntimeError):  # the step is gone
            while True:
                self._store.add(f"beats/{self._rank}", 1)
                if not self._has_ended.is_set():
                    is_over = self._store.check([_END])
                    self._deadline = time.monotonic() + (GRACE_SECONDS if is_over else SILENCE_SECONDS)
                    if is_over:
                        self._has_ended.set()
                time.sleep(_BEAT_SECONDS)
        self._deadline = 0

    def _leave_when_due(self) -> None:
        while time.monotonic() < self._deadline:
            time.sleep(_BEAT_SECONDS)
        os._exit(0 if self.is_finished else 1)
