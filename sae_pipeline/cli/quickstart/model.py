"""The model that a command names: its blocks, and the layers that are asked for."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from sae_pipeline.config.activations import HarvestedSet, Site
from sae_pipeline.config.layers import parse_layers
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import ModelSpec
from sae_pipeline.models.loading import is_diffusion


def model_spec(model: str, kind: str, command: str) -> ModelSpec:
    config = HarvestedSet(dataset="data", model=model, sites={"any": Site(module="any")})
    if not config.is_pretrained:
        raise ConfigError(f"`{command}` takes a hub name or a folder. For {model}, start from `sae-pipeline init`.")
    spec = ModelSpec(config, "" if Path(model).expanduser().is_dir() else f"{model}@", Path.cwd(), command, kind, {})
    if kind == "text" and is_diffusion(spec):
        return dataclasses.replace(spec, kind="prompts")
    return spec


def blocks_of(modules: list[str], model: str) -> tuple[str, list[int]]:
    """The longest list of modules that is in no other."""
    lists: dict[str, list[int]] = {}
    for name in modules:
        found = re.fullmatch(r"((?:[^.]*[^.\d][^.]*\.)+)(\d+)", name)
        if found:
            lists.setdefault(f"{found[1]}*", []).append(int(found[2]))
    if not lists:
        raise ConfigError(
            f"{model} has no list of blocks. Pick from `sae-pipeline sites`, and use `sae-pipeline init`."
        )
    return max(lists.items(), key=lambda pair: len(pair[1]))


def listed_layers(asked: str) -> list[int]:
    """Those that `--layers` gives by their numbers."""
    try:
        return parse_layers(asked)
    except ValueError as error:
        raise ConfigError(f"--layers: {error}.") from None


def chosen_layers(asked: str | None, blocks: list[int], model: str) -> list[int]:
    if asked in (None, "all"):
        return blocks if asked else [blocks[(len(blocks) - 1) // 2]]
    layers = listed_layers(str(asked))
    absent = [layer for layer in layers if layer not in blocks]
    if absent:
        raise ConfigError(f"--layers: {model} has no layer {absent[0]}. Choose from {blocks[0]} to {blocks[-1]}.")
    return layers


def at_layers(sites: dict[str, Any], layers: list[int]) -> dict[str, Any]:
    """A set's `sites`, and its `layers` if there are several."""

    def filled(site: Any) -> Any:
        if isinstance(site, dict):
            return {key: filled(value) for key, value in site.items()}
        return site if layers[1:] else site.replace("*", str(layers[0]))

    is_range = layers == list(range(layers[0], layers[-1] + 1))
    if is_range:
        spelled = f"{layers[0]}-{layers[-1]}"
    else:
        spelled = ",".join(map(str, layers))
    return ({"layers": spelled} if layers[1:] else {}) | {"sites": filled(sites)}
