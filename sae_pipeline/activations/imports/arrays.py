"""Building `memmaps/<set>/<site>` from an array file, which is mapped in place where its layout allows."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.activations.imports.array_files import ArrayFile, find_array
from sae_pipeline.activations.storage.formats import NpyFormat
from sae_pipeline.activations.storage.memmaps import finish_memmap
from sae_pipeline.activations.storage.moments import Moments
from sae_pipeline.activations.storage.rows import STORED_AS, Rows
from sae_pipeline.config.activations import ArraySet
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.errors import DataError
from sae_pipeline.models.provenance import IMPORTED
from sae_pipeline.runtime import Progress, Runtime
from sae_pipeline.store import durable, units
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.digests import fingerprint, stamp
from sae_pipeline.store.draft import Draft
from sae_pipeline.store.listing import read_listing
from sae_pipeline.store.origins import ORIGIN, write_origins
from sae_pipeline.store.segments import Collection


def block_items(items: int, positions: int) -> int:
    """Items per unit: a power of two, so that appending rows seldom moves the blocks, and with them the split."""
    most = min(max(items // 256, 1), max(1024 // positions, 1))
    return 1 << (most.bit_length() - 1)


def import_array(draft: Draft, config: ArraySet, site: str, root: Path, files: Artifact, runtime: Runtime) -> None:
    manifest, path = draft.manifest, resolve_path(root, config.arrays[site].path)
    listed = next(file for file in read_listing(files) if file.root == site)
    file = find_array(path, config.arrays[site].tensor)
    seen = stamp(path.stat())
    items, positions, width = file.shape[0], math.prod(file.shape[1:-1]), file.shape[-1]
    step, array = block_items(items, positions), file.map()
    firsts = np.arange(0, items, step)
    progress = Progress(runtime.log, f"Importing {path.name}", 2 * len(firsts), "blocks")

    blocks = (_finite(_block(file, array, first, step), file, first * positions) for first in progress.track(firsts))
    ids = [units.unit_id(block.data) for block in blocks]
    table = units.new_table(units.number_repeats(np.array(ids, units.ID)))
    table["count"], table["offset"] = np.minimum(step, items - firsts) * positions, firsts * positions
    manifest.warnings += units.assign_splits(table, config.val_fraction, str(path))
    producer = fingerprint(manifest.inputs["stage"], file.dtype, file.shape[1:], config.normalized)

    train, computed = None, items * positions
    if file.maps_in_place:
        training = progress.track(firsts[table["split"] == units.TRAIN])
        train = Moments.merge(Moments.of(_block(file, array, first, step)) for first in training)
        durable.write_array(draft.folder / "units.npy", table)
        manifest.external = {"path": config.arrays[site].path, "digest": listed.digest, "stamp": seen}
        manifest.external |= {"offset": file.offset, "rows": computed, "positions": positions}
    else:
        collection = Collection(draft, "", producer, NpyFormat())
        lacking = np.flatnonzero(collection.lacks(table))
        for unit in progress.track(lacking):
            block = _block(file, array, firsts[unit], step)
            item, position = np.divmod(np.arange(len(block)), positions)
            where = np.stack([item, position, np.full_like(item, -1)], 1).astype(np.int32)
            collection.sink.add(table["id"][unit], int(table["split"][unit]), Rows(block, where))
        computed, table = int(table["count"][lacking].sum()), collection.assemble(table)
    listed.confirm(path)
    origins = np.zeros(len(table), ORIGIN)
    origins["item"] = firsts
    write_origins(draft.folder, origins, [path.name])
    facts = {"recipe": producer, "width": width, "dtype": file.dtype, "source": {"kind": IMPORTED}}
    finish_memmap(
        draft, table, facts, computed, str(path), train, array.reshape(-1, width) if file.maps_in_place else None
    )
    manifest.details["normalized"] = config.normalized


def _block(file: ArrayFile, array: NDArray[Any], first: int, items: int) -> NDArray[Any]:
    block = np.require(array[first : first + items], STORED_AS[file.dtype], ["C", "ALIGNED"])
    return np.asarray(block).reshape(-1, file.shape[-1])


def _finite(block: NDArray[Any], file: ArrayFile, first_row: int) -> NDArray[Any]:
    if block.itemsize == 2:  # by the exponent's bits: NumPy has no bfloat16, and is slow on float16
        exponent = 0x7F80 if file.dtype == "bfloat16" else 0x7C00
        finite = block.view(np.uint16) & exponent != exponent
    else:
        finite = np.abs(block) <= np.finfo(np.float32).max
    if not finite.all():
        row = first_row + int(np.argmin(finite.all(1)))
        raise DataError(f"{file.path}: row {row:,} holds non-finite values (NaN or inf). Remove or recompute it.")
    return block
