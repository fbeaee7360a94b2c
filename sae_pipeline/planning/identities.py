"""What exactly a model, a tokenizer or a user's class is: a pinned hub revision, or the hash of its files."""

import logging
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from sae_pipeline import user_code
from sae_pipeline.config.activations import PIXELS, HarvestedSet
from sae_pipeline.config.loading import parse_project
from sae_pipeline.config.project import Project
from sae_pipeline.config.sources import Source
from sae_pipeline.errors import ConfigError, DataError, first_line
from sae_pipeline.planning.scan import Scan, Scanner
from sae_pipeline.store.digests import digest_file, fingerprint
from sae_pipeline.store.store import Store

UNKNOWN = "unknown"
"""Stands for an identity that only a build may work out, because that needs the network or much reading."""
_TOKENIZER_FILE = re.compile(r"tokenizer.*|vocab.*|merges\.txt|(special|added)_tokens.*|.*\.(model|tiktoken|spm)")
_MODEL_FILE = re.compile(r"(?!optimizer|scheduler\.pt|rng_state|train).*\.(json|safetensors|bin|model|txt)")


@dataclass
class Identities:
    """With a log, it may read files, reach the hub and write to the store. Without one it only looks."""

    project: Project
    store: Store
    log: logging.Logger | None = None
    force: bool = False
    survey_bytes: int = 1 << 28
    """How much it may read where it only looks."""
    scans: dict[str, Scan] = field(default_factory=dict)
    changes_ns: list[int] = field(default_factory=list)
    """When each of the files that it has looked at last changed."""
    _taken: list[tuple[str, str, Callable[["Identities"], str]]] = field(default_factory=list)

    @classmethod
    def under(cls, root: Path) -> Self:
        """For a checkpoint, which knows only its project's folder. The default store's hashes may save reading."""
        project = parse_project(None, root / "sae.yaml")
        return cls(project, Store(project.store_path), survey_bytes=sys.maxsize)

    def confirm(self) -> None:
        """Fails if a model or code is no longer what it was taken for, so that nothing is filed under the old hash."""
        fresh = replace(self, scans={}, _taken=[])
        for name, identity, look in self._taken:
            if look(fresh) != identity:
                raise DataError(f"{name} changed after its step began. Once it has settled, materialize '*' again.")

    def _take(self, name: str, look: Callable[["Identities"], str]) -> str:
        self._taken.append((name, identity := look(self), look))
        return identity

    def scan(self, name: str, source: Source) -> str:
        if name not in self.scans:
            scanner = Scanner(self.store, name, source)
            self.scans[name] = (
                scanner.refresh(self.log, force=self.force) if self.log else scanner.survey(self.survey_bytes)
            )
        self.changes_ns.append(self.scans[name].newest_ns)
        return self.scans[name].digest or UNKNOWN

    def tokenizer(self, name: str, revision: str | None, where: str) -> str:
        return self._pretrained(name, revision, where, "tokenizer", lambda file: bool(_TOKENIZER_FILE.fullmatch(file)))

    def model(self, config: HarvestedSet, where: str) -> str:
        return self._take(f"{where}.model: {config.model}", lambda identities: identities._model(config, where))

    def code(self, reference: str) -> str:
        return self._take(reference, lambda identities: identities._code(reference))

    def _model(self, config: HarvestedSet, where: str) -> str:
        if config.model == PIXELS:
            return PIXELS
        if not user_code.is_reference(config.model):
            accepts = lambda file: bool(_MODEL_FILE.fullmatch(file))  # noqa: E731
            return self._pretrained(config.model, config.revision, f"{where}.model", "model", accepts)
        weights = ""
        if config.weights:
            source = Source(f"{where}.weights", {"": self.project.path(config.weights)}, lambda file: True, "weights")
            weights = self.scan(f"weights/{fingerprint(config.weights)}", source)
        return UNKNOWN if weights == UNKNOWN else fingerprint(self._code(config.model), weights)

    def _code(self, reference: str) -> str:
        files = user_code.source_files(reference, self.project.root)
        self.changes_ns += [path.stat().st_ctime_ns for path in files.values()]
        return fingerprint(reference, {module: digest_file(path) for module, path in files.items()})

    def _pretrained(
        self, name: str, revision: str | None, where: str, role: str, accepts: Callable[[str], bool]
    ) -> str:
        folder = self.project.path(name)
        if folder.is_dir():
            return self.scan(f"{role}s/{fingerprint(name)}", Source(where, {"": folder}, accepts, role))
        subject = ["revision", name, revision]
        if self.log is None:
            commit = self.store.pinned(subject)
        else:
            commit = self.store.pin(subject, lambda: _resolve_commit(name, revision, folder, where))
        return f"{name}@{commit}" if commit else UNKNOWN


def _resolve_commit(name: str, revision: str | None, folder: Path, where: str) -> str:
    """Goes through a small file's download, since that falls back to the cache when the hub is unreachable."""
    from huggingface_hub import hf_hub_download

    problems = []
    for file in ("config.json", "model_index.json", "tokenizer_config.json", "tokenizer.json"):
        try:
            return Path(hf_hub_download(name, file, revision=revision)).parent.name
        except Exception as error:
            problems.append(first_line(error))
    raise ConfigError(
        f"{where}: {name!r} is no folder ({folder}), and the hub did not give it: {problems[0]}. "
        "Check the name, the revision and the network, and log in if the model is gated."
    )
