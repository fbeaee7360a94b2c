"""The interface of a model under study."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.datasets.modalities import MODALITIES
from sae_pipeline.datasets.modality import Modality
from sae_pipeline.engine.hardware import device_memory
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.errors import ConfigError, suggest
from sae_pipeline.models.embedding import Embedding


@dataclass(frozen=True)
class ModelSpec:
    """Everything needed to load a model and feed it."""

    config: HarvestedSet
    identity: str
    root: Path
    where: str
    kind: str
    """Of the dataset."""
    text: dict[str, Any]
    """A text dataset's context, special tokens and vocabulary."""
    resolution: int | None = None
    leased: tuple[str, ...] = ()
    """The devices that a `device_map` may use."""
    weightless: bool = False
    """Zeros stand in for a pretrained model's weights, which is enough to find shapes."""
    pixel_map: list[list[float]] | None = None
    """Where an image model's preprocessor does more than its mean and deviation say: see `pixels.pixel_map`."""

    @property
    def modality(self) -> Modality:
        return MODALITIES[self.kind]

    @property
    def takes_documents(self) -> bool:
        return self.config.takes_documents(self.kind)

    @property
    def embedding(self) -> Embedding | None:
        """Set where the rows are pooled by a sentence embedder."""
        return Embedding(**self.text["embedding"]) if "embedding" in self.text else None

    @property
    def normalizes(self) -> bool:
        """Whether a pooled row is scaled to length one."""
        return bool(self.embedding and self.embedding.normalizes)

    @property
    def pretrained(self) -> Pretrained:
        name = self.config.model
        return Pretrained.of(name, self.identity, resolve_path(self.root, name), f"{self.where}.model")

    def placement(self) -> dict[str, Any]:
        """`device_map` and `max_memory`, with the leased GPUs, in order, in place of those that they name."""
        device_map = self.config.device_map
        limits = self.config.memory_limits
        if not self.leased:
            return {"device_map": device_map, "max_memory": limits}
        gpus = [int(name.removeprefix("cuda:")) for name in self.leased if name.startswith("cuda:")]

        def moved(named: Iterable[Any]) -> dict[Any, Any]:
            numbers = {each: int(text) for each in named if (text := str(each).removeprefix("cuda:")).isdigit()}
            places = dict(zip(sorted(set(numbers.values())), gpus, strict=False))
            return {each: places.get(number, "cpu") for each, number in numbers.items()}

        if isinstance(device_map, dict):
            places = moved(device_map.values())
            return {
                "device_map": {name: places.get(each, each) for name, each in device_map.items()},
                "max_memory": None,
            }
        if limits:
            places = moved(limits)
            limits = {places.get(each, each): size for each, size in limits.items() if places.get(each) != "cpu"}
        else:
            limits = {**{number: device_memory(f"cuda:{number}") for number in gpus}, "cpu": device_memory("cpu")}
        return {"device_map": device_map, "max_memory": limits}

    def pretrained_tokenizer(self) -> Pretrained:
        name = self.text["tokenizer"]
        return Pretrained.of(name, self.text["tokenizer_identity"], resolve_path(self.root, name), self.where)


@dataclass
class Items:
    """A batch of windows, images or prompts."""

    inputs: Any
    """Token ids [B, L] padded on the right, uint8 images [B, 3, size, size], or strings."""
    seeds: list[int]
    """One per item, from its content, so that noise and samples do not depend on the batch."""
    lengths: Tensor | None = None
    roles: Tensor | None = None

    def __len__(self) -> int:
        return len(self.seeds)

    @property
    def attention_mask(self) -> Tensor:
        assert self.lengths is not None
        return torch.from_numpy(np.arange(self.inputs.shape[1]) < self.lengths.numpy()[:, None])

    @classmethod
    def of(cls, spec: ModelSpec, items: Sequence[Any], seeds: list[int]) -> Self:
        """From items as a dataset stores them."""
        inputs, lengths = spec.modality.collate(spec, items)
        return cls(inputs, seeds, lengths, None if lengths is None else spec.modality.roles(items, inputs.shape[1]))


class ModelAdapter(ABC):
    module: nn.Module
    calls: Sequence[int] = (0,)
    """Which calls of a site's module give rows, within one `run`."""
    timesteps: Sequence[int] = (-1,)
    """Of the last `run`. Each item gives rows once per entry."""
    predicts_tokens = False
    class_is_last = False
    """With causal attention, only the last token has seen the whole window."""
    accepts_padding = True
    longest: int | None = None
    """The most tokens that it takes at once."""
    widens = False
    """Its weights are in half precision, and its runs compute in float32."""
    name_prefix = ""
    """A prefix that users may add to module names, or leave off."""

    def __init__(
        self, spec: ModelSpec, device: str, dtype: torch.dtype | None, module: nn.Module | None = None
    ) -> None:
        """`module` is the caller's own copy of the model, to be run as it is in place of loading one."""
        self.spec = spec
        self.device = device
        self.dtype = dtype or torch.float32
        self.keeps_own_dtype = dtype is None

    @abstractmethod
    def run(self, items: Items) -> Tensor:
        """The whole forward pass."""

    def arrange(self, captured: list[Tensor], items: int) -> Tensor:
        """[items, timesteps, positions, width], from one [n, positions, width] per wanted call."""
        return captured[0].reshape(items, len(self.timesteps), -1, captured[0].shape[-1])

    def signal_mask(self, allowed: Tensor, batch: int) -> Tensor:
        """From the positions allowed in each item, those of a site's signal, which has `batch` entries."""
        return allowed.repeat_interleave(len(self.timesteps), 0)

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    def patch_size(self) -> int | None:
        return None

    def offload_folder(self) -> str:
        """For weights that `device_map` puts on the disk. It goes when the model does."""
        self._offload = tempfile.TemporaryDirectory(prefix="sae-offload-")
        return self._offload.name

    def find(self, name: str) -> nn.Module:
        return find_module(self.module, name, self.name_prefix, f"{self.spec.where}.sites: {self.spec.config.model}")

    def pixels(self, items: Items, mean: Sequence[float], std: Sequence[float]) -> Tensor:
        """Images in [0, 1], normalized by the project's mean and deviation or else the given ones."""
        config = self.spec.config
        if self.spec.pixel_map:
            terms = torch.tensor(self.spec.pixel_map, device=self.device)
            mapped = torch.einsum("oc,bchw->bohw", terms[:, :3], items.inputs.to(self.device) / 255)
            return (mapped + terms[:, 3, None, None]).to(self.dtype)
        centre, spread = torch.tensor([config.image_mean or mean, config.image_std or std], device=self.device)
        normalized: Tensor = (items.inputs.to(self.device) / 255 - centre[:, None, None]) / spread[:, None, None]
        return normalized.to(self.dtype)


def find_module(root: nn.Module, name: str, prefix: str, owner: str) -> nn.Module:
    modules: dict[str, nn.Module] = dict(root.named_modules(remove_duplicate=False))
    # A multimodal model's text layers are known both with and without `language_model`.
    bare = name.removeprefix(f"{prefix}.")
    inner = bare.removeprefix("language_model.")
    nested = (f"{prefix}.language_model.{inner}", f"language_model.{inner}", f"{prefix}.{inner}")
    for candidate in (name, bare, f"{prefix}.{name}", *nested):
        if candidate in modules:
            return modules[candidate]
    raise ConfigError(
        f"{owner} has no module {name!r}. {suggest(name, filter(None, modules), most=5)} "
        "`sae-pipeline sites` lists them all."
    )
