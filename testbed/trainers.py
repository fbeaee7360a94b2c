"""Trainers on rows in memory, with no store."""

import torch

from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.ranks import ALONE
from sae_pipeline.dictionary.registry import BUILT_IN
from sae_pipeline.dictionary.training.cross_layer import CrossLayerTrainer
from sae_pipeline.dictionary.training.recipe import Recipe
from sae_pipeline.dictionary.training.sample import Sample
from sae_pipeline.dictionary.training.step import Trainer


def make_trainer(rows, steps=100, batch_size=128, device="cpu", wiring=None, start=None, holders=ALONE, **settings):
    config = Training(**{"latents": 64, "k": 3} | settings)
    stats = Stats(rows.double().mean(0).numpy(), rows.double().var(0, correction=0).numpy(), len(rows))
    recipe = Recipe.of(config, rows.shape[1], steps * batch_size * config.accumulate, batch_size)
    sample = Sample.of_one_source(rows[:8192], stats, batch_size, wiring)
    if wiring and wiring.is_cross_layer:
        return CrossLayerTrainer(config, recipe, sample, device, holders=holders)
    return Trainer(BUILT_IN[config.architecture], config, recipe, sample, device, start=start, holders=holders)


def restore(trainer, other):
    """Gives the trainer the other's state, as a checkpoint would."""
    for name, tensor in trainer.state().tensors.items():
        tensor.copy_(other.state().tensors[name])
    trainer.resume_at(other.steps_done)


def run(trainer, rows, steps=None):
    size = trainer.recipe.batch_size
    accumulate = trainer.config.accumulate
    groups = rows[: len(rows) // (size * accumulate) * size * accumulate].view(-1, accumulate, size, rows.shape[1])
    device = trainer.state().tensors["totals"].device
    for _ in range(steps or trainer.recipe.steps):
        trainer.step(groups[trainer.steps_done % len(groups)].to(device))
    return trainer


@torch.no_grad()
def fvu(sae, rows):
    return float((sae(rows) - rows).square().sum() / (rows - rows.mean(0)).square().sum())
