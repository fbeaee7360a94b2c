"""What the manifests of `shards/<set>` and `memmaps/<set>/<site>` say. It imports no torch."""

from typing import Any, NamedTuple

from pydantic import Field

from sae_pipeline.engine.store.details import Details


def item_size(dtype: str) -> int:
    return {"float64": 8, "float32": 4}.get(dtype, 2)


class SiteSize(NamedTuple):
    width: int
    round_bytes: int = 0
    model_bytes: int = 0
    """Both are for a streamed site."""


class RowFormat(Details):
    width: int
    dtype: str
    stream: dict[str, Any] | None = None
    """The record of a `Stream`, where the stored training rows are only a sample."""

    def size(self) -> SiteSize:
        """What training on these rows holds in memory."""
        if not self.stream:
            return SiteSize(self.width)
        items = self.stream["items"]
        round_rows = self.stream["rows"] * min(self.stream["round_items"], items) // items
        round_bytes = max(round_rows, 1) * self.width * item_size(self.dtype)
        return SiteSize(self.width, round_bytes, self.stream["model_bytes"])


class SiteRows(RowFormat):
    """A site's rows, as they are stored or as `plan` expects them."""

    counts: dict[str, int]
    """By split."""


class SiteDetails(SiteRows):
    producer: str = Field(validation_alias="recipe", serialization_alias="recipe")
    source: dict[str, Any]
    """The record of its `Provenance`."""


class SetDetails(Details):
    sites: dict[str, SiteDetails]
    folders: Any = None
    """Where imported tars lie, as the project file says it."""


class MemmapDetails(RowFormat):
    source: dict[str, Any]
    """The record of its `Provenance`."""
    scale: float
    """What brings the training rows to unit variance."""
    repeated_row: str | None = None
    """Describes a row that makes up much of the data."""
    normalized: bool = False
    """An imported array's rows are marked as normalized already."""
