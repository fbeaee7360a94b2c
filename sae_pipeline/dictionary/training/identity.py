"""What decides an SAE's weights. It imports no torch, since planning asks too."""

from collections.abc import Mapping
from typing import Any

from sae_pipeline.engine.store.digests import fingerprint

START_INPUT = "init_from"
_DEFAULTS_VERSION = "2"
"""Raise it with a change to the training that no unfinished run could go on under. Finished SAEs stay up to date."""


def start_of(inputs: Mapping[str, str]) -> list[str]:
    """The identity of the SAE that `init_from` names, if any."""
    return [identity for key, identity in inputs.items() if key == START_INPUT or key.startswith("saes/")]


def weights_identity(inputs: Mapping[str, str], settings: dict[str, Any], data: dict[str, str]) -> str:
    """`data` has the fingerprint of each source's training rows."""
    code = [inputs["stage"], inputs.get("architecture"), _DEFAULTS_VERSION, *start_of(inputs)]
    return fingerprint(code, settings, data)


def run_name(identity: str) -> str:
    return f"run-{identity}"
