"""`layers` and `*`: one site, and one SAE, for each layer."""

import re
from typing import Any

from sae_pipeline.errors import ConfigError

MAX_LAYER = 9999
Families = dict[str, dict[int, str]]
"""For each `set/site` that has a `*`: the source that it stands for at each layer."""


def parse_layers(value: Any) -> list[int]:
    """From `12`, `0-25`, `6,12` or a list of such."""
    layers: set[int] = set()
    for part in ",".join(map(str, value if isinstance(value, list | tuple) else [value])).split(","):
        found = re.fullmatch(r"\s*(\d+)\s*(?:[-–]\s*(\d+)\s*)?", part)
        if not found or not int(found[1]) <= int(found[2] or found[1]) <= MAX_LAYER:
            raise ValueError(f"{part.strip()!r} is no layer or range of layers; write 12, 0-25 or [6, 12, 19]")
        layers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(layers)


def data_by_layer(data: Any, families: Families, where: str) -> dict[int, Any]:
    """An SAE's `data` at each layer, or nothing if it names no site with a `*`."""
    names = [name for name in (data if isinstance(data, dict) else [data]) if isinstance(name, str)]
    starred = {name: families[name] for name in names if name in families}
    if len({tuple(sources) for sources in starred.values()}) > 1:
        raise ConfigError(f"{where}.data: {' and '.join(starred)} have different `layers`. Give them the same.")

    def at(layer: int, name: str) -> str:
        return starred[name][layer] if name in starred else name

    return {
        layer: {at(layer, name): quota for name, quota in data.items()} if isinstance(data, dict) else at(layer, data)
        for layer in next(iter(starred.values()), {})
    }


def keys_at_layer(keys: dict[str, Any], layer: int, families: Families) -> dict[str, Any]:
    """An SAE's keys, with that layer's `checkpoint` and `eval_data`."""
    own = dict(keys)
    if isinstance(location := keys.get("checkpoint"), str):
        own["checkpoint"] = location.replace("*", str(layer))
    if isinstance(names := keys.get("eval_data"), str | list):
        names = [names] if isinstance(names, str) else names
        own["eval_data"] = [families.get(str(name), {}).get(layer, name) for name in names]
    return own
