"""Wildcards in `path`, `include` and `exclude`."""

import fnmatch
import re
from collections.abc import Sequence
from functools import cache
from itertools import takewhile

_WILDCARD = re.compile(r"[*?\[]")


def split_glob(text: str) -> tuple[str, str]:
    """The folder before the first wildcard, and the pattern within it, which is empty if there is no wildcard."""
    found = _WILDCARD.search(text)
    if found is None:
        return text, ""
    start = text.rfind("/", 0, found.start()) + 1
    return text[:start] or ".", text[start:].rstrip("/")


def glob_matches(pattern: str, path: str) -> bool:
    """As in a shell, `*` stays within a folder and `**` crosses any number. A folder stands for all that it holds."""
    names = path.split("/")
    return any(_glob(pattern).match("/".join(names[:depth])) for depth in range(1, len(names) + 1))


def glob_enters(pattern: str, folder: str) -> bool:
    """Whether anything under the folder could match."""
    names = folder.strip("/").split("/")
    fixed_steps = list(takewhile(lambda step: step != "**", pattern.split("/")))[: len(names)]
    return not fixed_steps or glob_matches("/".join(fixed_steps), "/".join(names))


@cache
def _glob(pattern: str) -> re.Pattern[str]:
    """In the dialect of fsspec and the hub."""
    from fsspec.utils import glob_translate

    steps = [step if step == "**" else re.sub(r"\*+", "*", step) for step in pattern.split("/")]
    return re.compile(glob_translate("/".join(steps)))


def matching_filter(filters: Sequence[str], path: str) -> str | None:
    """The first entry of `include` or `exclude` that matches the path, one of its folders, or either's name."""
    return next((each for each in filters if _filter(each).match(f"/{path}/")), None)


@cache
def _filter(text: str) -> re.Pattern[str]:
    """In the dialect of `fnmatch`, in which `*` also crosses folders."""
    text = text.replace("\\", "/").removeprefix("./").rstrip("/")
    anchored = "/" in text and not text.startswith("**/")
    pattern = text.removeprefix("**/").lstrip("/").replace("/**/", "/*")
    return re.compile(fnmatch.translate(f"{'' if anchored else '*'}/{pattern}/*"), re.IGNORECASE)
