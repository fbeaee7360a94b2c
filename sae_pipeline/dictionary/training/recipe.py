"""The settings that follow from a run's length and width, unless the user gave them."""

import math
from dataclasses import dataclass, replace
from typing import Any

from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.base import Defaults, Sae
from sae_pipeline.dictionary.registry import BUILT_IN

_STAIRS = 8
_FALLING_SHARE = 0.8
_SKIP_RATE = 0.3
"""Every row moves all of a skip, and only a few latents."""
_SHORTEST_UPDATE = 0.1
_UPDATE_PER_NEW = 2.5
_FEWEST_UPDATE_STEPS = 32
_LOWEST_UPDATE_RATE = 0.015
_USUAL_UPDATE_RATE = 0.05
_UPDATE_ENCODER_RATE = 4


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
    nested_dropout: float
    rates: dict[str, float]
    """Multiples of the class's own."""
    lift: float
    k_start: float
    recorded: dict[str, Any]
    """Settings to fill in."""
    momentum: float
    update_rate: float
    reborn_rate: float = 1.0
    """A further multiple of the rate, for the latents that an update starts afresh."""

    @classmethod
    def of(cls, config: Training, width: int, rows: int, batch_size: int) -> "Recipe":
        rows_per_step = batch_size * config.accumulate
        steps = math.ceil(rows / rows_per_step)
        cosine = config.schedule == "cosine"
        if config.warmup_fraction is None:
            warmup = 0.1 if cosine else min(0.02, 1000 / steps)
        else:
            warmup = config.warmup_fraction
        # Adam moves each weight by about lr, so a row moves by lr·√d; longer runs want smaller steps.
        lr = 3e-3 * math.sqrt(768 / width) * (512 / max(steps, 128)) ** 0.4 * (rows_per_step / 1024) ** 0.2
        latents = config.latents or 8 * width
        dead_rows = config.dead_window or min(max(rows // 64, 32 * latents // config.k), 10_000_000)
        architecture = BUILT_IN.get(config.architecture, Sae)
        aux_weight = architecture.default_aux_weight if config.aux_weight is None else config.aux_weight
        defaults = architecture.defaults
        defaults = defaults._replace(**config.model_dump(include=set(Defaults._fields) - {"lr"}, exclude_none=True))
        skip_rate = {"W_skip": _SKIP_RATE} if config.skip else {}
        return cls(
            steps=steps,
            batch_size=batch_size,
            lr=config.lr or min(defaults.lr * lr, 0.02),
            schedule=config.schedule,
            warmup_steps=round(warmup * steps),
            decay_steps=round(defaults.decay_fraction * steps),
            whiten=0.25 if config.whiten is None else config.whiten,
            aux_weight=aux_weight,
            dead_steps=math.ceil(dead_rows / rows_per_step),
            nested_dropout=defaults.nested_dropout,
            rates={"encoder": defaults.encoder_rate, "b_enc": defaults.bias_rate} | skip_rate,
            lift=defaults.lift if aux_weight else 0,
            k_start=defaults.k_start,
            momentum=defaults.momentum,
            update_rate=1.0 if config.lr else defaults.update_rate,
            recorded={key: value for key, value in defaults.recorded.items() if getattr(config, key) is None},
        )

    def for_update(self, new_fraction: float) -> "Recipe":
        """Long enough to replay some old rows beside each new one. Latents wander at the full rate, so it has less."""
        share = max(_SHORTEST_UPDATE, _UPDATE_PER_NEW * new_fraction)
        steps = min(max(int(self.steps * share), _FEWEST_UPDATE_STEPS), self.steps)
        rate = max(_LOWEST_UPDATE_RATE, min(new_fraction, _USUAL_UPDATE_RATE), new_fraction**2 / 2)
        return replace(
            self,
            steps=steps,
            lr=self.lr * rate * self.update_rate,
            reborn_rate=1 / rate,
            # A feature is its decoder row. Its encoder must still learn not to fire on what is new.
            rates={name: each * min(_UPDATE_ENCODER_RATE, 1 / rate) for name, each in self.rates.items()},
            schedule="linear",
            warmup_steps=min(math.ceil(steps / 5), max(self.warmup_steps, 20)),  # Adam's moments start from nothing
            decay_steps=round(0.7 * steps),
        )

    def takes_stock_at(self, step: int) -> bool:
        """Whether the dead latents are listed anew before that step."""
        interval = min(max(self.dead_steps // 2, 8), 100)
        return step % interval == 0 or step in (1, 2, 4)

    def k_multiple(self, step: int) -> float:
        """It falls from `k_start` to 1 in a few stairs, since each needs a CUDA graph of its own."""
        stairs_left = round(_STAIRS * max(1 - step / (_FALLING_SHARE * self.steps), 0))
        return 1 + (self.k_start - 1) * stairs_left / _STAIRS

    def rate(self, step: int) -> float:
        """The learning rate of a step counted from 0: never above the peak or below zero, even past the end."""
        if self.schedule == "cosine":
            if step < self.warmup_steps:
                return self.lr * (0.1 + 0.9 * step / self.warmup_steps)
            done = min((step - self.warmup_steps) / max(self.steps - self.warmup_steps, 1), 1)
            return self.lr * (0.1 + 0.45 * (1 + math.cos(math.pi * done)))
        rising = (step + 1) / max(self.warmup_steps, 1)
        falling = (self.steps - step) / max(self.decay_steps, 1)
        return self.lr * max(min(1, rising, falling), 0)
