"""URLs of the Hugging Face hub, and checkpoints there: `hf://owner/repository[@revision][/folder]`."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

from sae_pipeline.engine.hub.errors import explained
from sae_pipeline.errors import ConfigError

LAYOUTS = (
    ("sae_weights.safetensors", "cfg.json"),
    ("sae.safetensors", "cfg.json"),
    ("ae.pt", "config.json"),
    ("params.npz",),
)
"""A checkpoint's files, with the weights first: ours or SAELens's, sparsify's, dictionary_learning's, Gemma Scope's."""
LAYOUTS_IN_WORDS = ", or ".join(" and ".join(names) for names in LAYOUTS)
CHECKPOINT_FILES = {name for names in LAYOUTS for name in names}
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


def without_file(location: str) -> str:
    """People also name a checkpoint by one of its files."""
    folder, _, name = location.rpartition("/")
    return folder if name in CHECKPOINT_FILES else location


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

    def commit(self) -> str:
        return self.download(self.revision).parts[-1 - len(Path(self.folder).parts)]

    def download(self, revision: str | None) -> Path:
        """The local folder. Without the network, it is that of an earlier download."""
        from huggingface_hub import snapshot_download

        wanted = [Path(self.folder, name).as_posix() for name in CHECKPOINT_FILES]
        wanted.append(Path(self.folder).with_name("config.json").as_posix() if self.folder else "")  # sparsify's run
        try:
            root = snapshot_download(self.repository, revision=revision, allow_patterns=list(map(glob.escape, wanted)))
        except Exception as error:  # the HTTP client has its own kinds
            why = explained(error, self.repository, "Check the URL and the network.")
            raise ConfigError(f"{self.where}: the hub did not give {self.repository}: {why}") from error
        folder = Path(root, self.folder)
        if not any(all((folder / name).is_file() for name in names) for names in LAYOUTS):
            raise ConfigError(
                f"{self.where}: {self.repository} has no checkpoint in {self.folder or 'its top folder'}. "
                f"End the URL with a folder that holds {LAYOUTS_IN_WORDS}."
            )
        return folder
