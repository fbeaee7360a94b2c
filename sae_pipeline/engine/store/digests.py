"""Content hashes. All are 128-bit XXH3, which keeps up with a disk."""

import json
import os
from pathlib import Path
from typing import Any

import xxhash

_BLOCK = 1 << 18


def fingerprint(*parts: Any) -> str:
    """The hash of JSON values, whatever the order of their keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode())


def digest_bytes(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_file(path: str | Path) -> str:
    state = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK):
            state.update(block)
    return state.hexdigest()


def stamp(status: os.stat_result) -> list[int]:
    """What must change when a file does. It has ctime because `cp -p` and rsync keep mtime."""
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
