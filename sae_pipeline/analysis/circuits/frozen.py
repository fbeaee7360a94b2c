"""The model on one prompt, with its attention patterns and its norms' scales held fixed. What is left is linear.

Gradients are [positions, targets, width], and cover only the positions up to the last target's.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from sae_pipeline.analysis.circuits.anatomy import linear_parts, runs_mlp_beside_attention, value_parts
from sae_pipeline.analysis.circuits.model import TracedModel
from sae_pipeline.errors import ConfigError
from sae_pipeline.kernels.choice import backend_for
from sae_pipeline.models.hooks import first_tensor
from sae_pipeline.models.norms import before_gain, gain_of, is_norm, scale_of


def times(gradient: Tensor, transposed: Tensor) -> Tensor:
    """gradient · weight, given the weight's transpose."""
    flat = backend_for(gradient.device).product(gradient.flatten(0, -2), transposed)
    return flat.view(*gradient.shape[:-1], -1)


@dataclass
class FrozenNorm:
    """output = gain · (x - its mean, if it centres) / scale + bias"""

    gain: Tensor
    bias: Tensor
    scale: Tensor
    """[positions]"""
    centres: bool

    @classmethod
    def of(cls, norm: nn.Module | None, x: Tensor, *, has_gain: bool = True) -> Self:
        """`x` is its input. Without a norm, it changes nothing."""
        ones = x.new_ones(x.shape[1])
        if norm is None:
            return cls(ones, 0 * ones, x.new_ones(len(x)), centres=False)
        if not is_norm(norm):
            raise ConfigError(f"The model has a {type(norm).__name__} for a norm, which cannot be made linear exactly.")
        bias = getattr(norm, "bias", None) if has_gain else None
        gain = gain_of(norm, x).detach() if has_gain else ones
        shift = 0 * ones if bias is None else bias.detach().to(ones)
        return cls(gain, shift, scale_of(norm, x)[:, 0], centres=isinstance(norm, nn.LayerNorm))

    def pull_back(self, readers: Tensor) -> Tensor:
        """Vectors that read its output, as vectors that read its input. They are still to be divided by the scale."""
        readers = readers * self.gain
        return readers - readers.mean(-1, keepdim=True) if self.centres else readers


@dataclass
class FrozenAttention:
    """With the norms on either side folded in."""

    mixing: Tensor
    """[heads, keys, queries]: the patterns, divided by both norms' scales."""
    output_transposed: Tensor
    """[heads · head width, width]"""
    values_transposed: Tensor
    """[width, value heads · head width]"""
    constant: Tensor
    """[positions, width]: what its biases write."""

    def backward(self, gradient: Tensor) -> Tensor:
        """From the gradient by what it writes, to the gradient by the block's input."""
        positions, targets, _ = gradient.shape
        heads = len(self.mixing)
        by_head = times(gradient, self.output_transposed).view(positions, targets, heads, -1).permute(2, 0, 1, 3)
        mixed = torch.bmm(self.mixing[:, :positions, :positions], by_head.reshape(heads, positions, -1))
        mixed = mixed.view(-1, self._heads_per_value, positions, targets, by_head.shape[-1])
        by_value = mixed[:, 0] if self._heads_per_value == 1 else mixed.sum(1)
        return times(by_value.permute(1, 2, 0, 3).reshape(positions, targets, -1), self.values_transposed)

    def backward_from(self, queries: Tensor, gradient: Tensor, positions: int) -> Tensor:
        """The same for a gradient [targets, width] that is at one position for each target, which is far less work."""
        heads = len(self.mixing)
        by_head = times(gradient, self.output_transposed).view(len(gradient), heads, -1).transpose(0, 1)
        values = self.values_transposed.T.unflatten(0, (-1, by_head.shape[-1]))
        read = torch.bmm(by_head.reshape(len(values), -1, by_head.shape[-1]), values).view(heads, len(gradient), -1)
        weights = self.mixing[:, :positions, queries].permute(2, 1, 0)
        return torch.bmm(weights, read.transpose(0, 1)).transpose(0, 1).contiguous()

    @property
    def _heads_per_value(self) -> int:
        return len(self.output_transposed) // self.values_transposed.shape[1]


@dataclass
class FrozenBlock:
    attention: FrozenAttention
    before_transcoder: FrozenNorm
    """From the residual stream to what the transcoder reads."""
    read: Tensor
    written: Tensor
    """These two are [positions, width]: the transcoder's input, and what the real MLP adds to the stream."""


@dataclass
class FrozenPass:
    embeddings: Tensor
    """[positions, width], of the tokens alone."""
    position_embeddings: Tensor
    blocks: list[FrozenBlock]
    runs_mlp_beside_attention: bool
    final_norm: FrozenNorm
    last_normalized: Tensor
    last_state: Tensor
    """These two are the last position's, before and after the final norm's gain."""
    logits: Tensor
    """Of the next token."""


@torch.no_grad()
def freeze(model: TracedModel, ids: Tensor, read_hook: str) -> FrozenPass:
    """Runs the real model once. `read_hook` names what the transcoders read."""
    anatomy = model.anatomy
    seen: dict[Any, Tensor] = {}

    def keep(key: Any, value: Any) -> None:
        tensor = first_tensor(value)
        assert tensor is not None
        seen[key] = tensor[0].to(model.device, torch.float32, copy=True)

    def keep_input(key: Any, module: nn.Module) -> Any:
        return module.register_forward_pre_hook(lambda _, inputs: keep(key, inputs))

    def keep_attention(layer: int, _: nn.Module, __: Any, output: Any) -> None:
        keep((layer, "attended"), output[0])
        keep((layer, "patterns"), output[1])

    final_norm = model.beside_blocks(anatomy.final_norm)
    with ExitStack() as hooks, model.giving_attention_patterns():
        hooks.enter_context(keep_input("last", final_norm))
        for layer in range(model.layers):
            for hook in ("hook_resid_pre", read_hook, "hook_mlp_out"):
                hooks.enter_context(model.hooked(layer, hook, partial(keep, (layer, hook))))
            attention = model.in_block(layer, anatomy.attention)
            hooks.enter_context(attention.register_forward_hook(partial(keep_attention, layer)))
            if anatomy.norm_before_mlp:
                hooks.enter_context(keep_input((layer, "middle"), model.in_block(layer, anatomy.norm_before_mlp)))
        last_state, logits = model.run(ids[None])

    blocks = []
    for layer in range(model.layers):
        own = {key[1]: seen.pop(key) for key in list(seen) if key[0] == layer}
        norm = None
        if anatomy.norm_before_mlp and read_hook != "hook_resid_mid":
            norm = model.in_block(layer, anatomy.norm_before_mlp)
        before = FrozenNorm.of(norm, own.get("middle", own[read_hook]), has_gain=read_hook == "mlp.hook_in")
        blocks.append(FrozenBlock(_attention(model, layer, own), before, own[read_hook], own["hook_mlp_out"]))
        if layer == 0:
            start = own["hook_resid_pre"]
    positions = torch.zeros_like(start)
    if anatomy.position_embedding:
        positions = model.beside_blocks(anatomy.position_embedding).get_parameter("weight")[: len(ids)].to(start)
    return FrozenPass(
        embeddings=start - positions,
        position_embeddings=positions.detach(),
        blocks=blocks,
        runs_mlp_beside_attention=runs_mlp_beside_attention(model.config),
        final_norm=FrozenNorm.of(final_norm, seen["last"]),
        last_normalized=before_gain(final_norm, seen["last"][-1], anatomy.final_norm),
        last_state=last_state[0],
        logits=logits[0],
    )


def _attention(model: TracedModel, layer: int, seen: dict[str, Tensor]) -> FrozenAttention:
    anatomy = model.anatomy
    before, after = (
        FrozenNorm.of(model.in_block(layer, name) if name else None, seen[key])
        for name, key in ((anatomy.norm_before_attention, "hook_resid_pre"), (anatomy.norm_after_attention, "attended"))
    )
    patterns = seen["patterns"]
    heads = len(patterns)
    output, output_bias = linear_parts(model.in_block(layer, str(model.family.heads_to)))
    head_width = output.shape[1] // heads
    values, value_bias = value_parts(model.in_block(layer, anatomy.values), model.config, head_width)

    # Each query's pattern sums to one, so every position gets the values' bias whole.
    value_bias = (value_bias + values @ before.bias).view(-1, head_width)
    by_head = value_bias.repeat_interleave(heads // len(value_bias), 0).flatten()
    constant = after.gain * (output @ by_head + output_bias) / after.scale[:, None]
    return FrozenAttention(
        mixing=(patterns / after.scale[:, None] / before.scale).transpose(1, 2).contiguous(),
        output_transposed=(output.T * after.gain).contiguous(),
        values_transposed=before.pull_back(values).T.contiguous(),
        constant=constant,
    )
