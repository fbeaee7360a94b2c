"""Building `shards/<set>` from foreign tars: an index of their records, and no copy of them."""

import functools
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from sae_pipeline.activations.details import SetDetails, SiteDetails
from sae_pipeline.activations.imports.tar_members import Member, holds_site, member_rows, site_members
from sae_pipeline.activations.storage.rows import RangeError, Rows, to_storage
from sae_pipeline.activations.storage.set_counts import describe_set
from sae_pipeline.activations.storage.types import choose_storage_type
from sae_pipeline.config.datasets import DEFAULT_VAL_FRACTION
from sae_pipeline.config.imported_sets import ShardSet, ShardSite
from sae_pipeline.config.paths import labelled_paths
from sae_pipeline.datasets.published_splits import PublishedSplits
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable, units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import digest_bytes, fingerprint
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.listing import ChangedFileError, ListedFile, read_lines, read_listing, write_lines
from sae_pipeline.engine.store.origins import ORIGIN, write_origins
from sae_pipeline.errors import DataError
from sae_pipeline.models.provenance import IMPORTED

RECORDS = "records.jsonl"
_TARS_SAMPLED = 8
_RECORDS_SAMPLED = 16
_ROWS_SAMPLED = 256


class Record(NamedTuple):
    tar: list[Any]
    """A `ListedFile`."""
    member: list[Any]
    """A `Member`."""
    digest: str
    rows: int
    width: int
    first_item: int

    def load(self, roots: dict[str, Path], channel_axis: int | None, dtype: str) -> Rows:
        path = ListedFile(*self.tar).locate(roots)
        member = Member(*self.member)
        data = member.read(path) if path.exists() else b""
        if digest_bytes(data) != self.digest:
            raise ChangedFileError(f"{path} changed or went away after it was imported. Materialize '*' again.")
        rows, where = member_rows(data, f"{path}: {member.name}", channel_axis)
        return Rows(to_storage(rows, dtype, f"{path}: {member.name}"), where)

    def key(self, by_module: bool) -> bytes:
        """The same for each member of a record, and for sites that are named by module, in each tar of a folder."""
        tar = ListedFile(*self.tar)
        folder, _, name = self.member[0].rpartition("/")
        place = [tar.root, tar.path.rpartition("/")[0] if by_module else tar.path, folder, name.partition(".")[0]]
        return units.unit_id(repr(place).encode())


def read_records(shards: Artifact, site: str) -> list[Record]:
    """In the order of the site's unit table."""
    return [Record(*line) for line in read_lines(shards.checked(f"{site}/{RECORDS}"))]


def import_shards(draft: Draft, config: ShardSet, root: Path, files: Artifact, runtime: Runtime) -> None:
    name = draft.key.split("/")[1]
    manifest = draft.manifest
    roots = labelled_paths(root, config.shards)
    sites = {}
    computed = dict.fromkeys(config.sites, 0)
    for site_name, site in config.sites.items():
        where = f"activations.{name}.sites.{site_name}"
        tars = [file for file in read_listing(files) if holds_site(Path(file.path).name, site)]
        for label in roots.keys() - {file.root for file in tars}:
            raise DataError(
                f"{where}: {roots[label]} has no {site.module or '*'}.tar. Correct `module`, or the folder."
            )
        dtype = _chosen_type(draft, site_name, site, tars, roots) if config.dtype == "auto" else config.dtype
        index = functools.partial(_index, draft, site_name, site, tars, roots, runtime)
        try:
            producer, records, computed[site_name] = index(dtype)
        except RangeError:
            if config.dtype != "auto" or dtype == "float32":
                raise
            dtype = "float32"
            producer, records, computed[site_name] = index(dtype)
        _check_widths(records, roots)
        table, placed = _write_index(draft, site_name, records, roots, config.val_fraction, where)
        manifest.parts[site_name] = fingerprint(producer, units.content_digest(table), placed)
        sites[site_name] = SiteDetails(
            producer=producer,
            width=records[0].width,
            dtype=dtype,
            counts=units.split_counts(table),
            source={"kind": IMPORTED, "site": site.settings()},
        )
    describe_set(manifest, SetDetails(sites=sites, folders=config.shards), computed)


def _index(
    draft: Draft,
    name: str,
    site: ShardSite,
    tars: list[ListedFile],
    roots: dict[str, Path],
    runtime: Runtime,
    dtype: str,
) -> tuple[str, list[Record], int]:
    """The producer, the records, and how many rows had to be read."""
    producer = fingerprint(draft.manifest.inputs["stage"], site.settings(), dtype)
    known = _earlier_records(draft, name, producer)
    progress = Progress(runtime.log, f"Indexing {draft.key}/{name}", sum(file.size for file in tars), "bytes")
    records: list[Record] = []
    computed = 0
    for file in tars:
        own = known.get(file.digest) or _scan(file, roots, site, dtype)
        computed += 0 if file.digest in known else sum(record.rows for record in own)
        records += [record._replace(tar=list(file)) for record in own]
        progress.advance(file.size)
    return producer, records, computed


def _chosen_type(draft: Draft, name: str, site: ShardSite, tars: list[ListedFile], roots: dict[str, Path]) -> str:
    """From the first records of a few tars."""
    sample = []
    readable = [file for file in tars if not file.error]
    for file in readable[:: max(len(readable) // _TARS_SAMPLED, 1)]:
        path = file.locate(roots)
        for member in itertools.islice(site_members(path, site), _RECORDS_SAMPLED):
            rows = member_rows(member.read(path), f"{path}: {member.name}", site.channel_axis)[0]
            sample.append(rows[:: max(len(rows) // _ROWS_SAMPLED, 1)])
    sample = [rows for rows in sample if rows.shape[1] == sample[0].shape[1]]  # mixed widths are named later
    if all(rows.dtype == torch.float16 for rows in sample):
        return "float16"
    earlier_sites = SetDetails.of(draft.previous).sites if draft.previous else {}
    earlier = earlier_sites[name].dtype if name in earlier_sites else None
    rows = torch.cat([each.float() for each in sample])
    return choose_storage_type(rows, float(rows.abs().max()), earlier)


def _earlier_records(draft: Draft, site: str, producer: str) -> dict[str, list[Record]]:
    """By the digest of their tar."""
    previous = draft.reusable(f"{site}/{RECORDS}")
    by_tar: dict[str, dict[int, Record]] = {}
    if previous and SetDetails.of(previous).sites[site].producer == producer:
        for record in read_records(previous, site):
            by_tar.setdefault(ListedFile(*record.tar).digest, {})[record.first_item] = record
    return {digest: [record for _, record in sorted(records.items())] for digest, records in by_tar.items()}


def _scan(file: ListedFile, roots: dict[str, Path], site: ShardSite, dtype: str) -> list[Record]:
    path = file.locate(roots)
    records = []
    items = 0
    if file.error:
        raise DataError(f"{path}: {file.error}. Restore or remove it.")
    for member in site_members(path, site):
        data = member.read(path)
        where_from = f"{path}: {member.name}"
        rows, where = member_rows(data, where_from, site.channel_axis)
        to_storage(rows, dtype, where_from)
        records.append(Record(list(file), list(member), digest_bytes(data), len(rows), rows.shape[1], items))
        items += int(where[-1, 0]) + 1
    file.confirm(path)
    return records


def _check_widths(records: list[Record], roots: dict[str, Path]) -> None:
    odd = next((record for record in records if record.width != records[0].width), None)
    if odd:
        first, other = (
            f"{ListedFile(*r.tar).locate(roots)}: {r.member[0]} has width {r.width}" for r in (records[0], odd)
        )
        raise DataError(f"Mixed widths: {other}, and {first}. Import them as separate sets, or check `channel_axis`.")


def published_holdout(paths: list[str], val_fraction: float) -> set[str]:
    """The tars that are named as a validation or test split, unless the project file asks for a split of its own."""
    if val_fraction == DEFAULT_VAL_FRACTION:
        return PublishedSplits(paths).held_out
    return set()


def _write_index(
    draft: Draft, site: str, records: list[Record], roots: dict[str, Path], val_fraction: float, where: str
) -> tuple[units.Table, str]:
    ids = units.number_repeats(np.array([bytes.fromhex(record.digest) for record in records], units.ID))
    order = np.argsort(ids)
    records = [records[at] for at in order]
    table = units.new_table(ids[order])
    table["count"] = [record.rows for record in records]
    tars = [ListedFile(*record.tar) for record in records]
    paths = [tar.root if roots[tar.root].is_file() else f"{tar.root}/{tar.path}" for tar in tars]
    held_out = published_holdout(paths, val_fraction)
    if held_out:
        sides = units.sides(table["id"])  # equal records share theirs
        table["split"] = np.isin(sides, sides[[path in held_out for path in paths]])
    if not held_out or table["split"].all():
        draft.manifest.warnings += units.assign_splits(table, val_fraction, where)
    origins = np.zeros(len(records), ORIGIN)
    distinct, origins["file"] = np.unique(paths, return_inverse=True)
    origins["item"] = [record.first_item for record in records]
    placed = write_origins(draft.folder / site, origins, distinct.tolist())
    durable.write_array(draft.folder / site / "units.npy", table)
    write_lines(draft.folder / site / RECORDS, records)
    return table, placed
