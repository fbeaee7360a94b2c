"""TransformerLens's names for the sites of Hugging Face language models."""

import re
from typing import NamedTuple

from sae_pipeline.config.activations import Site


class Family(NamedTuple):
    """The list of blocks, and modules within a block."""

    blocks: str = "model.layers"
    attention_out: str | None = "self_attn"
    heads_to: str | None = "self_attn.o_proj"
    """It takes the heads' values, side by side."""
    mlp: str | None = "mlp"
    mlp_out: str | None = "mlp"
    neurons_to: str | None = "mlp.down_proj"
    mlp_norm: str | None = "post_attention_layernorm"
    """The norm in front of the MLP."""
    after_attention: str | None = "post_attention_layernorm"
    """It takes the residual stream once the attention has added to it. None if the MLP runs beside the attention."""

    def sites(self, layer: int) -> dict[str, Site]:
        block = f"{self.blocks}.{layer}"
        inner = {
            "hook_attn_out": (self.attention_out, "output"),
            "attn.hook_z": (self.heads_to, "input"),
            "hook_resid_mid": (self.after_attention, "residual"),
            "ln2.hook_normalized": (self.mlp_norm, "normalized"),
            "mlp.hook_in": (self.mlp, "input"),
            "hook_mlp_out": (self.mlp_out, "output"),
            "mlp.hook_out": (self.mlp, "output"),
            "mlp.hook_post": (self.neurons_to, "input"),
        }
        found = {"hook_resid_post": (block, "output"), "hook_resid_pre": (block, "input")}
        found |= {name: (f"{block}.{module}", signal) for name, (module, signal) in inner.items() if module}
        return {
            f"blocks.{layer}.{name}": Site.model_validate({"module": module, "signal": signal})
            for name, (module, signal) in found.items()
        }


_NORMED_AFTER = Family(attention_out="post_attention_layernorm", mlp_out="post_feedforward_layernorm")
_GEMMA_2 = _NORMED_AFTER._replace(mlp_norm="pre_feedforward_layernorm", after_attention="pre_feedforward_layernorm")
_GPT_2 = Family("transformer.h", "attn", "attn.c_proj", "mlp", "mlp", "mlp.c_proj", "ln_2", "ln_2")
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "phi3"), Family()),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA_2),
    "gemma3": _GEMMA_2._replace(blocks="model.language_model.layers"),
    "olmo2": _NORMED_AFTER._replace(mlp_norm=None, after_attention="mlp"),
    "gpt2": _GPT_2,
    "gptj": _GPT_2._replace(heads_to="attn.out_proj", neurons_to="mlp.fc_out", mlp_norm=None, after_attention=None),
    "gpt_neox": Family(
        "gpt_neox.layers", "attention", "attention.dense", neurons_to="mlp.dense_4h_to_h", after_attention=None
    ),
}
"""By the `model_type` in a model's config."""
BETWEEN_BLOCKS_ONLY = dict.fromkeys(
    ("qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "gpt_oss"),
    Family("model.layers", None, None, None, None, None, None, None),
)
"""Families of which only the residual stream between the blocks is known."""
_SHORT_NAMES = {
    r"gpt2(?:-small)?": "openai-community/gpt2",
    r"gpt2-(?:medium|large|xl)": "openai-community/{}",
    r"distill?gpt2": "distilbert/distilgpt2",
    r"pythia-.*": "EleutherAI/{}",
    r"gemma-.*": "google/{}",
    r"mistral-7b": "mistralai/Mistral-7B-v0.1",
    r"qwen\d.*": "Qwen/{}",
}


def hub_name(name: str) -> str:
    """Of a model that TransformerLens knows by a short name."""
    return next((full.format(name) for short, full in _SHORT_NAMES.items() if re.fullmatch(short, name)), name)


def lens_name(name: str) -> str:
    """Of a hub model. TransformerLens knows the GPT-2s only without their owners."""
    return re.sub(r"^(openai-community|distilbert)/(?=.*gpt2)", "", name)


def _sites_near(name: str, model_type: str) -> dict[str, Site]:
    layer = re.search(r"\.(\d+)(?:\.|$)", name)
    family = FAMILIES.get(model_type) or BETWEEN_BLOCKS_ONLY.get(model_type)
    if layer and family:
        return family.sites(int(layer[1]))
    return {}


def site_of(hook: str, model_type: str) -> Site | None:
    if hook == "hook_embed" and FAMILIES.get(model_type, Family("")).blocks.endswith("layers"):
        hook = "blocks.0.hook_resid_pre"  # these families add no position to the embedding
    return _sites_near(hook, model_type).get(hook)


def hook_of(site: Site, model_type: str) -> str | None:
    """The site's module may have its short name."""
    own = "." + site.module.replace("language_model.", "")
    for hook, each in _sites_near(site.module, model_type).items():
        if each.signal == site.signal and f".{each.module.replace('language_model.', '')}".endswith(own):
            return hook
    return None


def same_rows(first: str, second: str) -> bool:
    """What one block gives, the next one takes."""

    def as_input(hook: str) -> str:
        hook = hook.replace("hook_embed", "blocks.0.hook_resid_pre")
        hook = hook.replace("mlp.hook_out", "hook_mlp_out")  # one site, unless a norm follows the MLP
        return re.sub(r"(\d+)\.hook_resid_post", lambda found: f"{int(found[1]) + 1}.hook_resid_pre", hook)

    return as_input(first) == as_input(second)
