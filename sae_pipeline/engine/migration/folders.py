"""The identities that earlier releases gave to models and tokenizers in folders.

They hashed more of a folder than loading reads: results, notes and everything in its subfolders.
"""

import re
import sys
from dataclasses import replace

from sae_pipeline.config.raw_files import RawFiles
from sae_pipeline.engine.files.scan import Scanner
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.manifest import FORMAT, MANIFEST
from sae_pipeline.engine.store.store import Store

_MODEL_FILE = re.compile(r"(?!optimizer|scheduler\.pt|rng_state|train).*\.(json|safetensors|bin|model|txt)")
_STAGES_WITH_MODELS = ("datasets", "shards", "labels")


def folder_identity(scanner: Scanner, store: Store, digest: str, expected: str | None, *, pins: bool) -> str:
    """Today's `digest`, or the earlier identity of the same files if the store or a checkpoint knows them by it.

    The answer is pinned, so that it still holds after one of the other files has changed.
    """
    question = ["earlier identity", scanner.files.wanted, digest]
    if digest == expected:
        return digest
    pinned = store.pinned(question)
    if pinned:
        return str(pinned)
    recorded = {expected} if expected else _recorded_identities(store)
    if not recorded:
        return digest
    identity = digest
    if digest not in recorded:
        earlier = scanner.of(_as_hashed_earlier(scanner.files)).survey(sys.maxsize).digest
        identity = earlier if earlier and earlier in recorded else digest
    if not pins:
        return identity
    return str(store.pin(question, lambda: identity))


def _as_hashed_earlier(files: RawFiles) -> RawFiles:
    if files.wanted == "model":
        files = replace(files, accepts=lambda name: bool(_MODEL_FILE.fullmatch(name)))
    return replace(files, subfolders=None)


def _recorded_identities(store: Store) -> set[str]:
    if not store.may_hold_earlier_formats():
        return set()
    versions = (store.current_version(key) for stage in _STAGES_WITH_MODELS for key in store.keys(stage))
    manifests = (durable.read_json(version / MANIFEST) or {} for version in versions if version)
    return {
        identity for each in manifests if each.get("format", FORMAT) < FORMAT for identity in each["inputs"].values()
    }
