"""What the harvested and the imported sets of the `activations` section share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from sae_pipeline.config.datasets import Dataset
from sae_pipeline.config.fields import (
    Section,
)
from sae_pipeline.config.raw_files import RawFiles

StorageType = Literal["auto", "float16", "bfloat16", "float32"]


class SetSection(Section):
    """What every kind of set answers. A subclass also has `sites`, a mapping with each site's name as a key."""

    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in super().settings().items() if (key, value) != ("dtype", "auto")}

    def raw_files(self, root: Path, where: str) -> RawFiles | None:
        """The files that it imports."""
        return None

    def dataset_name(self) -> str | None:
        """The dataset that its rows come from."""
        return None

    def check_references(self, where: str, datasets: Mapping[str, Dataset]) -> None:
        pass

    @property
    def is_streamed(self) -> bool:
        return False

    def families(self) -> dict[str, dict[int, str]]:
        """For each site with a `*`, its name at each layer."""
        return {}

    def expanded(self, where: str) -> Self:
        """With one site for each layer."""
        return self
