"""Running a job under torchrun."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from sae_pipeline.config.saes import Cluster
from sae_pipeline.dictionary.training.history import read_history
from sae_pipeline.dictionary.training.interrupts import HeldInterrupts
from sae_pipeline.dictionary.training.job import ERROR, Job, Pass
from sae_pipeline.dictionary.training.worker import DEVICES_VARIABLE, OWNER_VARIABLE
from sae_pipeline.engine.limits import available_cores
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable
from sae_pipeline.errors import TrainingError

JOB = "job.json"


def launch(job: Job, devices: list[str], runtime: Runtime) -> None:
    """The first machine's part. Other machines join through `run_ranks`, once the job file is there."""
    (job.folder / ERROR).unlink(missing_ok=True)
    durable.write_json(job.folder / JOB, job.model_dump(mode="json"))
    nodes = job.config.cluster.nodes
    if nodes > 1:
        runtime.log.info(f"Waiting for `sae-pipeline join` on {nodes - 1} more machines, with --node 1 to {nodes - 1}")
    try:
        run_ranks(job, devices, 0, runtime)
    finally:
        (job.folder / JOB).unlink(missing_ok=True)


def launch_pass(shared: Pass, devices: list[str], runtime: Runtime) -> None:
    watched = {job.folder: runtime.about(key) for key, job in shared.jobs.items()}
    with tempfile.TemporaryDirectory() as folder:
        durable.write_json(Path(folder, JOB), shared.model_dump(mode="json"))
        _torchrun(Path(folder), Cluster(), devices, 0, runtime, watched)


def run_ranks(job: Job, devices: list[str], node: int, runtime: Runtime) -> None:
    _torchrun(job.folder, job.config.cluster, devices, node, runtime, {job.folder: runtime})


def _torchrun(
    folder: Path, cluster: Cluster, devices: list[str], node: int, runtime: Runtime, watched: dict[Path, Runtime]
) -> None:
    """`folder` has the job's file. `watched` has the folders whose metrics are passed on."""
    host, _, port = cluster.rendezvous.rpartition(":")
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    if cluster.nodes > 1:
        meeting = [f"--node-rank={node}", f"--master-addr={host}", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={cluster.nodes}", *meeting]
    command += [f"--nproc-per-node={len(devices)}", "-m", "sae_pipeline.dictionary.training.worker", str(folder / JOB)]
    environment = os.environ | {DEVICES_VARIABLE: ",".join(devices), OWNER_VARIABLE: str(os.getpid())}
    environment.setdefault("OMP_NUM_THREADS", str(max(available_cores() // len(devices), 1)))
    if cluster.nodes == 1 and sys.platform == "linux":
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output")
        errors = Path(scratch, "errors")
        with output.open("w") as out, errors.open("w") as err:
            # In a session of its own: a terminal's Ctrl-C would reach it beside our stop, and it kills on a second.
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True
            )
        with output.open() as lines, HeldInterrupts() as interrupts:
            try:
                _relay(process, lines, watched, runtime, interrupts)
            finally:
                process.terminate()  # torchrun passes it on to the ranks, which write a checkpoint
                process.wait()
                for line in lines:
                    runtime.log.info(line.rstrip())
        if process.returncode:
            problem = durable.read_json(folder / ERROR)
            raise TrainingError(problem or f"A rank failed. torchrun's output ends with:\n{errors.read_text()[-4000:]}")


def _relay(
    process: "subprocess.Popen[bytes]",
    lines: TextIO,
    watched: dict[Path, Runtime],
    runtime: Runtime,
    interrupts: HeldInterrupts,
) -> None:
    """Passes the ranks' log lines and metrics on until the ranks end, or are to be stopped."""
    latest = {folder: read_history(folder)[-1:] for folder in watched}
    while process.returncode is None and not interrupts.pending:
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout=1)
        for line in lines.readlines():
            runtime.log.info(line.rstrip())
        for folder, own in watched.items():
            points = read_history(folder)[-1:]
            if points and points != latest[folder]:
                latest[folder] = points
                own.observe(points[0])
