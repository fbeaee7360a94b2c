"""What a pretrained model's files say about it, in each family's own way."""

import inspect
from typing import Any

from sae_pipeline.errors import ConfigError
from sae_pipeline.pretrained import Pretrained


def image_settings(pretrained: Pretrained) -> dict[str, Any]:
    """With the keys of a `preprocessor_config.json`."""
    if timm := (pretrained.read_json("config.json") or {}).get("pretrained_cfg"):
        return {"image_mean": timm.get("mean"), "image_std": timm.get("std"), "size": timm.get("input_size", [0])[-1]}
    stated = pretrained.read_json("preprocessor_config.json")
    return stated or dict((pretrained.read_json("processor_config.json") or {}).get("image_processor", {}))


def transformers_config(pretrained: Pretrained) -> Any:
    from transformers import AutoConfig
    from transformers.utils import is_timm_available

    if "pretrained_cfg" in (pretrained.read_json("config.json") or {}) and not is_timm_available():
        raise ConfigError(f"{pretrained.where}: {pretrained.name} is a timm model. Install `sae-pipeline[timm]`.")
    return pretrained.load(AutoConfig, trust_remote_code=False)


def language_model_class(config: Any) -> Any:
    """The class that loads it with its head, or None for a model that does not predict the next token."""
    import transformers
    from transformers.models.auto import modeling_auto

    names, family = config.architectures or (), config.model_type
    if any(name.endswith(("CausalLM", "LMHeadModel")) for name in names):
        return transformers.AutoModelForCausalLM
    if getattr(config, "is_encoder_decoder", False):
        return None
    for name in names:  # a multimodal one counts if it runs on text alone
        if name.endswith("ForConditionalGeneration") and (stated := getattr(transformers, name, None)):
            arguments = inspect.signature(stated.forward).parameters
            needs_more = any(
                each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
                for key, each in arguments.items()
                if key not in ("self", "input_ids")
            )
            if "input_ids" in arguments and "decoder_input_ids" not in arguments and not needs_more:
                return stated
    is_headless = (
        family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and family not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and getattr(config, "tie_word_embeddings", False)
    )
    return transformers.AutoModelForCausalLM if is_headless else None
