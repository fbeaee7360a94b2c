"""A transcoder for every MLP, whether they are one for each layer or one cross-layer transcoder."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sae_pipeline.dictionary.base import Sae
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.foreign import Foreign
from sae_pipeline.models.hook_names import FAMILIES, hook_of
from sae_pipeline.models.provenance import inputs_of, provenances

_READ_HOOKS = ("mlp.hook_in", "ln2.hook_normalized", "hook_resid_mid")


class LayerWeights(NamedTuple):
    encoder: Tensor
    """[latents, width]"""
    b_enc: Tensor
    b_dec: Tensor
    skip: Tensor | None


class Transcoders:
    """A feature is known by its layer, and by its index within that layer."""

    def __init__(self, by_name: Mapping[str, Sae], model_type: str, layers: int) -> None:
        placed = sorted(
            (layer, name, hook) for name, sae in by_name.items() for layer, hook in _places(name, sae, model_type)
        )
        _check_one_for_each_layer(placed, layers)
        self.read_hook = placed[0][2]
        self.names = [name for _, name, _ in placed]
        self._saes = [by_name[name] for name in self.names]
        self.is_cross_layer = self._saes[0].wiring.is_cross_layer
        self.layers = layers

    def number(self, layer: int, index: Any) -> Any:
        """The feature's number in its dictionary, and so in the report."""
        return self._latents(layer).start + index

    def _latents(self, layer: int) -> slice:
        sae = self._saes[layer]
        return sae.wiring.latents_of(range(layer, layer + 1) if self.is_cross_layer else range(1), sae.latents)

    def weights(self, layer: int) -> LayerWeights:
        sae = self._saes[layer]
        latents = self._latents(layer)
        columns = sae.wiring.target_columns(sae.wiring.decoders[layer if self.is_cross_layer else 0])
        skip = sae.W_skip[columns] if sae.config.skip else None
        return LayerWeights(sae.encoder[latents], sae.b_enc[latents], sae.b_dec[columns], skip)

    def codes(self, read: Sequence[Tensor]) -> list[Tensor]:
        """[positions, latents] for each layer, from what each reads."""
        if self.is_cross_layer:
            return list(self._saes[0].encode(torch.stack(list(read), 1)).chunk(self.layers, 1))
        return [sae.encode(x) for sae, x in zip(self._saes, read, strict=True)]

    def codes_of_layer(self, layer: int, read: Tensor) -> Tensor:
        sae = self._saes[layer]
        return sae.encode_layer(layer, read) if self.is_cross_layer else sae.encode(read)

    def first_writer(self, layer: int) -> int:
        """The earliest layer whose features write to this one. All from there up to it do."""
        return 0 if self.is_cross_layer else layer

    def directions(self, layer: int) -> Tensor:
        """[rows, width]: a table that has all the directions which are written to that layer."""
        sae = self._saes[layer]
        return sae.W_dec.view(-1, sae.wiring.widths[-1])

    def rows(self, layer: int, from_layers: Tensor, indexes: Tensor) -> Tensor:
        """Where those features have theirs in that table."""
        if not self.is_cross_layer:
            return indexes
        return (from_layers * (self._saes[0].latents // self.layers) + indexes) * self.layers + layer

    @cached_property
    def _features(self) -> dict[str, Any]:
        return {name: sae.home.features() for name, sae in dict(zip(self.names, self._saes, strict=True)).items()}

    def feature(self, layer: int, index: int) -> Any:
        """As `open_features` gives it, or None if the features are not built."""
        features = self._features[self.names[layer]]
        return features[self.number(layer, index)] if features else None

    def labels(self, layer: int) -> list[str | None]:
        """By index. A feature without a label goes by the tokens that it fires on."""
        features = self._features[self.names[layer]]
        latents = self._latents(layer)
        if not features:
            return [None] * (latents.stop - latents.start)
        rows = features.table.select(["label", "tokens"])[latents].to_pylist()
        return [row["label"] or ", ".join(f'"{token.strip()}"' for token in row["tokens"][:3]) or None for row in rows]


def _places(name: str, sae: Sae, model_type: str) -> list[tuple[int, str]]:
    """The layer of each MLP that it stands in for, with the hook that it reads there."""
    if sae.wiring.reconstructs:
        raise ConfigError(
            f"{name} is {sae.wiring}, and a graph needs transcoders. Run `sae-pipeline train --cross-layer`."
        )
    if sae.b_dec.dtype != torch.float32:
        raise ConfigError(f"{name} is in {sae.b_dec.dtype}, and a graph's sums need float32. Give its `float()`.")
    count = len(sae.wiring.encoders)
    known = provenances(sae.metadata)
    first = next(iter(inputs_of(sae.metadata)), None)
    foreign = Foreign.of(sae.metadata)
    if first:
        sources = [known[site] for site in sae.metadata["paired"][first]]
        if len({each.identity for each in sources}) > 1 or sources[0].policy["positions"] != "tokens":
            raise ConfigError(f"{name} was not trained on the single tokens of one model. Train it so.")
        hooks = [hook_of(each.site, model_type) for each in sources]
    elif foreign:
        sites = (foreign.site(model_type), foreign.target(model_type))
        hooks = [hook_of(site, model_type) if site else None for site in sites]
        if count > 1:  # it names those of the first layer
            hooks = [hook and hook.replace(".0.", f".{layer}.") for hook in hooks for layer in range(count)]
    else:
        hooks = [None, None]
    places = []
    for read, written in zip(hooks[:count], hooks[count:], strict=True):
        found = re.fullmatch(r"blocks\.(\d+)\.(.*)", read or "")
        if not found or found[2] not in _READ_HOOKS or written != f"blocks.{found[1]}.hook_mlp_out":
            wanted = [
                FAMILIES[model_type].sites(0)[f"blocks.0.{hook}"].module for hook in ("mlp.hook_in", "hook_mlp_out")
            ]
            raise ConfigError(
                f"{name} predicts {written or 'an unknown site'} from {read or 'an unknown site'}, so it stands in for "
                f"no MLP. Train from the input of {wanted[0]} to the output of {wanted[1]}, and so on for each layer."
            )
        places.append((int(found[1]), found[2]))
    return places


def _check_one_for_each_layer(placed: list[tuple[int, str, str]], layers: int) -> None:
    """`placed` has each layer, name and hook, in order."""
    for (layer, first, hook), (other_layer, second, other_hook) in pairwise(placed):
        if layer == other_layer:
            raise ConfigError(f"{first} and {second} are both for layer {layer}. Name one transcoder for each layer.")
        if hook != other_hook:
            raise ConfigError(f"{first} reads {hook}, and {second} reads {other_hook}. Give a set that reads one site.")
    numbers = [layer for layer, _, _ in placed]
    if numbers[-1] >= layers:
        raise ConfigError(
            f"{placed[-1][1]} is for layer {numbers[-1]}, and the model has {layers}. Give its own model."
        )
    for layer in (layer for layer in range(layers) if layer not in numbers):
        raise ConfigError(
            f"There is no transcoder for layer {layer}, and a graph needs one for each of the model's {layers}. "
            f"Set `layers: 0-{layers - 1}`, and give the name that stands for all of them."
        )
