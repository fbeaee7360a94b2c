"""What exactly a model, a tokenizer or a user's class is: a pinned hub revision, or the hash of its files."""

import logging
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from sae_pipeline.config import user_code
from sae_pipeline.config.activations import PIXELS, HarvestedSet
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.config.project import General
from sae_pipeline.config.raw_files import RawFiles
from sae_pipeline.engine import migration
from sae_pipeline.engine.files.scan import Scan, Scanner
from sae_pipeline.engine.hub import layouts
from sae_pipeline.engine.hub.errors import explained
from sae_pipeline.engine.hub.id_tokenizer import id_count
from sae_pipeline.engine.hub.urls import SAELENS, HubUrl
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.digests import digest_file, fingerprint
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import ConfigError, DataError

UNKNOWN = "unknown"
"""Stands for an identity that only a build may work out, because that needs the network or much reading."""
_TOKENIZER_FILE = re.compile(r"tokenizer.*|vocab.*|merges\.txt|(special|added)_tokens.*|.*\.(model|tiktoken|spm)")
_TEMPLATE_FILE = re.compile(r".*\.jinja|chat_template\.json|tokenizer_config\.json")
_MODEL_FILE = re.compile(
    r"((adapter|generation|preprocessor|processor|scheduler)_)?config\.json|model_index\.json|chat_template\.json"
    r"|(?!optimizer|rng_state|train).*\.(safetensors|bin)(\.index(\.\w+)?\.json)?"
    r"|(tokenizer|tokenizer_config|vocab|special_tokens_map|added_tokens)\.json|(vocab|merges)\.txt|.*\.model"
)
"""What loading a model reads. A trainer's results, logs and notes in its folder are no part of it."""


@dataclass
class Identities:
    root: Path
    """The project's folder."""
    store: Store
    read_only: bool
    """Downloads nothing, and leaves the store's hashes and pins as they are."""
    log: logging.Logger = field(default_factory=lambda: logging.getLogger("sae_pipeline"))
    rehash: bool = False
    """Reads raw files again, although they look unchanged."""
    most_read: int | None = 1 << 28
    """Bytes of changed files that a read-only look hashes before it answers `UNKNOWN`."""
    expected: str | None = None
    """The identity that a checkpoint has on record for its model."""
    scans: dict[str, Scan] = field(default_factory=dict)
    changes_ns: list[int] = field(default_factory=list)
    """When each of the files that it has looked at last changed."""
    _answers: list[tuple[str, str, Callable[["Identities"], str]]] = field(default_factory=list)

    @classmethod
    def under(cls, root: Path, expected: str | None = None) -> Self:
        """For a checkpoint, which knows only its project's folder. The default store's hashes may save reading."""
        return cls(root, Store(root / General().store), read_only=True, most_read=None, expected=expected)

    def confirm(self) -> None:
        """Fails if a model or code has changed since it was hashed, so that nothing is filed under the old hash."""
        fresh = replace(self, scans={}, _answers=[])
        for name, identity, look in self._answers:
            if look(fresh) != identity:
                raise DataError(f"{name} changed after its step began. Once it has settled, materialize '*' again.")

    def _remembered(self, name: str, look: Callable[["Identities"], str]) -> str:
        known = (identity for asked, identity, _ in self._answers if asked == name and not self.read_only)
        identity = next(known, None)
        if identity is None:
            identity = look(self)
            self._answers.append((name, identity, look))
        return identity

    def scan(self, name: str, files: RawFiles) -> str:
        if name not in self.scans:
            scanner = Scanner(self.store, name, files, read_only=self.read_only)
            most = sys.maxsize if self.most_read is None else self.most_read
            if self.read_only:
                self.scans[name] = scanner.survey(most)
            else:
                self.scans[name] = scanner.refresh(self.log, force=self.rehash)
        self.changes_ns.append(self.scans[name].newest_ns)
        return self.scans[name].digest or UNKNOWN

    def _scan_all(self, name: str, files: RawFiles) -> str:
        """For a model or a tokenizer, which is another one without any of its files."""
        digest = self.scan(name, files)
        fault = self.scans[name].fault
        if fault:
            raise DataError(f"{files.where}: cannot read {fault}. Check the disk, and run again.")
        return digest

    def tokenizer(self, name: str, revision: str | None, where: str) -> str:
        if id_count(name):
            return name
        return self._pretrained(name, revision, where, "tokenizer", _TOKENIZER_FILE)

    def chat_template(self, name: str, revision: str | None, where: str) -> str:
        """Apart from the tokenizer's identity, so that an edit rebuilds only what applies the template."""
        return self._pretrained(name, revision, where, "template", _TEMPLATE_FILE)

    def model(self, config: HarvestedSet, where: str) -> str:
        return self._remembered(f"{where}.model: {config.model}", lambda identities: identities._model(config, where))

    def code(self, reference: str) -> str:
        return self._remembered(reference, lambda identities: identities._code(reference))

    def named_model(self, name: str, where: str) -> str:
        """A hub name or a folder."""
        return self._pretrained(name, None, where, "model", _MODEL_FILE)

    def checkpoint(self, location: str, where: str) -> str:
        """Of an SAE in a folder, at an `hf://` URL, or in SAELens's list."""
        if location.startswith(SAELENS):  # its loaders take no revision, so the store's copy is what pins it
            return location
        url = HubUrl.parse(location, where)
        if url:
            question = ["checkpoint", url.repository, url.revision]
            if self.read_only:
                commit = self.store.pinned(question)
            else:
                commit = self.store.pin(question, url.commit)
            if not commit:
                return UNKNOWN
            return f"{url.repository}/{url.folder}@{commit}"
        roots = layouts.local_parts(self.checkpoint_folder(location, where))
        files = RawFiles(where, roots, layouts.is_checkpoint_file, "checkpoint")
        name = f"checkpoints/{fingerprint(location)}"
        return self._remembered(f"{where}: {location}", lambda identities: identities._scan_all(name, files))

    def checkpoint_folder(self, location: str, where: str) -> Path:
        """It is downloaded if need be."""
        url = HubUrl.parse(location, where)
        if url:
            return url.download(self.checkpoint(location, where).rpartition("@")[2])
        return resolve_path(self.root, layouts.without_file(location))

    def _model(self, config: HarvestedSet, where: str) -> str:
        if config.model == PIXELS:
            return PIXELS
        if config.is_pretrained:
            return self._pretrained(config.model, config.revision, f"{where}.model", "model", _MODEL_FILE)
        weights = ""
        if config.weights:
            files = RawFiles(
                f"{where}.weights", {"": resolve_path(self.root, config.weights)}, lambda file: True, "weights"
            )
            weights = self._scan_all(f"weights/{fingerprint(config.weights)}", files)
        if weights == UNKNOWN:
            return UNKNOWN
        return fingerprint(self._code(config.model), weights)

    def _code(self, reference: str) -> str:
        files = user_code.source_files(reference, self.root)
        self.changes_ns += [path.stat().st_ctime_ns for path in files.values()]
        return fingerprint(reference, {module: digest_file(path) for module, path in files.items()})

    def _pretrained(self, name: str, revision: str | None, where: str, role: str, pattern: re.Pattern[str]) -> str:
        folder = resolve_path(self.root, name)
        if folder.is_dir():
            # Any other subfolder, such as a trainer's checkpoint, is not loaded.
            parts = [*(durable.read_json(folder / "model_index.json") or {}), "additional_chat_templates"]
            files = RawFiles(
                where, {"": folder}, lambda file: bool(pattern.fullmatch(file)), role, subfolders=tuple(parts)
            )
            cache = f"{role}s/{fingerprint(name)}"
            digest = self._scan_all(cache, files)
            if digest == UNKNOWN:
                return digest
            scanner = Scanner(self.store, cache, files, read_only=True)
            return migration.folder_identity(scanner, self.store, digest, self.expected, pins=not self.read_only)
        question = ["revision", name, revision]
        if self.read_only:
            commit = self.store.pinned(question)
        else:
            commit = self.store.pin(question, lambda: _resolve_commit(name, revision, folder, where))
        return f"{name}@{commit}" if commit else UNKNOWN


def _resolve_commit(name: str, revision: str | None, folder: Path, where: str) -> str:
    """Goes through a small file's download, since that falls back to the cache when the hub is unreachable."""
    from huggingface_hub import hf_hub_download

    problems = []
    for file in ("config.json", "model_index.json", "tokenizer_config.json", "tokenizer.json"):
        try:
            return Path(hf_hub_download(name, file, revision=revision)).parent.name
        except Exception as error:
            problems.append(error)
    why = explained(problems[0], name, "Check the name, the revision and the network.")
    raise ConfigError(f"{where}: {name!r} is no folder ({folder}), and the hub did not give it: {why}")


def loadable(identity: str, name: str, revision: str | None, folder: Path) -> str:
    """For a look at a hub model that no build has pinned yet."""
    if identity == UNKNOWN and not folder.is_dir():
        return f"{name}@{revision or ''}"
    return identity
