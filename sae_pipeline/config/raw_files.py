"""Which files outside the store a part of the project file refers to."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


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
