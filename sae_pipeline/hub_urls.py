"""A checkpoint on the Hugging Face hub: `hf://owner/repository[@revision][/folder]`."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sae_pipeline.errors import ConfigError, first_line

LAYOUTS = (
    ("sae_weights.safetensors", "cfg.json"),
    ("sae.safetensors", "cfg.json"),
    ("ae.pt", "config.json"),
    ("params.npz",),
)
"""A checkpoint's files, with the weights first: ours or SAELens's, sparsify's, dictionary_learning's, Gemma Scope's."""
LAYOUTS_IN_WORDS = ", or ".join(" and ".join(names) for names in LAYOUTS)
CHECKPOINT_FILES = {name for names in LAYOUTS for name in names}
_URL = re.compile(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*?))?/*")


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
        if not (found := _URL.fullmatch(text)):
            raise ConfigError(f"{where}: {text!r} names no repository. Write hf://owner/repository/folder.")
        return cls(found[1], found[2], without_file(found[3] or ""), where)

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
            raise ConfigError(
                f"{self.where}: the hub did not give {self.repository}: {first_line(error)}. "
                "Check the URL and the network, and log in if it is private."
            ) from error
        folder = Path(root, self.folder)
        if not any(all((folder / name).is_file() for name in names) for names in LAYOUTS):
            raise ConfigError(
                f"{self.where}: {self.repository} has no checkpoint in {self.folder or 'its top folder'}. "
                f"End the URL with a folder that holds {LAYOUTS_IN_WORDS}."
            )
        return folder
