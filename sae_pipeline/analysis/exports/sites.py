"""Copying a report to one folder that works anywhere."""

import shutil
from pathlib import Path

from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.store import store_of
from sae_pipeline.errors import ConfigError


def export_site(asset: Path, folder: Path) -> None:
    """`asset` is a report, or another asset of the same SAE."""
    report = Artifact(asset)
    stage, _, name = report.manifest.key.partition("/")
    if stage in ("saes", "evals", "features", "labels") and (store := store_of(report.folder)):
        report = store.require(f"reports/{name}")
    report.expect("reports")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is not an empty folder. Choose another, or remove it.")
    scratch = durable.sibling(folder.resolve())
    try:
        for name in report.manifest.files:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(report.checked(name), scratch / name)
        scratch.replace(folder.resolve())
    finally:
        durable.remove(scratch)
