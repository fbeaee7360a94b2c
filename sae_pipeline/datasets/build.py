"""Building `datasets/<name>`."""

from functools import partial
from typing import Any

from sae_pipeline.config.datasets import RECORDS_INPUT, RULES_INPUT, Dataset
from sae_pipeline.datasets import written
from sae_pipeline.datasets.caps import ORDER_FILE, pool
from sae_pipeline.datasets.chunks import MAX_CHUNK_BYTES, ChunkFormat, write_indexes
from sae_pipeline.datasets.details import DatasetDetails, TokenCount, TokenFormat
from sae_pipeline.datasets.found import FoundUnits
from sae_pipeline.datasets.ingest import Ingest
from sae_pipeline.datasets.modalities import MODALITIES
from sae_pipeline.datasets.readings import OCCURRENCES, READINGS, earlier_readings
from sae_pipeline.datasets.rounds import read_up_to
from sae_pipeline.datasets.splits import Splits
from sae_pipeline.datasets.unreadable import report_losses
from sae_pipeline.engine.files.details import FilesDetails
from sae_pipeline.engine.files.raw_file import RawFolder
from sae_pipeline.engine.files.scan import Scanner
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable, units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.listing import read_listing
from sae_pipeline.engine.store.segments import Collection

_READING_KEYS = {"encoding", "text_field"}
_LATER_READING_KEYS = {"messages_field", "image_field", "label_field"}


def build_dataset(
    draft: Draft,
    config: Dataset,
    scanner: Scanner,
    files: Artifact,
    tokenizer: Pretrained | None,
    needed: int | None,
    runtime: Runtime,
) -> None:
    """`needed` is how many tokens the sets that read it can use."""
    manifest = draft.manifest
    name = draft.key.partition("/")[2]
    modality = MODALITIES[config.kind]
    sizes = sorted(set(config.image_sizes()))
    made_by: list[Any] = [manifest.inputs["stage"], manifest.inputs.get("tokenizer")]
    made_by += [config.model_dump(include={"kind", "context", "resize"})]
    made_by += [modality.version]
    made_by += [manifest.inputs[key] for key in ("chat template",) if key in manifest.inputs]
    decoder = modality.decoder(config, tokenizer, runtime.workers)
    made_by += decoder.further_inputs()
    producer = fingerprint(made_by, sizes)
    reading_keys = config.model_dump(include=_READING_KEYS)
    reading_producer = fingerprint(
        producer,
        manifest.inputs[RULES_INPUT],
        manifest.inputs[RECORDS_INPUT],
        reading_keys | config.model_dump(include=_LATER_READING_KEYS, exclude_none=True),
    )
    collection = Collection(draft, "", producer, ChunkFormat(partial(modality.parse, sizes=sizes)), MAX_CHUNK_BYTES)
    stored_before = collection.available()["id"]
    previous = draft.reusable(OCCURRENCES, READINGS)
    if previous and DatasetDetails.of(previous).reading_producer != reading_producer:
        previous = None

    listing = list(read_listing(files))
    folder = RawFolder(scanner)
    splits = Splits(config, listing)
    if splits.is_published:
        runtime.log.info(f"{name}: holding out {splits.published.describe()}, as the data was published")
    # The earlier version's choice saves loading the tokenizer.
    keeps_texts = written.COLLECTION in previous.manifest.collections if previous else decoder.loses_spelling()
    ingest = Ingest(decoder, modality, collection, splits, written.TextKeeper(draft) if keeps_texts else None)
    cap = config.cap or needed
    if cap:
        progress = Progress(runtime.log, f"Reading {name}", cap, modality.counted)
        readings = read_up_to(cap, ingest, folder, listing, progress)
    else:
        known = {reading.content: reading for reading in earlier_readings(previous)} if previous else {}
        progress = Progress(runtime.log, f"Reading {name}", FilesDetails.of(files).raw_bytes, "bytes")
        readings = []
        for reading in ingest.read_all(folder, listing, known, progress):
            readings.append(reading)
            if config.on_bad_file == "error" and (
                reading.error or reading.notes.reason or any(ingest.failures.values())
            ):
                break
    ingest.flush()
    for reading in readings:
        ingest.settle(reading)
    bad_records = report_losses(manifest, config, folder, listing, readings)

    # Held-out files come first, so that a unit found on both sides is theirs, and has its place in their text.
    pairs = sorted(zip(listing, readings, strict=True), key=lambda pair: not splits.is_held_out(pair[0]))
    found = FoundUnits([file for file, _ in pairs], [reading for _, reading in pairs], ingest)
    if cap:
        found.keep(pool(found.wanted["split"], found.order, cap, splits.share_of_cap) & (found.order["size"] > 0))
    if config.cap:
        found.cut_to(config.cap, config.positions_per_item() or 1)
    manifest.warnings += splits.assign(found.wanted, f"datasets.{name}")
    table = collection.assemble(found.wanted)
    found.write(draft, table)
    if ingest.texts:
        ingest.texts.assemble(table)
    write_indexes(draft.folder, manifest.collections[""]["segments"])
    if modality.has_tokens and not config.cap:
        durable.write_array(draft.folder / ORDER_FILE, found.order)

    manifest.counts = units.split_counts(table)
    computed = int(table["count"][units.find(stored_before, table["id"]) < 0].sum())
    manifest.work = {"computed": computed, "reused": sum(manifest.counts.values()) - computed}
    manifest.parts = {str(size): fingerprint(made_by, size) for size in sizes} or {"items": producer}
    if tokenizer:  # the earlier version's record saves loading it
        token_format = TokenFormat.of(previous) if previous else decoder.token_format()
        token_format.add_to(manifest)
    context = config.positions_per_item() or 0
    at_limit = collection.read(table["id"][(found.order["size"] == context) & (table["count"] == 1)])
    summary, warnings = modality.summary((items[0] for items in at_limit), context)
    manifest.warnings += warnings
    summary.add_to(manifest)
    tokens = int(found.order["size"].sum())
    is_partial = bool(needed and tokens >= needed)
    DatasetDetails(
        reading_producer=reading_producer,
        files=sum(reading.is_opened for reading in readings) - len(manifest.skipped),
        units=len(table),
        duplicates=len(found.occurrences) - len(table),
        bad_records=bad_records,
        records=sum(reading.notes.records for reading in readings),
        empty_records=sum(reading.notes.empty_records for reading in readings),
        val_share=float(table["split"].mean()) if splits.by_file else config.val_fraction,
        split_by_file=splits.by_file,
        share_of_cap=splits.share_of_cap,
        is_partial=is_partial,
    ).add_to(manifest)
    if tokenizer:
        TokenCount(tokenizer=tokenizer.name, tokens=tokens).add_to(manifest)
    if is_partial:
        runtime.log.info(f"Read only {tokens:,} tokens of {name}, which is enough for `max_rows`")
    unread = [file.digest for file, reading in pairs if reading.try_again]
    if unread:
        manifest.mark_incomplete(unread)
