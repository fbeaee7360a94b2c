"""The token policy: which positions of an item become rows."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.config.activations import ROLES
from sae_pipeline.datasets.chat.modality import ANY_ROLE
from sae_pipeline.engine.hardware import to_device
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec
from sae_pipeline.models.embedding import Embedding

POOLED = -1


@dataclass(frozen=True)
class Layout:
    """The shape of a site's signal for one item."""

    width: int
    positions: int | None
    """None where there is one per token."""
    leading: int = 0
    """Class and register tokens in front of the patches."""
    grid: int = 0
    """The side of the square of patches, if they form one."""
    timesteps: int = 1
    class_is_last: bool = False

    @classmethod
    def of(cls, adapter: ModelAdapter, name: str, signal: Tensor, items: Items) -> Self:
        spec = adapter.spec
        _, timesteps, positions, width = signal.shape
        if spec.modality.has_tokens and positions == items.inputs.shape[1] > 1:
            return cls(width, None, class_is_last=adapter.class_is_last)
        if spec.modality.has_tokens and positions > 1:
            raise ConfigError(
                f"{spec.where}.sites.{name} gives no row per token. Set its `channel_axis`, or choose another module."
            )
        side = (spec.resolution or 0) // (adapter.patch_size() or math.inf)
        if side and 0 <= positions - side**2 <= 16:
            grid = int(side)
        else:
            grid = math.isqrt(positions)
        leading = positions - grid**2
        if leading > 16 or (leading > 1 and not side):
            grid = leading = 0
        if spec.config.positions == "class" and not leading and positions > 1:
            raise ConfigError(f"{spec.where}.sites.{name} has no class token. Use `positions: pooled`.")
        return cls(width, positions, leading, grid, timesteps)


def eligible(
    spec: ModelSpec, layout: Layout, items: Items, position: Tensor | None = None, real: Tensor | None = None
) -> Tensor:
    """[items, positions]: what the policy allows, before sampling or pooling.

    `position` and `real` (not padding) are for tokens that do not start at position 0, as in generation.
    """
    keep = spec.config.keep
    if position is None:
        position = torch.arange(layout.positions or items.inputs.shape[1]).expand(len(items), -1)
    if layout.positions == 1:
        return position == 0
    if spec.embedding:
        return _embedded(spec.embedding, position, items.attention_mask if real is None else real)
    if spec.config.positions == "class":
        if "pad_to" in spec.text:
            return position == int(spec.text["pad_to"]) - 1
        return position == (items.lengths[:, None] - 1 if layout.class_is_last and items.lengths is not None else 0)
    if layout.positions:
        allowed = (position >= layout.leading) | ("special" in keep)
        if not layout.leading:
            return allowed
        return torch.where(position == 0, "first" in keep, allowed)
    # In NumPy, which is several times quicker than torch at this.
    mask = np.isin(items.inputs.numpy(), [] if "special" in keep else spec.text["special_ids"], invert=True)
    np.copyto(mask, "first" in keep, where=position.numpy() == 0)
    if spec.config.roles and items.roles is not None:
        mask &= np.isin(items.roles.numpy(), [*map(ROLES.index, spec.config.roles), ANY_ROLE])
    np.copyto(mask, "padding" in keep, where=~(items.attention_mask if real is None else real).numpy())
    return torch.from_numpy(mask)


def _embedded(embedding: Embedding, position: Tensor, real: Tensor) -> Tensor:
    """The positions that a sentence embedder pools."""
    if embedding.mode == "lasttoken":
        return real & (position == (position * real).amax(1, keepdim=True))
    if embedding.mode == "cls":
        return real & (position == embedding.first_pooled)
    return real & (position >= embedding.first_pooled)


def chosen(spec: ModelSpec, layout: Layout, items: Items) -> Tensor:
    """[items, positions]: the eligible positions, or a seeded sample of them."""
    allowed = eligible(spec, layout, items)
    count = spec.config.sample_positions
    if count is None or count >= allowed.shape[1]:
        return allowed
    draws = np.stack([np.random.default_rng([spec.config.seed, seed]).random(allowed.shape[1]) for seed in items.seeds])
    sample = torch.from_numpy(draws).masked_fill(~allowed, 2).topk(count, largest=False).indices
    return allowed & torch.zeros_like(allowed).scatter(1, sample, True)


def row_counts(spec: ModelSpec, layout: Layout, items: Items) -> NDArray[np.int64]:
    counts: NDArray[np.int64] = chosen(spec, layout, items).numpy().sum(1)
    return (counts.clip(max=1) if spec.config.positions == "pooled" else counts) * layout.timesteps


def pool(signal: Tensor, mask: Tensor, normalizes: bool = False) -> Tensor:
    """The mean over the masked positions of [..., positions, width], as [..., 1, width]."""
    weights = mask[..., None]
    mean = torch.where(weights, signal.float(), 0).sum(-2, keepdim=True) / weights.sum(-2, keepdim=True).clamp(min=1)
    return torch.nn.functional.normalize(mean, dim=-1) if normalizes else mean


class KeptRows:
    """The rows that a batch gives at any site of one layout."""

    def __init__(self, adapter: ModelAdapter, layout: Layout, items: Items) -> None:
        spec = adapter.spec
        self._timesteps = np.array(adapter.timesteps)
        self._mask = chosen(spec, layout, items)[:, None]
        self._pools = spec.config.positions == "pooled"
        self._normalizes = spec.normalizes
        self._has_no_position = self._pools or (spec.modality.has_tokens and layout.positions == 1)
        kept = (self._mask.any(-1, keepdim=True) if self._pools else self._mask).numpy()
        self._kept = np.repeat(kept, layout.timesteps, 1)
        self.candidate_count = self._kept.size
        self.numbers = np.flatnonzero(self._kept)
        """The numbers of the kept rows, among the `candidates`."""
        self.counts: NDArray[np.int64] = self._kept.sum((1, 2))
        """How many rows each item keeps."""
        self.are_most = 2 * len(self.numbers) >= self.candidate_count

    def candidates(self, signal: Tensor) -> Tensor:
        """[n, width], mostly without a copy."""
        signal = pool(signal, self._mask.to(signal.device), self._normalizes) if self._pools else signal
        assert signal.shape[:3] == self._kept.shape, "a signal has another shape than its layout"
        return signal.detach().flatten(0, 2)

    def rows(self, signal: Tensor) -> Tensor:
        numbers = to_device(torch.from_numpy(self.numbers), signal.device)
        return self.candidates(signal).index_select(0, numbers)

    def where(self, items: list[int]) -> NDArray[np.int32]:
        """[rows, 3]: the number that `items` gives its item, the position and the timestep."""
        found = np.empty((*self._kept.shape, 3), np.int32)
        found[..., 0] = np.array(items)[:, None, None]
        found[..., 1] = POOLED if self._has_no_position else np.arange(found.shape[2])
        found[..., 2] = self._timesteps[:, None]
        return found.reshape(-1, 3).take(self.numbers, 0)
