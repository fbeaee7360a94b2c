"""A dictionary as blocks: which sites each encoder block reads, and which site each decoder block writes."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.errors import ConfigError


class EncoderBlock(NamedTuple):
    """Computes an equal share of the latents."""

    sites: range
    """The sites that it reads."""


class DecoderBlock(NamedTuple):
    site: int
    """The site that it writes."""
    encoders: range
    """The encoder blocks whose latents it writes from."""


@dataclass(frozen=True)
class Wiring:
    """The blocks of a dictionary, over sites whose rows lie side by side. Sites are numbered in that order."""

    widths: tuple[int, ...]
    encoders: tuple[EncoderBlock, ...]
    decoders: tuple[DecoderBlock, ...]

    @classmethod
    def sae(cls, width: int) -> Self:
        """Reads one site, and writes the same."""
        return cls.crosscoder((width,))

    @classmethod
    def crosscoder(cls, widths: tuple[int, ...]) -> Self:
        """One encoder block reads all the sites, and each site has a decoder block."""
        sites = range(len(widths))
        return cls(widths, (EncoderBlock(sites),), tuple(DecoderBlock(site, range(1)) for site in sites))

    @classmethod
    def transcoder(cls, input_width: int, target_width: int) -> Self:
        """Reads the first site, and writes the second."""
        return cls((input_width, target_width), (EncoderBlock(range(1)),), (DecoderBlock(1, range(1)),))

    @classmethod
    def cross_layer(cls, layers: int, width: int) -> Self:
        """The layers' inputs, and then their targets. Each target is written by its own layer and all earlier ones."""
        encoders = tuple(EncoderBlock(range(layer, layer + 1)) for layer in range(layers))
        decoders = tuple(DecoderBlock(layers + layer, range(layer + 1)) for layer in range(layers))
        return cls((width,) * 2 * layers, encoders, decoders)

    @classmethod
    def of(cls, config: SaeConfig, widths: tuple[int, ...]) -> Self:
        if config.cross_layer:
            if len(set(widths)) > 1:
                raise ConfigError(f"`cross_layer` needs sites of one width, and they have {sorted(set(widths))}.")
            return cls.cross_layer(len(widths) // 2, widths[0])
        if config.target:
            return cls.transcoder(*widths)
        if config.crosscode and len(set(widths)) > 1:
            listed = ", ".join(f"{name} has {width}" for name, width in zip(config.crosscode, widths, strict=True))
            raise ConfigError(f"`crosscode` needs sites of one width, and {listed}. Choose other sites.")
        return cls.crosscoder(widths)

    @property
    def read_sites(self) -> range:
        return range(self.encoders[0].sites.start, self.encoders[-1].sites.stop)

    @property
    def written_sites(self) -> range:
        return range(self.decoders[0].site, self.decoders[-1].site + 1)

    @property
    def reconstructs(self) -> bool:
        """It writes the sites that it reads. Its encoder then subtracts `b_dec`, and starts tied to the decoder."""
        return self.read_sites == self.written_sites

    @property
    def is_paired(self) -> bool:
        """It has more than one site."""
        return len(self.widths) > 1

    @property
    def is_cross_layer(self) -> bool:
        return len(self.encoders) > 1

    @property
    def kind(self) -> str:
        if self.is_cross_layer:
            return "cross-layer transcoder"
        if not self.reconstructs:
            return "transcoder"
        return "crosscoder" if self.is_paired else "SAE"

    def columns(self, sites: range, first_site: int = 0) -> slice:
        """Where these sites lie in a row that starts with `first_site`."""
        return slice(sum(self.widths[first_site : sites.start]), sum(self.widths[first_site : sites.stop]))

    @property
    def sites(self) -> list[slice]:
        """Each site's columns in a row of all of them."""
        return [self.columns(range(site, site + 1)) for site in range(len(self.widths))]

    @property
    def inputs(self) -> slice:
        return self.columns(self.read_sites)

    @property
    def targets(self) -> slice:
        return self.columns(self.written_sites)

    @property
    def input_width(self) -> int:
        return sum(self.widths[site] for site in self.read_sites)

    @property
    def target_width(self) -> int:
        return sum(self.widths[site] for site in self.written_sites)

    @property
    def encoder_width(self) -> int:
        """How many columns each encoder block reads."""
        return self.input_width // len(self.encoders)

    def input_columns(self, block: EncoderBlock) -> slice:
        """The block's part of a flat input."""
        return self.columns(block.sites, self.read_sites.start)

    def target_columns(self, block: DecoderBlock) -> slice:
        """The block's part of a flat target, and of `W_dec`."""
        return self.columns(range(block.site, block.site + 1), self.written_sites.start)

    def latents_of(self, encoders: range, latents: int) -> slice:
        """Those that these encoder blocks compute, in a dictionary of so many latents."""
        share = latents // len(self.encoders)
        return slice(encoders.start * share, encoders.stop * share)

    def shaped(self, flat: Tensor) -> Tensor:
        """As `encode` takes inputs and `decode` gives targets. Several sites are stacked as [..., sites, width]."""
        if len(self.decoders) == 1:
            return flat
        return torch.unflatten(flat, -1, (len(self.decoders), -1))

    def __str__(self) -> str:
        if self.is_cross_layer:
            return f"a cross-layer transcoder for {len(self.encoders)} layers of width {self.widths[0]}"
        if not self.reconstructs:
            return f"a transcoder from width {self.widths[0]} to {self.widths[-1]}"
        if self.is_paired:
            return f"a crosscoder of {len(self.widths)} sources of width {self.widths[0]}"
        return f"an SAE of width {self.widths[0]}"
