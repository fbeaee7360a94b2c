"""From a job to its trainer and its batches."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.activations.batches.blend import Blend
from sae_pipeline.activations.batches.mixture import Mixture, training_rows
from sae_pipeline.activations.storage.paired import open_rows
from sae_pipeline.config.saes import Training, default_batch_size, default_rows
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.formats.checkpoint import read_sae
from sae_pipeline.dictionary.placement import hosted
from sae_pipeline.dictionary.ranks import ALONE, Ranks
from sae_pipeline.dictionary.registry import architecture_class
from sae_pipeline.dictionary.split import Split
from sae_pipeline.dictionary.training.cross_layer import AnyTrainer, CrossLayerTrainer
from sae_pipeline.dictionary.training.job import Job, Update
from sae_pipeline.dictionary.training.recipe import Recipe
from sae_pipeline.dictionary.training.sample import Sample, sample_rows
from sae_pipeline.dictionary.training.step import Trainer
from sae_pipeline.dictionary.training.warm_start import Usage, WarmStart
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.errors import ConfigError

_NEW_ROWS = 16384
_LEAST_CHANGE = 0.05
_CROSSCODER_K_START = 2
"""A feature of one source has the smaller codes, and with room for only k it is often never learned."""


def prepare(job: Job, device: str, ranks: Ranks) -> tuple[AnyTrainer, Mixture]:
    """The ranks share out the latents if the job says so, and else each batch's rows."""
    config = job.config
    ranks, holders = (ALONE, ranks) if job.is_split else (ranks, ALONE)
    memmaps = {site: Artifact(path) for site, path in job.memmaps.items()}
    sources = {name: open_rows([memmaps[site] for site in config.paired(name)], "train") for name in config.sources}
    size = config.batch_size or default_batch_size(default_rows(config, training_rows(sources[config.sources[0]])))
    quotas = config.quotas(size)
    mixture = Mixture(sources, quotas, config.seed, config.shuffle_rows, config.buffer_rows)
    if mixture.batch_size % ranks.count:
        raise ConfigError(
            f"A batch of {mixture.batch_size} does not divide among {ranks.count} devices. Set `batch_size`."
        )
    rows = default_rows(config, round(mixture.batches_per_epoch * mixture.batch_size))
    if mixture.streamed and not config.rows:  # a last step that is not full would cost a round of the next epoch
        rows = max(rows - rows % (mixture.batch_size * config.accumulate), 1)
    training = Training(**config.model_dump(include=set(Training.model_fields)))
    starts = [_read_start(job, folder, device) for folder in job.starts]
    previous = next(iter(starts), None)
    wiring = Wiring.of(config, mixture.widths)
    if not training.latents and (previous or len(wiring.read_sites) > 1):
        training = training.model_copy(update={"latents": previous.latents if previous else 8 * wiring.widths[0]})
    _check_parts(Split(training.latents or 8 * wiring.encoder_width, holders))
    recipe = Recipe.of(training, wiring.encoder_width, rows, mixture.batch_size)
    architecture = architecture_class(config.architecture, job.project_root)
    drawn, numbers = mixture.sample(sample_rows(wiring))
    sample = Sample(drawn, mixture.stats, numbers, mixture.quotas, wiring)
    if wiring.is_cross_layer:
        return CrossLayerTrainer(training, recipe, sample, device, ranks, starts, holders), mixture
    start = None
    if previous and job.update:
        recipe, start = _for_update(job, job.update, previous, recipe, mixture, drawn)
    elif previous:
        start = WarmStart.from_other(previous, training, wiring, drawn)
    if start:
        recipe = replace(recipe, k_start=1)
    elif len(wiring.decoders) > 1 and config.architecture == "batchtopk":
        recipe = replace(recipe, k_start=_CROSSCODER_K_START)
    return Trainer(architecture, training, recipe, sample, device, ranks, start, holders), mixture


def _read_start(job: Job, folder: Path, device: str) -> Sae:
    scratch = job.folder if job.is_split else None
    sae = read_sae(folder, job.project_root, named_code=job.named_code, scratch=scratch).requires_grad_(False)
    return hosted(sae, device) if job.is_split else sae.to(device)


def _check_parts(split: Split) -> None:
    last = split.part_of(split.ranks.count - 1)
    if last.start == last.stop:
        raise ConfigError(f"{split.latents} latents are too few to split among {split.ranks.count} devices. Use fewer.")


def _for_update(
    job: Job, update: Update, previous: Sae, whole: Recipe, mixture: Mixture, sample: Tensor
) -> tuple[Recipe, WarmStart]:
    """Also turns the mixture towards the new rows."""
    config = job.config
    fraction = update.new_fraction(job.config)
    usage = Usage.of(previous, sample)
    # Every row of a model that has moved is new, however little it has changed. The rise in error tells how much.
    old_error = None if update.fvu_before is None else update.fvu_before * usage.variance
    change = fraction if old_error is None else min(max(2 * (1 - old_error / usage.error), _LEAST_CHANGE), 1)
    recipe = whole.for_update(change)
    new_rows = []
    random = np.random.default_rng(config.seed)
    for source, quota in config.quotas(whole.batch_size).items():
        length = recipe.steps * config.accumulate * quota
        blend = Blend.of(update.new[source], recipe.steps / whole.steps, length, update.number)
        new = mixture.blend_in(source, blend, update.seen[source].path if source in update.seen else None)
        count = round(_NEW_ROWS * quota / whole.batch_size * update.new[source] / (fraction or 1))
        new_rows.append(new[np.sort(random.choice(len(new), min(count, len(new)), replace=False))])
    drawn = torch.cat(new_rows)
    dead_rows = whole.dead_steps * whole.batch_size * config.accumulate
    drawn = drawn[random.permutation(len(drawn))]
    return recipe, WarmStart.from_own(previous, usage, drawn, fraction, old_error, dead_rows, update)
