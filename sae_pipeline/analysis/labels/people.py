"""People's own labels: `<sae>.labels.yaml` beside the project file. It imports no torch, since planning reads it.

A number means a feature only in one version. So a build writes the feature's id behind each new one, as `4312@<id>`.
"""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sae_pipeline.analysis.labels.as_typed import as_yaml, check_nothing_dropped, key_places
from sae_pipeline.analysis.labels.editing import LINE, with_label
from sae_pipeline.config.fields import Section, Text
from sae_pipeline.config.loading import parse_section
from sae_pipeline.config.typed_text import read_typed_text
from sae_pipeline.config.yaml_reader import read_yaml, with_plain_spaces
from sae_pipeline.engine.store import durable
from sae_pipeline.errors import ConfigError

SUFFIX = ".labels.yaml"
UNKNOWN = "unknown"
"""Stands for an id if it is unclear which version the label's number was meant for."""
UNTRAINED = "untrained"
"""Stands for an id if the SAE had no version when the label was saved."""
_KEY = re.compile(rf"#?(\d[\d,]{{0,11}})(?:@([0-9a-f]{{12}}|{UNKNOWN}|{UNTRAINED}))?")


class _Words(Section):
    label: Text | None = None
    note: Text | None = None


class Entry(NamedTuple):
    key: str
    number: int
    """As it was when the entry was written."""
    id: str | None
    label: str | None
    note: str | None


def _yaml_of(typed: str, path: Path) -> str:
    return as_yaml(with_plain_spaces(re.sub(r"\r\n?", "\n", typed)), path)


def read_entries(path: Path) -> list[Entry]:
    if not path.exists():
        return []
    return _entries(_yaml_of(read_typed_text(path).text, path), path)


def _entries(text: str, path: Path) -> list[Entry]:
    document = read_yaml(path, text) or {}
    entries = []
    check_nothing_dropped(text, path)
    if not isinstance(document, dict):
        raise ConfigError(f"{path}: expected a feature's number and its label on each line, such as `4312: sarcasm`.")
    for key, value in document.items():
        found = _KEY.fullmatch(str(key))
        if not found:
            raise ConfigError(f"{path}: {key!r:.60} is no feature's number. Write lines such as `4312: sarcasm`.")
        words = parse_section(_Words, value if isinstance(value, dict) else {"label": value}, f"{path}: {key}")
        if not (words.label or words.note):
            raise ConfigError(f"{path}: {key} has no label. Add one, or remove the line.")
        entries.append(Entry(key, int(found[1].replace(",", "")), found[2], words.label, words.note))
    return entries


def commented_out(path: Path) -> list[str]:
    """`#4312: sarcasm` looks like an entry, and YAML reads it as a comment."""
    found = re.findall(r"^(#\d+):", read_typed_text(path).text, re.MULTILINE) if path.exists() else []
    return [f"{path}: the line of {key} is a comment. Remove the #, or put a space behind it." for key in found]


def _replace_unless_saved(path: Path, content: bytes, saved_ns: int) -> bool:
    """Returns False, and leaves the file, if someone has saved it since that time."""
    target = path.resolve()
    temporary = durable.sibling(target)
    durable.write_bytes(temporary, content)
    shutil.copymode(target, temporary)
    if path.stat().st_mtime_ns != saved_ns:
        temporary.unlink()
        return False
    temporary.replace(target)
    return True


def set_label(path: Path, key: str, label: str) -> None:
    """Gives the entry with that key this label, or adds such an entry. Notes, comments and other entries stay."""
    try:
        if not path.exists():
            path.touch()
        saved_ns = path.stat().st_mtime_ns
        typed = read_typed_text(path)
        text = _yaml_of(typed.text, path)
        before = {entry.key: (entry.label, entry.note) for entry in _entries(text, path)}
        note = before.get(key, (None, None))[1]
        edited = with_label(typed.text, text, key, label)
        after = {entry.key: (entry.label, entry.note) for entry in _entries(_yaml_of(edited, path), path)}
        if after != before | {key: (label, note)}:
            raise ConfigError(
                f"{path}: its layout leaves no safe place for the label. Write `{key}: {label}` yourself."
            )
        if not _replace_unless_saved(path, edited.encode(typed.encoding), saved_ns):
            set_label(path, key, label)
    except OSError as error:
        raise ConfigError(
            f"{path}: cannot save the label ({error.strerror}). Make it and its folder writable."
        ) from None


def pin_entries(path: Path, id_at: Callable[[int, int], str]) -> None:
    """Adds the missing ids, and changes nothing else. `id_at` gives a number's id at a time in nanoseconds."""
    if not path.exists():
        return
    saved_ns = path.stat().st_mtime_ns
    typed = read_typed_text(path)
    text = _yaml_of(typed.text, path)
    entries = _entries(text, path)
    bare = [entry for entry in entries if entry.id is None]
    if not bare:
        return
    places = key_places(text)
    keys = {entry.key for entry in entries}
    lines = LINE.findall(typed.text)
    for entry in reversed(bare):
        key = f"{entry.number}@{id_at(entry.number, saved_ns)}"
        if key in keys:
            raise ConfigError(f"{path}: {entry.key} and {key} are the same feature. Merge the two entries.")
        keys.add(key)
        line, start, end = places[entry.key]
        lines[line] = lines[line][:start] + key + lines[line][end:]
    try:
        if not _replace_unless_saved(path, "".join(lines).encode(typed.encoding), saved_ns):
            pin_entries(path, id_at)
    except OSError as error:
        raise ConfigError(
            f"{path}: cannot add the features' ids to it ({error.strerror}). Make it and its folder writable, or write "
            "each number as the feature's page gives it, with its id."
        ) from None
