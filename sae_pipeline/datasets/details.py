"""What the manifest of `datasets/<name>` says. It imports no torch."""

from pydantic import Field

from sae_pipeline.engine.store.details import Details


class DatasetDetails(Details):
    reading_producer: str = Field(validation_alias="reading_recipe", serialization_alias="reading_recipe")
    """The hash of all that turns a file into units."""
    files: int
    units: int
    duplicates: int
    bad_records: int = 0
    records: int = 0
    empty_records: int = 0
    val_share: float
    split_by_file: bool = False
    """Whole files are held out, and not a share of the units."""
    share_of_cap: float = 0.0
    """How much of a cap goes to the holdout."""
    is_partial: bool = False
    """Only as much was read as the sets that use it need."""


class TokenCount(Details):
    """Of a dataset whose items are tokens."""

    tokenizer: str | None = None
    tokens: int = 0


class TokenFormat(Details):
    """How the windows of a dataset of tokens are made."""

    context: int
    prefix: list[int]
    suffix: list[int]
    """These two are the special tokens around each window's text."""
    special_ids: list[int]
    pad_id: int
    vocabulary_size: int
    vocabulary: str
    """Its digest."""
    unframed: bool | None = None
    """True if the dataset asks for no special tokens, so that a text which is typed later gets none either."""


class CutConversations(Details):
    cut: int
    """How many were longer than the context."""
