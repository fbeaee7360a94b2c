"""The features' tables as the site's scripts of data."""

import base64
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow

from sae_pipeline.analysis.features import schemas, search, tables
from sae_pipeline.analysis.features.matching import STATUSES
from sae_pipeline.analysis.features.meanings import MOST_RELATED
from sae_pipeline.analysis.features.selection import RANGES
from sae_pipeline.analysis.features.words import FUNCTION_WORDS
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.web.pages import Site

_FEATURES_PER_FILE = 64
_CONTEXTS_PER_FILE = 16
_WORD_FILES = 32


def write_features(site: Site, table: pyarrow.Table, features: Artifact, runtime: Runtime) -> dict[str, Any]:
    """`table` has the labels too. Returns what the first page needs of every feature, by column."""
    examples = tables.Keyed(features.checked(schemas.EXAMPLES))
    used = set[int]()
    index = []
    files = dict[str, int]()
    progress = Progress(runtime.log, "Writing the report", len(table), "features")
    for file, first in enumerate(range(0, len(table), _FEATURES_PER_FILE)):
        rows = table.slice(first, _FEATURES_PER_FILE).to_pylist()
        for row in rows:
            index.append([*search.entry(row), [files.setdefault(path, len(files)) for path in row.pop("files")]])
            row["groups"] = _groups(examples.rows(row.pop("feature")), row["max"])
            used.update(example[0] for group in row["groups"] for example in group)
            for key in ("neighbours", "promotes", "suppresses"):
                row[key] = [(name, round(value, 3)) for name, value in map(dict.values, row[key])]
        shown = [{key: _short(value) for key, value in row.items() if key != "words"} for row in rows]
        site.write_data(f"features-{file}", shown)
        progress.advance(len(rows))
    site.write_data("search", {"features": index, "files": list(files), "functionWords": sorted(FUNCTION_WORDS)})
    contexts = (
        row for group in tables.opened(features.checked(schemas.CONTEXTS)).iter_batches(64) for row in group.to_pylist()
    )
    for file, own in groupby(
        (row for row in contexts if row["context"] in used), lambda row: row["context"] // _CONTEXTS_PER_FILE
    ):
        site.write_data(f"contexts-{file}", {row["context"]: _context(row) for row in own})

    keys = ("layer", "density", "max", "score", "steers", "reproduced", "by", "reliable", "status")
    columns = {key: table[key].to_pylist() for key in keys if key in table.column_names}
    states = [_state(*pair) for pair in zip(columns.pop("by"), columns.pop("reliable"), strict=True)]
    statuses = [STATUSES.index(status) for status in columns.pop("status")]
    return {
        "perFile": {"features": _FEATURES_PER_FILE, "contexts": _CONTEXTS_PER_FILE},
        "wordFileCount": _WORD_FILES,
        "mostRelated": MOST_RELATED,
        "ranges": RANGES,
        "statuses": STATUSES,
        "columns": {
            key: list(map(_short, values))
            for key, values in columns.items()
            if any(values) or key in ("density", "max")
        }
        | {"labelled": states, "status": statuses},
    }


def write_word_matches(site: Site, labels: Artifact) -> list[int]:
    """Each word's related features, in one file for each first letter. Returns the files' numbers."""
    if schemas.WORD_MATCHES not in labels.manifest.files:
        return []
    files: dict[int, dict[str, list[int]]] = {}
    for row in tables.read(labels.checked(schemas.WORD_MATCHES)).to_pylist():
        pairs = zip(row["features"], row["closeness"], strict=True)
        flat = [value for feature, closeness in pairs for value in (feature, round(100 * closeness))]
        files.setdefault(ord(row["word"][0]) % _WORD_FILES, {})[row["word"]] = flat
    for number, words in files.items():
        site.write_data(f"words-{number}", words)
    return sorted(files)


def _state(by: str | None, reliable: bool | None) -> int:
    """As `LABELLED` in `dom.js` lists them."""
    if by is None:
        return 0
    return 3 if reliable is None else 1 + reliable


def _groups(examples: pyarrow.Table, largest: float) -> list[list[Any]]:
    """An example is its context, activation and position, and the positions that fire with their percentages."""
    groups: list[list[Any]] = [[] for _ in range(1 + len(RANGES))]
    if len(examples):
        where, strengths = (examples[key].combine_chunks() for key in ("positions", "activations"))
        positions = where.flatten().to_numpy().tolist()
        ends = where.value_lengths().to_numpy().cumsum().tolist()
        shades = np.ceil(strengths.flatten().to_numpy() / largest * 100).astype(int).clip(1, 100).tolist()
        columns = (examples[key].to_numpy().tolist() for key in ("group", "context", "activation", "position"))
        for group, context, value, position, start, end in zip(*columns, [0, *ends[:-1]], ends, strict=True):
            groups[group].append([context, _short(value), position, positions[start:end], shades[start:end]])
    return groups


def _context(row: dict[str, Any]) -> dict[str, Any]:
    image = row["image"]
    if image:
        row["image"] = (
            f"data:image/{'png' if image[1:4] == b'PNG' else 'jpeg'};base64,{base64.b64encode(image).decode()}"
        )
    return {key: value for key, value in row.items() if value is not None}


def _short(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return float(f"{value:.5g}")
