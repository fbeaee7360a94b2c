"""The two segment formats of rows: webdataset tars, and `.npy` files."""

import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from sae_pipeline.activations.storage.moments import Moments
from sae_pipeline.activations.storage.rows import Rows, npy_header, read_npy_header
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.appending import AppendedFile
from sae_pipeline.engine.store.segments import SegmentFormat, SegmentWriter

WHERE = "where.npy"
MOMENTS = "moments.npy"


def _in_blocks(size: int) -> int:
    return -(-size // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE


class TarFormat(SegmentFormat[Rows]):
    """One record per unit, named by its id, with the members `rows.npy` and `where.npy`."""

    data = "tar"

    def writer(self, folder: Path, split: int) -> SegmentWriter[Rows]:
        return _TarWriter(folder / self.data)

    def read(self, paths: dict[str, Path], offset: int, count: int) -> Rows:
        members = []
        with paths[self.data].open("rb") as file:
            for _ in Rows._fields:
                file.seek(offset + tarfile.BLOCKSIZE)
                shape, _, dtype = read_npy_header(file)
                members.append(np.empty(shape, dtype))
                file.readinto(members[-1].data.cast("B"))
                offset = _in_blocks(file.tell())
        return Rows(*members)


class _TarWriter(SegmentWriter[Rows]):
    """The bytes that webdataset's writer gives, without its three copies of each member."""

    def __init__(self, path: Path) -> None:
        self._name = path.name
        self._file = AppendedFile(path)

    def add(self, unit: bytes, payload: Rows) -> tuple[int, int]:
        offset = self.size
        for name, array in (("rows.npy", payload.values), (WHERE, payload.where)):
            header = npy_header(array.shape, array.dtype)
            member = tarfile.TarInfo(f"{unit.hex()}.{name}")
            member.size = len(header) + array.nbytes
            member.mode = 0o444
            member.uname = "sae"
            member.gname = "sae"
            self._file.write(member.tobuf(tarfile.USTAR_FORMAT) + header)
            self._file.write(np.ascontiguousarray(array).data)
            self._file.write(bytes(-member.size % tarfile.BLOCKSIZE))
        self.size = self._file.size
        return len(payload.values), offset

    def close(self) -> dict[str, Any]:
        end = 2 * tarfile.BLOCKSIZE
        self._file.write(bytes(end + -(self.size + end) % tarfile.RECORDSIZE))
        self.records = {self._name: self._file.close()}
        return {}


class NpyFormat(SegmentFormat[Rows]):
    """The rows of all units in one array, beside each row's place and the segment's moments."""

    data = "npy"

    def writer(self, folder: Path, split: int) -> SegmentWriter[Rows]:
        return _NpyWriter(folder)

    def read(self, paths: dict[str, Path], offset: int, count: int) -> Rows:
        return Rows(*(np.load(paths[suffix], mmap_mode="r")[offset : offset + count] for suffix in (self.data, WHERE)))


class _NpyWriter(SegmentWriter[Rows]):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = [(folder / suffix).open("wb") for suffix in (NpyFormat.data, WHERE)]
        self._moments = Moments.merge([])
        self._like: list[tuple[int, Any]] = []

    def add(self, unit: bytes, payload: Rows) -> tuple[int, int]:
        offset = int(self._moments.count)
        if not self._like:
            self._like = [(array.shape[1], array.dtype) for array in payload]
            self._write_headers()
        for file, array in zip(self._files, payload, strict=True):
            self.size += file.write(np.ascontiguousarray(array).data)
        earlier = [self._moments] if offset else []
        self._moments = Moments.merge([*earlier, Moments.of(payload.values)])
        return len(payload.values), offset

    def close(self) -> dict[str, Any]:
        self._write_headers()
        for file in self._files:
            file.close()
        durable.write_array(self._folder / MOMENTS, self._moments.to_array())
        return {}

    def _write_headers(self) -> None:
        for file, (width, dtype) in zip(self._files, self._like, strict=True):
            file.seek(0)
            file.write(npy_header((int(self._moments.count), width), dtype))
