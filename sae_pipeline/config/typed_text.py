"""Reading a small file of a person's own words, in which a wrong guess at the encoding would go unseen."""

import json
from pathlib import Path
from typing import NamedTuple

from sae_pipeline.config.yaml_reader import read_bytes
from sae_pipeline.errors import ConfigError


class TypedText(NamedTuple):
    text: str
    """With its own line ends."""
    encoding: str


def read_typed_text(path: Path) -> TypedText:
    """UTF-8, or UTF-16 as Windows saves it."""
    data = read_bytes(path)
    encoding = json.detect_encoding(data)
    try:
        return TypedText(data.decode(encoding), encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(
            f"{path}, line {line}: this is not UTF-8, and a guess at its encoding could garble your words. "
            "Save the file as UTF-8."
        ) from None
