"""A real Slurm of two separate hosts, from Debian's slurmctld, slurmd and munge."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from sae_pipeline_tests.e2e.processes import BIN, serving, wait_for
from testbed import hosts

pytestmark = pytest.mark.slow
_CONFIG = """
ClusterName=test
SlurmctldHost=host0(10.77.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=host0 NodeAddr=10.77.0.1 CPUs=1
NodeName=host1 NodeAddr=10.77.0.2 CPUs=1
PartitionName=low Nodes=ALL PriorityTier=1 Default=YES
PartitionName=high Nodes=ALL PriorityTier=2
"""


@pytest.fixture
def cluster():
    """Runs a command on its first host, and returns what that printed."""
    if not hosts.can_be_made() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs root, and Slurm and munge installed")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        machines = stack.enter_context(hosts.hosts(2))
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").write_bytes(os.urandom(64))
        for name in ("state", "spool-host0", "spool-host1"):
            (folder / name).mkdir()
        env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        places = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *places]
        stack.enter_context(serving(munge, folder / "munged.log"))
        wait_for((folder / "munge.socket").exists)
        for host, daemon in ((machines[0], "slurmctld"), *((each, "slurmd") for each in machines)):
            stack.enter_context(serving(host.command(daemon, "-D"), folder / f"{host.name}-{daemon}.log", env=env))

        def there(*command):
            ended = subprocess.run(machines[0].command(*command), env=env, capture_output=True, text=True)
            return ended.stdout + ended.stderr

        wait_for(lambda: there("sinfo", "--noheader", "--partition=low", "--format=%D %T").strip() == "2 idle")
        stack.callback(there, "scancel", "--user=root")
        yield there


def submitted(bench, cluster):
    """The job's number, and a function that finds a pattern in its log."""
    bench.settings["compute"] = {"slurm": {"partition": "low", "time": 30}}
    printed = cluster(BIN / "sae-pipeline", "submit", "--project", bench.write().file)
    job, log = re.search(r"job (\d+)\. Its log will be (.*)", printed).groups()
    return job, lambda pattern: re.findall(pattern, Path(log).read_text()) if Path(log).exists() else []


def test_a_job_on_two_nodes_that_is_pre_empted_or_out_of_time_resumes_from_a_checkpoint(array_bench, cluster):
    settings = {"rows": 128 * 800, "report_rows": 256, "split": "latents", "cluster": {"nodes": 2}}
    array_bench.settings["saes"]["s"] |= settings
    job, said = submitted(array_bench, cluster)

    def hurry():
        """Slurm would wait for two minutes. It holds a job that starts again too soon, so this may take a few tries."""
        if "PENDING" in cluster("squeue", "-j", job, "-o", "%T"):
            for order in (["release", job], ["update", f"JobId={job}", "StartTime=now"]):
                cluster("scontrol", *order)

    def start_again(count):
        wait_for(lambda: len(said("wrote a checkpoint at step")) == count)
        wait_for(lambda: hurry() or len(said("Resuming from")) == count, lambda _: time.sleep(3))

    wait_for(lambda: said("Training: "))
    cluster("sbatch", "--partition=high", "--output=/dev/null", "--wrap=true")
    start_again(1)
    wait_for(lambda: said(r"(?s)Resuming from.*Training: "))
    cluster("scancel", "--signal=USR2", job)  # as Slurm does shortly before the time limit
    start_again(2)
    wait_for(lambda: said("report: "))
    assert said(r"Resuming from the checkpoint at step ([\d,]+)") == said(r"wrote a checkpoint at step ([\d,]+)")
    assert len(said("split over 2 devices")) == len(said(r"Waiting at 10\.77\.0\.1:")) == 3
    assert array_bench.manifest("saes/s")["details"]["training"]["resumed_from_step"] > 0
    wait_for(lambda: "JobState=COMPLETED" in cluster("scontrol", "show", "job", job))


def test_a_job_on_one_node_builds_the_project(array_bench, cluster):
    job, said = submitted(array_bench, cluster)
    wait_for(lambda: "JobState=COMPLETED" in cluster("scontrol", "show", "job", job))
    assert "NumNodes=1 " in cluster("scontrol", "show", "job", job)
    assert said("report: ")
