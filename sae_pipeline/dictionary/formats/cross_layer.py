"""Other libraries' cross-layer transcoders, which have one or two files for each layer."""

from collections.abc import Iterable, Iterator
from itertools import count, takewhile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from sae_pipeline.dictionary.formats import circuit_tracer, gemma_scope_2
from sae_pipeline.dictionary.formats.tensor_files import refuse_lfs_pointer
from sae_pipeline.dictionary.formats.weights import Weights
from sae_pipeline.engine.hub.layouts import SET_CONFIG, read_if_present
from sae_pipeline.errors import DataError
from sae_pipeline.models.foreign import Foreign

Layer = dict[str, Tensor]
"""Under SAELens's names, with `W_dec` as [latents, layers, width]. It may leave out the earlier layers."""


def read(folder: Path, location: str) -> Weights:
    config = read_if_present(folder / SET_CONFIG)
    if config:
        foreign = circuit_tracer.stated(config, 0)
        files = [_listed_file(folder, str(entry), location) for entry in config.get("transcoders") or ()]
        layers = map(gemma_scope_2.read_tensors, files) if files else _circuit_tracer_layers(folder)
    else:
        stated = read_if_present(folder / "config.json")
        model = gemma_scope_2.model_name(stated.get("model_name"), location)
        foreign = Foreign(
            "Gemma Scope 2",
            model,
            hook="blocks.0.mlp.hook_in",
            target_hook="blocks.0.hook_mlp_out",
            context=1024,
            prepend_bos=True,
        )
        layers = map(gemma_scope_2.read_tensors, _numbered(folder, "params_layer_{}.safetensors"))
    tensors, layer_count = _joined(layers, location)
    circuit_tracer.check_thresholds(tensors, location)
    architecture = "jumprelu" if "threshold" in tensors else "standard"
    if config.get("activation") == "topk":
        raise DataError(f"{location} has `activation: topk`, which cannot be opened. Give one with ReLU or JumpReLU.")
    return Weights(architecture, tensors, foreign, subtracts_bias=False, is_transcoder=True, layers=layer_count)


def _listed_file(folder: Path, entry: str, location: str) -> Path:
    return circuit_tracer.download_listed(entry, location) if entry.startswith("hf://") else folder / entry


def _numbered(folder: Path, pattern: str) -> Iterator[Path]:
    for file in takewhile(Path.is_file, (folder / pattern.format(layer) for layer in count())):
        refuse_lfs_pointer(file)
        yield file


def _circuit_tracer_layers(folder: Path) -> Iterator[Layer]:
    files = zip(_numbered(folder, "W_enc_{}.safetensors"), _numbered(folder, "W_dec_{}.safetensors"), strict=False)
    for layer, pair in enumerate(files):
        own = {name.removesuffix(f"_{layer}"): each.float() for file in pair for name, each in load_file(file).items()}
        yield own | {"W_enc": own["W_enc"].T}


def _joined(layers: Iterable[Layer], location: str) -> tuple[dict[str, Tensor], int]:
    """The tensors of one dictionary, and the number of layers."""
    parts: list[Layer] = []
    decoder = torch.zeros(0)
    for layer, own in enumerate(layers):
        written = own.pop("W_dec")
        if layer == 0:
            decoder = torch.zeros((written.shape[1], *written.shape))
        decoder[layer, :, layer:] = written[:, layer - len(decoder) :]
        parts.append(own)
    if len(parts) < max(len(decoder), 2):
        raise DataError(f"{location} lacks the files of layer {len(parts)}. Copy them too.")
    tensors = {name: torch.cat([own[name] for own in parts], 1 if name == "W_enc" else 0) for name in parts[0]}
    return tensors | {"W_dec": decoder.flatten(0, 1).flatten(1)}, len(parts)
