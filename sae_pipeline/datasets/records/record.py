"""One row of a table, or one JSON object."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

_MOST_SHOWN = 30
_SAMPLE_LENGTH = 40


class Record(NamedTuple):
    where: str
    """Such as `line 3`."""
    size: int
    fields: Mapping[str, Any]
    field: str
    """Which of them is the wanted one."""
    number: int
    """In its file, from 0. Bad and empty records count, and blank lines do not."""
    class_names: Mapping[str, list[str]] = MappingProxyType({})
    """For the columns of a table that hold numbered classes."""
    schema: Any = None
    """Of a table."""

    @property
    def named_fields(self) -> Mapping[str, Any]:
        """With each class's name in place of its number."""
        named = {
            column: names[self.fields[column]] if self.fields[column] in range(len(names)) else None
            for column, names in self.class_names.items()
        }
        return {**self.fields, **named} if named else self.fields


def label_in(fields: Any, names: tuple[str, ...]) -> str | None:
    """Published data sets write -1 for a record without one."""
    value = next((fields[name] for name in names if name in fields), None) if isinstance(fields, dict) else None
    if isinstance(value, str | int) and str(value) not in ("-1", ""):
        return str(value)
    return None


class Fields(NamedTuple):
    """What to read of each record."""

    key: str
    """The project file's key that names it."""
    wanted: tuple[str, ...]
    """The first of these that a record has."""
    extra: tuple[str, ...] = ()
    usual: str = ""
    """The one that messages name, if not the first."""
    takes_all: bool = False
    """Every other field is read too, as it is written."""
    may_lack: bool = False
    """A JSON object without the wanted field is a record all the same."""

    def pick(self, names: Collection[str]) -> str | None:
        return next((name for name in self.wanted if name in names), None)

    def lack(self, noun: str, samples: Mapping[str, Any]) -> str:
        """`samples` has a value of each field that there is. They tell the right one better than its name does."""
        if "audio" in samples:
            return "holds audio, which is not supported"
        shown = ", ".join(f"{name!r} ({_shortened(value)})" for name, value in list(samples.items())[:_MOST_SHOWN])
        return f"has no {noun} {self.usual or self.wanted[0]!r}; set `{self.key}` to one of its {noun}s: {shown}"


def _shortened(value: Any) -> str:
    text = repr(value[:_SAMPLE_LENGTH] if isinstance(value, str | bytes | list) else value)
    if len(text) <= _SAMPLE_LENGTH:
        return text
    return f"{text[:_SAMPLE_LENGTH]}…"
