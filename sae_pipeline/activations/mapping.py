"""Read-only file mappings through libc. Python's own keep a descriptor open each, and hold the GIL while advising."""

import ctypes
import mmap
import os
import weakref
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_array(file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int) -> NDArray[Any]:
    """It stays valid after the file is closed or deleted, until the last view of it is gone."""
    size = os.fstat(file.fileno()).st_size
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
    memory: Any = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False  # threads may still be reading at exit
    array: NDArray[Any] = np.ndarray(shape, dtype, memory, offset)
    array.flags.writeable = False
    return array


def will_need(rows: NDArray[Any]) -> None:
    """Asks the system to start fetching a contiguous part of a mapped array."""
    within_page = rows.ctypes.data % mmap.PAGESIZE
    _libc.madvise(rows.ctypes.data - within_page, rows.nbytes + within_page, mmap.MADV_WILLNEED)
