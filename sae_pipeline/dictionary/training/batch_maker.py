"""From a device's share of raw rows to the `Batch` that an architecture's loss takes."""

import torch
from torch import Tensor

from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.batch import Batch, Sparsity
from sae_pipeline.dictionary.ranks import Ranks
from sae_pipeline.dictionary.training.normalizer import Normalizer
from sae_pipeline.dictionary.training.row_scales import RowScales, Scaled
from sae_pipeline.dictionary.training.sample import Sample
from sae_pipeline.kernels import ops

_FEWEST_SKIP_ROWS = 1024
"""Every row bears on all of a skip, so a part of a larger batch gives a good enough gradient."""


class BatchMaker:
    def __init__(
        self, sae: Sae, normalizer: Normalizer, typical: Sample, batch_size: int, dtype: torch.dtype, ranks: Ranks
    ) -> None:
        """`normalizer` and the `typical` rows are on the CPU, and `sae` is on the device that it trains on."""
        device = str(sae.b_dec.device)
        self._sae = sae
        self._batch_size = batch_size
        self._dtype = dtype
        self._ranks = ranks
        self._row_scales = RowScales(typical, normalizer, ranks.share(batch_size), bool(sae.config.balance), device)

        self.normalizer = normalizer.on(device, dtype)
        for value in vars(self.normalizer).values():
            if isinstance(value, Tensor):
                ranks.from_first(value)
                sae.split.ranks.from_first(value)

        rows = batch_size // ranks.count
        self.fvu_weights = torch.full((rows,), 1 / len(sae.b_dec) / normalizer.deviation**2 / rows, device=device)
        """[rows]: with these, squared errors sum to the batch's FVU."""

        self._most_outliers: int | None = None
        if sae.firing_margin(sae.b_enc) is not None:
            # On an outlier, half the dictionary may pass its thresholds. So few leave most codes to the other rows.
            self._most_outliers = max(sae.k * rows // (4 * sae.split.latents), 1)

    def make(self, raw: Tensor, sparsity: Sparsity) -> tuple[Batch, Scaled]:
        """The batch, and which of its rows are outliers."""
        rows = self.normalizer.normalized(raw)
        scaled = self._row_scales.of(rows, self._most_outliers)
        targets = rows[:, self._sae.wiring.targets]
        weights = self._loss_weights(targets, scaled.scales)
        inputs = self.normalizer.inputs(rows, self._dtype)
        if self._sae.config.skip:
            targets = ops.subtract_skip(targets, inputs, self._sae.W_skip, self._rows_that_train_the_skip())
        batch = Batch(inputs, targets, weights, sparsity, self.normalizer.deviation, scaled.scales, ranks=self._ranks)
        return batch, scaled

    def _loss_weights(self, targets: Tensor, scales: Tensor) -> Tensor:
        if self._sae.config.loss != "normalized_mse":
            return self.fvu_weights * scales.square()
        uncentred = targets + self.normalizer.start[self._sae.wiring.targets]
        floor = 1e-6 * targets.shape[1] * self.normalizer.deviation**2
        weights = 1 / len(targets) / uncentred.square().sum(1).clamp(min=floor)
        return weights * (scales > 0)

    def _rows_that_train_the_skip(self) -> slice:
        # An odd stride also meets the rows that have nested dropout.
        stride = max(self._batch_size // _FEWEST_SKIP_ROWS - 1, 0) | 1
        return self._ranks.strided(self._batch_size, stride)
