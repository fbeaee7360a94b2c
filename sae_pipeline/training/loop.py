"""A whole training run, on one rank."""

import math
import time
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from sae_pipeline.activations.batches import Mixture
from sae_pipeline.activations.reader import open_activations
from sae_pipeline.config.saes import SaeConfig, Training
from sae_pipeline.errors import ConfigError, TrainingError
from sae_pipeline.runtime import Progress, Runtime
from sae_pipeline.sae.base import Sae
from sae_pipeline.sae.checkpoint import save_sae
from sae_pipeline.sae.registry import architecture_class
from sae_pipeline.store import durable
from sae_pipeline.training import saves
from sae_pipeline.training.history import history_writer
from sae_pipeline.training.ranks import Ranks
from sae_pipeline.training.recipe import Recipe, default_batch_size, default_rows
from sae_pipeline.training.step import SAMPLE_ROWS, Trainer

FINAL, SUMMARY = "final", "summary.json"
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
    quotas = config.data
    if isinstance(quotas, str):
        size = config.batch_size or default_batch_size(default_rows(config, len(sources[quotas])))
        quotas = {quotas: size}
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
        config, recipe, leads = job.config, trainer.recipe, ranks.number == 0
        job.folder.mkdir(parents=True, exist_ok=True)
        saves.resume(trainer, job.folder, runtime.log)
        first, rows_per_step = trainer.steps_done, recipe.batch_size * config.accumulate
        summary = {"steps": recipe.steps, "rows": recipe.steps * rows_per_step, "resumed_from_step": first}
        summary |= {"batch_size": recipe.batch_size, "latents": trainer.sae.latents}
        setup = {"lr": recipe.lr, "device": device, "precision": str(trainer.dtype).removeprefix("torch.")}
        runtime.log.info(
            f"Training {config.architecture} with {trainer.sae.latents:,} latents for {recipe.steps:,} steps of "
            f"{rows_per_step:,} rows on {device}, in {setup['precision']} "
            f"with {trainer.kernels}"
        )
        write = (
            stack.enter_context(history_writer(job.folder, first, config.tensorboard)) if leads else lambda point: None
        )
        span = (first * config.accumulate, recipe.steps * config.accumulate)
        batches = stack.enter_context(closing(mixture.iterate(*span, device)))
        progress = Progress(runtime.log, "Training", recipe.steps * rows_per_step, "rows", first * rows_per_step)
        log_every = min(max(recipe.steps // 10, 1), max(recipe.steps // 500, 10), 100)
        saved_at = logged_at = time.monotonic()
        observed_at, logged_step = -math.inf, first
        for step in range(first + 1, recipe.steps + 1):
            trainer.step(islice(batches, config.accumulate))
            progress.advance(rows_per_step)
            save = bool(config.checkpoint_every) and step % (config.checkpoint_every or 1) == 0
            if step % log_every == 0 or step == recipe.steps:
                point, now = {"step": step, "rows": step * rows_per_step, **trainer.metrics()}, time.monotonic()
                if not math.isfinite(point["loss"]):
                    raise _diverged(trainer, "The loss")
                point["rows_per_second"] = (step - logged_step) * rows_per_step / (now - logged_at)
                logged_at, logged_step = now, step
                write(point)
                if now - observed_at >= _OBSERVE_SECONDS or step == recipe.steps:
                    observed_at = now
                    runtime.observe(point)
                save = save or (not config.checkpoint_every and now - saved_at > _CHECKPOINT_SECONDS)
            if save and leads and step < recipe.steps:
                saves.save_step(trainer, _finished(trainer, job), job.folder, config.keep_checkpoints)
                saved_at = time.monotonic()
        if leads:
            save_sae(_finished(trainer, job), job.folder / FINAL)
            durable.write_json(job.folder / SUMMARY, summary | setup)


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
