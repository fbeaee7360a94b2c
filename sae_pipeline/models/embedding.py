"""How a sentence embedder turns a text into one vector, as the files of sentence-transformers state it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.errors import ConfigError

_MODES = ("mean", "cls", "lasttoken")
_MODE_OF_FLAG = {"cls_token": "cls", "mean_tokens": "mean"}
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_LONGEST_WINDOW = 2048
"""Some embedders take 32,768 tokens, whose attention would fill a laptop's memory."""


@dataclass(frozen=True)
class Embedding:
    mode: str
    """`mean` takes all tokens, also the special ones. `cls` takes the first, and `lasttoken` the last."""
    normalizes: bool
    window: int
    """The most tokens in one pass."""
    prompt: str
    lowers_case: bool
    head: list[int]
    tail: list[int]
    """These two stand around a text: the special tokens, and the prompt."""
    first_pooled: int
    """Some embedders leave their prompt out of the mean."""

    def framed(self, body: NDArray[np.int32], tokenizer: Callable[[], Any]) -> NDArray[np.int32]:
        """A text's tokens as the embedder takes them."""
        if not self.prompt and not self.lowers_case:
            return np.concatenate([self.head, body, self.tail]).astype(np.int32)
        # A prompt's last space becomes part of the text's first token.
        text = self.prompt + tokenizer().decode(body, clean_up_tokenization_spaces=False)
        return np.array(tokenizer()(text.lower() if self.lowers_case else text, verbose=False)["input_ids"], np.int32)


def read_embedding(model: Pretrained, prompt: str | None = None) -> Embedding | None:
    """None for a model that is no sentence embedder. `prompt` stands in for its own."""
    listing = model.file("modules.json")
    modules = json.loads(listing.read_bytes()) if listing else []
    folders = {each["type"].rpartition(".")[2]: each["path"] for each in modules}
    if "Pooling" not in folders:
        return None
    pooling = model.read_json(f"{folders['Pooling']}/config.json")
    if pooling is None:
        raise ConfigError(f"{model.where}: {model.name} lacks {folders['Pooling']}/config.json. Restore that file.")
    stated = model.read_json("sentence_bert_config.json") or {}
    tokenizer = model.tokenizer()
    positions = (model.read_json("config.json") or {}).get("max_position_embeddings", _LONGEST_WINDOW)
    prompt = _own_prompt(model) if prompt is None else prompt

    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    framed = tokenizer("a")["input_ids"]
    start = framed.index(bare[0])
    head = framed[:start] + tokenizer(prompt.rstrip(" "), add_special_tokens=False)["input_ids"]
    return Embedding(
        mode=_mode(pooling, model),
        normalizes="Normalize" in folders,
        window=min(stated.get("max_seq_length") or tokenizer.model_max_length, positions, _LONGEST_WINDOW),
        prompt=prompt,
        lowers_case=bool(stated.get("do_lower_case")),
        head=head,
        tail=framed[start + len(bare) :],
        first_pooled=len(head) if prompt and not pooling.get("include_prompt", True) else 0,
    )


def _mode(pooling: dict[str, Any], model: Pretrained) -> str:
    """Older files have a flag for each mode."""
    flags = [key.removeprefix("pooling_mode_") for key in pooling if key.startswith("pooling_mode_") and pooling[key]]
    stated = pooling.get("pooling_mode") or [_MODE_OF_FLAG.get(flag, flag) for flag in flags] or "mean"
    mode = stated if isinstance(stated, str) else " and ".join(stated)
    if mode not in _MODES:
        raise ConfigError(
            f"{model.where}: {model.name} pools by {mode}, which is not supported. "
            "Choose another embedder, or use `positions: tokens`."
        )
    return mode


def _own_prompt(model: Pretrained) -> str:
    """Its default one, or else the one for documents."""
    settings = model.read_json("config_sentence_transformers.json") or {}
    prompts = settings.get("prompts") or {}
    names = (settings.get("default_prompt_name"), *_DOCUMENT_PROMPTS)
    return str(next((prompts[name] for name in names if name in prompts), ""))
