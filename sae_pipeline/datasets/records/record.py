"""One row of a table, or one JSON object."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sae_pipeline.errors import suggest


class Record(NamedTuple):
    where: str
    """Such as `line 3`."""
    size: int
    fields: Mapping[str, Any]
    field: str
    """Which of them is the wanted one."""


def label_in(fields: Any, names: tuple[str, ...]) -> str | None:
    """Published data sets write -1 for a record without one."""
    value = next((fields[name] for name in names if name in fields), None) if isinstance(fields, dict) else None
    return str(value) if isinstance(value, str | int) and str(value) not in ("-1", "") else None


class Fields(NamedTuple):
    """What to read of each record."""

    key: str
    """The project file's key that names it."""
    wanted: tuple[str, ...]
    """The first of these that a record has."""
    extra: tuple[str, ...] = ()
    usual: str = ""
    """The one that messages name, if not the first."""

    def pick(self, names: Collection[str]) -> str | None:
        return next((name for name in self.wanted if name in names), None)

    def lack(self, noun: str, names: Collection[str]) -> str:
        usual = self.usual or self.wanted[0]
        return f"has no {noun} {usual!r}; set `{self.key}`. {suggest(usual, names)}"
