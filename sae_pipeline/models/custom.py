"""A user's own `nn.Module`, and raw pixels."""

import inspect
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from sae_pipeline.config import user_code
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.errors import ConfigError, first_line
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec
from sae_pipeline.models.hooks import first_tensor


class UserModel(ModelAdapter):
    """Called with token ids [B, L], or with images [B, 3, size, size] in [0, 1]."""

    def __init__(
        self, spec: ModelSpec, device: str, dtype: torch.dtype | None, module: nn.Module | None = None
    ) -> None:
        super().__init__(spec, device, dtype, module)
        if module is None:
            self._build()
        else:
            self.module = module
        self.accepts_padding = "attention_mask" in inspect.signature(self.module.forward).parameters

    def _build(self) -> None:
        spec = self.spec
        config = self.spec.config
        factory = user_code.import_object(config.model, spec.root)
        with torch.random.fork_rng(devices=[]), user_code.importable(spec.root):
            torch.manual_seed(config.seed)  # for weights that no file sets
            try:
                self.module = factory(**(config.model_args or {}))
            except Exception as error:
                raise ConfigError(f"{spec.where}: {config.model} failed: {first_line(error)}. Check it.") from error
        if not isinstance(self.module, nn.Module):
            raise ConfigError(
                f"{spec.where}: {config.model} returned {type(self.module).__name__}. Return an nn.Module."
            )
        if config.weights:
            self._load_weights(resolve_path(spec.root, config.weights))
        self.module.eval().to(self.dtype)
        if config.device_map:
            self._dispatch()
        else:
            self.module.to(self.device)

    def _load_weights(self, path: Path) -> None:
        try:
            safe = path.suffix.lower() == ".safetensors"
            state: Any = load_file(path) if safe else torch.load(path, map_location="cpu", weights_only=True)
            self.module.load_state_dict(state.get("state_dict", state))
        except Exception as error:
            raise ConfigError(
                f"{self.spec.where}.weights: {path} is not a plain state dict for {self.spec.config.model}: "
                f"{' '.join(str(error).split())[:300]}. Save `model.state_dict()` with safetensors or torch.save."
            ) from error

    def _dispatch(self) -> None:
        from accelerate import dispatch_model, infer_auto_device_map

        placement, limits = self.spec.placement().values()
        if isinstance(placement, str):
            placement = infer_auto_device_map(self.module, max_memory=limits)
        self.module = dispatch_model(self.module, placement, offload_dir=self.offload_folder())

    def run(self, items: Items) -> Tensor:
        if self.spec.modality.has_pictures:
            output = self.module(self.pixels(items, [0.0] * 3, [1.0] * 3))
        else:
            mask = {"attention_mask": items.attention_mask.to(self.device)} if self.accepts_padding else {}
            output = self.module(items.inputs.to(self.device), **mask)
        tensor = first_tensor(output)
        if tensor is None:
            raise ConfigError(f"{self.spec.where}: the forward pass of {self.spec.config.model} must return a tensor.")
        if self.spec.modality.has_tokens:
            self.predicts_tokens = tensor.ndim == 3 and tensor.shape[-1] >= self.spec.text.get("vocabulary_size", 2**63)
        return tensor


class Pixels(ModelAdapter):
    """Rows are patches in [0, 1], flattened as [3, side, side]."""

    def __init__(
        self, spec: ModelSpec, device: str, dtype: torch.dtype | None, module: nn.Module | None = None
    ) -> None:
        super().__init__(spec, device, dtype, module)
        self._side = spec.config.patch_size or 8
        if (spec.resolution or 0) % self._side:
            raise ConfigError(f"{spec.where}.patch_size: {self._side} must divide the resolution, {spec.resolution}.")
        self.module = nn.ModuleDict({"patches": nn.Identity()}) if module is None else module

    def run(self, items: Items) -> Tensor:
        patches = nn.functional.unfold(self.pixels(items, [0.0] * 3, [1.0] * 3), self._side, stride=self._side)
        output: Tensor = self.find("patches")(patches.transpose(1, 2))
        return output
