"""Running a build as a Slurm job, through submitit."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from sae_pipeline.engine.cluster.addresses import DEFAULT_VARIABLE, own_address_towards
from sae_pipeline.engine.cluster.calls import holding, is_held
from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.errors import ConfigError, PipelineError, first_line
from sae_pipeline.orchestration.assembly import selected_keys

_DEFAULTS = {"time": 24 * 60, "signal_delay_s": 120, "job_name": "sae-pipeline", "stderr_to_stdout": True}
_COMMAND = [sys.executable, "-c", "from sae_pipeline.cli import main; main()"]
_MOST_REQUEUES = 1000
_NOTICE_SECONDS = 5


class SlurmBuild:
    """submitit calls it in the job. Before the time limit, and on pre-emption, it calls `checkpoint` and requeues."""

    def __init__(self, select: str, arguments: list[str]) -> None:
        self._select = select
        self._arguments = arguments
        self._build: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        """It runs once on each node. The first builds, and the others join the steps that call for them."""
        import submitit

        job = submitit.JobEnvironment()
        # A job that was requeued has its old number.
        first_is_alive = job.paths.folder / f"{job.job_id}_{os.environ.get('SLURM_RESTART_COUNT', 0)}_first_node"
        if job.node:
            return self._help(job.node, first_is_alive)
        environment = dict(os.environ)
        if job.num_nodes > 1:
            environment[DEFAULT_VARIABLE] = f"{own_address_towards(_address_of(job.hostnames[1]))}:0"
        with holding(first_is_alive):
            self._run_build(environment)

    def _help(self, node: int, first_is_alive: Path) -> None:
        helper = subprocess.Popen([*_COMMAND, "join", "--node", str(node), *self._arguments], preexec_fn=_set_signals)
        while not first_is_alive.exists() or is_held(first_is_alive):
            time.sleep(1)
        helper.terminate()
        helper.wait()

    def _run_build(self, environment: dict[str, str]) -> None:
        command = [*_COMMAND, "build", "--select", self._select, *self._arguments]
        self._build = subprocess.Popen(command, env=environment, preexec_fn=_set_signals)
        while self._build.poll() is None:  # `wait` holds a lock that `checkpoint` would need
            time.sleep(0.2)
        if self._build.returncode == -signal.SIGTERM:  # Slurm is ending the job, and requeues it if it is pre-empted
            time.sleep(_NOTICE_SECONDS)
        if self._build.returncode:
            raise PipelineError("The build failed. The job's log says why.")

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        if self._build:
            self._build.send_signal(signal.SIGINT)  # as Ctrl-C, on which training writes a checkpoint
            self._build.wait()
        return DelayedSubmission(SlurmBuild(self._select, self._arguments))


def _set_signals() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm sends submitit's notice to every process of the job


def _address_of(node: str) -> str:
    """As Slurm itself reaches it."""
    described = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, check=True).stdout
    found = re.search(r"NodeAddr=(\S+)", described)
    return found[1] if found else node


def submit(pipeline: Pipeline, select: str, device: str) -> Any:
    """Returns submitit's job. It has as many nodes as the selected step that can use the most."""
    try:
        import submitit
    except ImportError:
        raise ConfigError("`sae-pipeline submit` needs the `slurm` extra. Install it.") from None
    project = pipeline.project
    settings: dict[str, Any] = project.general.compute.slurm
    widest = max((pipeline.graph[key] for key in selected_keys(pipeline, select)), key=lambda node: node.machines)
    if settings.get("nodes", widest.machines) < widest.machines or settings.get("ntasks_per_node", 1) != 1:
        raise ConfigError(
            f"compute.slurm: the job needs one task on each of {widest.machines} nodes, which follows from "
            f"`cluster.nodes` of {widest.where}. Remove `nodes` and `ntasks_per_node`."
        )
    if widest.machines > 1:
        settings = {"nodes": widest.machines, "ntasks_per_node": 1} | settings
    try:
        executor = submitit.SlurmExecutor(project.store_path / ".slurm", max_num_timeout=_MOST_REQUEUES)
        executor.update_parameters(**_DEFAULTS | settings)
        return executor.submit(SlurmBuild(select, ["--project", str(project.file), "--device", device]))
    except (RuntimeError, ValueError, TypeError) as error:
        raise ConfigError(
            f"compute.slurm: the job was not submitted: {first_line(error)}. Check these keys, and that `sbatch` works."
        ) from None
