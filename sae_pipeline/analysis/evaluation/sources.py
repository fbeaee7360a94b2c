"""The rows that a dictionary is judged on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sae_pipeline.activations.storage.outliers import Spread
from sae_pipeline.activations.storage.paired import open_rows, widths_of
from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.analysis.evaluation.coding import spread
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.datasets.quotas import Quotas
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.engine.store.artifact import Artifact

_SPREAD_ROWS = 8192


@dataclass
class Source:
    """One site's rows, or those of paired sites side by side."""

    train: Activations
    held_out: Activations
    """The training rows again, where there is no holdout."""
    share: float
    """Of a training batch."""
    wiring: Wiring
    only: int | None = None
    """The one of a crosscoder's sites that is judged."""

    @classmethod
    def of(cls, memmaps: Sequence[Artifact], config: SaeConfig, share: float = 1.0) -> "Source":
        train = open_rows(memmaps, "train")
        val = open_rows(memmaps, "val")
        return cls(train, val if len(val) else train, share, Wiring.of(config, widths_of(train)))

    def by_site(self) -> list["Source"]:
        """Of a crosscoder."""
        return [replace(self, only=number) for number in range(len(self.wiring.widths))]

    @cached_property
    def usual(self) -> Spread:
        return Spread.of(self.targets(self._sample()))

    def _sample(self) -> Tensor:
        return self.train[spread(len(self.train), _SPREAD_ROWS)]

    @cached_property
    def _scales(self) -> Tensor:
        """They come from the rows alone, so that any two crosscoders are judged alike."""
        rows = self._sample()
        width = self.wiring.widths[-1]
        written = [self.wiring.sites[site] for site in self.wiring.written_sites]
        sizes = torch.tensor([Spread.of(rows[:, site]).typical for site in written])
        return sizes.reciprocal().mul(width**0.5).repeat_interleave(width)

    def judged(self, targets: Tensor) -> Tensor:
        """Flat targets or predictions, as errors are measured on them. A crosscoder's sites count alike."""
        if self.only is not None:
            return targets[..., self.wiring.sites[self.only]]
        if len(self.wiring.decoders) == 1:
            return targets
        return targets * self._scales.to(targets.device)

    def targets(self, rows: Tensor) -> Tensor:
        return self.judged(rows[..., self.wiring.targets])


def open_source(memmaps: Mapping[str, Artifact], config: SaeConfig, name: str, share: float = 1.0) -> Source:
    return Source.of([memmaps[site] for site in config.paired(name)], config, share)


def open_sources(memmaps: Mapping[str, Artifact], config: SaeConfig) -> dict[str, Source]:
    shares = Quotas(config.quotas(batch_size=1)).shares
    return {name: open_source(memmaps, config, name, share) for name, share in shares.items()}
