"""The tokenizer of a model that has none, such as a board-game GPT. Each token is written as its number."""

import re
from typing import Any

_NAME = re.compile(r"(\d{1,8}) ids")
_SPACE = "\u2581"


def id_count(name: str) -> int | None:
    """For a `tokenizer` such as `61 ids`."""
    found = _NAME.fullmatch(name)
    return int(found[1]) if found else None


def id_tokenizer(count: int) -> Any:
    """It reads `19 26 3` as those ids, and has no special tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({f"{_SPACE}{number}": number for number in range(count)}))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.name_or_path = f"{count} ids"
    return tokenizer


def knows_only_ids(tokenizer: Any) -> bool:
    return id_count(str(tokenizer.name_or_path)) is not None
