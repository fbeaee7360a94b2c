"""Which of today's fingerprints an earlier release's artifact stands for."""

from dataclasses import replace

from sae_pipeline.config.datasets import NEEDED_INPUT, RECORDS_INPUT, RULES_INPUT
from sae_pipeline.engine.store.manifest import FORMAT, WANTED, Manifest, fingerprint_of
from sae_pipeline.engine.store.store import Store

_RECIPE_INPUT = "recipe"
"""The second release recorded the version of an SAE's default settings."""


def is_of_first_release(stored: Manifest) -> bool:
    """For a dataset or an imported array."""
    return RULES_INPUT not in stored.inputs


def restated(stored: Manifest, wanted: Manifest, store: Store) -> Manifest:
    """The manifest that today's release would give the same settings and data. It is for comparing with `wanted`."""
    if stored.format >= FORMAT:
        return stored
    inputs = {name: value for name, value in stored.inputs.items() if name not in (RULES_INPUT, _RECIPE_INPUT)}
    taken_over = [RULES_INPUT, RECORDS_INPUT]
    if is_of_first_release(stored):  # it read all of a corpus, whatever `max_rows` needed
        taken_over.append(NEEDED_INPUT)
    inputs |= {name: wanted.inputs[name] for name in taken_over if name in wanted.inputs}
    for key in [name for name in inputs if name.startswith("files/") and inputs[name] != wanted.inputs.get(name)]:
        files = store.current(key)
        if files and inputs[key] == _as_the_second_release_listed(files.manifest):
            inputs[key] = files.manifest.fingerprint
    config = dict(stored.config)
    if config.get("dtype") == "float16" and "dtype" not in wanted.config:  # it was the default
        del config["dtype"]
    fingerprint = fingerprint_of(inputs, config)
    if WANTED in stored.details:
        return replace(stored, inputs=inputs, config=config, details=stored.details | {WANTED: fingerprint})
    return replace(stored, inputs=inputs, config=config, fingerprint=fingerprint)


def _as_the_second_release_listed(files: Manifest) -> str:
    return fingerprint_of(files.inputs | {RULES_INPUT: "2"}, files.config)
