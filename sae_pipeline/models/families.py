"""What a pretrained model's files say about it, in each family's own way."""

import inspect
from collections.abc import Callable
from typing import Any

from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.errors import ConfigError


def image_settings(pretrained: Pretrained, read: Callable[..., dict[str, Any] | None] | None = None) -> dict[str, Any]:
    """With the keys of a `preprocessor_config.json`. `read` gives the first of some files that the model has."""
    read = read or pretrained.read_json
    timm = (read("config.json") or {}).get("pretrained_cfg")
    if timm:
        return {"image_mean": timm.get("mean"), "image_std": timm.get("std"), "size": timm.get("input_size", [0])[-1]}
    stated = read("preprocessor_config.json", "processor_config.json") or {}
    return dict(stated.get("image_processor", stated))


def check_not_audio(pretrained: Pretrained) -> None:
    """A language model that also hears is run on text alone, and so is none."""
    from transformers.models.auto import modeling_auto

    family = (pretrained.read_json("config.json") or {}).get("model_type")
    listening = (
        modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES,
        ("encodec", "dac", "mimi", "clap_audio_model"),
    )
    if any(family in names for names in listening):
        raise ConfigError(
            f"{pretrained.where}: {pretrained.name} is an audio model, and audio is not supported. Save its "
            "activations yourself, and import them as `arrays` or `shards`."
        )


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

    names = config.architectures or ()
    family = config.model_type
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


def longest_text(config: Any) -> int | None:
    """How many tokens a model takes at once, if its config sets a limit."""
    longest: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    if longest in (514, 8194):  # RoBERTa and its kin number their positions from 2
        return longest - 2
    return longest
