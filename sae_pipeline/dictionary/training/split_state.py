"""The state of a split dictionary, saved and loaded through `torch.distributed.checkpoint`.

That library works out which stretch of which file each rank needs, so a run resumes on any number of ranks. Its own
files are pickles, so here each rank's is a safetensors file whose header says where its tensors lie in the whole.
"""

import json
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.futures import Future

from sae_pipeline.dictionary.formats.tensor_files import write_tensors
from sae_pipeline.dictionary.split import Split
from sae_pipeline.dictionary.training.state import State

_PLACES = "places"


def save_part(state: State, split: Split, file: Path) -> None:
    """Every rank calls it, each with its own file. What they all hold goes into the first's."""
    tensors = _distributed(state, split)
    if split.ranks.number:
        tensors = {name: tensors[name] for name in state.latent_axes}
    try:
        save(tensors, storage_writer=_Writer(file))
    except CheckpointException as error:  # which is no `Exception`, and wraps what a rank raised
        raise next(iter(error.failures.values()))[0] from None


def load_part(state: State, split: Split, files: Sequence[Path]) -> None:
    """From the files of any number of ranks, or the one file of a dictionary that was not split."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        load(_distributed(state, split), storage_reader=_Reader(files), no_dist=True)


def _distributed(state: State, split: Split) -> dict[str, Tensor]:
    tensors = dict(state.tensors)
    for name, axis in () if split.is_whole else state.latent_axes.items():
        part = tensors[name]
        whole = torch.empty([*part.shape[:axis], split.latents, *part.shape[axis + 1 :]], device="meta")
        mesh = _mesh(part.device.type)
        tensors[name] = DTensor.from_local(part, mesh, [Shard(axis)], shape=whole.shape, stride=whole.stride())
    return tensors


@cache
def _mesh(device_type: str) -> DeviceMesh:
    world: Any = torch.distributed.group.WORLD
    return DeviceMesh.from_group(world, device_type)


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class _NoSetUp:
    """The steps of a storage that these two have no use for."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _Writer(_NoSetUp, StorageWriter):
    def __init__(self, file: Path) -> None:
        self._file = file

    def set_up_storage_writer(self, is_coordinator: bool, *arguments: Any, **keywords: Any) -> None:
        pass

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        tensors: dict[str, Any] = {item.index.fqn: planner.resolve_data(item) for item in plan.items}
        places = {
            item.index.fqn: {"offsets": item.tensor_data.chunk.offsets, "whole": item.tensor_data.size}
            for item in plan.items
            if item.tensor_data
        }
        write_tensors(self._file, tensors, {_PLACES: json.dumps(places)})
        return _done([WriteResult(item.index, tensors[item.index.fqn].nbytes, None) for item in plan.items])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        pass


class _Reader(_NoSetUp, StorageReader):
    def __init__(self, files: Sequence[Path]) -> None:
        self._files = files
        self._chunks: dict[tuple[str, torch.Size | None], Tensor] = {}
        """By name and offsets. They are mapped, so only what is used is read."""

    def read_metadata(self, *arguments: Any, **keywords: Any) -> Metadata:
        found: dict[str, Any] = {}
        for file in self._files:
            with safe_open(file, "pt") as opened:
                places = json.loads((opened.metadata() or {}).get(_PLACES, "{}"))
            for name, tensor in load_file(file).items():
                place = places.get(name, {"offsets": [0] * tensor.ndim, "whole": tensor.shape})
                offsets = torch.Size(place["offsets"])
                whole = TensorStorageMetadata(TensorProperties(tensor.dtype), torch.Size(place["whole"]), [])
                found.setdefault(name, whole).chunks.append(ChunkStorageMetadata(offsets, tensor.shape))
                self._chunks[name, offsets] = tensor
        return Metadata(found)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *arguments: Any, **keywords: Any) -> None:
        pass

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for item in plan.items:
            stored = self._chunks[item.storage_index.fqn, item.storage_index.offset]
            for axis, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                stored = stored.narrow(axis, start, length)
            target = planner.resolve_tensor(item).detach()
            target.copy_(stored)
            planner.commit_tensor(item, target)
        return _done(None)
