"""Diffusion models from diffusers: noised images through the denoiser, or prompts through the whole pipeline."""

import inspect
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec
from sae_pipeline.models.weightless import from_config, skeleton, with_zeros


class _Diffusion(ModelAdapter):
    def __init__(
        self, spec: ModelSpec, device: str, dtype: torch.dtype | None, module: nn.Module | None = None
    ) -> None:
        super().__init__(spec, device, dtype, module)
        if module is not None:
            raise ConfigError(
                "With a denoiser of your own, run your own pipeline. Leave out `model` to use codes() or run()."
            )
        try:
            import diffusers
        except ImportError:
            raise ConfigError(f"{spec.where}: a diffusion model needs the `diffusion` extra. Install it.") from None
        bars = diffusers.logging.is_progress_bar_enabled()
        diffusers.logging.disable_progress_bar()  # they would fill the run log
        try:
            self._pipeline = self._load(diffusers)
        finally:
            if bars:
                diffusers.logging.enable_progress_bar()
        if not getattr(self._pipeline, "hf_device_map", None):
            self._pipeline.to(device)
        self._pipeline.set_progress_bar_config(disable=True)
        self.name_prefix = "unet" if hasattr(self._pipeline, "unet") else "transformer"
        self._denoiser = getattr(self._pipeline, self.name_prefix)
        self.module = nn.ModuleDict({self.name_prefix: self._denoiser}).eval()

    def _load(self, diffusers: Any) -> Any:
        pretrained = self.spec.pretrained
        config = self.spec.config
        bare = pretrained.cached_json("config.json") or {}
        if "_class_name" in bare:  # a U-Net, perhaps with its scheduler
            has_schedule = pretrained.read_json("scheduler_config.json")
            if has_schedule:
                scheduler = pretrained.load(diffusers.DDPMScheduler)
            else:
                scheduler = diffusers.DDPMScheduler()
            if self.spec.weightless:
                empty = skeleton(lambda: getattr(diffusers, bare["_class_name"]).from_config(bare))
                return diffusers.DDPMPipeline(with_zeros(empty), scheduler)
            return diffusers.DDPMPipeline(pretrained.load(diffusers.AutoModel, dtype=self.dtype), scheduler)
        # A part that was left out when it was saved, such as SD3's T5, must be left out by name.
        absent = {
            name: None
            for name, entry in (pretrained.read_json("model_index.json") or {}).items()
            if entry == [None] * 2
        }
        if self.spec.weightless:
            return pretrained.load(diffusers.DiffusionPipeline, **absent, **self._weightless_parts(diffusers))
        placement = self.spec.placement() if config.device_map else {}
        if config.device_map == "auto":  # pipelines have no such strategy
            placement["device_map"] = "balanced"
        return pretrained.load(diffusers.DiffusionPipeline, dtype=self.dtype, **absent, **placement)

    def _weightless_parts(self, diffusers: Any) -> dict[str, Any]:
        """A pipeline downloads nothing for the parts that it is given."""
        import transformers

        pretrained = self.spec.pretrained
        parts = dict[str, Any]()
        for name, entry in (pretrained.read_json("model_index.json") or {}).items():
            if not isinstance(entry, list) or not entry[0]:
                continue
            kind = getattr({"diffusers": diffusers, "transformers": transformers}.get(entry[0]), entry[1], None)
            if kind is None:  # a safety checker
                parts[name] = None
            elif issubclass(kind, diffusers.ModelMixin):
                parts[name] = with_zeros(
                    skeleton(partial(kind.from_config, pretrained.read_json(f"{name}/config.json")))
                )
            elif issubclass(kind, nn.Module):
                parts[name] = with_zeros(from_config(kind, pretrained.load(kind.config_class, subfolder=name)))
        return parts

    def _generator(self, *seeds: int) -> torch.Generator:
        """On the CPU, so that the noise is the same on every device."""
        state = np.random.SeedSequence([self.spec.config.seed, *seeds]).generate_state(1, np.uint64)
        return torch.Generator().manual_seed(int(state[0]))


class NoisedImages(_Diffusion):
    def __init__(
        self, spec: ModelSpec, device: str, dtype: torch.dtype | None, module: nn.Module | None = None
    ) -> None:
        super().__init__(spec, device, dtype, module)
        self._signal_share = getattr(self._pipeline.scheduler, "alphas_cumprod", None)
        if self._signal_share is None:
            raise ConfigError(
                f"{spec.where}: this scheduler has no noise level per timestep. Use a dataset of prompts."
            )
        count = len(self._signal_share)
        self.timesteps = sorted(set(spec.config.timesteps or [count // 4]))
        if self.timesteps[-1] >= count:
            raise ConfigError(
                f"{spec.where}.timesteps: {spec.config.model} has timesteps 0 to {count - 1}. Lower them."
            )

    def run(self, items: Items) -> Tensor:
        clean = self.pixels(items, [0.5] * 3, [0.5] * 3)
        vae = getattr(self._pipeline, "vae", None)
        if vae is not None:
            shift = vae.config.get("shift_factor") or 0
            clean = (vae.encode(clean).latent_dist.mode() - shift) * vae.config.scaling_factor
        pairs = [(seed, timestep) for seed in items.seeds for timestep in self.timesteps]
        noise = torch.stack([torch.randn(clean.shape[1:], generator=self._generator(*pair)) for pair in pairs])
        timesteps = torch.tensor([timestep for _, timestep in pairs])
        assert self._signal_share is not None
        share = self._signal_share[timesteps].view(-1, 1, 1, 1).to(clean.device)
        clean = clean.float().repeat_interleave(len(self.timesteps), 0)
        noised = (share.sqrt() * clean + (1 - share).sqrt() * noise.to(clean.device)).to(self.dtype)
        output: Tensor = self._denoiser(noised, timesteps.to(self.device), **self._empty_prompt(len(pairs))).sample
        return output

    def _empty_prompt(self, count: int) -> dict[str, Any]:
        if not hasattr(self._pipeline, "encode_prompt"):
            return {}
        options = {"device": self.device, "num_images_per_prompt": count, "do_classifier_free_guidance": False}
        encoded = self._pipeline.encode_prompt(prompt="", **options)
        inputs = {"encoder_hidden_states": encoded[0]}
        if self._denoiser.config.get("addition_embed_type") == "text_time":  # SDXL is also told the size and crop
            size = self.spec.resolution
            sizes = torch.tensor([[size, size, 0, 0, size, size]] * count, device=self.device, dtype=self.dtype)
            inputs["added_cond_kwargs"] = {"text_embeds": encoded[2], "time_ids": sizes}
        return inputs


class PromptedPipeline(_Diffusion):
    def __init__(
        self, spec: ModelSpec, device: str, dtype: torch.dtype | None, module: nn.Module | None = None
    ) -> None:
        super().__init__(spec, device, dtype, module)
        if "prompt" not in inspect.signature(self._pipeline.__call__).parameters:
            raise ConfigError(f"{spec.where}: {spec.config.model} takes no prompts. Give it a dataset of images.")
        self._steps = spec.config.inference_steps or 20
        self.calls = sorted(set(spec.config.steps or range(self._steps)))
        self._seen: list[int] = []
        self._denoiser.register_forward_pre_hook(self._note_timestep, with_kwargs=True)

    def _note_timestep(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        timestep = kwargs["timestep"] if "timestep" in kwargs else args[1]
        given = float(torch.as_tensor(timestep).flatten()[0])
        schedule = self._pipeline.scheduler.timesteps
        if "joint_attention_dim" in self._denoiser.config and len(self._seen) < len(schedule):
            given = float(schedule[len(self._seen)])  # Flux is given a thousandth of it, in the model's own type
        self._seen.append(round(given))
        self.timesteps = [self._seen[call] for call in self.calls if call < len(self._seen)]

    def run(self, items: Items) -> Tensor:
        self._seen = []
        guidance = self.spec.config.guidance_scale
        is_large = self.spec.weightless and "joint_attention_dim" in self._denoiser.config
        latents: Tensor = self._pipeline(
            **({"height": 256, "width": 256} if is_large else {}),
            prompt=items.inputs,
            num_inference_steps=self._steps,
            generator=[self._generator(seed) for seed in items.seeds],
            output_type="latent",
            **({} if guidance is None else {"guidance_scale": guidance}),
        ).images
        return latents

    def arrange(self, captured: list[Tensor], items: int) -> Tensor:
        """With guidance the batch is doubled, and its second half is the one that saw the prompts."""
        return torch.stack([signal[-items:] for signal in captured], 1)

    def signal_mask(self, allowed: Tensor, batch: int) -> Tensor:
        return torch.cat([torch.zeros_like(allowed)[: batch - len(allowed)], allowed])
