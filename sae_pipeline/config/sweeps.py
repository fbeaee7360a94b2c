"""Expanding `sweep:` into one SAE per combination of values."""

import itertools
import math
import re
from typing import Any

from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.errors import ConfigError, suggest

MAX_VARIANTS = 1000


def expand_sweep(name: str, sweep: Any) -> dict[str, dict[str, Any]]:
    """The swept values by variant name, such as `name__k16__seed0`."""
    where = f"saes.{name}.sweep"
    if not isinstance(sweep, dict) or not sweep:
        raise ConfigError(f"{where}: expected lists of values by key, such as {{k: [16, 32]}}.")
    for key, values in sweep.items():
        if key not in SaeConfig.model_fields:
            raise ConfigError(f"{where}.{key}: unknown key. {suggest(key, SaeConfig.model_fields)}")
        if not isinstance(values, list) or not values:
            raise ConfigError(f"{where}.{key}: expected a list of values, such as [16, 32].")
        if len({_spell(value) for value in values}) < len(values):
            raise ConfigError(f"{where}.{key}: two values would give the same name. Remove one.")
    count = math.prod(map(len, sweep.values()))
    if count > MAX_VARIANTS:
        raise ConfigError(f"{where}: {count:,} variants is over the limit of {MAX_VARIANTS:,}. Sweep fewer values.")
    variants = [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]
    return {name + "".join(f"__{key}{_spell(value)}" for key, value in each.items()): each for each in variants}


def _spell(value: Any) -> str:
    if isinstance(value, dict):
        return _spell(list(value.items()))
    if isinstance(value, list | tuple):
        return "_".join(map(_spell, value))
    if isinstance(value, bool) or value is None:
        return f"_{str(value).lower()}"
    if isinstance(value, int | float):
        return str(int(value) if value % 1 == 0 else value).replace(".", "p").replace("-", "m")
    return "_" + re.sub(r"[^A-Za-z0-9]+", "_", str(value))
