"""One rank of a run on several devices. torchrun starts this module with the job's file."""

import logging
import os
import sys
import threading
import time
from pathlib import Path

import psutil
import torch
from pydantic import TypeAdapter
from torch import distributed

from sae_pipeline.dictionary.ranks import Ranks
from sae_pipeline.dictionary.training.job import ERROR, Job, Pass
from sae_pipeline.dictionary.training.loop import train
from sae_pipeline.dictionary.training.shared_pass import run_pass
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable
from sae_pipeline.errors import PipelineError

DEVICES_VARIABLE = "SAE_RANK_DEVICES"
OWNER_VARIABLE = "SAE_RANK_OWNER"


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


def main(job_file: str) -> None:
    owners = [os.getppid(), *map(int, os.environ.get(OWNER_VARIABLE, "").split())]
    threading.Thread(target=_leave_with, args=(owners,), daemon=True).start()
    job: Job | Pass = TypeAdapter(Job | Pass).validate_json(Path(job_file).read_text())
    device = os.environ[DEVICES_VARIABLE].split(",")[int(os.environ["LOCAL_RANK"])]
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.startswith("cuda") else "gloo")
    ranks = Ranks(distributed.get_rank(), distributed.get_world_size())
    is_quiet = ranks.number and isinstance(job, Job)  # it would only repeat the first
    logging.basicConfig(level=logging.ERROR if is_quiet else logging.INFO, format="%(message)s", stream=sys.stdout)
    logging.getLogger().handlers[0].addFilter(logging.Filter("sae_pipeline"))
    try:
        if isinstance(job, Job):
            train(job, device, Runtime(), ranks)
        else:
            run_pass(job, [device], Runtime(), ranks)
    except PipelineError as error:
        durable.write_json(Path(job_file).with_name(ERROR), str(error))
        raise SystemExit(1) from None
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
