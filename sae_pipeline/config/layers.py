"""`layers` and `*`: one site, and one SAE, for each layer."""

import re
from collections.abc import Sequence
from typing import Any

from sae_pipeline.errors import ConfigError

MAX_LAYER = 9999
Families = dict[str, dict[int, str]]
"""For each `set/site` that has a `*`: the source that it stands for at each layer."""
_TRAINED_ON = ("data", "target", "crosscode")


def parse_layers(value: Any) -> list[int]:
    """From `12`, `0-25`, `6,12` or a list of such."""
    layers: set[int] = set()
    for part in ",".join(map(str, value if isinstance(value, list | tuple) else [value])).split(","):
        found = re.fullmatch(r"\s*(\d+)\s*(?:[-–]\s*(\d+)\s*)?", part)
        if not found or not int(found[1]) <= int(found[2] or found[1]) <= MAX_LAYER:
            raise ValueError(f"{part.strip()!r} is no layer or range of layers; write 12, 0-25 or [6, 12, 19]")
        layers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(layers)


def keys_by_layer(keys: dict[str, Any], families: Families, where: str) -> dict[int, dict[str, Any]]:
    """An SAE's keys at each layer, or nothing if it trains on no site with a `*`."""
    named = [name for key in _TRAINED_ON for name in _names(keys.get(key))]
    starred = {name: families[name] for name in named if name in families}
    if len({tuple(sources) for sources in starred.values()}) > 1:
        key = next(key for key in reversed(_TRAINED_ON) if key in keys)
        raise ConfigError(f"{where}.{key}: {' and '.join(starred)} have different `layers`. Give them the same.")
    return {layer: _at_layer(keys, layer, families) for layer in next(iter(starred.values()), {})}


def across_layers(keys: dict[str, Any], families: Families, where: str) -> dict[str, Any]:
    """`cross_layer: true`, and a `crosscode` of one site with a `*`, stand for all the layers."""
    if keys.get("cross_layer") is False:
        return keys | {"cross_layer": None}
    if keys.get("cross_layer") is True:
        inputs, targets = (families.get(str(keys.get(key)), {}) for key in ("data", "target"))
        if len(inputs) < 2 or inputs.keys() != targets.keys():
            raise ConfigError(
                f"{where}.cross_layer: `data` and `target` must each name a site with a `*`, "
                "of a set with two or more `layers`."
            )
        pairs = list(zip(inputs.values(), targets.values(), strict=True))
        return keys | {"data": pairs[0][0], "target": pairs[0][1], "cross_layer": pairs}
    names = _names(keys.get("crosscode"))
    if len(names) == 1 and names[0] in families:
        return keys | {"crosscode": [*families[names[0]].values()]}
    return keys


def _names(value: Any) -> list[str]:
    return [name for name in (value if isinstance(value, dict | list) else [value]) if isinstance(name, str)]


def _at_layer(keys: dict[str, Any], layer: int, families: Families) -> dict[str, Any]:
    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {filled(name): quota for name, quota in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        if not isinstance(value, str):
            return value
        return families.get(value, {}).get(layer, value)

    own = keys | {key: filled(keys[key]) for key in (*_TRAINED_ON, "eval_data") if key in keys}
    location = keys.get("checkpoint")
    if isinstance(location, str):
        own["checkpoint"] = location.replace("*", str(layer))
    return own


def inputs_and_targets(paired: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Of a transcoder's paired sites, which have every layer's input and then every layer's target."""
    layers = len(paired) // 2
    return paired[:layers], paired[layers:]
