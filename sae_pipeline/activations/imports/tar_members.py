"""Reading activations from webdataset tars that another script wrote."""

import io
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from webdataset.tariterators import group_by_keys

from sae_pipeline.config.imported_sets import ShardSite
from sae_pipeline.errors import DataError, first_line


class Member(NamedTuple):
    name: str
    offset: int
    size: int

    def read(self, tar: Path) -> bytes:
        with tar.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def holds_site(file_name: str, site: ShardSite) -> bool:
    if site.module:
        return file_name == f"{site.module}.tar"
    return file_name != "images.tar"


def site_members(tar: Path, site: ShardSite) -> Iterator[Member]:
    """The member of each record that holds the site."""
    endings = [site.member.removeprefix(".")] if site.member else [site.signal]
    endings += [f"{endings[0]}.pth", f"{endings[0]}.npy"]
    count = 0
    for key, by_ending in _records(tar):
        tensors = [ending for ending in by_ending if f".{ending}".endswith((".npy", ".pth", ".pt"))]
        found = [ending for ending in endings if ending in tensors]
        if not found and not site.member and site.signal == "output" and len(tensors) == 1:
            found = [ending for ending in tensors if not ending.startswith("diff.")]
        if not found:
            raise DataError(
                f"{tar}: the record {key} has no {endings[0]} tensor, only {', '.join(by_ending)}. "
                "Set the site's `member` or `signal` to one of these."
            )
        count += 1
        yield by_ending[found[0]]
    if not count:
        raise DataError(f"{tar} holds no records. Remove it, or write it again.")


def _records(tar: Path) -> Iterator[tuple[str, dict[str, Member]]]:
    """Each record's key, and its members by their endings. Only the headers are read."""
    files = ({"fname": member.name, "data": member, "__url__": str(tar)} for member in _members(tar))
    try:
        for record in group_by_keys(files, lcase=False):
            yield record["__key__"], {ending: each for ending, each in record.items() if isinstance(each, Member)}
    except DataError:
        raise
    except ValueError as error:
        name = error.args[0].partition(": duplicate")[0]
        raise DataError(f"{tar} holds {name} twice in one record. Write it again, with one of them.") from None


def _members(tar: Path) -> list[Member]:
    """tarfile stops without an error where a tar is cut between records, so the end marker is checked too."""
    with tar.open("rb") as file:
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                files = [info for info in archive if info.isfile() and not Path(info.name).name.startswith(".")]
                file.seek(archive.offset)
            problem = "" if file.read(1024) == bytes(1024) else "it has no end marker"
        except tarfile.TarError as error:
            problem = first_line(error)
    if problem:
        raise DataError(f"{tar} is truncated, or is no uncompressed tar: {problem}. Copy or write it again.")
    return [Member(info.name, info.offset_data, info.size) for info in files]


def member_rows(data: bytes, where_from: str, channel_axis: int | None) -> tuple[Tensor, np.ndarray]:
    """The rows [n, width], and each one's item, position and step [n, 3]."""
    tensor = _load(data, where_from)
    shape = list(tensor.shape)
    if not 2 <= len(shape) <= 5 or not tensor.numel() or not tensor.is_floating_point():
        raise DataError(f"{where_from} is {tensor.dtype} of shape {shape}. Give floats in two to five dimensions.")
    axis = {2: 1, 5: 2}.get(len(shape)) if channel_axis is None else channel_axis
    if axis is None or not -len(shape) <= axis < len(shape):
        raise DataError(f"{where_from} has the shape {shape}. Set the site's `channel_axis` to the axis that is a row.")
    moved = tensor.movedim(axis, -1)
    items = 1 if axis % len(shape) == 0 and len(shape) > 2 else len(moved)
    steps = moved.shape[1] if len(shape) == 5 and axis % 5 > 1 else 1
    rows = moved.reshape(-1, moved.shape[-1])
    item, step, position = np.unravel_index(np.arange(len(rows)), (items, steps, len(rows) // items // steps))
    return rows, np.stack([item, position, step if len(shape) == 5 else step - 1], 1).astype(np.int32)


def _load(data: bytes, where_from: str) -> Tensor:
    try:
        if data.startswith(b"\x93NUMPY"):
            array = np.load(io.BytesIO(data), allow_pickle=False)
            return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
        value = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling fails in many ways
        raise DataError(
            f"{where_from} is damaged, or holds more than tensors, and is not loaded ({type(error).__name__}). "
            "Save it again as a plain tensor."
        ) from None
    if not isinstance(value, Tensor):
        raise DataError(
            f"{where_from} holds a {type(value).__name__}, not one tensor. Save it again as a plain tensor."
        )
    return value.detach()
