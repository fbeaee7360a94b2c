"""Initial weights, and fitting thresholds to a wanted L0."""

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.least_squares import LeastSquares
from sae_pipeline.dictionary.training.normalizer import Normalizer
from sae_pipeline.kernels.choice import backend_for

_MARGINS_AT_ONCE = 1 << 22
_DATA_SHARE = 0.7
_ALIKE = 0.9
_MOST_RESERVED = 4
_LATENTS_AT_ONCE = 2048
"""All at once, the temporaries would set the run's peak memory."""


@torch.no_grad()
def initialize(sae: Sae, normalizer: Normalizer, sample: Tensor) -> None:
    """Directions from data rows and noise, with the encoder scaled so that k of them add up to about a row.

    A transcoder's latent reads a row's input, and writes what the skip leaves of that row's target. Others are tied.
    """
    random = torch.Generator().manual_seed(sae.config.seed)
    wiring = sae.wiring
    trial = normalizer.normalized(sample[:256])
    pool = sample[256:] if len(sample) > 512 else sample
    if sae.config.skip:
        _start_skip(sae, normalizer, sample)

    def unexplained(rows: Tensor) -> Tensor:
        skipped = linear(normalizer.inputs(rows, torch.float32), sae.W_skip, sae.b_dec) if sae.config.skip else 0
        return rows[:, wiring.targets] - skipped

    def noise(rows: int, width: int) -> Tensor:
        copies = len(wiring.decoders)  # noise must not set sources apart
        return normalize(torch.randn((rows, width // copies), generator=random).repeat(1, copies))

    def near(rows: Tensor, noise: Tensor) -> Tensor:
        return normalize(_DATA_SHARE * normalize(rows) + (1 - _DATA_SHARE) * noise)

    split = sae.split
    for numbers in torch.arange(split.latents).split(_LATENTS_AT_ONCE):
        # A part draws the others' noise too, so that it starts as it would in the whole dictionary.
        target_noise = noise(len(numbers), wiring.target_width)
        input_noise = target_noise if wiring.reconstructs else noise(len(numbers), wiring.input_width)
        is_own = split.holds(numbers)
        if not is_own.any():
            continue
        latents = numbers[is_own] - split.own.start
        rows = normalizer.normalized(pool[numbers[is_own] % len(pool)])
        sae.W_dec[latents] = directions = near(unexplained(rows), target_noise[is_own])
        read = directions if wiring.reconstructs else near(rows[:, wiring.inputs], input_noise[is_own])
        sae.encoder[latents] = normalize(normalizer.inputs(read, torch.float32))
    inputs = normalizer.inputs(trial, torch.float32)
    rebuilt = sae.decoded(split.top_k(inputs, sae.encoder, sae.b_enc, sae.k))
    best = (rebuilt * unexplained(trial)).sum() / rebuilt.square().sum().clamp(min=1e-30)
    sae.encoder.mul_(best.clamp(0.02, 1))
    calibrate(sae, inputs)


def _start_skip(sae: Sae, normalizer: Normalizer, sample: Tensor) -> None:
    fit = LeastSquares()
    for rows in map(normalizer.normalized, sample.split(4096)):
        fit.add(normalizer.inputs(rows, torch.float32), rows[:, sae.wiring.targets])
    for weight, value in zip((sae.W_skip, sae.b_dec), fit.solve(), strict=True):
        weight.copy_(value)


@torch.no_grad()
def reserve_for_outliers(sae: Sae, normalizer: Normalizer, outliers: Tensor) -> None:
    """Each direction that outliers share gets a latent, which the others start blind to.

    Otherwise half the dictionary fires on such a row, and an L1 penalty silences all of it there for good.
    """
    left = normalize(normalizer.normalized(outliers[:256]))
    own = sae.split.own
    latents = sae.split.latents
    for latent in range(latents - 1, latents - 1 - min(_MOST_RESERVED, latents // 32), -1):
        alike = left @ left.T > _ALIKE
        if not len(left) or alike.sum(1).max() < 2:
            return
        chosen = alike[alike.sum(1).argmax()]
        direction = normalize(left[chosen].mean(0, keepdim=True))
        left = left[~chosen]
        seen = normalizer.inputs(direction, torch.float32)[0]
        reader = seen / seen.square().sum()
        sae.encoder.addr_(sae.encoder @ seen, reader, alpha=-1)
        if own.start <= latent < own.stop:
            sae.W_dec[latent - own.start] = direction[0]
            sae.encoder[latent - own.start] = reader


@torch.no_grad()
def calibrate(sae: Sae, inputs: Tensor) -> None:
    """Moves all thresholds together, if the architecture has any, so that k latents fire per row of `inputs`."""
    if sae.firing_margin(sae.b_enc) is None:
        return
    tops = []
    for part in inputs.split(min(max(_MARGINS_AT_ONCE // sae.latents, 32), 1024)):
        margins = sae.firing_margin(backend_for(part.device).product(part, sae.encoder.data, sae.b_enc.data))
        assert margins is not None
        tops.append(margins.topk(min(32 * sae.k, sae.latents), sorted=False).values.flatten())
    count = min(sae.k * len(inputs) + 1, sae.split.latents * len(inputs))
    sae.raise_threshold(sae.split.kth_largest(torch.cat(tops)[None], count)[0, 0])
