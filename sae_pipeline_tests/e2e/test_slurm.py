"""A real one-node Slurm on loopback, from Debian's slurmctld, slurmd and munge."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from sae_pipeline_tests.e2e.processes import BIN, free_port, run, serving, wait_for

pytestmark = pytest.mark.slow
_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=low Nodes={host} PriorityTier=1 Default=YES
PartitionName=high Nodes={host} PriorityTier=2
"""


@pytest.fixture
def cluster():
    """The environment that reaches it."""
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs root, and Slurm and munge installed")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        host, ports = socket.gethostname().partition(".")[0], [free_port(), free_port()]
        (folder / "slurm.conf").write_text(_CONFIG.format(host=host, ports=ports, folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").write_bytes(os.urandom(64))
        for name in ("state", "spool"):
            (folder / name).mkdir()
        env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        places = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *places]
        stack.enter_context(serving(munge, folder / "munged.log"))
        wait_for((folder / "munge.socket").exists)
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(serving([daemon, "-D"], folder / f"{daemon}.log", env=env))
        wait_for(lambda: "idle" in subprocess.run(["sinfo"], env=env, capture_output=True, text=True).stdout)
        stack.callback(run, ["scancel", "--user=root"], env=env)
        yield env


def test_a_job_that_is_pre_empted_or_out_of_time_resumes_from_a_checkpoint(array_bench, cluster):
    array_bench.settings["saes"]["s"] |= {"rows": 128 * 20_000, "report_rows": 256}
    array_bench.settings["compute"] = {"slurm": {"partition": "low", "time": 30}}
    array_bench.write()
    job, log = re.search(
        r"job (\d+)\. Its log will be (.*)", run([BIN / "sae-pipeline", "submit"], array_bench.root, cluster)
    ).groups()

    def said(pattern):
        return re.findall(pattern, Path(log).read_text()) if Path(log).exists() else []

    def hurry():
        """Slurm would wait for two minutes. It holds a job that starts again too soon, so this may take a few tries."""
        if "PENDING" in run(["squeue", "-j", job, "-o", "%T"], env=cluster):
            for order in (["release", job], ["update", f"JobId={job}", "StartTime=now"]):
                subprocess.run(["scontrol", *order], env=cluster)

    def start_again(count):
        wait_for(lambda: len(said("wrote a checkpoint at step")) == count)
        wait_for(lambda: hurry() or len(said("Resuming from")) == count, lambda _: time.sleep(3))

    wait_for(lambda: said("Training: "))
    run(["sbatch", "--partition=high", "--output=/dev/null", "--wrap=true"], env=cluster)
    start_again(1)
    wait_for(lambda: said(r"(?s)Resuming from.*Training: "))
    run(["scancel", "--signal=USR2", job], env=cluster)  # as Slurm does shortly before the time limit
    start_again(2)
    wait_for(lambda: said("report: "))
    assert said(r"Resuming from the checkpoint at step ([\d,]+)") == said(r"wrote a checkpoint at step ([\d,]+)")
    assert array_bench.manifest("saes/s")["details"]["training"]["resumed_from_step"] > 0
