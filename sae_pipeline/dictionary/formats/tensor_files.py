"""Files of tensors: telling them from Git LFS pointers, and writing safetensors a block at a time.

The library's own writers want every tensor contiguous in host memory at once, and `save` copies them all again.
"""

import json
from pathlib import Path

import torch
from torch import Tensor

from sae_pipeline.errors import DataError

_BLOCK_BYTES = 1 << 24
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_TYPES = {torch.int64: "I64", torch.float64: "F64", torch.float32: "F32", torch.int32: "I32", torch.bfloat16: "BF16"}
_TYPES |= {torch.float16: "F16", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL"}


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """The widest types go first, which keeps every tensor aligned."""
    ordered = sorted(tensors.items(), key=lambda pair: (list(_TYPES).index(pair[1].dtype), pair[0]))
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in ordered:
        offsets = [end, end + tensor.nbytes]
        end += tensor.nbytes
        entries[name] = {"dtype": _TYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for rows in (torch.atleast_1d(tensor.detach()) for _, tensor in ordered if tensor.numel()):
            for block in rows.split(max(_BLOCK_BYTES * len(rows) // rows.nbytes, 1)):
                file.write(block.reshape(-1).contiguous().cpu().view(torch.uint8).numpy())


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise DataError(
                f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its repository, "
                "or give the checkpoint's hf:// URL."
            )
