"""Deleting from the store. Files go one by one, and only those that a build wrote, so a person's files stay."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.manifest import MANIFEST

_DOOMED = ".removing.json"
"""A version's manifest while its files are deleted: readers no longer open it, and the list outlives a crash."""
_CHECKPOINT = r"(cfg\.json|state\.json|(sae_weights|state(-\d+)?)\.safetensors)"
_SEGMENT = r"(train|val|open)-[0-9a-f]+/(bin|tar|npy|(units|where|moments)\.npy|segment\.json)"
_RUN = r"run-[0-9a-f]{32}"
_WORK_FILE = re.compile(
    "|".join(
        [
            r"draft(-\d+)?/.+",
            r"pulling/[0-9a-f]{32}",
            r"forced\.json",
            r"answers\.jsonl",
            r"seen-\d+\.npy",
            r"node-\d+/\.locks/.+\.lock",
            r"origins/\w+/((origins|records)\.npy|(paths|record_files)\.jsonl)",
            rf"segments/(\w+/)?[0-9a-f]{{32}}/{_SEGMENT}",
            rf"{_RUN}/(metrics\.jsonl|(summary|reborn|error|job|wandb)\.json|tensorboard/events\.out\.tfevents\..+)",
            rf"{_RUN}/(final|checkpoints/(step-\d+|unfinished))/{_CHECKPOINT}",
            r"(.+/)?\.[\w.]+\.[0-9a-f]{8}\.tmp",
        ]
    )
)
"""All that builds write in an asset's work folder. `draft/` outlasts its build only after a kill."""


@dataclass
class Removal:
    """What was deleted from one folder, or would be."""

    removed: list[os.stat_result] = field(default_factory=list)
    left: list[Path] = field(default_factory=list)
    """Files that the store has no record of."""


def remove_version(version: Path, *, dry_run: bool = False) -> Removal | None:
    """Deletes the files that the version's manifest lists. Returns None if a reader has it open."""
    try:
        # NFS wants a file open for writing to lock it. A dry run must also work where that is not allowed.
        only_looks = dry_run and not os.access(version / MANIFEST, os.W_OK)
        descriptor = os.open(version / MANIFEST, os.O_RDONLY if only_looks else os.O_RDWR)
    except FileNotFoundError:
        return _remove_listed(version, _DOOMED, dry_run)
    except PermissionError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return _remove_listed(version, MANIFEST, dry_run)
    except BlockingIOError:
        return None
    finally:
        os.close(descriptor)


def _remove_listed(version: Path, list_name: str, dry_run: bool) -> Removal:
    present = list(_files_under(version))
    manifest = durable.read_json(version / list_name)
    listed = manifest.get("files") if isinstance(manifest, dict) else None
    if not isinstance(listed, dict):
        return _remove(version, [], present, dry_run)
    if not dry_run:
        (version / list_name).rename(version / _DOOMED)
    own = [path for path in present if path.relative_to(version).as_posix() in listed]
    others = sorted(set(present) - {*own, version / list_name})
    return _remove(version, [*own, version / (list_name if dry_run else _DOOMED)], others, dry_run)


def remove_work(work: Path, part: Path | None = None, *, dry_run: bool = False) -> Removal:
    """Deletes what builds left in an asset's work folder, or in the `part` of it."""
    own = []
    others = []
    for path in _files_under(part or work):
        if _WORK_FILE.fullmatch(path.relative_to(work).as_posix()):
            own.append(path)
        else:
            others.append(path)
    return _remove(part or work, own, others, dry_run)


def _files_under(folder: Path) -> Iterator[Path]:
    """A link counts as a file, and is not followed."""
    if folder.is_symlink():
        return
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        yield from (Path(parent, name) for name in sorted(files + links))


def _remove(folder: Path, own: list[Path], others: list[Path], dry_run: bool) -> Removal:
    removal = Removal(left=others)
    for path in own:
        with suppress(FileNotFoundError):  # every rank of a training may clear the same checkpoint
            removal.removed.append(path.lstat())
            if not dry_run:
                path.unlink()
    if not dry_run and not folder.is_symlink():
        for parent, _, _ in os.walk(folder, topdown=False):
            with suppress(OSError):  # it is not empty
                os.rmdir(parent)
    return removal
