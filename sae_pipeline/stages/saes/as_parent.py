"""How later stages depend on a checkpoint, and open it."""

from typing import TYPE_CHECKING

from sae_pipeline.engine.pipeline.stage import Build
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.errors import StoreError

if TYPE_CHECKING:
    from sae_pipeline.dictionary.base import Sae

WEIGHTS_FILE = "sae_weights.safetensors"
_OF_ITS_PAST = {"saes": (WEIGHTS_FILE, "latents.parquet"), "labels": ("labels.parquet",)}
"""By stage: the files that may differ although the inputs are the same."""


def version_of(parent: Manifest) -> str:
    """What a child depends on. An SAE that continued has other weights than one that was retrained on those rows."""
    names = _OF_ITS_PAST.get(parent.key.partition("/")[0], ())
    if not names or names[-1] not in parent.files:  # it records no past
        return parent.fingerprint
    return fingerprint(parent.fingerprint, *(parent.files[name]["digest"] for name in names))


def check_code_unchanged(build: Build, reader: str, keys: list[str]) -> None:
    """A checkpoint of the user's own architecture must not be run with other code than it was trained with."""
    trained_with = {
        (manifest.config["architecture"], manifest.inputs["architecture"]): key
        for key in keys
        if "architecture" in (manifest := build.parent(key).manifest).inputs
    }
    for (reference, code), key in trained_with.items():
        if build.identities.code(reference) != code:
            raise StoreError(f"{reader}: {key} is out of date, since {reference} has changed. Materialize '*'.")


def open_checkpoint(build: Build, key: str, device: str = "cpu") -> "Sae":
    """If it is too large for the device, its encoder and decoder stay on the disk."""
    from sae_pipeline.dictionary.formats.checkpoint import CONFIG, WEIGHTS
    from sae_pipeline.dictionary.placement import read_for_device
    from sae_pipeline.engine.hardware import room_on

    project = build.project
    checkpoint = build.parent(key)
    checkpoint.checked(CONFIG)
    folder = checkpoint.checked(WEIGHTS).parent
    room = room_on(device, 1, project.device_memory)
    return read_for_device(folder, project.root, project.named_code(), device, room, project.store_path)
