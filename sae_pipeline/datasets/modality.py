"""What differs between text, pictures and prompts, from the raw file to the model's input."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import Decoder
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.details import Details


class InputSpec(Protocol):
    """How a model wants its items."""

    @property
    def config(self) -> HarvestedSet: ...

    @property
    def text(self) -> dict[str, Any]: ...

    @property
    def resolution(self) -> int | None: ...


class Modality(ABC):
    version = "2"
    """Raise it when the same unit starts to give other items."""
    has_tokens = False
    """An item is a sequence of token ids, and a position is a token."""
    has_pictures = False
    noun = "texts"
    """What its items are called in metrics."""
    counted = "items"
    """What a cap counts."""
    sampled_bytes_multiple = 8
    """`plan` decodes this many times as many raw bytes as of text, to time a build."""
    most_examined_items: int | None = None
    """Caps the items that a feature's examples are taken from, where showing one is costly."""
    is_running_text = False
    """Its windows join up into documents."""
    probe_items = 3
    """To find a site's layout. No grid has three positions, so a batch of three shows which axis counts items."""
    precision_items = 4
    """To compare bfloat16 with float32."""
    batches_per_group = 1
    """Items are sorted by length within a group of batches."""
    input_dimensions = 1
    """Of one item that a user gives as an array."""

    @abstractmethod
    def decoder(self, config: Any, tokenizer: Pretrained | None, workers: int) -> Decoder:
        """`config` is this modality's kind of dataset."""

    @abstractmethod
    def parse(self, stored: NDArray[np.uint8], sizes: list[int]) -> Item:
        """From its bytes in a chunk: the size of each leaf, then the leaves."""

    @abstractmethod
    def present(self, item: Item) -> Any:
        """As `open_dataset` gives it."""

    @abstractmethod
    def collate(self, spec: InputSpec, items: Sequence[Item]) -> tuple[Any, Tensor | None]:
        """The model's input, and the lengths if it is padded."""

    @abstractmethod
    def batch_size(self, spec: InputSpec, on_gpu: bool) -> int: ...

    @abstractmethod
    def from_user(self, inputs: list[Any], spec: InputSpec, resize: str, tokenizer: Callable[[], Any]) -> list[Item]:
        """What is handed to an attached SAE, as a dataset would hold it."""

    def length(self, item: Item) -> int:
        """Items of unequal length need padding."""
        return 0

    def sizes(self, stored_bytes: NDArray[np.int64]) -> NDArray[np.int64]:
        """What items count towards a cap, from the bytes that each takes in a chunk: tokens, or else one."""
        return np.ones_like(stored_bytes)

    def most_in(self, raw_bytes: int) -> float:
        """The most that a piece of so many raw bytes can count towards a cap."""
        return 1

    def text_facts(self, dataset: Artifact) -> dict[str, Any]:
        """What a model must know of the dataset's tokens."""
        return {}

    def made_up_text_facts(self, context: int) -> dict[str, Any]:
        """The same, for running a model on `made_up_item`."""
        return {}

    def token_ids(self, item: Item) -> NDArray[np.int32]:
        return np.asarray(item)

    def tokens_at(self, item: Item, places: NDArray[np.int64]) -> Item:
        """An item of only those tokens."""
        return item[places]

    def roles(self, items: Sequence[Item], width: int) -> Tensor | None:
        """[items, width], for tokens that belong to turns."""
        return None

    def summary(self, items_at_limit: Iterable[Item], context: int) -> tuple[Details, list[str]]:
        """Details and warnings for the manifest, from the one-item units that have `context` tokens."""
        return Details(), []

    def made_up_item(self, spec: InputSpec) -> Item:
        return np.arange(spec.text.get("context", 8)).astype(np.uint8) % 100

    def shown(self, item: Item, spec: InputSpec) -> dict[str, Any]:
        """What a report shows of an item, beside its tokens."""
        return {}
