"""Which raw files belong to each `files/<name>`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sae_pipeline.config.activations import ArraySet, ShardSet
from sae_pipeline.config.project import Project, resolve_path

SUFFIXES = {
    "text": (".txt", ".md", ".markdown", ".jsonl", ".jsonl.gz", ".parquet"),
    "prompts": (".txt",),
    "images": (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
}


@dataclass(frozen=True)
class Source:
    where: str
    """The key in the project file, for messages."""
    roots: dict[str, Path]
    """Folders or single files, each under a label that is no absolute path."""
    accepts: Callable[[str], bool]
    wanted: str
    """What `accepts` takes, in words."""


def raw_source(project: Project, name: str) -> Source:
    if dataset := project.datasets.get(name):
        paths = {"path": dataset.path, "val_path": dataset.val_path}
        roots = {label: project.path(text) for label, text in paths.items() if text}
        suffixes = SUFFIXES[dataset.kind]
        return Source(f"datasets.{name}", roots, lambda file: file.lower().endswith(suffixes), ", ".join(suffixes))
    config = project.activations[name]
    if isinstance(config, ArraySet):
        roots = {site: project.path(array.path) for site, array in config.arrays.items()}
        return Source(f"activations.{name}.arrays", roots, lambda file: False, "array")
    assert isinstance(config, ShardSet)
    roots = run_folders(project.root, config.shards)
    if all(site.module for site in config.sites.values()):
        tars = sorted({f"{site.module}.tar" for site in config.sites.values()})
        return Source(f"activations.{name}.shards", roots, tars.__contains__, ", ".join(tars))
    return Source(f"activations.{name}.shards", roots, lambda file: file.lower().endswith(".tar"), ".tar")


def run_folders(root: Path, texts: list[str]) -> dict[str, Path]:
    paths = [Path(os.path.normpath(resolve_path(root, text))) for text in texts]
    outside = [path.parent for path in paths if not path.is_relative_to(root)]
    common = os.path.commonpath(outside) if outside else ""
    labelled = {path.relative_to(root if path.is_relative_to(root) else common).as_posix(): path for path in paths}
    return dict(sorted(labelled.items()))
