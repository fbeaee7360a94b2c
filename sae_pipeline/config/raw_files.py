"""Which files outside the store a part of the project file refers to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sae_pipeline.config.paths import without_secrets


@dataclass(frozen=True)
class RawFiles:
    where: str
    """The key in the project file, for messages."""
    roots: dict[str, Path]
    """Folders or single files, each under a label that is no absolute path."""
    accepts: Callable[[str], bool]
    """Whether a file of that name in a folder is wanted."""
    wanted: str
    """What `accepts` takes, in words."""
    kind: str = ""
    """What the files hold."""
    as_written: Any = None
    """The paths as the project file spells them."""
    urls: dict[str, str] = field(default_factory=dict)
    """Like `roots`, on other machines."""
    patterns: dict[str, str] = field(default_factory=dict)
    """The glob within each root or URL that has one."""
    formats: tuple[str, ...] = ()
    """The suffixes that a dataset reads, compressed or not. Other raw files have none."""
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    subfolders: tuple[str, ...] | None = None
    """The only folders within a root that are entered. None for all."""

    def shown(self, label: str) -> str:
        """A root or URL for messages."""
        if label in self.urls:
            place = without_secrets(self.urls[label])
        else:
            place = str(self.roots[label])
        if label not in self.patterns:
            return place
        return f"{place.rstrip('/')}/{self.patterns[label]}"
