"""Building `memmaps/<set>/<site>` from an array file, which is mapped in place where its layout allows."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.activations.details import SiteDetails
from sae_pipeline.activations.imports.array_files import find_array
from sae_pipeline.activations.imports.copies import item_hashes, originals
from sae_pipeline.activations.storage.formats import NpyFormat
from sae_pipeline.activations.storage.memmaps import finish_memmap
from sae_pipeline.activations.storage.moments import Moments
from sae_pipeline.activations.storage.rows import STORED_AS, Rows
from sae_pipeline.config.imported_sets import ArraySet
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable, units
from sae_pipeline.engine.store.digests import fingerprint, stamp
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.origins import ORIGIN, write_origins
from sae_pipeline.engine.store.segments import Collection
from sae_pipeline.errors import DataError
from sae_pipeline.models.provenance import IMPORTED


def block_starts(items: int, positions: int) -> NDArray[np.int64]:
    """Each unit's first item, followed by the number of items.

    Blocks grow with their place in the array, so that a small one has many and appending rows moves none.
    """

    def size(place: int) -> int:
        return 1 << (min(max(place // 64, 1), max(1024 // positions, 1)).bit_length() - 1)

    starts = [0]
    while starts[-1] < items:
        starts.append(min(starts[-1] + size(starts[-1]), items))
    return np.array(starts)


def _split_by_place(ids: list[bytes]) -> list[bytes]:
    """The last block changes when rows are appended, so the side is drawn from a block's number, not its content.

    Copies follow the first, so that all fall on one side.
    """
    halves: dict[bytes, bytes] = {}
    return [unit[:8] + halves.setdefault(unit, units.unit_id(b"%d" % at)[8:]) for at, unit in enumerate(ids)]


def _units(
    array: NDArray[Any], dtype: str, path: Path, val_fraction: float, progress: Progress
) -> tuple[NDArray[np.int64], list[bytes]]:
    """Each unit's first item, followed by the number of items; and the units' ids.

    A unit is a block, unless it has copies of rows from the other side of the split. Then it is cut around those.
    """
    items = array.shape[0]
    positions = math.prod(array.shape[1:-1])
    starts = block_starts(items, positions)
    ids = []
    hashes = np.empty(items, np.uint64)
    for start, end in itertools.pairwise(starts.tolist()):
        block = _block(array, dtype, start, end - start)
        _refuse_non_finite(block, dtype, path, start * positions)
        ids.append(units.unit_id(block.data))
        hashes[start:end] = np.fromiter(item_hashes(block.reshape(end - start, -1)), np.uint64)
        progress.advance(end - start)
    ids = _split_by_place(ids)
    is_held_out = units.draws(np.array(ids, units.ID)) < val_fraction
    own_block = np.repeat(np.arange(len(ids)), np.diff(starts))
    deciding_block = own_block[originals(hashes)]
    sides = is_held_out[deciding_block]
    if (sides == is_held_out[own_block]).all():
        return starts, ids
    cuts = np.union1d(starts, np.flatnonzero(sides[1:] != sides[:-1]) + 1)
    cut_ids = []
    for start, end in itertools.pairwise(cuts.tolist()):
        block = own_block[start]
        is_unchanged = (start, end) == (starts[block], starts[block + 1]) and sides[start] == is_held_out[block]
        moved = units.unit_id(hashes[start:end].tobytes())[:8] + ids[deciding_block[start]][8:]
        cut_ids.append(ids[block] if is_unchanged else moved)
    return cuts, cut_ids


def import_array(draft: Draft, config: ArraySet, site: str, path: Path, digest: str, runtime: Runtime) -> None:
    file = find_array(path, config.arrays[site].tensor)
    external: dict[str, Any] | None = None
    if file.maps_in_place:
        external = {"path": config.arrays[site].path, "digest": digest, "stamp": stamp(path.stat())}
        external["offset"] = file.offset
    import_rows(draft, file.map(), file.dtype, path, config.val_fraction, runtime, config.normalized, external)


def import_rows(
    draft: Draft,
    array: NDArray[Any],
    dtype: str,
    path: Path,
    val_fraction: float,
    runtime: Runtime,
    normalized: bool = False,
    external: dict[str, Any] | None = None,
) -> None:
    """Fills a memmap's draft from an array [items, ..., width] that was read from `path`.

    The rows are copied into the store as `dtype`, which is a key of `STORED_AS` such as "float32". They are not
    copied if `external` says where they lie in that file.
    """
    if not array.size:
        raise DataError(f"{path} holds no rows. Write it again, or name another file.")
    manifest = draft.manifest
    items = array.shape[0]
    positions = math.prod(array.shape[1:-1])
    width = array.shape[-1]
    progress = Progress(runtime.log, f"Importing {path.name}", 2 * items, "items")
    starts, ids = _units(array, dtype, path, val_fraction, progress)
    firsts = starts[:-1]
    lengths = np.diff(starts)

    def block_of(unit: int) -> NDArray[Any]:
        progress.advance(int(lengths[unit]))
        return _block(array, dtype, firsts[unit], lengths[unit])

    table = units.new_table(units.number_repeats(np.array(ids, units.ID)))
    table["count"] = lengths * positions
    table["offset"] = firsts * positions
    manifest.warnings += units.assign_splits(table, val_fraction, str(path))
    producer = fingerprint(manifest.inputs["stage"], dtype, array.shape[1:], normalized)

    train = None
    computed = items * positions
    if external:
        training = np.flatnonzero(table["split"] == units.TRAIN).tolist()
        train = Moments.merge(Moments.of(block_of(unit)) for unit in training)
        durable.write_array(draft.folder / "units.npy", table)
        manifest.external = external | {"rows": computed, "positions": positions}
    else:
        collection = Collection(draft, "", producer, NpyFormat())
        lacking = np.flatnonzero(collection.lacks(table))
        for unit in lacking.tolist():
            block = block_of(unit)
            item, position = np.divmod(np.arange(len(block)), positions)
            where = np.stack([item, position, np.full_like(item, -1)], 1).astype(np.int32)
            collection.sink.add(table["id"][unit], int(table["split"][unit]), Rows(block, where))
        computed = int(table["count"][lacking].sum())
        table = collection.assemble(table)
    origins = np.zeros(len(table), ORIGIN)
    origins["item"] = firsts
    write_origins(draft.folder, origins, [path.name])
    facts = SiteDetails(
        producer=producer, width=width, dtype=dtype, counts=units.split_counts(table), source={"kind": IMPORTED}
    )
    mapped = array.reshape(-1, width) if external else None
    finish_memmap(draft, table, facts, computed, str(path), train, mapped, normalized=normalized)


def _block(array: NDArray[Any], dtype: str, first: int, items: int) -> NDArray[Any]:
    block = np.require(array[first : first + items], STORED_AS[dtype], ["C", "ALIGNED"])
    return np.asarray(block).reshape(-1, array.shape[-1])


def _refuse_non_finite(block: NDArray[Any], dtype: str, path: Path, first_row: int) -> None:
    if block.itemsize == 2:  # by the exponent's bits: NumPy has no bfloat16, and is slow on float16
        exponent = 0x7F80 if dtype == "bfloat16" else 0x7C00
        finite = block.view(np.uint16) & exponent != exponent
    else:
        finite = np.abs(block) <= np.finfo(np.float32).max
    if not finite.all():
        row = first_row + int(np.argmin(finite.all(1)))
        raise DataError(f"{path}: row {row:,} holds non-finite values (NaN or inf). Remove or recompute it.")
