"""The rows of several sites, side by side: row n of each comes from the same token, patch or place in an array."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.activations.storage.memmaps import RECORD_KEYS
from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.activations.storage.rows import to_tensor
from sae_pipeline.activations.storage.stats import Stats, side_by_side
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.errors import DataError
from sae_pipeline.models.provenance import Provenance

_ROWS_CONFIRMED = 512
_Rows = NDArray[np.int64]


class PairedRows(Activations):
    """It has the first site's split and units, without the rows that another site lacks."""

    def __init__(self, memmaps: Sequence[Artifact], split: str | None) -> None:
        super().__init__(memmaps[0], split)
        self._memmaps = memmaps
        self._sites = [Activations(memmap, None) for memmap in memmaps]
        self.widths = tuple(site.width for site in self._sites)
        first = self._sites[0]
        own = np.searchsorted(first._units, self._units)
        found = [(first._starts[:-1], first._table["count"]), *(_partners(first, site) for site in self._sites[1:])]
        self._firsts = np.stack([firsts[own] for firsts, _ in found])
        """[sites, units]: where each unit starts among all of a site's rows."""
        self._table["count"] = np.min([counts[own] for _, counts in found], 0)
        self._keep(self._table["count"] > 0)
        if not len(self) and split != "val":
            _refuse(first, self._sites[1], "they have no training rows in common. Materialize '*', or raise `max_rows`")
        self.width = sum(self.widths)
        if len({site._stored_as for site in self._sites}) > 1:
            self._stored_as = np.dtype(np.float32)
        if Provenance.read(MemmapDetails.of(memmaps[0]).source):
            self._confirm_places()

    def _keep(self, chosen: NDArray[np.bool_]) -> None:
        self._units = self._units[chosen]
        self._firsts = self._firsts[:, chosen]
        self._index(self._table[chosen])

    def _only(self, chosen: NDArray[np.bool_]) -> "PairedRows":
        part = object.__new__(PairedRows)
        vars(part).update(vars(self))
        part._keep(chosen)
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        return PairedRows, (self._memmaps, self._split)

    @cached_property
    def stats(self) -> Stats:
        return side_by_side([site.stats for site in self._sites])

    def _in_sites(self, indexes: _Rows) -> list[tuple[Activations, _Rows]]:
        unit = np.searchsorted(self._starts, indexes, "right") - 1
        return list(zip(self._sites, self._firsts[:, unit] + (indexes - self._starts[unit]), strict=True))

    def gather(self, indexes: _Rows, out: NDArray[Any] | None = None) -> NDArray[Any]:
        out = np.empty((len(indexes), self.width), self._stored_as) if out is None else out
        column = 0
        for site, own in self._in_sites(indexes):
            rows = site.gather(own)
            out[:, column : column + site.width] = rows if rows.dtype == out.dtype else to_tensor(rows).float().numpy()
            column += site.width
        return out

    def read_ahead(self, firsts: _Rows, length: int) -> None:
        for site, own in self._in_sites(firsts):
            site.read_ahead(own, length)

    def _confirm_places(self) -> None:
        picks = np.unique(np.linspace(0, len(self) - 1, min(_ROWS_CONFIRMED, len(self))).astype(np.int64))
        (first, wanted), *others = ((site, site.places(own)[1]) for site, own in self._in_sites(picks))
        for site, places in others:
            if not np.array_equal(places[:, :2], wanted[:, :2]):
                _refuse(first, site, "their rows are of different positions. Choose sites with a row for the same ones")


def open_rows(memmaps: Sequence[Artifact], split: str | None) -> Activations:
    if memmaps[1:]:
        return PairedRows(memmaps, split)
    return Activations(memmaps[0], split)


def widths_of(rows: Activations) -> tuple[int, ...]:
    if isinstance(rows, PairedRows):
        return rows.widths
    return (rows.width,)


def _refuse(first: Activations, second: Activations, reason: str) -> NoReturn:
    one, other = (each._artifact.manifest.key.removeprefix("memmaps/") for each in (first, second))
    raise DataError(f"{one} and {other} do not pair, since {reason}.")


def _partners(first: Activations, second: Activations) -> tuple[_Rows, _Rows]:
    """For each of the first's units: where its partner starts in the second, and how many rows that has."""
    one, other = (Provenance.read(each._details.source) for each in (first, second))
    if one and other:
        reason = _obstacle(one, other)
        if reason:
            _refuse(first, second, reason)
        found = units.find(second._table["id"], first._table["id"])
        has_one = (found >= 0) & (second._table["split"][found] == first._table["split"])
        # A cap keeps a unit's first rows, so the shorter of the two is the start of the longer.
        return second._starts[found], second._table["count"][found] * has_one
    if len({each._artifact.manifest.key.split("/")[1] for each in (first, second)}) > 1 or one or other:
        _refuse(first, second, "imported rows pair only within their set. Import both as sites of one set")
    if "site" in first._details.source:
        return _by_record(first, second)
    if len(first) != len(second):
        _refuse(first, second, f"they have {len(first):,} and {len(second):,} rows. Give arrays with equal row counts")
    return first._starts[:-1], first._table["count"]


def _obstacle(one: Provenance, other: Provenance) -> str | None:
    if one.resolution != other.resolution:
        return f"they ran at the resolutions {one.resolution} and {other.resolution}. Give both the same `resolution`"
    if one.items != other.items or one.text.get("pad_to") != other.text.get("pad_to"):
        return "they were made from different tokens. Give both sets the same `dataset`, and materialize '*'"
    keys = ["positions", "sample_positions"]
    if "sample_positions" in one.policy:
        keys.append("seed")
    if any(one.policy.get(key) != other.policy.get(key) for key in keys) or any(
        set(one.policy.get(key, ())) != set(other.policy.get(key, ()))
        for key in ("keep", "roles", "timesteps", "steps")
    ):
        return "they have different token policies. Give both sets the same, and materialize '*'"
    shapes = [(each.layout.positions, each.layout.leading) for each in (one, other)]
    if shapes[0] != shapes[1] and one.policy["positions"] not in ("class", "pooled"):
        counts = " and ".join(str(positions or "each token's") for positions, _ in shapes)
        return f"they have {counts} positions for an item. Choose sites of one shape, or set `positions: pooled`"
    return None


def _by_record(first: Activations, second: Activations) -> tuple[_Rows, _Rows]:
    one, other = (np.load(each._artifact.checked(RECORD_KEYS))[each._units] for each in (first, second))
    if len(np.unique(one)) < len(one) or not np.array_equal(np.sort(one), np.sort(other)):
        _refuse(first, second, "their tars do not hold the same records, each once. Give every record both members")
    found = units.find(other, one)
    if (second._table["count"][found] != first._table["count"]).any():
        _refuse(first, second, "a record has more rows in one than in the other. Check `channel_axis`")
    return second._starts[found], first._table["count"]
