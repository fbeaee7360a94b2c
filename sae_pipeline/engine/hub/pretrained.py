"""A Hugging Face folder or pinned hub revision, and how its tokenizer frames a window."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from sae_pipeline.engine.hub.errors import explained
from sae_pipeline.engine.hub.id_tokenizer import id_count, id_tokenizer, knows_only_ids
from sae_pipeline.errors import ConfigError

_HUB_ANSWER_SECONDS = 60
_UNREACHABLE = "The hub cannot be reached, and its cache lacks that. Run once more with the network."
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
)


@dataclass(frozen=True)
class Pretrained:
    location: str
    revision: str | None
    where: str
    """The key in the project file, for messages."""
    name: str = ""
    """As the project file has it."""

    @classmethod
    def of(cls, name: str, identity: str, folder: Path, where: str) -> Self:
        """`identity` is `name@commit` for a hub model, and a content hash for one in `folder`."""
        if "@" in identity:
            return cls(name, identity.rpartition("@")[2] or None, where, name)
        return cls(str(folder), None, where, name)

    def is_cut_off(self) -> bool:
        """The hub does not answer, so only what is cached can be had."""
        period = int(time.monotonic() // _HUB_ANSWER_SECONDS)
        return not Path(self.location).is_dir() and not _hub_answers(period)

    def load(self, loader: Any, **options: Any) -> Any:
        options["local_files_only"] = self.is_cut_off()
        # Or else weights in a .bin file make transformers ask an outside service to convert them.
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
        try:
            with quiet_transformers():
                return loader.from_pretrained(self.location, revision=self.revision, **options)
        except Exception as error:
            fix = _UNREACHABLE if options["local_files_only"] else "Check the name and its files."
            raise ConfigError(
                f"{self.where}: cannot load {self.location}: {explained(error, self.location, fix)}"
            ) from error

    def tokenizer(self) -> Any:
        """For a model without one, the tokenizer that writes each of its ids as a number."""
        from transformers import AutoTokenizer

        count = id_count(self.name)
        if count:
            return id_tokenizer(count)
        try:
            tokenizer = self.load(AutoTokenizer, trust_remote_code=False)
            if len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1:  # or transformers has made up an empty one
                return tokenizer
        except ConfigError:
            if self.is_cut_off() or self.file(*_TOKENIZER_FILES):
                raise
        if not self.file(*_TOKENIZER_FILES) and (count := (self.read_json("config.json") or {}).get("vocab_size")):
            return id_tokenizer(count)
        raise ConfigError(f"{self.where}: {self.location} has no tokenizer files. Name one that has.")

    def start_token(self, tokenizer: Any) -> int | None:
        """What the model's texts start with, for a tokenizer that names no BOS, as Qwen's do not.

        Its EOS is the wrong guess there: in a chat model that ends a turn, and not a document.
        """
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        if tokenizer.bos_token_id is not None or not special:
            return None
        config = self.cached_json("config.json") or {}
        stated = [config, config.get("text_config") or {}, self.cached_json("generation_config.json") or {}]
        candidates = [each.get("bos_token_id") for each in stated]
        candidates += [number for number, content in special.items() if content == "<|endoftext|>"]
        return next((number for number in candidates if isinstance(number, int) and number in special), None)

    def has_chat_template(self) -> bool:
        stated = (self.cached_json("tokenizer_config.json") or {}).get("chat_template")
        return bool(stated) or isinstance(self._look_up("chat_template.jinja"), Path)

    def file(self, *names: str) -> Path | None:
        """The first of these files that it has, or None. A request that fails is an error, never taken for that."""
        in_doubt = []
        for name in names:
            found = self._look_up(name)
            if isinstance(found, Path):
                return found
            in_doubt += [name] if found is _Absent.NOT_CACHED else []
        if in_doubt:
            raise ConfigError(f"{self.where}: cannot tell whether {self.location} has {in_doubt[0]}. {_UNREACHABLE}")
        return None

    def _look_up(self, name: str) -> "Path | _Absent":
        if Path(self.location).is_dir() or Path(self.location).is_absolute():
            path = Path(self.location, name)
            return path if path.is_file() else _Absent.FOR_CERTAIN
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        is_cut_off = self.is_cut_off()
        try:
            return Path(hf_hub_download(self.location, name, revision=self.revision, local_files_only=is_cut_off))
        except RemoteEntryNotFoundError:
            return _Absent.FOR_CERTAIN
        except Exception as error:  # the HTTP client has its own kinds
            if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                return _Absent.FOR_CERTAIN  # a mirror says no more than that
            if try_to_load_from_cache(self.location, name, revision=self.revision) is not None:
                return _Absent.FOR_CERTAIN  # the cache remembers that the file is not there
            if is_cut_off:
                return _Absent.NOT_CACHED
            why = explained(error, self.location, "Check the name and the network, then run again.")
            raise ConfigError(f"{self.where}: cannot get {name} of {self.location} from the hub: {why}") from error

    def read_json(self, *names: str) -> dict[str, Any] | None:
        """The first of these small JSON files that it has."""
        return self._parsed(self.file(*names))

    def cached_json(self, *names: str) -> dict[str, Any] | None:
        """The same for files that loading it has cached if it has them, so that their absence is no fault offline."""
        return self._parsed(next((found for found in map(self._look_up, names) if isinstance(found, Path)), None))

    def _parsed(self, path: Path | None) -> dict[str, Any] | None:
        try:
            return dict(json.loads(path.read_bytes())) if path else None
        except (ValueError, TypeError):
            raise ConfigError(f"{self.where}: {path} is not valid JSON. Restore that file.") from None


class _Absent(Enum):
    FOR_CERTAIN = auto()
    NOT_CACHED = auto()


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

    level = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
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
    def of(cls, tokenizer: Any, start: int | None = None) -> Self:
        """The tokenizer's own template. Where it adds nothing: its BOS in front, or else `start`, or else its EOS."""
        if knows_only_ids(tokenizer):
            return cls([], [], [], 0)
        bare = tokenizer("a", add_special_tokens=False)["input_ids"]
        framed = tokenizer("a")["input_ids"]
        first = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), 0)
        prefix = framed[:first]
        suffix = framed[first + len(bare) :]
        if not prefix and not suffix:
            choices = (tokenizer.bos_token_id, start, tokenizer.eos_token_id)
            prefix = [token for token in choices if token is not None][:1]
        special = set(tokenizer.all_special_ids)
        # A chat template's headers are special too, and are listed only among the added tokens.
        special |= {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        if tokenizer.unk_token_id not in (tokenizer.bos_token_id, tokenizer.eos_token_id):
            special.discard(tokenizer.unk_token_id)  # it stands for real text
        pad = next((token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token is not None), 0)
        return cls(prefix, suffix, sorted({*special, *prefix, *suffix}), pad)

    @property
    def size(self) -> int:
        return len(self.prefix) + len(self.suffix)

    def unframed(self, ids: NDArray[np.int32]) -> NDArray[np.int32]:
        """Without a BOS or the like that the text brought itself, so that it gets no second one."""
        while self.prefix and ids[: len(self.prefix)].tolist() == self.prefix:
            ids = ids[len(self.prefix) :]
        if self.suffix and ids[-len(self.suffix) :].tolist() == self.suffix:
            ids = ids[: -len(self.suffix)]
        return ids

    def windows(self, ids: NDArray[np.int32], room: int) -> list[NDArray[np.int32]]:
        """Each with up to `room` of the ids."""
        prefix = np.array(self.prefix, np.int32)
        suffix = np.array(self.suffix, np.int32)
        return [np.concatenate([prefix, ids[at : at + room], suffix]) for at in range(0, len(ids), room)]
