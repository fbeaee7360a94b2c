"""What the manifest of `files/<name>` says."""

from typing import Any

from sae_pipeline.engine.store.details import Details


class FilesDetails(Details):
    files: int
    raw_bytes: int
    ignored: Any
    """How many files of each other format there are."""
    commits: dict[str, str] | None = None
    """Of the hub repositories that were listed."""
    passed_over: list[str] | None = None
    """The warnings that fail a check. Where this is missing, all of the manifest's do."""
