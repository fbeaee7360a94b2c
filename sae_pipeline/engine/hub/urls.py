"""URLs of the Hugging Face hub, and checkpoints there: `hf://owner/repository[@revision][/folder]`."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

from sae_pipeline.engine.hub.errors import explained
from sae_pipeline.engine.hub.layouts import (
    CHECKPOINT_FILES,
    CROSS_LAYER_FILES,
    SET_CONFIG,
    SetLayer,
    sparsify_run_config,
    why_no_checkpoint,
    without_file,
)
from sae_pipeline.errors import ConfigError

SAELENS = "saelens:"
"""It starts the name of a dictionary in SAELens's list: `saelens:RELEASE/SAE_ID`."""
_ADDRESS = re.compile(
    r"hf://(?!buckets/)(?:(?P<kind>dataset|space)s/)?(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr/\d+|convert/\w+)|[^/]+))?(?P<rest>/.*)?"
)


class HubAddress(NamedTuple):
    """Any `hf://` URL of a repository, split as the hub's own client splits it."""

    kind: str | None
    """`dataset` or `space`. None for a model."""
    name: str
    revision: str | None
    """As it is written. It may be `refs/pr/3`, and any other slash in it is `%2F`."""
    rest: str
    """Empty, or a path with a slash in front."""

    @classmethod
    def parse(cls, text: str) -> "HubAddress | None":
        found = _ADDRESS.fullmatch(text)
        if not found:
            return None
        return cls(found["kind"], found["name"], found["revision"], found["rest"] or "")

    @property
    def repository(self) -> str:
        """As in the address of its page."""
        return f"{self.kind}s/{self.name}" if self.kind else self.name


def is_published(location: str) -> bool:
    """Whether a checkpoint is named by something else than a path."""
    return location.startswith(("hf://", SAELENS))


@dataclass(frozen=True)
class HubUrl:
    repository: str
    revision: str | None
    folder: str
    where: str
    """The key in the project file, for messages."""

    @classmethod
    def parse(cls, text: str, where: str) -> Self | None:
        """None for what is no `hf://` URL."""
        if not text.startswith("hf://"):
            return None
        address = HubAddress.parse(text)
        if not address or address.kind:
            raise ConfigError(f"{where}: {text!r} names no model's repository. Write hf://owner/repository/folder.")
        revision = address.revision and unquote(address.revision)
        return cls(address.name, revision, without_file(address.rest.strip("/")), where)

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://{self.repository}{revision}/{self.folder}".rstrip("/")

    def commit(self) -> str:
        return self.download(self.revision).parts[-1 - len(Path(self.folder).parts)]

    def download(self, revision: str | None) -> Path:
        """The local folder. Without the network, it is that of an earlier download."""
        folder = Path(self.folder)
        wanted = [folder / name for name in (*CHECKPOINT_FILES, SET_CONFIG)]
        wanted += [sparsify_run_config(folder), folder.parent / SET_CONFIG, Path(f"{folder}.safetensors")]
        by_layer = [f"{glob.escape(str(folder))}/{name}".removeprefix("./") for name in CROSS_LAYER_FILES]
        local = self.fetch(wanted, revision, also=by_layer) / folder
        if (layer := SetLayer.at(local)) and not layer.weights():  # only the set's config says where its file is
            self.fetch([folder.parent / layer.entry], revision)
        if why := why_no_checkpoint(local, str(self)):
            raise ConfigError(f"{self.where}: {why}")
        return local

    def fetch(self, files: list[Path], revision: str | None, also: Sequence[str] = ()) -> Path:
        """Downloads those of the files that exist, and what `also` has patterns for. Returns the local top folder."""
        from huggingface_hub import snapshot_download

        patterns = [*(glob.escape(file.as_posix()) for file in files), *also]
        try:
            return Path(snapshot_download(self.repository, revision=revision, allow_patterns=patterns))
        except Exception as error:  # the HTTP client has its own kinds
            why = explained(error, self.repository, "Check the URL and the network.")
            raise ConfigError(f"{self.where}: the hub did not give {self.repository}: {why}") from error
