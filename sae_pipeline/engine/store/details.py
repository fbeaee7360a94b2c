"""Typed records of the facts that only one kind of asset has. They are stored under `details` in its manifest."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.manifest import Manifest


class Details(BaseModel):
    """A manifest may hold several records, which share no field. A default is for what it need not hold."""

    model_config = ConfigDict(frozen=True, populate_by_name=True, defer_build=True)

    @classmethod
    def of(cls, version: Artifact | Manifest) -> Self:
        return cls.model_validate(version.details)

    def stored(self) -> dict[str, Any]:
        """The fields that were given a value."""
        return self.model_dump(exclude_unset=True, exclude_none=True, by_alias=True)

    def add_to(self, manifest: Manifest) -> None:
        manifest.details |= self.stored()


class Measured(Details):
    """Of an SAE, an evaluation or a report."""

    metrics: dict[str, Any]
