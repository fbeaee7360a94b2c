"""Turning a labels file into YAML that means what was typed.

People write labels as words, and YAML gives a meaning to many of their characters: `#metoo` is a comment to it,
`&c.` an anchor, and `*nix` an alias. So each label that is not in quotes is put in them before the file is parsed.
"""

import json
import re
from itertools import takewhile
from pathlib import Path

from ruamel import yaml

from sae_pipeline.errors import ConfigError

_ENTRY = re.compile(r"""(?P<key>(?P<indent> *)(?:["']?#?\d[\w,@]*["']?|label|note) *: +)(?P<words>\S.*?) *""")
_COMMENT = r"(?: {2,}#.*| #(?: .*)?)?"
_QUOTED = re.compile(rf"""(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*'){_COMMENT}""")
_WITHOUT_SPACE = re.compile(r"^(\d[\w,@]*):(?=\S)")
_HASHTAG = re.compile(r" *#[^\s#]")
_MAPPING = re.compile(r"""\{ *(?:["']?\w+["']? *:.*)?""")
_BLOCK_START = re.compile(rf"[|>][-+\d]{{0,2}}{_COMMENT}")
_SET_OFF_COMMENT = re.compile(r" {2,}#.*")
_UNCLEAR_COMMENT = re.compile(r"(?:^| )#(?: |$)")


def as_yaml(text: str, path: Path) -> str:
    """Every key keeps its line and column."""
    lines = text.split("\n")
    first = next((line.strip() for line in lines if line.strip() and not line.strip().startswith(("#", "---"))), "")
    if first.startswith("{"):  # JSON, as a program writes it
        return text
    within: int | None = None
    for number, line in enumerate(lines):
        if within is not None and (not line.strip() or _indent(line) > within):
            continue
        within = None
        line = lines[number] = _WITHOUT_SPACE.sub(r"\1: ", line)
        entry = _ENTRY.fullmatch(line)
        if entry is None or line.lstrip().startswith("#") or _QUOTED.fullmatch(entry["words"]):
            continue
        goes_on = _goes_on(lines, number)
        if not _MAPPING.fullmatch(entry["words"]) and not _BLOCK_START.fullmatch(entry["words"]):
            _check_no_hashtag_lost(lines, number, entry["words"], path)
        if _MAPPING.fullmatch(entry["words"]) or _BLOCK_START.fullmatch(entry["words"]) or goes_on:
            within = len(entry["indent"])
            if goes_on and entry["words"].startswith("#"):  # a comment above `label:` and `note:`
                within = None
            continue
        words = _SET_OFF_COMMENT.sub("", entry["words"])
        if _UNCLEAR_COMMENT.search(words):
            raise ConfigError(
                f"{path}, line {number + 1}: it is unclear whether the # begins a comment. Put two spaces before a "
                "comment, or the whole label in quotes."
            )
        lines[number] = entry["key"] + json.dumps(words, ensure_ascii=False)
    return "\n".join(lines)


def _check_no_hashtag_lost(lines: list[str], number: int, words: str, path: Path) -> None:
    """In a plain label of several lines, YAML takes a line that starts with a hashtag for a comment."""
    later = (lines[at] for at in range(number + 1, len(lines)))
    more = list(takewhile(lambda line: _indent(line) > _indent(lines[number]), later))
    if not more or words.startswith(('"', "'")) or any(map(_ENTRY.fullmatch, more)):
        return
    for at, line in enumerate([words, *more], start=number + 1):
        if _HASHTAG.match(line):
            raise ConfigError(
                f"{path}, line {at}: it is unclear whether the # begins a comment. Put a space behind the # of a "
                "comment, or the whole label in quotes."
            )


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _goes_on(lines: list[str], number: int) -> bool:
    """Whether the entry has more lines."""
    later = (lines[at] for at in range(number + 1, len(lines)))
    following = next((line for line in later if line.strip() and not line.lstrip().startswith("#")), "")
    return _indent(following) > _indent(lines[number])


def check_nothing_dropped(text: str, path: Path) -> None:
    """For what `as_yaml` leaves to YAML: labels in braces, and those of several lines."""
    for event in yaml.YAML(typ="safe", pure=True).parse(text):
        is_marked = getattr(event, "anchor", None) or getattr(event, "ctag", None)
        is_plain = isinstance(event, yaml.ScalarEvent) and not event.style and event.value
        is_cut = is_plain and re.match(r" #\S", text[event.end_mark.index : event.end_mark.index + 3])
        if is_marked or is_cut:
            raise ConfigError(
                f"{path}, line {event.start_mark.line + 1}: YAML would drop a word of this label, since it starts "
                "with &, *, ! or #. Put the label in quotes."
            )


def key_places(text: str) -> dict[str, tuple[int, int, int]]:
    """The line, first column and end column of each key of a valid document's top mapping."""
    root = yaml.YAML(typ="safe", pure=True).compose(text)
    return {key.value: (key.start_mark.line, key.start_mark.column, key.end_mark.column) for key, _ in root.value}
