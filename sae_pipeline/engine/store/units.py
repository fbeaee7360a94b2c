"""Units: pieces of data known by the hash of their content.

An id is 16 bytes. Its first half orders units, and its second half picks the split, so the two are independent.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

from sae_pipeline.engine.store.digests import digest_bytes
from sae_pipeline.errors import ConfigError, DataError

SPLITS = ("train", "val")
TRAIN = 0
VAL = 1
ID = np.dtype("S16")
UNIT = np.dtype([("id", ID), ("split", "u1"), ("count", "<i8"), ("segment", "<i4"), ("offset", "<i8")])
"""`count` is in items or rows. What `offset` means is up to the segment's format."""

_CHARACTERS_AT_ONCE = 1 << 18

Table = NDArray[np.void]
Ids = NDArray[np.bytes_]


def unit_id(content: bytes | memoryview) -> bytes:
    return xxhash.xxh3_128_digest(content)


def text_id(content: bytes) -> bytes:
    """Texts that differ only in whitespace get one second half, and so one side of the split."""
    return unit_id(content)[:8] + id_without_whitespace(content.decode())[8:]


def id_without_whitespace(text: str) -> bytes:
    state = xxhash.xxh3_128()
    for start in range(0, len(text), _CHARACTERS_AT_ONCE):  # a long text's words would fill the memory
        state.update("".join(text[start : start + _CHARACTERS_AT_ONCE].split()).encode())
    return state.digest()


def whole_id(stored: bytes) -> bytes:
    """NumPy drops a byte string's trailing zeros; this puts them back."""
    return bytes(stored).ljust(16, b"\0")


def split_number(name: str) -> int:
    if name not in SPLITS:
        raise ConfigError(f"The split must be 'train' or 'val', not {name!r}.")
    return SPLITS.index(name)


def new_table(ids: Ids | list[bytes]) -> Table:
    table = np.zeros(len(ids), UNIT)
    table["id"] = ids
    return table


def sides(ids: Ids) -> NDArray[np.uint64]:
    """The second half of each id. Units that share it are on one side of the split."""
    return np.ascontiguousarray(ids, ID).view(">u8").reshape(-1, 2)[:, 1].astype(np.uint64)


def draws(ids: Ids) -> NDArray[np.float64]:
    """Each unit's fixed number in [0, 1). Units under `val_fraction` are held out."""
    return np.asarray(sides(ids) >> np.uint64(11), np.float64) / 2.0**53


def draw(unit: bytes) -> float:
    """As `draws`, for one."""
    return (int.from_bytes(unit[8:]) >> 11) / 2.0**53


def assign_splits(table: Table, val_fraction: float, where: str) -> list[str]:
    """Fills in `split`, and returns a warning if an empty side had to be given a unit."""
    draw = draws(table["id"])
    table["split"] = draw < val_fraction
    if val_fraction == 0 or 0 < table["split"].sum() < len(table):
        return []
    if len(table) < 2:
        raise DataError(
            f"{where} has a single unit of data, which cannot be split. Add more data, or set `val_fraction: 0`."
        )
    empty = TRAIN if table["split"].all() else VAL
    table["split"][draw.argmax() if empty == TRAIN else draw.argmin()] = empty
    return [
        f"No unit fell into the {SPLITS[empty]} split, so it was given the nearest one. More data may move it back."
    ]


def number_repeats(ids: Ids) -> Ids:
    """Gives repeated ids distinct first halves, so that every copy is kept and all fall on one side of the split."""
    order = np.argsort(ids, kind="stable")
    repeat = np.empty(len(ids), np.uint64)
    repeat[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    distinct = np.array(ids, ID)
    distinct.view(">u8").reshape(-1, 2)[:, 0] ^= repeat * np.uint64(0x9E3779B97F4A7C15)
    return distinct


def find(ids: Ids, wanted: Ids) -> NDArray[np.int64]:
    """Where each wanted id stands in `ids`, or -1."""
    if not len(ids):
        return np.full(len(wanted), -1)
    order = np.argsort(ids, kind="stable")
    nearest = order[np.minimum(np.searchsorted(ids[order], wanted), len(ids) - 1)]
    return np.where(ids[nearest] == wanted, nearest, -1)


def content_digest(table: Table) -> str:
    """Depends on the units and their order, and not on how they lie in segments."""
    return digest_bytes(b"".join(np.ascontiguousarray(table[column]).tobytes() for column in ("id", "split", "count")))


def split_counts(table: Table) -> dict[str, int]:
    return {name: int(table["count"][table["split"] == split].sum()) for split, name in enumerate(SPLITS)}


def starts(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each run begins, followed by the total."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
