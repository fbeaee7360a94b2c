"""A large file that is hashed as it is written, and reaches the disk while more is computed."""

import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

_SENT_AT_ONCE = 8 << 20


class AppendedFile:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._hash = xxhash.xxh3_128()
        self.size = self._sent = 0
        weakref.finalize(self, _abandon, self._file)

    def write(self, data: Any) -> None:
        self._hash.update(data)
        self.size += self._file.write(data)
        if self.size - self._sent >= _SENT_AT_ONCE and hasattr(os, "posix_fadvise"):
            # Linux starts writing such pages out, and keeps them. Else the final fsync would wait for all of them.
            os.posix_fadvise(self._file.fileno(), self._sent, self.size - self._sent, os.POSIX_FADV_DONTNEED)
            self._sent = self.size

    def close(self) -> dict[str, Any]:
        """Returns its record for a manifest."""
        self._file.close()
        return {"size": self.size, "digest": self._hash.hexdigest()}


def _abandon(file: Any) -> None:
    """After a failed build, whose disk may be full."""
    with suppress(OSError):
        file.close()
