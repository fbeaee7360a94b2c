"""Initial weights, and fitting thresholds to a wanted L0."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae_pipeline.kernels import ops
from sae_pipeline.kernels.choice import backend_for
from sae_pipeline.sae.base import Sae
from sae_pipeline.training.normalizer import Normalizer

_CALIBRATION_ROWS = 1024
_DATA_SHARE = 0.7
_ALIKE, _MOST_RESERVED = 0.9, 4
_LATENTS_AT_ONCE = 2048
"""All at once, the temporaries would set the run's peak memory."""


@torch.no_grad()
def initialize(sae: Sae, normalizer: Normalizer, sample: Tensor) -> None:
    """Tied directions from data rows and noise, with the encoder scaled so that k of them add up to about a row."""
    random = torch.Generator().manual_seed(sae.config.seed)
    trial, pool = normalizer.targets(sample[:256]), sample[256:] if len(sample) > 512 else sample
    for latents in torch.arange(sae.latents).split(_LATENTS_AT_ONCE):
        rows = normalize(normalizer.targets(pool[latents % len(pool)]))
        noise = normalize(torch.randn(rows.shape, generator=random))
        sae.W_dec[latents] = directions = normalize(_DATA_SHARE * rows + (1 - _DATA_SHARE) * noise)
        sae.encoder[latents] = normalize(normalizer.inputs(directions, torch.float32))
    inputs = normalizer.inputs(trial, torch.float32)
    rebuilt = ops.decode(ops.top_k(inputs, sae.encoder, sae.b_enc, sae.k).relu(), sae.W_dec)
    best = (rebuilt * trial).sum() / rebuilt.square().sum().clamp(min=1e-30)
    sae.encoder.mul_(best.clamp(0.02, 1))
    calibrate(sae, inputs)


@torch.no_grad()
def reserve_for_outliers(sae: Sae, normalizer: Normalizer, outliers: Tensor) -> None:
    """Each direction that outliers share gets a latent, which the others start blind to.

    Otherwise half the dictionary fires on such a row, and an L1 penalty silences all of it there for good.
    """
    left = normalize(normalizer.targets(outliers[:256]))
    for latent in range(sae.latents - 1, sae.latents - 1 - min(_MOST_RESERVED, sae.latents // 32), -1):
        alike = left @ left.T > _ALIKE
        if not len(left) or alike.sum(1).max() < 2:
            return
        chosen = alike[alike.sum(1).argmax()]
        direction, left = normalize(left[chosen].mean(0, keepdim=True)), left[~chosen]
        seen = normalizer.inputs(direction, torch.float32)[0]
        reader = seen / seen.square().sum()
        sae.encoder.addr_(sae.encoder @ seen, reader, alpha=-1)
        sae.W_dec[latent], sae.encoder[latent] = direction[0], reader


@torch.no_grad()
def calibrate(sae: Sae, inputs: Tensor) -> None:
    """Moves all thresholds together, if the architecture has any, so that k latents fire per row of `inputs`."""
    if sae.firing_margin(sae.b_enc) is None:
        return
    tops = []
    for part in inputs.split(_CALIBRATION_ROWS):
        margins = sae.firing_margin(backend_for(part.device).product(part, sae.encoder.data, sae.b_enc.data))
        assert margins is not None
        tops.append(margins.topk(min(32 * sae.k, sae.latents), sorted=False).values.flatten())
    margins = torch.cat(tops)
    sae.raise_threshold(margins.topk(min(sae.k * len(inputs) + 1, len(margins)), sorted=False).values.min())
