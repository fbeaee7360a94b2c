"""How fast an SAE trains and encodes here."""

import time
from pathlib import Path

import numpy as np
import torch

from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.config.saes import SaeConfig, Training
from sae_pipeline.dictionary.registry import architecture_class
from sae_pipeline.dictionary.training.cross_layer import AnyTrainer, CrossLayerTrainer
from sae_pipeline.dictionary.training.recipe import Recipe
from sae_pipeline.dictionary.training.sample import Sample, sample_rows
from sae_pipeline.dictionary.training.step import Trainer
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.engine.hardware import on_device
from sae_pipeline.models.timing import seconds_each


def time_training(
    config: SaeConfig, widths: tuple[int, ...], rows: int, batch_size: int, root: Path, device: str
) -> dict[str, float]:
    """Seconds to `start`, to `train` on a row and to `encode` one, on random rows."""
    wiring = Wiring.of(config, widths)
    width = sum(widths)
    keys = config.model_dump(include=set(Training.model_fields))
    training = Training.model_validate(keys | {"latents": config.latents or 8 * widths[0]})
    sample = torch.randn((max(sample_rows(wiring), batch_size), width), generator=torch.Generator().manual_seed(0))
    stats = Stats(np.zeros(width), np.ones(width), len(sample))
    recipe = Recipe.of(training, wiring.encoder_width, rows, batch_size)
    with on_device(device):
        began = time.perf_counter()
        architecture = architecture_class(config.architecture, root)
        drawn = Sample.of_one_source(sample, stats, batch_size, wiring)
        trainer: AnyTrainer
        if wiring.is_cross_layer:
            trainer = CrossLayerTrainer(training, recipe, drawn, device)
        else:
            trainer = Trainer(architecture, training, recipe, drawn, device)
        start = time.perf_counter() - began
        batches = sample[: len(sample) // batch_size * batch_size].to(device)
        batches = batches.view(-1, batch_size, width)
        step = seconds_each(
            lambda: trainer.step([batches[trainer.steps_done % len(batches)]] * config.accumulate), device
        )
        sae = trainer.export()
        assert sae is not None
        sae.to(device)
        some = wiring.shaped(batches[0, :1024, wiring.inputs])
        with torch.no_grad():
            encode = seconds_each(lambda: sae.encode(some).nonzero(), device, 0.5) / len(some)
    return {"start": start, "train": step / batch_size / config.accumulate, "encode": encode}
