"""Fetching ahead on threads, safely under Ctrl-C.

An interrupt inside `concurrent.futures` can leave one of its locks held, and a pool that is used at every step then
hangs as it shuts down. `SimpleQueue` has no such state.
"""

import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue

from torch import Tensor


def prefetched(
    fetch: Callable[[int], Tensor], numbers: range, threads: int, ahead: int
) -> Generator[Tensor, None, None]:
    """`map(fetch, numbers)`, with up to `ahead` results fetched before they are asked for."""
    requests: list[SimpleQueue[int | None]] = [SimpleQueue() for _ in range(threads)]
    results: list[SimpleQueue[Tensor | BaseException]] = [SimpleQueue() for _ in range(threads)]

    def serve(turn: int) -> None:
        while (number := requests[turn].get()) is not None:
            try:
                results[turn].put(fetch(number))
            except BaseException as error:
                results[turn].put(error)

    workers = [threading.Thread(target=serve, args=(turn,), daemon=True) for turn in range(threads)]
    try:
        for worker in workers:
            worker.start()
        for place in range(-ahead, len(numbers)):
            if place + ahead < len(numbers):
                requests[(place + ahead) % threads].put(numbers[place + ahead])
            if place >= 0:
                result = results[place % threads].get()
                if isinstance(result, BaseException):
                    raise result
                yield result
    finally:
        for queue in requests:
            queue.put(None)
        for worker in filter(threading.Thread.is_alive, workers):
            worker.join()
