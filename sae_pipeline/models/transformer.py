"""Text and vision models from transformers."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from sae_pipeline.engine.hardware import to_device
from sae_pipeline.engine.hub.id_tokenizer import id_count, knows_only_ids
from sae_pipeline.engine.hub.pretrained import vocabulary_digest
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec
from sae_pipeline.models.families import image_settings, language_model_class, longest_text, transformers_config
from sae_pipeline.models.gelu import use_quick_gelu
from sae_pipeline.models.hooks import first_tensor
from sae_pipeline.models.linear import use_quick_linear
from sae_pipeline.models.weightless import from_config, with_zeros


class _Transformer(ModelAdapter):
    module: Any

    def __init__(
        self, spec: ModelSpec, device: str, dtype: torch.dtype | None, module: nn.Module | None = None
    ) -> None:
        super().__init__(spec, device, dtype, module)
        given = getattr(module, "config", None)
        self._config = given or transformers_config(spec.pretrained)

    def _use(self, module: nn.Module | None, loader: Any) -> None:
        if module is None and self.spec.weightless:
            self.module = with_zeros(from_config(loader, self._config))
        elif module is None:
            self._load(loader)
        else:
            self.module = module
        self.name_prefix = getattr(self.module, "base_model_prefix", "")

    def _encoder_class(self) -> Any:
        """`AutoModel` would drop the projection of a lone CLIP tower, and miss the decoder of a lone T5 encoder."""
        stated = (
            name for name in self._config.architectures or () if name.endswith(("WithProjection", "EncoderModel"))
        )
        return getattr(transformers, next(stated, "AutoModel"), transformers.AutoModel)

    def _load(self, loader: Any) -> None:
        spec = self.spec
        options: dict[str, Any] = {"dtype": "auto" if self.keeps_own_dtype else self.dtype, "output_loading_info": True}
        options |= {"trust_remote_code": False, "use_kernels": False}  # no code from the hub
        if spec.config.device_map:
            options |= spec.placement()
            options["offload_folder"] = self.offload_folder()
        self.module, report = spec.pretrained.load(loader, **options)
        self.dtype = self.module.dtype if self.keeps_own_dtype else self.dtype
        missing = sorted(report["missing_keys"])
        untrained = [key for key in missing if "pooler." not in key and "mask_token" not in key]
        if untrained:
            raise ConfigError(
                f"{spec.where}.model: {spec.config.model} lacks the weights {untrained[0]}. Restore them."
            )
        if any("pooler." in key for key in missing):
            self.module.base_model.pooler = None  # or it could be hooked, with random weights
        if spec.config.device_map:
            self.device = str(self.module.device).replace("meta", "cpu")
        else:
            self.module.to(self.device)
        use_quick_gelu(self.module.eval())
        if self.device == "cpu" and not spec.config.device_map:
            use_quick_linear(self.module)

    @staticmethod
    def _main_tensor(output: Any, pooled: bool) -> Tensor:
        tensor = first_tensor((getattr(output, "pooler_output", None) if pooled else None, output))
        assert tensor is not None
        return tensor


class TextModel(_Transformer):
    def __init__(
        self, spec: ModelSpec, device: str, dtype: torch.dtype | None, module: nn.Module | None = None
    ) -> None:
        super().__init__(spec, device, dtype, module)
        config = self._config
        family = self._config.model_type
        with_head = language_model_class(config)
        self.predicts_tokens = with_head is not None
        self.class_is_last = self.predicts_tokens or family.startswith("clip")
        self.longest = longest_text(config)
        if module is None:
            self._check_fit(config.get_text_config())
        self._use(module, with_head or self._encoder_class())

    def _check_fit(self, config: Any) -> None:
        spec = self.spec
        text = self.spec.text
        model = spec.config.model
        dataset = f"datasets.{spec.config.dataset}"
        if not getattr(config, "vocab_size", None):
            raise ConfigError(f"{spec.where}: {model} is not a text model, and {dataset} is text. Change one of them.")
        limit = self.longest or text["context"]
        if text["context"] > limit:
            raise ConfigError(f"{dataset}.context is {text['context']}, and {model} takes {limit} tokens. Lower it.")
        if "vocabulary" not in text:
            return
        own = None
        with suppress(ConfigError):  # the model comes without a tokenizer
            own = spec.pretrained.tokenizer()
        if own is None or knows_only_ids(own) or id_count(text["tokenizer"]):
            fits = text["vocabulary_size"] <= config.vocab_size
        else:
            fits = vocabulary_digest(own) == text["vocabulary"]
        if not fits:
            raise ConfigError(
                f"{dataset}.tokenizer: {text['tokenizer']} does not have the vocabulary of {model}. "
                "Name the model's own tokenizer, or give each vocabulary a dataset of its own."
            )

    def run(self, items: Items) -> Tensor:
        if self.longest and (length := items.inputs.shape[1]) > self.longest:
            raise ConfigError(f"A text has {length} tokens, and {self.spec.config.model} takes {self.longest}. Cut it.")
        inputs = {"input_ids": to_device(items.inputs, self.device)}
        # Causal attention never looks at the padding on the right, and is faster without a mask.
        if (not self.predicts_tokens or "padding" in self.spec.config.keep) and "pad_to" not in self.spec.text:
            inputs["attention_mask"] = items.attention_mask.long().to(self.device)
        if self.predicts_tokens:
            return self._main_tensor(self.module(**inputs, use_cache=False), pooled=False)
        if hasattr(self.module, "get_text_features"):
            return self._main_tensor(self.module.get_text_features(**inputs), pooled=True)
        encoder = self.module.get_encoder() if getattr(self._config, "is_encoder_decoder", False) else self.module
        return self._main_tensor(encoder(**inputs), pooled=False)


class VisionModel(_Transformer):
    def __init__(
        self, spec: ModelSpec, device: str, dtype: torch.dtype | None, module: nn.Module | None = None
    ) -> None:
        super().__init__(spec, device, dtype, module)
        vision = getattr(self._config, "vision_config", self._config)
        if hasattr(vision, "vocab_size"):
            raise ConfigError(f"{spec.where}: {spec.config.model} is a text model, and its dataset is images.")
        size = getattr(vision, "patch_size", None)
        self._patch_size = size if isinstance(size, int) else None
        is_native = spec.resolution == getattr(vision, "image_size", None)  # SigLIP so400m: 384, in patches of 14
        if self._patch_size and (spec.resolution or 0) % self._patch_size and not is_native:
            raise ConfigError(
                f"{spec.where}: resolution {spec.resolution} is no multiple of the patch size of {spec.config.model}, "
                f"{size}. Add one that is to the dataset's `resolutions`, and name it in `resolution`."
            )
        self._mean, self._std = self._normalization()
        self._use(module, self._encoder_class())
        patches = getattr(getattr(self.module, "timm_model", None), "patch_embed", None)
        if patches:
            self._patch_size = getattr(patches, "patch_size", [None])[0]
        if module is None and self._config.model_type == "vit_mae":
            self.module.config.mask_ratio = 0.0

    def _normalization(self) -> tuple[list[float], list[float]]:
        config = self.spec.config
        if self.spec.weightless or self.spec.pixel_map or (config.image_mean and config.image_std):
            return [0.0] * 3, [1.0] * 3  # `pixels` does not use them
        stated = image_settings(self.spec.pretrained)
        if stated.get("do_normalize") is False:
            return [0.0] * 3, [1.0] * 3
        mean = config.image_mean or stated.get("image_mean")
        std = config.image_std or stated.get("image_std")
        if mean is None or std is None:
            raise ConfigError(
                f"{self.spec.where}: {config.model} has no preprocessor_config.json that gives its pixel mean and "
                "deviation. Add that file, or set `image_mean` and `image_std`."
            )
        return np.broadcast_to(mean, 3).tolist(), np.broadcast_to(std, 3).tolist()

    def patch_size(self) -> int | None:
        return self._patch_size

    def run(self, items: Items) -> Tensor:
        pixels = self.pixels(items, self._mean, self._std)
        if hasattr(self.module, "get_image_features"):
            return self._main_tensor(self.module.get_image_features(pixel_values=pixels), pooled=True)
        options = {}
        if self._config.model_type == "vit_mae" and self._patch_size:  # it orders the patches by this noise
            patches = (pixels.shape[-1] // self._patch_size) ** 2
            options["noise"] = torch.arange(patches, device=pixels.device).expand(len(items), -1)
        return self._main_tensor(self.module(pixel_values=pixels, **options), pooled=False)
