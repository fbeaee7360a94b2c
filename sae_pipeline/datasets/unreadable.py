"""Saying what could not be read, and refusing to build on too little."""

import json

from sae_pipeline.config.datasets import Dataset
from sae_pipeline.datasets.readings import Reading
from sae_pipeline.engine.files.raw_file import RawFolder
from sae_pipeline.engine.store.listing import ListedFile
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.errors import DataError

MAX_BAD_SHARE = 0.1
_MAX_WARNINGS = 200


def report_losses(
    manifest: Manifest, config: Dataset, folder: RawFolder, listing: list[ListedFile], readings: list[Reading]
) -> int:
    """Returns the number of bad records. Under a cap, the shares are of the files that were opened."""
    opened = [(file, reading) for file, reading in zip(listing, readings, strict=False) if reading.is_opened]
    warnings = []
    losses = []
    records = bad_records = 0
    for file, reading in opened:
        notes = reading.notes
        if reading.error and notes.lacks_field and not notes.records:
            raise DataError(
                f"{manifest.key}: {folder.file(file)}: {reading.error}. If it is no part of this dataset, add "
                f"`exclude: [{json.dumps(file.path)}]`."
            )
        if reading.error:
            manifest.skipped.append({"path": file.path, "reason": reading.error})
            losses.append((float(file.size), f"\n  {folder.file(file)}: {reading.error}"))
            continue
        records += notes.records + notes.bad_records
        bad_records += notes.bad_records
        if notes.bad_records:
            noun = "record" if notes.bad_records == 1 else "records"
            said = f"skipped {notes.bad_records:,} bad {noun}: {notes.reason}"
            warnings.append(f"{file.path}: {said}")
            share = notes.bad_size / max(notes.size + notes.bad_size, 1)
            losses.append((share * file.size, f"\n  {folder.file(file)}: {said.removeprefix('skipped ')}"))
        if notes.empty_records:
            warnings.append(f"{file.path}: {notes.empty_records:,} of its {notes.records:,} records have no text")
        if notes.warning:
            warnings.append(f"{file.path}: {notes.warning}")
    if len(warnings) > _MAX_WARNINGS:
        warnings[_MAX_WARNINGS:] = [
            f"{len(warnings) - _MAX_WARNINGS:,} more files had bad or empty records, or guessed encodings"
        ]
    manifest.warnings += warnings

    if losses and config.on_bad_file == "error":
        raise DataError(f"{manifest.key}: fix or remove this file, or set `on_bad_file: skip`:{losses[0][1]}")
    amounts = {
        "files": (len(manifest.skipped), len(opened)),
        "records": (bad_records, records),
        "bytes": (round(sum(size for size, _ in losses)), sum(file.size for file, _ in opened)),
    }
    for noun, (bad, total) in amounts.items():
        if bad > MAX_BAD_SHARE * total:
            examples = "".join(example for _, example in sorted(losses, key=lambda loss: -loss[0])[:10])
            raise DataError(
                f"{manifest.key}: {bad:,} of {total:,} {noun} are unreadable, which is over 10%. "
                f"Fix them, remove them or name them in `exclude`:{examples}"
            )
    if not any(readings) and records:
        raise DataError(
            f"{manifest.key}: none of the {records:,} records in {folder.files.shown('path')} has any text. "
            "Check `text_field`, or add some data."
        )
    if not any(readings):
        raise DataError(f"{manifest.key}: every file in {folder.files.shown('path')} is empty. Add some data.")
    return bad_records
