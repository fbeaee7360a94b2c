"""The `datasets` section."""

import codecs
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sae_pipeline.config import suffixes
from sae_pipeline.config.fields import Count, Holdout, OneOrMany, Section, Text, refuse_unknown_keys
from sae_pipeline.config.globs import split_glob
from sae_pipeline.config.paths import is_url, resolve_path
from sae_pipeline.config.raw_files import RawFiles

RULES_INPUT = "rules"
RULES = "3"
"""Among the inputs of datasets and imported arrays: the version of how raw data is read, cut and split."""
RECORDS_INPUT = "the index of records"
RECORDS_VERSION = "1"
"""Among the inputs of datasets: the version of how units lead back to their records. It changes no unit."""
NEEDED_INPUT = "the tokens that max_rows needs"
_BYTES_PER_TOKEN = 4
_BYTES_PER_PROMPT = 80
_BYTES_PER_PICTURE = 100_000
_LARGEST_LOOSE_PICTURE = 30_000_000


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding; try utf-8, utf-16, latin-1 or cp1252") from None
    return codecs.lookup(name).name


Encoding = Annotated[Text, AfterValidator(_known_encoding)]
Filters = Annotated[list[Text], OneOrMany]
DEFAULT_VAL_FRACTION = 0.05


class RawDataset(Section):
    OUTSIDE_RESULT = frozenset({"path", "val_path", "include", "exclude"})
    FORMATS: ClassVar[tuple[str, ...]]
    """The suffixes that it reads."""
    HOLDS: ClassVar[str]
    """Its items, in words."""
    HARVEST_KEYS: ClassVar[tuple[str, ...]] = ()
    """Keys of a harvested set that have a meaning only for this kind of dataset."""

    if TYPE_CHECKING:  # each kind declares it, after the shared keys
        kind: str

    path: Text
    """A folder, read recursively, a file or a glob: local, or a URL such as `hf://datasets/…` or `s3://…`."""
    val_path: Text | None = None
    """The holdout, in place of `val_fraction`. It takes the same forms."""
    include: Filters = []
    """Read only the files that match one of these patterns."""
    exclude: Filters = []
    """Leave out the files that match one of these patterns."""
    val_fraction: Holdout = DEFAULT_VAL_FRACTION
    """The share of units held out. 0 turns the holdout off. Another value than this overrides published splits."""
    on_bad_file: Literal["skip", "error"] = "skip"
    """Skip unreadable files and records, up to a tenth of all, or fail at the first."""

    def raw_files(self, root: Path, where: str) -> RawFiles:
        roots = {}
        urls = {}
        patterns = dict[str, str]()
        for label, text in {"path": self.path, "val_path": self.val_path}.items():
            if text is None:
                continue
            if is_url(text):
                is_signed = text.startswith("http") and "?" in text
                urls[label], pattern = (text, "") if is_signed else split_glob(text)
            else:
                is_literal = os.path.exists(resolve_path(root, text))  # such as a folder named `books [2024]`
                base, pattern = (text, "") if is_literal else split_glob(text.replace("\\", "/"))
                roots[label] = resolve_path(root, base if pattern else text)
            patterns |= {label: pattern} if pattern else {}
        filters = [self.include, self.exclude] if self.include or self.exclude else []
        return RawFiles(
            where,
            roots,
            lambda file: suffixes.split_suffix(file)[0] in self.FORMATS,
            ", ".join(self.FORMATS),
            self.kind,
            [self.path, self.val_path, *filters],
            urls,
            patterns,
            self.FORMATS,
            tuple(self.include),
            tuple(self.exclude),
        )

    @property
    def takes_published_splits(self) -> bool:
        """Unless the project file asks for a split of its own."""
        return not self.val_path and self.val_fraction == DEFAULT_VAL_FRACTION

    @property
    def cap(self) -> int | None:
        """In tokens for a dataset of tokens, and else in items."""
        raise NotImplementedError

    def tokenizer_name(self) -> tuple[str, str | None] | None:
        """The tokenizer and its revision, where the project file names one."""
        return None

    def image_sizes(self) -> list[int]:
        """As the project file orders them."""
        return []

    def estimate_items(self, files: int, size: int) -> float:
        """About how many items so many raw files of that total size give."""
        raise NotImplementedError

    def positions_per_item(self) -> int | None:
        """None where the model decides it."""
        return None


class TokenDataset(RawDataset):
    OUTSIDE_RESULT = RawDataset.OUTSIDE_RESULT | {"tokenizer", "revision"}

    if TYPE_CHECKING:  # each kind has its own default
        context: int

    tokenizer: Text | None = None
    """A hub name, a folder, or for token ids their number, such as `61 ids`. By default, that of the models."""
    revision: Text | None = None
    """The tokenizer's hub revision."""
    max_tokens: Count | None = None
    """A cap on the tokens of both splits together. Only that much is read."""
    encoding: Encoding | None = None
    """The encoding of files without a byte-order mark. Detected per file when unset."""

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if self.max_tokens and self.max_tokens < 2 * self.context:
            raise ValueError(f"`max_tokens` must be at least {2 * self.context}, which is twice `context`")
        if self.revision and not self.tokenizer:
            raise ValueError("`revision` is the tokenizer's, so add `tokenizer`. A data set's goes in `path`, after @")
        return self

    @property
    def cap(self) -> int | None:
        return self.max_tokens

    def tokenizer_name(self) -> tuple[str, str | None] | None:
        if not self.tokenizer:
            return None
        return (self.tokenizer, self.revision)

    def estimate_items(self, files: int, size: int) -> float:
        return min(size / _BYTES_PER_TOKEN, self.max_tokens or math.inf) / self.context

    def positions_per_item(self) -> int:
        return self.context


class TextDataset(TokenDataset):
    FORMATS = (*suffixes.PLAIN, *suffixes.JSON, *suffixes.SHEETS, *suffixes.TABLES)
    HOLDS = "Windows of tokens"
    HARVEST_KEYS = ("prompt",)

    kind: Literal["text"]
    context: Annotated[Count, Field(ge=2)] = 128
    """Tokens per window, special tokens included."""
    text_field: Text = "text"
    """The field or column of each record that holds its text, or its token ids."""
    label_field: Text | None = None
    """The field or column that holds a record's class, for the sparse probe. A subfolder is a label without it."""
    prepend_bos: bool | None = None
    """False puts no special token around a window, for an SAE that was trained without."""


class ChatDataset(TokenDataset):
    FORMATS = (*suffixes.JSON, *suffixes.SHEETS, *suffixes.TABLES)
    HOLDS = "Conversations as tokens"
    HARVEST_KEYS = ("roles",)

    kind: Literal["chat"]
    context: Annotated[Count, Field(ge=2)] = 1024
    """Longer conversations are cut to this many tokens."""
    messages_field: Text | None = None
    """The field that holds the turns. By default `messages`, `conversations` or `conversation`."""


class ItemDataset(RawDataset):
    max_items: Annotated[Count, Field(ge=2)] | None = None
    """A cap on the items of both splits together. Only that many are read."""

    @property
    def cap(self) -> int | None:
        return self.max_items


class ImageDataset(ItemDataset):
    FORMATS = (*suffixes.PICTURES, suffixes.TAR, *suffixes.TABLES)
    HOLDS = "Resized images"
    HARVEST_KEYS = ("resolution", "image_mean", "image_std", "timesteps")

    kind: Literal["images"]
    resolutions: Annotated[list[Annotated[Count, Field(le=8192)]], OneOrMany, Field(min_length=1)] = [224]
    """Each image is resized on its short side and centre-cropped to every one of these."""
    resize: Literal["bicubic", "bilinear", "nearest_exact"] = "bicubic"
    """The resampling filter."""
    image_field: Text | None = None
    """A table's column of pictures. By default `image`, `img`, `jpg`, `png` or `webp`."""
    label_field: Text | None = None
    """A table's column of labels, or their key in a tar's JSON. By default `label`, `labels`, `cls` or `fine_label`."""

    def image_sizes(self) -> list[int]:
        return self.resolutions

    def estimate_items(self, files: int, size: int) -> float:
        in_archives = size > files * _LARGEST_LOOSE_PICTURE
        return min(size / _BYTES_PER_PICTURE if in_archives else files, self.max_items or math.inf)


class PromptDataset(ItemDataset):
    FORMATS = (".txt",)
    HOLDS = "Prompts"
    HARVEST_KEYS = ("steps", "inference_steps", "guidance_scale")

    kind: Literal["prompts"]
    encoding: Encoding | None = None
    """The encoding of files without a byte-order mark. Detected per file when unset."""

    def estimate_items(self, files: int, size: int) -> float:
        return min(size / _BYTES_PER_PROMPT, self.max_items or math.inf)


Dataset = TextDataset | ChatDataset | ImageDataset | PromptDataset


def _name_a_misspelt_kind(data: Any) -> Any:
    known = sorted({key for kind in get_args(Dataset) for key in kind.model_fields})
    if "kind" in data:
        return data
    return refuse_unknown_keys(data, known)


TaggedDataset = Annotated[Dataset, Field(discriminator="kind"), BeforeValidator(_name_a_misspelt_kind)]
