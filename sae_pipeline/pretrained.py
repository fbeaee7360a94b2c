"""A Hugging Face folder or pinned hub revision, and how its tokenizer frames a window."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from sae_pipeline.errors import ConfigError, first_line

_HUB_ANSWER_SECONDS = 60


@dataclass(frozen=True)
class Pretrained:
    location: str
    revision: str | None
    where: str
    """The key in the project file, for messages."""

    @classmethod
    def of(cls, name: str, identity: str, folder: Path, where: str) -> Self:
        """`identity` is `name@commit` for a hub model, and a content hash for one in `folder`."""
        if "@" in identity:
            return cls(name, identity.rpartition("@")[2] or None, where)
        return cls(str(folder), None, where)

    def _only_cached(self) -> bool:
        period = int(time.monotonic() // _HUB_ANSWER_SECONDS)
        return not Path(self.location).is_dir() and not _hub_answers(period)

    def load(self, loader: Any, **options: Any) -> Any:
        options["local_files_only"] = self._only_cached()
        try:
            with quiet_transformers():
                return loader.from_pretrained(self.location, revision=self.revision, **options)
        except Exception as error:
            raise ConfigError(
                f"{self.where}: cannot load {self.location}: {first_line(error)}. Check the name and its files."
            ) from error

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = self.load(AutoTokenizer, trust_remote_code=False)
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:  # transformers makes up an empty one
            raise ConfigError(f"{self.where}: {self.location} has no tokenizer files. Name one that has.")
        return tokenizer

    def read_json(self, name: str) -> dict[str, Any] | None:
        """One of its small JSON files, if it has it."""
        path = Path(self.location, name)
        if not Path(self.location).is_dir():
            from huggingface_hub import hf_hub_download

            try:
                cached = self._only_cached()
                path = Path(hf_hub_download(self.location, name, revision=self.revision, local_files_only=cached))
            except Exception:  # the hub client raises many kinds for a file that is not there
                return None
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else None
        except (ValueError, TypeError):
            raise ConfigError(f"{self.where}: {path} is not valid JSON. Restore that file.") from None


@lru_cache(maxsize=1)
def _hub_answers(period: int) -> bool:
    """Its client would retry each file for about 23 seconds. One answer stands for the whole period."""
    from huggingface_hub import constants, get_session

    try:
        get_session().head(constants.ENDPOINT, timeout=10)
    except Exception:  # offline mode, and the HTTP client's own kinds
        return False
    return True


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its progress bars and notices would fill the run log. Missing weights are checked by the callers."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def vocabulary_digest(tokenizer: Any) -> str:
    """Equal for tokenizers whose ids mean the same."""
    added = tokenizer.get_added_vocab()
    entries = sorted((number, token) for token, number in tokenizer.get_vocab().items() if token not in added)
    return xxhash.xxh3_128_hexdigest(json.dumps(entries).encode())


@dataclass(frozen=True)
class Template:
    prefix: list[int]
    suffix: list[int]
    special_ids: list[int]
    pad_id: int

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        """The tokenizer's own template, or BOS (else EOS) in front where it adds nothing."""
        bare, framed = tokenizer("a", add_special_tokens=False)["input_ids"], tokenizer("a")["input_ids"]
        start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), 0)
        prefix, suffix = framed[:start], framed[start + len(bare) :]
        if not prefix and not suffix:
            prefix = [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None][:1]
        special = set(tokenizer.all_special_ids)
        if tokenizer.unk_token_id not in (tokenizer.bos_token_id, tokenizer.eos_token_id):
            special.discard(tokenizer.unk_token_id)  # it stands for real text
        pad = next((token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token is not None), 0)
        return cls(prefix, suffix, sorted({*special, *prefix, *suffix}), pad)

    @property
    def size(self) -> int:
        return len(self.prefix) + len(self.suffix)

    def windows(self, ids: Sequence[int], context: int) -> list[NDArray[np.int32]]:
        room = context - self.size
        return [
            np.array([*self.prefix, *ids[at : at + room], *self.suffix], np.int32) for at in range(0, len(ids), room)
        ]
