"""Ending a step when its run ends, where Dagster would let it go on holding locks and devices."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import dagster as dg

_POLL_SECONDS = 3
_OVER = (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED, dg.DagsterRunStatus.FAILURE)


@contextmanager
def ending_with_run(context: dg.OpExecutionContext) -> Iterator[None]:
    in_celery = getattr(sys.modules.get("celery"), "current_task", None)
    if not in_celery:
        _exit_with_parent()
    if not in_celery or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        with _interrupted_once_over(context.instance, context.run.run_id):
            yield
    except dg.DagsterExecutionInterruptedError:  # no `Exception`, so it would take the worker's process down
        raise dg.Failure("Stopped with its run. Finished work is kept.", allow_retries=False) from None


@cache
def _exit_with_parent() -> None:
    """For `kill -9` of a run, which its step processes would outlive."""
    run = multiprocessing.parent_process()
    if run is not None and type(multiprocessing.current_process()).__name__ in ("ForkServerProcess", "SpawnProcess"):
        threading.Thread(target=lambda: (run.join(), os._exit(1)), daemon=True).start()  # type: ignore[func-returns-value]


@contextmanager
def _interrupted_once_over(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """dagster-celery withdraws only the steps that have not started."""
    step = threading.get_ident()
    done = threading.Event()
    turn = threading.Lock()

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):  # again and again, since Python drops one that lands in a finalizer
            if _is_over(instance, run_id):
                with turn:
                    if not done.is_set():
                        signal.pthread_kill(step, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        with turn:
            done.set()


def _is_over(instance: dg.DagsterInstance, run_id: str) -> bool:
    with suppress(Exception):  # a database that is briefly away must not stop a training
        run = instance.get_run_by_id(run_id)
        return run is None or run.status in _OVER
    return False
