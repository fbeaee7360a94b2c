"""A disk that misbehaves."""

import errno
import io
import os
from pathlib import Path


def fail_reads(monkeypatch, name, times=1):
    """That many openings of the file by a decoder give a stream whose reads fail. Hashing it is not affected."""
    left, plain_open = [times], Path.open

    class Failing(io.RawIOBase):
        def readable(self):
            return True

        seekable = readable

        def seek(self, *place):
            return 0

        def readinto(self, buffer):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def opening(path, *arguments, **options):
        if path.name != name or not left[0] or "w" in "".join(arguments[:1]):
            return plain_open(path, *arguments, **options)
        left[0] -= 1
        return io.BufferedReader(Failing())

    monkeypatch.setattr(Path, "open", opening)
