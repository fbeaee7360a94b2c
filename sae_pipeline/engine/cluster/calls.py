"""A step's call for other machines, which `sae-pipeline join` answers.

It is a file in the store that the step holds locked, so the call of a step that was killed counts for nothing.
"""

import fcntl
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.manifest import check_format
from sae_pipeline.engine.store.store import Store

FORMAT = 1
_FAILURE = ".failure"


class Call(BaseModel):
    format: int = FORMAT
    kind: Literal["training", "part"]
    keys: list[str]
    """The assets that it is for."""
    nodes: int
    task: dict[str, Any] = {}
    """What that kind of work needs to know."""


@contextmanager
def calling(store: Store, call: Call) -> Iterator[Path]:
    """The call is open for as long as the block lasts. Gives its file."""
    for left in _folder(store).glob("[!.]*"):
        if not is_held(left.with_suffix(".json")):
            left.unlink(missing_ok=True)
    file = _folder(store) / f"{secrets.token_hex(8)}.json"
    with holding(file, call.model_dump_json()):
        try:
            yield file
        finally:
            file.unlink(missing_ok=True)
            file.with_suffix(_FAILURE).unlink(missing_ok=True)


def open_calls(store: Store) -> Iterator[tuple[Path, Call]]:
    for file in filter(is_held, sorted(_folder(store).glob("*.json"))):
        found = durable.read_json(file)
        if found:
            check_format(found["format"], FORMAT, file)
            yield file, Call.model_validate(found)


def report_failure(call: Path, message: str) -> None:
    """For a machine that has answered the call."""
    if is_held(call):
        durable.write_json(call.with_suffix(_FAILURE), message)


def reported_failure(call: Path) -> str | None:
    message: str | None = durable.read_json(call.with_suffix(_FAILURE))
    return message


def _folder(store: Store) -> Path:
    return store.root / ".calls"


@contextmanager
def holding(path: Path, text: str = "") -> Iterator[None]:
    """Writes a file that is locked from the moment that it appears, until the block or the process ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = durable.sibling(path)
    with temporary.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(text)
        file.flush()
        durable.sync(temporary)
        temporary.replace(path)
        yield


def is_held(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
