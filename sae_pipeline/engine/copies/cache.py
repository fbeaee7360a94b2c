"""Opening an asset of a pushed store by its URL, through a small store in the user's cache folder."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sae_pipeline.config.paths import is_url, without_secrets
from sae_pipeline.engine.copies.bucket import Bucket
from sae_pipeline.engine.copies.pulling import Puller
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import retention
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import ConfigError, StoreError, suggest

_NEVER_OPENED = ("checkpoints/", "tensorboard/")


@dataclass(frozen=True)
class PushedAsset:
    url: str
    """Of the pushed store."""
    name: str

    @classmethod
    def at(cls, location: str, stage: str) -> Self | None:
        """From `URL/<stage>/<name>`. None for a folder, and for what is on the hub, where checkpoints lie as files."""
        if not is_url(location) or location.startswith("hf://"):
            return None
        found = re.fullmatch(rf"(.+)/{stage}/(\w+)/?", location)
        if not found:
            raise ConfigError(f"{without_secrets(location)}: give the URL that was pushed to, and then /{stage}/NAME.")
        return cls(found[1], found[2])

    def fetch(self, stage: str, also: Sequence[str] = (), *, is_required: bool = True) -> Path:
        """The folder of its newest version at that stage. The stages in `also` come along, if they were pushed."""
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        store = Store(cache / "sae-pipeline" / fingerprint(without_secrets(self.url)))
        bucket = Bucket(self.url, f"{stage}/{self.name}")
        puller = Puller(store, bucket, Runtime().log, lambda name: not name.startswith(_NEVER_OPENED))
        names = {each.key.partition("/")[2] for each in puller.there.versions if each.key.startswith(f"{stage}/")}
        if is_required and self.name not in names:
            raise StoreError(f"{bucket.shown} has no {stage}/{self.name}. {suggest(self.name, sorted(names))}")
        store.mark(Path.cwd() / "sae.yaml")
        keys = [f"{each}/{self.name}" for each in (stage, *also)]
        puller.pull(keys)
        for key in keys:
            with store.lock(key, Runtime().log):
                retention.prune(store, key, [])
        return store.path(keys[0])
