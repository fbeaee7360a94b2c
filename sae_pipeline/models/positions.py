"""The token policy: which positions of an item become rows."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.config.activations import ROLES
from sae_pipeline.datasets.chat.modality import ANY_ROLE
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec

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
        grid = int(side) if side and 0 <= positions - side**2 <= 16 else math.isqrt(positions)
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
    if spec.config.positions == "class":
        if "pad_to" in spec.text:
            return position == int(spec.text["pad_to"]) - 1
        return position == (items.lengths[:, None] - 1 if layout.class_is_last and items.lengths is not None else 0)
    if layout.positions:
        allowed = (position >= layout.leading) | ("special" in keep)
        return torch.where(position == 0, "first" in keep, allowed) if layout.leading else allowed
    plain = ~torch.isin(items.inputs, torch.tensor(spec.text["special_ids"], dtype=torch.int64))
    allowed = torch.where(position == 0, "first" in keep, plain | ("special" in keep))
    if spec.config.roles and items.roles is not None:
        allowed &= torch.isin(items.roles, torch.tensor([*map(ROLES.index, spec.config.roles), ANY_ROLE]))
    return torch.where(items.attention_mask if real is None else real, allowed, "padding" in keep)


def chosen(spec: ModelSpec, layout: Layout, items: Items) -> Tensor:
    """[items, positions]: the eligible positions, or a seeded sample of them."""
    allowed = eligible(spec, layout, items)
    if (count := spec.config.sample_positions) is None or count >= allowed.shape[1]:
        return allowed
    draws = np.stack([np.random.default_rng([spec.config.seed, seed]).random(allowed.shape[1]) for seed in items.seeds])
    sample = torch.from_numpy(draws).masked_fill(~allowed, 2).topk(count, largest=False).indices
    return allowed & torch.zeros_like(allowed).scatter(1, sample, True)


def row_counts(spec: ModelSpec, layout: Layout, items: Items) -> Tensor:
    counts = chosen(spec, layout, items).sum(1)
    return (counts.clamp(max=1) if spec.config.positions == "pooled" else counts) * layout.timesteps


def pool(signal: Tensor, mask: Tensor) -> Tensor:
    """The mean over the masked positions of [..., positions, width], as [..., 1, width]."""
    weights = mask[..., None]
    return torch.where(weights, signal.float(), 0).sum(-2, keepdim=True) / weights.sum(-2, keepdim=True).clamp(min=1)


def select_rows(adapter: ModelAdapter, layout: Layout, signal: Tensor, items: Items) -> tuple[Tensor, Tensor]:
    """The rows [n, width], and for each its item in the batch, position and timestep [n, 3]."""
    mask = chosen(adapter.spec, layout, items)[:, None]
    pooled = adapter.spec.config.positions == "pooled"
    if pooled:
        signal, mask = pool(signal, mask.to(signal.device)), mask.any(-1, keepdim=True)
    item, moment, position = mask.expand(signal.shape[:3]).nonzero(as_tuple=True)
    numbers = (item * signal.shape[1] + moment) * signal.shape[2] + position
    rows = signal.flatten(0, 2).index_select(0, numbers.to(signal.device, non_blocking=True))
    if pooled or (adapter.spec.modality.has_tokens and layout.positions == 1):
        position = torch.full_like(position, POOLED)
    return rows, torch.stack([item, position, torch.tensor(adapter.timesteps)[moment]], 1).int()
