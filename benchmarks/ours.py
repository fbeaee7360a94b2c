"""Our side of each comparison. It needs neither Dagster nor litdata."""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import measuring
from sae_pipeline.config.loading import parse_project
from sae_pipeline.config.saes import SaeConfig, Training
from sae_pipeline.dictionary.ranks import Ranks
from sae_pipeline.dictionary.training.checkpoints import FINAL
from sae_pipeline.dictionary.training.job import Job
from sae_pipeline.dictionary.training.loop import train
from sae_pipeline.dictionary.training.preparation import prepare
from sae_pipeline.engine.pipeline.runner import materialize
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.kernels.choice import backend_for
from sae_pipeline.kernels.deferred import working_copy
from sae_pipeline.stages import pipeline_of

_SITES = {
    None: {"data": "rows/x"},
    "transcoder": {"data": "rows/x", "target": "rows/y", "skip": True},
    "crosscoder": {"crosscode": ["rows/x", "rows/y"]},
}
"""By a job's `family`, whose rows are two sites side by side."""


def training_job(job: measuring.Job, folder: Path) -> Job:
    """Imports `train.npy` as a project would, and leaves every setting that the job does not name at its default."""
    folder_of_rows = Path(job["rows"]).absolute()
    family = job.get("family")
    arrays = {"x": "x.npy", "y": "y.npy"} if family else {"x": "train.npy"}
    if family and not (folder_of_rows / "y.npy").exists():
        for name, half in zip("xy", np.split(np.load(folder_of_rows / "train.npy", "r"), 2, 1), strict=True):
            np.save(folder_of_rows / f"{name}.npy", half)
    project = parse_project(
        {"activations": {"rows": {"arrays": arrays, "val_fraction": 0}}}, folder_of_rows / "sae.yaml"
    )
    pipeline = pipeline_of(project)
    built = {key: materialize(pipeline, key, Runtime()).artifact.folder for key in pipeline.graph}
    settings = {key: job[key] for key in Training.model_fields.keys() - {"rows"} if key in job}
    config = SaeConfig(**_SITES[family], rows=job["train_rows"], **settings)
    memmaps = {site: built[f"memmaps/{site}"] for site in config.sites}
    return Job(config=config, memmaps=memmaps, folder=folder, project_root=project.root, metadata={})


def train_one(job: measuring.Job) -> measuring.Job:
    """Leaves the checkpoint in `out`. The time covers everything from the statistics to that."""
    with tempfile.TemporaryDirectory() as scratch:
        training = training_job(job, Path(scratch))
        start = time.perf_counter()
        train(training, job["device"], Runtime())
        seconds = time.perf_counter() - start
        shutil.copytree(Path(scratch, FINAL), job["out"], dirs_exist_ok=True)
    return {"seconds": seconds}


def speed(job: measuring.Job) -> measuring.Job:
    device = job["device"]
    trainer, mixture = prepare(training_job(job, Path()), device, Ranks())
    dead = round(job["dead"] * job["latents"])
    trainer.sae.b_enc.data[:dead] = -1000
    trainer.dead.idle_steps[:dead] = 1 << 40
    batches = mixture.iterate(0, trainer.recipe.steps, device)
    for _ in range(2):
        trainer.step([next(batches)])
    found = {"ms": measuring.median_ms(lambda: trainer.step([next(batches)]), device, job["repeats"], job["seconds"])}
    precision = str(trainer.dtype).removeprefix("torch.") + " + int8" * ("8-bit" in trainer.kernels)
    return found | {"l0": trainer.metrics()["l0"], "precision": precision}


def product(job: measuring.Job) -> measuring.Job:
    """The encoder's product alone, by the fastest routine, into memory that is already there where it can be."""
    trainer, mixture = prepare(training_job(job, Path()), job["device"], Ranks())
    x = mixture.batch(0)[:, : trainer.sae.width].to(job["device"], trainer.dtype).contiguous()
    weight = working_copy(trainer.sae.encoder)
    out = x.new_empty((len(x), len(weight)))
    backend = backend_for(x.device)
    routines = (lambda: torch.mm(x, weight.T, out=out), lambda: backend.product(x, weight))
    return {
        "ms": min(measuring.median_ms(routine, job["device"], job["repeats"], job["seconds"]) for routine in routines)
    }


if __name__ == "__main__":
    measuring.serve({"train": train_one, "speed": speed, "product": product})
