"""`manifest.json`: what a finished version holds, and what it was made from."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.errors import StoreError

FORMAT = 2
"""The version of an artifact's manifest, tables and segments. `migration` says what one of format 1 stands for."""
MANIFEST = "manifest.json"
WANTED = "wanted_fingerprint"
"""The detail that an incomplete version has."""


class NewerFormatError(StoreError):
    """Raised apart from damage, because a newer release's work must not be rebuilt over."""


def check_format(found: Any, known: int, path: Path | str) -> None:
    if isinstance(found, int) and found > known:
        raise NewerFormatError(
            f"{path} has format {found}, and this release reads up to {known}. Upgrade sae-pipeline."
        )


def fingerprint_of(inputs: dict[str, str], config: dict[str, Any]) -> str:
    """An asset's fingerprint, from all that decides its content."""
    others = {name: identity for name, identity in inputs.items() if name != "stage"}
    return fingerprint({"stage": inputs["stage"]}, config, others)


@dataclass
class Manifest:
    key: str
    fingerprint: str
    inputs: dict[str, str]
    config: dict[str, Any]
    format: int = FORMAT
    parts: dict[str, str] = field(default_factory=dict)
    """Fingerprints of the pieces that children depend on, such as one site or one split."""
    counts: dict[str, int] = field(default_factory=dict)
    work: dict[str, int] = field(default_factory=dict)
    skipped: list[dict[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    """Facts that only this kind of asset has."""
    collections: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The producer (under `recipe`) and the segments of each collection of units."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The size and digest of every file but this one."""
    external: dict[str, Any] = field(default_factory=dict)
    """The file outside the store that holds the rows, for an array that is mapped in place."""
    seconds: float = 0.0
    code_version: str = ""
    """The hash of what the project file said of it and of its ancestors, when it was built."""

    @property
    def size(self) -> int:
        return sum(file["size"] for file in self.files.values())

    def mark_incomplete(self, unread: list[str]) -> None:
        """For files that a fault of the machine kept out. The version serves, and the next build tries them again."""
        self.details[WANTED] = self.fingerprint
        self.fingerprint = fingerprint(self.fingerprint, unread)

    def stands_in_for(self, wanted: "Manifest") -> bool:
        return self.details.get(WANTED) == wanted.fingerprint

    def write(self, folder: Path) -> None:
        body = json.loads(json.dumps(dataclasses.asdict(self)))
        durable.write_json(folder / MANIFEST, {**body, "checksum": fingerprint(body)})

    @classmethod
    def parse(cls, data: bytes, path: Path) -> "Manifest":
        try:
            body = json.loads(data)
            check_format(body["format"], FORMAT, path)
            if body.pop("checksum") == fingerprint(body):
                return cls(**body)
        except (ValueError, KeyError, TypeError):
            pass
        raise StoreError(f"{path} is damaged. Materialize the asset again.")
