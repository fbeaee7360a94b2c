"""A whole training run, on one rank."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from sae_pipeline.activations.batches.mixture import Mixture
from sae_pipeline.activations.storage.reader import open_activations
from sae_pipeline.config.saes import SaeConfig, Training
from sae_pipeline.errors import ConfigError, TrainingError
from sae_pipeline.runtime import Progress, Runtime
from sae_pipeline.sae.base import Sae
from sae_pipeline.sae.registry import architecture_class
from sae_pipeline.store import durable
from sae_pipeline.training import checkpoints
from sae_pipeline.training.history import Point, history_writer
from sae_pipeline.training.interrupts import HeldInterrupts
from sae_pipeline.training.ranks import Ranks
from sae_pipeline.training.recipe import Recipe, default_batch_size, default_rows
from sae_pipeline.training.step import SAMPLE_ROWS, Trainer

SUMMARY = "summary.json"
_CHECKPOINT_SECONDS = 300
_OBSERVE_SECONDS = 2


class Job(BaseModel):
    config: SaeConfig
    memmaps: dict[str, Path]
    """The version folder of each source."""
    folder: Path
    """Where it works. Its name is a fingerprint, so other data or settings never find its state."""
    project_root: Path
    metadata: dict[str, Any]


def prepare(job: Job, device: str, ranks: Ranks) -> tuple[Trainer, Mixture]:
    config = job.config
    sources = {name: open_activations(path, "train") for name, path in job.memmaps.items()}
    size = config.batch_size or default_batch_size(default_rows(config, len(sources[config.sources[0]])))
    quotas = config.quotas(size)
    mixture = Mixture(sources, quotas, config.seed, config.shuffle_rows, config.buffer_rows)
    if mixture.batch_size % ranks.count:
        raise ConfigError(
            f"A batch of {mixture.batch_size} does not divide among {ranks.count} devices. Set `batch_size`."
        )
    rows = default_rows(config, round(mixture.batches_per_epoch * mixture.batch_size))
    training = Training(**config.model_dump(include=set(Training.model_fields)))
    recipe = Recipe.of(training, mixture.width, rows, mixture.batch_size)
    architecture = architecture_class(config.architecture, job.project_root)
    return Trainer(architecture, training, recipe, mixture.stats, mixture.sample(SAMPLE_ROWS), device, ranks), mixture


def train(job: Job, device: str, runtime: Runtime, ranks: Ranks = Ranks()) -> None:  # noqa: B008
    """Leaves the checkpoint in `final/` and the run's facts in `summary.json`, under the job's folder."""
    with ExitStack() as stack:
        if device.startswith("cuda"):
            stack.enter_context(torch.cuda.device(device))  # Triton launches on the current device
        trainer, mixture = prepare(job, device, ranks)
        job.folder.mkdir(parents=True, exist_ok=True)
        checkpoints.resume(trainer, job.folder, runtime.log)
        config, recipe, first = job.config, trainer.recipe, trainer.steps_done
        rows_per_step = recipe.batch_size * config.accumulate
        summary = {"steps": recipe.steps, "rows": recipe.steps * rows_per_step, "resumed_from_step": first}
        summary |= {"batch_size": recipe.batch_size, "latents": trainer.sae.latents}
        setup = {"lr": recipe.lr, "device": device, "precision": str(trainer.dtype).removeprefix("torch.")}
        runtime.log.info(
            f"Training {config.architecture} with {trainer.sae.latents:,} latents for {recipe.steps:,} steps of "
            f"{rows_per_step:,} rows on {device}, in {setup['precision']} with {trainer.kernels}"
        )
        leads = ranks.number == 0
        write = stack.enter_context(history_writer(job.folder, first, config.tensorboard)) if leads else None
        span = (first * config.accumulate, recipe.steps * config.accumulate)
        batches = stack.enter_context(closing(mixture.iterate(*span, device)))
        run = _Run(job, trainer, runtime, write)
        interrupts = stack.enter_context(HeldInterrupts())
        try:
            for step in range(first + 1, recipe.steps + 1):
                trainer.step(islice(batches, config.accumulate))
                if step == recipe.steps:
                    break
                run.after_step()
                if ranks.agree_to_stop(interrupts.pending, step, device):
                    run.save_on_the_way_out()
                    interrupts.release()
                    if ranks.count > 1:
                        raise TrainingError("A rank was stopped, and the others with it. Run again to resume.")
        except BaseException as error:  # an interrupt may also be raised with no signal, as a notebook's can be
            if not isinstance(error, Exception) and trainer.between_steps:
                run.save_on_the_way_out()
            raise
        point = run.measure()
        if leads:
            durable.write_json(job.folder / SUMMARY, summary | setup)
            checkpoints.save_final(_finished(trainer, job), job.folder)
        runtime.observe(point)


class _Run:
    """What happens between steps: logging and checkpoints."""

    def __init__(self, job: Job, trainer: Trainer, runtime: Runtime, write: Callable[[Point], None] | None) -> None:
        """Only the first rank writes."""
        self._job, self._trainer, self._runtime, self._write = job, trainer, runtime, write
        steps, self._rows_per_step = trainer.recipe.steps, trainer.recipe.batch_size * job.config.accumulate
        rows, done = (self._rows_per_step * count for count in (steps, trainer.steps_done))
        self._progress = Progress(runtime.log, "Training", rows, "rows", done)
        self._log_every = min(max(steps // 10, 1), max(steps // 500, 10), 100)
        self._saved_at = self._logged_at = time.monotonic()
        self._saved_step = self._logged_step = self._stopped_step = trainer.steps_done
        self._observed_at = -math.inf

    def after_step(self) -> None:
        step, every = self._trainer.steps_done, self._job.config.checkpoint_every
        self._progress.advance(self._rows_per_step)
        if step % self._log_every == 0:
            point = self.measure()
            if self._logged_at - self._observed_at >= _OBSERVE_SECONDS:
                self._observed_at = self._logged_at
                self._runtime.observe(point)
        if step % every == 0 if every else self._logged_at - self._saved_at > _CHECKPOINT_SECONDS:
            self._save()

    def measure(self) -> Point:
        step, metrics, now = self._trainer.steps_done, self._trainer.metrics(), time.monotonic()
        if not math.isfinite(metrics["loss"]):
            raise _diverged(self._trainer, "The loss")
        rate = (step - self._logged_step) * self._rows_per_step / (now - self._logged_at)
        point = {"step": step, "rows": step * self._rows_per_step, **metrics, "rows_per_second": rate}
        self._logged_at, self._logged_step = now, step
        if self._write:
            self._write(point)
        return point

    def save_on_the_way_out(self) -> None:
        step, steps = self._trainer.steps_done, self._trainer.recipe.steps
        if self._stopped_step < step < steps:
            self._stopped_step = step
            self._save()
            self._runtime.log.info(f"Stopping: wrote a checkpoint at step {step:,} of {steps:,}. Run again to resume.")

    def _save(self) -> None:
        job, trainer = self._job, self._trainer
        if self._write and self._saved_step < trainer.steps_done:
            checkpoints.save_step(trainer, _finished(trainer, job), job.folder, job.config.keep_checkpoints)
        self._saved_at, self._saved_step = time.monotonic(), trainer.steps_done


def _finished(trainer: Trainer, job: Job) -> Sae:
    sae = trainer.export()
    if not all(tensor.isfinite().all() for tensor in sae.state_dict().values()):
        raise _diverged(trainer, "A weight")
    sae.metadata = job.metadata | {"step": trainer.steps_done}
    return sae


def _diverged(trainer: Trainer, what: str) -> TrainingError:
    config = trainer.sae.config
    causes = [
        f"`{key}: {value:g}` is too high"
        for key in ("lr", "coefficient", "target_norm")
        if (value := getattr(config, key))
    ]
    if ":" in config.architecture:
        causes.append(f"{config.architecture} computes a NaN or inf")
    cause = " or ".join(causes) or "the rows hold extreme outliers"
    return TrainingError(
        f"{what} became non-finite by step {trainer.steps_done:,}, so nothing is published. Most likely {cause}. "
        "Lower `lr`, or set `clip: 1`."
    )
