"""A checkpoint on the Hugging Face hub: `hf://owner/repository[@revision][/folder]`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sae_pipeline.errors import ConfigError, first_line

CHECKPOINT_FILES = ("cfg.json", "sae_weights.safetensors", "sae.safetensors")
_URL = re.compile(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*?))?/*")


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
        return cls(found[1], found[2], found[3] or "", where)

    def commit(self) -> str:
        return self._file("cfg.json", self.revision).parents[len(Path(self.folder).parts)].name

    def download(self, commit: str) -> Path:
        """The local folder, with the weights under the name that the library behind `cfg.json` gives them."""
        config = self._file("cfg.json", commit)
        self._file("sae.safetensors" if b'"num_latents"' in config.read_bytes() else "sae_weights.safetensors", commit)
        return config.parent

    def _file(self, name: str, revision: str | None) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.repository, name, subfolder=self.folder or None, revision=revision))
        except Exception as error:  # the HTTP client has its own kinds
            raise ConfigError(
                f"{self.where}: the hub did not give {Path(self.folder, name)} of {self.repository}: "
                f"{first_line(error)}. Check the URL and the network, and log in if it is private."
            ) from error
