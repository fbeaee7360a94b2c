"""Which of a folder's files are data, and what to say about the others."""

from collections import Counter
from dataclasses import dataclass, field

from sae_pipeline.config import suffixes
from sae_pipeline.config.globs import glob_enters, glob_matches, matching_filter
from sae_pipeline.config.raw_files import RawFiles
from sae_pipeline.engine.files.cards import has_name_of_card, real_cards
from sae_pipeline.engine.progress import format_bytes

_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}
_LITTER.add("system volume information")
_MOST_NAMED = 50


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


@dataclass
class Selection:
    """For one root. What it takes depends on what else is there, so a first walk may call for a second."""

    files: RawFiles
    label: str
    cards: frozenset[str] = frozenset()
    """The paths that it leaves out as cards."""
    skips_tables: bool = False
    """Beside tars they hold the samples' metadata."""
    _forms: set[str] = field(default_factory=set)
    """Each readable format that was seen, cards apart."""
    _named_as_cards: list[str] = field(default_factory=list)
    _published_folders: set[str] = field(default_factory=set)
    _skipped_tables: list[str] = field(default_factory=list)
    _taken_size: int = 0
    _unread_sizes: Counter[str] = field(default_factory=Counter)
    _unread_counts: Counter[str] = field(default_factory=Counter)
    """Both are by suffix."""

    def __post_init__(self) -> None:
        self._pattern = self.files.patterns.get(self.label, "")
        self._is_asked = bool(self._pattern or self.files.include)

    def enters(self, folder: str) -> bool:
        if self.files.subfolders is not None:
            return folder.rstrip("/") in self.files.subfolders
        excluded = matching_filter(self.files.exclude, folder.rstrip("/"))
        return not excluded and (not self._pattern or glob_enters(self._pattern, folder))

    def takes(self, path: str) -> bool | None:
        """False for a file that is ignored, and None for one that the user left out or that is no data."""
        files = self.files
        name = path.rpartition("/")[2]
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
        form, compression = suffixes.split_suffix(name)
        if form not in files.formats:
            return bool(form) and asked.endswith(form + compression)  # such as `*.py`, which is read as plain text
        if has_name_of_card(name) and asked != name.lower():
            self._named_as_cards.append(path)
            return None if path in self.cards else True
        self._forms.add(form)
        if form in suffixes.RECORDS or compression:
            self._published_folders.add(path.removesuffix(name))
        if self.skips_tables and form in suffixes.TABLES:
            self._skipped_tables.append(path)
            return None
        return True

    def count(self, path: str, size: int, taken: bool) -> None:
        if taken:
            self._taken_size += size
        else:
            self._unread_sizes[_ending(path) or "no suffix"] += size
            self._unread_counts[_ending(path) or "no suffix"] += 1

    def settled(self) -> "Selection":
        """A fresh one, that knows what this one has seen."""
        if self._forms:
            cards = real_cards(self._named_as_cards, self._published_folders)
        else:
            cards = frozenset()
        has_both = suffixes.TAR in self._forms and not self._forms.isdisjoint(suffixes.TABLES)
        return Selection(self.files, self.label, cards, has_both and not self._is_asked)

    @property
    def mode(self) -> tuple[frozenset[str], bool]:
        return self.cards, self.skips_tables

    def notices(self) -> list[str]:
        """Of what is passed over as a matter of course."""
        where = f"{self.files.where}.{self.label}"
        found = []
        described = sorted([*self.cards, *self._skipped_tables])
        if described:
            more = f" and {len(described) - _MOST_NAMED:,} more" if len(described) > _MOST_NAMED else ""
            found.append(
                f"{where}: not read, since they describe the data: {', '.join(described[:_MOST_NAMED])}{more}. "
                "A file that `include` names in full is read."
            )
        if self.files.formats and self._unread_counts and not self.warnings():
            kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in self._unread_counts.most_common(_MOST_NAMED))
            found.append(f"{where}: not read, since `kind: {self.files.kind}` has no such format: {kinds}.")
        return found

    def warnings(self) -> list[str]:
        """Of what is passed over, and may well have been meant as data."""
        unread = self._unread_sizes.total()
        if not self.files.formats or unread <= self._taken_size:
            return []
        largest = self._unread_sizes.most_common(5)
        sizes = ", ".join(f"{suffix} ({format_bytes(size)})" for suffix, size in largest)
        fix = "Check `kind`, or name these files in `include` or `exclude`."
        return [
            f"{self.files.where}.{self.label}: {unread / (unread + self._taken_size):.0%} of its bytes are ignored: "
            f"{sizes}. {'Audio is not supported.' if largest[0][0] in suffixes.AUDIO else fix}"
        ]


def _ending(path: str) -> str:
    if path.lower().endswith(".tgz"):
        return ".tgz"
    return "".join(suffixes.split_suffix(path))
