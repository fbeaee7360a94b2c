"""Running a training on several ranks: the step's part, and that of each further machine."""

import ipaddress
import os
import socket
import time
from collections.abc import Callable
from logging import Logger
from pathlib import Path

from sae_pipeline.config.cluster import Cluster
from sae_pipeline.dictionary.training.history import read_history
from sae_pipeline.dictionary.training.interrupts import HeldInterrupts
from sae_pipeline.dictionary.training.job import Job, Launch, Pass
from sae_pipeline.dictionary.training.rendezvous import Rendezvous, report_fault
from sae_pipeline.dictionary.training.torchrun import LocalRanks, local_ranks
from sae_pipeline.engine.cluster import addresses
from sae_pipeline.engine.cluster.calls import Call, calling, report_failure, reported_failure
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import ConfigError, TrainingError

_POLL_SECONDS = 0.5


def launch(
    work: Job | Pass, keys: list[str], cluster: Cluster, devices: list[str], store: Store, runtime: Runtime
) -> None:
    """Starts this machine's ranks, calls for the other machines, and returns when the work is done."""
    stated = cluster.rendezvous or os.environ.get(addresses.DEFAULT_VARIABLE)
    rendezvous = Rendezvous(stated if stated and cluster.nodes > 1 else addresses.LOOPBACK, cluster.nodes, len(devices))
    host, port = rendezvous.store.host, rendezvous.store.port
    task = Launch(
        work=work, nodes=cluster.nodes, devices=len(devices), first_machine=socket.gethostname(), host=host, port=port
    )
    if cluster.nodes > 1:
        runtime.log.info(f"Waiting at {host}:{port} for `sae-pipeline join` with --node 1 to {cluster.nodes - 1}")
    if isinstance(work, Job):
        pass_on_metrics = _Metrics({work.folder: runtime})
    else:
        pass_on_metrics = _Metrics({job.folder: runtime.about(key) for key, job in work.jobs.items()})

    call = Call(kind="training", keys=keys, nodes=cluster.nodes, task=task.model_dump(mode="json"))
    try:
        with (
            HeldInterrupts() as interrupts,
            calling(store, call) as file,
            local_ranks(file, 0, devices, host, runtime.log) as ranks,
        ):
            problem = _supervise(file, ranks, rendezvous, pass_on_metrics, interrupts)
    finally:
        del rendezvous.store  # a traceback would keep its port open
    if problem:
        raise TrainingError(problem)


def _supervise(
    call: Path, ranks: LocalRanks, rendezvous: Rendezvous, meanwhile: Callable[[], None], interrupts: HeldInterrupts
) -> str | None:
    """Returns what went wrong, once no rank is left."""
    problem = None
    try:
        while not problem and not interrupts.pending:
            code = ranks.wait(_POLL_SECONDS)
            meanwhile()
            if code == 0:
                return None
            failure = ranks.failure() if code else reported_failure(call)
            if failure:
                report_fault(rendezvous.store, failure)
                time.sleep(_POLL_SECONDS)
            problem = rendezvous.problem()
        return problem or "Training was stopped. Run again to resume."
    finally:
        while not problem and ranks.wait(0) is None:
            ranks.ask_to_stop()
            time.sleep(_POLL_SECONDS)
            problem = rendezvous.problem()
        if ranks.wait(0) != 0:
            rendezvous.end()


class _Metrics:
    """Passes on the newest point of each training, when it is called."""

    def __init__(self, watched: dict[Path, Runtime]) -> None:
        self._watched = watched
        self._latest = {folder: read_history(folder)[-1:] for folder in watched}

    def __call__(self) -> None:
        for folder, runtime in self._watched.items():
            points = read_history(folder)[-1:]
            if points and points != self._latest[folder]:
                self._latest[folder] = points
                runtime.observe(points[0])


def join_launch(call: Path, task: Launch, node: int, devices: list[str], log: Logger) -> None:
    """A further machine's part."""
    if ipaddress.ip_address(task.host).is_loopback and task.first_machine != socket.gethostname():
        raise ConfigError(
            f"The step listens at {task.host} on {task.first_machine}, which no other machine can reach. "
            "Set `cluster.rendezvous` to an address of that machine, such as 10.0.0.1:29400."
        )
    with HeldInterrupts() as interrupts, local_ranks(call, node, devices, task.host, log) as ranks:
        while (code := ranks.wait(_POLL_SECONDS)) is None:
            if interrupts.pending:
                ranks.ask_to_stop()
        failure = ranks.failure()
    if code:
        report_failure(call, failure)  # in case its ranks could not
        raise TrainingError(f"The training did not finish. The log on {task.first_machine} says why.")
