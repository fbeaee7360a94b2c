"""File operations that a crash cannot leave half done."""

import errno
import io
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def sync(path: Path) -> None:
    """Flushes a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sibling(path: Path) -> Path:
    """A new hidden name beside `path`, from which a rename is atomic."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=1) + "\n").encode())


def write_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = sibling(path)
    try:
        temporary.write_bytes(content)
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_array(path: Path, array: NDArray[Any]) -> None:
    """Through Python's own writes, since NumPy's drop the error number of a full disk."""
    stream = io.BytesIO()
    np.save(stream, array)
    path.write_bytes(stream.getbuffer())


def read_json(path: Path) -> Any:
    """The file's value, or None if it is absent or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def link(existing: Path, target: Path) -> None:
    """A hard link, or a copy on file systems without them."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(existing, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP):
            raise
        shutil.copyfile(existing, target)
        sync(target)


def remove(path: Path) -> None:
    """For scratch that the caller has made itself. `removal` deletes what people may have added files to."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
