"""A file's bytes, decompressed, within limits that keep a small file from filling the memory or the day."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

import pyarrow

from sae_pipeline.config.suffixes import AUDIO, split_suffix
from sae_pipeline.datasets.decoder import BadFileError, bad_file
from sae_pipeline.engine.files.raw_file import RawFile
from sae_pipeline.engine.files.selection import is_litter

MAX_RECORD_BYTES = 64 << 20
MAX_EXPANSION = 500
TOO_LONG = f"is over the limit of {MAX_RECORD_BYTES >> 20} MiB for one record"
_STANDARD: dict[str, Any] = {".gz": gzip, ".gzip": gzip, ".bz2": bz2, ".xz": lzma, ".lzma": lzma}
_ARROW_CODECS = {".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".br": "brotli"}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, pyarrow.ArrowException)


def check_expansion(unpacked: int, packed: int) -> None:
    if unpacked > max(2 * MAX_RECORD_BYTES, MAX_EXPANSION * packed):
        raise BadFileError(f"it expands to over {MAX_EXPANSION} times its size, which is the limit; unpack it first")


@contextmanager
def opened(file: RawFile, verdict: str = "") -> Iterator[BinaryIO]:
    """Within the block, any library's complaint about the bytes becomes a `BadFileError`."""
    if file.form in AUDIO:
        raise BadFileError("it is audio, which is not supported")
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(file.open())
            if file.compression:
                unpacked = stack.enter_context(_unpacking(file, stream, stack))
                stream = io.BufferedReader(_Measured(unpacked, stream))
            yield stream
    except _DAMAGE as error:
        raise bad_file(error, verdict) from None


def _unpacking(file: RawFile, stream: BinaryIO, stack: ExitStack) -> Any:
    if file.compression in _STANDARD:
        return _STANDARD[file.compression].open(stream)
    if file.compression in _ARROW_CODECS:
        return pyarrow.CompressedInputStream(stream, _ARROW_CODECS[file.compression])
    archive = stack.enter_context(zipfile.ZipFile(stream))
    names = [name for name in archive.namelist() if not name.endswith("/") and not any(map(is_litter, name.split("/")))]
    if len(names) != 1 or split_suffix(names[0]) != (file.form, ""):
        raise BadFileError(f"it holds {', '.join(names[:3]) or 'nothing'}, not one file with its own suffix; unpack it")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise bad_file(error) from None


class _Measured(io.RawIOBase):
    def __init__(self, unpacked: Any, packed: BinaryIO) -> None:
        self._unpacked = unpacked
        self._packed = packed
        self._size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._unpacked.readinto(buffer)
        self._size += count
        check_expansion(self._size, self._packed.tell())
        return count
