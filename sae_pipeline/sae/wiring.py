"""What a dictionary reads, and what it predicts, of sites whose rows lie side by side."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

from torch import Tensor

from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.errors import ConfigError


@dataclass(frozen=True)
class Wiring:
    """An SAE has one site. A crosscoder reads and predicts all of its own. A transcoder predicts its second."""

    widths: tuple[int, ...]
    is_transcoder: bool = False

    @classmethod
    def of(cls, config: SaeConfig, widths: tuple[int, ...]) -> Self:
        if config.crosscode and len(set(widths)) > 1:
            listed = ", ".join(f"{name} has {width}" for name, width in zip(config.crosscode, widths, strict=True))
            raise ConfigError(f"`crosscode` needs sites of one width, and {listed}. Choose other sites.")
        return cls(widths, bool(config.target))

    @property
    def is_crosscoder(self) -> bool:
        return len(self.widths) > 1 and not self.is_transcoder

    @property
    def sites(self) -> list[slice]:
        """Each one's columns."""
        return [slice(*ends) for ends in pairwise([0, *accumulate(self.widths)])]

    @property
    def inputs(self) -> slice:
        return self.sites[0] if self.is_transcoder else slice(None)

    @property
    def targets(self) -> slice:
        return self.sites[1] if self.is_transcoder else slice(None)

    @property
    def input_width(self) -> int:
        return self.widths[0] if self.is_transcoder else sum(self.widths)

    @property
    def target_width(self) -> int:
        return self.widths[1] if self.is_transcoder else sum(self.widths)

    def shaped(self, flat: Tensor) -> Tensor:
        """As `encode` takes inputs and `decode` gives targets: a crosscoder's are [..., sources, width]."""
        return flat.unflatten(-1, (len(self.widths), -1)) if self.is_crosscoder else flat

    def __str__(self) -> str:
        if self.is_transcoder:
            return f"a transcoder from width {self.widths[0]} to {self.widths[1]}"
        sources = f"a crosscoder of {len(self.widths)} sources" if self.is_crosscoder else "an SAE"
        return f"{sources} of width {self.widths[0]}"
