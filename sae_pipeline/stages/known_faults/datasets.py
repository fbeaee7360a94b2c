"""Looking into an earlier release's dataset for wrong items, or items on the wrong side of the split.

A dataset of other files than today's rules choose needs no look: its `files/` asset is out of date.
"""

import itertools
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import Any, cast

import numpy as np

from sae_pipeline.config.datasets import Dataset, TokenDataset
from sae_pipeline.config.project import Project
from sae_pipeline.config.suffixes import RECORDS, SHEETS, split_suffix
from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import BadFileError, Decoder, Notes, Piece
from sae_pipeline.datasets.details import DatasetDetails, TokenCount, TokenFormat
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.datasets.splits import Splits
from sae_pipeline.engine.files.raw_file import RawFile, RawFolder
from sae_pipeline.engine.files.scan import Scanner
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.migration.fingerprints import is_of_first_release
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.listing import ListedFile, read_listing
from sae_pipeline.engine.store.store import Store

_UNITS_LOOKED_AT = 4096
_FILES_LOOKED_AT = 16
_CHATS_LOOKED_AT = 2000
_ROWS_LOOKED_AT = 200_000


def dataset_fault(stored: Artifact, project: Project, name: str) -> str | None:
    config = project.datasets[name]
    dataset = DatasetUnits(stored)
    listing = list(read_listing(Store(project.store_path).require(f"files/{name}")))
    fault = _trained_on_holdout(dataset, config, listing)
    if fault:
        return fault
    sides = units.sides(dataset.table["id"])
    is_held_out = dataset.table["split"] == units.VAL
    if config.val_path and np.isin(sides[is_held_out], sides[~is_held_out]).any():
        return "trained on copies of held-out texts"
    if not isinstance(config, TokenDataset):
        return None
    named = (config.tokenizer_name() or [str(TokenCount.of(stored).tokenizer)])[0]
    where = f"datasets.{name}.tokenizer"
    tokenizer = Pretrained.of(named, stored.manifest.inputs["tokenizer"], project.path(named), where)
    decoder = dataset.modality.decoder(config, tokenizer, 1)
    if decoder.further_inputs():
        return "started each window with the token that ends a turn, and not with the model's start token"
    if is_of_first_release(stored.manifest):
        return _read_as_plain_text(listing) or _two_start_tokens(dataset)
    files = config.raw_files(project.root, f"datasets.{name}")
    folder = RawFolder(Scanner(Store(project.store_path), f"files/{name}", files, read_only=True))
    return _misread_records(dataset, decoder, map(folder.file, listing))


def _misread_records(dataset: DatasetUnits, decoder: Decoder, files: Iterable[RawFile]) -> str | None:
    """Reads the starts of sheets and chats again, and compares. Other formats are read as they were."""
    manifest = dataset.artifact.manifest
    is_chat = dataset.kind == "chat"
    is_whole = not (manifest.config.get("max_tokens") or DatasetDetails.of(manifest).is_partial)
    chosen = [file for file in files if is_chat or file.form in SHEETS][:_FILES_LOOKED_AT]
    for file in chosen:
        most = (_CHATS_LOOKED_AT if is_chat else _ROWS_LOOKED_AT) // len(chosen)
        pieces: list[Piece] = []
        with suppress(BadFileError), closing(cast(Any, decoder.pieces(file, Notes()))) as found:
            pieces += itertools.islice(found, most)
        numbers = units.find(dataset.table["id"], np.array([piece.unit for piece in pieces], units.ID))
        # A cap took the first records of the files that it came to.
        if is_whole:
            must_be_stored = len(pieces)
        else:
            must_be_stored = int(file.listed.path in dataset.origins.paths and len(chosen) == 1)
        lacking = [piece for piece, number in zip(pieces[:must_be_stored], numbers, strict=False) if number < 0]
        if lacking and any(decoder.make([piece.content for piece in lacking[:_CHATS_LOOKED_AT]])):
            return f"misread or passed over records of {file.listed.path}"
        stored = [(piece, number) for piece, number in zip(pieces, numbers, strict=True) if number >= 0 and is_chat]
        made = decoder.make([piece.content for piece, _ in stored]) if stored else []
        for (_, number), items in zip(stored, made, strict=True):
            (old,) = dataset.items(number)
            (new,) = cast(list[Item], items)
            if not all(np.array_equal(old[key], new[key]) for key in ("input_ids", "roles")):
                return f"gave conversations of {file.listed.path} wrong tokens or roles"
    return None


def _trained_on_holdout(dataset: DatasetUnits, config: Dataset, listing: list[ListedFile]) -> str | None:
    splits = Splits(config, listing)
    held_out = {file.path for file in listing if file.root == "path" and splits.is_held_out(file)}
    training_files = np.unique(dataset.origins.table["file"][dataset.table["split"] == units.TRAIN])
    for number in training_files.tolist():
        path = dataset.origins.paths[number]
        if path in held_out:
            return f"trained on {path}, which is held out"
    return None


def _read_as_plain_text(listing: list[ListedFile]) -> str | None:
    """The first release did that with any file that `path` named, unless it knew the suffix."""
    for file in listing:
        form, compression = split_suffix(file.path)
        is_known = file.path.lower().endswith((".jsonl", ".jsonl.gz", ".parquet"))
        if (form in RECORDS or compression) and not is_known:
            return f"read {file.path} as plain text"
    return None


def _two_start_tokens(dataset: DatasetUnits) -> str | None:
    """Units lie in the order of their hashes, so the first ones are a fair sample."""
    prefix = TokenFormat.of(dataset.artifact).prefix
    numbers = np.arange(min(len(dataset.table), _UNITS_LOOKED_AT))
    windows = dataset.items_at(numbers, np.zeros_like(numbers))
    if prefix and any(window[: 2 * len(prefix)].tolist() == 2 * prefix for window in windows):
        return "gave a second start token to text that had its own"
    return None
