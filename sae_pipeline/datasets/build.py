"""Building `datasets/<name>`."""

from functools import partial
from pathlib import Path

import numpy as np

from sae_pipeline.config.datasets import Dataset
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.datasets.chunks import MAX_CHUNK_BYTES, ChunkFormat, write_indexes
from sae_pipeline.datasets.ingest import OCCURRENCE, OCCURRENCES, READINGS, Ingest, Reading, earlier_readings
from sae_pipeline.datasets.modalities import MODALITIES
from sae_pipeline.errors import DataError
from sae_pipeline.pretrained import Pretrained
from sae_pipeline.runtime import Progress, Runtime
from sae_pipeline.store import durable, units
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.draft import Draft
from sae_pipeline.store.listing import read_listing, write_lines
from sae_pipeline.store.manifest import WANTED
from sae_pipeline.store.origins import ORIGIN, write_origins
from sae_pipeline.store.segments import Collection
from sae_pipeline.store.units import Table

MAX_BAD_SHARE = 0.1
_MAX_WARNINGS = 200


def build_dataset(draft: Draft, config: Dataset, root: Path, files: Artifact, runtime: Runtime) -> None:
    manifest, name, modality = draft.manifest, draft.key.partition("/")[2], MODALITIES[config.kind]
    roots, sizes = config.raw_files(root, f"datasets.{name}").roots, sorted(set(config.image_sizes()))
    shaping = config.model_dump(include={"kind", "context", "resize"})
    made_by = [manifest.inputs["stage"], manifest.inputs.get("tokenizer"), shaping]
    producer = fingerprint(made_by, sizes)
    reading_producer = fingerprint(producer, config.model_dump(include={"encoding", "text_field"}))
    collection = Collection(draft, "", producer, ChunkFormat(partial(modality.parse, sizes=sizes)), MAX_CHUNK_BYTES)
    previous = draft.reusable(OCCURRENCES, READINGS)
    if previous and previous.details["reading_recipe"] != reading_producer:
        previous = None

    tokenizer = None
    if named := config.tokenizer_name():
        where = f"datasets.{name}.tokenizer"
        tokenizer = Pretrained.of(named[0], manifest.inputs["tokenizer"], resolve_path(root, named[0]), where)
    decoder = modality.decoder(config, tokenizer, runtime.workers)
    known = {reading.content: reading for reading in earlier_readings(previous)} if previous else {}
    ingest = Ingest(decoder, collection, 0 if config.val_path else config.val_fraction, known)
    progress = Progress(runtime.log, f"Reading {name}", files.details["raw_bytes"], "bytes")
    readings = []
    for file in read_listing(files):
        readings.append(ingest.read(file, roots, progress))
        if config.on_bad_file == "error" and (readings[-1].error or any(ingest.failures.values())):
            break
    ingest.flush()
    readings = [ingest.settle(reading) for reading in readings]
    _report_problems(draft, config, roots, files, readings)

    # Files under `val_path` come first, so that a unit found on both sides is theirs, and has its place in their text.
    held_out = np.array([file.root == "val_path" for file in read_listing(files)])
    order = np.argsort(~held_out, kind="stable")
    readings = [readings[number] for number in order]
    occurrences = np.frombuffer(b"".join(reading.occurrences for reading in readings), OCCURRENCE)
    counts = [len(reading.occurrences) // OCCURRENCE.itemsize for reading in readings]
    wanted, origins = _distinct_units(occurrences, np.repeat(order, counts), held_out)
    manifest.warnings += _split(wanted, config, f"datasets.{name}")
    table = collection.assemble(wanted)
    for split in (units.TRAIN, units.VAL):
        own = table["split"] == split
        origins["item"][own] = units.starts(table["count"][own])[:-1]
    write_origins(draft.folder, origins, (file.path for file in read_listing(files)))
    write_indexes(draft.folder, manifest.collections[""]["segments"])
    durable.write_array(draft.folder / OCCURRENCES, occurrences)
    write_lines(
        draft.folder / READINGS, ([r.content, n, r.warning, r.error] for r, n in zip(readings, counts, strict=True))
    )

    manifest.counts = units.split_counts(table)
    total = sum(manifest.counts.values())
    manifest.work = {"computed": min(ingest.computed, total), "reused": max(total - ingest.computed, 0)}
    manifest.parts = {str(size): fingerprint(made_by, size) for size in sizes} or {"items": producer}
    facts = {key: fact for key, fact in previous.details.items() if key != WANTED} if previous else decoder.details()
    manifest.details = facts | {
        "reading_recipe": reading_producer,
        "files": len(readings) - len(manifest.skipped),
        "units": len(table),
        "duplicates": len(occurrences) - len(table),
        "val_share": float(table["split"].mean()) if config.val_path else config.val_fraction,
    }
    if named:
        manifest.details["tokenizer"] = named[0]
    if unread := [reading.content for reading in readings if reading.try_again]:
        manifest.mark_incomplete(unread)


def _report_problems(
    draft: Draft, config: Dataset, roots: dict[str, Path], files: Artifact, readings: list[Reading]
) -> None:
    skipped, warnings, examples = draft.manifest.skipped, draft.manifest.warnings, []
    for file, reading in zip(read_listing(files), readings, strict=False):
        if reading.error:
            skipped.append({"path": file.path, "reason": reading.error})
            examples.append(f"\n  {file.locate(roots)}: {reading.error}")
        elif reading.warning:
            warnings.append(f"{file.path}: {reading.warning}")
    if len(warnings) > _MAX_WARNINGS:
        warnings[_MAX_WARNINGS:] = [f"{len(warnings) - _MAX_WARNINGS:,} more files had their encoding guessed"]
    if skipped and config.on_bad_file == "error":
        raise DataError(f"{draft.key}: fix or remove this file, or set `on_bad_file: skip`:{examples[0]}")
    if len(skipped) > MAX_BAD_SHARE * len(readings):
        raise DataError(
            f"{draft.key}: {len(skipped):,} of {len(readings):,} files are unreadable, which is over 10%. "
            f"Fix or remove them:{''.join(examples[:10])}"
        )
    if not any(reading.occurrences for reading in readings):
        raise DataError(f"{draft.key}: every file in {roots['path']} is empty. Add some data.")


def _distinct_units(occurrences: Table, file_numbers: np.ndarray, held_out: np.ndarray) -> tuple[Table, Table]:
    """Each unit once, in hash order, from its first file."""
    ids, first = np.unique(occurrences["id"], return_index=True)
    wanted, origins = units.new_table(ids), np.zeros(len(ids), ORIGIN)
    origins["file"] = file_numbers[first]
    wanted["split"] = held_out[origins["file"]]
    return wanted, origins


def _split(wanted: Table, config: Dataset, where: str) -> list[str]:
    if not config.val_path:
        return units.assign_splits(wanted, config.val_fraction, where)
    if wanted["split"].all():
        raise DataError(f"{where}: all data in `path` is also under `val_path`, so none is left to train on.")
    if not wanted["split"].any():
        raise DataError(f"{where}.val_path holds no readable data. Add some, or use `val_fraction`.")
    return []
