"""The map from a language model's residual stream to its logits, loaded without the rest of the model."""

from typing import Any

import torch
from torch import Tensor, nn

from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.models.families import language_model_class, transformers_config
from sae_pipeline.models.weightless import from_config

_FINAL_NORMS = (
    "ln_f",
    "ln_out",
    "norm",
    "norm_f",
    "final_norm",
    "final_layer_norm",
    "final_layernorm",
    "embedding_norm",
)


@torch.no_grad()
def unembedding(pretrained: Pretrained, width: int, vocabulary: int) -> Tensor | None:
    """[vocabulary, width] with the final norm's gain and centring folded in. None for another width, or no head."""
    config = transformers_config(pretrained)
    loader = language_model_class(config)
    if loader is None:
        return None
    empty = from_config(loader, config)
    head = empty.get_output_embeddings()
    if head is None or head.weight.shape[1] != width:
        return None
    model = pretrained.load(_only_its_ends(type(empty)), config=empty.config, dtype="auto", use_kernels=False)
    matrix: Tensor = model.get_output_embeddings().weight[:vocabulary].to(torch.float32, copy=True)
    norm = _final_norm(model)
    if norm is not None:
        gain, centres = _probe(norm.float(), width)
        matrix *= gain
        if centres:
            matrix -= matrix.mean(1, keepdim=True)
    return matrix.sub_(matrix.mean(0))


def _only_its_ends(whole: Any) -> Any:
    """The same class without its layers. transformers then finds the other weights under whatever names they have."""

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        whole.__init__(self, *arguments, **options)
        for module in list(self.modules()):
            if isinstance(module, nn.ModuleList):
                del module[:]
        present = dict(self.named_parameters(remove_duplicate=False))
        self.all_tied_weights_keys = {key: to for key, to in self.all_tied_weights_keys.items() if key in present}

    return type(whole.__name__, (whole,), {"__init__": __init__, "__module__": whole.__module__})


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
