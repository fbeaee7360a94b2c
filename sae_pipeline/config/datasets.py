"""The `datasets` section."""

import codecs
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from sae_pipeline.config.fields import Count, Holdout, OneOrMany, Section, Text, refuse_unknown_keys
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.config.raw_files import RawFiles

_BYTES_PER_TOKEN = 4
_BYTES_PER_PROMPT = 80


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding; try utf-8, utf-16, latin-1 or cp1252") from None
    return codecs.lookup(name).name


Encoding = Annotated[Text, AfterValidator(_known_encoding)]


class RawDataset(Section):
    OUTSIDE_RESULT = frozenset({"path", "val_path"})
    SUFFIXES: ClassVar[tuple[str, ...]]
    HOLDS: ClassVar[str]
    """Its items, in words."""
    HARVEST_KEYS: ClassVar[tuple[str, ...]] = ()
    """Keys of a harvested set that have a meaning only for this kind of dataset."""

    if TYPE_CHECKING:  # each kind declares it, after the shared keys
        kind: str

    path: Text
    """A folder, read recursively, or one file."""
    val_path: Text | None = None
    """A folder that is the holdout, in place of `val_fraction`."""
    val_fraction: Holdout = 0.05
    """The share of units held out. 0 turns the holdout off."""
    on_bad_file: Literal["skip", "error"] = "skip"
    """Skip unreadable files, up to a tenth of all, or fail at the first."""

    def raw_files(self, root: Path, where: str) -> RawFiles:
        paths = {"path": self.path, "val_path": self.val_path}
        roots = {label: resolve_path(root, text) for label, text in paths.items() if text}
        accepts = lambda file: file.lower().endswith(self.SUFFIXES)  # noqa: E731
        return RawFiles(where, roots, accepts, ", ".join(self.SUFFIXES), self.kind, [self.path, self.val_path])

    def tokenizer_name(self) -> tuple[str, str | None] | None:
        """The tokenizer and its revision, for a dataset of tokens."""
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


class TextDataset(RawDataset):
    OUTSIDE_RESULT = RawDataset.OUTSIDE_RESULT | {"tokenizer", "revision"}
    SUFFIXES = (".txt", ".md", ".markdown", ".jsonl", ".jsonl.gz", ".parquet")
    HOLDS = "Windows of tokens"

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

    def tokenizer_name(self) -> tuple[str, str | None]:
        return self.tokenizer, self.revision

    def estimate_items(self, files: int, size: int) -> float:
        return size / _BYTES_PER_TOKEN / self.context

    def positions_per_item(self) -> int:
        return self.context


class ImageDataset(RawDataset):
    SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")
    HOLDS = "Resized images"
    HARVEST_KEYS = ("resolution", "image_mean", "image_std", "timesteps")

    kind: Literal["images"]
    resolutions: Annotated[list[Annotated[Count, Field(le=8192)]], OneOrMany, Field(min_length=1)] = [224]
    """Each image is resized on its short side and centre-cropped to every one of these."""
    resize: Literal["bicubic", "bilinear", "nearest_exact"] = "bicubic"
    """The resampling filter."""

    def image_sizes(self) -> list[int]:
        return self.resolutions

    def estimate_items(self, files: int, size: int) -> float:
        return files


class PromptDataset(RawDataset):
    SUFFIXES = (".txt",)
    HOLDS = "Prompts"
    HARVEST_KEYS = ("steps", "inference_steps", "guidance_scale")

    kind: Literal["prompts"]
    encoding: Encoding | None = None
    """The encoding of files without a byte-order mark. Detected per file when unset."""

    def estimate_items(self, files: int, size: int) -> float:
        return size / _BYTES_PER_PROMPT


Dataset = TextDataset | ImageDataset | PromptDataset


def _name_a_misspelt_kind(data: Any) -> Any:
    known = sorted({key for kind in get_args(Dataset) for key in kind.model_fields})
    return data if "kind" in data else refuse_unknown_keys(data, known)


TaggedDataset = Annotated[Dataset, Field(discriminator="kind"), BeforeValidator(_name_a_misspelt_kind)]
