"""Where each family of models keeps the parts that an attribution graph is computed from."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from sae_pipeline.errors import ConfigError
from sae_pipeline.models.hook_names import FAMILIES


class Anatomy(NamedTuple):
    """Modules within a block, apart from the last two, which lie beside the blocks."""

    attention: str = "self_attn"
    values: str = "self_attn.v_proj"
    """It may also compute the queries and the keys."""
    norm_before_attention: str | None = "input_layernorm"
    norm_after_attention: str | None = None
    norm_before_mlp: str | None = "post_attention_layernorm"
    final_norm: str = "norm"
    position_embedding: str | None = None


_GEMMA_2 = Anatomy(norm_after_attention="post_attention_layernorm", norm_before_mlp="pre_feedforward_layernorm")
_ANATOMIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma"), Anatomy()),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), _GEMMA_2),
    "phi3": Anatomy(values="self_attn.qkv_proj"),
    "olmo2": _GEMMA_2._replace(norm_before_attention=None, norm_before_mlp=None),
    "gpt2": Anatomy("attn", "attn.c_attn", "ln_1", None, "ln_2", "ln_f", "wpe"),
    "gptj": Anatomy("attn", "attn.v_proj", "ln_1", None, "ln_1", "ln_f"),
    "gpt_neox": Anatomy("attention", "attention.query_key_value", final_norm="final_layer_norm"),
}


def anatomy_of(model_type: str, model: str) -> Anatomy:
    if model_type not in _ANATOMIES:
        raise ConfigError(
            f"{model} is of the family {model_type}, which cannot be made linear exactly, so it cannot be traced. "
            f"These families can be traced: {', '.join(FAMILIES)}."
        )
    return _ANATOMIES[model_type]


def runs_mlp_beside_attention(config: Any) -> bool:
    """Whether both read the block's input."""
    return bool(config.model_type == "gptj" or getattr(config, "use_parallel_residual", False))


def linear_parts(module: Any) -> tuple[Tensor, Tensor]:
    """The weight [outputs, inputs] and the bias, in float32."""
    weight = module.weight.detach().float()
    if not isinstance(module, nn.Linear) and type(module).__name__ == "Conv1D":
        weight = weight.T
    return weight, weight.new_zeros(len(weight)) if module.bias is None else module.bias.detach().float()


def value_parts(module: nn.Module, config: Any, head_width: int) -> tuple[Tensor, Tensor]:
    """As `linear_parts`, of the values alone. They come after any queries and keys."""
    weight, bias = linear_parts(module)
    if config.model_type == "gpt_neox":  # each head has its query, key and value in turn
        return weight.unflatten(0, (-1, 3, head_width))[:, 2].flatten(0, 1), bias.view(-1, 3, head_width)[
            :, 2
        ].flatten()
    heads = config.num_attention_heads
    if config.model_type not in ("gpt2", "gptj"):
        heads = config.num_key_value_heads
    return weight[-heads * head_width :], bias[-heads * head_width :]
