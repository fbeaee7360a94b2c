"""Paths as the project file gives them."""

import os
import re
from pathlib import Path


def is_url(text: str) -> bool:
    return re.match(r"\w[\w+.-]+://", text) is not None


def without_secrets(text: str) -> str:
    """Takes the password and the signature out of every URL in the text."""
    return re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"(?<=://)[^\s/]*@", "", text))


def resolve_path(root: Path, text: str) -> Path:
    """Relative to `root`, with `~` expanded and Windows separators accepted."""
    path = root / (Path(text).expanduser() if text == "~" or text.startswith(("~/", "~\\")) else text)
    if "\\" in text and not path.exists():
        return resolve_path(root, text.replace("\\", "/"))
    return path


def labelled_paths(root: Path, texts: list[str]) -> dict[str, Path]:
    """Each path under a relative label, so that moving the project changes no fingerprint."""
    paths = [Path(os.path.normpath(resolve_path(root, text))) for text in texts]
    outside = [path.parent for path in paths if not path.is_relative_to(root)]
    common = os.path.commonpath(outside) if outside else ""
    labelled = {path.relative_to(root if path.is_relative_to(root) else common).as_posix(): path for path in paths}
    return dict(sorted(labelled.items()))
