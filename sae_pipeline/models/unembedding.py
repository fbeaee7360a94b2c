"""The map from a language model's residual stream to its logits, loaded without the rest of the model."""

from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from sae_pipeline.models.families import language_model_class, transformers_config
from sae_pipeline.models.weightless import from_config
from sae_pipeline.pretrained import Pretrained

_FINAL_NORMS = ("ln_f", "norm", "norm_f", "final_norm", "final_layer_norm", "final_layernorm", "embedding_norm")


@torch.no_grad()
def unembedding(pretrained: Pretrained, width: int, vocabulary: int) -> Tensor | None:
    """[vocabulary, width] with the final norm's gain and centring folded in. None for another width, or no head."""
    config = transformers_config(pretrained)
    if (loader := language_model_class(config)) is None:
        return None
    empty = from_config(loader, config)
    if (head := empty.get_output_embeddings()) is None or head.weight.shape[1] != width:
        return None
    is_tied = getattr(config, "tie_word_embeddings", False) or getattr(
        config.get_text_config(), "tie_word_embeddings", 0
    )
    needed = (head, _final_norm(empty), empty.get_input_embeddings() if is_tied else None)
    placement = {name: "cpu" for name, module in empty.named_modules() if any(module is each for each in needed)}
    options = {"dtype": "auto", "use_kernels": False, "trust_remote_code": False}
    model = pretrained.load(loader, device_map=placement | {"": "meta"}, **options)
    remove_hook_from_module(model, recurse=True)  # they would run each module on the meta device
    matrix: Tensor = model.get_output_embeddings().weight[:vocabulary].to(torch.float32, copy=True)
    if (norm := _final_norm(model)) is not None:
        gain, centres = _probe(norm.float(), width)
        matrix *= gain
        if centres:
            matrix -= matrix.mean(1, keepdim=True)
    return matrix.sub_(matrix.mean(0))


def _final_norm(model: Any) -> nn.Module | None:
    owners = (model.get_decoder(), model.base_model)
    found = (getattr(owner, name, None) for owner in owners for name in _FINAL_NORMS)
    return next((norm for norm in found if isinstance(norm, nn.Module)), None)


def _probe(norm: nn.Module, width: int) -> tuple[Tensor, bool]:
    """The gain, and whether it subtracts the mean. Families store a gain in different ways, so it is measured."""
    inputs = torch.ones(2, width)
    inputs[0, ::2] = -1
    alternating, constant = (norm(1000 * inputs) - norm(-1000 * inputs)) / 2
    return alternating * inputs[0], bool(constant.abs().sum() < 1e-3 * alternating.abs().sum())
