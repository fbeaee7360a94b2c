"""The stored trainings that a build of an SAE can take over or continue, so that it need not train anew."""

from collections.abc import Iterable, Iterator, Mapping

from sae_pipeline.dictionary.details import SaeHistory
from sae_pipeline.dictionary.formats.checkpoint import CONFIG, WEIGHTS
from sae_pipeline.dictionary.training.history import METRICS
from sae_pipeline.dictionary.training.identity import start_of
from sae_pipeline.dictionary.training.records import has_rows_made_alike, record_of
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.store import published_ns


class StoredTrainings:
    def __init__(self, draft: Draft, memmaps: Mapping[str, Artifact], former_keys: Iterable[str]) -> None:
        """`former_keys` are the SAEs that this one may have been, before it was renamed."""
        self._draft = draft
        self._memmaps = memmaps
        self._former_keys = list(former_keys)

    def newest(self) -> Artifact | None:
        """Of this SAE's sound trainings, with any settings."""
        return next(filter(_is_sound_training, self._draft.store.readable_versions(self._draft.key)), None)

    def newest_alike(self) -> Artifact | None:
        """With today's settings, on any rows. Those of today's model and site come first."""
        ranked = sorted(self._alike(), key=lambda version: not self._fits_rows(version))
        return next(filter(_is_sound_training, ranked), None)

    def on_rows(self, data: dict[str, str], *, any_start: bool) -> Artifact | None:
        """The newest with today's settings that was trained on these rows, or that a person restored for them."""
        start = start_of(self._draft.manifest.inputs)
        for version in self._alike():
            if METRICS not in version.manifest.files or version.fault(CONFIG, deep=True):
                continue
            is_restored = data == SaeHistory.of(version).restored_for and self._fits_rows(version)
            has_rows = is_restored or data == record_of(version)["data"]
            if has_rows and (any_start or start_of(version.manifest.inputs) == start) and _is_sound_training(version):
                return version
        return None

    def _fits_rows(self, version: Artifact) -> bool:
        return not version.fault(CONFIG, deep=True) and has_rows_made_alike(version, self._memmaps)

    def _alike(self) -> Iterator[Artifact]:
        """This SAE's own versions come first, and the newest first."""
        store = self._draft.store
        wanted = self._draft.manifest

        def is_alike(version: Artifact) -> bool:
            has_code = version.manifest.inputs.get("architecture") == wanted.inputs.get("architecture")
            return has_code and version.manifest.config == wanted.config

        yield from filter(is_alike, store.readable_versions(wanted.key))
        former = (version for key in self._former_keys for version in store.readable_versions(key))
        yield from sorted(filter(is_alike, former), key=published_ns, reverse=True)


def _is_sound_training(version: Artifact) -> bool:
    """One that was imported has no history, and cannot be continued."""
    files = version.manifest.files
    return METRICS in files and not any(version.fault(name, deep=True) for name in (CONFIG, WEIGHTS, METRICS))
