"""One SAE's training, on one rank."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice

import torch

from sae_pipeline.activations.batches.mixture import Mixture
from sae_pipeline.config.saes import (
    BALANCING,
    CHECKPOINT_SECONDS,
    OUTWEIGHED,
)
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.ranks import ALONE, Ranks
from sae_pipeline.dictionary.registry import BUILT_IN
from sae_pipeline.dictionary.training import checkpoints
from sae_pipeline.dictionary.training.cross_layer import AnyTrainer
from sae_pipeline.dictionary.training.history import Point, history_writer
from sae_pipeline.dictionary.training.interrupts import HeldInterrupts
from sae_pipeline.dictionary.training.job import Job
from sae_pipeline.dictionary.training.preparation import prepare
from sae_pipeline.engine.hardware import is_out_of_memory, on_device
from sae_pipeline.engine.limits import host_memory
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable
from sae_pipeline.errors import DeviceMemoryError, DivergedError, TrainingError

SUMMARY = "summary.json"
REBORN = "reborn.json"
STOPPED = "Training was stopped, on every device. Run again to resume."
_OBSERVE_SECONDS = 2
_SHARE_TO_COPY = 0.1
_TRAINING_PER_SAVING = 10
"""At least, so that a very large dictionary does not spend its time on checkpoints."""


def train(job: Job, device: str, runtime: Runtime, ranks: Ranks = ALONE) -> None:
    """On stored rows. Leaves the checkpoint in `final/` and the run's facts in `summary.json`, in the job's folder."""
    with on_device(device), closing(Run(job, device, runtime, ranks)) as run, HeldInterrupts() as interrupts:
        progress = Progress(runtime.log, "Training", run.rows, "rows", run.rows_done)
        try:
            while run.step():
                progress.advance(run.rows_per_step)
                if ranks.any_asks(interrupts.pending, run.steps_done):
                    run.save_on_the_way_out(is_agreed=True)
                    interrupts.release()
                    if ranks.count > 1:
                        raise TrainingError(STOPPED)
        except BaseException as error:  # an interrupt may also be raised with no signal, as a notebook's can be
            if not isinstance(error, Exception):
                run.save_on_the_way_out()
            raise


class Run:
    """One SAE from its last checkpoint on, with its logging and checkpoints. Only the first rank writes."""

    def __init__(self, job: Job, device: str, runtime: Runtime, ranks: Ranks = ALONE, name: str = "") -> None:
        if ranks.number:  # it would only repeat the first
            runtime = replace(runtime, log=logging.Logger("silent", logging.CRITICAL))
        self.job = job
        self._runtime = runtime
        self._label = name and f"{name}: "
        job.folder.mkdir(parents=True, exist_ok=True)
        with _naming_what_to_lower():
            self._trainer, self.mixture = trainer, mixture = prepare(job, device, ranks)
        trainer.positions = {f"position.{source}": rows.position for source, rows in mixture.streamed.items()}
        checkpoints.resume(trainer, job.folder, runtime.log, self._label)
        config = job.config
        recipe = trainer.recipe
        first = trainer.steps_done
        self.rows_per_step = recipe.batch_size * config.accumulate
        precision = str(trainer.dtype).removeprefix("torch.")
        self.rows = recipe.steps * self.rows_per_step
        self._summary = {"steps": recipe.steps, "rows": self.rows, "resumed_from_step": first}
        self._summary |= {"batch_size": recipe.batch_size, "latents": trainer.latents}
        self._setup = {"lr": recipe.lr, "device": device, "precision": precision}
        kind = config.architecture if config.family == "SAE" else f"a {config.architecture} {config.family}"
        parts = f", split over {ranks.count} devices," if job.is_split else ""
        runtime.log.info(
            f"{self._label}Training {kind} with {trainer.latents:,} latents{parts} for {recipe.steps:,} "
            f"steps of {self.rows_per_step:,} rows on {device}, in {precision} with {trainer.kernels}"
        )
        if not (config.balance or config.standardize) and (outweighed := _outweighed(mixture)):
            runtime.log.warning(f"{self._label}{outweighed}, so training will all but ignore it. {BALANCING}")
        self._stack = ExitStack()
        self._write = self._stack.enter_context(history_writer(job, first)) if ranks.number == 0 else None
        span = (first * config.accumulate, recipe.steps * config.accumulate)
        self._batches = self._stack.enter_context(closing(mixture.iterate(*span, device)))
        self._log_every = min(max(recipe.steps // 10, 1), max(recipe.steps // 500, 10), 100)
        self._saved_at = self._logged_at = time.monotonic()
        self._seconds_between_saves: float = CHECKPOINT_SECONDS
        self._takes_part_in_saving = ranks.number == 0 or job.is_split
        self._saved_step = self._logged_step = self._stopped_step = first
        self._observed_at = -math.inf

    def close(self) -> None:
        self._stack.close()

    @property
    def steps_done(self) -> int:
        return self._trainer.steps_done

    @property
    def steps(self) -> int:
        return self._trainer.recipe.steps

    @property
    def shape(self) -> tuple[object, ...]:
        """Runs with the same one take equally long over a step."""
        config = self.job.config
        return (
            config.architecture,
            config.family,
            config.k,
            self._trainer.latents,
            self.mixture.width,
            self.rows_per_step,
        )

    def streamed_items(self) -> dict[str, float]:
        """About how many items each streamed set's model runs on, in the whole training."""
        config = self.job.config
        quotas = config.quotas(self._trainer.recipe.batch_size)
        return {
            site.partition("/")[0]: self.steps
            * config.accumulate
            * quotas[source]
            * rows.stream.items
            / rows.stream.rows
            for source, rows in self.mixture.streamed.items()
            for site in config.paired(source)
        }

    def rehearse(self) -> float | None:
        """The seconds that a step takes, from steps on stored rows that are undone. None where that is not safe."""
        trainer = self._trainer
        live = trainer.state().tensors
        is_small = sum(tensor.nbytes for tensor in live.values()) < _SHARE_TO_COPY * host_memory()
        is_plain = self.job.config.architecture in BUILT_IN and not self.job.is_split and self._setup["device"] == "cpu"
        if not (is_small and is_plain):
            return None
        saved = {name: tensor.clone() for name, tensor in live.items()}
        steps_done = trainer.steps_done
        size = trainer.recipe.batch_size
        rows = self.mixture.sample(size)[0]
        batches = [rows[torch.arange(size) % len(rows)]] * self.job.config.accumulate
        try:
            trainer.step(batches)  # which loads the kernels
            began = time.monotonic()
            trainer.step(batches)
            return time.monotonic() - began
        finally:
            for name, tensor in live.items():
                tensor.copy_(saved[name])
            trainer.resume_at(steps_done)

    @property
    def rows_done(self) -> int:
        return self.steps_done * self.rows_per_step

    def lacking(self) -> list[str]:
        """The streamed sources that the next step waits for."""
        return self.mixture.lacking(self.job.config.accumulate)

    def step(self) -> bool:
        """False after the last, when the finished checkpoint is written."""
        with _naming_what_to_lower():
            self._trainer.step(islice(self._batches, self.job.config.accumulate))
        step = self.steps_done
        every = self.job.config.checkpoint_every
        if step == self._trainer.recipe.steps:
            point = self.measure()
            if self._takes_part_in_saving:
                self._finish()
            self._runtime.observe(point)
            return False
        if step % self._log_every == 0:
            point = self.measure()
            if self._logged_at - self._observed_at >= _OBSERVE_SECONDS:
                self._observed_at = self._logged_at
                self._runtime.observe(point)
        is_due = time.monotonic() - self._saved_at > self._seconds_between_saves
        if step % every == 0 if every else self._trainer.split.ranks.any_asks(is_due, step):
            self._save()
        return True

    def _finish(self) -> None:
        reborn = self._trainer.reborn_latents()
        sae = _finished(self._trainer, self.job)
        if sae:
            durable.write_json(self.job.folder / SUMMARY, self._summary | self._setup)
            durable.write_json(self.job.folder / REBORN, reborn)
            checkpoints.save_final(sae, self.job.folder)

    def measure(self) -> Point:
        step = self._trainer.steps_done
        metrics = self._trainer.metrics()
        now = time.monotonic()
        if not math.isfinite(metrics["loss"]):
            raise _diverged(self._trainer, "The loss")
        rate = (step - self._logged_step) * self.rows_per_step / (now - self._logged_at)
        point = {"step": step, "rows": step * self.rows_per_step, **metrics, "rows_per_second": rate}
        self._logged_at = now
        self._logged_step = step
        if self._write:
            self._write(point)
        return point

    def save_on_the_way_out(self, *, is_agreed: bool = False) -> None:
        """The parts of a split dictionary save together, which they can only do if all have agreed to stop."""
        if self.job.is_split and not is_agreed:
            return
        step = self._trainer.steps_done
        steps = self._trainer.recipe.steps
        if self._stopped_step < step < steps and self._trainer.between_steps:
            self._stopped_step = step
            self._save(is_hurried=True)
            said = f"Stopping: wrote a checkpoint at step {step:,} of {steps:,}. Run again to resume."
            self._runtime.log.info(self._label + said)

    def _save(self, *, is_hurried: bool = False) -> None:
        job = self.job
        trainer = self._trainer
        began = time.monotonic()
        if self._takes_part_in_saving and self._saved_step < trainer.steps_done:
            # Joining the parts takes far longer than writing them, and resuming does not need it.
            only_state = job.is_split and (is_hurried or not job.config.keep_checkpoints)
            sae = None if only_state else _finished(trainer, job)
            checkpoints.save_step(trainer, sae, job.folder, job.config.keep_checkpoints)
        self._saved_at = time.monotonic()
        self._seconds_between_saves = max(CHECKPOINT_SECONDS, _TRAINING_PER_SAVING * (self._saved_at - began))
        self._saved_step = trainer.steps_done


def _outweighed(mixture: Mixture) -> str | None:
    variances = mixture.variances
    small = min(variances, key=variances.__getitem__)
    large = max(variances, key=variances.__getitem__)
    is_outweighed = OUTWEIGHED * variances[small] < variances[large]
    if not is_outweighed:
        return None
    return f"{small} has {(variances[small] / variances[large]) ** 0.5:.2g} times the scale of {large}"


@contextmanager
def _naming_what_to_lower() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise DeviceMemoryError(
            "out of device memory. Lower `latents`, or `batch_size` with `accumulate` to make up for it. With several "
            "`devices`, set `split: latents`. For SAEs that share a pass, lower `compute.device_memory_gb`."
        ) from error


def _finished(trainer: AnyTrainer, job: Job) -> Sae | None:
    """Of a split dictionary, only the first rank gets it."""
    sae = trainer.export(job.folder)
    extremes = (
        [each for tensor in sae.state_dict().values() if tensor.numel() for each in tensor.aminmax()] if sae else []
    )
    if not all(trainer.split.ranks.gather_objects(all(each.isfinite() for each in extremes))):
        raise _diverged(trainer, "A weight")
    if sae:
        sae.metadata = job.metadata | {"step": trainer.steps_done}
    return sae


def _diverged(trainer: AnyTrainer, what: str) -> DivergedError:
    config = trainer.config
    causes = [
        f"`{key}: {value:g}` is too high"
        for key in ("lr", "coefficient", "target_norm")
        if (value := getattr(config, key))
    ]
    if ":" in config.architecture:
        causes.append(f"{config.architecture} computes a NaN or inf")
    cause = " or ".join(causes) or "the rows hold extreme outliers"
    return DivergedError(
        f"{what} became non-finite by step {trainer.steps_done:,}, so nothing is published. Most likely {cause}. "
        "Lower `lr`, or set `clip: 1`."
    )
