"""Ranks that are threads of this process and take turns, so that a test of several needs no new interpreters."""

import queue
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from sae_pipeline.dictionary.ranks import Ranks


class _Table:
    def __init__(self, count):
        self.turn = threading.Lock()
        self.barrier = threading.Barrier(count)
        self.offers = [None] * count
        self.mail = [queue.Queue() for _ in range(count)]
        self.sent = Counter()


@dataclass(frozen=True)
class ThreadedRanks(Ranks):
    table: _Table = field(default=None, compare=False)

    @property
    def bytes_sent(self):
        return self.table.sent[self.number]

    @contextmanager
    def _waiting(self):
        self.table.turn.release()
        try:
            yield
        finally:
            self.table.turn.acquire()

    def gather_objects(self, own):
        self.table.offers[self.number] = own
        with self._waiting():
            self.table.barrier.wait(60)
            everyone = list(self.table.offers)
            self.table.barrier.wait(60)
        return everyone

    def gather(self, tensor):
        self.table.sent[self.number] += tensor.nbytes
        return torch.stack(self.gather_objects(tensor.detach().clone()))

    def sum(self, tensor):
        return tensor.copy_(self.gather(tensor).sum(0))

    def from_first(self, tensor):
        return tensor.copy_(self.gather(tensor)[0])

    def send_to_first(self, tensor):
        self.table.mail[self.number].put(tensor.clone())

    def receive(self, into, sender):
        with self._waiting():
            message = self.table.mail[sender].get(timeout=60)
        into.copy_(message)


def on_ranks(count, work):
    """What `work(ranks)` returns on each."""
    table = _Table(count)

    def run(number):
        with table.turn:
            try:
                return work(ThreadedRanks(number, count, table))
            except BaseException:
                table.barrier.abort()
                raise

    with ThreadPoolExecutor(count) as threads:
        futures = [threads.submit(run, number) for number in range(count)]
    for future in futures:
        if not isinstance(future.exception(), threading.BrokenBarrierError):
            future.result()
    return [future.result() for future in futures]
