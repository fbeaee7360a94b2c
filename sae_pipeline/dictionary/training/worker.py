"""One rank of a run on several devices. torchrun starts this module with the file of the step's call."""

import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from torch import distributed

from sae_pipeline.dictionary.ranks import Ranks
from sae_pipeline.dictionary.training.job import Job, Launch
from sae_pipeline.dictionary.training.loop import train
from sae_pipeline.dictionary.training.rendezvous import Heartbeat, connect
from sae_pipeline.dictionary.training.shared_pass import run_pass
from sae_pipeline.engine.cluster.calls import Call
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import PipelineError

DEVICES_VARIABLE = "SAE_RANK_DEVICES"
OWNER_VARIABLE = "SAE_RANK_OWNER"
NODE_VARIABLE = "SAE_RANK_NODE"
_LONGEST_WAIT = timedelta(hours=2)
"""For a rank that is alive. The first may be writing a very large dictionary."""


def _leave_with(processes: list[int]) -> None:
    """`kill -9` gives the step or torchrun no chance to stop the ranks, so they watch for it."""
    while True:
        time.sleep(0.5)
        if os.getppid() != processes[0] or not all(map(_is_alive, processes[1:])):
            os._exit(1)


def _is_alive(process: int) -> bool:
    try:
        return bool(psutil.Process(process).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def main(call_file: str) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    owners = [os.getppid(), *map(int, os.environ.get(OWNER_VARIABLE, "").split())]
    threading.Thread(target=_leave_with, args=(owners,), daemon=True).start()
    task = Launch.model_validate(Call.model_validate_json(Path(call_file).read_text()).task)
    local_number = int(os.environ["LOCAL_RANK"])
    ranks = Ranks(int(os.environ[NODE_VARIABLE]) * task.devices + local_number, task.nodes * task.devices)
    is_quiet = ranks.number and isinstance(task.work, Job)  # it would only repeat the first
    logging.basicConfig(level=logging.ERROR if is_quiet else logging.INFO, format="%(message)s", stream=sys.stdout)
    logging.getLogger().handlers[0].addFilter(logging.Filter("sae_pipeline"))

    heartbeat = Heartbeat(task.host, task.port, ranks.number)
    place = f"{socket.gethostname()} (rank {ranks.number})"
    try:
        _work(task, os.environ[DEVICES_VARIABLE].split(",")[local_number], ranks)
    except PipelineError as error:
        heartbeat.fail(f"{error} That was on {place}." if task.nodes > 1 else str(error), is_explained=True)
    except Exception:
        heartbeat.fail(f"{place} failed:\n{traceback.format_exc()[-4000:]}", is_explained=False)
    heartbeat.is_finished = True
    distributed.destroy_process_group()
    os._exit(0)  # the heartbeat's thread may be inside torch, where the interpreter's own shutdown would abort


def _work(task: Launch, device: str, ranks: Ranks) -> None:
    on_gpu = device.startswith("cuda")
    if on_gpu:
        torch.cuda.set_device(device)
    store = connect(task.host, task.port)
    store.set_timeout(_LONGEST_WAIT)
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=ranks.number, world_size=ranks.count, timeout=_LONGEST_WAIT
    )
    if isinstance(task.work, Job):
        train(task.work, device, Runtime(), ranks)
    else:
        run_pass(task.work, [device], Runtime(), ranks)
    ranks.wait_for_all()


if __name__ == "__main__":
    main(sys.argv[1])
