"""What decides an SAE's weights. It imports no torch, since planning asks too."""

from collections.abc import Mapping
from typing import Any

from sae_pipeline.store.digests import fingerprint

RECIPE_INPUT = "recipe"
"""Among a manifest's inputs. The first recipe has none."""
START_INPUT = "init_from"


def weights_identity(inputs: Mapping[str, str], settings: dict[str, Any], data: dict[str, str]) -> str:
    """`data` has the fingerprint of each source's training rows."""
    code = [inputs["stage"], inputs.get("architecture"), *([inputs[RECIPE_INPUT]] if RECIPE_INPUT in inputs else [])]
    code += [identity for key, identity in inputs.items() if key == START_INPUT or key.startswith("saes/")]
    return fingerprint(code, settings, data)


def run_name(identity: str) -> str:
    return f"run-{identity}"
