"""Choosing the adapter for a model and a modality, and loading it."""

import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sae_pipeline.config.activations import PIXELS
from sae_pipeline.engine.hardware import device_memory, is_out_of_memory
from sae_pipeline.engine.torch_state import torch_defaults
from sae_pipeline.errors import ConfigError, DeviceMemoryError
from sae_pipeline.models.adapter import ModelAdapter, ModelSpec
from sae_pipeline.models.custom import Pixels, UserModel
from sae_pipeline.models.families import check_not_audio, image_settings
from sae_pipeline.models.pixels import pixel_map
from sae_pipeline.models.widening import HALF_TYPES

_SHARE_FOR_WEIGHTS = 0.8
"""Of a device's memory. The rest is for a batch."""
_LOADING = threading.Lock()
"""transformers sets torch's default dtype while it loads."""


def is_diffusion(spec: ModelSpec) -> bool:
    if not spec.config.is_pretrained:
        return False
    return "_class_name" in (spec.pretrained.read_json("config.json", "model_index.json") or {})


def with_model_needs(spec: ModelSpec) -> ModelSpec:
    """Makes explicit what some families need, so that the record of the rows carries it."""
    if not spec.config.is_pretrained:
        return spec
    if spec.modality.has_tokens:
        config = spec.pretrained.read_json("config.json") or {}
        if config.get("model_type", "").startswith("siglip"):  # its text head pools the last of all positions
            length = config.get("text_config", config).get("max_position_embeddings", 64)
            return replace(spec, text=spec.text | {"pad_to": length})
    elif is_diffusion(spec) and "joint_attention_dim" in _pipeline_transformer(spec):
        sites = spec.config.sites.items()
        explicit = {name: site.model_copy(update={"stream": site.stream or "image"}) for name, site in sites}
        return replace(spec, config=spec.config.model_copy(update={"sites": explicit}))
    elif spec.modality.has_pictures and not (is_diffusion(spec) or spec.weightless or spec.config.states_pixels):
        return replace(spec, pixel_map=pixel_map(spec.pretrained))
    return spec


def _pipeline_transformer(spec: ModelSpec) -> dict[str, Any]:
    """The config of a diffusers pipeline's transformer, if it has one."""
    has_one = "transformer" in (spec.pretrained.read_json("config.json", "model_index.json") or {})
    return (spec.pretrained.read_json("transformer/config.json") if has_one else None) or {}


def load_adapter(spec: ModelSpec, device: str, precision: str = "float32") -> ModelAdapter:
    """The precision `own` is that of the saved weights."""
    try:
        with _LOADING, torch_defaults():
            return _adapter_class(spec)(spec, device, None if precision == "own" else getattr(torch, precision))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise DeviceMemoryError(
            f"{spec.where}: {spec.config.model} does not fit on {device} in {precision}. "
            "Set `precision: bfloat16` or `device_map: auto`."
        ) from error


def fits_in_float32(spec: ModelSpec, device: str) -> bool:
    """Found without loading the weights, since a machine that runs out of memory kills the process."""
    if not spec.config.is_pretrained or spec.config.device_map:
        return True
    size = 4 * load_adapter(replace(spec, weightless=True), "cpu").parameter_count()
    return size < _SHARE_FOR_WEIGHTS * min(device_memory(device), device_memory("cpu"))  # they load on the host


def load_to_measure(spec: ModelSpec, device: str, otherwise: str = "own") -> ModelAdapter:
    """In float32, or where that does not fit, in the precision `otherwise`. Its runs are in float32 either way."""
    if fits_in_float32(spec, device):
        with suppress(DeviceMemoryError):
            return load_adapter(spec, device)
    return measuring(load_adapter(spec, device, otherwise))


def measuring(adapter: ModelAdapter) -> ModelAdapter:
    """Makes the adapter's runs compute in float32, if its weights are in half precision."""
    adapter.widens = any(each.dtype in HALF_TYPES for each in adapter.module.parameters())
    return adapter


def wrap_adapter(spec: ModelSpec, module: nn.Module) -> ModelAdapter:
    """Runs the caller's own copy of the model, where it is and as it is."""
    like = next((each for each in module.parameters() if each.is_floating_point()), torch.empty(0))
    return _adapter_class(spec)(spec, "cpu" if like.is_meta else str(like.device), like.dtype, module)


def _adapter_class(spec: ModelSpec) -> type[ModelAdapter]:
    if is_diffusion(spec):
        from sae_pipeline.models.diffusion import NoisedImages, PromptedPipeline

        if spec.modality.has_tokens:
            raise ConfigError(f"{spec.where}: a diffusion model needs a dataset of `kind: prompts` or `kind: images`.")
        if spec.kind == "prompts":
            return PromptedPipeline
        return NoisedImages
    if spec.kind == "prompts" or spec.config.timesteps:
        raise ConfigError(f"{spec.where}: prompts and `timesteps` need a diffusers model, not {spec.config.model}.")
    if not spec.config.is_pretrained:
        return Pixels if spec.config.model == PIXELS else UserModel
    check_not_audio(spec.pretrained)
    from sae_pipeline.models.transformer import TextModel, VisionModel

    return TextModel if spec.modality.has_tokens else VisionModel


def native_resolution(spec: ModelSpec) -> int:
    """The image size that the model's files state, or 0. Without the hub, only its cached files count."""
    if not spec.config.is_pretrained:
        return 0
    read = spec.pretrained.cached_json
    processor = image_settings(spec.pretrained, read)
    config = read("config.json") or {}
    crop = None if processor.get("do_center_crop") is False else processor.get("crop_size")
    sizes = [crop, processor.get("size"), (config.get("vision_config") or config).get("image_size")]
    if is_diffusion(spec):
        denoiser = read("unet/config.json") or config
        vae = read("vae/config.json") or {"block_out_channels": [0]}
        side = denoiser.get("sample_size")
        sizes = [side * 2 ** (len(vae["block_out_channels"]) - 1) if isinstance(side, int) else None]
    sides = (size.get("height", size.get("shortest_edge")) if isinstance(size, dict) else size for size in sizes)
    return next((side for side in sides if isinstance(side, int)), 0)
