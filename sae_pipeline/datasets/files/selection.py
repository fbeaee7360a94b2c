"""Which of a folder's files are data, and what to say about the others."""

import re
from collections import Counter
from dataclasses import dataclass, field

from sae_pipeline.config import suffixes
from sae_pipeline.config.globs import glob_enters, glob_matches, matching_filter
from sae_pipeline.config.raw_files import RawFiles
from sae_pipeline.runtime import format_bytes

_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}
_LITTER.add("system volume information")
_CARD = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|data_?card|dataset_card|(sha\d*|md5|check)sums?)([-_.]\w+)?"
    r"\.(md|markdown|txt)"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|state|croissant|config|_info|sizes|.*_stats)\.json"
    r"|metadata\.(json|jsonl|csv|parquet)|cache-[0-9a-f]{16}.*\.arrow",
    re.IGNORECASE,
)
"""What describes a published data set, and is no part of it."""


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


@dataclass
class Selection:
    """For one root. What it takes depends on what else is there, so a first walk may call for a second."""

    files: RawFiles
    label: str
    every_format: bool = False
    skips_cards: bool = False
    skips_tables: bool = False
    """Beside tars they hold the samples' metadata."""
    _data: set[tuple[str, bool]] = field(default_factory=set)
    """Each readable format that was seen, cards apart, and whether `accepts` takes it."""
    _has_cards: bool = False
    _taken: set[str] = field(default_factory=set)
    _taken_size: int = 0
    _unasked: dict[str, str] = field(default_factory=dict)
    """An example of each suffix that `include` could take."""
    _ignored: Counter[str] = field(default_factory=Counter)
    """Bytes by suffix."""

    def __post_init__(self) -> None:
        self._pattern = self.files.patterns.get(self.label, "")
        self._is_asked = bool(self._pattern or self.files.include)
        self.every_format |= self._is_asked or self.label in self.files.urls

    def enters(self, folder: str) -> bool:
        if self.files.subfolders is not None:
            return folder.rstrip("/") in self.files.subfolders
        excluded = matching_filter(self.files.exclude, folder.rstrip("/"))
        return not excluded and (not self._pattern or glob_enters(self._pattern, folder))

    def takes(self, path: str) -> bool | None:
        """False for a file that is ignored, and None for one that the user left out or that is no data."""
        files, name = self.files, path.rpartition("/")[2]
        if not files.formats:
            return files.accepts(name)
        asked = ""
        if self._is_asked:
            included = matching_filter(files.include, path) if files.include else self._pattern
            if not included or (self._pattern and not glob_matches(self._pattern, path)):
                return None
            asked = included.rpartition("/")[2].lower()
        if files.exclude and matching_filter(files.exclude, path):
            return None
        (form, compression), first_choice = suffixes.split_suffix(name), files.accepts(name)
        if not first_choice and form not in files.formats:
            return bool(form) and asked.endswith(form + compression)  # such as `*.py`, which is read as plain text
        if _CARD.fullmatch(name) and asked != name.lower():
            self._has_cards = True
            if self.skips_cards or not (first_choice or self.every_format):
                return None
        else:
            self._data.add((form, first_choice))
        if self.skips_tables and form in suffixes.TABLES:
            return None
        if first_choice or self.every_format:
            self._taken.add(form + compression)
            return True
        self._unasked.setdefault(_ending(name), path)
        return False

    def count(self, path: str, size: int, taken: bool) -> None:
        if taken:
            self._taken_size += size
        else:
            self._ignored[_ending(path) or "no suffix"] += size

    def settled(self) -> "Selection":
        """A fresh one, that knows what this one has seen."""
        has_first_choice = any(first_choice for _, first_choice in self._data)
        every_format = self.every_format or (bool(self._data) and not has_first_choice)
        forms = {form for form, first_choice in self._data if first_choice or every_format}
        beside_records = not forms.isdisjoint(suffixes.RECORDS)
        skips_cards = self._has_cards and bool(forms) and (beside_records or not has_first_choice)
        skips_tables = suffixes.TAR in forms and not forms.isdisjoint(suffixes.TABLES) and not self._is_asked
        return Selection(self.files, self.label, every_format, skips_cards, skips_tables)

    @property
    def mode(self) -> tuple[bool, bool, bool]:
        return self.every_format, self.skips_cards, self.skips_tables

    def notices(self) -> list[str]:
        where, found = f"{self.files.where}.{self.label}", []
        if self._unasked:
            patterns = ", ".join(f'"*{suffix}"' for suffix in sorted(self._taken | set(self._unasked)))
            found.append(
                f"{where} also holds files that are not read, such as {', '.join(self._unasked.values())}. "
                f"To read them too, set `include: [{patterns}]`. To end this warning, name them in `exclude`."
            )
        if self.files.formats and (ignored := self._ignored.total()) > self._taken_size:
            largest = ", ".join(f"{suffix} ({format_bytes(size)})" for suffix, size in self._ignored.most_common(5))
            found.append(
                f"{where}: {ignored / (ignored + self._taken_size):.0%} of its bytes are ignored: {largest}. "
                "Check `kind`, or name these files in `include` or `exclude`."
            )
        return found


def _ending(path: str) -> str:
    return ".tgz" if path.lower().endswith(".tgz") else "".join(suffixes.split_suffix(path))
