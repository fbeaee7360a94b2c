"""The built-in architectures, and the keys that each adds to the `saes` section.

Their classes import torch, and loading a project must not. So the table names each class, and does not import it.
"""

from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from sae_pipeline.config.fields import Count, Holdout, NonNegative, Number, Positive


class ArchitectureSettings(BaseModel):
    """Every key defaults to None, which keeps it out of the fingerprints of the SAEs that do not set it."""

    model_config = ConfigDict(defer_build=True)

    if TYPE_CHECKING:  # validators see the whole section
        latents: int | None


class DropoutSettings(ArchitectureSettings):
    nested_dropout: Holdout | None = None
    """The share of training rows that only the commonest latents may reconstruct. 0 turns it off."""


class PenaltySettings(DropoutSettings):
    coefficient: NonNegative | None = None
    """A fixed sparsity penalty, in place of one that is adjusted until L0 is `k`."""


class JumpReLUSettings(PenaltySettings):
    bandwidth: Positive | None = None
    """The straight-through kernel's width, for rows of unit variance per dimension."""


class MatryoshkaSettings(ArchitectureSettings):
    groups: Annotated[list[Annotated[Positive, Field(lt=1)]], Field(min_length=1)] | None = None
    """Each group's share of the dictionary. The rest is the last group."""
    k_start: Annotated[Number, Field(ge=1)] | None = None
    """Training starts at this multiple of k, and falls to k. 1 turns that off."""

    @model_validator(mode="after")
    def _groups_leave_a_rest(self) -> Self:
        if self.groups and sum(self.groups) >= 1:
            raise ValueError("`groups` must sum to less than 1, since the rest is the last group")
        return self


class NestedTopKSettings(ArchitectureSettings):
    levels: Annotated[list[Count], Field(min_length=1)] | None = None
    """The sparsities whose losses are summed; k, 2k and 4k when unset."""
    weighting: Literal["uniform", "reverse"] | None = None
    """Equal weights (when unset), or n, n-1, ... 1 from the sparsest."""

    @model_validator(mode="after")
    def _levels_fit(self) -> Self:
        if self.latents and self.levels and max(self.levels) > self.latents:
            raise ValueError(f"`levels` cannot exceed `latents` ({self.latents}); lower them")
        return self


class Architecture(NamedTuple):
    class_path: str
    """Its subclass of `Sae`, as `module:Class`."""
    settings: type[ArchitectureSettings]


ARCHITECTURES = {
    "batchtopk": Architecture("sae_pipeline.dictionary.architectures.batchtopk:BatchTopK", DropoutSettings),
    "gated": Architecture("sae_pipeline.dictionary.architectures.gated:Gated", PenaltySettings),
    "jumprelu": Architecture("sae_pipeline.dictionary.architectures.jumprelu:JumpReLU", JumpReLUSettings),
    "matryoshka": Architecture("sae_pipeline.dictionary.architectures.matryoshka:Matryoshka", MatryoshkaSettings),
    "nested_topk": Architecture("sae_pipeline.dictionary.architectures.nested_topk:NestedTopK", NestedTopKSettings),
    "relu": Architecture("sae_pipeline.dictionary.architectures.relu:ReLU", PenaltySettings),
    "topk": Architecture("sae_pipeline.dictionary.architectures.topk:TopK", DropoutSettings),
}


def settings_classes() -> list[type[ArchitectureSettings]]:
    """Those of the table that no other extends. The `saes` section has the keys of them all."""
    classes = list(dict.fromkeys(architecture.settings for architecture in ARCHITECTURES.values()))
    extended = {base for each in classes for base in each.__mro__[1:]}
    return [each for each in classes if each not in extended]
