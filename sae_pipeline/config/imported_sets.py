"""Sets of rows that were computed elsewhere: tars and arrays."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from sae_pipeline.config.fields import (
    Axis,
    Holdout,
    Name,
    OneOrMany,
    Section,
    Text,
)
from sae_pipeline.config.paths import labelled_paths, resolve_path
from sae_pipeline.config.raw_files import RawFiles
from sae_pipeline.config.set_section import SetSection, StorageType


class ShardSite(Section):
    module: Text | None = None
    """Reads `<module>.tar` in each run folder. Every tar is read when unset."""
    signal: Literal["output", "diff"] = "output"
    """The SDXL-Unbox member to read."""
    member: Text | None = None
    """The ending of the members to read, such as `acts.npy`, in place of `signal`."""
    channel_axis: Axis | None = None
    """The axis that becomes a row. Needed for members of three or four dimensions."""

    @model_validator(mode="before")
    @classmethod
    def _from_module_name(cls, data: Any) -> Any:
        if not isinstance(data, str | int | float):
            return data
        return {"module": data}


class ShardSet(SetSection):
    OUTSIDE_RESULT = frozenset({"shards"})

    shards: Annotated[list[Text], OneOrMany, Field(min_length=1)]
    """Run folders, or single tars."""
    sites: Annotated[dict[Name, ShardSite], Field(min_length=1)]
    """Which tars and members hold each site."""
    dtype: StorageType = "auto"
    """What rows are stored as. `auto` takes for each site the smallest type that holds its rows."""
    val_fraction: Holdout = 0.05
    """The share of records held out."""

    def raw_files(self, root: Path, where: str) -> RawFiles:
        tars = sorted({f"{site.module}.tar" for site in self.sites.values()})
        named = all(site.module for site in self.sites.values())
        accepts = tars.__contains__ if named else lambda file: file.lower().endswith(".tar")
        roots = labelled_paths(root, self.shards)
        wanted = ", ".join(tars) if named else ".tar"
        return RawFiles(f"{where}.shards", roots, accepts, wanted, "shards", self.shards)


class ArraySource(Section):
    OUTSIDE_RESULT = frozenset({"path"})

    path: Text
    """A `.npy`, safetensors or headerless `name_N_D.npy` file."""
    tensor: Text | None = None
    """Which tensor of a safetensors file that holds several."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, data: Any) -> Any:
        if not isinstance(data, str | int | float):
            return data
        return {"path": data}


class ArraySet(SetSection):
    OUTSIDE_RESULT = frozenset({"arrays"})

    arrays: Annotated[dict[Name, ArraySource], Field(min_length=1)]
    """One file per site."""
    normalized: bool = False
    """The rows are already normalized, so SAEs take them as they are."""
    val_fraction: Holdout = 0.05
    """The share of row blocks held out."""

    @property
    def sites(self) -> dict[str, ArraySource]:
        return self.arrays

    def raw_files(self, root: Path, where: str) -> RawFiles:
        paths = {site: array.path for site, array in self.arrays.items()}
        roots = {site: resolve_path(root, path) for site, path in paths.items()}
        return RawFiles(
            where=f"{where}.arrays",
            roots=roots,
            accepts=lambda file: False,  # each root is one file, so nothing within a folder is wanted
            wanted="array",
            kind="arrays",
            as_written=paths,
        )
