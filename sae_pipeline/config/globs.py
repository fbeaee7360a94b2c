"""Wildcards in `path`, `include` and `exclude`."""

import fnmatch
import re
from collections.abc import Sequence
from functools import cache

_WILDCARD = re.compile(r"[*?\[]")


def split_glob(text: str) -> tuple[str, str]:
    """The folder before the first wildcard, and the pattern within it, which is empty if there is no wildcard."""
    if (found := _WILDCARD.search(text)) is None:
        return text, ""
    start = text.rfind("/", 0, found.start()) + 1
    return text[:start] or ".", text[start:].rstrip("/")


def glob_matches(pattern: str, path: str) -> bool:
    """As in a shell, `*` stays within a folder and `**` crosses any number. A folder stands for all that it holds."""
    return _follow(pattern.split("/"), path.split("/"), partly=False)


def glob_enters(pattern: str, folder: str) -> bool:
    """Whether anything under the folder could match."""
    return _follow(pattern.split("/"), folder.strip("/").split("/"), partly=True)


def _follow(steps: list[str], names: list[str], partly: bool) -> bool:
    if not steps or not names:
        return not steps or partly
    if steps[0] == "**":
        return _follow(steps[1:], names, partly) or _follow(steps, names[1:], partly)
    return fnmatch.fnmatchcase(names[0], steps[0]) and _follow(steps[1:], names[1:], partly)


def matching_filter(filters: Sequence[str], path: str) -> str | None:
    """The first entry of `include` or `exclude` that matches the path, one of its folders, or either's name."""
    return next((each for each in filters if _filter(each).match(f"/{path}/")), None)


@cache
def _filter(text: str) -> re.Pattern[str]:
    text = text.replace("\\", "/").removeprefix("./").rstrip("/")
    anchored = "/" in text and not text.startswith("**/")
    pattern = text.removeprefix("**/").lstrip("/").replace("/**/", "/*")
    return re.compile(fnmatch.translate(f"{'' if anchored else '*'}/{pattern}/*"), re.IGNORECASE)
