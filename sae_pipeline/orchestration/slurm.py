"""Running a build as a Slurm job, through submitit."""

import signal
import subprocess
import sys
import time
from typing import Any

from sae_pipeline.config.project import Project
from sae_pipeline.errors import ConfigError, PipelineError, first_line

_DEFAULTS = {"time": 24 * 60, "signal_delay_s": 120, "job_name": "sae-pipeline", "stderr_to_stdout": True}
_MOST_REQUEUES = 1000
_NOTICE_SECONDS = 5


class SlurmBuild:
    """submitit calls it in the job. Before the time limit, and on pre-emption, it calls `checkpoint` and requeues."""

    def __init__(self, arguments: list[str]) -> None:
        self._arguments = arguments
        self._build: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        command = [sys.executable, "-c", "from sae_pipeline.cli import main; main()", "build", *self._arguments]
        self._build = subprocess.Popen(command, preexec_fn=_set_signals)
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
        return DelayedSubmission(SlurmBuild(self._arguments))


def _set_signals() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm sends submitit's notice to every process of the job


def submit(project: Project, select: str, device: str) -> Any:
    """Returns submitit's job."""
    try:
        import submitit
    except ImportError:
        raise ConfigError("`sae-pipeline submit` needs the `slurm` extra. Install it.") from None
    try:
        executor = submitit.SlurmExecutor(project.store_path / ".slurm", max_num_timeout=_MOST_REQUEUES)
        executor.update_parameters(**_DEFAULTS | project.general.compute.slurm)
        return executor.submit(SlurmBuild(["--project", str(project.file), "--select", select, "--device", device]))
    except (RuntimeError, ValueError, TypeError) as error:
        raise ConfigError(
            f"compute.slurm: the job was not submitted: {first_line(error)}. Check these keys, and that `sbatch` works."
        ) from None
