"""Finishing an SAE on the model's own predictions, after Karvonen (2025).

The loss is the KL divergence that splicing the SAE in causes, beside the squared error. Only the decoder is changed:
by one linear map that all its rows share, a gain for each latent, and its bias. Every token bears on that map, so few
are needed. And every latent fires where it did, as strongly as it did.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div

from sae_pipeline.analysis.evaluation.coding import rows_at_once, spread
from sae_pipeline.analysis.evaluation.splice import replacing
from sae_pipeline.analysis.evaluation.tracing import TracedRows
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.placement import sparse_form
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import units
from sae_pipeline.kernels.portable import Portable
from sae_pipeline.models.adapter import Items, ModelAdapter
from sae_pipeline.models.hooks import run_checked

_TOKENS_PER_STEP = 256
_HELD_OUT_TOKENS = 2048
_ERROR_WEIGHT = 0.5
"""Of the squared error against the KL, each as a share of its present size."""
_MAP_RATE = 0.15
"""It is divided by the width."""
_GAIN_RATE = 3e-3
_BIAS_RATE = 1e-3
_STEPS_AT_FULL_RATE = 64
"""A longer finish has lower rates."""


@dataclass(frozen=True)
class Finish:
    tokens: int
    kl_before: float
    kl_after: float
    """These two are per held-out token."""

    @property
    def has_helped(self) -> bool:
        return self.kl_after < self.kl_before


class _Adjusted(nn.Module):
    """The SAE with its decoder adjusted. It starts as the SAE itself."""

    def __init__(self, sae: Sae, deviation: float) -> None:
        super().__init__()
        self._sae = sae
        self._deviation = deviation
        self.shared_map = nn.Parameter(sae.b_dec.new_zeros((sae.width, sae.width)))
        self.log_gains = nn.Parameter(torch.zeros_like(sae.b_enc))
        self.shift = nn.Parameter(torch.zeros_like(sae.b_dec))

    def forward(self, x: Tensor) -> Tensor:
        sae = self._sae
        parts = []
        for rows in x.to(sae.b_dec.device).split(rows_at_once(sae)):
            with torch.no_grad():
                pattern, values = sparse_form(sae.encode(rows))
            summed = Portable().decode(pattern, values * self.log_gains.exp()[pattern.latents], sae.W_dec.data)
            parts.append(sae.restore(summed + summed @ self.shared_map + self._bias(), rows))
        return torch.cat(parts).to(x.device)

    def _bias(self) -> Tensor:
        return self._sae.b_dec + self._deviation * self.shift

    @torch.no_grad()
    def fold(self) -> None:
        """Makes the SAE itself compute this."""
        sae = self._sae
        bias = self._bias()
        sae.b_enc.add_(sae.encoder @ (bias - sae.b_dec))  # the encoder subtracts `b_dec`, and must see what it saw
        sae.b_dec.copy_(bias)
        for rows, gains in zip(sae.W_dec.split(8192), self.log_gains.exp().split(8192), strict=True):
            rows.copy_(gains[:, None] * (rows + rows @ self.shared_map))


def finish_on_kl(
    sae: Sae, adapter: ModelAdapter, trace: TracedRows, deviation: float, tokens: int, runtime: Runtime
) -> Finish:
    """Changes the SAE in place, if that lowers the KL on held-out text. `deviation` is the rows', per dimension."""
    adapter.module.requires_grad_(False)
    adjusted = _Adjusted(sae, 1.0 if sae.config.standardize else deviation)
    steps = _steps(trace, tokens)
    slower = min((_STEPS_AT_FULL_RATE / steps) ** 0.5, 1)
    rates = (
        (adjusted.shared_map, _MAP_RATE / sae.width),
        (adjusted.log_gains, _GAIN_RATE),
        (adjusted.shift, _BIAS_RATE),
    )
    optimizer = torch.optim.Adam([{"params": [each], "lr": rate * slower} for each, rate in rates], betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 4, 1, (steps - step) / (0.7 * steps))
    )

    # A streamed set has stored only a sample, and the finish may use all the training text.
    training = np.flatnonzero(trace.batcher.dataset.table["split"] == units.TRAIN)
    progress = Progress(runtime.log, "Finishing on the model's KL", steps, "steps")
    seen = 0
    for batch in progress.track(_batches(adapter, trace, training, steps, sae.config.seed)):
        kl, error = _losses(adapter, trace, batch, adjusted, _log_probabilities(adapter, batch))
        optimizer.zero_grad()
        if kl > 0 and error > 0:  # a batch may have no row at all
            (kl / kl.detach() + _ERROR_WEIGHT * error / error.detach()).backward()
        optimizer.step()
        schedule.step()
        seen += int(batch.attention_mask.sum())

    finish = Finish(seen, *_held_out_kl(adapter, trace, [_Adjusted(sae, deviation), adjusted]))
    if finish.has_helped:
        adjusted.fold()
    return finish


def _windows_per_step(trace: TracedRows) -> int:
    return max(_TOKENS_PER_STEP // int(trace.batcher.spec.text["context"]), 1)


def _steps(trace: TracedRows, tokens: int) -> int:
    return -(-tokens // (_windows_per_step(trace) * int(trace.batcher.spec.text["context"])))


def _batches(adapter: ModelAdapter, trace: TracedRows, numbers: np.ndarray, steps: int, seed: int) -> Iterator[Items]:
    """Windows of those units, drawn evenly."""
    batcher = trace.batcher
    starts = units.starts(batcher.dataset.table["count"][numbers])
    size = _windows_per_step(trace)
    windows = np.random.default_rng(seed).permutation(spread(int(starts[-1]), steps * size))
    for drawn in np.resize(windows, (steps, size)):
        places = np.searchsorted(starts, drawn, "right") - 1
        yield next(batcher.batches(adapter, *batcher.load_items(numbers[places], drawn - starts[places]), size))[1]


def _log_probabilities(adapter: ModelAdapter, batch: Items, *, with_gradient: bool = False) -> Tensor:
    """[tokens, vocabulary]"""
    with torch.set_grad_enabled(with_gradient):
        logits = run_checked(adapter, batch)
        return logits[batch.attention_mask.to(logits.device)].float().log_softmax(-1)


def _losses(
    adapter: ModelAdapter, trace: TracedRows, batch: Items, predict: Callable[[Tensor], Tensor], truth: Tensor
) -> tuple[Tensor, Tensor]:
    """The KL for each token, and the squared error."""
    errors = []

    def edit(x: Tensor) -> Tensor:
        predicted = predict(x)
        errors.append((predicted - x).square().sum())
        return predicted

    with replacing(adapter, trace.provenance, edit)(batch):
        spliced = _log_probabilities(adapter, batch, with_gradient=torch.is_grad_enabled())
    kl = kl_div(spliced, truth, reduction="batchmean", log_target=True)
    return kl, torch.stack(errors).sum().to(kl.device)


@torch.no_grad()
def _held_out_kl(adapter: ModelAdapter, trace: TracedRows, candidates: list[_Adjusted]) -> list[float]:
    numbers = trace.numbers["val" if len(trace.numbers["val"]) else "train"]
    found = []
    for batch in _batches(adapter, trace, numbers, max(_steps(trace, _HELD_OUT_TOKENS), 4), 0):
        truth = _log_probabilities(adapter, batch)
        found.append([float(_losses(adapter, trace, batch, each, truth)[0]) for each in candidates])
    return list(map(float, np.mean(found, 0)))
