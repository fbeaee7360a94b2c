"""Choosing the adapter for a model and a modality, and loading it."""

import threading

import torch
from torch import nn

from sae_pipeline import user_code
from sae_pipeline.config.activations import PIXELS
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import ModelAdapter, ModelSpec
from sae_pipeline.models.custom import Pixels, UserModel
from sae_pipeline.torch_state import torch_defaults

_LOADING = threading.Lock()
"""transformers sets torch's default dtype while it loads."""


def is_pretrained(spec: ModelSpec) -> bool:
    return spec.config.model != PIXELS and not user_code.is_reference(spec.config.model)


def is_diffusion(spec: ModelSpec) -> bool:
    if not is_pretrained(spec):
        return False
    config = spec.pretrained.read_json("config.json") or spec.pretrained.read_json("model_index.json") or {}
    return "_class_name" in config


def load_adapter(spec: ModelSpec, device: str, precision: str = "float32") -> ModelAdapter:
    try:
        with _LOADING, torch_defaults():
            return _adapter_class(spec)(spec, device, getattr(torch, precision))
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"{spec.where}: {spec.config.model} does not fit on {device} in {precision}. "
            "Set `precision: bfloat16` or `device_map: auto`."
        ) from error


def wrap_adapter(spec: ModelSpec, module: nn.Module) -> ModelAdapter:
    """Runs the caller's own copy of the model, where it is and as it is."""
    like = next((each for each in module.parameters() if each.is_floating_point()), torch.empty(0))
    return _adapter_class(spec)(spec, "cpu" if like.is_meta else str(like.device), like.dtype, module)


def _adapter_class(spec: ModelSpec) -> type[ModelAdapter]:
    if is_diffusion(spec):
        from sae_pipeline.models.diffusion import NoisedImages, PromptedPipeline

        if spec.kind == "text":
            raise ConfigError(f"{spec.where}: a diffusion model needs a dataset of `kind: prompts` or `kind: images`.")
        return PromptedPipeline if spec.kind == "prompts" else NoisedImages
    if spec.kind == "prompts" or spec.config.timesteps:
        raise ConfigError(f"{spec.where}: prompts and `timesteps` need a diffusers model, not {spec.config.model}.")
    if not is_pretrained(spec):
        return Pixels if spec.config.model == PIXELS else UserModel
    from sae_pipeline.models.transformer import TextModel, VisionModel

    return TextModel if spec.kind == "text" else VisionModel


def native_resolution(spec: ModelSpec) -> int:
    """The image size that the model's files state, or 0."""
    if not is_pretrained(spec):
        return 0
    read = spec.pretrained.read_json
    processor, config = read("preprocessor_config.json") or {}, read("config.json") or {}
    sizes = [processor.get("crop_size"), processor.get("size"), config.get("vision_config", config).get("image_size")]
    if is_diffusion(spec):
        denoiser, vae = read("unet/config.json") or config, read("vae/config.json") or {"block_out_channels": [0]}
        side = denoiser.get("sample_size")
        sizes = [side * 2 ** (len(vae["block_out_channels"]) - 1) if isinstance(side, int) else None]
    sides = (size.get("height", size.get("shortest_edge")) if isinstance(size, dict) else size for size in sizes)
    return next((side for side in sides if isinstance(side, int)), 0)
