"""The settings that follow from a run's length and width, unless the user gave them."""

import math
from dataclasses import dataclass

from sae_pipeline.config.saes import Training
from sae_pipeline.sae.base import Sae
from sae_pipeline.sae.registry import BUILT_IN


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch_size: int
    """Over all devices, for one of the accumulated batches."""
    lr: float
    schedule: str
    warmup_steps: int
    decay_steps: int
    whiten: float
    aux_weight: float
    dead_steps: int
    """Steps without firing after which a latent is dead."""

    @classmethod
    def of(cls, config: Training, width: int, rows: int, batch_size: int) -> "Recipe":
        rows_per_step = batch_size * config.accumulate
        steps = math.ceil(rows / rows_per_step)
        cosine = config.schedule == "cosine"
        warmup = (
            (0.1 if cosine else min(0.02, 1000 / steps)) if config.warmup_fraction is None else config.warmup_fraction
        )
        # Adam moves each weight by about lr, so a row moves by lr·√d; longer runs want smaller steps.
        lr = 3e-3 * math.sqrt(768 / width) * (512 / max(steps, 128)) ** 0.4 * (rows_per_step / 1024) ** 0.2
        latents = config.latents or 8 * width
        dead_rows = config.dead_window or min(max(rows // 64, 32 * latents // config.k), 10_000_000)
        aux_weight = BUILT_IN.get(config.architecture, Sae).default_aux_weight
        return cls(
            steps=steps,
            batch_size=batch_size,
            lr=config.lr or min(lr, 0.02),
            schedule=config.schedule,
            warmup_steps=round(warmup * steps),
            decay_steps=round((0.35 if config.decay_fraction is None else config.decay_fraction) * steps),
            whiten=0.25 if config.whiten is None else config.whiten,
            aux_weight=aux_weight if config.aux_weight is None else config.aux_weight,
            dead_steps=math.ceil(dead_rows / rows_per_step),
        )

    def rate(self, step: int) -> float:
        """The learning rate of a step counted from 0: never above the peak or below zero, even past the end."""
        if self.schedule == "cosine":
            if step < self.warmup_steps:
                return self.lr * (0.1 + 0.9 * step / self.warmup_steps)
            done = min((step - self.warmup_steps) / max(self.steps - self.warmup_steps, 1), 1)
            return self.lr * (0.1 + 0.45 * (1 + math.cos(math.pi * done)))
        rising, falling = (step + 1) / max(self.warmup_steps, 1), (self.steps - step) / max(self.decay_steps, 1)
        return self.lr * max(min(1, rising, falling), 0)
