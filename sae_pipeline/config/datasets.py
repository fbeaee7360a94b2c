"""The `datasets` section."""

import codecs
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from sae_pipeline.config.fields import Count, Holdout, OneOrMany, Section, Text


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding; try utf-8, utf-16, latin-1 or cp1252") from None
    return codecs.lookup(name).name


Encoding = Annotated[Text, AfterValidator(_known_encoding)]


class RawDataset(Section):
    OUTSIDE_RESULT = frozenset({"path", "val_path"})

    path: Text
    """A folder, read recursively, or one file."""
    val_path: Text | None = None
    """A folder that is the holdout, in place of `val_fraction`."""
    val_fraction: Holdout = 0.05
    """The share of units held out. 0 turns the holdout off."""
    on_bad_file: Literal["skip", "error"] = "skip"
    """Skip unreadable files, up to a tenth of all, or fail at the first."""


class TextDataset(RawDataset):
    OUTSIDE_RESULT = RawDataset.OUTSIDE_RESULT | {"tokenizer", "revision"}

    kind: Literal["text"]
    tokenizer: Text
    """A hub name or a folder."""
    revision: Text | None = None
    """The tokenizer's hub revision."""
    context: Annotated[Count, Field(ge=2)] = 128
    """Tokens per window, special tokens included."""
    encoding: Encoding | None = None
    """The encoding of files without a byte-order mark. Detected per file when unset."""
    text_field: Text = "text"
    """The field that holds the text in JSON Lines and Parquet files."""


class ImageDataset(RawDataset):
    kind: Literal["images"]
    resolutions: Annotated[list[Annotated[Count, Field(le=8192)]], OneOrMany, Field(min_length=1)] = [224]
    """Each image is resized on its short side and centre-cropped to every one of these."""
    resize: Literal["bicubic", "bilinear", "nearest_exact"] = "bicubic"
    """The resampling filter."""


class PromptDataset(RawDataset):
    kind: Literal["prompts"]
    encoding: Encoding | None = None
    """The encoding of files without a byte-order mark. Detected per file when unset."""


Dataset = TextDataset | ImageDataset | PromptDataset
DATASET_KINDS: dict[str, type[Dataset]] = {"text": TextDataset, "images": ImageDataset, "prompts": PromptDataset}
