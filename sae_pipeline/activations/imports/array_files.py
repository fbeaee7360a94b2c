"""Finding the array in a `.npy`, safetensors or headerless `name_N_D.npy` file."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.activations.storage.rows import STORED_AS, read_npy_header
from sae_pipeline.errors import DataError, first_line, suggest

_SAFETENSORS_TYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_NAMED_SHAPE = re.compile(r"_(\d+)_(\d+)\.npy$", re.IGNORECASE)


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str
    stored_as: str
    fortran: bool = False

    @property
    def maps_in_place(self) -> bool:
        return not self.fortran and self.stored_as == STORED_AS[self.dtype]

    def map(self) -> NDArray[Any]:
        return np.memmap(self.path, self.stored_as, "r", self.offset, self.shape, "F" if self.fortran else "C")


def find_array(path: Path, tensor: str | None) -> ArrayFile:
    if not path.is_file():
        raise DataError(f"{path} is not a file. Name one array file per site.")
    with path.open("rb") as file:
        head = file.read(9)
        file.seek(0)
        if head.startswith(b"\x93NUMPY"):
            array = _npy(path, file)
        elif named := _NAMED_SHAPE.search(path.name):
            array = ArrayFile(path, 0, (int(named[1]), int(named[2])), "float32", "<f4")
        elif head[8:] == b"{":
            array = _safetensors(path, file, tensor)
        else:
            raise DataError(
                f"{path} is neither .npy nor safetensors. If it is raw float32, name it <name>_<rows>_<width>.npy."
            )
    if len(array.shape) < 2 or 0 in array.shape:
        raise DataError(f"{path} has the shape {list(array.shape)}. Give [rows, width] or [items, positions, width].")
    size = path.stat().st_size
    needed = array.offset + math.prod(array.shape) * np.dtype(array.stored_as).itemsize
    if size < needed or (size > needed and not array.offset):
        raise DataError(
            f"{path} has {size:,} bytes, and its {'header' if array.offset else 'name'} says {list(array.shape)} of "
            f"{array.dtype}, which is {needed:,}. Copy it again if it is truncated, or correct its name."
        )
    return array


def _npy(path: Path, file: Any) -> ArrayFile:
    try:
        shape, fortran, dtype = read_npy_header(file)
    except Exception as error:  # the header is parsed as Python
        raise DataError(f"{path} has a damaged header ({first_line(error)}). Save it again.") from None
    if dtype.name not in STORED_AS:
        raise DataError(f"{path} holds {dtype}, not floats. Save it as float16 or float32.")
    return ArrayFile(path, file.tell(), shape, dtype.name, dtype.str, fortran)


def _safetensors(path: Path, file: Any, tensor: str | None) -> ArrayFile:
    length = int.from_bytes(file.read(8), "little")
    try:
        entries = json.loads(file.read(min(length, 100 << 20)))
    except ValueError:
        raise DataError(f"{path} has a damaged or truncated header. Copy it again.") from None
    entries.pop("__metadata__", None)
    if tensor is None and len(entries) == 1:
        (tensor,) = entries
    if tensor not in entries:
        raise DataError(
            f"{path}: name one of its tensors, as {{path: ..., tensor: ...}}. {suggest(tensor or '', entries)}"
        )
    entry = entries[tensor]
    dtype = _SAFETENSORS_TYPES.get(entry["dtype"])
    if dtype is None:
        raise DataError(f"{path}: {tensor} holds {entry['dtype']}, not floats. Save it as float16 or float32.")
    return ArrayFile(path, 8 + length + entry["data_offsets"][0], tuple(entry["shape"]), dtype, STORED_AS[dtype])
